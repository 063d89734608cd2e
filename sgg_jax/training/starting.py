"""Checks a config and its data, prepares the run folder and the first weights, and trains."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from ml_collections import ConfigDict

from sgg_jax._internal.devices import Devices
from sgg_jax._internal.signals import deferred_signals
from sgg_jax.config.loading import settings_from
from sgg_jax.config.schema import Settings, replaced
from sgg_jax.data.overlap import Hashes, check_unseen, scene_hashes
from sgg_jax.data.scenes import MapSpec
from sgg_jax.data.statistics import check_table_size, count_statistics, sparse_table_rows
from sgg_jax.data.store.opening import open_store
from sgg_jax.data.store.reading import Split, Store
from sgg_jax.errors import SggError, explaining_memory, located
from sgg_jax.features.loading import stored_network
from sgg_jax.features.names import NameEncoder
from sgg_jax.features.networks import PhotoNetwork
from sgg_jax.features.stored_photos import StoredPhotos
from sgg_jax.formats.named import lasting_name
from sgg_jax.models.assembly import Parts
from sgg_jax.models.interface import DataInfo, Variables
from sgg_jax.models.variables import initial_variables
from sgg_jax.runs.checkpoints import Checkpoints
from sgg_jax.runs.checksums import set_aside_damaged
from sgg_jax.runs.claiming import claimed, continuing
from sgg_jax.runs.code import Code
from sgg_jax.runs.folder import RunFolder, RunRecord
from sgg_jax.runs.loading import load_run
from sgg_jax.runs.run import Run
from sgg_jax.training.job import Job
from sgg_jax.training.loop import Trainer
from sgg_jax.training.transfer import EarlierRun

_log = logging.getLogger(__name__)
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
    folder = RunFolder(Path(workdir).expanduser())
    with open_store(settings.data, settings.task == "sgdet") as store:
        splits = {name: store[name] for name in ("train", *{"val"}.intersection(store.splits))}
        earlier = None
        if settings.init_from and not folder.has_checkpoint():
            earlier = EarlierRun(settings.init_from)
        hashes = _training_hashes(splits["train"], settings, folder, earlier)
        with located(store.name):
            _check_data(settings, splits["train"], _validation(splits), hashes)
        photos = StoredPhotos(store, settings.photos, partial(_network, store, devices))
        network = photos.network if settings.finetune == "heads" else None
        settings = _completed(settings, store, splits["train"], network)
        settings, first_format = continuing(folder, settings)
        data = data_info(settings, splits["train"], network.map_spec if network else None)
        parts = Parts(_with_vector_width(settings, data))
        training, validation = splits["train"], _validation(splits)
        job = Job(parts, parts.model(data), store, training, validation, devices, photos)
        code = Code.of(parts, job.model)
        for kind, reference in code.references.items():
            _log.info("the %s is %s%s", kind, reference, parts.described_options(kind))
        summaries = {name: split.summary() for name, split in splits.items()}
        about = store.spec, store.fingerprint, summaries, code.probes, data.maps
        record = RunRecord.new(job.settings, *about)
        record = msgspec.structs.replace(record, first_format=first_format)
        with (
            nullcontext() if devices.process else claimed(folder, record, store.vocabulary, code),
            explaining_memory(_LESS_MEMORY),
        ):
            if not devices.process:
                set_aside_damaged(folder.checkpoints)
                folder.save_scene_hashes(hashes)
                folder.save_record(record, store.vocabulary)
                code.keep(folder.path)
            devices.wait_for_all()
            first = partial(_first_variables, job, folder, earlier)
            with deferred_signals() as signals, Checkpoints(folder.checkpoints) as checkpoints:
                Trainer(job, folder, checkpoints, signals).run(first)
            devices.wait_for_all()
    # The config named the model's code, but a backbone's came with the store.
    return replace(load_run(folder.path, trust_code=True), trusts_backbone=False)


def _network(store: Store, devices: Devices) -> PhotoNetwork:
    return stored_network(store.extractor_weights(), store.name, devices.local())


def _completed(
    settings: Settings, store: Store, training: Split, network: PhotoNetwork | None
) -> Settings:
    """Returns the settings with the store's defaults, and with paths that hold from any folder."""
    paths = {key: getattr(settings, key) for key in ("photos", "init_from")}
    changes: dict[str, Any] = {key: path and lasting_name(path) for key, path in paths.items()}
    changes["model.related_pairs"] = sparse_table_rows(training.scenes(), store.vocabulary)
    # A head that was adapted to the dataset labels boxes better than a model learns to.
    adapted = store.spec.detector_logits and store.spec.has_layout
    if adapted and settings.task != "predcls" and Parts(settings).learns:
        changes["model.labels"] = settings.model.labels or "detector"
    if network and settings.model.roi_head in ("own", network.roi_head):
        changes["model.roi_head"] = network.roi_head
    if network and changes.get("model.roi_head", "plain") != "plain":
        width = changes["model.roi_dim"] = network.spec.roi_dim
        if (given := settings.model.options.get("roi_dim")) not in (None, width):
            raise SggError(
                f"model.roi_dim is {given}, but the heads are copies of the backbone's, which are "
                f"{width} wide. For new heads, set model.roi_head to 'plain'"
            )
    return replaced(settings, {"data": store.name, **changes})


def data_info(settings: Settings, training: Split, maps: MapSpec | None = None) -> DataInfo:
    overlapping, vocabulary = settings.model.count_pairs == "overlapping", training.vocabulary
    data = DataInfo.of(
        settings,
        vocabulary,
        training.spec,
        lambda: count_statistics(training.scenes(), vocabulary, overlapping),
        maps,
    )
    return replace(data, embed=NameEncoder())


def _with_vector_width(settings: Settings, data: DataInfo) -> Settings:
    """Sets the embeddings' width to that of any word vectors."""
    if data.object_vectors is None:
        return settings
    width, given = data.object_vectors.shape[1], settings.model.options.get("embed_dim")
    if given not in (None, width):
        raise SggError(
            f"{data.word_vectors}: its vectors have {width} numbers, but model.embed_dim is {given}"
        )
    return replaced(settings, {"model.embed_dim": width})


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
    spec, task = training.spec, settings.task
    # Our own extractors' detections always have logits.
    lacking = not spec.detector_logits and (
        task == "sgcls" or (task == "sgdet" and spec.is_users_own)
    )
    if lacking and not Parts(settings).learns:
        raise SggError(f"FREQ in {task} needs a detector's labels, and {spec} have none")
    if lacking and settings.model.labels == "detector":
        raise SggError(f"model.labels is 'detector', but {spec} have no detector's labels")
    if settings.finetune == "heads" and not spec.weights:
        raise SggError(f"finetune needs a backbone, and {spec} have none; extract from photos")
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


def _first_variables(job: Job, folder: RunFolder, earlier: EarlierRun | None) -> Variables:
    """Returns a new run's weights, and saves the statistics that they start from."""
    statistics, vocabulary = job.model.data.statistics, job.store.vocabulary
    variables = initial_variables(job.model, job.settings.seed)
    if job.model.data.maps and job.settings.model.roi_head == job.photos.network.roi_head:
        for collection, layers in job.photos.network.head_variables().items():
            variables[collection]["roi_head"].update(jax.tree.map(np.array, layers))
    if earlier:
        variables = earlier.carry_over(variables, job.parts, job.model)
        statistics = earlier.with_seen_triples(statistics, vocabulary)
    if not job.devices.process:
        folder.save_classes(vocabulary, statistics)
        if job.store.spec.weights:
            folder.save_extractor(job.store.extractor_weights())
    return variables
