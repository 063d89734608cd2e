"""Scores a model during training, and keeps track of its best step."""

import logging

from sgg_jax.config.schema import Effect
from sgg_jax.errors import located
from sgg_jax.evaluation.curve import best_point
from sgg_jax.evaluation.inference import Predictor
from sgg_jax.evaluation.metrics import Evaluation
from sgg_jax.evaluation.splits import Evaluator, Request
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
        about = settings.task, store.vocabulary, training.predicate_counts(), devices
        self._evaluators = {
            effect: Evaluator(Predictor(model, effect, devices.local()), *about)
            for effect in {self._effect, Effect.of(settings)}
        }
        self._examples = photos.examples(split, for_heads=bool(model.data.maps), keep=True)

    def validate(self, variables: Variables, progress: Progress) -> dict[str, float]:
        """Returns the metrics, and updates the best step and the plateau in `progress`."""
        settings = progress.stage(self._settings)[0]
        with located(f"training stopped: validation at step {progress.step}"):
            evaluation = self._evaluate(variables, self._effect)
            score = evaluation.metrics[settings.validation.metric]
            if progress.best_score is None or score > progress.best_score:
                progress.best_step, progress.best_score = progress.step, score
                if settings.adjustment.is_chosen():
                    progress.best_adjustment = self._best_strength(variables, evaluation)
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

    def _best_strength(self, variables: Variables, validated: Evaluation) -> float:
        """Chooses the adjustment under the config's own effect, which predictions will use."""
        own = Effect.of(self._settings)
        curve = validated.adjustment_curve or self._evaluate(variables, own).adjustment_curve
        return best_point(curve or (), self._settings.adjustment.metric)["strength"]

    def _evaluate(self, variables: Variables, effect: Effect) -> Evaluation:
        curve = self._settings.adjustment.is_chosen() and effect == Effect.of(self._settings)
        evaluator = self._evaluators[effect]
        return evaluator.evaluate(variables, self._split, Request(curve=curve), self._examples)
