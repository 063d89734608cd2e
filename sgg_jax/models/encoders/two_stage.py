"""What Motifs, VCTree and the Transformer share: encode the objects, label them, encode again."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.config.schema import Effect, ModelSettings
from sgg_jax.data.batch import Batch
from sgg_jax.models.encoders.decoder import LabelDecoder, Labels
from sgg_jax.models.encoders.inputs import EMBEDDING_SETTINGS, Parts, baseline, embedding_table
from sgg_jax.models.frequency import FrequencyTable
from sgg_jax.models.interface import Encoded, Encoder, ObjectContext, PairFeatures, PairHead
from sgg_jax.models.labelling import Logits, best_label, final_labels
from sgg_jax.models.layers import Dense
from sgg_jax.models.recurrence import Route

Context = Float[Array, "objects hidden"]
# Encodes each of several versions of the objects.
Stage = Callable[[Sequence[Parts]], Sequence[Context]]
# The logits, the labels that the second stage gets, and the counterfactual's logits.
Labelled = tuple[Logits | None, Labels, Logits | None]


class ProductHead(PairHead):
    """The features are q ⊙ u, with q made from the subject's and the object's context."""

    rectifies_roles: ClassVar[bool] = False
    classifies_roles: ClassVar[bool] = False

    @classmethod
    def reads(cls, settings: ModelSettings, given_labels: bool) -> set[str]:
        return {"pair_dim", "count_pairs", "count_smoothing"}

    @nn.compact
    def __call__(self, encoded: Encoded, batch: Batch, train: bool) -> PairFeatures:
        settings, rows = self.settings, (batch.subjects, batch.objects)

        def dense(name: str, features: int, initializer: str = "xavier") -> Any:
            return Dense(features, settings.precision, initializer, name=name)

        roles = dense("roles", 2 * settings.hidden_dim, "large")(encoded.factual.context)
        roles = jnp.split(nn.relu(roles) if self.rectifies_roles else roles, 2, axis=1)
        union = batch.union_features
        if union.shape[1] != settings.pair_dim:
            union = dense("union", settings.pair_dim)(union)
        table = FrequencyTable(self.table_sizes, settings.count_smoothing, name="frequency")
        offset = table(encoded.factual.labels, batch)
        if self.classifies_roles:
            offset += dense("role_logits", self.predicates)(*roles, rows=rows)
        pair = dense("pair", settings.pair_dim)(*roles, rows=rows)
        return PairFeatures(pair * union[batch.union_index], offset)


class TwoStageEncoder(Encoder):
    @classmethod
    def reads(cls, settings: ModelSettings, given_labels: bool) -> set[str]:
        return EMBEDDING_SETTINGS | (set() if given_labels else {"dropout"})

    @nn.nowrap
    def decoded(
        self, parts: Parts, route: Route, batch: Batch, train: bool, effect: Effect, in_tree: bool
    ) -> Labelled:
        if self.given_labels:
            return None, batch.labels, None
        width = sum(part.shape[1] for part in parts)
        sizes = self.settings, self.classes, self.predicates, self.given_labels
        decoder = LabelDecoder(*sizes, width, in_tree, name="decoder")
        average = baseline(self, "decoder_input", parts, batch, train, effect)
        if train:
            return *decoder.teach(parts, route, batch), None
        logits = decoder(parts, route)
        labels = best_label(logits) if in_tree else final_labels(logits, batch)
        return logits, labels, None if average is None else decoder(average, route)

    @nn.nowrap
    def second_stage(
        self,
        stage: Stage,
        context: Context,
        labelled: Labelled,
        batch: Batch,
        train: bool,
        effect: Effect,
    ) -> Encoded:
        logits, labels, baseline_logits = labelled
        parts = [embedding_table(self, "edge")[labels], batch.roi_features]
        average = baseline(self, "edge_input", parts, batch, train, effect)
        if average is None:
            [edges] = stage([[*parts, context]])
            return Encoded(ObjectContext(edges, labels, logits))
        # As in the reference, the counterfactual keeps the real object context.
        edges, baseline_edges = stage([[*parts, context], [*average, context]])
        return Encoded(
            ObjectContext(edges, labels, logits),
            ObjectContext(baseline_edges, labels, baseline_logits),
        )
