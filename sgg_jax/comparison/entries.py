"""What is to be compared: configs to train under several seeds, and runs that are finished."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from ml_collections import ConfigDict

from sgg_jax.config.loading import load_config, overridden, run_name, settings_from
from sgg_jax.config.schema import Settings, flattened
from sgg_jax.errors import SggError, located
from sgg_jax.models.compatibility import check_settings, ignored_settings
from sgg_jax.models.fusions import same_probe
from sgg_jax.runs.folder import IMPORTED, SAVED, RunFolder, RunRecord

_BEFORE_A_CHANGE = re.compile(r"\+(?=[A-Za-z_][\w.]*=)")
DEFAULT_SEEDS = 0, 1, 2


@dataclass
class Entry:
    """One model. Each seed's run folder has the config to train it with, or None if it is done."""

    name: str
    settings: Settings
    runs: dict[Path, ConfigDict | None] = field(default_factory=dict)


def plan_entries(
    models: Sequence[str | Path],
    folder: Path,
    seeds: Sequence[int] | None,
    changes: Mapping[str, Any],
) -> list[Entry]:
    """A model is a run folder, or `CONFIG[:PRESET][+KEY=VALUE...]`, to be trained in `folder`."""
    entries: list[Entry] = []
    finished: dict[object, list[tuple[Path, Settings]]] = {}
    names = dict.fromkeys(map(str, models))
    records = {m: RunFolder(Path(m).expanduser()).record() for m in names if _names_a_run(m)}
    for model in names:
        path = Path(model).expanduser()
        if model not in records:
            entries.append(_to_train(model, folder, seeds or DEFAULT_SEEDS, changes))
            continue
        record = records[model]
        if RunFolder(path).progress().stopped_at(record.config):
            raise SggError(f"{path}: is unfinished; run its `sgg train` command to finish it")
        # Imported and saved runs may share their settings, but are not seeds of one another.
        imported = record.store_fingerprint in (IMPORTED, SAVED)
        kind = (
            path.resolve() if imported else next(m for m in records if _alike(records[m], record))
        )
        if kind not in finished:
            entries.append(Entry("", record.config))
        finished.setdefault(kind, []).append((path, record.config))
    for entry, runs in zip([e for e in entries if not e.name], finished.values(), strict=True):
        _fill(entry, runs)
    if len(finished) == len(entries) and (seeds or changes):
        unused = "seeds" if seeds else next(iter(changes))
        raise SggError(f"{unused} would be ignored: every model is a finished run")
    _check_distinct(entries)
    return entries


def _alike(first: RunRecord, second: RunRecord) -> bool:
    """Whether two runs differ only in their seeds."""
    configs = [
        msgspec.structs.replace(r.config, seed=0, data="", photos=None) for r in (first, second)
    ]
    # Runs of earlier formats say less about their features, or nothing.
    a, b = flattened(first.trained_on), flattened(second.trained_on)
    return (
        configs[0] == configs[1]
        and first.store_fingerprint == second.store_fingerprint
        and all(a[key] == b[key] for key in a.keys() & b.keys())
        and same_probe(first.fusion_probe, second.fusion_probe)
    )


def _names_a_run(model: str) -> bool:
    """A folder that only shares a shipped config's name, such as `dist`, is not a run."""
    config = _BEFORE_A_CHANGE.split(model)[0]
    is_path = Path(config).name != config and not re.search(r"\.py(:\w*)?$", config)
    return is_path or Path(model, "config.json").expanduser().exists()


def _to_train(model: str, folder: Path, seeds: Sequence[int], shared: Mapping[str, Any]) -> Entry:
    name, *listed = _BEFORE_A_CHANGE.split(model)
    own = dict(change.split("=", 1) for change in listed)
    if "seed" in {**shared, **own}:
        raise SggError("give the seeds as --seeds, and not in the config")
    runs: dict[Path, ConfigDict | None] = {}
    defaults = flattened(Settings())
    with located(model):
        for seed in seeds:
            config = overridden(load_config(name), {**shared, **own, "seed": seed})
            settings = settings_from(config)
            # What a change switches off no longer needs the config's own values.
            if own:
                idle = {key for key, _ in ignored_settings(settings)} - {*shared, *own}
                settings = settings_from(overridden(config, {key: defaults[key] for key in idle}))
            check_settings(settings)
            runs[folder / run_name(name, settings, listed)] = config
            if settings.model.head == "frequency":
                break  # counting draws nothing at random
    shown = re.sub(r"\.py(?=:|$)", "", Path(name).name)
    return Entry(" ".join([shown, *listed]), settings, runs)


def _fill(entry: Entry, runs: Sequence[tuple[Path, Settings]]) -> None:
    by_seed: dict[int, Path] = {}
    for path, settings in runs:
        if (first := by_seed.setdefault(settings.seed, path)).resolve() != path.resolve():
            raise SggError(f"{first} and {path} have the same config and seed; give one of them")
    entry.runs = dict.fromkeys(by_seed.values())
    names = [path.resolve().name for path in entry.runs]
    stem = re.sub(r"[-_ ]*(seed)?[-_ ]*\d*$", "", os.path.commonprefix(names))  # noqa: RUF071
    entry.name = names[0] if len(names) == 1 else stem or runs[0][0].resolve().parent.name


def _check_distinct(entries: Sequence[Entry]) -> None:
    if not entries:
        raise SggError("give at least one config or run")
    if len(tasks := {entry.settings.task for entry in entries}) > 1:
        raise SggError(f"the models have different tasks: {' and '.join(sorted(tasks))}")
    folders = [path.resolve() for entry in entries for path in entry.runs]
    for path in folders:
        if folders.count(path) > 1:
            raise SggError(f"two models would share the run {path}; rename a config")
    names = [entry.name for entry in entries]
    for entry in entries:
        if names.count(entry.name) > 1:
            entry.name = str(next(iter(entry.runs)))
