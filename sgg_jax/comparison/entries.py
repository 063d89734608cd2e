"""What is to be compared: configs to train under several seeds, and runs that are finished."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from ml_collections import ConfigDict

from sgg_jax._internal.older_formats import keys_to_compare
from sgg_jax.config.loading import load_config, overridden, run_name, settings_from
from sgg_jax.config.schema import Settings, flattened
from sgg_jax.errors import SggError, located
from sgg_jax.models.assembly import Parts
from sgg_jax.runs.code import locator
from sgg_jax.runs.folder import IMPORTED, SAVED, RunFolder, RunRecord

_BEFORE_A_CHANGE = re.compile(r"\+(?=[A-Za-z_][\w.]*=)")
DEFAULT_SEEDS = 0, 1, 2


@dataclass
class Entry:
    """One model. Each seed's run folder has the config to train it with, or None if it is done."""

    name: str
    parts: Parts
    runs: dict[Path, ConfigDict | None] = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        return self.parts.settings


def plan_entries(
    models: Sequence[str | Path],
    folder: Path,
    seeds: Sequence[int] | None,
    changes: Mapping[str, Any],
    trust_code: bool = False,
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
            path.resolve()
            if imported
            else next(m for m in records if _alike((m, records[m]), (model, record)))
        )
        if kind not in finished:
            entries.append(Entry("", Parts(record.config, locator(path, trust_code))))
        finished.setdefault(kind, []).append((path, record.config))
    for entry, runs in zip([e for e in entries if not e.name], finished.values(), strict=True):
        _fill(entry, runs)
    if len(finished) == len(entries) and (seeds or changes):
        unused = "seeds" if seeds else next(iter(changes))
        raise SggError(f"{unused} would be ignored: every model is a finished run")
    _check_distinct(entries)
    return entries


def _alike(*runs: tuple[str, RunRecord]) -> bool:
    """Whether two runs differ only in their seeds."""
    a, b = (
        flattened(msgspec.structs.replace(record.config, seed=0, data="", photos=None))
        | flattened({"store": record.store_fingerprint, "trained_on": record.trained_on})
        for _, record in runs
    )
    keys = keys_to_compare(min(record.format_version for _, record in runs), a, b)
    first, second = (RunFolder(Path(name).expanduser()).code(record) for name, record in runs)
    return all(a.get(key) == b.get(key) for key in keys) and not first.changed_in(second)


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
    with located(model):
        for seed in seeds:
            config = overridden(load_config(name), {**shared, **own, "seed": seed})
            parts = Parts(settings_from(config))
            runs[folder / run_name(name, parts.settings, listed)] = config
            if not parts.learns:
                break  # counting draws nothing at random
    shown = re.sub(r"\.py(?=:|$)", "", Path(name).name)
    return Entry(" ".join([shown, *listed]), parts, runs)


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
