"""The training loop: steps, checkpoints, validation and stopping."""

import itertools
import logging
import signal
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial

import jax
import numpy as np

from sgg_jax.config.plugins import naming_users_lines
from sgg_jax.features.stored_photos import SplitWithMaps
from sgg_jax.models.interface import Variables
from sgg_jax.models.variables import variable_shapes
from sgg_jax.runs.checkpoints import Checkpoints
from sgg_jax.runs.folder import RunFolder
from sgg_jax.runs.progress import Plateau, Progress
from sgg_jax.training import reinforcement
from sgg_jax.training.batches import MapBatches, TrainingBatches
from sgg_jax.training.job import Job
from sgg_jax.training.monitor import Monitor
from sgg_jax.training.objective import supervised
from sgg_jax.training.sides import flips_for
from sgg_jax.training.step import TrainState, build_step, initial_state
from sgg_jax.training.validation import Validator, training_temperature

_log = logging.getLogger(__name__)
_ASK_EVERY = 20
_FITTED_BATCHES = 20


class Trainer:
    def __init__(
        self, job: Job, folder: RunFolder, checkpoints: Checkpoints, signals: list[int]
    ) -> None:
        """`signals` gathers those that arrive, and training stops at the first."""
        self._job, self._settings, self._devices = job, job.settings, job.devices
        self._folder, self._checkpoints, self._signals = folder, checkpoints, signals
        self._progress = Progress()

    @cached_property
    def _validator(self) -> Validator:
        return Validator(self._job)

    def run(self, first_variables: Callable[[], Variables]) -> None:
        """Trains from the newest checkpoint, or else from `first_variables()`."""
        latest = self._checkpoints.latest_step()
        if not self._job.parts.learns:
            if latest is None:
                variables, self._progress.temperature = first_variables(), 1.0
                if self._settings.adjustment.is_chosen():
                    self._validator.validate(variables, self._progress)
                self._save(variables=variables)
            return
        if latest is not None:
            self._progress = self._checkpoints.newest_progress()
            if self._progress.finished(self._settings):
                _log.info("%s already finished at step %d", self._folder.path, latest)
                return
            _log.info("resuming %s from step %d", self._folder.path, latest)
        state = (
            initial_state(first_variables(), self._settings)
            if latest is None
            else self._restored(latest)
        )
        size = sum(leaf.size for leaf in jax.tree.leaves(state.variables["params"]))
        _log.info("training %.1f M parameters on %s", size / 1e6, self._devices)
        if self._job.validation is None:
            _log.warning("no validation relations: plateaus go unseen and the last step is kept")
        else:
            _ = self._validator  # finds missing photos before the first step
        if not self._progress.stage_finished(self._settings):
            self._loop(state)
        if not self._progress.finished(self._settings) and not self._told_to_stop():
            self._loop(self._begin_reinforcement(state))
        if step := self._progress.stopped_at(self._settings):
            _log.info("saved step %d; run the same command to resume", step)

    def _begin_reinforcement(self, like: TrainState) -> TrainState:
        progress = self._progress
        _log.info("reinforcing the tree of step %d", progress.best_step)
        variables = self._checkpoints.tree(progress.best_step, "variables", like.variables)
        progress.reinforced_from, progress.plateau = progress.step, Plateau()
        return initial_state(variables, self._settings)

    def _restored(self, step: int) -> TrainState:
        shapes = variable_shapes(self._job.model)
        like = jax.eval_shape(lambda variables: initial_state(variables, self._settings), shapes)
        variables = self._checkpoints.tree(step, "variables", like.variables)
        moments = self._checkpoints.tree(step, "optimizer", like.optimizer)
        steps_done = np.int32(self._progress.stage(self._settings)[1])
        seed = np.uint32(self._settings.seed)
        return TrainState(variables, moments, steps_done, self._rate_scale(), seed)

    def _rate_scale(self) -> np.float32:
        return np.float32(self._settings.optimizer.decay**self._progress.plateau.decays)

    def _loop(self, state: TrainState) -> None:
        (settings, steps_done), progress = self._progress.stage(self._settings), self._progress
        rewarded = progress.reinforced_from is not None
        parts, model, _, training, *_ = self._job
        flips = None if rewarded else flips_for(settings, training)
        objective = supervised(parts, model, flips)
        if rewarded:
            rollouts = settings.reinforcement.rollouts
            objective = partial(reinforcement.objective, model, rollouts=rollouts)
        step = build_step(model, settings, self._devices, objective)
        sampler = parts.built("sampler", model.data)
        options = settings, sampler, self._devices, rewarded
        if model.data.maps:
            split = SplitWithMaps(training, self._job.photos)
            batches: TrainingBatches = MapBatches(split, flips, *options)
        else:
            batches = TrainingBatches(training, *options)
        state, before = self._devices.replicate(state), progress.step - steps_done
        last, silent = before + settings.steps, self._devices.process > 0

        def check_inputs(step: int) -> None:
            batches.check_finite(step - before - 1)

        with (
            naming_users_lines(),
            Monitor(self._folder.tensorboard, progress.step, last, check_inputs, silent) as monitor,
            closing(batches.after(steps_done)) as upcoming,
        ):
            while not progress.stage_finished(self._settings) and not self._told_to_stop():
                if progress.validation_due:
                    self._validate(state.variables, monitor)
                    state = state._replace(rate_scale=self._devices.replicate(self._rate_scale()))
                    continue
                for batch in upcoming:
                    state, scalars = step(state, batch)
                    progress.step += 1
                    monitor.add(progress.step, scalars)
                    due = progress.step % settings.validation.every == 0 or progress.step == last
                    # Processes must stop at the same step, and asking them at each is too slow.
                    asked = self._devices.processes == 1 or progress.step % _ASK_EVERY == 0
                    if due or (asked and self._told_to_stop()):
                        break
                monitor.catch_up()
                monitor.flush()
                # Saving comes first, so that a validation that fails loses no step.
                progress.validation_due = due and self._job.validation is not None
                if self._job.validation is None and progress.step == last:
                    with closing(batches.after(0)) as first:
                        some = itertools.islice(first, _FITTED_BATCHES)
                        progress.temperature = training_temperature(
                            self._job, state.variables, some
                        )
                self._save(variables=state.variables, optimizer=state.optimizer)

    def _told_to_stop(self) -> bool:
        """Whether any process has had a signal. The others then take it as their own."""
        told = bool(self._devices.summed(np.array(len(self._signals))))
        if told and not self._signals:
            self._signals.append(signal.SIGTERM)
        return told

    def _validate(self, variables: Variables, monitor: Monitor) -> None:
        progress = self._progress
        monitor.write(progress.step, "val", self._validator.validate(variables, progress))
        monitor.flush()
        if not self._devices.process:
            self._checkpoints.save_validation(progress)

    def _save(self, **trees: object) -> None:
        if self._progress.best_score is None:
            self._progress.best_step = self._progress.step
        self._checkpoints.save(self._progress, **self._devices.for_saving(trees))
