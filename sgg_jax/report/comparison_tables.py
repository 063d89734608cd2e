"""A comparison's tables, as rows of text."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import NamedTuple

import numpy as np

from sgg_jax.comparison.bootstrap import CONFIDENCE, RESAMPLES
from sgg_jax.comparison.results import Comparison, Row
from sgg_jax.config.schema import Task, flattened

TASK_NAMES = {"predcls": "PredCls", "sgcls": "SGCls", "sgdet": "SGDet"}
_ABSENT, _NMS = "n/a", ", relation NMS"


class Table(NamedTuple):
    key: str  # one word, for a label
    caption: str
    rows: list[list[str]]  # the heading is first


class Score(NamedTuple):
    text: str
    is_best: bool = False


class PaperTable(NamedTuple):
    """The tasks side by side. A cell holds one metric at each K."""

    caption: str
    headings: dict[str, list[str]]  # by task
    measured: list[tuple[str, list[list[Score]]]]
    published: list[tuple[str, list[list[Score]]]]


def subject(comparison: Comparison) -> str:
    return f"{', '.join(comparison.tasks)}, {_scenes(comparison)}"


def _scenes(comparison: Comparison) -> str:
    features, vrd = " and ".join(comparison.features), comparison.protocol.vrd
    per_pair = f", at k = {vrd} predicates a pair" if vrd else ""
    return f"on {comparison.images:,} {comparison.split} images with {features}{per_pair}"


def paper_table(comparison: Comparison) -> PaperTable:
    """Returns the table that papers print. Only measured rows compete for the best score."""
    means = {
        (row.name, row.protocol.task, key): row.interval(key).value
        for row in comparison.rows
        for key in comparison.headline
        if key in row.by_seed
    }
    best: dict[tuple[str, str], float] = {}
    for (_, task, key), value in means.items():
        best[task, key] = max(round(value, 1), best.get((task, key), 0))
    columns = {
        task: _by_metric([key for key in comparison.headline if (task, key) in best])
        for task in comparison.tasks
    }

    def lines(
        values: dict[tuple[str, Task, str], float], competes: bool
    ) -> Iterator[tuple[str, list[list[Score]]]]:
        def score(name: str, task: Task, key: str) -> Score:
            if (value := values.get((name, task, key))) is None:
                return Score("–")
            return Score(f"{value:.1f}", competes and round(value, 1) == best[task, key])

        for name in dict.fromkeys(name for name, _, _ in values):
            cells = [[score(name, t, key) for key in keys] for t in columns for keys in columns[t]]
            yield name.replace(_NMS, "†"), cells

    quoted = {
        (f"{one.name} (published: {one.source})", one.task, key): value
        for one in comparison.published
        for key, value in one.metrics.items()
    }
    seeds = sorted({len(row.runs) for row in comparison.rows if row.parts and row.parts.learns})
    counted = " to ".join(map(str, dict.fromkeys(seeds[:1] + seeds[-1:])))
    over = f", as means over {counted} seeds" * (max(seeds, default=1) > 1)
    caption = f"Results {_scenes(comparison)}, in percent{over}. The best is in bold"
    caption += ". † With relation NMS" * comparison.protocol.relation_nms
    headings = {
        TASK_NAMES[task]: [
            "/".join([first, *(key.partition("@")[2] for key in others)]) for first, *others in keys
        ]
        for task, keys in columns.items()
        if keys
    }
    measured = list(lines(means, competes=len({name for name, _, _ in means}) > 1))
    return PaperTable(caption, headings, measured, list(lines(quoted, competes=False)))


def _by_metric(keys: Sequence[str]) -> list[list[str]]:
    return [list(same) for _, same in itertools.groupby(keys, lambda key: key.partition("@")[0])]


def tables(comparison: Comparison) -> list[Table]:
    """Returns the tables with error bars, for a comparison in one task."""
    rows, keys = comparison.rows, comparison.metrics

    def spread(row: Row, key: str) -> str:
        return _spread(row.by_seed[key])

    def span(row: Row, key: str) -> str:
        return "{1:.2f} to {2:.2f}".format(*row.interval(key))

    def gain(row: Row, key: str) -> str:
        if (baseline := comparison.baseline_of(row)) is None or key not in baseline.by_seed:
            return _ABSENT
        found = row.gain_over(baseline, key)
        text = "{:+z.2f} ({:+z.2f} to {:+z.2f})".format(*found).replace("-", "−")
        return text + "*" * found.excludes_zero

    def cells(row: Row, cell: Callable[[Row, str], str]) -> list[str]:
        return [cell(row, key) if key in row.by_seed else _ABSENT for key in keys]

    means = [[row.name, str(len(row.evaluations)), *cells(row, spread)] for row in rows]
    for one in comparison.published:
        listed = (f"{one.metrics[key]:g}" if key in one.metrics else _ABSENT for key in keys)
        means.append([f"{one.name} (published: {one.source})", _ABSENT, *listed])
    gains = [[r.name, b.name, *cells(r, gain)] for r in rows if (b := comparison.baseline_of(r))]
    strengths = [[r.name, ", ".join(map(str, r.adjustments))] for r in rows if r.adjustments]
    made = [
        Table(
            "sweep",
            "The sweep on validation data, best first. The other tables have each model's best",
            [["model", "settings", "metric", "score"], *_trials(comparison)],
        ),
        Table(
            "means",
            "Mean ± standard deviation over seeds, in percent",
            [["model", "seeds", *keys], *means],
        ),
        Table(
            "intervals",
            f"{CONFIDENCE}% intervals of the means, from {RESAMPLES:,} resamplings of the images "
            "and seeds",
            [["model", *keys], *([row.name, *cells(row, span)] for row in rows)],
        ),
        Table(
            "gains",
            f"Gain over the baseline, with its paired {CONFIDENCE}% interval. "
            "A star marks one that excludes zero",
            [["model", "over", *keys], *gains],
        ),
        Table("adjustment", "Each seed's logit adjustment", [["model", "strength"], *strengths]),
    ]
    return [table for table in made if len(table.rows) > 1]


def _spread(values: Sequence[float]) -> str:
    return f"{np.mean(values):.2f}" + (f" ± {np.std(values, ddof=1):.2f}" if values[1:] else "")


def _trials(comparison: Comparison) -> Iterator[list[str]]:
    for trial in comparison.trials:
        point = " ".join(f"{key}={value}" for key, value in trial.point.items())
        yield [trial.model, point, trial.metric, _spread(trial.scores)]


def method_tables(comparison: Comparison) -> list[Table]:
    """Returns what was compared in one task: each model's data, training and size, and the
    settings in which the models differ."""
    models = {row.model: row for row in comparison.rows if row.parts}
    described = [["model", "trained on", "scenes", "steps", "batch", "steps scored", "parameters"]]
    for name, row in models.items():
        first, settings = row.trained[0], row.settings
        steps = [f"{settings.steps:,}", str(settings.batch_size)]
        steps.append("; ".join(f"{one.step:,}" for one in row.trained))
        steps = steps if first.step else [_ABSENT] * len(steps)
        data = [settings.data, f"{first.scenes:,}"] if first.scenes else [_ABSENT] * 2
        described.append([name, *data, *steps, f"{first.parameters:,}"])
    on = comparison.data or "the store trained on"
    caption = f"Scored by sgg-jax {version('sgg-jax')} on the {comparison.split} split of {on}"
    configs = [flattened(row.settings) for row in models.values()]
    differences = [
        [key, *(str(config.get(key, _ABSENT)) for config in configs)]
        for key in dict.fromkeys(itertools.chain(*configs))
        if key != "seed" and len({repr(config.get(key)) for config in configs}) > 1
    ]
    differing = Table("settings", "The settings that differ", [["setting", *models], *differences])
    return [Table("models", caption, described), *[differing] * bool(differences)]
