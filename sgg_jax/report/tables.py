"""Plain-text tables for a terminal."""

from collections.abc import Sequence

from sgg_jax.evaluation.metrics import KS, Evaluation


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, and the others to the right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows
    )


def metrics_table(evaluation: Evaluation) -> str:
    names = dict.fromkeys(key.partition("@")[0] for key in evaluation.metrics)
    rows = [[name, *(f"{evaluation.metrics[f'{name}@{k}']:.2f}" for k in KS)] for name in names]
    return _aligned([["metric", *(f"@{k}" for k in KS)], *rows])


def predicates_table(evaluation: Evaluation) -> str:
    """Recall for each predicate, the commonest first."""
    ranked = sorted(evaluation.per_predicate.items(), key=lambda item: -item[1].relations)
    rows = [
        [name, str(row.relations), *(f"{value:.2f}" for value in row.recall.values())]
        for name, row in ranked
    ]
    return _aligned([["predicate", "relations", *(f"R@{k}" for k in KS)], *rows])
