"""Describes a new store's contents, and allocates its arrays in the file."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import msgspec
import numpy as np
from jaxtyping import Int

from sgg_jax.data.dataset import Dataset
from sgg_jax.data.scenes import FeatureSpec, MapSpec, Scene, offsets, union_count
from sgg_jax.data.store.arrays import CHECKSUM, CHECKSUMS, checksum, read_whole, write_whole
from sgg_jax.data.store.reading import DETECTIONS, EXTRACTOR, FORMAT, FORMAT_VERSION, MAPS, PROGRESS

_Arrays = dict[str, tuple[tuple[int, ...], Any]]  # each one's shape and type


class DetectionRoom(NamedTuple):
    boxes: Mapping[str, Sequence[int]]  # the largest number of detections, by split and scene
    regressed: bool  # whether a detection has a box for each class
    unions: int | None = None  # the largest number stored for a scene; None stores all

    def most_unions(self, split: str, directed: bool) -> Int[np.ndarray, " scenes"]:
        """Returns each scene's limit. Where not all fit, only the train split stores a sample."""
        every = union_count(np.array(self.boxes[split], np.int64), directed)
        if self.unions is None:
            return every
        return np.where(every <= self.unions, every, self.unions if split == "train" else 0)


@dataclass(frozen=True)
class Contents:
    dataset: Dataset
    spec: FeatureSpec
    annotated: bool = True  # whether the annotated boxes get features
    detections: DetectionRoom | None = None
    photos: str = ""
    weights: bytes = b""
    made_with: Any = None  # any other inputs that must be unchanged for extraction to resume
    resumable: bool = True
    maps: MapSpec | None = None  # if the backbone's maps are kept

    def size(self) -> int:
        """Returns the size in bytes, without annotations. With a detector it is an upper bound."""
        arrays = (array for name in self.dataset.splits for array in self.arrays(name).values())
        return len(self.weights) + sum(math.prod(s) * np.dtype(t).itemsize for s, t in arrays)

    def arrays(self, split: str) -> _Arrays:
        spec, room = self.spec, self.detections
        classes = len(self.dataset.vocabulary.objects) + 1

        def features(objects: np.ndarray, unions: np.ndarray, logits: bool) -> _Arrays:
            return {
                "roi": ((int(objects.sum()), spec.roi_dim), np.float16),
                "union": ((int(unions.sum()), spec.union_dim), np.float16),
            } | ({"detector_logits": ((int(objects.sum()), classes), np.float16)} if logits else {})

        counts = np.array([len(scene.boxes) for scene in self.dataset.splits[split]], np.int64)
        arrays = features(counts, union_count(counts, spec.directed), spec.detector_logits)
        arrays = arrays if self.annotated else {}
        if self.maps:
            arrays[MAPS] = (len(counts), self.maps.cells, self.maps.channels), np.float16
        if room is None:
            return arrays
        counts = np.array(room.boxes[split], np.int64)
        unions, boxes = room.most_unions(split, spec.directed), int(counts.sum())
        detected = features(counts, unions, logits=True) | {
            "boxes": ((boxes, 4), np.float32),
            "boxes_per_class": ((boxes, classes if room.regressed else 1, 4), np.float32),
            "object_offsets": ((len(counts) + 1,), np.int64),
        }
        if room.unions is not None:
            detected["union_rows"] = (int(unions.sum()),), np.int32
            detected["union_offsets"] = (len(counts) + 1,), np.int64
        return arrays | {f"{DETECTIONS}/{key}": array for key, array in detected.items()}


def plan_of(contents: Contents) -> str:
    """Returns a hash of the inputs, to check that extraction can resume."""
    parts = contents.dataset, contents.spec, contents.annotated, contents.detections
    described = msgspec.msgpack.encode(
        [*parts, contents.made_with, contents.maps], enc_hook=np.ndarray.tobytes
    )
    return hashlib.sha256(described).hexdigest()


def _scene_columns(scenes: Sequence[Scene]) -> dict[str, np.ndarray | bytes]:
    return {
        "image_id": msgspec.json.encode([s.image_id for s in scenes]),
        "file": msgspec.json.encode([s.file for s in scenes]),
        "size": np.array([(s.width, s.height) for s in scenes], np.float32).reshape(-1, 2),
        "object_offsets": offsets([len(s.boxes) for s in scenes]),
        "boxes": np.concatenate([np.empty((0, 4), np.float32), *(s.boxes for s in scenes)]),
        "relation_offsets": offsets([len(s.relations) for s in scenes]),
        "labels": np.concatenate([np.empty(0, np.int32), *(s.labels for s in scenes)]),
        "relations": np.concatenate([np.empty((0, 3), np.int32), *(s.relations for s in scenes)]),
    }


def create(target: Path | IO[bytes], contents: Contents) -> None:
    """Writes the annotations, and allocates every other array."""
    # HDF5's format 1.8 has checksums of its metadata. 1.10 would not open a killed writer's file.
    with h5py.File(target, "w", libver=("v108", "v108"), locking=False) as file:
        for name, scenes in contents.dataset.splits.items():
            group = file.create_group(name)
            for key, values in _scene_columns(scenes).items():
                write_whole(group, key, values)
            for key, (shape, dtype) in contents.arrays(name).items():
                array = _reserve(group, key, shape, dtype)
                if key.endswith("offsets"):
                    array[:] = 0
                else:
                    sums = f"{CHECKSUMS}/{key.rpartition('/')[2]}"
                    _reserve(array.parent, sums, (len(scenes),), np.uint64)
        for key, text in _descriptions(contents).items():
            write_whole(file, key, text)
        if contents.weights:
            write_whole(file, EXTRACTOR, contents.weights)
        file[PROGRESS] = np.int64(0)
        # Earlier releases read `format` first. It is the only string without a checksum.
        file.attrs.update(format=FORMAT, format_version=FORMAT_VERSION)
        file.attrs.update(annotated=contents.annotated, plan=np.bytes_(plan_of(contents)))


def _reserve(group: h5py.Group, key: str, shape: tuple[int, ...], dtype: Any) -> h5py.Dataset:
    at_once = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    at_once.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return group.create_dataset(key, shape, dtype, dcpl=at_once, fill_time="never")


def _descriptions(contents: Contents) -> dict[str, bytes]:
    described = {"vocabulary": contents.dataset.vocabulary, "features": contents.spec}
    return {key: msgspec.json.encode(value) for key, value in described.items()}


def seal(file: h5py.File, contents: Contents) -> None:
    """Marks a store as finished, by writing a hash of what training reads, except the features."""
    digest = hashlib.sha256(b"".join(_descriptions(contents).values()))
    for name in contents.dataset.splits:
        keys = "size", "object_offsets", "boxes", "relation_offsets", "labels", "relations"
        parts = [read_whole(file[name][key]) for key in keys]
        if (found := file[name].get(DETECTIONS)) is not None:
            listed = [found[key] for key in ("object_offsets", "union_offsets") if key in found]
            for array in listed:
                array.attrs[CHECKSUM] = np.uint64(checksum(array[:]))
            starts, *union_starts = (array[:] for array in listed)
            parts += [starts, found["boxes"][: starts[-1]], *union_starts]
        for part in parts if name != "test" else ():
            digest.update(part.tobytes())
    file.pop("photos", None)
    write_whole(file, "photos", contents.photos.encode())
    file.attrs["fingerprint"] = np.bytes_(digest.hexdigest())
