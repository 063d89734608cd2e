"""Figures of one run's weights and predictions, with no effect. Each is a Matplotlib figure."""

from collections.abc import Sequence

import numpy as np
from flax import traverse_util
from jaxtyping import Int
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sgg_jax.data.scenes import ordered_pairs
from sgg_jax.errors import SggError
from sgg_jax.evaluation.predictions import Prediction
from sgg_jax.models.variables import declarations
from sgg_jax.report.style import BLUE, GREEN, GREY, RED, panels, shortened, styled
from sgg_jax.runs.inputs import SceneInput
from sgg_jax.runs.run import Run

_BRANCHES = {"context (C)": BLUE, "union box (V)": GREEN, "labels (Z)": RED}
_PLAUSIBLE = 0.05  # of the way from the least likely pair's score to the likeliest's
_LIKELIEST = 10  # pairs, among which the most ambiguous are shown


def _likeliest(prediction: Prediction, count: int) -> Int[np.ndarray, " pairs"]:
    if not len(prediction.predicate_scores):
        raise SggError(f"image {prediction.image_id!r} has no pair of boxes to show")
    scores = prediction.triple_scores.max(axis=1)
    # Most pairs are unrelated, and their best predicate is noise.
    plausible = np.count_nonzero(scores >= scores.min() + _PLAUSIBLE * np.ptp(scores))
    return np.argsort(-scores, kind="stable")[: min(count, plausible)]


def _phrase(run: Run, prediction: Prediction, pair: int, middle: str) -> str:
    ends = prediction.labels[ordered_pairs(len(prediction.labels))[pair]]
    subject, object_ = (shortened(run.vocabulary.objects[label - 1]) for label in ends)
    return f"{subject} {middle} {object_}"


class NotSownError(SggError):
    """The model does not compute what a figure shows."""


def _internal(run: Run, scene: SceneInput, name: str, needed: str) -> np.ndarray:
    found = run.internals(scene)
    if name not in found:
        raise NotSownError(f"{run.path}: this figure needs {needed}, which the model lacks")
    return found[name]


@styled
def consecutive_predictions(
    run: Run, scene: SceneInput, seeds: Sequence[int] = (0, 1, 2), pairs: int = 2
) -> Figure:
    """The top five predicates under each seed, for the likely pairs whose best two are closest."""
    if not run.config.pum.enabled:
        raise SggError(f"{run.path}: this figure needs PUM, which the model lacks")
    predictions = [run.scores(scene, "none", seed) for seed in seeds]
    likely = _likeliest(predictions[0], _LIKELIEST)
    mean = np.sort(np.mean([one.predicate_scores[likely, 1:] for one in predictions], axis=0))
    shown = likely[np.argsort(-mean[:, -2:].min(axis=1) / mean[:, -1], kind="stable")[:pairs]]
    figure, grid = panels(len(shown) * len(seeds), len(seeds), 1.7)
    for index, axes in enumerate(grid):
        pair, column = shown[index // len(seeds)], index % len(seeds)
        scores = predictions[column].predicate_scores[pair, 1:]
        top = np.argsort(-scores, kind="stable")[:5]
        bars = axes.barh(range(len(top)), scores[top], color=[BLUE, *[GREY] * (len(top) - 1)])
        axes.bar_label(bars, fmt="%.3f", padding=3)
        axes.set_yticks(range(len(top)), [shortened(run.vocabulary.predicates[p]) for p in top])
        axes.invert_yaxis()
        axes.set_xlim(right=1.25 * max(one.predicate_scores[pair, 1:].max() for one in predictions))
        axes.set(
            title=f"{_phrase(run, predictions[0], pair, '→')}, seed {seeds[column]}", xticks=[]
        )
    return figure


@styled
def branch_shares(run: Run, scene: SceneInput, pairs: int = 8) -> Figure:
    """What each branch of the causal head gives a pair's best predicate, over its mean predicate.

    The shares are Shapley values of the prediction with no effect. One below zero speaks against.
    """
    values = _internal(run, scene, "contributions", "the causal head")[..., 1:]
    prediction = run.adjusted(0).scores(scene, "none")
    shown = _likeliest(prediction, pairs)
    best = prediction.predicate_scores[shown, 1:].argmax(axis=1)
    leads = values[shown, :, best] - values[shown].mean(axis=2)
    shares = leads / np.maximum(np.abs(leads).sum(axis=1, keepdims=True), 1e-30)
    figure, [axes] = panels(1, 1, 1.1 + 0.28 * len(shown))
    for index, (name, colour) in enumerate(_BRANCHES.items()):
        share, earlier = shares[:, index], shares[:, :index]
        start = (earlier * (earlier * share[:, None] > 0)).sum(axis=1)
        bars = axes.barh(range(len(shown)), share, left=start, color=colour, label=name)
        texts = [f"{value:.0%}" if abs(value) >= 0.06 else "" for value in share]
        axes.bar_label(bars, texts, label_type="center", color="white")
    names = (shortened(run.vocabulary.predicates[p]) for p in best)
    phrases = [
        _phrase(run, prediction, pair, name) for pair, name in zip(shown, names, strict=True)
    ]
    axes.set_yticks(range(len(shown)), phrases)
    axes.invert_yaxis()
    axes.axvline(0, color="black", lw=0.7)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("share of the predicate's lead")
    figure.legend(loc="outside upper center", ncols=len(_BRANCHES))
    return figure


@styled
def variances(run: Run, scene: SceneInput, pairs: int = 12) -> Figure:
    """PUM's σ² in each dimension of the likeliest pairs' features, and those pairs' entropies."""
    log_variance = _internal(run, scene, "log_variance", "PUM")
    prediction = run.scores(scene, "none")
    assert prediction.entropy is not None
    shown = _likeliest(prediction, pairs)
    figure, (heat, bars) = panels(2, 2, 1.2 + 0.24 * len(shown), sharey=True)
    by_mean = np.argsort(log_variance[shown].mean(axis=0))
    image = heat.imshow(log_variance[shown][:, by_mean], aspect="auto", interpolation="nearest")
    figure.colorbar(image, label="ln σ²")
    best = (run.vocabulary.predicates[p] for p in prediction.triple_scores[shown].argmax(axis=1))
    phrases = [
        _phrase(run, prediction, pair, shortened(p)) for pair, p in zip(shown, best, strict=True)
    ]
    heat.set_yticks(range(len(shown)), phrases)
    heat.set_xlabel("dimension, by mean variance")
    bars.barh(range(len(shown)), prediction.entropy[shown], color=BLUE)
    bars.set_xlabel("entropy, in nats")
    return figure


@styled
def frequency_table(run: Run, pairs: int = 20, predicates: int = 20) -> Figure:
    """P(predicate | two related classes) for the commonest, as counted and as learned."""
    counts, names = run.statistics.relation_counts, run.vocabulary
    flat, declared = traverse_util.flatten_dict({"params": run.params}), declarations(run.model)
    tables = [
        flat[p] for p, one in declared.items() if p in flat and one.counted and not one.decays
    ]
    if not tables or not counts.any():
        raise SggError(f"{run.path}: this figure needs a frequency table and its counts")
    totals = counts.sum(axis=1)
    order = np.argsort(-totals, kind="stable")[: min(pairs, np.count_nonzero(totals))]
    subjects, objects = run.statistics.related_pairs[order].T
    columns = np.argsort(-counts.sum(axis=0), kind="stable")[:predicates]
    sparse = run.config.model.related_pairs
    learned = np.exp(tables[0][order] if sparse else tables[0][subjects, objects])[:, 1:]
    figure, grid = panels(2, 2, 1.6 + 0.2 * len(order), sharey=True)
    rows = [
        [shortened(names.objects[i - 1]) for i in ends]
        for ends in zip(subjects, objects, strict=True)
    ]
    for axes, title, table in zip(
        grid, ("counted", "learned"), (counts[order], learned), strict=True
    ):
        shares = (table / table.sum(axis=1, keepdims=True))[:, columns]
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        axes.set_xticks(
            range(len(columns)), [shortened(names.predicates[p]) for p in columns], rotation=90
        )
        axes.set_yticks(range(len(rows)), [" → ".join(row) for row in rows])
        axes.set_title(title)
    figure.colorbar(image, ax=grid, label="probability")
    return figure
