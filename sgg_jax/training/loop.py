"""Training from a config to a run folder."""

import logging
import signal
from collections.abc import Mapping
from contextlib import closing, nullcontext
from functools import cached_property, partial
from pathlib import Path

import flax.linen as nn
import jax
import msgspec
import numpy as np
from ml_collections import ConfigDict

from sgg_jax._internal.devices import Devices
from sgg_jax._internal.signals import deferred_signals
from sgg_jax.config import plugins
from sgg_jax.config.loading import settings_from
from sgg_jax.config.schema import Settings
from sgg_jax.data.overlap import Hashes, check_unseen, scene_hashes
from sgg_jax.data.statistics import check_table_size, count_statistics
from sgg_jax.data.store.opening import open_store
from sgg_jax.data.store.reading import Split, Store
from sgg_jax.errors import SggError, explaining_memory, located
from sgg_jax.formats.named import lasting_name
from sgg_jax.models.building import (
    Variables,
    build_model,
    fusion_probe,
    initial_variables,
    variable_shapes,
    with_label_embeddings,
    with_word_vectors,
)
from sgg_jax.models.compatibility import check_features, check_settings
from sgg_jax.models.fusions import is_users_own
from sgg_jax.models.weights import WordVectors
from sgg_jax.runs.checkpoints import Checkpoints
from sgg_jax.runs.checksums import set_aside_damaged
from sgg_jax.runs.claiming import claimed, continuing
from sgg_jax.runs.code import keep_code
from sgg_jax.runs.folder import RunFolder, RunRecord
from sgg_jax.runs.loading import load_run
from sgg_jax.runs.progress import Plateau, Progress
from sgg_jax.runs.run import Run
from sgg_jax.training import reinforcement
from sgg_jax.training.batches import TrainingBatches
from sgg_jax.training.monitor import Monitor
from sgg_jax.training.objective import supervised
from sgg_jax.training.step import TrainState, build_step, initial_state
from sgg_jax.training.validation import Validator

_log = logging.getLogger(__name__)
_ASK_EVERY = 20
_LESS_MEMORY = (
    "Saved steps are kept, and resume with more memory or devices. For a new run, lower "
    "batch_size, sampling.max_pairs or the model's widths"
)


def train(config: ConfigDict, workdir: str | Path, devices: Devices | None = None) -> Run:
    """Trains, or resumes where `workdir` stopped, and returns the best checkpoint."""
    settings = settings_from(config)
    check_settings(settings)
    folder = RunFolder(Path(workdir).expanduser())
    with open_store(settings.data, settings.task == "sgdet") as store:
        splits = {name: store[name] for name in ("train", *{"val"}.intersection(store.splits))}
        hashes = scene_hashes(splits["train"].scenes(), store.vocabulary)
        with located(store.name):
            _check_data(settings, splits["train"], _validation(splits), hashes)
        photos = settings.photos and lasting_name(settings.photos)
        settings = msgspec.structs.replace(settings, data=store.name, photos=photos)
        settings, word_vectors = with_word_vectors(
            with_label_embeddings(settings, store.spec), store.vocabulary
        )
        source = plugins.source_of(settings.model.fusion)
        model = build_model(settings, store.vocabulary)
        summaries = {name: split.summary() for name, split in splits.items()}
        about = store.spec, store.fingerprint, summaries, fusion_probe(model)
        record = continuing(folder, RunRecord.new(settings, *about))
        devices = devices or Devices()
        with nullcontext() if devices.process else claimed(folder, record, store.vocabulary):
            if not devices.process:
                set_aside_damaged(folder.checkpoints)
                folder.save_scene_hashes(hashes)
                folder.save_record(record, store.vocabulary)
                if is_users_own(settings.model):
                    keep_code(settings.model.fusion, source, folder.fusion_copy)
            devices.wait_for_all()
            with deferred_signals() as signals, Checkpoints(folder.checkpoints) as checkpoints:
                trainer = _Trainer(
                    record.config, model, store, splits, folder, checkpoints, devices
                )
                with explaining_memory(_LESS_MEMORY):
                    trainer.run(word_vectors, signals)
            devices.wait_for_all()
    return load_run(folder.path, trust_code=True)


def _validation(splits: Mapping[str, Split]) -> Split | None:
    """Returns the validation split, or None if it has no relations."""
    return splits["val"] if "val" in splits and splits["val"].relation_counts.any() else None


def _check_data(
    settings: Settings, training: Split, validation: Split | None, trained: Hashes
) -> None:
    check_features(settings, training.spec)
    check_table_size(training.vocabulary)
    if not training.relation_counts.any():
        raise SggError("the train split has no relation to learn from")
    if settings.adjustment.is_chosen() and validation is None:
        raise SggError(
            "has no validation relations to choose the adjustment on; add a val split, or set "
            "adjustment.strength"
        )
    if validation is not None:
        with located("val split"):
            where = "those of the train split"
            check_unseen(validation.scenes(), validation.vocabulary, trained, where)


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

    @cached_property
    def _validator(self) -> Validator:
        assert self._validation is not None
        splits = self._training, self._validation
        return Validator(self._settings, self._model, self._store, *splits, self._devices)

    def run(self, word_vectors: WordVectors | None, signals: list[int]) -> None:
        latest = self._checkpoints.latest_step()
        if self._settings.model.head == "frequency":
            if latest is None:
                variables = self._first_variables(None)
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
            initial_state(self._first_variables(word_vectors), self._settings)
            if latest is None
            else self._restored(latest)
        )
        size = sum(leaf.size for leaf in jax.tree.leaves(state.variables["params"]))
        _log.info("training %.1f M parameters on %s", size / 1e6, self._devices)
        if self._validation is None:
            _log.warning("no validation relations: plateaus go unseen and the last step is kept")
        else:
            _ = self._validator  # finds missing photos before the first step
        if not self._progress.stage_finished(self._settings):
            self._loop(state, signals)
        if not self._progress.finished(self._settings) and not self._told_to_stop(signals):
            self._loop(self._begin_reinforcement(state), signals)
        if step := self._progress.stopped_at(self._settings):
            _log.info("saved step %d; run the same command to resume", step)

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
            while not progress.stage_finished(self._settings) and not self._told_to_stop(signals):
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
                    if due or (asked and self._told_to_stop(signals)):
                        break
                monitor.catch_up()
                monitor.flush()
                # Saving comes first, so that a validation that fails loses no step.
                progress.validation_due = due and self._validation is not None
                self._save(variables=state.variables, optimizer=state.optimizer)

    def _told_to_stop(self, signals: list[int]) -> bool:
        """If one process was, the others take the signal as their own."""
        told = bool(self._devices.summed(np.array(len(signals))))
        if told and not signals:
            signals.append(signal.SIGTERM)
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
