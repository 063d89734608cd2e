"""Our reader of `torch.save`'s files, against what PyTorch wrote."""

import collections
import logging
import zipfile

import numpy as np
import pytest
import torch

from sgg_jax import SggError
from sgg_jax.interop.checkpoints import read_checkpoint

both_formats = pytest.mark.parametrize("zipped", [True, False])


def saved(folder, content, zipped):
    torch.save(content, folder / "model.pth", _use_new_zipfile_serialization=zipped)
    return folder / "model.pth"


@both_formats
def test_every_kind_of_tensor_is_read(tmp_path, zipped):
    whole = torch.randn(6, 5, 4, generator=torch.Generator().manual_seed(0))
    kinds = "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
    state = collections.OrderedDict(
        whole=whole,
        view=whole[1::2, 2:, 1].T,
        scalar=whole[3, 2, 1],
        empty=torch.zeros(0, 3),
        parameter=torch.nn.Parameter(whole[2]),
        **{kind: (9 * whole.abs()).to(getattr(torch, kind)) for kind in kinds},
    )
    state._metadata = {"": {"version": 1}}
    found = read_checkpoint(saved(tmp_path, {"state_dict": state}, zipped))
    assert list(found) == list(state)
    for name, tensor in state.items():
        np.testing.assert_array_equal(found[name], tensor.detach().float().numpy(), strict=True)


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@both_formats
def test_other_entries_are_skipped_and_never_run(tmp_path, zipped):
    scheduler = {"best": np.float64(0.3), "logger": logging.getLogger("a"), "seen": {1, 2}}
    others = {"scheduler": scheduler, "queue": collections.deque([1]), "first": torch.ones(9)}
    content = {**others, "code": MakesFile(tmp_path / "ran"), "model": {"module.w": torch.eye(2)}}
    assert read_checkpoint(saved(tmp_path, content, zipped))["w"].tolist() == [[1, 0], [0, 1]]
    assert not (tmp_path / "ran").exists()


@both_formats
def test_a_file_cut_anywhere_is_named(tmp_path, zipped):
    path = saved(tmp_path, {"a": torch.ones(40), "b": torch.ones(3, 3)}, zipped)
    data = path.read_bytes()
    for length in range(0, len(data), 7):
        path.write_bytes(data[:length])
        with pytest.raises(SggError, match=r"model\.pth: cut off"):
            read_checkpoint(path)


@both_formats
def test_a_weight_may_not_be_larger_than_its_data(tmp_path, zipped):
    with pytest.raises(SggError, match="'w' is larger than its data"):
        read_checkpoint(saved(tmp_path, {"w": torch.ones(1).expand(10**6, 10**6)}, zipped))


def test_a_download_that_is_still_packed_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("checkpoint/model_final.pth", "weights")
    with pytest.raises(SggError, match="unpack it first"):
        read_checkpoint(tmp_path / "model.pth")
