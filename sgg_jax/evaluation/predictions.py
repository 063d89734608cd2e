"""A model's prediction for one scene, and the graphs and reports made from it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sgg_jax.data.scenes import ImageId, ordered_pairs, scene_seed
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.metrics import KS
from sgg_jax.losses.debiasing import Adjustment


class Prediction(NamedTuple):
    """One prediction. Pairs are ordered by subject and then by object."""

    image_id: ImageId
    labels: Int[np.ndarray, " objects"]
    object_scores: Float[np.ndarray, " objects"]
    boxes: Float[np.ndarray, "objects 4"]
    predicate_scores: Float[np.ndarray, "pairs predicates"]  # the background is first
    entropy: Float[np.ndarray, " pairs"] | None  # of PUM's Gaussian, in nats

    @property
    def triple_scores(self) -> Float[np.ndarray, "pairs predicates-1"]:
        """The product of the subject's, the object's and each real predicate's score."""
        pair_scores = self.object_scores[ordered_pairs(len(self.labels))].prod(axis=1)
        return pair_scores[:, None] * self.predicate_scores[:, 1:]

    def adjusted(self, adjustment: Adjustment | None) -> Prediction:
        if adjustment is None:
            return self
        scores = adjustment(self.predicate_scores, np.int32(len(self.labels)))
        return self._replace(predicate_scores=scores)


def for_each_seed(predictions: list[Prediction], seeds: Sequence[int]) -> list[Prediction]:
    """Returns a prediction for each seed. A deterministic model's only one is repeated."""
    return predictions * (len(seeds) // len(predictions))


def to_graph(prediction: Prediction, depth: int = max(KS), per_pair: int = 1) -> Graph:
    """Keeps each pair's best predicates and the `depth` best triples. Metrics need no more."""
    scores = prediction.triple_scores
    if not depth and per_pair == 1:
        return _graph(prediction, scores, np.arange(len(scores)), scores.argmax(axis=1))
    rest = np.append(scores, np.float32("inf"))  # with `depth` 0, no score reaches the cut
    cut = max(scores.size - depth, 0)
    kept = scores >= np.partition(rest, cut)[cut]
    best = scores.argmax(axis=1)[:, None] if per_pair == 1 else (-scores).argsort(stable=True)
    kept[np.arange(len(scores))[:, None], best[:, :per_pair]] = True
    return _graph(prediction, scores, *np.divmod(np.flatnonzero(kept), scores.shape[1]))


def softmax_draws(prediction: Prediction, seeds: Sequence[int]) -> list[Graph]:
    """Returns a graph per seed, with each pair's predicate sampled in proportion to its score."""
    scores = prediction.triple_scores
    # An effect that subtracts probabilities gives negative scores.
    running = prediction.predicate_scores[:, 1:].clip(min=1e-30).cumsum(axis=1, dtype=np.float64)
    graphs = []
    for seed in seeds:
        random = np.random.default_rng([seed, scene_seed(prediction.image_id)])
        predicate = (running < random.random((len(scores), 1)) * running[:, -1:]).sum(axis=1)
        graphs.append(_graph(prediction, scores, np.arange(len(scores)), predicate))
    return graphs


def _graph(
    prediction: Prediction, scores: np.ndarray, pair: np.ndarray, predicate: np.ndarray
) -> Graph:
    if (certain := prediction.predicate_scores[:, 0] == 1).any():  # pairs that SGDet rules out
        offered = ~certain[pair] | prediction.predicate_scores[pair, 1:].any(axis=1)
        pair, predicate = pair[offered], predicate[offered]
    ends = ordered_pairs(len(prediction.labels))[pair]
    triples = np.column_stack([ends[:, 0], predicate + 1, ends[:, 1]])
    objects = prediction.image_id, prediction.boxes, prediction.labels
    return Graph(*objects, triples, scores[pair, predicate], prediction.object_scores)


def uncertainty_record(
    predictions: Sequence[Prediction], vocabulary: Vocabulary, top: int = 5, pairs: int | None = 100
) -> dict[str, Any]:
    """Returns the likeliest pairs, each with its entropy, top predicates and each seed's best."""
    first = predictions[0]
    each = np.stack([prediction.predicate_scores[:, 1:] for prediction in predictions])
    mean, ends = each.mean(axis=0), ordered_pairs(len(first.labels))
    ranked = np.argsort(-mean.max(axis=1) * first.object_scores[ends].prod(axis=1), kind="stable")
    names = vocabulary.predicates

    def described(pair: int) -> dict[str, Any]:
        best = np.argsort(-mean[pair], kind="stable")[:top]
        return {
            "subject": int(ends[pair, 0]),
            "object": int(ends[pair, 1]),
            "entropy": None if first.entropy is None else float(first.entropy[pair]),
            "top": [[names[index], float(mean[pair, index])] for index in best],
            "predictions": [names[index] for index in each[:, pair].argmax(axis=1)],
        }

    return {
        "image_id": first.image_id,
        "boxes": first.boxes.tolist(),
        "labels": [vocabulary.objects[label - 1] for label in first.labels],
        "pairs": [described(pair) for pair in ranked[:pairs].tolist()],
    }
