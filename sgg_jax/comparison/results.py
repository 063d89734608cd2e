"""The results of a comparison."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from sgg_jax.comparison.bootstrap import Interval, Recalls
from sgg_jax.comparison.published import Published
from sgg_jax.config.schema import Settings, Task
from sgg_jax.errors import SggError
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import Evaluation
from sgg_jax.models.assembly import Parts


class Trained(NamedTuple):
    """What a table says about a run."""

    features: str
    scenes: int | None  # of its training split, if it recorded them
    parameters: int
    step: int  # of the checkpoint that is scored


class Trial(NamedTuple):
    """One point of a model's sweep, with each seed's score on the validation split."""

    model: str
    task: Task
    point: dict[str, Any]
    metric: str
    scores: list[float]


@dataclass(frozen=True)
class Row:
    """One model in one task under one effect, adjusted or not. Lists have an item for each seed."""

    name: str
    model: str
    protocol: Protocol
    effect: str
    runs: list[Path]  # none for a predictions file
    adjustments: list[float] | None
    parts: Parts | None = field(repr=False)
    trained: list[Trained] = field(repr=False)
    evaluations: list[Evaluation] = field(repr=False)
    by_seed: dict[str, list[float]] = field(repr=False)
    recalls: Recalls = field(repr=False)
    training_counts: dict[str, int] = field(repr=False)  # of the split's predicates, in order

    @property
    def settings(self) -> Settings:
        if self.parts is None:
            raise SggError(f"{self.name} is a predictions file, which has no settings")
        return self.parts.settings

    def interval(self, metric: str) -> Interval:
        return Interval.of(self.recalls.metrics[metric].clip(0, 100))

    def std(self, metric: str) -> float | None:
        """Returns the sample standard deviation over seeds, or None if there is only one."""
        return float(np.std(self.by_seed[metric], ddof=1)) if len(self.runs) > 1 else None

    def gain_over(self, other: Row, metric: str) -> Interval:
        """Returns this row minus `other`. Both use the same resamplings, so it is paired."""
        return Interval.of(
            (self.recalls.metrics[metric] - other.recalls.metrics[metric]).clip(-100, 100)
        )


@dataclass(frozen=True)
class Comparison:
    """`comparison["NAME"]` is a row. In each task, the first model is the baseline."""

    rows: list[Row]
    published: list[Published]
    metrics: list[str]  # the columns of the tables with error bars
    headline: list[str]  # the columns of the paper's table
    split: str
    data: str | Path | None
    trials: list[Trial] = field(repr=False)  # each model's best is first

    @property
    def tasks(self) -> list[Task]:
        return list(dict.fromkeys(row.protocol.task for row in self.rows))

    def of_task(self, task: str) -> Comparison:
        """Returns the comparison in one of its tasks."""
        if not (rows := [row for row in self.rows if row.protocol.task == task]):
            raise SggError(f"no model has the task {task!r}; choose from {', '.join(self.tasks)}")
        return replace(
            self,
            rows=rows,
            published=[one for one in self.published if one.task == task],
            metrics=[key for key in self.metrics if any(key in row.by_seed for row in rows)],
            trials=[one for one in self.trials if one.task == task],
        )

    @property
    def protocol(self) -> Protocol:
        return self.rows[0].protocol

    @property
    def images(self) -> int:
        return self.rows[0].evaluations[0].images

    @property
    def features(self) -> list[str]:
        return list(dict.fromkeys(one.features for row in self.rows for one in row.trained))

    @property
    def predicates(self) -> tuple[str, ...]:
        return tuple(self.rows[0].training_counts)

    @property
    def training_counts(self) -> Int[np.ndarray, " predicates"]:
        return np.array(list(self.rows[0].training_counts.values()))

    def baseline_of(self, row: Row) -> Row | None:
        """Returns the row that a gain is measured against, or None for the baseline's first.

        That is the baseline's row with the same effect and adjustment, as far as it has one. The
        baseline's own later rows are measured against its earlier ones.
        """
        rows = self.of_task(row.protocol.task).rows
        earlier = rows[: [other.name for other in rows].index(row.name)]
        return max(
            (other for other in earlier if other.model == rows[0].model),
            key=lambda one: (
                one.effect == row.effect,
                bool(one.adjustments) == bool(row.adjustments),
            ),
            default=None,
        )

    def __getitem__(self, name: str) -> Row:
        rows = [row for row in self.rows if row.name == name]
        if len(rows) > 1:
            raise SggError(f"{name!r} has several tasks; choose one first, with `of_task`")
        if not rows:
            names = dict.fromkeys(row.name for row in self.rows)
            raise SggError(f"no row is named {name!r}; choose from {'; '.join(names)}")
        return rows[0]
