"""What passes between a model's parts, and from the model to the losses and the evaluator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
from flax.core import FrozenDict
from jaxtyping import Array, Float, Int

from sgg_jax.config.schema import Settings, SgdetSettings, Task
from sgg_jax.data.scenes import FeatureSpec, MapSpec
from sgg_jax.data.statistics import Statistics, count_statistics
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.data.word_vectors import read_phrase_vectors, read_word_vectors
from sgg_jax.errors import SggError

Variables = dict[str, Any]  # "params", and any state, such as "averages" or "batch_stats"
Logits = Float[Array, "pairs predicates"]
INTERNALS = "intermediates"  # the collection of what is computed only to be looked at
REGULARISERS = "losses"  # the collection in which a part sows terms to add to the loss

# Given this stream of keys, an encoder samples its choices, and sows each image's log-probability.
EXPLORE = "explore"


@dataclass(frozen=True, eq=False, repr=False)
class DataInfo:
    """What a part may know about the data. Statistics and word vectors are made on first use."""

    vocabulary: Vocabulary
    features: FeatureSpec
    task: Task = "predcls"
    count: Callable[[], Statistics] | None = None  # without it, nothing has been counted
    word_vectors: str | None = None
    related_pairs: int | None = None  # the rows of a sparse table
    maps: MapSpec | None = None  # if the model has its own RoI heads
    detector_labels: bool = False  # whether SGCls and SGDet take the detector's labels
    sgdet: SgdetSettings = field(default_factory=SgdetSettings)
    text_labels: bool = False  # whether `label_table` reads the names' text embeddings
    embed: Callable[[Sequence[str]], Float[np.ndarray, "names width"]] | None = None  # in training

    @classmethod
    def of(
        cls,
        settings: Settings,
        vocabulary: Vocabulary,
        features: FeatureSpec,
        count: Callable[[], Statistics] | None = None,
        maps: MapSpec | None = None,
    ) -> DataInfo:
        model = settings.model
        of_model = model.word_vectors, model.related_pairs, maps, model.labels == "detector"
        rules = settings.sgdet, model.text_labels
        return cls(vocabulary, features, settings.task, count, *of_model, *rules)

    @property
    def packed(self) -> FeatureSpec:
        """The features that a batch is packed with."""
        return self.features.without_features() if self.maps else self.features

    @property
    def classes(self) -> int:
        """The number of object classes, with the background, which is class 0."""
        return len(self.vocabulary.objects) + 1

    @property
    def predicates(self) -> int:
        """The number of predicates, with "no relation", which is predicate 0."""
        return len(self.vocabulary.predicates) + 1

    @property
    def given_labels(self) -> bool:
        """Whether the parts get a label for each box: the true one, or else the detector's."""
        return self.task == "predcls" or self.detector_labels

    @cached_property
    def statistics(self) -> Statistics:
        return self.count() if self.count else count_statistics([], self.vocabulary)

    @cached_property
    def object_vectors(self) -> Float[np.ndarray, "classes-1 width"] | None:
        """The word vector of each class name, with NaN where there is none."""
        return self._read(read_word_vectors, self.vocabulary.objects)

    @cached_property
    def predicate_vectors(self) -> Float[np.ndarray, "predicates-1 width"] | None:
        """The mean word vector of each predicate's words, with NaN where there is none."""
        return self._read(read_phrase_vectors, self.vocabulary.predicates)

    @cached_property
    def name_vectors(self) -> Float[np.ndarray, "classes-1 width"]:
        """OWL-ViT's embedding of each class name. A trained model has its own copy."""
        if self.embed is None:
            raise SggError("only training can make the first weights of a model with text_labels")
        return self.embed(self.vocabulary.objects)

    def _read(self, read: Callable[..., np.ndarray], names: Sequence[str]) -> np.ndarray | None:
        return read(Path(self.word_vectors).expanduser(), names) if self.word_vectors else None


class Part(nn.Module):
    """A base for parts that use our layers. Any `flax.linen.Module` can be a part without it."""

    data: DataInfo
    precision: str = "float32"


class Encoded(NamedTuple):
    """What an encoder knows about the objects."""

    context: Float[Array, "objects width"]
    labels: Int[Array, " objects"]  # given or predicted
    logits: Float[Array, "objects classes"] | None = None  # None where the labels are given
    pair_states: Float[Array, "pairs width"] | None = None
    # The same with the objects' features replaced by a baseline. Only an effect needs it.
    counterfactual: Encoded | None = None
    auxiliary: Mapping[str, Any] = FrozenDict()  # for the losses
    subtracts: bool = False  # whether the causal head subtracts two contexts, or concatenates them


class PairFeatures(NamedTuple):
    """What a pair head gives the classifier, and what it does with the classifier's outputs."""

    features: Float[Array, "pairs *nodes width"]
    finish: Callable[[Array], Logits] = lambda outputs: outputs
    counterfactual: Float[Array, "pairs *nodes width"] | None = None
    # Replaces `finish` and the softmax. It gets the outputs for the features, and for any
    # counterfactual, and returns the logits and the scores.
    decide: Callable[..., tuple[Logits, Logits]] | None = None
    projections: Sequence[nn.Module] = ()  # layers whose outputs are appended to the classifier's
    auxiliary: Callable[[Array], Mapping[str, Any]] = lambda _: {}  # from the outputs, for losses
    initializer: str = "xavier"  # of the linear classifier, as is `has_bias`
    has_bias: bool = True


class Outputs(NamedTuple):
    predicate_logits: Logits  # under PUM, those of the mean
    predicate_scores: Float[Array, "#seeds pairs predicates"]  # what pairs are ranked by
    object_logits: Float[Array, "objects classes"] | None
    entropy: Float[Array, " pairs"] | None = None  # under PUM
    auxiliary: Mapping[str, Any] = FrozenDict()  # in training, for the losses
