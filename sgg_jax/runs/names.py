"""Object names that a model with text labels did not train on."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Float

from sgg_jax.features.names import NameEncoder
from sgg_jax.models.assembly import Parts
from sgg_jax.models.interface import Variables
from sgg_jax.models.label_tables import NAME_WIDTH, NAMES
from sgg_jax.models.model import RelationModel
from sgg_jax.models.variables import variable_shapes


def plain_name(name: str) -> str:
    """Returns what all spellings of a name share, as "Traffic_Light" and "traffic light" do."""
    return " ".join(unicodedata.normalize("NFC", name).lower().replace("_", " ").split())


def has_no_class_weights(parts: Parts, model: RelationModel) -> bool:
    """Whether one more object class would change the shapes of the names' embeddings alone."""
    if NAMES not in variable_shapes(model):
        return False
    vocabulary = model.data.vocabulary
    vocabulary = replace(vocabulary, objects=(*vocabulary.objects, ""))
    larger = parts.model(replace(model.data, vocabulary=vocabulary))
    first, second = (variable_shapes(one) | {NAMES: None} for one in (model, larger))
    return first == second


class NameVectors:
    """Gives the text embedding of any name. Only a new name needs OWL-ViT's text tower."""

    def __init__(self, known: Sequence[str], collection: Variables) -> None:
        """`collection` has a copy of the known names' embeddings for each table of labels."""
        self._collection, self.encode = collection, NameEncoder()
        [vectors, *_] = jax.tree.leaves(collection) or [()]
        self._known = dict(zip(map(plain_name, known), vectors, strict=False))

    def __call__(self, names: Sequence[str]) -> Float[np.ndarray, "names width"]:
        plain = list(map(plain_name, names))
        if new := sorted(set(plain).difference(self._known)):
            self._known.update(zip(new, self.encode(new), strict=True))
        return np.array([self._known[name] for name in plain], np.float32)

    def tables(self, names: Sequence[str], rows: int = 0) -> Variables:
        """Returns the collection for these classes, padded to at least that many rows."""
        vectors = np.zeros((max(rows, len(names)), NAME_WIDTH), np.float32)
        vectors[: len(names)] = self(names).reshape(-1, NAME_WIDTH)
        return jax.tree.map(lambda _: vectors, self._collection)
