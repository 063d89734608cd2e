"""Turns a photo's predictions into its line of graphs.jsonl: a plain ranking, or a clean graph."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from sgg_jax.data.scenes import offsets, pair_rows
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.predictions import Prediction, to_graph
from sgg_jax.inference.calibration import Scale
from sgg_jax.inference.cleaning import TRIPLES, Rules, candidates, cleaned
from sgg_jax.inference.tiles import Tile


class Ranking(NamedTuple):
    graph: Graph  # with one triple for each pair, best first
    readings: Int[np.ndarray, "seeds triples"]  # each seed's predicate


def ranking(tiles: Sequence[Tile], predictions: Sequence[Sequence[Prediction]]) -> Ranking:
    """Joins the tiles, in the photo's pixels. Each has a prediction for each seed."""
    starts, parts = offsets([len(each[0].labels) for each in predictions]), []
    for tile, each, start in zip(tiles, predictions, starts, strict=False):
        scores = np.stack([one.predicate_scores for one in each])
        graph = to_graph(each[0]._replace(predicate_scores=scores.mean(axis=0)), depth=0)
        whole = ~tile.cuts(graph.boxes)
        kept = whole[graph.triples[:, ::2]].all(axis=1)
        rows = pair_rows(graph.triples[kept, ::2], len(whole))
        parts.append((
            graph.boxes + np.float32(tile.window[:2] * 2),
            graph.labels,
            each[0].object_scores * whole,
            graph.triples[kept] + (start, 0, start),
            graph.scores[kept],
            scores[:, rows, 1:].argmax(axis=2).T + 1,
        ))  # fmt: skip
    boxes, labels, box_scores, *of_triples = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(-of_triples[1], kind="stable")
    triples, scores, readings = (rows[order] for rows in of_triples)
    return Ranking(Graph(graph.image_id, boxes, labels, triples, scores, box_scores), readings.T)


def best_of(found: Ranking, count: int) -> Ranking:
    graph = found.graph
    objects = graph.image_id, graph.boxes, graph.labels
    best = Graph(*objects, graph.triples[:count], graph.scores[:count], graph.box_scores)
    return Ranking(best, found.readings[:, :count])


def clean(found: Ranking, scale: Scale | None, rules: Rules, every_box: bool = False) -> Ranking:
    """Returns the clean graph. Its objects go from left to right, unless it keeps `every_box`."""
    graph = found.graph
    assert graph.box_scores is not None
    objects = np.float32(graph.boxes), np.int32(graph.labels), np.float32(graph.box_scores)
    best = candidates(*objects, np.int32(graph.triples), np.float32(graph.scores), scale)
    kept, ends = jax.device_get(cleaned(best, rules))
    shown = np.arange(len(graph.boxes))
    if not every_box:
        shown = np.unique(ends[kept])
        centres = graph.boxes[shown, :2] + graph.boxes[shown, 2:]
        shown = shown[np.lexsort(centres.T[::-1])]
    numbers = np.zeros(len(graph.boxes), int)
    numbers[shown] = np.arange(len(shown))
    [rows] = kept[:TRIPLES].nonzero()
    triples = np.c_[numbers[ends[rows, 0]], best.predicates[rows], numbers[ends[rows, 1]]]
    boxes, labels, box_scores = (x[shown] for x in (graph.boxes, graph.labels, graph.box_scores))
    result = Graph(graph.image_id, boxes, labels, triples, best.scores[rows], box_scores)
    return Ranking(result, found.readings[:, best.origin[rows]])


def ranked_line(found: Ranking, vocabulary: Vocabulary) -> dict[str, Any]:
    line = found.graph.record(vocabulary)
    line["named_triples"] = _named(line, line["labels"])
    if len(found.readings) > 1:
        line["readings"] = [[vocabulary.predicates[p - 1] for p in row] for row in found.readings]
    return line


def clean_line(found: Ranking, vocabulary: Vocabulary) -> dict[str, Any]:
    line = found.graph.record(vocabulary)
    line["names"] = object_names(line["labels"], line["boxes"])
    line["named_triples"] = _named(line, line["names"])
    if (seeds := len(found.readings)) > 1:
        line["alternatives"] = [
            [
                [vocabulary.predicates[other - 1], count / seeds]
                for other, count in Counter(row).most_common()
                if other != predicate
            ]
            for row, predicate in zip(
                found.readings.T.tolist(), found.graph.triples[:, 1], strict=True
            )
        ]
    return line


def object_names(labels: Sequence[str], boxes: Sequence[Sequence[float]]) -> list[str]:
    """Returns each label, numbered from left to right if several have it. No two are equal."""
    totals, names = Counter(labels), list(labels)
    taken, counts = {label for label in labels if totals[label] == 1}, Counter[str]()
    for box in sorted(range(len(labels)), key=lambda n: boxes[n][0] + boxes[n][2]):
        while totals[label := labels[box]] > 1 and names[box] in (label, *taken):
            counts[label] += 1
            names[box] = f"{label} {counts[label]}"
        taken.add(names[box])
    return names


def _named(line: dict[str, Any], names: Sequence[str]) -> list[list[Any]]:
    return [[names[s], predicate, names[o], score] for s, predicate, o, score in line["triples"]]
