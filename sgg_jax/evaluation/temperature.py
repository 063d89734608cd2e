"""Fits the temperature that makes a model's scores the likeliest probabilities."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int

from sgg_jax.data.pairs import assigned_pairs
from sgg_jax.data.scenes import Scene, pair_rows
from sgg_jax.evaluation.predictions import Prediction

# Neighbours are 5% apart, from 1/64 to 4.
_TEMPERATURES = 2 ** (np.arange(-84, 29, dtype=np.float32) / 14)
_MOST_PAIRS = 5000  # more would only take longer


class TemperatureFit:
    """Adds up the cross-entropy of the true predicates at each temperature.

    It is taken among the real predicates, as adjustment leaves the background alone.
    """

    def __init__(self) -> None:
        self._losses, self._pairs = np.zeros(len(_TEMPERATURES)), 0

    def add(
        self, scores: Float[np.ndarray, "pairs 1+predicates"], true: Int[np.ndarray, " pairs"]
    ) -> None:
        """Adds the pairs that have a true predicate, and that the model has not ruled out."""
        kept = (true > 0) & scores[:, 1:].any(axis=1)
        logits = np.log(scores[kept, 1:].clip(min=1e-30))
        for row, target in zip(
            logits - logits.max(axis=1, keepdims=True), true[kept] - 1, strict=True
        ):
            scaled = row / _TEMPERATURES[:, None]
            # The floor keeps a predicate with no score at all, as in FREQ, from deciding the fit.
            self._losses -= np.log(np.exp(scaled[:, target]) / np.exp(scaled).sum(axis=1) + 1e-6)
        self._pairs += kept.sum()

    def add_scene(self, scene: Scene, prediction: Prediction) -> None:
        """Adds the predicted pairs whose boxes and labels match a relation's."""
        if self._pairs < _MOST_PAIRS and len(scene.relations) and len(prediction.labels):
            found = replace(scene, boxes=prediction.boxes, labels=prediction.labels)
            ends, true = assigned_pairs(scene, found).pairs
            self.add(prediction.predicate_scores[pair_rows(ends, len(found.boxes))], true)

    def result(self, summed: Callable[[np.ndarray], np.ndarray] | None = None) -> float:
        """Returns the best temperature. With few pairs, a weak pull keeps it near one."""
        losses = summed(self._losses) if summed else self._losses
        return round(float(_TEMPERATURES[(losses + np.log(_TEMPERATURES) ** 2 / 2).argmin()]), 4)
