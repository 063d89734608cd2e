"""The metrics that papers report on Open Images V6, which are those of PySGG's evaluator."""

import numpy as np
from jaxtyping import Bool, Float

from sgg_jax.data.scenes import Scene
from sgg_jax.data.statistics import class_triples
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.identity import place_in_group
from sgg_jax.ops.boxes import enclosing, iou

KEYS = "oi_R@50", "wmAP_rel", "wmAP_phr", "score_wtd"
PER_PAIR = 2
_CANDIDATES, _RECALLED, _LEAST_SCORE, _OVERLAP = 100, 50, 1e-5, 0.5


class OpenImagesTotals:
    """Keeps each image's candidates, as average precision ranks those of all images together."""

    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []  # predicate, score, and whether it is each kind of hit
        self._true: list[np.ndarray] = []
        self._found = 0

    def add(self, scene: Scene, graph: Graph) -> None:
        order = np.argsort(-graph.scores, kind="stable")
        pairs = graph.triples[order, 0].astype(int) * len(graph.boxes) + graph.triples[order, 2]
        order = order[place_in_group(pairs) < PER_PAIR][:_CANDIDATES]
        order = order[graph.scores[order] > _LEAST_SCORE]
        triples, true = graph.triples[order], scene.relations
        classes = class_triples(triples, graph.labels)[:, None], class_triples(true, scene.labels)
        alike = np.equal(*classes).all(axis=-1)
        own = graph.boxes[triples[:, ::2]].astype(float)[:, None]
        annotated = scene.boxes[true[:, ::2]].astype(float)
        each = alike * iou(own, annotated).min(axis=-1)
        around = alike * iou(*(enclosing(x[..., 0, :], x[..., 1, :]) for x in (own, annotated)))
        self._found += int((each[:_RECALLED] >= _OVERLAP).any(axis=0).sum())
        self._rows.append(np.c_[triples[:, 1], graph.scores[order], _hits(each), _hits(around)])
        self._true.append(true[:, 1])

    def result(self) -> dict[str, float]:
        rows, true = np.vstack(self._rows), np.concatenate(self._true)
        rows, found = rows[np.lexsort((-rows[:, 1], rows[:, 0]))], np.zeros(2)
        # Weighting each predicate's AP by its relations leaves the sum of the hits' precisions.
        for hits in np.split(rows[:, 2:], np.flatnonzero(np.diff(rows[:, 0])) + 1):
            precision = hits.cumsum(axis=0) / np.arange(1, len(hits) + 1)[:, None]
            found += (np.maximum.accumulate(precision[::-1])[::-1] * hits).sum(axis=0)
        values = 100 * np.r_[self._found, found] / len(true)
        return dict(zip(KEYS, [*values.tolist(), float(values @ (0.2, 0.4, 0.4))], strict=True))


def _hits(overlap: Float[np.ndarray, "candidates relations"]) -> Bool[np.ndarray, " candidates"]:
    """A candidate hits the relation that it overlaps most, unless a better candidate has."""
    [close] = (overlap.max(axis=1) > _OVERLAP).nonzero()
    hits = np.zeros(len(overlap), bool)
    hits[close[np.unique(overlap[close].argmax(axis=1), return_index=True)[1]]] = True
    return hits
