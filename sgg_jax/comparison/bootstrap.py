"""Bootstrap intervals for the metrics, over a split's images and the training seeds.

Every model gets the same resamplings of the images. docs/evaluating.md explains the method.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from sgg_jax.evaluation import open_images
from sgg_jax.evaluation.matches import Matches
from sgg_jax.evaluation.matching import UNMATCHED, Protocol
from sgg_jax.evaluation.metrics import (
    BY_PREDICATE,
    KS,
    Evaluation,
    Terms,
    harmonic_mean,
    recall_terms,
)

RESAMPLES = 2000
CONFIDENCE = 95
THIRDS = "head", "body", "tail"  # of the predicates, by their frequency in training
_RESAMPLES_AT_ONCE = 100

# Row 0 is the value on the whole split. Each later row is the value on one resampling.
Resampled = Float[np.ndarray, "1+resamples *columns"]


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Resampled) -> Interval:
        ends = np.percentile(values[1:], [50 - CONFIDENCE / 2, 50 + CONFIDENCE / 2])
        return cls(float(values[0]), *ends.tolist())

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


class Recalls(NamedTuple):
    """Recalls in percent, on the split and on each resampling."""

    metrics: dict[str, Resampled]
    by_predicate: Resampled  # the terms of mR@100


def resampled_recalls(
    evaluation: Evaluation, protocol: Protocol, thirds: Int[np.ndarray, " predicates"], row: int
) -> Recalls:
    """Returns one run's resampled metrics, including mR for each of THIRDS, and `oR_gain`.

    `row` seeds the noise that is added for rare relations. All runs of a table row use the same
    noise, because more training seeds do not reduce the uncertainty that comes from the images.
    """
    matches = evaluation.matches
    assert matches is not None
    terms = _over_seeds(matches, protocol)
    widths = {name: len(thirds) if name in BY_PREDICATE else 1 for name in terms}
    columns = _resampled_columns(terms, widths, len(matches.image_ids))
    for name, values in columns.items():
        deviations = _hidden_deviations(terms[name], widths[name])
        noise = np.random.default_rng(row).normal(size=(RESAMPLES, len(deviations)))
        values[1:] += 100 * (deviations * noise)[..., None]
    means = {name: values.mean(axis=1) for name, values in columns.items()}
    means["F"] = harmonic_mean(means["R"].clip(min=0), means["mR"].clip(min=0))
    for index, third in enumerate(THIRDS):
        if index in thirds:
            means[f"mR_{third}"] = columns["mR"][:, thirds == index].mean(axis=1)
    gain = means.pop("oR_gain")[:, 0]
    metrics = {f"{name}@{k}": v[:, i] for name, v in means.items() for i, k in enumerate(KS)}
    metrics |= {"oR_gain": gain, **_open_images_metrics(evaluation)}
    return Recalls(metrics, columns["mR"][..., -1])


def _open_images_metrics(evaluation: Evaluation) -> dict[str, Resampled]:
    """Resamples the first inference seed's metrics, and centres them on the mean of all seeds."""
    if (found := evaluation.candidates) is None:
        return {}
    values = np.vstack([found.metrics(times) for times in _draws(len(found.relations))])
    return {
        key: column - column[0] + evaluation.metrics[key]
        for key, column in zip(open_images.KEYS, values.T, strict=True)
    }


def mean_over_runs(runs: Sequence[Recalls], random: np.random.Generator) -> Recalls:
    """Averages the runs, and adds noise to each resampling for the variation between seeds."""
    count = len(runs)
    # With these weights, a sum over the runs is their standard error times Student's t.
    weights = random.normal(size=(1 + RESAMPLES, count))
    weights -= weights.mean(axis=1, keepdims=True)
    weights /= np.sqrt(count * random.chisquare(max(count - 1, 1), (len(weights), 1)))
    weights[0] = 0

    def mean(values: Sequence[Resampled]) -> Resampled:
        return np.mean(values, axis=0) + np.tensordot(weights, [run[0] for run in values], 1)

    metrics = {key: mean([run.metrics[key] for run in runs]) for key in runs[0].metrics}
    return Recalls(metrics, mean([run.by_predicate for run in runs]))


def _hidden_deviations(terms: Terms, width: int) -> Float[np.ndarray, " columns"]:
    """Returns, for each column, the standard deviation that resampling its n images misses.

    Resampling underestimates the variance by up to (0.5 / n)², and gives zero at n = 1. It also
    never produces an outcome that no image has, though its probability may be up to 3 / n. A mean
    over columns needs this second correction only once, so only the rarest column gets it.
    """
    images = terms.image.max() + 1
    weights = sparse.csr_array((terms.weight, (terms.column, terms.image)), (width, images))
    totals = weights.sum(axis=1)
    present = totals > 0
    # Images of unequal weight count as fewer (Kish's effective sample size).
    counts = totals[present] ** 2 / weights.power(2).sum(axis=1)[present]
    deviations = np.zeros(width)
    deviations[present] = 0.5 / counts
    deviations[deviations.argmax()] = 1.5 / (counts.min() + 2)
    return deviations


def _over_seeds(matches: Matches, protocol: Protocol) -> dict[str, Terms]:
    """Returns each metric's terms, with hits averaged over the inference seeds."""
    each = [recall_terms(found, protocol, matches.unseen) for found in matches.by_seed()]
    terms = {
        name: first._replace(hits=np.mean([one[name].hits for one in each], axis=0))
        for name, first in each[0].items()
        if len(first.image)
    }
    found = matches.ranks[..., 0] < UNMATCHED
    gained = found.any(axis=1) & ~found[:, 0]
    return terms | {"oR_gain": terms["R"]._replace(hits=np.tile(gained[:, None], len(KS)))}


def _resampled_columns(
    terms: dict[str, Terms], widths: dict[str, int], images: int
) -> dict[str, Float[np.ndarray, "1+resamples columns ks"]]:
    tables = {}
    for name, (image, column, weight, hits) in terms.items():
        # For each column, the hits at each K and then the weight that they are divided by.
        values = weight[:, None] * np.column_stack([hits, np.ones(len(hits))])
        rows = column[:, None] * values.shape[1] + np.arange(values.shape[1])
        places = rows.ravel(), image.repeat(values.shape[1])
        shape = widths[name] * values.shape[1], images
        tables[name] = sparse.csr_array((values.ravel(), places), shape)
    parts = [{name: t @ times for name, t in tables.items()} for times in _draws(images)]
    columns = {}
    for name, width in widths.items():
        sums = np.hstack([part[name] for part in parts]).T.reshape(-1, width, len(KS) + 1)
        # A predicate that a resampling happens to miss keeps its recall on the whole split.
        sums = np.where(sums[..., -1:] > 0, sums, sums[0])
        columns[name] = 100 * sums[..., :-1] / np.maximum(sums[..., -1:], 1e-12)
    return columns


def _draws(images: int) -> Iterator[Float[np.ndarray, "images resamples"]]:
    """Yields how often each image is drawn: first once each, and then for each resampling."""
    yield np.ones((images, 1))
    random = np.random.default_rng(0)
    for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
        drawn = random.integers(images, size=(_RESAMPLES_AT_ONCE, images))
        yield np.stack([np.bincount(row, minlength=images) for row in drawn], axis=1, dtype=float)
