"""Fusion functions and causal effects (Belaid, 2020; Tang et al., 2020).

All are pure functions of arrays. σ is the sigmoid and ⊙ the elementwise product. A pair has
three branches of predicate logits: C from the objects' context, V from the union box and Z from
the two labels. A fusion's number of positional arguments says what it is given:

- three: C, V and Z;
- four: C, V, Z and G, a second projection of the context;
- two: Wx and W′y, learned projections of the context and union features. The model projects
  the result to logits and adds Z.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.errors import SggError

Logits = Float[Array, "*pairs predicates"]
Wide = Float[Array, "*pairs width"]
Fusion = Callable[..., Array]


def sum_fusion(context: Logits, visual: Logits, prior: Logits) -> Logits:
    """SUM (Eq. 10): C + V + Z.

    >>> sum_fusion(jnp.array([1.0]), jnp.array([2.0]), jnp.array([4.0])).tolist()
    [7.0]
    """
    return context + visual + prior


def gate_fusion(context: Logits, visual: Logits, prior: Logits, gate: Logits) -> Logits:
    """GATE (Eq. 11): C ⊙ σ(G + V + Z)."""
    return context * jax.nn.sigmoid(gate + visual + prior)


def dist_fusion(context: Logits, visual: Logits, prior: Logits) -> Logits:
    """DIST, as the author's code computes it: σ(C + V + Z) − σ(V − C)²."""
    return jax.nn.sigmoid(context + visual + prior) - jax.nn.sigmoid(visual - context) ** 2


def dist_printed_fusion(context: Logits, visual: Logits, prior: Logits) -> Logits:
    """DIST, as Eq. 14 prints it: σ(C + V + Z) − σ(C − V)²."""
    return dist_fusion(visual, context, prior)


def mfb_gate_fusion(context: Logits, visual: Logits, prior: Logits) -> Logits:
    """MFB-GATE (Eq. 15): σ(C ⊙ V) ⊙ σ(C + V + Z)."""
    return jax.nn.sigmoid(context * visual) * jax.nn.sigmoid(context + visual + prior)


def two_input_dist(x: Wide, y: Wide) -> Wide:
    """Two-input DIST (Eq. 12): ReLU(Wx ⊙ W′y) − (Wx − W′y)², given Wx and W′y."""
    return jax.nn.relu(x * y) - (x - y) ** 2


def mfb(x: Wide, y: Wide, *, factor: int = 4) -> Float[Array, "*pairs width/factor"]:
    """Multi-modal factorised bilinear pooling (Eq. 13): SumPool(Wx ⊙ W′y), given Wx and W′y.

    SumPool adds up each run of `factor` neighbours.

    >>> mfb(jnp.array([1.0, 2, 3, 4]), jnp.array([1.0, 1, 2, 2]), factor=2).tolist()
    [3.0, 14.0]
    """
    return mfh(x, y, factor=factor, blocks=1)


def mfh(
    x: Wide, y: Wide, *, factor: int = 4, blocks: int = 2
) -> Float[Array, "*pairs width/factor"]:
    """Cascaded MFB blocks: [SumPool(z₁); SumPool(z₂); …], with zᵢ = zᵢ₋₁ ⊙ Wᵢx ⊙ W′ᵢy and z₀ = 1.

    `x` and `y` hold the projections of the `blocks` blocks side by side.

    >>> mfh(jnp.array([1.0, 2, 3, 4]), jnp.ones(4), factor=2, blocks=2).tolist()
    [3.0, 11.0]
    """
    if x.shape[-1] % (factor * blocks):
        raise SggError(
            f"the width (model.merge_dim = {x.shape[-1]}) must be a multiple of {factor * blocks}"
        )
    products = jnp.split(x * y, blocks, axis=-1)
    for block in range(1, blocks):
        products[block] *= products[block - 1]
    cascade = jnp.concatenate(products, axis=-1)
    return cascade.reshape(*cascade.shape[:-1], cascade.shape[-1] // factor, factor).sum(axis=-1)


FUSIONS: dict[str, Fusion] = {
    "sum": sum_fusion,
    "gate": gate_fusion,
    "dist": dist_fusion,
    "dist_printed": dist_printed_fusion,
    "mfb_gate": mfb_gate_fusion,
    "two_input_dist": two_input_dist,
    "mfb": mfb,
    "mfh": mfh,
}


def contributions(fuse: Fusion, *branches: Array) -> Float[Array, "*pairs branches predicates"]:
    """Each branch's Shapley value: what it adds in place of zeros, averaged over the orders in
    which the branches could be added. They add up to fuse(branches) − fuse(zeros).

    >>> contributions(sum_fusion, jnp.array([1.0]), jnp.array([2.0]), jnp.array([4.0])).tolist()
    [[1.0], [2.0], [4.0]]
    """
    count = len(branches)
    fused = {
        kept: fuse(*(branch * keep for branch, keep in zip(branches, kept, strict=True)))
        for kept in itertools.product((0, 1), repeat=count)
    }
    values = [
        sum(
            (fused[*kept[:index], 1, *kept[index + 1 :]] - without)
            / math.comb(count - 1, sum(kept))
            for kept, without in fused.items()
            if not kept[index]
        )
        for index in range(count)
    ]
    return jnp.stack(values, axis=-2) / count


# In the effects, `predict(x, z)` is the prediction y from the context x and the label prior z.
# x̄ and z̄ are what they become when the objects' features are replaced by a baseline.
type Predict[Context] = Callable[[Context, Logits], Logits]


def total_direct_effect[Context](
    predict: Predict[Context], x: Context, x_bar: Context, z: Logits
) -> Logits:
    """TDE (Eqs. 7–9): y(x, z) − y(x̄, z), what the objects' own features add to the labels."""
    return predict(x, z) - predict(x_bar, z)


def natural_indirect_effect[Context](
    predict: Predict[Context], x_bar: Context, z: Logits, z_bar: Logits
) -> Logits:
    """NIE: y(x̄, z) − y(x̄, z̄), what the features add only by way of the labels."""
    return predict(x_bar, z) - predict(x_bar, z_bar)


def total_effect[Context](
    predict: Predict[Context], x: Context, x_bar: Context, z: Logits, z_bar: Logits
) -> Logits:
    """TE: y(x, z) − y(x̄, z̄), which is TDE + NIE."""
    return predict(x, z) - predict(x_bar, z_bar)
