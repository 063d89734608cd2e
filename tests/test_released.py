"""What earlier releases wrote. Each archive was made by its release, and is never remade."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, tiny_config

import sgg_jax
from sgg_jax.data.sources import open_store


@pytest.fixture
def version_1(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/released/version-1.tar.gz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_run_predicts_what_it_did_and_trains_on(version_1, one_device):
    run = sgg_jax.load_run("run")
    expected = json.loads((version_1 / "expected.json").read_text())
    for example, graph in zip(run.examples(), expected, strict=True):
        found = run.predict(example)
        assert (found["boxes"], found["labels"]) == (graph["boxes"], graph["labels"])
        scores, wanted = ({tuple(t[:3]): t[3] for t in g["triples"]} for g in (found, graph))
        assert scores == pytest.approx(wanted, rel=1e-4)
    sgg_jax.train(tiny_config("store.h5", {"task": "sgdet", "steps": 12}), "run", one_device)
    assert {path.name for path in (version_1 / "run/checkpoints").iterdir()} == {"10", "12"}


def test_a_store_reads_as_a_new_one_of_the_same_data(version_1):
    made = sgg_jax.extract_store("dataset", "layout", "new.h5", detections="detections.jsonl")
    for detections in (False, True):
        old, new = (open_store(path, detections) for path in ("store.h5", made))
        assert (old.fingerprint, old.splits) == (new.fingerprint, new.splits)
        for split in old.splits:
            for a, b in zip(old[split], new[split], strict=True):
                np.testing.assert_equal((vars(a.scene), *a.features), (vars(b.scene), *b.features))
