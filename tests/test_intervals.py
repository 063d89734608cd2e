"""The error bars of a comparison, against SciPy and against simulations with a known truth."""

import numpy as np
import pytest
from scipy import stats

from sgg_jax.comparison import bootstrap
from sgg_jax.comparison.bootstrap import Interval, Recalls, mean_over_runs, resampled_recalls
from sgg_jax.evaluation.matches import Matches
from sgg_jax.evaluation.matching import UNMATCHED, Protocol, Ranks
from sgg_jax.evaluation.metrics import Evaluation


def recalls(image, predicate, hit, row, thirds=None):
    ranks = np.tile(np.where(hit, 0, UNMATCHED)[:, None, None], len(Ranks._fields) - 2)
    classes = np.column_stack([predicate * 0 + 1, predicate + 1, predicate * 0 + 1])
    matches = Matches(np.unique(image), image, classes, image < 0, image, ranks)
    thirds = np.zeros(predicate.max() + 1, int) if thirds is None else thirds
    return resampled_recalls(
        Evaluation({}, {}, 0, 0, matches=matches), Protocol("sgdet"), thirds, row
    ).metrics


def test_paired_intervals_against_scipy():
    random, images = np.random.default_rng(1), 400
    image, predicate = np.arange(images).repeat(3), np.tile([0, 0, 1], images)
    first = random.random(len(image)) < random.random(images)[image]
    hits = first, first | (random.random(len(image)) < 0.3)
    old, new = (recalls(image, predicate, hits[row], row, np.array([0, 2])) for row in (0, 1))
    gained = 100.0 * (hits[1] ^ hits[0]).reshape(images, 3)
    for key, weights in {"R@50": [1, 1, 1], "mR@50": [1, 1, 2], "mR_tail@50": [0, 0, 1]}.items():
        each = np.average(gained, axis=1, weights=weights)
        ends = stats.bootstrap([each], np.mean, method="percentile", rng=0).confidence_interval
        found = Interval.of(new[key] - old[key])
        assert found.value == pytest.approx(each.mean())
        assert found[1:] == pytest.approx(ends, abs=0.1 * (ends.high - ends.low))


def test_one_relation_of_a_rare_predicate_proves_no_gain():
    predicate = np.r_[np.arange(15).repeat(40), 15]
    image = np.arange(len(predicate))
    old, new = (recalls(image, predicate, predicate < 15 + row, row) for row in (0, 1))
    gain = Interval.of(new["mR@100"] - old["mR@100"])
    assert gain.value == pytest.approx(6.25) and not gain.excludes_zero


# Each predicate's relations, and the two models' true recalls of it.
WORLDS = {
    "one relation": ([100, 1], [0.9, 0.3], [0.9, 0.6]),
    "many single relations": ([1] * 10, [0.5] * 10, [0.5] * 10),
    "a few relations": ([40, 2, 3, 4], [0.8, 0.2, 0.4, 0.1], [0.7, 0.6, 0.5, 0.5]),
    "seldom hit": ([60, 12], [0.99, 0.02], [0.99, 0.12]),
    "a long tail": (80 // np.arange(1, 21), 0.9 / np.arange(1, 21), 0.8 / np.arange(1, 21) ** 0.7),
}


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("trials", [100, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_intervals_cover_the_truth_however_rare_a_predicate_is(world, trials, monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 400)
    counts, *truths = map(np.array, WORLDS[world])
    random, predicate = np.random.default_rng(0), np.arange(len(counts)).repeat(counts)
    image, covered, errors, widths = np.arange(len(predicate)), [], [], []
    for trial in range(trials):
        old, new = (
            recalls(image, predicate, random.random(len(image)) < truth[predicate], 2 * trial + row)
            for row, truth in enumerate(truths)
        )
        mean, gain = Interval.of(new["mR@100"]), Interval.of(new["mR@100"] - old["mR@100"])
        true_mean, true_gain = 100 * truths[1].mean(), 100 * (truths[1] - truths[0]).mean()
        covered.append([mean.low <= true_mean <= mean.high, gain.low <= true_gain <= gain.high])
        errors.append(gain.value - true_gain)
        widths.append(gain.high - gain.low)
    assert np.sum(covered, axis=0).min() >= stats.binom.ppf(0.01, trials, 0.95)
    # An interval could also cover the truth by being uselessly wide.
    assert np.mean(widths) < 2 * 3.92 * np.std(errors)


@pytest.mark.parametrize("values", [(1.0, 2, 6), (4.0, 5, 5, 6, 9)])
def test_the_seeds_part_of_an_interval_is_students(values):
    runs = [Recalls({"R": np.full(2001, value)}, np.zeros((2001, 1))) for value in values]
    found = Interval.of(mean_over_runs(runs, np.random.default_rng(0)).metrics["R"])
    low, high = stats.t.interval(0.95, len(values) - 1, np.mean(values), stats.sem(values))
    assert found == pytest.approx((np.mean(values), low, high), abs=0.1 * (high - low))
