"""Evaluates a run once, and keeps the result so that a comparison can go on after a stop."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import jax
import msgspec
import numpy as np

from sgg_jax._internal.files import read_arrays
from sgg_jax._internal.outputs import write_arrays
from sgg_jax.data.store.reading import Split
from sgg_jax.errors import SggError
from sgg_jax.evaluation.matches import Matches
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import Evaluation
from sgg_jax.evaluation.prediction_files import paired
from sgg_jax.evaluation.seeds import Samples, evaluate_samples
from sgg_jax.runs.run import Run

_log = logging.getLogger(__name__)


class Test(NamedTuple):
    """What every run is scored on."""

    data: str | Path | None  # each run's own store, unless given
    split: str
    vrd: int | None
    samples: int  # predictions an image, for oracle recall
    relation_nms: bool


def scored(run: Run, effect: str, test: Test, folder: Path) -> Evaluation:
    """Returns the evaluation with its matches. An unadjusted run also gets its curve."""
    path = folder / f"{_digest(run, effect, test)}.npz"
    with suppress(FileNotFoundError, SggError):  # a damaged file is computed again
        arrays = read_arrays(path, ["evaluation", *Matches._fields])
        evaluation = msgspec.json.decode(arrays["evaluation"].tobytes(), type=Evaluation)
        return replace(evaluation, matches=Matches(*(arrays[k] for k in Matches._fields)))
    evaluation = run.evaluate(
        test.split,
        data=test.data,
        effect=effect,
        vrd=test.vrd,
        relation_nms=test.relation_nms,
        seeds=range(test.samples),
        curve=not run.adjustment and bool(run.statistics.predicate_counts.any()),
        matches=True,
    )
    assert evaluation.matches is not None
    summary = np.frombuffer(msgspec.json.encode(replace(evaluation, matches=None)), np.uint8)
    write_arrays(path, {"evaluation": summary, **evaluation.matches._asdict()})
    return evaluation


def scored_file(path: Path, scenes: Split, protocol: Protocol, test: Test) -> Evaluation:
    """Returns a predictions file's evaluation, with its matches."""
    classes, name = scenes.vocabulary, f"the {test.split} split"
    indices = classes.object_index, classes.predicate_index
    pairs = paired(path, scenes.scenes(), name, classes, protocol, indices)
    samples = ((scene, Samples([graph])) for scene, graph in pairs)
    found = evaluate_samples(
        samples, range(test.samples), classes.predicates, protocol, matches=True
    )
    if missing := found.images_without_triples:
        _log.warning("%s has no prediction for %d images, which score zero", path, missing)
    return found


def _digest(run: Run, effect: str, test: Test) -> str:
    """Of everything that a result depends on."""
    with run.inputs.store(test.data) as store:
        about = version("sgg-jax"), store.identity(), test[1:], effect, run.adjustment, run.config
    digest = hashlib.sha256(msgspec.json.encode([about, run.training_scenes.record.probes]))
    for array in jax.tree.leaves(run.variables):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:24]
