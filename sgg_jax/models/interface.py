"""What passes between a context encoder, a pair head, the trainer and the evaluator."""

from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import flax.linen as nn
from flax.core import FrozenDict
from jaxtyping import Array, Float, Int

from sgg_jax.config.schema import Effect, ModelSettings
from sgg_jax.data.batch import Batch

# This device's share of each loss. The shares of all devices add up to the loss.
Losses = Mapping[str, Float[Array, ""]]
NO_LOSSES: Losses = FrozenDict()
INTERNALS = "intermediates"  # the collection of what is computed only to be looked at


class ObjectContext(NamedTuple):
    """An encoder's view of the objects."""

    context: Float[Array, "objects hidden"]
    labels: Int[Array, " objects"]  # what the frequency table is looked up with
    logits: Float[Array, "objects classes"] | None  # None where the labels are taken as given


class Encoded(NamedTuple):
    factual: ObjectContext
    # With the objects' features replaced by a baseline. Present when an effect is asked for.
    counterfactual: ObjectContext | None = None
    pair_states: Float[Array, "pairs hidden"] | None = None
    losses: Losses = NO_LOSSES


class PairFeatures(NamedTuple):
    """The logits are an affine map of `features`, plus `offset`, and then `finish`."""

    features: Float[Array, "pairs *nodes width"]
    offset: Float[Array, "#pairs #predicates"] | float = 0.0
    finish: Callable[[Array], Array] = lambda logits: logits


class Outputs(NamedTuple):
    predicate_logits: Float[Array, "pairs predicates"]  # under PUM, those of the mean
    predicate_scores: Float[Array, "#seeds pairs predicates"]  # what pairs are ranked by
    object_logits: Float[Array, "objects classes"] | None
    entropy: Float[Array, " pairs"] | None = None  # under PUM
    losses: Losses = NO_LOSSES  # in training


class Part(nn.Module):
    settings: ModelSettings
    classes: int  # with the background, as `predicates` is
    predicates: int
    given_labels: bool

    @property
    def table_sizes(self) -> tuple[int, int, int | None]:
        return self.classes, self.predicates, self.settings.related_pairs

    @classmethod
    def reads(cls, settings: ModelSettings, given_labels: bool) -> set[str]:
        """Which of the settings that only some models have this one depends on."""
        return set()


class PairHead(Part):
    """Turns an encoder's output into the features that the predicate classifier reads."""

    classifier_initializer: ClassVar[str] = "xavier"
    # The setting that decides the features' width, and its published value.
    width_setting: ClassVar[tuple[str, int]] = ("pair_dim", 4096)

    def __call__(self, encoded: Encoded, batch: Batch, train: bool) -> PairFeatures:
        raise NotImplementedError

    @nn.nowrap
    def width(self) -> int:
        """The numbers in one pair's features."""
        return getattr(self.settings, self.width_setting[0])


class Encoder(Part):
    own_head: ClassVar[type[PairHead] | None]
    # How the causal head joins two objects' context; None if there is no context to join.
    joined_by: ClassVar[str | None] = "concatenation"
    relabels_given: ClassVar[bool] = False  # whether it predicts labels even in PredCls

    def __call__(self, batch: Batch, train: bool, effect: Effect) -> Encoded:
        raise NotImplementedError
