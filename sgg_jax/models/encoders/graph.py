"""What IMP and ResCAGCN share: one network over objects and pairs, and its labels."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.config.schema import Effect
from sgg_jax.data.batch import Batch
from sgg_jax.models.encoders.inputs import EmbeddingEncoder, baseline
from sgg_jax.models.interface import Encoded
from sgg_jax.models.labelling import best_label
from sgg_jax.models.layers import Dense

Nodes = Float[Array, "objects hidden"]
Edges = Float[Array, "pairs hidden"]


class GraphEncoder(EmbeddingEncoder):
    # As published, these encoders see no labels. Only an R-CNN's features know the classes, so
    # by default any other features come with label embeddings.
    label_embeddings: bool | None = None

    @property
    def unused_settings(self) -> list[str]:
        return ["embed_dim"] if self.label_embeddings is False else []

    @nn.nowrap
    def encode(
        self,
        network: Callable[[Nodes], tuple[Nodes, Edges]],
        batch: Batch,
        train: bool,
        effect: Effect | None,
    ) -> Encoded:
        """The counterfactual runs the network on the average object and the real unions."""
        width, precision = self.hidden_dim, self.precision
        project = Dense(width, precision, "kaiming", name="input")
        classify = Dense(self.data.classes, precision, "kaiming", name="object_logits")

        def labelled(nodes: Nodes) -> Encoded:
            if self.data.given_labels:
                return Encoded(nodes, batch.labels)
            logits = classify(nodes)
            return Encoded(nodes, best_label(logits), logits)

        embeds = self.label_embeddings
        if embeds is None:
            spec = self.data.features
            embeds = bool(self.data.word_vectors) or spec.has_layout or not spec.detector_logits
        parts = [batch.roi_features, *([self.embedded_labels(batch)] if embeds else [])]
        nodes, edges = network(project(*parts))
        average = baseline("object_input", parts, batch, train, effect)
        if average is None:
            return labelled(nodes)._replace(pair_states=edges)
        baseline_nodes, _ = network(jnp.broadcast_to(project(*average), nodes.shape))
        return labelled(nodes)._replace(pair_states=edges, counterfactual=labelled(baseline_nodes))
