"""What IMP and ResCAGCN share: one network over objects and pairs, and its labels."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.config.schema import Effect
from sgg_jax.data.batch import Batch
from sgg_jax.models.encoders.inputs import appearance, baseline
from sgg_jax.models.interface import Encoded, Encoder, ObjectContext
from sgg_jax.models.labelling import best_label
from sgg_jax.models.layers import Dense

Nodes = Float[Array, "objects hidden"]
Edges = Float[Array, "pairs hidden"]


class GraphEncoder(Encoder):
    @nn.nowrap
    def encode(
        self,
        network: Callable[[Nodes], tuple[Nodes, Edges]],
        batch: Batch,
        train: bool,
        effect: Effect,
    ) -> Encoded:
        """The counterfactual runs the network on the average object and the real unions."""
        width, precision = self.settings.hidden_dim, self.settings.precision
        project = Dense(width, precision, "kaiming", name="input")
        classify = Dense(self.classes, precision, "kaiming", name="object_logits")

        def labelled(nodes: Nodes) -> ObjectContext:
            if self.given_labels:
                return ObjectContext(nodes, batch.labels, None)
            logits = classify(nodes)
            return ObjectContext(nodes, best_label(logits), logits)

        parts = appearance(self, batch)
        nodes, edges = network(project(*parts))
        average = baseline(self, "object_input", parts, batch, train, effect)
        if average is None:
            return Encoded(labelled(nodes), pair_states=edges)
        baseline_nodes, _ = network(jnp.broadcast_to(project(*average), nodes.shape))
        return Encoded(labelled(nodes), labelled(baseline_nodes), edges)
