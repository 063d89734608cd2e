"""Recall at every strength of logit adjustment, from one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from sgg_jax.data.scenes import Scene
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.matching import Protocol, match
from sgg_jax.evaluation.metrics import KS, TRIPLES_PER_BATCH, Totals
from sgg_jax.evaluation.predictions import Prediction
from sgg_jax.losses.debiasing import STRENGTHS, Adjustment

Point = dict[str, float]  # "strength", and the metrics at that strength
# These need only each pair's best predicates, which halves the work.
_METRICS = "R", "mR", "mR_pooled", "F"


class Curve:
    """Collects unadjusted predictions, and scores them at each of `STRENGTHS`."""

    def __init__(
        self,
        adjustment: Adjustment,
        predicates: Sequence[str],
        protocol: Protocol,
        graph_of: Callable[[Prediction], Graph],
    ) -> None:
        self._adjustments = [adjustment._replace(strength=strength) for strength in STRENGTHS]
        plain = replace(protocol, name="visual-genome")
        self._totals = [Totals(predicates, plain, None) for _ in STRENGTHS]
        self._protocol, self._graph_of = protocol, graph_of
        self._waiting: list[tuple[Scene, Prediction]] = []
        self._pairs = 0

    def add(self, scene: Scene, prediction: Prediction) -> None:
        if len(scene.relations):
            self._waiting.append((scene, prediction))
            self._pairs += len(prediction.predicate_scores) + len(scene.relations)
        if self._pairs >= TRIPLES_PER_BATCH:
            self._score_waiting()

    def _score_waiting(self) -> None:
        scenes = [scene for scene, _ in self._waiting]
        for adjustment, totals in zip(self._adjustments, self._totals, strict=True):
            graphs = [
                self._graph_of(prediction.adjusted(adjustment)) for _, prediction in self._waiting
            ]
            totals.add(scenes, graphs, match(scenes, graphs, max(KS), self._protocol))
        self._waiting, self._pairs = [], 0

    def points(self, summed: Callable[[np.ndarray], np.ndarray] | None = None) -> list[Point]:
        if self._waiting:
            self._score_waiting()
        points = []
        for strength, totals in zip(STRENGTHS, self._totals, strict=True):
            if summed:
                totals.combine(summed)
            metrics = totals.evaluation().metrics.items()
            kept = {key: value for key, value in metrics if key.partition("@")[0] in _METRICS}
            points.append({"strength": strength, **kept})
        return points


def best_point(curve: Sequence[Point], metric: str) -> Point:
    """Returns the best point. Ties go to the lowest strength."""
    return max(curve, key=lambda point: point[metric])
