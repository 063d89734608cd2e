"""Computes a dataset's features, and writes them to a store."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from sgg_jax.config.schema import Precision
from sgg_jax.data.dataset import Dataset
from sgg_jax.data.detections import read_detections, with_supplied_logits
from sgg_jax.data.overlap import check_splits
from sgg_jax.data.pairs import assigned_labels, assigned_pairs, sample_pairs
from sgg_jax.data.photos import Photos, check_photo
from sgg_jax.data.scenes import Example, Scene, scene_seed, union_count, union_rows
from sgg_jax.data.store.layout import Contents, DetectionRoom
from sgg_jax.data.store.reading import store_file
from sgg_jax.data.store.writing import SceneFeatures, check_vacant, write_store_file
from sgg_jax.errors import SggError
from sgg_jax.features import layout
from sgg_jax.features.extractors import Cells, Extractor, ImageFeatures
from sgg_jax.formats.named import dataset_of, lasting_name, photos_of

if TYPE_CHECKING:
    from sgg_jax.features.detectors import Detector
    from sgg_jax.features.networks import PhotoNetwork

_SAMPLE_BYTES = 512 << 10  # of union features per image, which is 64 unions at the papers' width
Supplied = Mapping[str, Sequence[Scene]]


class _Plan(NamedTuple):
    contents: Contents
    extractor: Extractor
    detector: Detector | None
    supplied: Supplied | None


def extract_store(
    dataset: str | Path,
    extractor: str | Path,
    out: str | Path,
    overwrite: bool = False,
    detections: str | Path | None = None,
    *,
    detector: str | None = None,
    max_detections: int | None = None,
    training_pairs: int | None = None,
    only_detections: bool = False,
    vocabulary: str | Path | None = None,
    precision: Precision | None = None,
    maps: bool = True,
) -> Path:
    """Writes a feature store, or resumes an unfinished one, and returns its file.

    Args:
        dataset: A dataset folder, or `tfds:NAME`.
        extractor: `owlvit+dinov2`, `owlvit`, `dinov2`, `vgg16`, `resnet50`, `resnet18`,
            `timm/NAME`, such a model's .safetensors, a detector's .pth or .tar, a run folder, your
            own backbone as `FILE.py:NAME`, or `layout`, which needs no photos.
        out: The store's file.
        overwrite: Whether to replace an existing store.
        detections: For SGDet, a file with any detector's boxes.
        detector: For SGDet without such a file: `own` (the extractor's), `owlvit`, or your own.
        max_detections: The boxes that `detector` keeps per image: by default 80, or 64 on VGG16.
        training_pairs: How many unions of detections to store per image. The default is 512 KB.
        only_detections: Whether to leave out the features of the annotated boxes.
        vocabulary: A file with the class names of a checkpoint, such as VG-SGG-dicts.json.
        precision: The network's precision. The default is `bfloat16`, or that of a run folder.
        maps: Whether to keep the backbone's maps too, where they are small enough.
    """
    is_layout, detects = extractor == "layout", detections is not None or detector is not None
    for option, ignored, reason in (
        ("detector", detector and detections, "--detections gives the boxes"),
        ("max-detections", max_detections is not None and not detector, "it needs --detector"),
        ("only-detections", only_detections and not detects, "there are no detections"),
        ("training-pairs", training_pairs is not None and not detects, "there are no detections"),
        ("training-pairs", training_pairs is not None and is_layout, "layout keeps every pair"),
        ("vocabulary", vocabulary and is_layout, "layout has no detector"),
        ("precision", precision and is_layout, "layout has no network"),
        ("no-maps", not maps and is_layout, "layout has no network"),
    ):
        if ignored:
            raise SggError(f"--{option} would be ignored: {reason}")
    if training_pairs is not None and training_pairs < 2:
        raise SggError("--training-pairs must be at least 2")
    target = store_file(Path(out).expanduser())
    check_vacant(target, overwrite)

    scenes = dataset_of(str(dataset))
    check_splits(scenes, dataset)
    supplied = read_detections(Path(detections).expanduser(), scenes) if detections else None
    photos = photos_of(str(dataset)) if detector or not is_layout else None
    if photos:
        _check_photos(scenes, photos)

    def planned(network: PhotoNetwork | None) -> _Plan:
        using = Extractor(network, scenes.vocabulary)
        finder = using.detector(detector, max_detections) if detector else None
        pairs = None if is_layout else training_pairs or _SAMPLE_BYTES // (2 * using.spec.union_dim)
        contents = Contents(
            scenes,
            using.spec,
            annotated=not only_detections,
            detections=_room(scenes, supplied, finder, pairs),
            photos=lasting_name(str(dataset)) if network else "",
            weights=network.weights.to_bytes() if network else b"",
            made_with=[detector, network and network.precision, supplied],
            maps=network.map_spec if maps and network and network.maps_fit_a_store else None,
        )
        return _Plan(contents, using, finder, supplied)

    if photos is None:
        plan = planned(None)
        write_store_file(target, plan.contents, partial(_from_layout, plan), overwrite)
        return target
    from sgg_jax.features.adapting import adapted_plan
    from sgg_jax.features.loading import load_network

    network, classes = None, scenes.vocabulary.objects
    if not is_layout:
        network = load_network(str(extractor), vocabulary, precision, classes=classes)
    with adapted_plan(planned, network, photos, target) as (plan, known):
        write_store_file(
            target, plan.contents, partial(_from_photos, plan, photos, known), overwrite
        )
    return target


def _room(
    dataset: Dataset, supplied: Supplied | None, detector: Detector | None, pairs: int | None
) -> DetectionRoom | None:
    if detector:
        boxes = {name: [detector.limit] * len(scenes) for name, scenes in dataset.splits.items()}
        return DetectionRoom(boxes, detector.has_class_boxes, pairs)
    if supplied is None:
        return None
    boxes = {name: [len(scene.boxes) for scene in scenes] for name, scenes in supplied.items()}
    return DetectionRoom(boxes, False, pairs)


def _check_photos(dataset: Dataset, photos: Photos) -> None:
    """Checks every photo's header, so that a bad photo fails at the start and not hours later."""
    scenes = [scene for split in dataset.splits.values() for scene in split]
    for scene in tqdm(scenes, "check photos", unit="photo", leave=False, disable=None):
        check_photo(photos, scene)


def _from_layout(plan: _Plan, split: str, first: int) -> Iterator[SceneFeatures]:
    contents, supplied = plan.contents, plan.supplied
    scenes, vocabulary = contents.dataset.splits[split][first:], contents.dataset.vocabulary
    if supplied is None:
        return map(SceneFeatures, layout.extract_each(scenes))
    found = supplied[split][first:]
    examples = map(Example, found, layout.extract_each(found), strict=True)
    detected = (with_supplied_logits(example, vocabulary) for example in examples)
    return map(SceneFeatures, layout.extract_each(scenes), detected, strict=True)


def _from_photos(
    plan: _Plan, photos: Photos, known: Cells, split: str, first: int
) -> Iterator[SceneFeatures]:
    """`known` has the cells of some training scenes."""
    contents, extractor, detector, supplied = plan
    scenes, room = contents.dataset.splits[split], contents.detections
    most = room.most_unions(split, extractor.spec.directed).tolist() if room else []

    def see(later: int, photo: ImageFeatures) -> SceneFeatures:
        index = first + later
        scene, detected = scenes[index], None
        photo.maps = photo.maps and photo.maps._replace(in_training=split == "train")
        if room:
            sampler = partial(_stored_unions, scene, most[index], extractor.spec.directed)
            given = supplied and supplied[split][index]
            detected = photo.supplied(given, sampler) if given else photo.detected(sampler)
        cells = np.asarray(photo.maps.pooled.cells) if contents.maps and photo.maps else None
        return SceneFeatures(photo.features(scene) if contents.annotated else None, detected, cells)

    later = {index - first: cells for index, cells in known.items() if split == "train"}
    return extractor.map_images(see, scenes[first:], photos, detector, later)


def _stored_unions(
    truth: Scene, most: int, directed: bool, detected: Scene
) -> Int[np.ndarray, " unions"] | None:
    """Returns which unions to store: None if all fit, or else a sample drawn as in training."""
    count = len(detected.boxes)
    if union_count(count, directed) <= most:
        return None
    if not most or not len(truth.relations):
        return np.empty(0, np.int32)
    detected = replace(detected, labels=assigned_labels(truth, detected))
    random = np.random.default_rng(scene_seed(truth.image_id))
    pairs = sample_pairs(detected, assigned_pairs(truth, detected), random, most, most // 2)
    return np.unique(union_rows(pairs.boxes, count, directed))
