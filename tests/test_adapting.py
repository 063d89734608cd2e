"""OWL-ViT's adapted head: what it learns, and which scenes it must not have learned."""

import logging

import jax
import numpy as np
import pytest
from helpers import assert_matches, read_lines, tiny_config

import sgg_jax
from sgg_jax.data.store import writing
from sgg_jax.data.store.opening import open_store
from sgg_jax.features.fitting import Examples, fitted
from sgg_jax.features.networks import PhotoNetwork
from sgg_jax.training.loop import Trainer
from sgg_jax.vision.detectors.adapted import FOLDS, Correction, Evidence

pytestmark = pytest.mark.usefixtures("only_one_device")


def test_each_folds_layer_learns_the_other_folds_and_a_class_with_no_example_keeps_its_prior():
    random, rows = np.random.default_rng(0), np.arange(300)
    targets, folds = rows % 3, rows % FOLDS
    telling = np.eye(3)[targets] + random.normal(0, 0.1, (300, 3))
    # Only fold 0 has this last block, and it tells its labels. Class 3 has no example.
    only_first = np.eye(3)[targets] * (folds == 0)[:, None]
    prior, layer = np.zeros((300, 4), np.float32), Correction(2.0)
    evidence = Evidence((telling, only_first), prior)
    start = layer.init(jax.random.key(0), evidence, np.ones(FOLDS))["params"]
    params = fitted(Examples(*evidence, targets, np.ones(300), folds), start, 0.4, np.eye(4))

    logits = layer.apply({"params": params}, evidence, np.eye(FOLDS)[0])
    assert (logits.argmax(axis=1) == targets).all()
    # At the optimum, the errors on the other folds add up to nearly nothing.
    shares = np.array(jax.nn.softmax(logits[:, :3]))
    assert np.abs((shares - np.eye(3)[targets])[folds != 0].mean(axis=0)).max() < 1e-2
    assert not params["weights"][..., 3].any()
    strong = Evidence((np.full((1, 3), 1 / 3), np.zeros((1, 3))), np.float32([[0, 0, 0, 2]]))
    assert layer.apply({"params": params}, strong, np.full(FOLDS, 1 / FOLDS)).argmax() == 3

    changed = np.where(folds == 0, (targets + 1) % 3, targets)
    other = fitted(Examples(*evidence, changed, np.ones(300), folds), start, 0.4, np.eye(4))
    assert_matches(other["weights"][0], params["weights"][0])
    assert np.abs(other["weights"][1] - params["weights"][1]).max() > 0.1


def extract(photos, out, extractor="owlvit+dinov2"):
    return sgg_jax.extract_store(photos, extractor, out, detector="owlvit", max_detections=6)


@pytest.fixture(scope="module")
def adapted(tiny_hub, photos, tmp_path_factory):
    looked, look = [], PhotoNetwork.look_together
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            PhotoNetwork,
            "look_together",
            lambda self, c, scenes, places: looked.extend(scenes) or look(self, c, scenes, places),
        )
        store = extract(photos, tmp_path_factory.mktemp("adapted"))
    assert len(looked) == len({scene.image_id for scene in looked}) == 13  # one pass over each
    return store


def test_a_run_keeps_the_head_and_takes_its_labels(adapted, photos, tmp_path, one_device):
    config = tiny_config(adapted, {"task": "sgcls", "steps": 2}, "imp:small")
    run = sgg_jax.train(config, tmp_path, one_device)
    assert run.config.model.labels == "detector"
    for split, same in (("test", True), ("train", False)):
        line, example = read_lines(photos / f"{split}.jsonl")[0], run.examples(split)[0]
        stored = np.float32(example.features.detector_logits)
        assert run.scores(example).labels.tolist() == (stored[:, 1:].argmax(axis=1) + 1).tolist()
        # From its photo, a training scene gets all folds' heads, and four of them have learned it.
        fresh = run.inputs.example({**line, "file": photos / line["file"]}).features.detector_logits
        true = np.arange(len(stored)), example.scene.labels
        assert np.allclose(fresh, stored, atol=1e-2) == same
        assert same or fresh[true].mean() > stored[true].mean()
    [graph] = sgg_jax.predict_photos(run, photos / "images/2000.jpg", max_detections=6, top_k=1)
    detected = open_store(adapted, detections=True)["test"][0].scene
    np.testing.assert_allclose(graph["boxes"], detected.boxes, atol=1e-3)


@pytest.mark.slow
def test_extraction_resumes_with_the_head_that_it_had(
    adapted, photos, tmp_path, monkeypatch, caplog
):
    add = writing._SplitWriter.add

    def failing(self, seen, now):
        if self.written == 3:
            raise KeyboardInterrupt
        return add(self, seen, now=True)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing._SplitWriter, "add", failing)
        extract(photos, tmp_path)
    caplog.clear()
    with caplog.at_level(logging.INFO, "sgg_jax"):
        resumed = open_store(extract(photos, tmp_path), detections=True)
    assert "resuming after 3" in caplog.text and "adapting" not in caplog.text
    whole = open_store(adapted, detections=True)
    np.testing.assert_equal(*([e.features for e in one["train"]] for one in (resumed, whole)))


def test_a_run_on_layout_starts_a_run_on_pixels_as_it_was(adapted, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "run", lambda self, first: self._save(variables=first()))
    layout = sgg_jax.extract_store(photos, "layout", tmp_path)
    old = sgg_jax.train(tiny_config(layout, name="imp:small"), tmp_path / "old")
    changes = {"init_from": str(old.path), "seed": 1}
    new = sgg_jax.train(tiny_config(adapted, changes, "imp:small"), tmp_path / "new")
    before, after = (run.scores(run.examples()[0]).predicate_scores for run in (old, new))
    assert_matches(after, before)
