"""Finds a comparison's mistakes before anything trains."""

import logging
from collections.abc import Sequence

from sgg_jax.comparison.bootstrap import THIRDS
from sgg_jax.comparison.entries import Entry
from sgg_jax.comparison.scoring import Test
from sgg_jax.config.plugins import TRAINING_ONLY
from sgg_jax.config.schema import Effect, Settings, checked
from sgg_jax.data.store.opening import open_store
from sgg_jax.data.store.reading import Split
from sgg_jax.errors import SggError, located
from sgg_jax.evaluation import open_images
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import KS, metric_names
from sgg_jax.runs.code import locator
from sgg_jax.runs.folder import RunFolder
from sgg_jax.runs.held_out import TrainingScenes

_log = logging.getLogger(__name__)


def checked_metrics(metrics: Sequence[str], protocols: Sequence[Protocol]) -> list[str]:
    """Returns the metrics with their usual spelling. Each must exist in one of the protocols."""
    names = dict.fromkeys(name for protocol in protocols for name in metric_names(protocol))
    names |= dict.fromkeys(["F", *(f"mR_{third}" for third in THIRDS)])
    others = ["oR_gain", *open_images.KEYS * (protocols[0].name == "open-images")]
    known = {key.casefold(): key for key in [*others, *(f"{n}@{k}" for n in names for k in KS)]}
    for key in metrics:
        if key.casefold() not in known:
            raise SggError(
                f"unknown metric {key!r}; choose {', '.join(others)}, or one of "
                f"{', '.join(names)} with @20, @50 or @100"
            )
    return list(dict.fromkeys(known[key.casefold()] for key in metrics))


def checked_effects(entry: Entry, asked: Sequence[str] | None) -> list[str]:
    """Returns the effects to score. If "none" is among them, a model may have only that."""
    kinds = list(dict.fromkeys(kind.lower() for kind in asked or [entry.settings.effect]))
    effects = [Effect(checked({"effect": kind}, Settings).effect) for kind in kinds]
    with located(entry.name):
        if not entry.parts.has_effects and "none" in kinds:
            return ["none"]
        for effect in effects:
            entry.parts.check_effect(effect)
    return kinds


def shared_split(entries: Sequence[Entry], test: Test, adjust: bool = False) -> Split:
    """Returns the scenes to score. Stores may differ in their features, but not in those."""
    splits = {}
    for source in dict.fromkeys(test.data or entry.settings.data for entry in entries):
        with open_store(source, test.protocol.task == "sgdet") as store:
            splits[store.name] = store[test.split]
            if adjust and not test.data and "val" not in store.splits:
                raise SggError(f"{store.name}: has no 'val' split to choose the adjustment on")
    (first, scenes), *others = splits.items()
    expected = _annotations(scenes) if others else None
    for name, other in others:
        if other.vocabulary != scenes.vocabulary or _annotations(other) != expected:
            raise SggError(
                f"{first} and {name} differ in their {test.split} scenes or classes; "
                "give --data STORE to score all models on one"
            )
    return scenes


def _annotations(split: Split) -> set[tuple[object, ...]]:
    return {(str(s.image_id), s.labels.tobytes(), s.relations.tobytes()) for s in split.scenes()}


def check_finished_runs(
    entries: Sequence[Entry], scenes: Split, test: Test, trust_code: bool
) -> None:
    """Raises if a run may not be loaded, or has seen the test scenes."""
    for path in (path for entry in entries for path, job in entry.runs.items() if not job):
        folder = RunFolder(path)
        record = folder.record()
        with located(path):
            for kind, reference in folder.code(record).references.items():
                if kind not in TRAINING_ONLY:
                    locator(path, trust_code)(kind, reference)
        with located(f"the {test.split} split"):
            TrainingScenes.of(folder, record).check_held_out(scenes, own_store=test.data is None)


def warn_of_other_rules(entries: Sequence[Entry]) -> None:
    """Warns if the models' checkpoints were chosen by different rules."""
    rules: dict[str, dict[str, None]] = {}
    for entry in entries:
        settings = entry.settings
        if entry.parts.learns:
            effect = settings.validation.effect or settings.effect
            rule = f"{settings.validation.metric} with the effect {effect!r}"
            rules.setdefault(rule, {})[entry.name] = None
    if len(rules) > 1:
        listed = "; ".join(f"{', '.join(names)} by {rule}" for rule, names in rules.items())
        _log.warning("the checkpoints were chosen by different rules: %s", listed)
