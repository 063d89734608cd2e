"""The metrics that papers report on Open Images V6, which are those of PySGG's evaluator."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from sgg_jax.data.scenes import Scene
from sgg_jax.data.statistics import class_triples
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.identity import place_in_group
from sgg_jax.ops.boxes import enclosing, iou

KEYS = "oi_R@50", "wmAP_rel", "wmAP_phr", "score_wtd"
PER_PAIR = 2
_CANDIDATES, _RECALLED, _LEAST_SCORE, _OVERLAP = 100, 50, 1e-5, 0.5


class Candidates(NamedTuple):
    """A split's candidates, by predicate and then by falling score. Images are in order of id."""

    image: Int[np.ndarray, " candidates"]
    predicate: Int[np.ndarray, " candidates"]
    hits: Bool[np.ndarray, "candidates 2"]  # as a relation, and as a phrase
    found: Int[np.ndarray, " images"]  # the relations among an image's first 50 candidates
    relations: Int[np.ndarray, " images"]

    def metrics(self, times: Float[np.ndarray, "images draws"]) -> Float[np.ndarray, "draws 4"]:
        """Returns the values of KEYS for each draw, which counts each image that many times."""
        sums = np.zeros((3, times.shape[1]))
        sums[0] = self.found @ times
        starts = np.flatnonzero(np.diff(self.predicate)) + 1
        for image, both in zip(
            *(np.split(x, starts) for x in (self.image, self.hits)), strict=True
        ):
            for total, hits in zip(sums[1:], both.T, strict=True):
                total += _summed_precisions(image, hits, times)
        values = 100 * (sums / (self.relations @ times)).T
        return np.c_[values, values @ (0.2, 0.4, 0.4)]


def _summed_precisions(
    image: Int[np.ndarray, " candidates"],
    hits: Bool[np.ndarray, " candidates"],
    times: Float[np.ndarray, "images draws"],
) -> Float[np.ndarray, " draws"]:
    """Returns one predicate's average precision times its number of relations."""
    own, next_hit = times[image[hits]], hits.cumsum() - hits
    up_to_hit = sparse.csr_array(
        (np.ones(len(hits)), (next_hit, image)), (len(own) + 1, len(times))
    )
    precision = own.cumsum(axis=0) / (up_to_hit @ times)[:-1].cumsum(axis=0).clip(min=1)
    return (np.maximum.accumulate(precision[::-1])[::-1] * own).sum(axis=0)


class OpenImagesTotals:
    """Keeps each image's candidates, as average precision ranks those of all images together."""

    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []  # predicate, score, and whether it is each kind of hit
        self._ids: list[str] = []
        self._counts: list[tuple[int, int]] = []  # of the found relations, and of all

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
        self._ids.append(str(scene.image_id))
        self._counts.append(((each[:_RECALLED] >= _OVERLAP).any(axis=0).sum(), len(true)))
        self._rows.append(np.c_[triples[:, 1], graph.scores[order], _hits(each), _hits(around)])

    def candidates(self) -> Candidates:
        by_id, rows = np.argsort(self._ids), np.vstack(self._rows)
        image = np.argsort(by_id).repeat(list(map(len, self._rows)))
        order = np.lexsort((-rows[:, 1], rows[:, 0]))
        ranked = image[order], rows[order, 0].astype(np.int32), rows[order, 2:] > 0
        return Candidates(*ranked, *np.array(self._counts)[by_id].T)

    def result(self) -> dict[str, float]:
        [values] = self.candidates().metrics(np.ones((len(self._ids), 1))).tolist()
        return dict(zip(KEYS, values, strict=True))


def _hits(overlap: Float[np.ndarray, "candidates relations"]) -> Bool[np.ndarray, " candidates"]:
    """A candidate hits the relation that it overlaps most, unless a better candidate has."""
    [close] = (overlap.max(axis=1) > _OVERLAP).nonzero()
    hits = np.zeros(len(overlap), bool)
    hits[close[np.unique(overlap[close].argmax(axis=1), return_index=True)[1]]] = True
    return hits
