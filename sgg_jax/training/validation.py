"""Scores a model during training, and keeps track of its best step."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from sgg_jax.config.schema import NO_EFFECT, Effect
from sgg_jax.data.batch import Batch
from sgg_jax.errors import located
from sgg_jax.evaluation.curve import best_point
from sgg_jax.evaluation.inference import Predictor
from sgg_jax.evaluation.metrics import Evaluation
from sgg_jax.evaluation.splits import Evaluator, Request
from sgg_jax.evaluation.temperature import TemperatureFit
from sgg_jax.losses.debiasing import Adjustment
from sgg_jax.models.interface import Variables
from sgg_jax.runs.progress import Progress
from sgg_jax.training.job import Job

_log = logging.getLogger(__name__)


class Validator:
    def __init__(self, job: Job) -> None:
        parts, model, store, training, split, devices, photos = job
        settings = parts.settings
        assert split is not None
        self._settings, self._split = settings, split
        self._effect = Effect.of(settings, settings.validation.effect)
        self._counts, about = (
            training.predicate_counts(),
            (settings.task, store.vocabulary, devices),
        )
        self._summed = devices.summed
        self._evaluators = {
            effect: Evaluator(Predictor(model, effect, devices.local()), *about)
            for effect in {NO_EFFECT, self._effect, Effect.of(settings)}
        }
        self._examples = photos.examples(split, for_heads=bool(model.data.maps), keep=True)

    def validate(self, variables: Variables, progress: Progress) -> dict[str, float]:
        """Returns the metrics, and updates the best step and the plateau in `progress`."""
        settings = progress.stage(self._settings)[0]
        with located(f"training stopped: validation at step {progress.step}"):
            fit = TemperatureFit() if self._effect == NO_EFFECT else None
            evaluation = self._evaluate(variables, self._effect, Request(fit=fit))
            score = evaluation.metrics[settings.validation.metric]
            if progress.best_score is None or score > progress.best_score:
                progress.best_step, progress.best_score = progress.step, score
                if fit is None:
                    self._evaluate(variables, NO_EFFECT, Request(fit=(fit := TemperatureFit())))
                progress.temperature = fit.result(self._summed)
                if settings.adjustment.is_chosen():
                    progress.best_adjustment = self._best_strength(variables, progress.temperature)
        decays, on_grid = progress.plateau.decays, progress.step % settings.validation.every == 0
        # A last check off the grid must not count, or a run given more steps would differ.
        if settings.optimizer.schedule == "plateau" and on_grid:
            progress.plateau = progress.plateau.after(score, settings.optimizer)
        progress.validation_due = False
        shown = dict.fromkeys([settings.validation.metric, "R@100", "mR@100"])
        _log.info(
            "step %d: validation %s%s",
            progress.step,
            ", ".join(f"{name} {evaluation.metrics[name]:.2f}" for name in shown),
            " (a plateau)" if progress.plateau.decays > decays else "",
        )
        return evaluation.metrics

    def _best_strength(self, variables: Variables, temperature: float) -> float:
        """Chooses the adjustment under the config's own effect, which predictions will use."""
        rules = self._settings.adjustment
        request = Request(
            adjustment=Adjustment(self._counts, 0, temperature, rules.usual_boxes), curve=True
        )
        curve = self._evaluate(variables, Effect.of(self._settings), request).adjustment_curve
        return best_point(curve or (), rules.metric)["strength"]

    def _evaluate(self, variables: Variables, effect: Effect, request: Request) -> Evaluation:
        return self._evaluators[effect].evaluate(variables, self._split, request, self._examples)


def training_temperature(job: Job, variables: Variables, batches: Iterable[Batch]) -> float:
    """Fits the temperature on some training batches, for a run that has no validation data."""
    apply: Callable[..., Any] = job.model.apply
    predict = job.devices.local().map_shards(lambda *inputs: apply(*inputs).predicate_scores)
    fit, variables = TemperatureFit(), job.devices.replicate(variables)
    for batch in batches:
        scores, true = jax.device_get((predict(variables, batch), batch.predicates))
        fit.add(np.vstack(scores[:, 0]), true.ravel())
    return fit.result(job.devices.summed)
