"""Chooses the detector that finds a run's boxes, and the scale of the scores that follow."""

import math
from collections.abc import Sequence
from numbers import Real

from sgg_jax._internal.files import read_json
from sgg_jax.config.schema import Effect
from sgg_jax.errors import SggError
from sgg_jax.features.detectors import Detector, SeparateDetector, check_limit
from sgg_jax.features.loading import load_detector
from sgg_jax.inference.calibration import Calibration, Scale, Source
from sgg_jax.inference.cleaning import USUAL_MOST, Rules
from sgg_jax.runs.folder import RunFolder
from sgg_jax.runs.names import plain_name
from sgg_jax.runs.run import Run

MAX_OBJECTS = 2000
# The score that an object needs to be kept with no relation. Objects that were asked for need less.
_LONE, _LONE_IF_ASKED = 0.5, 0.1


def looking_for(run: Run, objects: str | Sequence[str] | None) -> tuple[Run, tuple[str, ...]]:
    """Returns the run with these object classes, and their names in its vocabulary."""
    if objects is None:
        return run, ()
    listed = objects.split(",") if isinstance(objects, str) else list(objects)
    if not all(isinstance(name, str) for name in listed):
        raise SggError("the objects must be names")
    names = list({plain_name(name): name.strip() for name in listed if plain_name(name)}.values())
    if not 1 <= len(names) <= MAX_OBJECTS:
        raise SggError(f"--objects must have from 1 to {MAX_OBJECTS:,} names, with commas between")
    if not run.model.data.given_labels:
        raise SggError("--objects would be ignored: this run labels the boxes itself")
    if not run.takes_any_name:
        names = respelled(run, names)
    return run.with_objects(names), tuple(names)


def respelled(run: Run, names: Sequence[str]) -> list[str]:
    """Returns the names as the run's vocabulary spells them. Others are left as they are."""
    known = {plain_name(name): name for name in run.vocabulary.objects}
    return [n if n in run.vocabulary.object_index else known.get(plain_name(n), n) for n in names]


def detector_of(run: Run, objects: Sequence[str], name: str | None, limit: int | None) -> Detector:
    extractor, file = run.inputs.extractor, RunFolder(run.path).detector
    check_limit(limit)
    if objects or (name == "owlvit" and file.exists()):
        embed = run.names if run.takes_any_name else None
        names = objects or run.vocabulary.objects
        found = SeparateDetector.of_names(names, run.vocabulary, extractor.network, embed)
    elif name in (None, "own") and file.exists():
        found = SeparateDetector(load_detector(file, run.vocabulary.objects), run.vocabulary)
    else:
        return extractor.detector(name, limit)
    return found.limited_to(limit)


def source_of(detector: Detector) -> Source:
    return "by_name" if isinstance(detector, SeparateDetector) and detector.by_name else "adapted"


def calibration_of(run: Run, effect: str | Effect | None) -> Calibration:
    """Returns the run's scales. They hold only for its own effect, and with no adjustment."""
    file = RunFolder(run.path).calibration
    as_fitted = effect in (None, run.config.effect, run.effect()) and not run.strength(effect)
    return read_json(file, Calibration) if as_fitted and file.exists() else {}


def rules_of(
    run: Run, scale: Scale | None, min_score: float | None, asked: bool, most: int = USUAL_MOST
) -> Rules:
    """Returns the rules of a clean graph. `asked` is whether the user named the objects.

    With no `min_score` it has at most `most` relations, as scores with no scale have no threshold.
    """
    predicates, lone = run.vocabulary.predicates, _LONE_IF_ASKED if asked else _LONE
    if min_score is not None:
        return Rules.of(predicates, min_score, min_lone_score=lone)
    return Rules.of(predicates, scale.min_score if scale else -math.inf, most, lone).with_best_few()


def check_min_score(min_score: object) -> None:
    if min_score is not None and not (isinstance(min_score, Real) and 0 <= float(min_score) <= 1):
        raise SggError("--min-score must be from 0 to 1")


def usual_seeds(run: Run) -> range:
    """Returns the seeds of a clean graph. With PUM, ten show a relation's alternatives."""
    return range(10 if run.config.pum.enabled else 1)
