"""A user's own backbone, detector and RoI heads."""

import shutil

import numpy as np
import pytest
from helpers import ROOT, read_lines, tiny_config
from PIL import Image

import sgg_jax
from sgg_jax import SggError
from sgg_jax.data.store.opening import open_store

pytestmark = pytest.mark.usefixtures("only_one_device")


@pytest.mark.slow
def test_the_example_trains_predicts_and_runs_only_where_trusted(photos, tmp_path, monkeypatch):
    file = shutil.copy(ROOT / "examples/my_vision.py", tmp_path)
    detector = {"detector": f"{file}:CellDetector", "max_detections": 5}
    store = sgg_jax.extract_store(photos, f"{file}:Patches", tmp_path, **detector)
    assert open_store(store, detections=True)["test"].object_counts.tolist() == [5] * 3
    changes = {"finetune": "heads", "model.roi_head": f"{file}:MeanHeads", "model.width": 7}
    run = sgg_jax.train(tiny_config(store, {**changes, "steps": 2}, "imp:small"), tmp_path / "run")
    assert run.params["roi_head"]["Dense_0"]["kernel"].shape == (24, 7)
    line = read_lines(photos / "test.jsonl")[0]
    line["file"], expected = photos / line["file"], run.predict(run.examples()[0])

    (tmp_path / "my_vision.py").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(SggError, match=r"would run the backbone .*Patches"):
        sgg_jax.train(tiny_config(store, {"finetune": "heads"}), tmp_path / "other")
    with pytest.raises(SggError, match="would run the backbone"):
        sgg_jax.extract_store(photos, run.path, tmp_path / "other.h5")
    assert sgg_jax.load_run(run.path, trust_code=True).predict(line) == expected


BACKBONE = """
import flax.linen as nn, numpy as np
from sgg_jax import parts

class Mine(nn.Module):
    resizing = parts.Stretched(64)

    def pretrained(self):
        return {"params": {"gain": np.float32([1, 2, 0])}}

    @nn.compact
    def __call__(self, images, sizes):
        x = images * self.param("gain", nn.initializers.zeros, (3,))
        return RESULT
"""


def test_a_backbones_features_are_means_under_its_pretrained_weights(photos, tmp_path):
    (tmp_path / "mine.py").write_text(BACKBONE.replace("RESULT", "{1: x}"))
    store = sgg_jax.extract_store(photos, f"{tmp_path}/mine.py:Mine", tmp_path, maps=False)
    split = open_store(store)["test"]
    scene, features = split[0]
    pixels = np.asarray(Image.open(photos / scene.file).resize((64, 64), 3), float)
    x1, y1, x2, y2 = np.round(10 * scene.boxes[0] * [0.1, 64 / 480, 0.1, 64 / 480]).astype(int)
    mean = pixels.repeat(10, 0).repeat(10, 1)[y1 : y2 + 10, x1 : x2 + 10].mean(axis=(0, 1)) * [
        1,
        2,
        0,
    ]
    np.testing.assert_allclose(features.roi[0, :3], mean / np.sqrt((mean**2).mean()), atol=0.01)
    assert split.maps is None


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("x", "must return a dictionary from each stride"),
        ("{16: x}", r"stride 16 must have the shape \(1, 4, 4, 'channels'\)"),
        ("x.nothing", r"mine.py:14: AttributeError"),
    ],
)
def test_a_backbones_mistakes_are_named(photos, tmp_path, result, message):
    (tmp_path / "mine.py").write_text(BACKBONE.replace("RESULT", result))
    with pytest.raises(SggError, match=message):
        sgg_jax.extract_store(photos, f"{tmp_path}/mine.py:Mine", tmp_path)
