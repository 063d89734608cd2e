"""Training from a config to a run folder."""

import logging
import signal
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import msgspec
import numpy as np
from ml_collections import ConfigDict

from sgg_jax.config import settings_from
from sgg_jax.data.scenes import Examples
from sgg_jax.data.sources import open_store
from sgg_jax.data.statistics import count_statistics
from sgg_jax.data.store import Store
from sgg_jax.devices import Devices
from sgg_jax.errors import SggError, located
from sgg_jax.evaluation.inference import Predictor
from sgg_jax.evaluation.splits import evaluate_split
from sgg_jax.features.completion import with_every_union
from sgg_jax.formats.named import lasting_name
from sgg_jax.models.building import (
    Variables,
    build_model,
    initial_variables,
    variable_shapes,
    with_label_embeddings,
    with_word_vectors,
)
from sgg_jax.models.compatibility import check_features, check_settings
from sgg_jax.models.weights import WordVectors
from sgg_jax.runs.checkpoints import Checkpoints
from sgg_jax.runs.folder import FORMAT_VERSION, RunFolder, RunRecord
from sgg_jax.runs.run import Run, load_run
from sgg_jax.settings import Effect, Settings
from sgg_jax.training import reinforcement
from sgg_jax.training.batches import TrainingBatches
from sgg_jax.training.monitor import Monitor
from sgg_jax.training.optimizer import Plateau
from sgg_jax.training.signals import deferred_signals
from sgg_jax.training.step import TrainState, build_step, initial_state, supervised

_log = logging.getLogger(__name__)
_ASK_EVERY = 20


class Progress(msgspec.Struct):
    """What a checkpoint holds besides arrays."""

    step: int = 0
    best_step: int = 0  # the newest step until a validation says better
    best_score: float | None = None
    plateau: Plateau = Plateau()
    reinforced_from: int | None = None  # the step at which supervised training ended


def train(config: ConfigDict, workdir: str | Path, devices: Devices | None = None) -> Run:
    """Trains, or resumes where `workdir` stopped, and returns the best checkpoint."""
    settings = settings_from(config)
    check_settings(settings)
    folder = RunFolder(Path(workdir).expanduser())
    with open_store(settings.data, settings.task == "sgdet") as store:
        check_features(settings, store.spec)
        if not store["train"].relation_counts.any():
            raise SggError(f"{store.name}: the train split has no relation to learn from")
        photos = settings.photos and lasting_name(settings.photos)
        settings = msgspec.structs.replace(settings, data=store.name, photos=photos)
        settings, word_vectors = with_word_vectors(
            with_label_embeddings(settings, store.spec), store.vocabulary
        )
        model = build_model(settings, store.vocabulary)
        record = RunRecord(FORMAT_VERSION, settings, store.spec, store.fingerprint)
        devices = devices or Devices()
        with nullcontext() if devices.process else folder.claimed(record):
            devices.summed(np.zeros(1))  # the others wait until the first has the folder
            with deferred_signals() as signals, Checkpoints(folder.checkpoints) as checkpoints:
                trainer = _Trainer(settings, model, store, folder, checkpoints, devices)
                trainer.run(word_vectors, signals)
    return load_run(folder.path)


class _Trainer:
    def __init__(
        self,
        settings: Settings,
        model: nn.Module,
        store: Store,
        folder: RunFolder,
        checkpoints: Checkpoints,
        devices: Devices,
    ) -> None:
        self._settings, self._model, self._store = settings, model, store
        self._folder, self._checkpoints, self._devices = folder, checkpoints, devices
        self._progress = Progress()
        self._validation = store["val"] if "val" in store.splits else None
        self._examples: Examples | None = None
        kind = settings.validation.effect or settings.effect
        effect = Effect(kind, settings.effect_baseline, settings.effect_subtract)
        self._predictor = Predictor(model, store.spec, effect, devices.local())

    def run(self, word_vectors: WordVectors | None, signals: list[int]) -> None:
        latest = self._checkpoints.latest_step()
        if self._settings.model.head == "frequency":
            if latest is None:
                self._save(variables=self._first_variables(None))
            return
        if latest is not None:
            self._progress = msgspec.convert(self._checkpoints.progress(latest), Progress)
            if self._finished():
                _log.info("%s already finished at step %d", self._folder.path, latest)
                return
            _log.info("resuming %s from step %d", self._folder.path, latest)
        state = (
            initial_state(self._first_variables(word_vectors), self._settings)
            if latest is None
            else self._restored(latest)
        )
        size = sum(leaf.size for leaf in jax.tree.leaves(state.variables["params"]))
        _log.info("training %.1f M parameters on %s", size / 1e6, self._devices)
        if self._validation is None or not self._validation.relation_counts.any():
            self._validation = None
            _log.warning("no validation relations: plateaus go unseen and the last step is kept")
        else:
            photos = self._settings.photos
            self._examples = with_every_union(
                self._store, self._validation, photos, self._devices.local(), keep=True
            )
        if not self._stage_finished():
            self._loop(state, signals)
        if not self._finished() and not self._told_to_stop(signals):
            self._loop(self._begin_reinforcement(state), signals)
        if not self._finished():
            _log.info("saved step %d; the same command resumes from it", self._progress.step)

    def _begin_reinforcement(self, like: TrainState) -> TrainState:
        progress = self._progress
        _log.info("reinforcing the tree of step %d", progress.best_step)
        variables = self._checkpoints.tree(progress.best_step, "variables", like.variables)
        progress.reinforced_from, progress.plateau = progress.step, Plateau()
        return initial_state(variables, self._settings)

    def _stage(self) -> tuple[Settings, int]:
        """The current stage's settings, and the steps that it has done."""
        progress = self._progress
        if progress.reinforced_from is None:
            return self._settings, progress.step
        return reinforcement.stage_settings(
            self._settings
        ), progress.step - progress.reinforced_from

    def _first_variables(self, word_vectors: WordVectors | None) -> Variables:
        store, overlapping = self._store, self._settings.model.count_pairs == "overlapping"
        statistics = count_statistics(store["train"].scenes(), store.vocabulary, overlapping)
        if not self._devices.process:
            self._folder.save_classes(store.vocabulary, statistics)
            if store.spec.weights:
                self._folder.save_extractor(store.extractor_weights())
        return initial_variables(
            self._model, store.spec, statistics, self._settings.seed, word_vectors
        )

    def _restored(self, step: int) -> TrainState:
        shapes = variable_shapes(self._model, self._store.spec)
        like = jax.eval_shape(lambda variables: initial_state(variables, self._settings), shapes)
        variables = self._checkpoints.tree(step, "variables", like.variables)
        moments = self._checkpoints.tree(step, "optimizer", like.optimizer)
        steps_done, seed = np.int32(self._stage()[1]), np.uint32(self._settings.seed)
        return TrainState(variables, moments, steps_done, self._rate_scale(), seed)

    def _rate_scale(self) -> np.float32:
        return np.float32(self._settings.optimizer.decay**self._progress.plateau.decays)

    def _stage_finished(self) -> bool:
        settings, steps_done = self._stage()
        decays = self._progress.plateau.decays
        return steps_done >= settings.steps or decays >= settings.optimizer.max_decays

    def _finished(self) -> bool:
        last = not self._settings.reinforcement.steps or self._progress.reinforced_from is not None
        return last and self._stage_finished()

    def _loop(self, state: TrainState, signals: list[int]) -> None:
        (settings, steps_done), progress = self._stage(), self._progress
        rewarded, objective = progress.reinforced_from is not None, supervised
        if rewarded:
            objective = partial(reinforcement.objective, rollouts=settings.reinforcement.rollouts)
        step = build_step(self._model, settings, self._devices, objective)
        batches = TrainingBatches(self._store["train"], settings, self._devices, rewarded)
        state, last = self._devices.replicate(state), progress.step - steps_done + settings.steps
        silent = self._devices.process > 0
        with (
            Monitor(self._folder.tensorboard, progress.step, last, silent) as monitor,
            closing(batches.after(steps_done)) as upcoming,
        ):
            for batch in upcoming:
                state, scalars = step(state, batch)
                progress.step += 1
                monitor.add(progress.step, scalars)
                due = progress.step % settings.validation.every == 0 or self._stage_finished()
                # Processes must stop at the same step, and asking them all is too slow for each.
                asked = due or self._devices.processes == 1 or progress.step % _ASK_EVERY == 0
                stopping = asked and self._told_to_stop(signals)
                if not due and not stopping:
                    continue
                monitor.catch_up()
                if due:
                    self._validate(state.variables, monitor)
                    state = state._replace(rate_scale=self._devices.replicate(self._rate_scale()))
                self._save(variables=state.variables, optimizer=state.optimizer)
                if self._stage_finished() or self._told_to_stop(signals):
                    break

    def _told_to_stop(self, signals: list[int]) -> bool:
        """If one process was, the others take the signal as their own."""
        told = bool(self._devices.summed(np.array(len(signals))))
        if told and not signals:
            signals.append(signal.SIGTERM)
        return told

    def _validate(self, variables: Variables, monitor: Monitor) -> None:
        if self._validation is None:
            return
        settings, progress = self._stage()[0], self._progress
        with located(f"training stopped: validation at step {progress.step}"):
            metrics = evaluate_split(
                self._predictor,
                variables,
                self._validation,
                task=settings.task,
                model_vocabulary=self._store.vocabulary,
                examples=self._examples,
                among=self._devices,
            ).metrics
        monitor.write(progress.step, "val", metrics)
        score = metrics[settings.validation.metric]
        if progress.best_score is None or score > progress.best_score:
            progress.best_step, progress.best_score = progress.step, score
        decays = progress.plateau.decays
        # A last check off the grid must not count, or a run given more steps would differ.
        if (
            settings.optimizer.schedule == "plateau"
            and progress.step % settings.validation.every == 0
        ):
            progress.plateau = progress.plateau.after(score, settings.optimizer)
        shown = dict.fromkeys([settings.validation.metric, "R@100", "mR@100"])
        _log.info(
            "step %d: validation %s%s",
            progress.step,
            ", ".join(f"{name} {metrics[name]:.2f}" for name in shown),
            " (a plateau)" if progress.plateau.decays > decays else "",
        )

    def _save(self, **trees: object) -> None:
        progress = self._progress
        if progress.best_score is None:
            progress.best_step = progress.step
        saved = self._devices.for_saving(trees)
        self._checkpoints.save(progress.step, msgspec.to_builtins(progress), **saved)
