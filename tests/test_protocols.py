"""Open Images' metrics, and relation NMS against its definition."""

import json

import numpy as np
import pytest
from helpers import random_records, read_lines, write_dataset
from hypothesis import given
from hypothesis import strategies as st

import sgg_jax
from sgg_jax.data.scenes import Scene, ordered_pairs
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.open_images import OpenImagesTotals
from sgg_jax.evaluation.predictions import Prediction, to_graph
from sgg_jax.evaluation.relation_nms import graph_after_nms, prediction_after_nms
from sgg_jax.ops.boxes import iou


def test_open_images_matches_pysggs_evaluator(real_data):
    files = (
        real_data / "metrics/sgdet.jsonl.gz",
        next((real_data / "vg150-all-boxes").glob("test.*")),
    )
    found = sgg_jax.evaluate_predictions(*files, "sgdet", protocol="open-images").metrics
    expected = json.loads((real_data / "metrics/expected-open-images.json").read_text())
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-3)


def test_open_images_on_a_worked_example():
    boxes, labels = (
        np.float32([[0, 0, 9, 9], [20, 0, 99, 79], [1, 0, 9, 9], [12, 0, 19, 9]]),
        np.array([1, 2, 1, 1]),
    )
    scene = Scene(0, 100, 80, boxes[:2], labels[:2], np.array([[0, 1, 1], [0, 3, 1], [1, 1, 0]]))
    # A miss that is a hit as a phrase, a hit, its repeat, a miss, and a pair's third predicate.
    triples = np.array([[3, 1, 1], [0, 1, 1], [2, 1, 1], [0, 2, 1], [0, 3, 1]])
    totals = OpenImagesTotals()
    totals.add(scene, Graph(0, boxes, labels, triples, np.array([0.9, 0.8, 0.7, 0.6, 0.5])))
    assert list(totals.result().values()) == pytest.approx([100 / 3, 50 / 3, 100 / 3, 80 / 3])


@given(st.integers(0, 10**6))
def test_a_resampling_of_open_images_equals_a_split_with_those_copies(seed):
    random, once, copied = np.random.default_rng(seed), OpenImagesTotals(), OpenImagesTotals()
    boxes, labels = np.float32(np.arange(4)[:, None] * 50 + [0, 0, 9, 9]), np.ones(4, int)
    times = random.multinomial(5, [0.2] * 5)
    for image in random.permutation(5).tolist():
        true, guessed = (np.insert(ordered_pairs(4), 1, random.integers(1, 3, 12), 1) for _ in "ab")
        scene = Scene(image, 200, 200, boxes, labels, true[: random.integers(1, 9)])
        graph = Graph(image, boxes, labels, guessed, random.uniform(0.1, 1, 12))
        for totals in [once, *[copied] * times[image]]:
            totals.add(scene, graph)
    [found] = once.candidates().metrics(times[:, None].astype(float))
    assert found == pytest.approx(list(copied.result().values()))


def plain_nms(boxes, labels, scores):
    pairs, left = ordered_pairs(len(boxes)), scores.copy()
    left[:, 0], chosen = 0, np.zeros(len(scores), int)
    for _ in pairs:
        pair, predicate = np.unravel_index(left.argmax(), left.shape)
        chosen[pair] = predicate
        for other, ends in enumerate(pairs):
            same = (labels[ends] == labels[pairs[pair]]).all()
            if same and iou(boxes[ends], boxes[pairs[pair]]).min() >= 0.6 and not chosen[other]:
                left[other, predicate] = 0
        left[pair] = -1
    return chosen


@given(st.integers(0, 10**6), st.integers(0, 6))
def test_relation_nms_is_the_greedy_rule(seed, count):
    random = np.random.default_rng(seed)
    boxes = np.float32(
        random.integers(0, 2, (count, 1)) * 90 + [0, 0, 40, 40] + random.integers(0, 9, (count, 4))
    )
    labels, pairs = random.integers(1, 3, count), ordered_pairs(count)
    scores = random.dirichlet(np.linspace(3, 0.3, 32), len(pairs))
    prediction = Prediction(0, labels, random.uniform(0.2, 1, count), boxes, scores, None)
    chosen = plain_nms(boxes, labels, scores)
    after = to_graph(prediction_after_nms(prediction), depth=0)
    assert after.triples[:, 1].tolist() == chosen.tolist()
    np.testing.assert_allclose(
        after.scores, prediction.triple_scores[np.arange(len(pairs)), chosen - 1]
    )
    listed = graph_after_nms(to_graph(prediction, per_pair=31))
    best = {(s, o): p for s, p, o in listed.triples[np.argsort(listed.scores)].tolist()}
    assert [best[s, o] for s, o in pairs.tolist()] == chosen.tolist()


def test_a_run_and_its_file_agree_and_every_result_is_marked(run, tmp_path, command):
    records = random_records(6, seed=7, most=3)
    for record in records:  # each box gets a near copy
        record["boxes"] += (np.array(record["boxes"]) + 2).tolist()
        record["labels"] *= 2
    store = sgg_jax.extract_store(
        write_dataset(tmp_path, test=records), "layout", tmp_path / "s.h5"
    )
    saved, scores = tmp_path / "p.jsonl", tmp_path / "scores.json"
    plain = run.evaluate(data=store, protocol="open-images", save_predictions=saved).metrics
    assert len(read_lines(saved)) == 6
    flags, results = ("--protocol=open-images", "--json", scores), []
    file = "--predictions", saved, "--annotations", tmp_path / "test.jsonl", "--task=predcls"
    assert "wmAP_rel" in command("evaluate", *file, *flags)[1]
    assert json.loads(scores.read_text())["metrics"]["score_wtd"] == pytest.approx(
        plain["score_wtd"]
    )
    for source in (file, ("--workdir", run.path, "--data", store)):
        assert "relation_nms True" in command("evaluate", *source, *flags, "--relation-nms")[1]
        results.append(json.loads(scores.read_text()))
    assert (
        results[0]["relation_nms"]
        and results[0]["metrics"]["R@100"] == results[1]["metrics"]["R@100"] == 100
    )
    assert plain["R@100"] < 100
    run.evaluate(data=store, relation_nms=True, save_predictions=(after := tmp_path / "nms.jsonl"))
    marked = "evaluate", "--predictions", after, *file[2:]
    assert "nms.jsonl:1: was saved with relation NMS" in command(*marked)[2]
    assert command(*marked, *flags, "--relation-nms")[0] == 0
    assert json.loads(scores.read_text())["metrics"]["R@100"] == 100
    [row] = sgg_jax.compare(
        [run.path], tmp_path / "c", data=store, relation_nms=True, samples=1
    ).rows
    assert row.name.endswith(", relation NMS") and row.by_seed["R@100"] == pytest.approx([100])
    for _ in ("scored", "read back"):
        options = {"data": store, "protocol": "open-images", "samples": 1}
        compared = sgg_jax.compare([run.path, saved], tmp_path / "c", **options)
        assert compared.headline[-1] == "score_wtd"
        for row in compared.rows:
            value, low, high = row.interval("score_wtd")
            assert low < value == pytest.approx(plain["score_wtd"]) and value < high
