"""Checks the features that a user computed for one scene, and fills in what is optional."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from sgg_jax.data.detections import with_supplied_logits
from sgg_jax.data.scenes import (
    USERS_BOXES,
    USERS_UNIONS,
    Example,
    Features,
    FeatureSpec,
    Scene,
    ordered_pairs,
)
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.features import layout

Arrays = Mapping[str, Any]
FEATURE_KEYS = "roi", "union", "logits"
_UNLIKELY = 20.0  # an added background logit is this far below the box's lowest logit


def spec_of(arrays: Arrays, has_logits: bool) -> FeatureSpec:
    """Returns the `FeatureSpec` that describes one scene's arrays."""
    roi_dim = _numbers(arrays, "roi").shape[-1]
    if "union" in arrays:
        name, union_dim = USERS_UNIONS, _numbers(arrays, "union").shape[-1]
    else:
        name, union_dim = USERS_BOXES, layout.SPEC.union_dim
    if not (roi_dim and union_dim):
        raise SggError("has features of width 0; leave `union` out if there is none")
    return FeatureSpec(name, 1, roi_dim, union_dim, directed=True, detector_logits=has_logits)


def user_example(
    scene: Scene, arrays: Arrays, spec: FeatureSpec, vocabulary: Vocabulary, detected: bool
) -> Example:
    """Returns the scene with its features. `detected` says that its boxes are a detector's."""
    boxes, classes = len(scene.boxes), len(vocabulary.objects) + 1
    roi = _rows(arrays, "roi", boxes, spec.roi_dim, "a row for each box")
    example = Example(scene, Features(roi, _unions(scene, arrays, spec)))
    if spec.detector_logits and detected and "logits" not in arrays and scene.labels.all():
        return with_supplied_logits(example, vocabulary)
    logits = np.zeros((boxes, classes), np.float32) if detected else None
    if spec.detector_logits:
        logits = _logits(arrays, boxes, classes)
    per_class = scene.boxes[:, None] if detected else None
    features = example.features._replace(detector_logits=logits, boxes_per_class=per_class)
    return Example(scene, features)


def _unions(scene: Scene, arrays: Arrays, spec: FeatureSpec) -> Float[np.ndarray, "pairs width"]:
    boxes = len(scene.boxes)
    pairs = ordered_pairs(boxes)
    if spec.extractor == USERS_BOXES:
        if "union" in arrays and len(pairs):
            raise SggError("has `union`, which would be ignored: the other scenes have none")
        return layout.of_pairs(scene.boxes, pairs)
    if "union" in arrays and np.shape(arrays["union"]) == (boxes, boxes, spec.union_dim):
        return _numbers(arrays, "union")[*pairs.T]
    meaning = f"a row for each ordered pair of its {boxes} boxes, by subject and then object"
    return _rows(arrays, "union", len(pairs), spec.union_dim, meaning)


def _logits(arrays: Arrays, boxes: int, classes: int) -> Float[np.ndarray, "boxes classes"]:
    if "logits" in arrays and np.shape(arrays["logits"]) == (boxes, classes - 1):
        logits = _numbers(arrays, "logits")
        return np.hstack([logits.min(axis=1, keepdims=True) - _UNLIKELY, logits])
    meaning = "a column for each class of the vocabulary, after an optional one for the background"
    return _rows(arrays, "logits", boxes, classes, meaning)


def _rows(
    arrays: Arrays, key: str, rows: int, width: int, meaning: str
) -> Float[np.ndarray, "rows width"]:
    if not rows and not np.size(arrays.get(key, ())):
        return np.empty((0, width), np.float32)
    values = _numbers(arrays, key)
    if values.shape != (rows, width):
        raise SggError(f"`{key}` has shape {values.shape}, but needs {(rows, width)}: {meaning}")
    return values


def _numbers(arrays: Arrays, key: str) -> np.ndarray:
    if key not in arrays:
        raise SggError(f"has no `{key}`; it has {', '.join(map(str, arrays)) or 'no array'}")
    try:
        values = np.atleast_1d(np.asarray(arrays[key]))
        return values if values.dtype == np.float16 else values.astype(np.float32, copy=False)
    except (TypeError, ValueError, RuntimeError) as error:  # PyTorch raises the last
        raise SggError(f"`{key}` is not an array of numbers ({error})") from None
