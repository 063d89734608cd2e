"""Clean graphs, tiles, calibration and F1, on made-up rankings."""

import itertools

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgg_jax.data.noisy_boxes import noisy_scenes
from sgg_jax.data.scenes import Scene
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.precision import f1_by_threshold, hits
from sgg_jax.inference.cleaning import GIVEN, Rules
from sgg_jax.inference.lines import Ranking, clean, clean_line, object_names
from sgg_jax.inference.tiles import tiles_of
from sgg_jax.ops.boxes import iou
from sgg_jax.training.calibrating import fitted_scale

NAMES = Vocabulary(("hat", "horse", "man", "person"), ("near", "on", "riding", "wearing"))
EVERY = Rules.of(NAMES.predicates, 0)


def cleaned(objects, triples, rules=EVERY, **options):
    labels, boxes = zip(*objects, strict=True)
    rows = np.array([(s, NAMES.predicate_index[p], o) for s, p, o, _ in triples]).reshape(-1, 3)
    scores, labels = np.array([t[3] for t in triples]), [NAMES.object_index[x] for x in labels]
    graph = Graph(0, np.float32(boxes), np.array(labels), rows, scores, np.full(len(boxes), 0.4))
    found = Ranking(graph, rows[:, 1:2], rows)
    return clean_line(clean(found, rules, **options), NAMES)


RIDER = [
    ("man", [200, 50, 260, 200]),
    ("horse", [150, 120, 350, 300]),
    ("person", [201, 52, 260, 198]),  # the same man
    ("hat", [210, 40, 240, 60]),
    ("man", [20, 100, 70, 290]),
    ("horse", [160, 125, 240, 290]),  # the same horse's front half
    ("hat", [500, 40, 530, 60]),
]
RANKED = [
    (0, "riding", 1, 0.9),
    (2, "riding", 1, 0.8),  # repeats it
    (0, "riding", 5, 0.7),  # so does this
    (1, "near", 0, 0.6),  # mirrors it
    (2, "wearing", 3, 0.5),
    (4, "wearing", 3, 0.4),  # the hat has a wearer
    (1, "on", 3, 0.3),  # the hat is already on the horse, by way of the man
    (0, "near", 2, 0.25),  # one object
    (4, "near", 5, 0.2),
]


def phrases(line):
    return [" ".join(row[:3]) for row in line["named_triples"]]


def test_a_worked_example():
    line = cleaned(RIDER, RANKED)
    assert phrases(line) == ["man 2 riding horse", "man 2 wearing hat", "man 1 near horse"]
    assert line["names"] == ["man 1", "hat", "man 2", "horse"]
    assert line["boxes"] == [RIDER[box][1] for box in (4, 3, 0, 1)]
    assert [row[3] for row in line["triples"]] == pytest.approx([0.9, 0.5, 0.2])


def test_thresholds_limits_and_lone_objects():
    def kept(*options, few=False):
        rules = Rules.of(NAMES.predicates, *options)
        return cleaned(RIDER, RANKED, rules.with_best_few() if few else rules)

    assert [len(kept(score)["triples"]) for score in (0.1, 0.5, 0.95)] == [3, 2, 0]
    assert [len(kept(score, few=True)["triples"]) for score in (0.95, 2, 5)] == [3, 2, 0]
    assert len(kept(0, 1)["triples"]) == 1
    assert kept(0.8, 9, 0.3)["names"] == ["man 1", "hat 1", "man 2", "horse", "hat 2"]
    assert cleaned(RIDER[:1], [])["names"] == []


def test_given_boxes_keep_their_order_and_one_within_another_is_its_own_object():
    line = cleaned(RIDER, RANKED, EVERY._replace(duplicates=GIVEN), every_box=True)
    assert line["boxes"] == [box for _, box in RIDER]
    assert [row[:3] for row in line["triples"]] == [
        [0, "riding", 1],
        [0, "wearing", 3],
        [4, "near", 5],
    ]


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(2, 24))
def test_any_ranking_gives_distinct_objects_and_no_contradiction(seed, count):
    random = np.random.default_rng(seed)
    corners = random.integers(0, 5, (count, 2)) * 40
    boxes = np.hstack([corners, corners + random.integers(50, 90, (count, 2))])
    objects = list(zip(random.choice(NAMES.objects, count), boxes, strict=True))
    pairs = itertools.permutations(range(count), 2)
    line = cleaned(
        objects, [(s, random.choice(NAMES.predicates), o, random.random()) for s, o in pairs]
    )

    boxes, triples = np.reshape(line["boxes"], (-1, 4)), line["triples"]
    assert (np.triu(iou(boxes[:, None], boxes), 1) <= 0.7).all()
    assert len(set(line["names"])) == len(boxes) == len({b for t in triples for b in t[:3:2]})
    assert len({frozenset(t[:3:2]) for t in triples if t[0] != t[2]}) == len(triples)
    owners = nx.DiGraph(
        (o, s) if p == "wearing" else (s, o) for s, p, o, _ in triples if p != "near"
    )
    assert nx.is_directed_acyclic_graph(owners) and all(n <= 1 for _, n in owners.out_degree)


def test_names_differ_even_where_a_label_ends_in_a_number():
    boxes = [[x, 0, x + 5, 5] for x in (30, 10, 20)]
    assert object_names(["bus", "bus", "bus 1"], boxes) == ["bus 3", "bus 2", "bus 1"]


@given(st.integers(1, 3000), st.integers(1, 60_000), st.booleans())
def test_tiles_cover_the_photo_and_a_small_object_is_whole_in_one(height, width, upright):
    size = (height, width) if upright else (width, height)
    tiles, axis = tiles_of(size), int(size[1] > size[0])
    windows = np.array([tile.window for tile in tiles])
    assert (len(tiles) == 1) == (max(size) <= 2 * min(size)) and len(tiles) <= 12
    assert [*windows[0, :2], *windows[-1, 2:]] == [0, 0, *size]
    assert (windows[1:, axis] <= windows[:-1, axis + 2]).all()
    length = np.ptp(windows[0, axis::2])
    for start in np.linspace(0, max(size) - length / 5, 20) if length > 100 else ():
        box = np.zeros(4)
        box[axis::2] = start, start + length / 5
        local = [(tile, (box - tile.window[:2] * 2)[None]) for tile in tiles]
        inside = [(t, b) for t, b in local if b[0, axis] >= 0 and b[0, axis + 2] <= length + 1e-6]
        assert any(not tile.cuts(own)[0] for tile, own in inside)


def test_a_tile_drops_a_box_that_its_inner_border_cuts():
    first, *_, last = tiles_of((1000, 200))
    boxes = np.array([[0, 0, 30, 50], [first.window[2] - 30, 0, first.window[2], 50]], float)
    assert (first.cuts(boxes).tolist(), last.cuts(boxes).tolist()) == ([False, True], [True, False])


BOXES = np.float32([[100 * n, 0, 100 * n + 50, 50] for n in range(8)])


def test_f1_matches_each_distinct_annotation_once():
    scene = Scene(
        0, 800, 60, BOXES[:3], np.array([1, 2, 3]), np.array([[0, 1, 1]] * 2 + [[1, 1, 2]])
    )
    boxes, labels = np.vstack([BOXES[:3], BOXES[0] + 2]), np.array([1, 2, 4, 1])
    triples = np.array([[0, 1, 1], [3, 1, 1], [1, 1, 2], [1, 1, 0]])
    graph = Graph(0, boxes, labels, triples, np.array([0.5, 0.9, 0.4, 0.3]))
    assert hits(scene, graph).tolist() == [False, True, False, False]
    assert f1_by_threshold(graph.scores, hits(scene, graph), 2)[1] == pytest.approx(
        [2 / 3, 2 / 4, 2 / 5, 2 / 6]
    )


def test_calibration_finds_the_chances_that_made_the_annotations():
    random, scenes, rankings = np.random.default_rng(0), [], []
    triples = np.array([(s, 1, o) for s, o in itertools.combinations(range(8), 2)])
    for _ in range(150):
        evidence = np.log(random.random((len(triples), 3)))
        chance = 1 / (1 + np.exp(-evidence @ [0.5, 1.5, 0.7] - 1))
        true = triples[random.random(len(triples)) < chance]
        scenes.append(Scene(0, 800, 60, BOXES, np.ones(8, int), true))
        graph = Graph(0, BOXES, np.ones(8, int), triples, np.exp(evidence[:, 0]), np.ones(8))
        rankings.append(Ranking(graph, triples, evidence))
    scale = fitted_scale(scenes, rankings, NAMES.predicates)
    found = scale.boxes, scale.predicate, scale.related, scale.bias
    assert found == pytest.approx((0.5, 1.5, 0.7, 1), abs=0.2)
    assert 0.2 < scale.min_score < 0.4  # the best threshold is about half of the best F1


def test_noisy_scenes_keep_their_relations_and_have_every_kind_of_mistake():
    labels, relations = np.array([1, 2, 3, 4], np.int32), np.array([[0, 1, 1], [2, 1, 3]])
    scenes = [Scene(n, 900, 600, BOXES[n % 5 :][:4] + 9, labels, relations) for n in range(200)]
    noisy = list(noisy_scenes(scenes, np.eye(4)))
    fits = [iou(new.boxes[:, None], old.boxes) for new, old in zip(noisy, scenes, strict=True)]
    assert all((s.relations == relations).all() and s.boxes.min() >= 0 for s in noisy)
    own, added = (
        np.array([f.diagonal() for f in fits]),
        np.vstack([f[4:] for f in fits]).max(axis=1),
    )
    assert own.min() > 0.5 and 0.75 < np.mean(own < 1) < 0.95
    assert (added > 0.5).sum() > 20 and (added < 0.1).sum() > 100
    assert 0.02 < np.mean([s.labels[:4] != labels for s in noisy]) < 0.1
