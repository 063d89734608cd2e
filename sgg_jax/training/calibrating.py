"""Fits the scale of a predictor's scores, on photos that its networks have not learned."""

from collections.abc import Sequence

import msgspec
import numpy as np
import scipy.optimize
import scipy.special

from sgg_jax.data.scenes import Scene
from sgg_jax.errors import SggError
from sgg_jax.evaluation.precision import annotated_count, f1_by_threshold, hits
from sgg_jax.inference.calibration import Scale, logarithms
from sgg_jax.inference.cleaning import Rules
from sgg_jax.inference.lines import Ranking, clean

_ROUNDS = 2
_TRIPLES_A_PHOTO = 30
_PULL = 1.0  # towards the model's own scores, which matters only with few photos


def fitted_scale(
    scenes: Sequence[Scene], rankings: Sequence[Ranking], predicates: Sequence[str]
) -> Scale:
    """Returns the logistic regression that tells which relations of clean graphs are annotated.

    The scale decides which relations a clean graph keeps, so it is fitted again on those.
    """
    start = np.array([1.0, 1.0, 0.0])
    scale, annotated = Scale(*start.tolist()), sum(map(annotated_count, scenes))
    rules = Rules.of(predicates, scale, None, np.inf)._replace(most=_TRIPLES_A_PHOTO)
    for _ in range(_ROUNDS):
        rows = []
        for scene, found in zip(scenes, rankings, strict=True):
            # The readings carry each triple's inputs through the cleaning.
            assert found.graph.box_scores is not None
            box_scores = found.graph.box_scores[found.graph.triples[:, ::2]]
            inputs = np.stack(logarithms(found.graph.scores, box_scores))
            graph, inputs = clean(found._replace(readings=inputs), scale, rules)
            rows.append(np.c_[inputs.T, np.ones(len(inputs.T)), hits(scene, graph)])
        x, [y] = (table := np.vstack(rows))[:, :3], table[:, 3:].T
        if not y.any():
            raise SggError("no relation was predicted correctly, so scores cannot be calibrated")

        def loss(weights: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
            logits = x @ weights
            return (np.logaddexp(0, logits) - y * logits).sum() + _PULL * (
                (weights - start) ** 2
            ).sum()

        # A higher score of a box or a predicate never lowers the result.
        bounds = (0.05, None), (0.05, None), (None, None)
        weights = scipy.optimize.minimize(loss, start, (x, y), bounds=bounds).x
        scale = Scale(*weights.round(4).tolist())
    scores, f1 = f1_by_threshold(scipy.special.expit(x @ weights), y > 0, annotated)
    return msgspec.structs.replace(scale, min_score=float(f"{scores[f1.argmax()]:.2g}"))
