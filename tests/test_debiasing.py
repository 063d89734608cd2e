"""Logit adjustment, weighted targets, flips and the MLP head's mixing."""

import json
import os
import shutil
import signal
from dataclasses import replace

import jax
import msgspec
import numpy as np
import pytest
from helpers import (
    OBJECTS,
    PREDICATES,
    after_step,
    assert_trees_close,
    first_batch,
    new_model,
    objective_of,
    random_records,
    tiny_config,
    write_dataset,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

import sgg_jax
from sgg_jax import SggError
from sgg_jax.data.batch import Item, pack
from sgg_jax.data.packing import Shape
from sgg_jax.data.pairs import (
    annotated_pairs,
    assigned_pairs,
    candidate_pairs,
    recall_shares,
    sample_pairs,
)
from sgg_jax.data.scenes import Example, Scene, pair_rows
from sgg_jax.data.store.opening import open_store
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.evaluation.temperature import TemperatureFit
from sgg_jax.features import layout
from sgg_jax.losses.debiasing import STRENGTHS, Adjustment
from sgg_jax.models.heads.mlp import mixed
from sgg_jax.training.flips import flipped
from sgg_jax.training.sides import NO_FLIP, FlipTargets, find_flip_targets, flip_names

pytestmark = pytest.mark.usefixtures("only_one_device")
seeds = st.integers(0, 2**32 - 1)


@given(seeds, st.floats(0, 1))
def test_the_adjusted_best_predicate_maximises_a_blend_of_recall_and_mean_recall(seed, strength):
    random = np.random.default_rng(seed)
    scores = random.dirichlet(np.ones(5), 30)
    counts = (1e6 * scores[:, 1:].sum(axis=0)).astype(int)

    def expected_blend(guesses):
        hits = np.bincount(guesses, scores[np.arange(30), guesses + 1], 4)
        totals = scores[:, 1:].sum(axis=0)
        return (1 - strength) * hits.sum() / totals.sum() + strength * (hits / totals).mean()

    adjusted = Adjustment(counts, strength)(scores, 6)
    np.testing.assert_allclose(adjusted.sum(axis=1), 1, rtol=1e-6)
    np.testing.assert_array_equal(adjusted[:, 0], scores[:, 0])
    best = adjusted[:, 1:].argmax(axis=1)
    for pair, other in np.ndindex(30, 4):
        changed = np.where(np.arange(30) == pair, other, best)
        assert expected_blend(changed) <= expected_blend(best) + 1e-7


@given(seeds)
def test_mixing_against_plain_probabilities(seed):
    random = np.random.default_rng(seed)
    logits, table = 5 * random.normal(size=(6, 4)), random.dirichlet(np.ones(3), 6)
    table[0], table[1] = 0, [0, 1, 0]
    before, after = softmax(logits, axis=1), softmax(mixed(logits, 0.2 * table), axis=1)
    expected = 0.8 * before[:, 1:] + 0.2 * (1 - before[:, :1]) * table
    np.testing.assert_allclose(after[1:, 1:], expected[1:], atol=1e-5)
    np.testing.assert_allclose(after[0], before[0], atol=1e-5)


def test_an_ensemble_predicts_the_mean_of_the_members_that_it_trains(store):
    changes = {"model.members": 3, "model.count_mixing": 0.0, "model.pair_dropout": 0.0}
    config = tiny_config(store, changes | {"model.dropout": 0.0}, "best:small")
    (model, variables), (_, batch) = new_model(config), first_batch(store, 2)

    @jax.jit
    def both(variables):
        rngs = {"dropout": jax.random.key(0)}
        trained, _ = model.apply(variables, batch, train=True, rngs=rngs, mutable=True)
        each = [trained.predicate_logits, *trained.auxiliary["branch_logits"].values()]
        return each, model.apply(variables, batch).predicate_scores[0]

    each, scores = both(variables)
    assert len(each) == 3 and not np.allclose(each[1], each[2], atol=0.1)
    unrelated = softmax(each[0], axis=1)[:, :1]
    predicates = softmax(np.array(each)[..., 1:], axis=2).mean(axis=0)
    np.testing.assert_allclose(scores, np.c_[unrelated, (1 - unrelated) * predicates], atol=1e-6)
    np.testing.assert_allclose(softmax(np.array(each[1:]), axis=2)[..., 0], 0.5, atol=1e-6)
    counts = open_store(store)["train"].predicate_counts() + 1
    blank, _ = both(variables | {"params": jax.tree.map(np.zeros_like, variables["params"])})
    np.testing.assert_allclose(np.exp(blank)[:, 0, 1:], [counts / counts.sum()] * 3, rtol=1e-5)


@pytest.mark.parametrize("temperature", [0.08, 1, 2.5])
def test_the_fit_finds_the_temperature_that_made_the_labels(temperature):
    random, fit = np.random.default_rng(0), TemperatureFit()
    logits = 2 * random.normal(size=(3000, 6))
    true = (logits[:, 1:] + random.gumbel(size=(3000, 5))).argmax(axis=1) + 1
    assert fit.result() == 1
    fit.add(softmax(logits * temperature, axis=1), true * (np.arange(3000) > 9))
    assert fit.result() == pytest.approx(temperature, rel=0.1)


def test_adjustment_uses_the_temperature_that_fits_the_validation_scenes(run, tmp_path):
    def loss(log_temperature, scores, true):
        logs = log_softmax(np.log(scores) / np.exp(log_temperature), axis=1)
        return log_temperature**2 / 2 - logs[np.arange(len(true)), true].sum()

    example, counts = run.examples()[0], run.statistics.predicate_counts
    assert sgg_jax.load_run(run.save(tmp_path / "saved")).temperature == run.temperature
    for model in (run, replace(run, temperature=None)):  # the second is fitted on demand
        scores, true = [], []
        for one in model.examples("val"):
            ends, predicates = assigned_pairs(one.scene, one.scene).pairs
            rows = pair_rows(ends, len(one.scene.boxes))
            scores.append(model.scores(one, "none").predicate_scores[rows, 1:])
            true.append(predicates - 1)
        best = minimize_scalar(loss, (-1, 1), args=(np.vstack(scores), np.concatenate(true))).x
        ratio = (
            model.adjusted(1).scores(example).triple_scores / model.scores(example).triple_scores
        )
        powers = np.log(ratio[0, 1:] / ratio[0, 0]) / np.log(counts[0] / counts[1:])
        np.testing.assert_allclose(powers, np.exp(best), rtol=0.04)


def test_a_scene_with_twice_the_usual_boxes_gets_twice_the_odds_of_strength():
    scores, counts = np.random.default_rng(0).dirichlet(np.ones(4), 5), np.array([90, 9, 1])
    by_size = Adjustment(counts, 0.5, usual_boxes=8)
    for boxes, strength in ((2, 1 / 3), (4, 1 / 3), (8, 1 / 2), (16, 2 / 3), (80, 2 / 3)):
        expected = Adjustment(counts, strength)(scores, boxes)
        np.testing.assert_allclose(by_size(scores, np.int32(boxes)), expected, rtol=1e-5)
        np.testing.assert_allclose(jax.jit(by_size.__call__)(scores, boxes), expected, rtol=1e-5)


def test_the_curve_is_each_strengths_own_evaluation_and_auto_takes_its_validation_peak(run):
    run = sgg_jax.load_run(run.path, "sum")
    curve = run.evaluate("val", curve=True).adjustment_curve
    assert [point["strength"] for point in curve] == list(STRENGTHS)
    assert len({point["mR@100"] for point in curve}) > 1
    for point in curve[::7]:
        metrics = run.adjusted(point["strength"]).evaluate("val").metrics
        assert {**metrics, "strength": point["strength"]} | point == pytest.approx(
            {**metrics, "strength": point["strength"]}
        )
    peak = max(point["F@100"] for point in curve)
    assert run.adjusted().evaluate("val").metrics["F@100"] == pytest.approx(peak)
    assert run.adjustment == 0
    with pytest.raises(SggError, match="strength cannot be 2"):
        run.adjusted(2)


@pytest.mark.parametrize("name", ["freq:small", pytest.param("mlp:small", marks=pytest.mark.slow)])
def test_a_run_keeps_its_chosen_strength_and_needs_no_store_for_it(name, tmp_path, command):
    splits = {"train": random_records(200, 0), "val": random_records(40, 1)}
    for record in splits["train"][60:]:
        record["relations"] = [row for row in record["relations"] if row[1] != "above"]
    store = sgg_jax.extract_store(write_dataset(tmp_path, **splits), "layout", tmp_path)
    run = sgg_jax.train(tiny_config(store, {"adjustment.enabled": True}, name), tmp_path / "run")
    assert run.adjustment == run.adjusted().adjustment > 0

    flags = "--workdir", run.path, "--split", "val", "--json", tmp_path / "out.json"
    assert "strength" in command("evaluate", *flags, "--adjustment", "off", "--curve")[1]
    off = json.loads((tmp_path / "out.json").read_text())
    assert command("evaluate", *flags)[0] == 0
    on = json.loads((tmp_path / "out.json").read_text())
    assert on["adjustment"] == run.adjustment
    assert on["metrics"]["F@100"] == pytest.approx(max(p["F@100"] for p in off["adjustment_curve"]))
    assert on["metrics"]["F@100"] > off["metrics"]["F@100"]

    store.unlink()
    moved, scene = sgg_jax.load_run(shutil.move(run.path, tmp_path / "moved")), splits["val"][0]
    counts = [sum(r[1] == p for s in splits["train"] for r in s["relations"]) for p in PREDICATES]
    ratio = moved.scores(scene).triple_scores / moved.adjusted(0).scores(scene).triple_scores
    weights = (1 - run.adjustment + run.adjustment * np.mean(counts) / counts) ** run.temperature
    np.testing.assert_allclose(ratio / ratio[:, :1], [weights / weights[0]] * len(ratio), rtol=1e-4)


def test_an_adjustment_is_never_chosen_without_validation_data(tmp_path):
    write_dataset(tmp_path, train=random_records(4, 0), test=random_records(4, 1))
    store = sgg_jax.extract_store(tmp_path, "layout", tmp_path)
    with pytest.raises(SggError, match="no validation relations to choose the adjustment on"):
        sgg_jax.train(tiny_config(store, name="mlp:small"), tmp_path / "run")
    with pytest.raises(SggError, match="has no 'val' split"):
        sgg_jax.train(tiny_config(store, name="freq:small"), tmp_path / "freq").adjusted()
    given = {"adjustment.enabled": True, "adjustment.strength": 0.5, "steps": 2}
    run = sgg_jax.train(tiny_config(store, given), tmp_path / "given")
    store.unlink()
    scene = random_records(1, 5)[0]
    assert sgg_jax.load_run(run.path).predict(scene) != run.adjusted(0).predict(scene)


@pytest.mark.parametrize("name", ["rescagcn:small", "rescagcn_pum:small"])
def test_the_losses_against_plain_numpy(store, name):
    changes = {"loss.predicates": "all", "loss.balance": 1.0}
    changes |= {"pum.sample_weight": 0.0, "pum.entropy_weight": 0.0} if "pum" in name else {}
    config, split = tiny_config(store, changes, name), open_store(store)["train"]
    model, variables = new_model(config)
    scene, features = next(example for example in split if len(example.scene.boxes) == 3)
    scene = replace(scene, relations=np.array([[0, 1, 1], [0, 1, 1], [0, 3, 1], [2, 2, 0]]))
    matched = annotated_pairs(scene)
    pairs = sample_pairs(scene, matched, np.random.default_rng(0), 99, 99)
    item = Item(0, Example(scene, features), pairs, recall_shares(scene, matched, pairs, 3, 4))
    batch = pack([[item]], Shape(1, 8, 8, 8), split.spec, len(OBJECTS) + 1)
    objective = objective_of(config, model, split)
    losses = jax.pmap(lambda b: objective(variables, b, jax.random.key(0))[1][0], "devices")

    logits = jax.jit(model.apply)(variables, jax.tree.map(lambda x: x[0], batch))[0][:6]
    counts = np.bincount(np.concatenate([s.relations[:, 1] for s in split.scenes()]))[1:]
    # The pairs are (0, 1), (0, 2), (1, 0), (1, 2), (2, 0) and (2, 1).
    targets = np.array([[0, 2 / 3, 0, 1 / 3], *[[1, 0, 0, 0]] * 3, [0, 0, 1, 0], [1, 0, 0, 0]])
    targets[:, 1:] *= counts.mean() / counts
    assert {key: float(value[0]) for key, value in losses(batch).items()} == pytest.approx(
        {
            "predicate": -(targets * log_softmax(logits, axis=1)).sum() / 6,
        },
        rel=1e-4,
    )


SIDED = Vocabulary(("cup", "left hand", "right hand", "left foot"), ("left of", "on", "right of"))
TARGETS = FlipTargets(flip_names(SIDED.objects), flip_names(SIDED.predicates))


def batch_of(scenes, predicates):
    items = []
    for scene, targets in zip(scenes, predicates, strict=True):
        pairs, shares = candidate_pairs(scene)._replace(predicates=targets), np.eye(4)[targets]
        items.append(Item(0, Example(scene, layout.extract([scene])), pairs, shares))
    return jax.tree.map(lambda x: x[0], pack([items], Shape(3, 16, 24, 24), layout.SPEC, 5))


@given(seeds)
def test_a_mirrored_batch_is_the_batch_of_the_mirrored_scenes(seed):
    random = np.random.default_rng(seed)
    scenes = []
    for index, labels in enumerate([[1, 2, 3], [1, 2, 2], [1, 4, 2]]):
        corners = random.integers(0, 300, (3, 2))
        boxes = np.float32(np.hstack([corners, corners + random.integers(1, 180, (3, 2))]))
        scenes.append(Scene(index, 640, 480, boxes, np.array(labels), np.empty((0, 3))))
    targets = random.integers(0, 4, (3, 6))
    found = _mirror(batch_of(scenes, targets), np.array([True, False, True]))

    # The second was not chosen, and the third has a class with no mirror.
    boxes = scenes[0].boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [640, 0, 640, 0]
    scenes[0] = replace(scenes[0], boxes=np.float32(boxes), labels=np.array([1, 3, 2]))
    targets[0] = np.array([0, 3, 2, 1])[targets[0]]
    assert_trees_close(jax.device_get(found), batch_of(scenes, targets), atol=1e-5)


_mirror = jax.jit(lambda batch, chosen: flipped(batch, chosen, layout.SPEC, TARGETS))


def test_only_features_that_can_be_mirrored_let_left_and_right_change_places():
    boxes = np.float32([[0, 0, 9, 9], [20, 5, 40, 30]])
    scenes = [Scene(n, 640, 480, boxes, np.array([1, 1]), np.empty((0, 3))) for n in range(2)]
    plain = batch_of(scenes, [[1, 3], [2, 0]])
    expected = _mirror(plain, np.ones(3, bool))

    def after_means(batch):
        wider = (
            np.c_[np.full((len(x), 3), 7), x] for x in (batch.roi_features, batch.union_features)
        )
        return batch._replace(roi_features=next(wider), union_features=next(wider))

    def mirror(extractor):
        spec = msgspec.structs.replace(layout.SPEC, extractor=extractor)
        return jax.device_get(flipped(after_means(plain), np.ones(3, bool), spec, TARGETS))

    assert_trees_close(mirror("resnet"), jax.device_get(after_means(expected)))
    found = mirror("faster-rcnn")
    np.testing.assert_array_equal(found.boxes[:4], [*boxes, *expected.boxes[2:4]])
    np.testing.assert_array_equal(found.predicates, plain.predicates)
    np.testing.assert_array_equal(found.union_features, after_means(plain).union_features)


def test_a_scene_with_a_one_sided_predicate_is_never_mirrored(store):
    examples, batch = first_batch(store, 2)
    flips = FlipTargets(flip_names(OBJECTS), flip_names(PREDICATES))  # there is no "right of"
    batch = batch._replace(predicates=batch.predicates.at[0].set(PREDICATES.index("left of") + 1))
    found = flipped(batch, np.ones(3, bool), layout.SPEC, flips)
    first, second = (len(example.scene.boxes) for example in examples)
    moved = np.flatnonzero((found.boxes != batch.boxes).any(axis=1))
    assert moved.tolist() == list(range(first, first + second))


@pytest.mark.parametrize(
    ("sides", "expected"),
    [(("left of", "right of"), [2, 1]), (("links von", "östlich von"), [NO_FLIP] * 2)],
)
def test_the_training_boxes_tell_which_names_have_a_side(sides, expected):
    random, scenes = np.random.default_rng(0), []
    for index in range(400):
        corners = random.uniform(0, 400, (4, 2))
        boxes = np.hstack([corners, corners + random.uniform(20, 200, (4, 2))])
        boxes[2] = [0, 0, 639, 479]  # drawn to the borders, and so half a pixel off the middle
        boxes[3] = boxes[0] + random.uniform(0, 10, 4) * [0, 1, 9, 1] + [0, 0, 9, 0]
        side = 1 if boxes[0, ::2].sum() < boxes[1, ::2].sum() else 2
        side = side if random.random() < 0.85 else 3 - side  # annotators make mistakes
        relations = np.array([[0, side, 1], [1, 3, 0], [3, 4, 0]])
        scenes.append(Scene(index, 640, 480, boxes, np.array([1, 1, 2, 3]), relations))
    classes = Vocabulary(("cup", "sky", "Henkel rechts", "unseen"), (*sides, "near", "bündig"))
    labels, predicates = find_flip_targets(scenes, classes)
    assert predicates.tolist() == [0, *expected, 3, NO_FLIP]
    assert labels[2:].tolist() == [2, NO_FLIP, 4]


@pytest.mark.slow
def test_flips_never_teach_a_side_in_another_language_wrongly(tmp_path):
    splits = {"train": random_records(160, 0, 2, 2), "val": random_records(40, 1, 2, 2)}
    for record in (record for records in splits.values() for record in records):
        first = int(sum(record["boxes"][0][::2]) > sum(record["boxes"][1][::2]))
        record["relations"] = [[first, "links von", 1 - first], [1 - first, "rechts von", first]]
    write_dataset(tmp_path, predicates=["links von", "rechts von"], **splits)
    store = sgg_jax.extract_store(tmp_path, "layout", tmp_path)
    changes = {"steps": 200, "validation.every": 200, "optimizer.rate_per_image": 3e-3}
    run = sgg_jax.train(tiny_config(store, changes, "best:small"), tmp_path / "run")
    assert run.config.sampling.flips and run.evaluate("val").metrics["R@100"] > 94


@pytest.mark.slow
def test_a_strength_is_used_only_under_the_effect_and_fusion_that_it_was_chosen_for(
    tmp_path, command
):
    splits = {"train": random_records(200, 0), "val": random_records(40, 1)}
    for record in splits["train"][60:]:
        record["relations"] = [row for row in record["relations"] if row[1] != "above"]
    store = sgg_jax.extract_store(write_dataset(tmp_path, **splits), "layout", tmp_path)
    changes = {"adjustment.enabled": True, "model.fusion": "sum"}
    run = sgg_jax.train(tiny_config(store, changes), tmp_path / "run")

    def best(run, effect):
        curve = run.adjusted(0).evaluate("val", effect=effect, curve=True).adjustment_curve
        return max(curve, key=lambda point: point["F@100"])

    # Checkpoints are chosen with no effect, and the strength under the config's own.
    assert run.adjustment == best(run, "tde")["strength"] != best(run, "none")["strength"]
    flags = "--workdir", run.path, "--split", "val", "--json", tmp_path / "out.json"
    assert command("evaluate", *flags, "--effect", "none")[0] == 0
    found, expected = json.loads((tmp_path / "out.json").read_text()), best(run, "none")
    assert found.get("adjustment", 0) == expected["strength"]
    assert found["metrics"]["F@100"] == pytest.approx(expected["F@100"])
    scene, fixed = splits["val"][0], run.adjusted(expected["strength"])
    assert run.predict(scene, "none") == fixed.predict(scene, "none")
    assert sgg_jax.load_run(run.path, "dist").adjustment is None

    store.unlink()
    moved = sgg_jax.load_run(run.path)
    assert moved.predict(scene) == run.predict(scene)
    with pytest.raises(SggError, match="no strength of adjustment for the effect 'none'"):
        moved.predict(scene, "none")


@pytest.mark.slow
def test_the_recommended_recipe_resumes_bit_for_bit(store, tmp_path, one_cpu, monkeypatch):
    config = tiny_config(store, name="best:small")
    whole = sgg_jax.train(config, tmp_path / "whole", one_cpu)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, 7, lambda _: os.kill(os.getpid(), signal.SIGINT))
        sgg_jax.train(config, tmp_path / "broken", one_cpu)
    resumed = sgg_jax.train(config, tmp_path / "broken", one_cpu)
    assert (resumed.step, resumed.adjustment) == (whole.step, whole.adjustment)
    assert_trees_close(resumed.variables, whole.variables)
