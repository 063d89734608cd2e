"""A damaged file gives its true content or an error, and a result replaces only its own kind."""

import errno
import gzip
import shutil
from contextlib import suppress

import h5py
import numpy as np
import pytest
from helpers import ROOT, random_records, tiny_config, write_dataset

import sgg_jax
from sgg_jax import SggError
from sgg_jax._internal.files import read_json
from sgg_jax.data.store.opening import open_store
from sgg_jax.features.weights import Weights

pytestmark = pytest.mark.usefixtures("only_one_device")


def damaged(data, random):
    """Zeros in one or many places, a changed bit, or a cut."""
    data, kind = bytearray(data), random.integers(4)
    for start in random.integers(len(data), size=30 if kind == 1 else 1):
        if kind < 2:
            length = len(data[start : start + (64 if kind else 4096)])
            data[start : start + length] = bytes(length)
        elif kind == 2:
            data[start] ^= 1 << random.integers(8)
        else:
            del data[start:]
    return bytes(data)


def content(path):
    with open_store(path) as store:
        examples = {name: [(vars(s), *f) for s, f in store[name]] for name in store.splits}
        return store.vocabulary, store.spec, store.fingerprint, store.photos, examples


def test_a_damaged_store_is_refused_or_reads_as_before(tmp_path):
    write_dataset(tmp_path, train=random_records(3, 0, 2, 3), test=random_records(2, 1, 2, 3))
    store = sgg_jax.extract_store(tmp_path, "layout", tmp_path)
    whole, expected, refused = store.read_bytes(), content(store), 0
    for seed in range(300):
        store.write_bytes(damaged(whole, np.random.default_rng(seed)))
        try:
            np.testing.assert_equal(content(store), expected)
        except SggError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize("key", ["train/labels", "train/union", "val/roi"])
def test_training_and_resuming_stop_at_zeros_in_a_store(run, store, tmp_path, key):
    with h5py.File(shutil.copy(store, tmp_path / "store.h5"), "r+") as file:
        file[key][5:9] = 0
    for workdir in (tmp_path / "new", shutil.copytree(run.path, tmp_path / "resumed")):
        with pytest.raises(SggError, match=rf"{key}.* checksum"):
            sgg_jax.train(tiny_config(tmp_path / "store.h5", {"steps": 30}), workdir)


def test_zeros_among_an_old_stores_strings_are_an_error_and_not_an_endless_loop(tmp_path):
    shutil.unpack_archive(ROOT / "tests/released/version-4.tar.gz", tmp_path, filter="data")
    data = bytearray((tmp_path / "store.h5").read_bytes())
    start = data.index(b"GCOL") + 16  # the first entry of HDF5's heap of strings
    data[start : start + 64] = bytes(64)
    (tmp_path / "store.h5").write_bytes(data)
    with pytest.raises(SggError, match="not a readable feature store"):
        content(tmp_path / "store.h5")


def test_a_damaged_run_is_refused_or_loads_as_before(store, tmp_path):
    def loaded():
        run = sgg_jax.load_run(tmp_path)
        model = run.variables, vars(run.statistics), run.vocabulary, run.training_scenes.hashes
        return *model, run.config.model, run.config.task, run.adjustment, run.step, run.stopped_at

    sgg_jax.train(tiny_config(store, {"adjustment.enabled": True}, "freq:small"), tmp_path)
    expected, files = loaded(), sorted(path for path in tmp_path.rglob("*") if path.is_file())
    refused = 0
    for seed, file in enumerate(files * 4):
        whole = file.read_bytes()
        file.write_bytes(damaged(whole, np.random.default_rng(seed)))
        try:
            np.testing.assert_equal(loaded(), expected)
        except SggError as error:
            refused += len(str(error)) < 1000
        file.write_bytes(whole)
    assert refused > 3 * len(files)


def test_damaged_extractor_weights_are_refused():
    whole = Weights.of("resnet", {"a": np.ones(999, np.float32)}, "float32").to_bytes()
    for seed in range(100):
        with suppress(SggError):
            found = Weights.from_bytes(damaged(whole, np.random.default_rng(seed)))
            assert found.to_bytes() == whole


def test_a_partial_store_outlives_a_passing_error_of_the_file_system(
    dataset, store, tmp_path, monkeypatch
):
    partial = shutil.copy(store, tmp_path / "s.h5.partial")

    def stale(*_, **__):
        raise OSError(errno.ESTALE, "Stale file handle")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
        patch.setattr(h5py, "File", stale)
        sgg_jax.extract_store(dataset, "layout", tmp_path / "s.h5", overwrite=True)
    assert partial.read_bytes() == store.read_bytes()


def test_the_limit_on_a_json_file_counts_unpacked_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("sgg_jax._internal.files.MAX_JSON_BYTES", 1000)
    (file := tmp_path / "a.json.gz").write_bytes(gzip.compress(b"[1]".ljust(1000)))
    assert read_json(file, list[int]) == [1]
    file.write_bytes(gzip.compress(b"[1]".ljust(1001)))
    with pytest.raises(SggError, match="over 1,000 bytes long unpacked"):
        read_json(file, list[int])


def test_a_result_replaces_only_an_earlier_result_of_its_kind(run, tmp_path, command):
    flags = ["--json", "--save-predictions", "--save-uncertainty"]
    files = [tmp_path / name for name in ("a.json", "b.jsonl.gz", "c.jsonl")]
    files[0].touch()
    for _ in range(2):
        outputs = [word for pair in zip(flags, files, strict=True) for word in pair]
        assert command("evaluate", "--workdir", run.path, *outputs)[0] == 0
    others = {
        "annotations_test.json": b'{"1.jpg": [{"predicate": 3}]}',
        "photo.jpg": b"\xff\xd8\xff\xe0\0\x10JFIF",
        "theirs.jsonl": b'{"image_id": 1, "boxes": [], "labels": [], "triples": []}\n',
        "metrics.json": b'{\n  "task": "sgdet",\n  "metrics": {}\n}',
        "plain.gz": b"not packed",
    }
    for name, data in others.items():
        files.append(tmp_path / name)
        files[-1].write_bytes(data)
    before = [file.read_bytes() for file in files]
    for flag, own in zip(flags, files, strict=False):
        for file in (file for file in files if file != own):
            status, _, errors = command("evaluate", "--workdir", run.path, flag, file)
            assert status == 1 and "not an earlier result" in errors
    (tmp_path / "comparison.md").write_text("# My notes")
    assert "not an earlier result" in command("compare", run.path, "--out", tmp_path)[2]
    assert [file.read_bytes() for file in files] == before


def test_no_message_repeats_a_huge_value(tmp_path, command):
    write_dataset(tmp_path, train=[random_records(1, 0, 2, 2)[0] | {"labels": ["x" * 99_999] * 2}])
    status, _, errors = command("extract", "--dataset", tmp_path, "--out", tmp_path / "s.h5")
    assert status == 1 and "train.jsonl:1" in errors and len(errors) < 4100
