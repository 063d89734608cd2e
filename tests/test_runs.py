"""Loaded runs: predicting, evaluating and switching effects."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from helpers import OBJECTS, PREDICATES, assert_trees_close, one_batch, read_lines, write_dataset
from scipy.special import softmax

import sgg_jax
from sgg_jax import SggError
from sgg_jax.config.loading import overridden
from sgg_jax.config.schema import Effect, replaced
from sgg_jax.data.packing import Shape
from sgg_jax.data.scenes import ordered_pairs
from sgg_jax.evaluation.inference import Predictor
from sgg_jax.models.assembly import Parts


@pytest.fixture(scope="module")
def scene(dataset):
    return max(read_lines(dataset / "test.jsonl"), key=lambda record: len(record["boxes"]))


def test_a_moved_run_predicts_without_its_dataset(run, scene, tmp_path):
    moved = shutil.copytree(run.path, tmp_path / "moved")
    record = json.loads((moved / "config.json").read_text())
    record["config"]["data"] = "gone"
    (moved / "config.json").write_text(json.dumps(record))
    loaded = sgg_jax.load_run(moved)
    assert type(loaded.params) is dict
    assert {type(leaf) for leaf in jax.tree.leaves(loaded.params)} == {np.ndarray}
    graph = loaded.predict(scene, top_k=5)
    assert graph == run.predict(scene, top_k=5)
    assert (graph["boxes"], graph["labels"]) == (scene["boxes"], scene["labels"])

    scores = run.scores(scene).triple_scores
    best = np.argsort(-scores.max(axis=1))[:5]
    pairs = ordered_pairs(len(scene["boxes"]))[best].tolist()
    expected = [
        [s, PREDICATES[row.argmax()], o, row.max()]
        for (s, o), row in zip(pairs, scores[best], strict=True)
    ]
    assert graph["triples"] == expected


@pytest.mark.parametrize("count", [0, 1])
def test_a_scene_with_no_pair_gives_an_empty_graph(run, scene, count):
    few = {**scene, "boxes": scene["boxes"][:count], "labels": scene["labels"][:count]}
    assert run.predict(few)["triples"] == []


def test_indices_follow_the_inputs_order(run, scene):
    last = len(scene["boxes"]) - 1
    flipped = {**scene, "boxes": np.array(scene["boxes"])[::-1], "labels": scene["labels"][::-1]}
    actual = {(last - s, p, last - o): score for s, p, o, score in run.predict(flipped)["triples"]}
    expected = {(s, p, o): score for s, p, o, score in run.predict(scene)["triples"]}
    assert actual == pytest.approx(expected, abs=1e-6)


def test_predictions_do_not_depend_on_batching_or_on_the_true_relations(run, dataset, tmp_path):
    records = read_lines(dataset / "test.jsonl")
    write_dataset(tmp_path, test=[{**record, "relations": [[1, "near", 0]]} for record in records])
    other = sgg_jax.extract_store(tmp_path, "layout", tmp_path)
    alone = {record["image_id"]: run.scores(record).triple_scores for record in records}
    for options in ({"batch_size": 1}, {"batch_size": 64, "data": other}):
        run.evaluate(save_predictions=tmp_path / "graphs.jsonl", **options)
        graphs = read_lines(tmp_path / "graphs.jsonl")
        assert sorted(graph["image_id"] for graph in graphs) == sorted(alone)
        for graph in graphs:
            pairs = ordered_pairs(len(graph["boxes"])).tolist()
            rows = [(pairs.index([s, o]), PREDICATES.index(p)) for s, p, o, _ in graph["triples"]]
            expected = [alone[graph["image_id"]][row] for row in rows]
            np.testing.assert_allclose([t[3] for t in graph["triples"]], expected, atol=1e-6)


def test_a_run_and_its_saved_predictions_score_the_same(run, dataset, tmp_path):
    seen = {
        (r["labels"][s], p, r["labels"][o])
        for r in read_lines(dataset / "train.jsonl")
        for s, p, o in r["relations"]
    }
    unseen = [
        [s, p, o] for s in OBJECTS for p in PREDICATES for o in OBJECTS if (s, p, o) not in seen
    ]
    (listed := tmp_path / "zero.json").write_text(json.dumps(unseen))
    direct = run.evaluate(save_predictions=tmp_path / "graphs.jsonl.gz")
    files = tmp_path / "graphs.jsonl.gz", dataset / "test.jsonl"
    assert "zR@100" in direct.metrics
    assert sgg_jax.evaluate_predictions(*files, "predcls", zero_shot=listed) == direct
    assert run.evaluate(zero_shot=listed) == direct


def test_another_stores_classes_are_matched_by_name(run, dataset, tmp_path):
    records = read_lines(dataset / "test.jsonl")
    objects = ["zebra", *OBJECTS[::-1]]
    write_dataset(
        tmp_path,
        objects,
        [*PREDICATES[::-1], "under"],
        test=records,
        val=[{**records[0], "labels": ["zebra"] * len(records[0]["boxes"])}],
    )
    other = sgg_jax.extract_store(tmp_path, "layout", tmp_path)
    own = run.evaluate().metrics
    actual = run.evaluate(data=other).metrics
    for name in ("R@20", "ngR@20", "zR@20", "A@20"):
        assert actual[name] == pytest.approx(own[name])
    assert actual["mR@20"] == pytest.approx(own["mR@20"] * 3 / 4)
    with pytest.raises(SggError, match="the run has no object class 'zebra'"):
        run.evaluate("val", data=other)


def test_another_extractors_store_is_refused(run):
    with pytest.raises(SggError, match=r"has demo features, but the run needs layout features"):
        run.evaluate(data=":demo")


def apply(run, effects, variables=None):
    batch = one_batch(
        [run.examples()[0]], Shape(1, 8, 48, 48), run.features, run.model.data.classes
    )
    return jax.jit(lambda v, b: [run.model.apply(v, b, effect=e) for e in effects])(
        variables or run.variables, batch
    )


def test_the_options_of_an_effect(run):
    effects = (
        Effect(),
        Effect("tde"),
        Effect("tde", subtract="probabilities"),
        Effect("tde", "zeros"),
    )
    plain, tde, by_probability, from_zeros = apply(run, effects)
    baseline = plain.predicate_logits - tde.predicate_logits
    expected = softmax(plain.predicate_logits, axis=1) - softmax(baseline, axis=1)
    np.testing.assert_allclose(by_probability.predicate_scores[0], expected, atol=1e-6)

    averages = jax.tree.map(np.zeros_like, run.averages)
    averages["encoder"]["position"] = run.averages["encoder"]["position"]
    [zeroed] = apply(run, [Effect("tde")], {**run.variables, "averages": averages})
    np.testing.assert_allclose(from_zeros.predicate_logits, zeroed.predicate_logits, atol=1e-6)
    assert np.abs(from_zeros.predicate_logits - tde.predicate_logits).max() > 1e-3


def test_bfloat16_is_close_to_float32_and_rounding_ahead_changes_nothing(run, one_device):
    model = Parts(replaced(run.config, {"model.precision": "bfloat16"})).model(run.model.data)
    predictor, example = (
        Predictor(model, Effect("tde"), one_device),
        run.examples()[0],
    )
    [(_, [prediction])] = predictor.predict_each(run.variables, [example])
    [(_, [ahead])] = predictor.predict_each(predictor.prepared(run.variables), [example])
    assert_trees_close(ahead, prediction)
    assert 0 < np.abs(prediction.triple_scores - run.scores(example).triple_scores).max() < 5e-3


def test_changed_parameters_take_effect(run, scene):
    blank = dataclasses.replace(run, params=jax.tree.map(np.zeros_like, run.params))
    np.testing.assert_allclose(blank.scores(scene).triple_scores, 1 / 4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: shutil.rmtree(path / "checkpoints"), "has no checkpoint"),
        (
            lambda path: [shutil.rmtree(p) for p in path.glob("checkpoints/*/variables")],
            "cannot read variables",
        ),
        (lambda path: edit(path, '"dist"', '"gate"'), "cannot read variables"),
        (lambda path: edit(path, '"pair_dim": 16', '"pair_dim": 17'), "edited after training"),
        (lambda path: edit(path, '"cat"', '"cow"', "vocabulary.json"), "edited after training"),
        (lambda path: (path / "training_scenes.npz").write_text(""), "training_scenes.npz: "),
        (lambda path: edit(path, '"format_version": ', '"format_version": 9'), "upgrade sgg-jax"),
        (
            lambda path: (path / "checkpoints/20/_CHECKPOINT_METADATA").write_text(
                '{"metrics": 1}'
            ),
            "_CHECKPOINT_METADATA file is damaged",
        ),
        (lambda path: (path / "statistics.npz").write_text("cut"), "statistics.npz: "),
    ],
)
def test_a_damaged_run_is_an_error(run, tmp_path, damage, message):
    damage(shutil.copytree(run.path, tmp_path / "run"))
    with pytest.raises(SggError, match=message) as raised:
        sgg_jax.load_run(tmp_path / "run")
    assert len(str(raised.value)) < 700


def edit(path, old, new, name="config.json"):
    (path / name).write_text((path / name).read_text().replace(old, new))


def test_freq_ranks_by_the_counted_probability_and_refuses_an_effect(store, scene, tmp_path):
    config = overridden(sgg_jax.load_config("freq"), {"data": store})
    freq = sgg_jax.train(config, tmp_path)
    labels = np.array([OBJECTS.index(name) + 1 for name in scene["labels"]])
    counts = freq.statistics.counts[*labels[ordered_pairs(len(labels))].T]
    expected = counts[:, 1:] / counts.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(freq.scores(scene).triple_scores, expected, atol=1e-6)
    with pytest.raises(SggError, match="'tde' needs the causal head"):
        freq.evaluate(effect="tde")
    with pytest.raises(SggError, match="layout features have none"):
        sgg_jax.train(overridden(config, {"task": "sgcls"}), tmp_path / "sgcls")


@pytest.mark.slow
def test_freq_on_visual_genome_is_within_a_point_of_the_yardstick(real_data, tmp_path):
    train, test = (
        sgg_jax.extract_store(real_data / name, "layout", tmp_path / name)
        for name in ("vg150", "vg150-all-boxes")
    )
    freq = sgg_jax.train(overridden(sgg_jax.load_config("freq"), {"data": train}), tmp_path / "run")
    metrics = freq.evaluate(data=test).metrics
    yardstick = {"R@50": 59.5, "R@100": 63.3, "mR@50": 12.9, "mR@100": 16.5, "F@100": 26.2}
    assert {name: metrics[name] for name in yardstick} == pytest.approx(yardstick, abs=1)
