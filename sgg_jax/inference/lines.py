"""Turns a photo's predictions into its line of graphs.jsonl: a plain ranking, or a clean graph."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from sgg_jax.data.scenes import offsets, pair_rows
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.predictions import Prediction, to_graph
from sgg_jax.inference.calibration import Scale, evidence
from sgg_jax.inference.cleaning import TRIPLES, Rules, candidates, cleaned
from sgg_jax.inference.tiles import Tile


class Ranking(NamedTuple):
    graph: Graph  # with one triple for each pair
    readings: Int[np.ndarray, "triples seeds"]  # each seed's predicate
    evidence: Float[np.ndarray, "triples 3"]  # for calibration

    def only(self, rows: Int[np.ndarray, " kept"]) -> Ranking:
        triples, scores = self.graph.triples[rows], self.graph.scores[rows]
        graph = replace(self.graph, triples=triples, scores=scores)
        return Ranking(graph, self.readings[rows], self.evidence[rows])

    def best(self, count: int) -> Ranking:
        return self.only(np.argsort(-self.graph.scores, kind="stable")[:count])

    def calibrated(self, scale: Scale | None) -> Ranking:
        scores = scale(self.evidence) if scale else self.graph.scores
        return self._replace(graph=replace(self.graph, scores=scores))


def ranking(tiles: Sequence[Tile], predictions: Sequence[Sequence[Prediction]]) -> Ranking:
    """Joins the tiles, in the photo's pixels. Each has a prediction for each seed."""
    starts, parts = offsets([len(each[0].labels) for each in predictions]), []
    for tile, each, start in zip(tiles, predictions, starts, strict=False):
        scores = np.stack([one.predicate_scores for one in each])
        mean = each[0]._replace(predicate_scores=scores.mean(axis=0))
        graph = to_graph(mean, depth=0)
        whole = ~tile.cuts(graph.boxes)
        kept = whole[graph.triples[:, ::2]].all(axis=1)
        rows = pair_rows(ends := graph.triples[kept, ::2], len(whole))
        parts.append((
            graph.boxes + np.float32(tile.window[:2] * 2),
            graph.labels,
            graph.triples[kept] + (start, 0, start),
            graph.scores[kept],
            mean.object_scores * whole,
            scores[..., 1:].argmax(axis=2).T[rows] + 1,
            evidence(mean.predicate_scores[rows], mean.object_scores[ends]),
        ))  # fmt: skip
    *of_graph, readings, rows = map(np.concatenate, zip(*parts, strict=True))
    return Ranking(Graph(graph.image_id, *of_graph), readings, rows)


def clean(found: Ranking, rules: Rules, every_box: bool = False) -> Ranking:
    """Returns the clean graph. Its objects go from left to right, unless it keeps `every_box`."""
    graph = found.graph
    assert graph.box_scores is not None
    objects = np.float32(graph.boxes), np.int32(graph.labels), np.float32(graph.box_scores)
    best = candidates(*objects, np.int32(graph.triples), np.float32(graph.scores))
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
    return found.only(best.origin[rows])._replace(graph=result)


def ranked_line(found: Ranking, vocabulary: Vocabulary) -> dict[str, Any]:
    line = found.graph.record(vocabulary)
    line["named_triples"] = _named(line, line["labels"])
    if found.readings.shape[1] > 1:
        line["readings"] = [[vocabulary.predicates[p - 1] for p in row] for row in found.readings.T]
    return line


def clean_line(found: Ranking, vocabulary: Vocabulary) -> dict[str, Any]:
    line = found.graph.record(vocabulary)
    line["names"] = object_names(line["labels"], line["boxes"])
    line["named_triples"] = _named(line, line["names"])
    if (seeds := found.readings.shape[1]) > 1:
        line["alternatives"] = [
            [
                [vocabulary.predicates[other - 1], count / seeds]
                for other, count in Counter(row).most_common()
                if other != predicate
            ]
            for row, predicate in zip(
                found.readings.tolist(), found.graph.triples[:, 1], strict=True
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
