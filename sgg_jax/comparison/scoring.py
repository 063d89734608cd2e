"""Evaluates a run once, and keeps the result so that a comparison can go on after a stop."""

import hashlib
import itertools
import logging
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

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
from sgg_jax.evaluation.open_images import Candidates
from sgg_jax.evaluation.prediction_files import paired
from sgg_jax.evaluation.seeds import Samples, evaluate_samples
from sgg_jax.runs.run import Run

_log = logging.getLogger(__name__)


class Test(NamedTuple):
    """What every model of one task is scored on."""

    data: str | Path | None  # each run's own store, unless given
    split: str
    protocol: Protocol
    samples: int  # predictions an image, for oracle recall


def scored(run: Run, effect: str, test: Test, folder: Path) -> Evaluation:
    """Returns the evaluation with its matches. An unadjusted run also gets its curve."""
    path, protocol = folder / f"{_digest(run, effect, test)}.npz", test.protocol
    kinds: dict[str, Any] = {"matches": Matches}
    if protocol.name == "open-images":
        kinds["candidates"] = Candidates
    names = {name: [f"{name}.{key}" for key in kind._fields] for name, kind in kinds.items()}
    with suppress(FileNotFoundError, SggError):  # a damaged file is computed again
        arrays = read_arrays(path, ["evaluation", *itertools.chain(*names.values())])
        evaluation = msgspec.json.decode(arrays["evaluation"].tobytes(), type=Evaluation)
        return replace(evaluation, **{n: kinds[n](*map(arrays.get, names[n])) for n in kinds})
    evaluation = run.evaluate(
        test.split,
        data=test.data,
        effect=effect,
        vrd=protocol.vrd,
        protocol=protocol.name,
        relation_nms=protocol.relation_nms,
        seeds=range(test.samples),
        curve=not run.adjustment and bool(run.statistics.predicate_counts.any()),
        matches=True,
    )
    summary = msgspec.json.encode(replace(evaluation, matches=None, candidates=None))
    stored = {"evaluation": np.frombuffer(summary, np.uint8)}
    for name, keys in names.items():
        stored.update(zip(keys, getattr(evaluation, name), strict=True))
    write_arrays(path, stored)
    return evaluation


def scored_file(path: Path, scenes: Split, test: Test) -> Evaluation:
    """Returns a predictions file's evaluation, with its matches."""
    classes, name, protocol = scenes.vocabulary, f"the {test.split} split", test.protocol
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
        about = (
            version("sgg-jax"),
            store.identity(),
            test[1:],
            effect,
            run.adjustment,
            run.config,
            run.temperature,
        )
    digest = hashlib.sha256(msgspec.json.encode([about, run.training_scenes.record.probes]))
    for array in jax.tree.leaves(run.variables):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:24]
