"""Adapts OWL-ViT's head to a dataset's annotated boxes, before any features are extracted."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from tqdm import tqdm

from sgg_jax._internal.outputs import check_room, writing_to
from sgg_jax.data.pairs import MATCH_IOU
from sgg_jax.data.photos import Photos
from sgg_jax.data.scenes import Scene
from sgg_jax.data.store.layout import plan_of
from sgg_jax.data.store.writing import unfinished_work
from sgg_jax.features.extractors import Cells, Extractor, ImageFeatures
from sgg_jax.features.fitting import Examples, fitted
from sgg_jax.features.networks import PhotoNetwork
from sgg_jax.features.owl_networks import ADAPTED, OwlNetwork, fold_of, mix_for
from sgg_jax.features.weights import Weights
from sgg_jax.interop.vits import QUERIES
from sgg_jax.ops.boxes import iou
from sgg_jax.vision.layers import Params

_log = logging.getLogger(__name__)
_MOST_PHOTOS = 2000
_NEGATIVES = 64  # of a photo's tokens that match no annotated box
# These were chosen by cross-validation on Visual Genome's photos.
_LABEL_DECAY, _OBJECTNESS_DECAY = 0.4, 1.0
_SHARED_BY_NAMES = 0.5  # how far classes with similar names share their weights


@contextmanager
def adapted_plan(
    planned: Callable[[Any], Any], network: PhotoNetwork | None, photos: Photos, store: Path
) -> Iterator[tuple[Any, Cells]]:
    """Yields `planned(network)`, after adapting the network if it is a new OWL-ViT.

    It also yields the maps that this computed, by the index of their training scene.
    """
    plan = planned(network)
    scenes = plan.contents.dataset.splits.get("train", ())
    boxed = [index for index, scene in enumerate(scenes) if len(scene.boxes)]
    if not isinstance(network, OwlNetwork) or network.is_adapted or not boxed:
        yield plan, {}
        return
    if work := unfinished_work(store):
        tensors = Weights.from_bytes(work[1]).tensors
        resumed = planned(
            _with(network, {k: x for k, x in tensors.items() if k.startswith(ADAPTED)})
        )
        if plan_of(resumed.contents) == work[0]:
            yield resumed, {}
            return
    chosen = np.sort(np.random.default_rng(0).permutation(boxed)[:_MOST_PHOTOS]).tolist()
    sample, shape = [scenes[i] for i in chosen], (network.map_spec.cells, network.map_spec.channels)
    store.parent.mkdir(parents=True, exist_ok=True)
    check_room(store, plan.contents.size() + len(chosen) * np.empty(shape, network.dtype).nbytes)
    extractor, plan = plan.extractor, None
    _log.info("adapting the detector to the boxes of %s training photos", f"{len(chosen):,}")
    with writing_to(store), tempfile.TemporaryFile(dir=store.parent) as file:
        cells = np.memmap(file, network.dtype, "w+", shape=(len(chosen), *shape))
        head = _adapted_head(extractor, network, sample, photos, cells)
        named = {ADAPTED + key: x for key, x in traverse_util.flatten_dict(head, sep=".").items()}
        yield planned(_with(network, named)), dict(zip(chosen, cells, strict=True))


def _with(network: OwlNetwork, tensors: dict[str, np.ndarray]) -> OwlNetwork:
    about, own = network.weights
    return OwlNetwork(Weights.of(about.kind, {**own, **tensors}, about.precision, about.classes))


def _adapted_head(
    extractor: Extractor,
    network: OwlNetwork,
    scenes: Sequence[Scene],
    photos: Photos,
    cells: np.ndarray,
) -> Params:
    """Returns the head's parameters, and leaves each scene's map in `cells`."""

    def of_true_boxes(index: int, photo: ImageFeatures) -> Examples:
        assert photo.maps
        scene, cells[index] = scenes[index], photo.maps.pooled.cells
        evidence, count = network.label_evidence(photo.maps, scene), len(scene.boxes)
        return Examples(
            evidence.blocks,
            evidence.prior,
            scene.labels - 1,
            np.ones(count),
            np.full(count, fold_of(scene)),
        )

    found = extractor.map_images(of_true_boxes, scenes, photos)
    boxes = Examples.joined(tqdm(found, "adapt", len(scenes), unit="photo", disable=None))
    start = network.variables["detector"]["params"]
    covariance = _class_covariance(network.weights.tensors[QUERIES])
    labels = fitted(boxes, start["labels"], _LABEL_DECAY, covariance)
    seen = np.bincount(boxes.targets, minlength=len(covariance)) > 0
    variables = jax.device_put({"params": {**start, "labels": labels}})
    propose = jax.jit(network.modules["detector"].apply, static_argnames="method")

    def of_tokens(index: int) -> Examples:
        scene, photo = scenes[index], network.recalled(cells[index], scenes[index])
        inputs = jax.device_get((photo.maps, photo.sizes, mix_for(scene, in_training=True)))
        found, logits, evidence = jax.device_get(propose(variables, *inputs, method="proposals"))
        # Only the best token of each box is right, so that duplicates learn to rank low.
        overlap, matches = iou(network.on_canvas(scene)[:, None], found), np.zeros(len(found), bool)
        matches[overlap.argmax(axis=1)[overlap.max(axis=1) >= MATCH_IOU]] = True
        # What looks like a class that has no examples says nothing against that class.
        others = np.flatnonzero(~matches & seen[logits.argmax(axis=1)])
        drawn = np.random.default_rng(index).permutation(others)[:_NEGATIVES]
        rows = np.r_[np.flatnonzero(matches), drawn]
        weights = np.where(matches[rows], 1, len(others) / max(len(drawn), 1))
        evidence = jax.tree.map(lambda x: x[rows], evidence)
        return Examples(
            evidence.blocks,
            evidence.prior,
            matches[rows],
            weights,
            np.full(len(rows), fold_of(scene)),
        )

    tokens = Examples.joined(map(of_tokens, range(len(scenes))))
    return {"labels": labels, "objectness": fitted(tokens, start["objectness"], _OBJECTNESS_DECAY)}


def _class_covariance(queries: np.ndarray) -> np.ndarray:
    """Returns how alike two classes' weights are expected to be, from their names' embeddings."""
    centred = queries - queries.mean(axis=0)
    unit = centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-6)
    return _SHARED_BY_NAMES * unit @ unit.T + (1 - _SHARED_BY_NAMES) * np.eye(len(unit))
