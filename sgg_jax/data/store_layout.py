"""What a new store will hold, and its arrays' room in the file."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import h5py
import msgspec
import numpy as np
from jaxtyping import Int

from sgg_jax.data.dataset import Dataset
from sgg_jax.data.scenes import (
    FeatureSpec,
    Scene,
    offsets,
    union_count,
)
from sgg_jax.data.store import DETECTIONS, EXTRACTOR, FORMAT, FORMAT_VERSION, PROGRESS

_Arrays = dict[str, tuple[tuple[int, ...], Any]]  # each one's shape and type


class DetectionRoom(NamedTuple):
    boxes: Mapping[str, Sequence[int]]  # the most in each scene of each split
    regressed: bool  # whether a detection has a box for each class
    unions: int | None = None  # the most stored for a scene; None for all

    def most_unions(self, split: str, directed: bool) -> Int[np.ndarray, " scenes"]:
        """Only training has a use for a sample."""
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
    made_with: Any = None  # whatever else must be the same for the work to go on

    def size(self) -> int:
        """In bytes, less the annotations. With a detector it is an upper bound."""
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
    """Equal for two extractions of which one may finish the other's work."""
    parts = contents.dataset, contents.spec, contents.annotated, contents.detections
    described = msgspec.msgpack.encode([*parts, contents.made_with], enc_hook=np.ndarray.tobytes)
    return hashlib.sha256(described).hexdigest()


def _scene_columns(scenes: Sequence[Scene]) -> dict[str, np.ndarray]:
    text = h5py.string_dtype()
    return {
        "image_id": np.array([msgspec.json.encode(s.image_id) for s in scenes], text),
        "file": np.array([s.file for s in scenes], text),
        "size": np.array([(s.width, s.height) for s in scenes], np.float32).reshape(-1, 2),
        "object_offsets": offsets([len(s.boxes) for s in scenes]),
        "boxes": np.concatenate([np.empty((0, 4), np.float32), *(s.boxes for s in scenes)]),
        "relation_offsets": offsets([len(s.relations) for s in scenes]),
        "labels": np.concatenate([np.empty(0, np.int32), *(s.labels for s in scenes)]),
        "relations": np.concatenate([np.empty((0, 3), np.int32), *(s.relations for s in scenes)]),
    }


def lay_out(file: h5py.File, contents: Contents) -> None:
    for name, scenes in contents.dataset.splits.items():
        group = file.create_group(name)
        group.update(_scene_columns(scenes))
        for key, (shape, dtype) in contents.arrays(name).items():
            at_once = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            at_once.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            array = group.create_dataset(key, shape, dtype, dcpl=at_once, fill_time="never")
            if key.endswith("offsets"):
                array[:] = 0
    if contents.weights:
        file[EXTRACTOR] = np.frombuffer(contents.weights, np.uint8)
    file[PROGRESS] = np.int64(0)
    file.attrs.update(
        format=FORMAT,
        format_version=FORMAT_VERSION,
        vocabulary=msgspec.json.encode(contents.dataset.vocabulary).decode(),
        features=msgspec.json.encode(contents.spec).decode(),
        annotated=contents.annotated,
    )


def fingerprint(file: h5py.File, contents: Contents) -> str:
    """Of all that training reads, but for the features themselves."""
    digest = hashlib.sha256((file.attrs["vocabulary"] + file.attrs["features"]).encode())
    for group in (file[name] for name in contents.dataset.splits if name != "test"):
        for key in ("size", "object_offsets", "boxes", "relation_offsets", "labels", "relations"):
            digest.update(group[key][:].tobytes())
        if (found := group.get(DETECTIONS)) is not None:
            starts = found["object_offsets"][:]
            digest.update(starts.tobytes() + found["boxes"][: starts[-1]].tobytes())
            if "union_offsets" in found:
                digest.update(found["union_offsets"][:].tobytes())
    return digest.hexdigest()
