"""Tables with an embedding for each object class: learned row by row, or from the names' text."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax.models.interface import DataInfo
from sgg_jax.models.weights import Initializer, constant, embeddings, weight
from sgg_jax.ops.matmul import matmul

NAMES = "names"  # the collection of the text embeddings, which can be replaced after training
NAME_WIDTH = 512


def label_table(
    module: nn.Module,
    name: str,
    width: int,
    initializer: Initializer | None = None,
    extra_rows: int = 0,
) -> Float[Array, "rows width"]:
    """Declares a table with any extra rows, a row for the background, and one for each class.

    With `model.text_labels`, the classes' rows are a learned projection of their names' text
    embeddings, so no parameter belongs to one class. Otherwise they start from `initializer`, or
    from any word vectors. The module must have a field `data`.
    """
    data: DataInfo = module.data
    if not data.text_labels:
        start = initializer or embeddings(lambda: data.object_vectors)
        return weight(module, name, (extra_rows + data.classes, width), start)

    shape, zeros = (data.classes - 1, NAME_WIDTH), constant(0)
    names = weight(module, f"{name}_names", shape, lambda *_: data.name_vectors, NAMES)
    # All prompts start alike, so the embeddings share a large mean.
    mean = weight(module, f"{name}_mean", shape[1:], lambda *_: data.name_vectors.mean(0), rate=0)
    centred = names - mean
    centred /= jnp.sqrt((centred**2).sum(axis=1, keepdims=True) + 1e-8)
    # A random start would stay in the directions that only unseen names have.
    projection = weight(module, f"{name}_projection", (NAME_WIDTH, width), zeros)
    others = weight(module, f"{name}_others", (extra_rows + 1, width), zeros)
    return jnp.vstack([others, matmul(centred, projection, "float32")])
