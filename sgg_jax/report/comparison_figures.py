"""Figures of a comparison. Each function returns a Matplotlib figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from sgg_jax.comparison.bootstrap import CONFIDENCE, Interval
from sgg_jax.comparison.results import Comparison, Row
from sgg_jax.errors import SggError
from sgg_jax.report.style import BLUE, GREY, RED, Look, looks, panels, shortened, styled
from sgg_jax.runs.curves import logged_curves

_MOST_PREDICATES = 100
_LONGEST_ROW_NAME = 48


def _legend(figure: Figure, entries: dict[str, Artist]) -> None:
    names = [shortened(name, 2 * _LONGEST_ROW_NAME) for name in entries]
    figure.legend(entries.values(), names, loc="outside right upper")


def _looks(comparison: Comparison) -> dict[str, Look]:
    """Returns each row's look. An adjusted row shares that of its plain one."""
    if len(comparison.tasks) > 1:
        raise SggError("a figure shows one task; choose it first, with `of_task`")
    found = looks((row.model, row.effect) for row in comparison.rows)
    return {row.name: found[row.model, row.effect] for row in comparison.rows}


def _mark(row: Row, look: Look) -> dict[str, Any]:
    fill = "white" if row.adjustments else look.colour
    return {"marker": look.mark, "color": look.colour, "markerfacecolor": fill, "linestyle": ""}


@styled
def metrics_side_by_side(comparison: Comparison, metrics: Sequence[str] | None = None) -> Figure:
    """Draws a panel per metric, with each row's mean, its interval, and a tick per seed."""
    rows, keys = comparison.rows, metrics or comparison.metrics
    look = _looks(comparison)
    figure, grid = panels(len(keys), 3, 0.75 + 0.27 * len(rows), sharey=True)
    for axes, key in zip(grid, keys, strict=True):
        for place, row in enumerate(rows):
            if key not in row.by_seed:
                continue
            mean, low, high = row.interval(key)
            tint = look[row.name].colour
            axes.plot([low, high], [place] * 2, color=tint, lw=6, alpha=0.3, solid_capstyle="butt")
            axes.plot(row.by_seed[key], [place] * len(row.evaluations), "|", color=tint, ms=10)
            axes.plot(mean, place, **_mark(row, look[row.name]), ms=5)
            axes.annotate(
                f"{mean:.1f}", (high, place), (7, 0), textcoords="offset points", va="center"
            )
        left, right = axes.get_xlim()
        axes.set(title=key, xlim=(left, right + 0.2 * (right - left)), ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(range(len(rows)), [shortened(row.name, _LONGEST_ROW_NAME) for row in rows])
        axes.grid(axis="x")
    return figure


@styled
def predicate_gain(comparison: Comparison, row: str, baseline: str | None = None) -> Figure:
    """Draws each predicate's gain in R@100 over the baseline, most frequent in training first."""
    new = comparison[row]
    old = comparison[baseline] if baseline else comparison.baseline_of(new) or new
    counted = new.evaluations[0].per_predicate
    tested = np.flatnonzero([counted[name].relations for name in comparison.predicates])
    commonest_first = np.argsort(-comparison.training_counts[tested], kind="stable")
    order = tested[commonest_first[:_MOST_PREDICATES]]
    gains = new.recalls.by_predicate - old.recalls.by_predicate
    found = [Interval.of(gains[:, index]) for index in order]
    value, low, high = np.transpose(found)
    fills = [(BLUE if gain.value > 0 else RED) if gain.excludes_zero else GREY for gain in found]
    figure, [axes] = panels(1, 1, 3.6)
    axes.bar(places := np.arange(len(order)), value, color=fills)
    axes.vlines(places, low, high, color="black", lw=0.7)
    axes.axhline(0, color="black", lw=0.7)
    axes.set_xticks(places, [shortened(comparison.predicates[i]) for i in order], rotation=90)
    axes.tick_params(axis="x", labelsize=min(9, 560 / len(order)))
    axes.set(title=f"{new.name} against {old.name}", xlim=(-1, len(order)))
    axes.set_ylabel(f"gain in R@100, with {CONFIDENCE}% interval")
    axes.grid(axis="y")
    return figure


@styled
def oracle_recall(comparison: Comparison) -> Figure:
    """Draws oracle recall against M, for M predictions and for M samples from the softmax."""
    rows = [row for row in comparison.rows if not row.adjustments]
    look, entries = _looks(comparison), dict[str, Artist]()
    titles = {"oracle_recall": "M predictions", "softmax_oracle_recall": "M draws from the softmax"}
    titles = {k: v for k, v in titles.items() if any(getattr(r.evaluations[0], k) for r in rows)}
    figure, grid = panels(len(titles), 2, max(3.4, 0.22 * len(rows)))
    for axes, (field, title) in zip(grid, titles.items(), strict=True):
        for row in rows:
            if getattr(row.evaluations[0], field):
                each = np.array([getattr(one, field) for one in row.evaluations])
                counts, (tint, mark, dashes) = np.arange(each.shape[1]) + 1, look[row.name]
                [entries[row.name]] = axes.plot(counts, each.mean(0), mark + dashes, c=tint, ms=3)
                axes.fill_between(counts, each.min(0), each.max(0), color=tint, alpha=0.15, lw=0)
        axes.set(title=title, xlabel="M", ylabel="oracle recall")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid()
    _legend(figure, entries)
    return figure


@styled
def confusions(comparison: Comparison, row: str | None = None, top: int = 15) -> Figure:
    """Draws the commonest mistakes among relations whose two boxes were found, over all seeds."""
    chosen = comparison[row] if row else comparison.rows[0]
    each = [one.matches for one in chosen.evaluations if one.matches]
    pairs = np.concatenate([np.c_[one.classes[:, 1], one.guessed] for one in each]) - 1
    true, guessed = pairs.T
    # A model may know predicates that the split does not.
    wrong = pairs[(true != guessed) & (guessed >= 0) & (guessed < len(comparison.predicates))]
    kinds, counts = np.unique(wrong, axis=0, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:top]
    names = [" → ".join(shortened(comparison.predicates[p]) for p in kinds[i]) for i in order]
    shares = counts[order] / np.bincount(true)[kinds[order, 0]]
    figure, [axes] = panels(1, 1, 1.0 + 0.22 * len(order))
    bars = axes.barh(range(len(order)), counts[order] / len(each), color=BLUE)
    axes.bar_label(bars, [f"{share:.0%} of its relations" for share in shares], padding=4)
    axes.set_yticks(range(len(order)), names)
    axes.invert_yaxis()
    axes.margins(x=0.17, y=0.02)
    axes.set(title=f"{chosen.name}: true → predicted", xlabel="relations")
    return figure


@styled
def training_curves(comparison: Comparison) -> Figure:
    """Draws the loss and the validation recalls, with a line for each seed."""
    titles = {"train/loss": "loss", "val/R@100": "validation R@100"}
    titles["val/mR@100"] = "validation mR@100"
    look, entries = _looks(comparison), dict[str, Artist]()
    models = {row.model: row for row in reversed(comparison.rows)}
    logged = {
        row.name: list(map(logged_curves, row.runs))
        for row in comparison.rows
        if row is models[row.model]
    }
    names = {name for each in logged.values() for curves in each for name in curves}
    titles = {name: title for name, title in titles.items() if name in names} or titles
    figure, grid = panels(len(titles), 3, max(3.2, 0.22 * len(models)))
    for row, each in logged.items():
        tint, _, dashes = look[row]
        for curves in each:
            for axes, name in zip(grid, titles, strict=True):
                if curve := curves.get(name):
                    points = list(curve), list(curve.values()), "." * (len(curve) < 10) + dashes
                    [entries[comparison[row].model]] = axes.plot(*points, color=tint, lw=1)
    # The axis ignores the first steps, whose high loss would make the rest look flat.
    if later := [y[len(y) // 20 :] for y in (np.array(line.get_ydata()) for line in grid[0].lines)]:
        low, high = min(map(min, later)), max(map(max, later))
        grid[0].set_ylim(low - 0.05 * (high - low) - 1e-3, high + 0.2 * (high - low) + 1e-3)
    for axes, title in zip(grid, titles.values(), strict=True):
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid()
    _legend(figure, entries)
    return figure


@styled
def trade_off(comparison: Comparison) -> Figure:
    """Draws recall against mean recall, with a line per model over the adjustment strengths."""
    look, entries = _looks(comparison), dict[str, Artist]()
    figure, [axes] = panels(1, 1, max(4.6, 0.22 * len(comparison.rows)))
    for row in comparison.rows:
        (tint, _, dashes), (x, y) = look[row.name], map(row.interval, ("R@100", "mR@100"))
        if row.evaluations[0].adjustment_curve and not row.adjustments:
            curves = [one.adjustment_curve or [] for one in row.evaluations]
            points = np.mean([[(p["R@100"], p["mR@100"]) for p in curve] for curve in curves], 0)
            axes.plot(*points.T, f".{dashes}", color=tint, lw=1, ms=4, alpha=0.7)
        axes.plot([x.low, x.high], [y.value] * 2, [x.value] * 2, [y.low, y.high], color=tint, lw=1)
        [entries[row.name]] = axes.plot(x.value, y.value, **_mark(row, look[row.name]), ms=7)
    for name, _, metrics, _ in comparison.published:
        if {"R@100", "mR@100"} <= metrics.keys():
            place = metrics["R@100"], metrics["mR@100"]
            axes.plot(*place, "x", color="black")
            axes.annotate(name, place, (5, 3), textcoords="offset points")
            entries["published"] = Line2D([], [], marker="x", color="black", ls="")
    axes.set(xlabel="R@100", ylabel="mR@100")
    axes.grid()
    _legend(figure, entries)
    return figure
