"""The results of a comparison."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jaxtyping import Int

from sgg_jax.comparison.bootstrap import Interval, Recalls
from sgg_jax.comparison.published import Published
from sgg_jax.config.schema import Settings
from sgg_jax.errors import SggError
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import Evaluation
from sgg_jax.models.assembly import Parts


@dataclass(frozen=True)
class Row:
    """One model under one effect, adjusted or not. Its lists have an item for each seed."""

    name: str
    model: str
    effect: str
    runs: list[Path]  # none for a predictions file
    adjustments: list[float] | None
    parts: Parts | None = field(repr=False)
    evaluations: list[Evaluation] = field(repr=False)
    by_seed: dict[str, list[float]] = field(repr=False)
    recalls: Recalls = field(repr=False)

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
    """`comparison["NAME"]` is a row. The first row is the baseline."""

    rows: list[Row]
    published: list[Published]
    metrics: list[str]  # those that tables show
    protocol: Protocol
    split: str
    data: str | Path | None
    features: list[str]
    predicates: tuple[str, ...] = field(repr=False)
    training_counts: Int[np.ndarray, " predicates"] = field(repr=False)

    @property
    def images(self) -> int:
        return self.rows[0].evaluations[0].images

    def __getitem__(self, name: str) -> Row:
        rows = {row.name: row for row in self.rows}
        if name not in rows:
            raise SggError(f"no row is named {name!r}; choose from {'; '.join(rows)}")
        return rows[name]
