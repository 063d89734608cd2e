"""Training from a config to a run folder."""

import logging
import signal
from collections.abc import Mapping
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
from sgg_jax.data.statistics import check_table_size, count_statistics
from sgg_jax.data.store import Split, Store
from sgg_jax.devices import Devices
from sgg_jax.errors import SggError, located
from sgg_jax.evaluation.curve import best_point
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
from sgg_jax.runs.checksums import set_aside_damaged
from sgg_jax.runs.folder import FORMAT_VERSION, RunFolder, RunRecord
from sgg_jax.runs.loading import load_run
from sgg_jax.runs.run import Run
from sgg_jax.settings import Effect, Settings
from sgg_jax.signals import deferred_signals
from sgg_jax.training import reinforcement
from sgg_jax.training.batches import TrainingBatches
from sgg_jax.training.monitor import Monitor
from sgg_jax.training.objective import supervised
from sgg_jax.training.optimizer import Plateau
from sgg_jax.training.progress import Progress
from sgg_jax.training.step import TrainState, build_step, initial_state

_log = logging.getLogger(__name__)
_ASK_EVERY = 20


def train(config: ConfigDict, workdir: str | Path, devices: Devices | None = None) -> Run:
    """Trains, or resumes where `workdir` stopped, and returns the best checkpoint."""
    settings = settings_from(config)
    check_settings(settings)
    folder = RunFolder(Path(workdir).expanduser())
    with open_store(settings.data, settings.task == "sgdet") as store:
        splits = {name: store[name] for name in ("train", *{"val"}.intersection(store.splits))}
        with located(store.name):
            _check_data(settings, splits["train"], _validation(splits))
        photos = settings.photos and lasting_name(settings.photos)
        settings = msgspec.structs.replace(settings, data=store.name, photos=photos)
        settings, word_vectors = with_word_vectors(
            with_label_embeddings(settings, store.spec), store.vocabulary
        )
        model = build_model(settings, store.vocabulary)
        summaries = {name: split.summary() for name, split in splits.items()}
        record = RunRecord(FORMAT_VERSION, settings, store.spec, store.fingerprint, summaries)
        devices = devices or Devices()
        with nullcontext() if devices.process else folder.claimed(record, store.vocabulary):
            if not devices.process:
                set_aside_damaged(folder.checkpoints)
            devices.summed(np.zeros(1))  # the others wait until the first has the folder
            with deferred_signals() as signals, Checkpoints(folder.checkpoints) as checkpoints:
                trainer = _Trainer(settings, model, store, splits, folder, checkpoints, devices)
                trainer.run(word_vectors, signals)
    # The fusion is named, since the caller's own config may keep it anywhere.
    return load_run(folder.path, settings.model.fusion if settings.model.head == "causal" else None)


def _validation(splits: Mapping[str, Split]) -> Split | None:
    """One with no relation is as good as none."""
    return splits["val"] if "val" in splits and splits["val"].relation_counts.any() else None


def _check_data(settings: Settings, training: Split, validation: Split | None) -> None:
    check_features(settings, training.spec)
    check_table_size(training.vocabulary)
    if not training.relation_counts.any():
        raise SggError("the train split has no relation to learn from")
    if settings.adjustment.is_chosen() and validation is None:
        raise SggError(
            "has no validation relations to choose the adjustment on; add a val split, or set "
            "adjustment.strength"
        )


class _Trainer:
    def __init__(
        self,
        settings: Settings,
        model: nn.Module,
        store: Store,
        splits: Mapping[str, Split],
        folder: RunFolder,
        checkpoints: Checkpoints,
        devices: Devices,
    ) -> None:
        self._settings, self._model, self._store = settings, model, store
        self._folder, self._checkpoints, self._devices = folder, checkpoints, devices
        self._progress = Progress()
        self._training, self._validation = splits["train"], _validation(splits)
        self._examples: Examples | None = None
        kind = settings.validation.effect or settings.effect
        effect = Effect(kind, settings.effect_baseline, settings.effect_subtract)
        self._predictor = Predictor(model, store.spec, effect, devices.local())

    def run(self, word_vectors: WordVectors | None, signals: list[int]) -> None:
        latest = self._checkpoints.latest_step()
        if self._settings.model.head == "frequency":
            if latest is None:
                variables = self._first_variables(None)
                if self._settings.adjustment.is_chosen():
                    self._examples = self._validation_examples()
                    self._validate(variables)
                self._save(variables=variables)
            return
        if latest is not None:
            self._progress = msgspec.convert(self._checkpoints.progress(latest), Progress)
            if self._progress.finished(self._settings):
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
        if self._validation is None:
            _log.warning("no validation relations: plateaus go unseen and the last step is kept")
        else:
            self._examples = self._validation_examples()
        if not self._progress.stage_finished(self._settings):
            self._loop(state, signals)
        if not self._progress.finished(self._settings) and not self._told_to_stop(signals):
            self._loop(self._begin_reinforcement(state), signals)
        if not self._progress.finished(self._settings):
            self._checkpoints.wait()
            _log.info("saved step %d; the same command resumes from it", self._progress.step)

    def _begin_reinforcement(self, like: TrainState) -> TrainState:
        progress = self._progress
        _log.info("reinforcing the tree of step %d", progress.best_step)
        variables = self._checkpoints.tree(progress.best_step, "variables", like.variables)
        progress.reinforced_from, progress.plateau = progress.step, Plateau()
        return initial_state(variables, self._settings)

    def _first_variables(self, word_vectors: WordVectors | None) -> Variables:
        store, overlapping = self._store, self._settings.model.count_pairs == "overlapping"
        statistics = count_statistics(self._training.scenes(), store.vocabulary, overlapping)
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
        steps_done = np.int32(self._progress.stage(self._settings)[1])
        seed = np.uint32(self._settings.seed)
        return TrainState(variables, moments, steps_done, self._rate_scale(), seed)

    def _rate_scale(self) -> np.float32:
        return np.float32(self._settings.optimizer.decay**self._progress.plateau.decays)

    def _loop(self, state: TrainState, signals: list[int]) -> None:
        (settings, steps_done), progress = self._progress.stage(self._settings), self._progress
        rewarded = progress.reinforced_from is not None
        objective = supervised(settings, self._training)
        if rewarded:
            objective = partial(reinforcement.objective, rollouts=settings.reinforcement.rollouts)
        step = build_step(self._model, settings, self._devices, objective)
        batches = TrainingBatches(self._training, settings, self._devices, rewarded)
        state, before = self._devices.replicate(state), progress.step - steps_done
        last, silent = before + settings.steps, self._devices.process > 0

        def check_inputs(step: int) -> None:
            batches.check_finite(step - before - 1)

        with (
            Monitor(self._folder.tensorboard, progress.step, last, check_inputs, silent) as monitor,
            closing(batches.after(steps_done)) as upcoming,
        ):
            for batch in upcoming:
                state, scalars = step(state, batch)
                progress.step += 1
                monitor.add(progress.step, scalars)
                due = progress.step % settings.validation.every == 0
                due |= progress.stage_finished(self._settings)
                # Processes must stop at the same step, and asking them all is too slow for each.
                asked = due or self._devices.processes == 1 or progress.step % _ASK_EVERY == 0
                stopping = asked and self._told_to_stop(signals)
                if not due and not stopping:
                    continue
                monitor.catch_up()
                if due:
                    self._validate(state.variables, monitor)
                    state = state._replace(rate_scale=self._devices.replicate(self._rate_scale()))
                monitor.flush()
                self._save(variables=state.variables, optimizer=state.optimizer)
                if progress.stage_finished(self._settings) or self._told_to_stop(signals):
                    break

    def _told_to_stop(self, signals: list[int]) -> bool:
        """If one process was, the others take the signal as their own."""
        told = bool(self._devices.summed(np.array(len(signals))))
        if told and not signals:
            signals.append(signal.SIGTERM)
        return told

    def _validation_examples(self) -> Examples:
        assert self._validation is not None
        photos, devices = self._settings.photos, self._devices.local()
        return with_every_union(self._store, self._validation, photos, devices, keep=True)

    def _validate(self, variables: Variables, monitor: Monitor | None = None) -> None:
        if self._validation is None:
            return
        settings, progress = self._progress.stage(self._settings)[0], self._progress
        adjusting = settings.adjustment.is_chosen()
        with located(f"training stopped: validation at step {progress.step}"):
            evaluation = evaluate_split(
                self._predictor,
                variables,
                self._validation,
                task=settings.task,
                model_vocabulary=self._store.vocabulary,
                examples=self._examples,
                among=self._devices,
                training_counts=self._training.predicate_counts() if adjusting else None,
                curve=adjusting,
            )
        metrics = evaluation.metrics
        if monitor:
            monitor.write(progress.step, "val", metrics)
        score = metrics[settings.validation.metric]
        if progress.best_score is None or score > progress.best_score:
            progress.best_step, progress.best_score = progress.step, score
            if curve := evaluation.adjustment_curve:
                progress.best_adjustment = best_point(curve, settings.adjustment.metric)["strength"]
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
