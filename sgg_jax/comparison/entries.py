"""What is to be compared: configs to train under several seeds, and runs that are finished."""

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec

from sgg_jax._internal.older_formats import keys_to_compare
from sgg_jax.comparison.jobs import Job
from sgg_jax.config.loading import overridden_where_read, run_name, settings_from
from sgg_jax.config.schema import Settings, Task, checked, flattened
from sgg_jax.errors import SggError, located
from sgg_jax.models.assembly import Parts
from sgg_jax.runs.code import locator
from sgg_jax.runs.folder import IMPORTED, SAVED, RunFolder, RunRecord

_BEFORE_A_CHANGE = re.compile(r"\+(?=[A-Za-z_][\w.]*=)")
_TASK_IN_A_NAME = re.compile(rf"( task=|[-_. ])?({'|'.join(get_args(Task))})", re.IGNORECASE)
_FOR_SOME_TASKS = "sgdet.", "photos", "model.labels"
DEFAULT_SEEDS = 0, 1, 2
MAX_POINTS = 1000


class Training(NamedTuple):
    """How the configs are trained."""

    folder: Path
    seeds: Sequence[int] | None = None
    changes: Mapping[str, Any] = {}
    tasks: Sequence[str] = ()  # each config's own, if there are none
    sweep: Mapping[str, Sequence[Any]] = {}


@dataclass(eq=False)
class Entry:
    """One model in one task. Each seed's run folder has its job, or None if it is done."""

    name: str
    parts: Parts
    runs: dict[Path, Job | None] = field(default_factory=dict)
    point: dict[str, Any] = field(default_factory=dict)  # its values of the swept keys

    @property
    def settings(self) -> Settings:
        return self.parts.settings

    @property
    def task(self) -> Task:
        return self.settings.task


@dataclass
class PredictionsFile:
    name: str
    path: Path
    task: Task


def plan_entries(
    models: Sequence[str | Path],
    training: Training,
    names: Sequence[str] | None = None,
    trust_code: bool = False,
) -> list[Entry | PredictionsFile]:
    """Returns an entry for each model, task and point of the sweep, in the models' order.

    A model is a run folder, `FILE[+task=TASK]`, or `CONFIG[:PRESET][+KEY=VALUE...]`.
    """
    _check_training(training)
    given = list(dict.fromkeys(map(str, models)))
    files = [model for model in given if _names_a_file(model)]
    runs = [model for model in given if model not in files and _names_a_run(model)]
    planned: dict[str, Sequence[Entry | PredictionsFile]] = {**_finished(runs, trust_code)}
    configs = {m: list(_to_train(m, training)) for m in given if m not in files + runs}
    planned |= configs
    if not planned:
        raise SggError("give at least one config or run, whose task and scenes the files share")
    _check_all_is_read(training, list(itertools.chain(*configs.values())))
    tasks = {entry.task for entry in itertools.chain(*planned.values())}
    planned |= {model: [_file(model, tasks)] for model in files}
    entries = [entry for model in given for entry in planned.get(model, ())]
    if len(tasks) > 1:  # so that a model has one name in all of them
        for entry in entries:
            entry.name = _TASK_IN_A_NAME.sub("", entry.name).strip("-_") or entry.name
    _name_distinctly([entry for entry in entries if isinstance(entry, Entry)])
    if names is not None:
        _rename(entries, names)
    return entries


def _check_training(training: Training) -> None:
    if "task" in training.sweep or (training.tasks and "task" in training.changes):
        raise SggError("give the tasks as --tasks alone")
    for key, values in training.sweep.items():
        if key in training.changes:
            raise SggError(f"{key} is both set and swept")
        if isinstance(values, str) or len(values) < 2:
            raise SggError(f"give the sweep two or more values of {key}")
    if (points := math.prod(map(len, training.sweep.values()))) > MAX_POINTS:
        raise SggError(f"the sweep has {points:,} points, and the limit is {MAX_POINTS:,}")


def _check_all_is_read(training: Training, to_train: Sequence[Entry]) -> None:
    asked = [*["seeds"] * bool(training.seeds), *["tasks"] * bool(training.tasks)]
    if not to_train and (asked := [*asked, *training.changes, *training.sweep]):
        raise SggError(f"{asked[0]} would be ignored: every model is a finished run")
    for key in training.sweep:
        if not any(key in entry.point for entry in to_train):
            raise SggError(f"the sweep over {key} would be ignored: it changes no model")


def _finished(models: Sequence[str], trust_code: bool) -> dict[str, list[Entry]]:
    """Groups runs that differ only in their seeds, each under the first of them."""
    records = {model: RunFolder(Path(model).expanduser()).record() for model in models}
    groups: dict[str, list[tuple[Path, Settings]]] = {}
    for model, record in records.items():
        if RunFolder(path := Path(model).expanduser()).progress().stopped_at(record.config):
            raise SggError(f"{path}: is unfinished; run its `sgg train` command to finish it")
        if record.store_fingerprint in (IMPORTED, SAVED):
            # These may share their settings, but are not seeds of one another.
            first = next(m for m in records if Path(m).expanduser().samefile(path))
        else:
            first = next(m for m in records if _alike((m, records[m]), (model, record)))
        groups.setdefault(first, []).append((path, record.config))
    return {first: [_of_runs(runs, trust_code)] for first, runs in groups.items()}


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


def _names_a_file(model: str) -> bool:
    path = Path(model.rsplit("+task=", 1)[0]).expanduser()
    return path.is_file() and path.suffix not in ("", ".py")


def _file(model: str, tasks: set[Task]) -> PredictionsFile:
    name, *given = model.rsplit("+task=", 1)
    if not given and len(tasks) > 1:
        raise SggError(f"{name}: there are several tasks, so give it as {name}+task=TASK")
    with located(name):
        task = checked({"task": given[0].lower()}, Settings).task if given else next(iter(tasks))
    if task not in tasks:
        raise SggError(f"{name}: needs a config or a run in {task}, whose scenes it shares")
    return PredictionsFile(name, Path(name).expanduser(), task)


def _to_train(model: str, training: Training) -> Iterator[Entry]:
    name, *listed = _BEFORE_A_CHANGE.split(model)
    own = dict(change.split("=", 1) for change in listed)
    if "seed" in {**training.changes, **training.sweep, **own}:
        raise SggError("give the seeds as --seeds, and not in the config")
    shown = " ".join([re.sub(r"\.py(?=:|$)", "", Path(name).name), *listed])
    tasks = [{"task": task} for task in training.tasks if "task" not in own] or [{}]
    optional = {k: x for k, x in training.changes.items() if k.startswith(_FOR_SOME_TASKS)}
    optional = {k: x for k, x in optional.items() if len(training.tasks) > 1 and k not in own}
    shared = {key: x for key, x in training.changes.items() if key not in optional}
    grid = {key: values for key, values in training.sweep.items() if key not in own}
    for task in tasks:
        points: list[Entry] = []
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            with located(model):
                job = _with_those_read(Job(name, shared | task | own), optional | point)
                parts = Parts(settings_from(job.config()))
            if any(parts.settings == other.settings for other in points):
                continue
            swept = [f"{key}={point[key]}" for key in grid if key in job.changes]
            points.append(entry := Entry(shown, parts))
            # Counting draws nothing at random.
            for seed in (training.seeds or DEFAULT_SEEDS)[: None if parts.learns else 1]:
                seeded = msgspec.structs.replace(parts.settings, seed=seed)
                path = training.folder / run_name(name, seeded, listed + swept)
                entry.runs[path] = Job(name, {**job.changes, "seed": seed})
        settings = [flattened(entry.settings) for entry in points]
        varied = [key for key in grid if len({one.get(key) for one in settings}) > 1]
        for entry, one in zip(points, settings, strict=True):
            entry.point = {key: one[key] for key in varied if key in one}
        yield from points


def _with_those_read(job: Job, optional: Mapping[str, Any]) -> Job:
    """Returns the job with those of the optional changes that alter its settings."""

    def settings_with(changes: Mapping[str, Any]) -> Settings:
        return settings_from(overridden_where_read(job.config(), changes))

    wanted = settings_with(optional)
    for key in list(optional):
        others = {other: value for other, value in optional.items() if other != key}
        with suppress(SggError):  # as for a setting with no default
            optional = others if settings_with(others) == wanted else optional
    return Job(job.name, {**job.changes, **optional})


def _of_runs(runs: Sequence[tuple[Path, Settings]], trust_code: bool) -> Entry:
    by_seed: dict[int, Path] = {}
    for path, settings in runs:
        if (first := by_seed.setdefault(settings.seed, path)).resolve() != path.resolve():
            raise SggError(f"{first} and {path} have the same config and seed; give one of them")
    names, (path, settings) = [path.resolve().name for path in by_seed.values()], runs[0]
    stem = re.sub(r"[-_ ]*(seed)?[-_ ]*\d*$", "", os.path.commonprefix(names))  # noqa: RUF071
    name = names[0] if len(names) == 1 else stem or path.resolve().parent.name
    return Entry(name, Parts(settings, locator(path, trust_code)), dict.fromkeys(by_seed.values()))


def _name_distinctly(entries: Sequence[Entry]) -> None:
    """Names a model by its first run, if another in its task has its name."""
    folders = Counter(path.resolve() for entry in entries for path in entry.runs)
    for path in (path for path, count in folders.items() if count > 1):
        raise SggError(f"two models would share the run {path}; rename a config")
    uses = Counter(map(_place, entries))
    for entry in [entry for entry in entries if uses[_place(entry)] > 1]:
        entry.name = str(next(iter(entry.runs)))


def _place(entry: Entry | PredictionsFile) -> tuple[object, ...]:
    point = entry.point if isinstance(entry, Entry) else {}
    return entry.name, entry.task, *point.items()


def _rename(entries: Sequence[Entry | PredictionsFile], names: Sequence[str]) -> None:
    old = list(dict.fromkeys(entry.name for entry in entries))
    if isinstance(names, str) or len(names) != len(old):
        raise SggError(f"give {len(old)} names, one for each of these: {'; '.join(old)}")
    new, named = dict(zip(old, names, strict=True)), dict[tuple[str, str], str]()
    for entry in entries:
        if named.setdefault((new[entry.name], entry.task), entry.name) != entry.name:
            raise SggError(f"two models in {entry.task} would have the name {new[entry.name]!r}")
        entry.name = new[entry.name]
