"""Focal and class-balanced losses, bi-level resampling, and IETrans."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import PREDICATES, read_lines, tiny_config, training_batches
from scipy.special import softmax

import sgg_jax
from sgg_jax.config.loading import settings_from
from sgg_jax.data.resampling import Visits, bilevel
from sgg_jax.data.scenes import Scene
from sgg_jax.data.store.opening import open_store
from sgg_jax.losses.reweighted import class_balanced, focal
from sgg_jax.training.batches import TrainingBatches
from sgg_jax.training.relabelling import external_transfer, internal_transfer, unannotated_relations

LOGITS, TARGETS = np.float32([[2, 0, -1], [0, 1, 3], [1, 1, 0]]), np.eye(3, dtype=np.float32)
CHANCES = softmax(LOGITS, axis=1).diagonal()


def test_the_losses_follow_their_formulas():
    np.testing.assert_allclose(
        focal(LOGITS, TARGETS), -((1 - CHANCES) ** 2) * np.log(CHANCES), 1e-5
    )
    assert np.isfinite(jax.grad(lambda x: focal(x, TARGETS, 0.5).sum())(99 * LOGITS)).all()
    data = SimpleNamespace(statistics=SimpleNamespace(predicate_counts=np.array([3, 1])))
    # The effective numbers are 1.75 and 1, so the four relations have a mean weight of 19 / 28.
    weights = np.array([1, 16 / 19, 28 / 19])
    np.testing.assert_allclose(
        class_balanced(LOGITS, TARGETS, data, 0.5), -weights * np.log(CHANCES), 1e-5
    )


def scene_with(*predicates):
    relations = np.array([(0, predicate, 1) for predicate in predicates])
    return Scene(0, 9, 9, np.zeros((2, 4)), np.ones(2, int), relations)


def test_bilevel_repeats_scenes_and_drops_relations_at_the_stated_rates():
    # Predicate 2 has 1/64 of the relations, so its factor is √(0.1 · 64) = 2.53.
    scenes = [scene_with(1, 2)] * 3000 + [scene_with(*[1] * 62)] * 3000
    visits, left_out = bilevel(scenes, np.random.default_rng(0))
    counts = np.bincount(visits)
    assert set(counts[:3000]) == {2, 3} and set(counts[3000:]) == {1}
    assert counts[:3000].mean() == pytest.approx(6.4**0.5, abs=0.03)
    for repeats in (2, 3):
        masks = [
            mask for scene, mask in zip(visits, left_out, strict=True) if counts[scene] == repeats
        ]
        assert np.mean(masks, axis=0) == pytest.approx([0.9 * (1 - 1 / repeats), 0], abs=0.03)
    assert not np.any(left_out[-3000:])


def test_a_pair_that_is_left_out_is_not_trained_as_unrelated(store, one_device):
    def without_above(scenes, random):
        return Visits(np.arange(len(scenes))[::-1], [s.relations[:, 1] == 1 for s in scenes[::-1]])

    split, settings = open_store(store)["train"], settings_from(tiny_config(store))
    plain = next(training_batches(split, settings, one_device).after(0))
    thinned = next(TrainingBatches(split, settings, without_above, one_device).after(0))
    before, after = (np.bincount(np.array(b.predicates)[b.pair_mask]) for b in (plain, thinned))
    assert before[1] > 0 == after[1] and before[0] == after[0] and (after[2:] >= before[2:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["focal", "class_balanced"])
def test_they_train_from_their_names(store, tmp_path, one_device, loss):
    changes = {"loss.name": loss, "sampling.name": "bilevel", "sampling.threshold": 0.9}
    run = sgg_jax.train(
        tiny_config(store, changes | {"loss.predicates": "all"}, "motifs:small"),
        tmp_path,
        one_device,
    )
    assert run.config.sampling.drop_rate == 0.9 and run.evaluate().metrics["R@100"] > 20


def test_internal_transfer_on_a_worked_example():
    on, riding, near = 1, 2, 3
    rider = [(1, on, 2)] * 4 + [(1, riding, 2), (1, near, 2)]
    triples = np.array(rider + [(3, on, 4)] * 8 + [(3, near, 4)] * 9)
    shares = np.array(
        [[0.8, 0.1, 0.1], [0.5, 0.4, 0.1], [0.7, 0.2, 0.1], [0.6, 0.3, 0.1], [0.6, 0.3, 0.1]]
        + [[0.7, 0.1, 0.2]]  # taken for "on" too, but "near" is less typical of these classes
        + [[0.9, 0.05, 0.05]] * 8
        + [[0.1, 0.1, 0.8]] * 9
    )
    expected = triples[:, 1].copy()
    expected[[1, 3]] = riding
    assert internal_transfer(triples, shares, 0.7).tolist() == expected.tolist()
    assert internal_transfer(triples, shares, 0).tolist() == triples[:, 1].tolist()


def test_external_transfer_on_a_worked_example():
    boxes = np.float32([[0, 0, 9, 9], [5, 5, 20, 20], [90, 90, 99, 99]])
    scene = Scene(0, 99, 99, boxes, np.array([1, 2, 2]), np.array([[1, 1, 0]]))
    seen = {(1, 2): np.array([False, True, True]), (2, 1): np.ones(3, bool)}
    offered = unannotated_relations(scene, np.tile([0.1, 0.6, 0.1, 0.2], (6, 1)), seen)
    np.testing.assert_allclose(offered, [[0, 3, 1, 0.25]])
    rows = np.array([[7, 0, 3, 1, 0.5], [8, 0, 1, 1, 0.1], [9, 0, 2, 1, 0.2], [9, 1, 2, 0, 0.9]])
    assert external_transfer(rows, np.array([0, 9, 2, 1]), 0.75).tolist() == [
        [9, 0, 2, 1],
        [7, 0, 3, 1],
    ]


def test_the_command_changes_only_the_training_split(run, dataset, tmp_path, command):
    flags = "relabel", run.path, "--dataset", dataset, "--out", tmp_path / "new"
    assert command(*flags)[0] == 0 and "already exists" in command(*flags)[2]
    assert read_lines(tmp_path / "new/test.jsonl") == read_lines(dataset / "test.jsonl")
    added = []
    for old, new in zip(
        *(read_lines(d / "train.jsonl") for d in (dataset, tmp_path / "new")), strict=True
    ):
        pairs = [row[::2] for row in old["relations"]]
        assert [row[::2] for row in new["relations"][: len(pairs)]] == pairs
        added += new["relations"][len(pairs) :]
        assert all(row[::2] not in pairs for row in new["relations"][len(pairs) :])
    commonest = PREDICATES[run.statistics.predicate_counts.argmax()]
    assert added and commonest not in [row[1] for row in added]
    assert (
        "is not the dataset that"
        in command(*flags[:3], _other(tmp_path, dataset), "--out", tmp_path / "x")[2]
    )


def _other(folder, dataset):
    (folder / "train.jsonl").write_text((dataset / "test.jsonl").read_text())
    return folder
