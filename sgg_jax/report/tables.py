"""Plain-text tables for a terminal."""

from collections.abc import Mapping, Sequence

from tabulate import tabulate

from sgg_jax.evaluation.metrics import KS, Evaluation
from sgg_jax.evaluation.open_images import KEYS


def aligned(rows: Sequence[Sequence[str]], style: str = "plain", header: Sequence[str] = ()) -> str:
    """Returns a table with its first column aligned left, and the others aligned right."""
    sides = ["left", *["right"] * (len(rows[0]) - 1)]
    return tabulate(rows, header, style, colalign=sides, disable_numparse=True)


def metrics_table(evaluation: Evaluation) -> str:
    std = evaluation.std if len(evaluation.seeds or ()) > 1 else None

    def cell(key: str) -> str:
        spread = f" ± {std[key]:.2f}" if std else ""
        return f"{evaluation.metrics[key]:.2f}{spread}"

    names = dict.fromkeys(key.partition("@")[0] for key in evaluation.metrics if key not in KEYS)
    rows = [[name, *(cell(f"{name}@{k}") for k in KS)] for name in names]
    objects = (f"\nobjects: {key} {value:.2f}" for key, value in (evaluation.objects or {}).items())
    others = (f"\n{key} {cell(key)}" for key in KEYS if key in evaluation.metrics)
    return aligned([["metric", *(f"@{k}" for k in KS)], *rows]) + "".join([*objects, *others])


def oracle_table(evaluation: Evaluation) -> str:
    """Returns a table of oracle recall for each number M of predictions."""
    columns = {
        **(evaluation.oracle_recall_at or {}),
        "oR": evaluation.oracle_recall,
        "oR of softmax draws": evaluation.softmax_oracle_recall,
    }
    shown = {name: values for name, values in columns.items() if values}
    by_count = enumerate(zip(*shown.values(), strict=True), 1)
    return aligned([["M", *shown], *([str(m), *(f"{x:.2f}" for x in row)] for m, row in by_count)])


def predicates_table(evaluation: Evaluation) -> str:
    """Returns a table of recall for each predicate, the most frequent first."""
    ranked = sorted(evaluation.per_predicate.items(), key=lambda item: -item[1].relations)
    rows = [
        [name, str(row.relations), *(f"{value:.2f}" for value in row.recall.values())]
        for name, row in ranked
    ]
    return aligned([["predicate", "relations", *(f"R@{k}" for k in KS)], *rows])


def curve_table(curve: Sequence[Mapping[str, float]]) -> str:
    """Returns a table of recall at each strength of logit adjustment."""
    keys = ["strength", *(f"{name}@{k}" for k in KS[1:] for name in ("R", "mR", "F"))]
    return aligned([keys, *([f"{point[key]:.2f}" for key in keys] for point in curve)])
