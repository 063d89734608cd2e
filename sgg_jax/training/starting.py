"""Checks a config and its data, prepares the run folder and the first weights, and trains."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from ml_collections import ConfigDict

from sgg_jax._internal.devices import Devices
from sgg_jax._internal.signals import deferred_signals
from sgg_jax.config import plugins
from sgg_jax.config.loading import settings_from
from sgg_jax.config.schema import Settings
from sgg_jax.data.overlap import Hashes, check_unseen, scene_hashes
from sgg_jax.data.statistics import check_table_size, count_statistics, sparse_table_rows
from sgg_jax.data.store.opening import open_store
from sgg_jax.data.store.reading import Split, Store
from sgg_jax.errors import SggError, explaining_memory, located
from sgg_jax.formats.named import lasting_name
from sgg_jax.models.building import (
    Variables,
    build_model,
    fusion_probe,
    initial_variables,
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
from sgg_jax.runs.run import Run
from sgg_jax.training.job import Job
from sgg_jax.training.loop import Trainer
from sgg_jax.training.transfer import EarlierRun

_LESS_MEMORY = (
    "Saved steps are kept, and resume with more memory or devices. For a new run, lower "
    "batch_size, sampling.max_pairs or the model's widths"
)


def train(config: ConfigDict, workdir: str | Path, devices: Devices | None = None) -> Run:
    """Trains a model, or resumes the run in `workdir`, and returns its best checkpoint.

    Args:
        config: As `load_config` returns it.
        workdir: The run's folder.
        devices: All local devices, unless given.
    """
    settings, devices = settings_from(config), devices or Devices()
    check_settings(settings)
    folder = RunFolder(Path(workdir).expanduser())
    with open_store(settings.data, settings.task == "sgdet") as store:
        splits = {name: store[name] for name in ("train", *{"val"}.intersection(store.splits))}
        earlier = None
        if settings.init_from and not folder.has_checkpoint():
            earlier = EarlierRun(Path(settings.init_from).expanduser())
        hashes = _training_hashes(splits["train"], settings, folder, earlier)
        with located(store.name):
            _check_data(settings, splits["train"], _validation(splits), hashes)
        settings, word_vectors = with_word_vectors(
            _completed(settings, store, splits["train"]), store.vocabulary
        )
        source = plugins.source_of(settings.model.fusion)
        model = build_model(settings, store.vocabulary)
        summaries = {name: split.summary() for name, split in splits.items()}
        about = store.spec, store.fingerprint, summaries, fusion_probe(model)
        record = continuing(folder, RunRecord.new(settings, *about))
        if record.config != settings:
            model = build_model(record.config, store.vocabulary)
        job = Job(record.config, model, store, splits["train"], _validation(splits), devices)
        with (
            nullcontext() if devices.process else claimed(folder, record, store.vocabulary),
            explaining_memory(_LESS_MEMORY),
        ):
            if not devices.process:
                set_aside_damaged(folder.checkpoints)
                folder.save_scene_hashes(hashes)
                folder.save_record(record, store.vocabulary)
                if is_users_own(settings.model):
                    keep_code(settings.model.fusion, source, folder.fusion_copy)
            devices.wait_for_all()
            first = partial(_first_variables, job, folder, word_vectors, earlier)
            with deferred_signals() as signals, Checkpoints(folder.checkpoints) as checkpoints:
                Trainer(job, folder, checkpoints, signals).run(first)
            devices.wait_for_all()
    return load_run(folder.path, trust_code=True)


def _completed(settings: Settings, store: Store, training: Split) -> Settings:
    """Returns the settings with the store's defaults, and with paths that hold from any folder."""
    paths = {key: getattr(settings, key) for key in ("photos", "init_from")}
    lasting = {key: path and lasting_name(path) for key, path in paths.items()}
    rows = sparse_table_rows(training.scenes(), store.vocabulary)
    model = msgspec.structs.replace(settings.model, related_pairs=rows)
    settings = msgspec.structs.replace(settings, data=store.name, model=model, **lasting)
    return with_label_embeddings(settings, store.spec)


def _training_hashes(
    training: Split, settings: Settings, folder: RunFolder, earlier: EarlierRun | None
) -> Hashes:
    """A run has also learned from the scenes of the run that it starts from."""
    own = scene_hashes(training.scenes(), training.vocabulary)
    if earlier:
        return np.union1d(own, earlier.training_scenes.inherited())
    if settings.init_from and folder.record().config.init_from:
        return folder.scene_hashes()
    return own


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
            where = "those of the train split" + ", or of init_from's" * bool(settings.init_from)
            check_unseen(validation.scenes(), validation.vocabulary, trained, where)


def _first_variables(
    job: Job, folder: RunFolder, word_vectors: WordVectors | None, earlier: EarlierRun | None
) -> Variables:
    """Returns a new run's weights, and saves the statistics that they start from."""
    settings, spec, vocabulary = job.settings, job.store.spec, job.store.vocabulary
    overlapping = settings.model.count_pairs == "overlapping"
    statistics = count_statistics(job.training.scenes(), vocabulary, overlapping)
    variables = initial_variables(job.model, spec, statistics, settings.seed, word_vectors)
    if earlier:
        variables = earlier.carry_over(variables, settings, spec, vocabulary)
        statistics = earlier.with_seen_triples(statistics, vocabulary)
    if not job.devices.process:
        folder.save_classes(vocabulary, statistics)
        if spec.weights:
            folder.save_extractor(job.store.extractor_weights())
    return variables
