"""Makes a store from features that the user computed."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from sgg_jax.data.dataset import Dataset
from sgg_jax.data.frames import check_detected_frame, is_annotated_box
from sgg_jax.data.given_boxes import with_given_boxes
from sgg_jax.data.overlap import check_splits
from sgg_jax.data.prefetch import prefetched
from sgg_jax.data.scenes import FeatureSpec, Scene, detected_scene
from sgg_jax.data.store.arrays import checksum
from sgg_jax.data.store.layout import Contents, DetectionRoom
from sgg_jax.data.store.reading import store_file
from sgg_jax.data.store.writing import SceneFeatures, check_vacant, write_store_file
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.features.user_arrays import FEATURE_KEYS, Arrays, spec_of, user_example
from sgg_jax.features.user_files import FeatureFile, NpzFile, find_features
from sgg_jax.formats.named import dataset_of

_log = logging.getLogger(__name__)
_ABOUT_BOXES = "boxes", "labels", "scores", "width", "height"
Listed = Sequence[tuple[str, Scene]]  # (split name, scene) for every scene of a dataset


class _Source(NamedTuple):
    """Reads a user's features by scene number. The numbers run through all splits."""

    read: Callable[[int], Arrays]
    places: Sequence[object]  # where each scene's features come from, for messages
    detected: Sequence[Scene] | None = None  # set if the features are for a detector's boxes
    in_any_order: bool = False  # whether threads may read ahead
    # Only a function can resume: files may have changed, and an iterable may have skipped an item.
    resumable: bool = False


def store_features(
    dataset: str | Path,
    features: str | Path | Callable[[dict[str, Any]], Any] | Iterable[Any],
    out: str | Path,
    overwrite: bool = False,
) -> Path:
    """Writes a feature store from your own features, and returns its file.

    Args:
        dataset: A dataset folder, or `tfds:NAME`.
        features: A folder of IMAGE_ID.npz files, or bottom-up attention's TSV files. Or a function
            that takes a scene (`image_id`, `split`, `file`, `width`, `height`, `boxes`, `labels`)
            and returns its features. Or an iterable of each scene's features, for train, val and
            test in turn. A scene's features are an array with a row for each box, or a dictionary
            of `roi` and optionally `union` and `logits`.
        out: The store's file.
        overwrite: Whether to replace an existing store.
    """
    target = store_file(Path(out).expanduser())
    check_vacant(target, overwrite)
    data = dataset_of(str(dataset))
    check_splits(data, dataset)
    listed = [(split, scene) for split, scenes in data.splits.items() for scene in scenes]
    if isinstance(features, str | Path):
        _write(data, _from_files(Path(features).expanduser(), listed, data), target, overwrite)
    elif callable(features):
        _write(data, _from_function(features, listed, data, Path(dataset)), target, overwrite)
    else:
        _write(data, _from_iterable(iter(features), listed), target, overwrite)
    return target


def _write(data: Dataset, source: _Source, target: Path, overwrite: bool) -> None:
    scenes = source.detected or [scene for split in data.splits.values() for scene in split]
    counts, detected = [len(scene.boxes) for scene in scenes], source.detected is not None
    if not any(counts):
        raise SggError("no scene has a box to store features for")
    # Only a scene with a pair shows whether there are unions.
    first = int(np.minimum(counts, 2).argmax())
    with located(source.places[first]):
        first_arrays = source.read(first)
        labelled = detected and bool(scenes[first].labels.all())
        spec = spec_of(first_arrays, has_logits="logits" in first_arrays or labelled)
        sample = user_example(scenes[first], first_arrays, spec, data.vocabulary, detected)
    _log.info("%s", _described(spec, "union" in first_arrays, detected))

    def read(number: int) -> SceneFeatures:
        with located(source.places[number]):
            arrays = first_arrays if number == first else source.read(number)
            if "logits" in arrays and not spec.detector_logits and counts[number]:
                raise SggError(f"has `logits`, but {source.places[first]} has none")
            example = user_example(scenes[number], arrays, spec, data.vocabulary, detected)
        return SceneFeatures(None, example) if detected else SceneFeatures(example.features)

    ends = itertools.pairwise([0, *itertools.accumulate(map(len, data.splits.values()))])
    numbers = {split: range(*span) for split, span in zip(data.splits, ends, strict=True)}

    def extract(split: str, done: int) -> Iterable[SceneFeatures]:
        return (prefetched if source.in_any_order else map)(read, numbers[split][done:])

    room = {split: counts[span.start : span.stop] for split, span in numbers.items()}
    contents = Contents(
        data,
        spec,
        annotated=not detected,
        detections=DetectionRoom(room, regressed=False) if detected else None,
        made_with=[checksum(rows) for rows in sample.features if isinstance(rows, np.ndarray)],
        resumable=source.resumable,
    )
    write_store_file(target, contents, extract, overwrite)


def _described(spec: FeatureSpec, has_unions: bool, detected: bool) -> str:
    boxes = "a detector's boxes, for SGDet" if detected else "the annotated boxes"
    unions = f"{spec.union_dim:,} a pair" if has_unions else "no `union`, so pairs get geometry"
    logits = "" if spec.detector_logits else "; no `logits`"
    return f"features of {boxes}: {spec.roi_dim:,} numbers a box; {unions}{logits}"


def _from_files(path: Path, listed: Listed, data: Dataset) -> _Source:
    files = find_features(path, listed)

    def read(number: int) -> Arrays:
        return file.read() if (file := files[number]) else {}

    with_boxes = _with_own_boxes(files, listed, data.vocabulary)
    first = next(filter(None, files), None)
    if isinstance(first, NpzFile) and (unread := first.unread_keys()):
        _log.info("%s: not reading %s", first, ", ".join(unread))
    if with_boxes:
        with located(path):
            check_detected_frame(
                (_unlabelled(truth), _unlabelled(scene))
                for (_, truth), scene in zip(listed, with_boxes, strict=True)
                if len(scene.boxes)
            )
    return _Source(read, files, with_boxes, in_any_order=True)


def _with_own_boxes(
    files: Sequence[FeatureFile | None], listed: Listed, vocabulary: Vocabulary
) -> list[Scene] | None:
    """Returns each scene with the boxes in its file, or None if those are the annotated ones."""
    found, annotated, unlisted = [], True, None
    pairs = zip(files, listed, strict=True)
    for file, (_, truth) in tqdm(pairs, "read boxes", len(files), leave=False, disable=None):
        with located(file):
            arrays = file.read(_ABOUT_BOXES) if file else {"boxes": np.empty((0, 4))}
            if "boxes" not in arrays:
                unlisted = unlisted or file
                continue
            found.append(scene := _detected(arrays, truth, vocabulary))
        annotated = annotated and len(scene.boxes) == len(truth.boxes)
        annotated = annotated and bool(is_annotated_box(scene.boxes, truth).all())
    if annotated:
        return None
    if unlisted:
        raise SggError(f"{unlisted}: has no `boxes`, but other files have a detector's")
    return found


def _detected(arrays: Arrays, truth: Scene, vocabulary: Vocabulary) -> Scene:
    """Returns the scene with a file's boxes. Numeric labels are ignored: their list is unknown."""
    if not np.size(arrays["boxes"]):
        return detected_scene(truth, np.empty((0, 4), np.float32))
    if np.asarray(arrays.get("labels")).dtype.kind != "U":
        arrays = {**arrays, "labels": None}
    return with_given_boxes(truth, arrays, vocabulary, "sgdet", finds_labels=True)


def _unlabelled(scene: Scene) -> Scene:
    """Gives every box the same class, because a detector's boxes may have no labels."""
    return replace(scene, labels=np.zeros_like(scene.labels))


def _from_function(
    function: Callable[[dict[str, Any]], Any], listed: Listed, data: Dataset, folder: Path
) -> _Source:
    def read(number: int) -> Arrays:
        split, scene = listed[number]
        if not len(scene.boxes):
            return {}
        photo = folder.expanduser() / scene.file.replace("\\", "/")
        described = {
            "image_id": scene.image_id,
            "split": split,
            "file": str(photo) if scene.file and folder.expanduser().is_dir() else None,
            "width": scene.width,
            "height": scene.height,
            "boxes": scene.boxes.copy(),
            "labels": [data.vocabulary.objects[label - 1] for label in scene.labels],
        }
        return _as_arrays(function(described), scene)

    return _Source(read, _scene_names(listed), resumable=True)


def _from_iterable(items: Iterator[Any], listed: Listed) -> _Source:
    taken: dict[int, Arrays] = {}  # those read ahead to find the features' widths
    counter, end = itertools.count(), object()

    def read(number: int) -> Arrays:
        while number not in taken:
            if (item := next(items, end)) is end:
                raise SggError(f"the features end here, but the dataset has {len(listed):,} scenes")
            newest = next(counter)
            taken[newest] = _as_arrays(item, listed[newest][1])
            if newest == len(listed) - 1 and next(items, end) is not end:
                raise SggError(f"the features go on after the dataset's {len(listed):,} scenes")
        return taken.pop(number)

    return _Source(read, _scene_names(listed))


def _scene_names(listed: Listed) -> list[str]:
    return [f"the features of image {scene.image_id!r} of {split}" for split, scene in listed]


def _as_arrays(item: Any, scene: Scene) -> Arrays:
    if not isinstance(item, Mapping):
        return {"roi": item}
    if str(item.get("image_id", scene.image_id)) != str(scene.image_id):
        raise SggError(f"are for image {item['image_id']!r}, where {scene.image_id!r} is next")
    if unknown := [key for key in item if key not in (*FEATURE_KEYS, "image_id")]:
        raise SggError(
            f"`{unknown[0]}` would be ignored; give {', '.join(FEATURE_KEYS)}. Features of a "
            "detector's own boxes are read from .npz files"
        )
    return {key: value for key, value in item.items() if value is not None}
