"""Renumbers a store's classes for a model with another vocabulary. Classes are matched by name."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from sgg_jax.data.scenes import Example, Examples, Features
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError

_IMPOSSIBLE = -1e4  # a logit


class Renumbering:
    """Maps the indices of `source` to those of `target`. A name that `target` lacks becomes 0."""

    def __init__(self, source: Vocabulary, target: Vocabulary) -> None:
        self.labels = target.object_index.renumbering(source.objects)
        self.predicates = target.predicate_index.renumbering(source.predicates)

    def relations(self, rows: Int[np.ndarray, "rows 3"]) -> Int[np.ndarray, "rows 3"]:
        return np.column_stack([rows[:, 0], self.predicates[rows[:, 1]], rows[:, 2]])

    def triples(self, rows: Int[np.ndarray, "rows 3"]) -> Int[np.ndarray, "rows 3"]:
        renumbered = self.relations(rows)
        renumbered[:, ::2] = self.labels[rows[:, ::2]]
        return renumbered


def renumbered_logits(
    logits: Float[Any, "objects _"], columns: Int[np.ndarray, " classes"]
) -> Float[Any, "objects classes"]:
    """Returns these columns, in NumPy or JAX. A class whose column is 0 becomes impossible."""
    lacking = np.r_[False, columns[1:] == 0]
    return logits.__array_namespace__().where(lacking, _IMPOSSIBLE, logits[:, columns])


def renumbered_features(features: Features, columns: Int[np.ndarray, " classes"]) -> Features:
    """Reorders the class axes. `columns` has each new class's old index, or 0 if it had none."""
    if features.detector_logits is not None:
        logits = renumbered_logits(features.detector_logits, columns)
        features = features._replace(detector_logits=logits)
    if features.boxes_per_class is not None and features.boxes_per_class.shape[1] > 1:
        features = features._replace(boxes_per_class=features.boxes_per_class[:, columns])
    return features


class TranslatedSplit:
    """A split's examples in the model's numbering."""

    def __init__(
        self, split: Examples, source: Vocabulary, model: Vocabulary, labels_given: bool
    ) -> None:
        self._split, self._names, self._labels_given = split, source.objects, labels_given
        self._to_model = None if source == model else Renumbering(source, model)
        self._columns = Renumbering(model, source).labels

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: int) -> Example:
        scene, features = example = self._split[index]
        if self._to_model is None:
            return example
        labels = self._to_model.labels[scene.labels]
        if self._labels_given and not labels.all():
            name = self._names[scene.labels[labels.argmin()] - 1]
            raise SggError(f"image {scene.image_id!r}: the run has no object class {name!r}")
        relations = self._to_model.relations(scene.relations)
        return Example(
            replace(scene, labels=labels, relations=relations),
            renumbered_features(features, self._columns),
        )
