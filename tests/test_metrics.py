"""The evaluator against the reference's values, the manual's example and a plain version."""

import json
import tracemalloc

import numpy as np
import pytest
from helpers import PREDICATES, random_records, write_dataset, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

from sgg_jax import SggError, evaluate_predictions
from sgg_jax.evaluation import metrics


@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
def test_every_value_of_the_reference_evaluator(real_data, task):
    expected = json.loads((real_data / "metrics/expected.json").read_text())[task]
    actual = evaluate_predictions(
        real_data / f"metrics/{task}.jsonl.gz",
        real_data / "vg150-all-boxes/test.jsonl.gz",
        task,
        zero_shot=real_data / "vg150/official_zero_shot_triples.json",
    ).metrics
    assert {k: v for k, v in actual.items() if k[0] != "F"} == pytest.approx(expected, abs=1e-4)


def score(folder, scenes, graphs, task="predcls", zero_shot=None, vrd=None, **vocabulary):
    write_dataset(folder, test=scenes, **vocabulary)
    listed = None if zero_shot is None else write_lines(folder / "zero.json", [zero_shot])
    predictions = write_lines(folder / "predictions.jsonl", graphs)
    return evaluate_predictions(predictions, folder / "test.jsonl", task, zero_shot=listed, vrd=vrd)


def scene_and_graph(image_id, labels, relations, triples):
    boxes = [[100 * i, 0, 100 * i + 50, 50] for i in range(len(labels))]
    objects = {"image_id": image_id, "boxes": boxes, "labels": labels}
    return {**objects, "width": 400, "height": 99, "relations": relations}, {
        **objects,
        "triples": triples,
    }


def test_the_worked_example_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "KS", (2,))
    first = scene_and_graph(
        1,
        ["man", "horse", "hat"],
        [[0, "riding", 1], [2, "on", 0], [0, "on", 1]],
        [[0, "on", 1, 0.9], [0, "riding", 1, 0.8], [1, "near", 2, 0.7], [2, "on", 0, 0.6]],
    )
    second = scene_and_graph(2, ["cup", "table"], [[0, "on", 1]], [[0, "on", 1, 0.9]])
    result = score(
        tmp_path,
        *zip(first, second, strict=True),
        zero_shot=[["man", "riding", "horse"]],
        objects=["cup", "hat", "horse", "man", "table"],
        predicates=["near", "on", "riding"],
    )
    assert result.metrics == pytest.approx(
        {"R@2": 66.67, "ngR@2": 83.33, "mR@2": 25, "ngmR@2": 58.33, "mR_pooled@2": 22.22,
         "zR@2": 0, "ngzR@2": 100, "A@2": 75, "F@2": 36.36},
        abs=0.005,
    )  # fmt: skip
    assert result.per_predicate["on"] == metrics.PredicateRecall(3, {"R@2": 75})


def plain_iou(a, b):
    sides = [max(min(a[k + 2], b[k + 2]) - max(a[k], b[k]) + 1, 0) for k in (0, 1)]
    areas = [(box[2] - box[0] + 1) * (box[3] - box[1] + 1) for box in (a, b)]
    return sides[0] * sides[1] / (sum(areas) - sides[0] * sides[1])


def plain_hits(scene, graph, ranked):
    def same(own, true):
        close = plain_iou(graph["boxes"][own], scene["boxes"][true]) >= 0.5
        return close and graph["labels"][own] == scene["labels"][true]

    return np.array([
        any(q == p and same(a, s) and same(b, o) for a, q, b, _ in ranked)
        for s, p, o in scene["relations"]
    ])  # fmt: skip


def plain_metrics(scenes, graphs, zero_shot, k):
    hits = {"": [], "ng": [], "A": []}
    for scene, graph in zip(scenes, graphs, strict=True):
        boxes = graph["boxes"]
        ranked = sorted(graph["triples"], key=lambda t: (-t[3], boxes[t[0]], boxes[t[2]], t[1]))
        best = {}
        for triple in ranked:
            best.setdefault((triple[0], triple[2]), triple)
        pairs = {(s, o) for s, _, o in scene["relations"]}
        lists = list(best.values()), ranked, [t for pair, t in best.items() if pair in pairs]
        for found, listed in zip(hits.values(), lists, strict=True):
            found.append(plain_hits(scene, graph, listed[:k]))

    names = [np.array([p for _, p, _ in scene["relations"]]) for scene in scenes]
    unseen = [
        np.array([[x["labels"][s], p, x["labels"][o]] in zero_shot for s, p, o in x["relations"]])
        for x in scenes
    ]

    def per_image(found, masks):
        return [h[m].mean() for h, m in zip(found, masks, strict=True) if m.any()]

    values = {"A": np.concatenate(hits["A"]).mean()}
    for ng in ("", "ng"):
        values[f"{ng}R"] = np.mean([h.mean() for h in hits[ng]])
        each = [per_image(hits[ng], [n == p for n in names]) or 0 for p in PREDICATES]
        values[f"{ng}mR"] = np.mean([np.mean(recalls) for recalls in each])
        if recalls := per_image(hits[ng], unseen):
            values[f"{ng}zR"] = np.mean(recalls)
    pooled, named = np.concatenate(hits[""]), np.concatenate(names)
    each = [pooled[named == p].mean() if p in named else 0 for p in PREDICATES]
    values["mR_pooled"] = np.mean(each)
    values["F"] = values["R"] and 2 / (1 / values["R"] + 1 / values["mR"])
    return {f"{name}@{k}": 100 * value for name, value in values.items()}


def random_graph(scene, random, jitter=0):
    count = len(scene["boxes"])
    triples = [
        [s, p, o, int(random.integers(12)) / 12]  # many ties
        for s in range(count) for o in range(count) for p in PREDICATES
        if s != o and random.random() < 0.7
    ]  # fmt: skip
    random.shuffle(triples)
    boxes = np.array(scene["boxes"]) + random.integers(-jitter, jitter + 1, (count, 4))
    labels = [name if random.random() < 0.9 else "cat" for name in scene["labels"]]
    return {
        "image_id": scene["image_id"],
        "boxes": boxes.tolist(),
        "labels": labels,
        "triples": triples,
    }


@settings(max_examples=25)
@given(
    seed=st.integers(0, 10_000), task=st.sampled_from(["sgcls", "sgdet"]), batch=st.integers(1, 900)
)
def test_matches_a_plain_version_at_any_batch_size(tmp_path_factory, seed, task, batch):
    random = np.random.default_rng(seed)
    scenes = random_records(5, seed, most=12)
    scenes[0]["relations"] *= 2
    graphs = [random_graph(scene, random, jitter=9 * (task == "sgdet")) for scene in scenes]
    zero_shot = [["cat", p, o] for p in PREDICATES for o in ("dog", "man")]
    expected = {
        k: v for top in metrics.KS for k, v in plain_metrics(scenes, graphs, zero_shot, top).items()
    }
    expected = {k: v for k, v in expected.items() if task != "sgdet" or k[0] != "A"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "TRIPLES_PER_BATCH", batch)
        actual = score(tmp_path_factory.mktemp("m"), scenes, graphs[::-1], task, zero_shot)
    assert actual.metrics == pytest.approx(expected, abs=1e-9)


def shuffled(graph, random):
    order = random.permutation(len(graph["boxes"])).tolist()
    lists = {k: [graph[k][i] for i in order] for k in ("boxes", "labels", "box_scores")}
    triples = [[order.index(s), p, order.index(o), x] for s, p, o, x in graph["triples"]]
    return {**graph, **lists, "triples": triples[::-1]}


@settings(max_examples=30)
@given(st.integers(0, 10_000), st.sampled_from(["predcls", "sgcls", "sgdet"]), st.integers(0, 2))
def test_no_metric_depends_on_any_order(tmp_path_factory, seed, task, vrd):
    """With shared boxes, copies of boxes and many equal scores."""
    random, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("order")
    scenes, graphs = random_records(3, seed, 5, 9), []
    for scene in scenes:
        scene["boxes"][1:3] = [scene["boxes"][0]] * 2
        scene["relations"] += [[s, "near", o] for s in range(5) for o in range(5) if s > o]
        copied = {key: scene[key] + scene[key][2:4] for key in ("boxes", "labels")}
        graph = random_graph(scene | copied, random)
        graph |= copied if task == "predcls" else {}
        graphs.append(graph | {"box_scores": random.integers(2, size=len(graph["boxes"])).tolist()})
    reordered = [shuffled(graph, random) for graph in graphs[::-1]]
    first, second = (score(folder, scenes, g, task, vrd=vrd or None) for g in (graphs, reordered))
    assert first.metrics == pytest.approx(second.metrics, abs=1e-9)
    assert first.objects == (second.objects and pytest.approx(second.objects, abs=1e-9))


PERSON, BIKE = [100, 50, 200, 400], [80, 250, 300, 450]


def scored_scene(folder, truth, predicted, task="predcls", vrd=None):
    """Each is the boxes, the labels and the relations or triples."""
    scene = dict(zip(("boxes", "labels", "relations"), truth, strict=True))
    graph = dict(zip(("boxes", "labels", "triples"), predicted, strict=True))
    graph["box_scores"] = [1] * len(graph["boxes"])
    scene |= {"image_id": 1, "width": 640, "height": 480}
    names = {"objects": ["person", "coat", "bike"], "predicates": ["on", "ride", "wear"]}
    return score(folder, [scene], [graph | {"image_id": 1}], task, vrd=vrd, **names)


@pytest.mark.parametrize("task", ["predcls", "sgcls"])
def test_objects_that_share_a_box_keep_their_own_relations(tmp_path, task):
    truth = [PERSON, PERSON, BIKE], ["person", "coat", "bike"], [[0, "wear", 1], [0, "ride", 2]]
    found = truth[0][::-1], truth[1][::-1], [[2, "wear", 1, 0.9], [2, "ride", 0, 0.8]]
    result = scored_scene(tmp_path, truth, found, task, vrd=1)
    assert result.metrics["A@20"] == result.metrics.get("predicate@20", 100) == 100
    assert result.objects == (None if task == "predcls" else {"accuracy": 100})


def test_under_vrds_protocol_a_triple_claims_one_relation_and_the_closest(tmp_path):
    near, far = [105, 55, 205, 405], [135, 55, 235, 405]
    truth = [PERSON, near, BIKE], ["person", "person", "bike"], [[0, "ride", 2], [1, "ride", 2]]

    def recalls(*people):
        triples = [[1 + n, "ride", 0, -n] for n in range(len(people))]
        found = [BIKE, *people], ["bike", *["person"] * len(people)], triples
        metrics = scored_scene(tmp_path, truth, found, "sgdet", vrd=1).metrics
        return [metrics[f"{name}@50"] for name in ("relationship", "phrase", "R")]

    assert recalls(PERSON) == [50, 50, 100]
    # The far box overlaps only the near one enough.
    assert (recalls(PERSON, far)[0], recalls(near, far)[0]) == (100, 50)


@pytest.mark.parametrize(
    ("task", "shift"), [("predcls", 0), ("predcls", 1), ("sgcls", 1), ("sgdet", 0)]
)
def test_copies_of_a_box_are_one_object_unless_the_annotation_has_as_many(tmp_path, task, shift):
    names, relations = ["person", "bike"], [[0, "on", 1], [0, "ride", 1]]
    boxes = [PERSON, BIKE, [x + shift for x in PERSON], BIKE]
    found = boxes, names * 2, [[0, "on", 1, 0.9], [2, "ride", 3, 0.8]]
    result = scored_scene(tmp_path, ([PERSON, BIKE], names, relations), found, task)
    assert (result.metrics["R@20"], result.metrics["ngR@20"]) == (50, 100)
    assert result.metrics.get("A@20", 50) == 50
    assert all(value == 100 for value in (result.objects or {}).values())
    twins = [PERSON, BIKE, PERSON], [*names, "person"], [[0, "on", 1], [2, "ride", 1]]
    assert scored_scene(tmp_path, twins, found, task).metrics["R@20"] == 100


def test_a_box_cannot_try_every_label(tmp_path):
    truth = [PERSON, BIKE], ["person", "bike"], [[0, "ride", 1]]
    triples = [[0, "ride", 2, 0.9], [1, "ride", 2, 0.8]]
    found = [PERSON, PERSON, BIKE], ["coat", "person", "bike"], triples
    result = scored_scene(tmp_path, truth, found, "sgcls")
    assert (result.metrics["R@20"], result.objects) == (0, {"accuracy": 75})


def test_a_scene_with_no_prediction_scores_zero_and_one_with_no_relation_is_left_out(tmp_path):
    hit, graph = scene_and_graph(1, ["cat", "dog"], [[0, "near", 1]], [[0, "near", 1, 1]])
    missed, _ = scene_and_graph(2, ["cat", "dog"], [[0, "near", 1]], [])
    blank, _ = scene_and_graph(3, [], [], [])
    result = score(tmp_path, [missed, hit, blank], [{**graph, "image_id": "1"}])
    assert (result.metrics["R@20"], result.images, result.images_without_triples) == (50, 2, 1)


def test_without_a_vocabulary_mean_recall_is_over_the_annotations_predicates(tmp_path, command):
    scene, graph = scene_and_graph(
        1, ["cat", "dog"], [[0, "near", 1], [1, "on", 0]], [[0, "near", 1, 1], [1, "under", 0, 1]]
    )
    files = write_lines(tmp_path / "p.jsonl", [graph]), write_lines(tmp_path / "a.jsonl", [scene])
    assert evaluate_predictions(*files, "predcls").metrics["mR@20"] == 50
    flags = "--predictions", files[0], "--annotations", files[1], "--task=predcls"
    assert "lacks 1 predicted names, such as 'under'" in command("evaluate", *flags)[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 9}, "image 9 is not in"),
        ({"image_id": "1"}, "image '1' appears a second time"),
        ({"triples": [[0, "nigh", 1, 1]]}, "the predicate 'nigh' is not in the vocabulary"),
        ({"triples": [[0, "near", 2, 1]]}, "points past the 2 boxes"),
        ({"triples": [[0, "near", 1]]}, "length 4"),
        ({"triples": [[0, "near", 1, "nan"]]}, r"triples\[0\]\[3\]"),
    ],
)
def test_a_bad_prediction_names_its_line(tmp_path, change, message):
    pairs = [scene_and_graph(i, ["cat", "dog"], [[0, "near", 1]], []) for i in (1, 2)]
    with pytest.raises(SggError, match=rf"predictions.jsonl:2: .*{message}"):
        score(tmp_path, [scene for scene, _ in pairs], [pairs[0][1], {**pairs[1][1], **change}])


def test_memory_is_flat_in_the_number_of_images(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "TRIPLES_PER_BATCH", 5000)
    [scene] = random_records(1, 0, fewest=7)
    graph, peaks = random_graph(scene, np.random.default_rng(0)), []
    for count in (100, 100, 1000):
        files = [
            write_lines(tmp_path / name, [{**record, "image_id": i} for i in range(count)])
            for name, record in [("p.jsonl", graph), ("a.jsonl", scene)]
        ]
        tracemalloc.start()
        evaluate_predictions(*files, "sgcls")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_objects_and_vrds_protocol_on_a_worked_example(tmp_path):
    man, hat, far = [0, 0, 99, 99], [0, 0, 9, 9], [200, 200, 209, 209]
    scene = {"image_id": 0, "width": 300, "height": 300, "boxes": [man, hat, far]}
    scene |= {"labels": ["man", "hat", "hat"], "relations": [[0, "has", 1], [0, "wears", 1]]}
    truth = write_lines(tmp_path / "truth.jsonl", [scene])

    def scored(task, vrd=None, **graph):
        triples = [[0, "has", 1, 0.9], [0, "near", 1, 0.8], [0, "wears", 1, 0.7]]
        file = write_lines(tmp_path / "graph.jsonl", [{**scene, "triples": triples, **graph}])
        return evaluate_predictions(file, truth, task, vrd=vrd)

    assert [scored("predcls", k).metrics["predicate@50"] for k in (1, 2, 3)] == [50, 50, 100]
    assert scored("sgcls", labels=["man", "hat", "man"]).objects == {"accuracy": 200 / 3}

    # The related hat is misplaced within the man, and scores above the hat that is right.
    found = {"boxes": [man, [50, 50, 59, 59], far], "box_scores": [0.9, 0.8, 0.7]}
    result = scored("sgdet", 3, **found)
    assert (result.metrics["phrase@50"], result.metrics["relationship@50"]) == (100, 0)
    # Hats have a precision of 1/2 at 51 of COCO's 101 recall levels.
    assert result.objects == {"mAP@0.5": pytest.approx(100 * (1 + 51 / 101 / 2) / 2)}
    assert scored("sgdet").objects is None
    no_hat = {"boxes": [man], "labels": ["man"], "box_scores": [1], "triples": []}
    assert scored("sgdet", **no_hat).objects == {"mAP@0.5": pytest.approx(50)}
