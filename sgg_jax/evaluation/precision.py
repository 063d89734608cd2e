"""Precision and F1 of short graphs against the annotations."""

import numpy as np
from jaxtyping import Bool, Float

from sgg_jax.data.pairs import MATCH_IOU
from sgg_jax.data.scenes import Scene
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.ops.boxes import iou


def annotated_count(scene: Scene) -> int:
    return len(np.unique(scene.relations, axis=0))


def hits(scene: Scene, graph: Graph) -> Bool[np.ndarray, " triples"]:
    """Tells which triples match one of the distinct annotated ones. Each is matched only once."""
    true = np.unique(scene.relations, axis=0)
    fits = (iou(graph.boxes[:, None], scene.boxes) >= MATCH_IOU) & (
        graph.labels[:, None] == scene.labels
    )
    subjects, predicates, objects = graph.triples.T[..., None]
    matches = fits[subjects, true[:, 0]] & fits[objects, true[:, 2]] & (predicates == true[:, 1])
    found = np.zeros(len(matches), bool)
    for row in np.argsort(-graph.scores, kind="stable"):
        if matches[row].any():
            found[row], matches[:, matches[row].argmax()] = True, False
    return found


def f1_by_threshold(
    scores: Float[np.ndarray, " triples"], found: Bool[np.ndarray, " triples"], annotated: int
) -> tuple[Float[np.ndarray, " triples"], Float[np.ndarray, " triples"]]:
    """Returns the scores in falling order, and the pooled F1 of keeping each and all above it."""
    order = np.argsort(-scores, kind="stable")
    return scores[order], 2 * found[order].cumsum() / (annotated + np.arange(1, len(order) + 1))
