"""Relation NMS: two pairs of nearly the same boxes may not have the same predicate.

Visual Genome has many near copies of a box, and matching is by overlap. So this gives one annotated
pair several guesses, which raises recall without a better model.
"""

import heapq
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float, Int

from sgg_jax.data.scenes import ordered_pairs
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.predictions import Prediction
from sgg_jax.ops.boxes import iou

_TWIN_OVERLAP = 0.6


def suppressed(
    boxes: Float[np.ndarray, "objects 4"],
    labels: Int[np.ndarray, " objects"],
    pairs: Int[np.ndarray, "pairs 2"],
    scores: Float[np.ndarray, "pairs predicates"],
) -> Bool[np.ndarray, "pairs predicates"]:
    """Marks the predicates that each pair would prefer, but that a twin with a higher score took.

    Two pairs are twins if their subjects have one label and overlap, and so do their objects.
    """
    used, pairs = np.unique(pairs, return_inverse=True)
    boxes, labels = boxes[used], labels[used]
    alike = (labels[:, None] == labels) & (iou(boxes[:, None], boxes) >= _TWIN_OVERLAP)
    [rows] = (alike.sum(axis=1) > 1)[pairs].any(axis=1).nonzero()
    (subjects, objects), lost = pairs[rows].T, np.zeros(scores.shape, bool)
    preferred = np.argsort(-scores[rows], axis=1, stable=True)
    taken = np.zeros(preferred.shape, bool)
    waiting = [(-scores[row].max(), index, 0) for index, row in enumerate(rows)]
    heapq.heapify(waiting)
    while waiting:
        _, index, choice = heapq.heappop(waiting)
        row, predicate = rows[index], preferred[index, choice]
        if not taken[index, predicate]:
            taken[alike[subjects[index], subjects] & alike[objects[index], objects], predicate] = (
                True
            )
        elif choice + 1 < scores.shape[1]:
            lost[row, predicate] = True
            heapq.heappush(waiting, (-scores[row, preferred[index, choice + 1]], index, choice + 1))
    return lost


def prediction_after_nms(prediction: Prediction) -> Prediction:
    pairs, scores = ordered_pairs(len(prediction.labels)), prediction.predicate_scores.copy()
    lost = suppressed(prediction.boxes, prediction.labels, pairs, scores[:, 1:])
    scores[:, 1:][lost] = 2 * scores.min(initial=0)  # an effect may give scores below zero
    return prediction._replace(predicate_scores=scores)


def graph_after_nms(graph: Graph) -> Graph:
    """A pair can fall back only on the other predicates that the graph lists for it."""
    if not len(graph.triples):
        return graph
    pairs, row = np.unique(graph.triples[:, ::2], axis=0, return_inverse=True)
    predicates, column = np.unique(graph.triples[:, 1], return_inverse=True)
    scores = np.full((len(pairs), len(predicates)), -np.inf)
    np.maximum.at(scores, (row, column), graph.scores)
    if graph.box_scores is not None:
        scores /= graph.box_scores[pairs].prod(axis=1, keepdims=True).clip(min=1e-30)
    kept = ~suppressed(graph.boxes, graph.labels, pairs, scores)[row, column]
    return replace(graph, triples=graph.triples[kept], scores=graph.scores[kept])
