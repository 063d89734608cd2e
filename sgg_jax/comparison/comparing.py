"""Trains and scores what a comparison still lacks."""

import logging
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sgg_jax.comparison.bootstrap import THIRDS, mean_over_runs, resampled_recalls
from sgg_jax.comparison.entries import Entry, plan_entries
from sgg_jax.comparison.published import published_beside
from sgg_jax.comparison.results import Comparison, Row
from sgg_jax.comparison.scoring import Test, scored, scored_file
from sgg_jax.config.plugins import TRAINING_ONLY
from sgg_jax.config.schema import Effect, Settings, checked
from sgg_jax.data.store.opening import open_store
from sgg_jax.data.store.reading import Split
from sgg_jax.errors import SggError, located
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import KS, Evaluation, metric_names
from sgg_jax.evaluation.seeds import checked_seeds
from sgg_jax.runs.code import locator
from sgg_jax.runs.folder import RunFolder
from sgg_jax.runs.held_out import TrainingScenes
from sgg_jax.runs.loading import load_run
from sgg_jax.runs.run import Run
from sgg_jax.training.starting import train

_log = logging.getLogger(__name__)
_SHOWN = "R@100", "mR@100", "F@100", "ngR@100", "zR@100", "A@100"
_SHOWN_FOR_VRD = "predicate@50", "relationship@50", "relationship@100", "phrase@50", "phrase@100"


def compare(
    models: Sequence[str | Path],
    out: str | Path = "comparison",
    *,
    seeds: Iterable[int] | None = None,
    changes: Mapping[str, Any] | None = None,
    data: str | Path | None = None,
    split: str = "test",
    effects: Sequence[str] | None = None,
    adjust: bool = False,
    metrics: Sequence[str] | None = None,
    vrd: int | None = None,
    relation_nms: bool = False,
    samples: int = 10,
    trust_code: bool = False,
) -> Comparison:
    """Each model is a run's folder, a predictions file, or `CONFIG[:PRESET][+KEY=VALUE...]`.

    Configs get the `changes`, and are trained under each of `seeds`. Runs and scores are kept in
    `out`, where the same call goes on from them. All are scored on `data`, or on their own stores.
    `trust_code` is as for `load_run`.
    """
    folder = Path(out).expanduser()
    chosen = None if seeds is None else checked_seeds(seeds)
    with located("the samples"):
        test = Test(data, split, vrd, len(checked_seeds(range(samples))), relation_nms)
    files = {str(m): path for m in models if _is_predictions(path := Path(m).expanduser())}
    if not (others := [model for model in models if str(model) not in files]):
        raise SggError("give at least one config or run, whose task and scenes the files share")
    entries = plan_entries(others, folder / "runs", chosen, changes or {}, trust_code)
    protocol = Protocol(entries[0].settings.task, vrd, relation_nms=relation_nms)
    shown = _checked_metrics(metrics, protocol)
    effects_of = [_effects(entry, effects) for entry in entries]
    scenes = _shared_split(entries, test, adjust)
    _check_finished_runs(entries, scenes, test, trust_code)

    of_files = {name: scored_file(path, scenes, protocol, test) for name, path in files.items()}

    rows: list[Row] = []
    features: dict[str, None] = {}
    for entry, kinds in zip(entries, effects_of, strict=True):
        variants: dict[tuple[str, bool], list[tuple[float, Evaluation]]] = {}
        for run in _runs(entry, trust_code):
            entry.parts = run.parts
            if not features:
                counts = _training_counts(run, scenes)
            features[str(run.features)] = None
            for kind in kinds:
                for is_adjusted, variant in _variants(run, kind, test, adjust).items():
                    evaluation = scored(variant, kind, test, folder / "scores")
                    variants.setdefault((kind, is_adjusted), []).append(
                        (variant.strength(), evaluation)
                    )
        rows += [
            _row(entry.name, entry, *key, found, protocol, counts)
            for key, found in variants.items()
        ]
    _warn_of_other_rules(entries)
    published = published_beside([(row.settings, row.effect) for row in rows], scenes, protocol)
    for name, evaluation in of_files.items():
        row = _row(name, None, "none", False, [(0, evaluation)], protocol, counts)
        rows.insert(0 if name == str(models[0]) else len(rows), row)
    return Comparison(
        rows,
        published,
        [key for key in shown if metrics or any(key in row.by_seed for row in rows)],
        protocol,
        split,
        data,
        list(features),
        scenes.vocabulary.predicates,
        counts,
    )


def _is_predictions(path: Path) -> bool:
    return path.is_file() and path.suffix not in ("", ".py")


def _runs(entry: Entry, trust_code: bool) -> Iterator[Run]:
    """Trains or loads each seed's run."""
    codes = []
    for path, config in entry.runs.items():
        _log.info("%s: %s", entry.name, path)
        run = load_run(path, trust_code=trust_code) if config is None else train(config, path)
        codes.append(RunFolder(path).code(run.training_scenes.record))
        if edited := codes[0].changed_in(codes[-1]):
            raise SggError(
                f"{path}: its {edited[0]} was edited after the first seed of {entry.name}"
            )
        yield run


def _check_finished_runs(
    entries: Sequence[Entry], scenes: Split, test: Test, trust_code: bool
) -> None:
    """Finds, before anything trains, a run that may not be loaded or has seen the test scenes."""
    for path in (path for entry in entries for path, config in entry.runs.items() if not config):
        folder = RunFolder(path)
        record = folder.record()
        with located(path):
            for kind, reference in folder.code(record).references.items():
                if kind not in TRAINING_ONLY:
                    locator(path, trust_code)(kind, reference)
        with located(f"the {test.split} split"):
            TrainingScenes.of(folder, record).check_held_out(scenes, own_store=test.data is None)


def _warn_of_other_rules(entries: Sequence[Entry]) -> None:
    """Models that were given different rules are compared, but not silently."""
    rules: dict[str, list[str]] = {}
    for entry in entries:
        settings = entry.settings
        if entry.parts.learns:
            effect = settings.validation.effect or settings.effect
            rule = f"{settings.validation.metric} with the effect {effect!r}"
            rules.setdefault(rule, []).append(entry.name)
    if len(rules) > 1:
        listed = "; ".join(f"{', '.join(names)} by {rule}" for rule, names in rules.items())
        _log.warning("the checkpoints were chosen by different rules: %s", listed)


def _checked_metrics(metrics: Sequence[str] | None, protocol: Protocol) -> list[str]:
    names = [*metric_names(protocol), "F", *(f"mR_{third}" for third in THIRDS)]
    known = {f"{name}@{k}".casefold(): f"{name}@{k}" for name in names for k in KS}
    known["or_gain"] = "oR_gain"
    for key in metrics or ():
        if key.casefold() not in known:
            raise SggError(
                f"unknown metric {key!r}; choose oR_gain, or one of {', '.join(names)} "
                "with @20, @50 or @100"
            )
    wanted = metrics or (_SHOWN_FOR_VRD if protocol.vrd else _SHOWN)
    return list(dict.fromkeys(known[key.casefold()] for key in wanted if key.casefold() in known))


def _effects(entry: Entry, asked: Sequence[str] | None) -> list[str]:
    """Where "none" is among those asked for, it serves a model that can have no other."""
    kinds = list(dict.fromkeys(kind.lower() for kind in asked or [entry.settings.effect]))
    effects = [Effect(checked({"effect": kind}, Settings).effect) for kind in kinds]
    with located(entry.name):
        if not entry.parts.has_effects and "none" in kinds:
            return ["none"]
        for effect in effects:
            entry.parts.check_effect(effect)
    return kinds


def _shared_split(entries: Sequence[Entry], test: Test, adjust: bool) -> Split:
    """Stores may differ in their features, but a paired comparison needs the same scenes."""
    splits = {}
    for source in dict.fromkeys(test.data or entry.settings.data for entry in entries):
        with open_store(source, entries[0].settings.task == "sgdet") as store:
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


def _training_counts(run: Run, scenes: Split) -> np.ndarray:
    """Of the split's predicates. For an imported checkpoint, the split's own counts stand in."""
    own = run.vocabulary.predicate_index.renumbering(scenes.vocabulary.predicates)[1:]
    counts = np.r_[0, run.statistics.predicate_counts][own]
    return counts if counts.any() else scenes.predicate_counts()


def _variants(run: Run, effect: str, test: Test, adjust: bool) -> dict[bool, Run]:
    """The run without adjustment, and with it where it or the caller asks."""
    variants = {False: run.adjusted(0)}
    if run.config.adjustment.enabled:
        variants[True] = run.adjusted(run.strength(effect, test.data))
    elif adjust:
        variants[True] = run.adjusted(run.adjusted("auto", effect, test.data).strength(effect))
    return variants


def _row(
    model: str,
    entry: Entry | None,
    effect: str,
    is_adjusted: bool,
    found: Sequence[tuple[float, Evaluation]],
    protocol: Protocol,
    counts: np.ndarray,
) -> Row:
    words = [model, *[effect.upper()] * (effect != "none"), *["adjusted"] * is_adjusted]
    words += ["relation NMS"] * protocol.relation_nms
    name, (strengths, evaluations) = ", ".join(words), map(list, zip(*found, strict=True))
    thirds = np.argsort(np.argsort(-counts, kind="stable")) * len(THIRDS) // len(counts)
    seed = zlib.crc32(f"row {name}".encode())
    each = [resampled_recalls(one.matches, protocol, thirds, seed) for one in evaluations]
    # Rows of one model share its runs, and so share their draws of them.
    random = np.random.default_rng(zlib.crc32(model.encode()))
    return Row(
        name,
        model,
        effect,
        list(entry.runs) if entry else [],
        strengths if is_adjusted else None,
        entry.parts if entry else None,
        evaluations,
        {key: [float(one.metrics[key][0]) for one in each] for key in each[0].metrics},
        mean_over_runs(each, random),
    )
