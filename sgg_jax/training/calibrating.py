"""Fits the scale of a predictor's scores, on photos that its networks have not learned."""

from collections.abc import Sequence

import msgspec
import numpy as np
import scipy.optimize

from sgg_jax.data.scenes import Scene
from sgg_jax.errors import SggError
from sgg_jax.evaluation.precision import annotated_count, f1_by_threshold, hits
from sgg_jax.inference.calibration import Scale
from sgg_jax.inference.cleaning import Rules
from sgg_jax.inference.lines import Ranking, clean

_ROUNDS = 2
_TRIPLES_A_PHOTO = 30
_START = 1.0, 1.0, 0.0, 0.0  # these keep the model's own order
_BOUNDS = (0.05, None), (0.05, None), (0, None), (None, None)  # no higher score lowers the result
_PULL = 1.0  # towards the model's own scores, which matters only with few photos


def fitted_scale(
    scenes: Sequence[Scene], rankings: Sequence[Ranking], predicates: Sequence[str]
) -> Scale:
    """Returns the logistic regression that tells which relations of clean graphs are annotated.

    The scale decides which relations a clean graph keeps, so it is fitted again on those.
    """
    scale, annotated = Scale(*_START), sum(map(annotated_count, scenes))
    rules = Rules.of(predicates, 0, _TRIPLES_A_PHOTO)
    for _ in range(_ROUNDS):
        kept = [clean(found.calibrated(scale), rules) for found in rankings]
        x = np.vstack([found.evidence for found in kept])
        y = np.concatenate([hits(s, found.graph) for s, found in zip(scenes, kept, strict=True)])
        if not y.any():
            raise SggError("no relation was predicted correctly, so scores cannot be calibrated")
        weights = scipy.optimize.minimize(_loss, _START, (x, y), bounds=_BOUNDS).x
        scale = Scale(*weights.round(4).tolist())
    scores, f1 = f1_by_threshold(scale(x), y, annotated)
    return msgspec.structs.replace(scale, min_score=float(f"{scores[f1.argmax()]:.2g}"))


def _loss(weights: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
    logits = x @ weights[:-1] + weights[-1]
    return (np.logaddexp(0, logits) - y * logits).sum() + _PULL * ((weights - _START) ** 2).sum()
