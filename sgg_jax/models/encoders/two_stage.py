"""What Motifs, VCTree and the Transformer share: encode the objects, label them, encode again."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.config.schema import Amount, Effect, Fraction, Positive
from sgg_jax.data.batch import Batch
from sgg_jax.models.encoders.decoder import LabelDecoder, Labels
from sgg_jax.models.encoders.inputs import EmbeddingEncoder, Pieces, baseline
from sgg_jax.models.interface import Encoded, PairFeatures, Part
from sgg_jax.models.labelling import Logits, best_label, final_labels
from sgg_jax.models.layers import Dense
from sgg_jax.models.pair_tables import FrequencyTable
from sgg_jax.models.recurrence import Route

Context = Float[Array, "objects hidden"]
# Encodes each of several versions of the objects.
Stage = Callable[[Sequence[Pieces]], Sequence[Context]]
# The logits, the labels that the second stage gets, and the counterfactual's logits.
Labelled = tuple[Logits | None, Labels, Logits | None]


class ProductHead(Part):
    """The features are q ⊙ u, with q made from the subject's and the object's context."""

    hidden_dim: Positive = 512
    pair_dim: Positive = 4096
    count_smoothing: Amount = 0.0

    rectifies_roles: ClassVar[bool] = False
    classifies_roles: ClassVar[bool] = False

    @property
    def pair_width(self) -> int:
        return self.pair_dim

    @nn.compact
    def __call__(self, encoded: Encoded, batch: Batch) -> PairFeatures:
        rows = batch.subjects, batch.objects

        def dense(name: str, features: int, initializer: str = "xavier") -> Any:
            return Dense(features, self.precision, initializer, name=name)

        roles = dense("roles", 2 * self.hidden_dim, "large")(encoded.context)
        roles = jnp.split(nn.relu(roles) if self.rectifies_roles else roles, 2, axis=1)
        union = batch.union_features
        if union.shape[1] != self.pair_dim:
            union = dense("union", self.pair_dim)(union)
        table = FrequencyTable(self.data, self.count_smoothing, name="frequency")
        offset = table(encoded.labels, batch)
        if self.classifies_roles:
            offset += dense("role_logits", self.data.predicates)(*roles, rows=rows)
        pair = dense("pair", self.pair_dim)(*roles, rows=rows)
        return PairFeatures(pair * union[batch.union_index], lambda logits: logits + offset)


class TwoStageEncoder(EmbeddingEncoder):
    dropout: Fraction = 0.2

    @property
    def unused_settings(self) -> list[str]:
        return ["dropout"] if self.data.given_labels else []

    @nn.nowrap
    def label_decoder(self, inputs: int, in_tree: bool) -> LabelDecoder:
        sizes = self.data, self.precision, self.hidden_dim, self.embed_dim, inputs
        return LabelDecoder(*sizes, in_tree, self.dropout, orthogonal=in_tree, name="decoder")

    @nn.nowrap
    def decoded(
        self,
        parts: Pieces,
        route: Route,
        batch: Batch,
        train: bool,
        effect: Effect | None,
        in_tree: bool,
    ) -> Labelled:
        if self.data.given_labels:
            return None, batch.labels, None
        decoder = self.label_decoder(sum(part.shape[1] for part in parts), in_tree)
        average = baseline("decoder_input", parts, batch, train, effect)
        if train:
            return *decoder.teach(parts, route, batch), None
        logits = decoder(parts, route)
        labels = best_label(logits) if in_tree else final_labels(self.data, logits, batch)
        return logits, labels, None if average is None else decoder(average, route)

    @nn.nowrap
    def second_stage(
        self,
        stage: Stage,
        context: Context,
        labelled: Labelled,
        batch: Batch,
        train: bool,
        effect: Effect | None,
    ) -> Encoded:
        logits, labels, baseline_logits = labelled
        parts = [self.embedding_table("edge")[labels], batch.roi_features]
        average = baseline("edge_input", parts, batch, train, effect)
        if average is None:
            [edges] = stage([[*parts, context]])
            return Encoded(edges, labels, logits)
        # As in the reference, the counterfactual keeps the real object context.
        edges, baseline_edges = stage([[*parts, context], [*average, context]])
        counterfactual = Encoded(baseline_edges, labels, baseline_logits)
        return Encoded(edges, labels, logits, counterfactual=counterfactual)
