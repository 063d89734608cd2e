"""What earlier releases wrote. Each archive was made by its release, and is never remade."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, tiny_config

import sgg_jax
from sgg_jax.data.store.opening import open_store
from sgg_jax.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("only_one_device")


@pytest.fixture
def released(version, tmp_path, monkeypatch):
    """Version 1 has layout features and detections, and version 2 features from photos."""
    archive = ROOT / f"tests/released/version-{version}.tar.gz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_predicts(run, file, examples=None):
    for example, graph in zip(
        examples or run.examples(), json.loads(file.read_text()), strict=True
    ):
        found = run.predict(example)
        assert (found["boxes"], found["labels"]) == (graph["boxes"], graph["labels"])
        scores, wanted = ({tuple(t[:3]): t[3] for t in g["triples"]} for g in (found, graph))
        assert scores == pytest.approx(wanted, rel=1e-4)
    return example, found


POOLED = {"model.fusion": "mine.py:pooled", "model.merge_dim": 8, "model.merge_factor": 2}
MILESTONES = {"optimizer.schedule": "milestones", "optimizer.milestones": (6, 11)}


@pytest.mark.parametrize(
    ("version", "changes"),
    [
        (1, {"task": "sgdet"}),
        (2, {}),
        (3, {"loss.balance": 0.5}),
        (4, {"adjustment.enabled": True, "model.fusion": "mine.py:halved", **MILESTONES}),
        (5, {"task": "sgcls", "pum.enabled": True, **POOLED}),
        (6, {"adjustment.enabled": True, "adjustment.metric": "mR@20"}),
    ],
)
def test_a_run_predicts_what_it_did_and_trains_on(released, changes, one_device):
    run = sgg_jax.load_run("run", changes.get("model.fusion"))
    example, found = assert_predicts(run, released / "expected.json")
    assert run.adjusted(0.5).predict(example) != found
    steps = RunFolder(run.path).progress().step + 2
    sgg_jax.train(tiny_config("store.h5", {**changes, "steps": steps}), "run", one_device)
    assert {path.name for path in (released / "run/checkpoints").iterdir()} >= {"10", str(steps)}
    assert sgg_jax.load_run("run").config.validation == run.config.validation


@pytest.mark.parametrize("version", [6])
def test_a_bounded_fusion_keeps_its_adjustment_without_a_store(released):
    run = sgg_jax.load_run("run")
    examples = list(run.examples())
    (released / "store.h5").unlink()
    assert_predicts(run.adjusted(0.7), released / "expected-adjusted.json", examples)


@pytest.mark.parametrize("version", [5])
@pytest.mark.parametrize("name", ["freq", "imp"])
def test_runs_with_other_heads_predict_what_they_did_and_resume(released, name, one_device):
    assert_predicts(sgg_jax.load_run(name), released / f"expected-{name}.json")
    steps = 12 if name == "imp" else sgg_jax.load_run(name).config.steps
    config = tiny_config("store.h5", {"steps": steps}, f"{name}:small")
    config.batch_size = sgg_jax.load_run(name).config.batch_size
    assert sgg_jax.train(config, name, one_device).stopped_at is None


@pytest.mark.parametrize("version", [2])
def test_a_run_and_a_store_of_photos_match_what_their_weights_compute_today(released):
    run = sgg_jax.load_run("run")
    made = sgg_jax.extract_store("dataset", "run", "new.h5")
    for old, new in zip(run.examples(), run.examples(data=made), strict=True):
        for a, b in zip(old.features[:2], new.features[:2], strict=True):
            np.testing.assert_allclose(a, b, rtol=0.02, atol=0.02)  # the network is in bfloat16


@pytest.mark.parametrize("version", [1])
def test_a_store_reads_as_a_new_one_of_the_same_data(released):
    made = sgg_jax.extract_store("dataset", "layout", "new.h5", detections="detections.jsonl")
    for detections in (False, True):
        old, new = (open_store(path, detections) for path in ("store.h5", made))
        assert (old.fingerprint, old.splits) == (new.fingerprint, new.splits)
        for split in old.splits:
            for a, b in zip(old[split], new[split], strict=True):
                np.testing.assert_equal((vars(a.scene), *a.features), (vars(b.scene), *b.features))
