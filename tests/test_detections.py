"""SGDet from stored detections: reading them, assigning their targets and scoring them."""

import itertools

import jax
import numpy as np
import pytest
from helpers import (
    OBJECTS,
    data_with,
    packed_scenes,
    read_lines,
    tiny_config,
    write_dataset,
    write_lines,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import sgg_jax
from sgg_jax import SggError
from sgg_jax.config.loading import overridden
from sgg_jax.data.pairs import assigned_labels, assigned_pairs, recall_shares, sample_pairs
from sgg_jax.data.scenes import Scene
from sgg_jax.data.store.opening import open_store
from sgg_jax.models.labelling import final_labels
from sgg_jax.ops.boxes import iou


def scene(boxes, labels, relations=()):
    rows = np.array(relations, np.int32).reshape(-1, 3)
    return Scene(0, 99, 99, np.array(boxes, np.float32), np.array(labels, np.int32), rows)


def assigned(truth, boxes):
    detected = scene(boxes, assigned_labels(truth, scene(boxes, [])))
    return detected, assigned_pairs(truth, detected)


@given(st.integers(0, 9999))
def test_labels_and_pairs_against_plain_loops(seed):
    random = np.random.default_rng(seed)
    corners = random.integers(0, 12, (4, 2))
    relations = [[s, random.integers(1, 4), o] for s, o in random.integers(4, size=(3, 2))]
    truth = scene(np.hstack([corners, corners + 20]), random.integers(1, 3, 4), relations)
    boxes = truth.boxes[random.integers(4, size=random.integers(8))] + random.integers(-7, 8)
    detected, matched = assigned(truth, boxes.reshape(-1, 4))

    overlap = [[iou(true, box) for true in truth.boxes] for box in boxes]
    labels = [truth.labels[np.argmax(row)] if max(row) >= 0.5 else 0 for row in overlap]
    assert detected.labels.tolist() == labels
    expected = {
        (row, a, b, p)
        for row, (s, p, o) in enumerate(relations)
        for a, b in itertools.permutations(range(len(boxes)), 2)
        if all(overlap[d][t] > 0.5 and labels[d] == truth.labels[t] for d, t in [(a, s), (b, o)])
    }
    assert set(map(tuple, np.c_[matched.relation, *matched.pairs].tolist())) == expected

    chosen = sample_pairs(detected, matched, random, 99, 99)
    targets = dict(zip(map(tuple, chosen.boxes.tolist()), chosen.predicates.tolist(), strict=True))
    assert {(*pair, p) for pair, p in targets.items() if p} <= {row[1:] for row in expected}
    real = itertools.permutations(np.flatnonzero(labels).tolist(), 2)
    assert {pair for pair, p in targets.items() if not p} == set(real) - {r[1:3] for r in expected}


def test_a_relation_draws_four_of_its_matches_in_proportion_to_their_overlap():
    truth = scene([[0, 0, 19, 19], [50, 50, 69, 69]], [1, 2], [[0, 3, 1]])
    boxes = [[0, 0, width - 1, 19] for width in (20, 20, 20, 11, 11)] + [[50, 50, 69, 69]]
    detected, matched = assigned(truth, boxes)
    random, left_out = np.random.default_rng(0), np.zeros(5)
    for _ in range(3000):
        chosen = sample_pairs(detected, matched, random, 99, 99)
        [missing] = set(range(5)).difference(chosen.boxes[chosen.predicates == 3, 0])
        left_out[missing] += 1 / 3000
    weights, expected = np.array([1, 1, 1, 0.55, 0.55]), np.zeros(5)
    for order in map(list, itertools.permutations(range(5))):
        expected[order[-1]] += np.prod(weights[order] / weights[order][::-1].cumsum()[::-1])
    assert left_out == pytest.approx(expected, abs=0.025)
    assert recall_shares(truth, matched, chosen, 6, 4).sum(axis=0) == pytest.approx([0, 0, 0, 0.8])


LATE, PER_CLASS = data_with("sgdet"), data_with("sgdet", nms="per_class", nms_overlap=0.3)
labels_of = jax.jit(final_labels, static_argnums=0)


@settings(max_examples=30)
@given(st.lists(st.integers(0, 7), min_size=3, max_size=3), st.integers(0, 999))
def test_labels_by_per_class_nms_against_a_plain_loop(sizes, seed):
    random = np.random.default_rng(seed)
    logits, corners = random.normal(size=(24, 9)), random.uniform(0, 20, (24, 9, 2))
    boxes, scores = np.concatenate([corners, corners + 20], axis=-1), softmax(logits, axis=1)
    batch = packed_scenes(sizes, 24)._replace(boxes_per_class=boxes)
    surviving = np.zeros_like(scores)
    for end, size, label in (
        (e, s, c) for e, s in zip(np.cumsum(sizes), sizes, strict=True) for c in range(9)
    ):
        kept = []
        for row in sorted(range(end - size, end), key=lambda row: -scores[row, label]):
            if (iou(boxes[kept, label], boxes[row, label]) <= 0.3).all():
                kept.append(row)
        surviving[kept, label] = scores[kept, label]
    expected, real = surviving[:, 1:].argmax(axis=1) + 1, slice(sum(sizes))
    assert labels_of(PER_CLASS, logits, batch)[real].tolist() == expected[real].tolist()


@settings(max_examples=30)
@given(st.lists(st.integers(0, 7), min_size=3, max_size=3), st.integers(0, 999))
def test_late_nms_against_a_plain_loop(sizes, seed):
    random = np.random.default_rng(seed)
    logits, corners = (
        random.normal(size=(24, 9)) + 2 * np.eye(9)[1],
        random.uniform(0, 9, (24, 9, 2)),
    )
    boxes = np.concatenate([corners, corners + 20], axis=-1)
    labels = labels_of(LATE, logits, packed_scenes(sizes, 24)._replace(boxes_per_class=boxes))
    for size, end in zip(sizes, np.cumsum(sizes), strict=True):
        left = {(r, c): softmax(logits[r])[c] for r in range(end - size, end) for c in range(1, 9)}
        while left:
            row, label = max(left, key=left.get)
            assert labels[row] == label
            left = {
                (r, c): 0 if c == label and iou(boxes[r, c], boxes[row, c]) >= 0.5 else value
                for (r, c), value in left.items()
                if r != row
            }


@pytest.fixture(scope="module")
def lines(dataset):
    """Each image's true boxes, reversed and moved by a pixel, and one box that matches nothing."""
    return [
        {
            "image_id": str(record["image_id"]),
            "boxes": [*(np.array(record["boxes"])[::-1] + 1).tolist(), [600, 440, 630, 470]],
            "labels": [*record["labels"][::-1], "hat"],
            "scores": [0.9] * len(record["boxes"]) + [0.1],
        }
        for split in ("train", "val", "test")
        for record in read_lines(dataset / f"{split}.jsonl")
    ]


@pytest.fixture(scope="module")
def detected_store(dataset, lines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("detected")
    file = write_lines(
        folder / "detections.jsonl", [*lines[1:-1], {**lines[0], "image_id": "other"}]
    )
    return sgg_jax.extract_store(dataset, "layout", folder, detections=file)


def test_a_store_holds_both_views_and_the_detections_hold_no_annotation(
    detected_store, store, lines
):
    both, plain = open_store(detected_store), open_store(store)
    np.testing.assert_equal(tuple(both["val"][3].features), tuple(plain["val"][3].features))
    missing, (seen, features) = (open_store(detected_store, True)["train"][i] for i in (0, 1))
    assert len(missing.scene.boxes) == len(missing.features.roi) == 0
    assert seen.boxes.tolist() == features.boxes_per_class[:, 0].tolist() == lines[1]["boxes"]
    assert not seen.labels.any() and not len(seen.relations)
    probabilities = softmax(np.float32(features.detector_logits), axis=1)[:, 1:]
    assert [OBJECTS[index] for index in probabilities.argmax(axis=1)] == lines[1]["labels"]
    np.testing.assert_allclose(probabilities.max(axis=1), lines[1]["scores"], atol=2e-3)


def test_freq_on_nearly_true_detections_recalls_as_in_predcls_less_the_missed_image(
    detected_store, dataset, lines, tmp_path
):
    predcls, sgdet = (
        sgg_jax.train(
            overridden(sgg_jax.load_config("freq"), {"data": detected_store, "task": task}),
            tmp_path / task,
        )
        for task in ("predcls", "sgdet")
    )
    records = read_lines(dataset / "test.jsonl")
    rest = sgg_jax.extract_store(write_dataset(tmp_path, test=records[:-1]), "layout", tmp_path)
    result = sgdet.evaluate(save_predictions=tmp_path / "graphs.jsonl")
    expected = predcls.evaluate(data=rest).metrics["R@100"] * 11 / 12
    assert (result.metrics["R@100"], result.images_without_triples) == (pytest.approx(expected), 1)
    assert "A@100" not in result.metrics
    from_file = sgg_jax.evaluate_predictions(
        tmp_path / "graphs.jsonl", dataset / "test.jsonl", "sgdet"
    )
    assert from_file.metrics.items() <= result.metrics.items()
    graph = sgdet.predict({**lines[-2], "width": 640, "height": 480})
    assert (graph["boxes"], graph["labels"]) == (lines[-2]["boxes"], lines[-2]["labels"])


def test_sgdet_without_detections_is_refused(store, tmp_path):
    with pytest.raises(SggError, match="SGDet needs stored detections"):
        sgg_jax.train(tiny_config(store, {"task": "sgdet"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [0.5]}, r"d.jsonl:1: \d boxes but 1 scores"),
        ({"scores": [7.0]}, r"d.jsonl:1: .*<= 1.0"),
        ({"boxes": [[9, 9, 2, 2]], "scores": [1]}, "d.jsonl:1: box 0.*inverted"),
        ({"boxes": [[0, 0, 9, 9]], "labels": ["yak"], "scores": [1]}, "d.jsonl:1: .*'yak'"),
        ({"image_id": "other"}, "none of the dataset's images"),
    ],
)
def test_a_bad_detections_file_is_refused_with_its_line(dataset, lines, tmp_path, change, message):
    file = write_lines(tmp_path / "d.jsonl", [lines[0] | change])
    with pytest.raises(SggError, match=message):
        sgg_jax.extract_store(dataset, "layout", tmp_path, detections=file)
