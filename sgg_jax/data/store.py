"""The feature store: scenes and their half-precision features in one HDF5 file.

docs/data.md describes the layout. Any change to it needs a new FORMAT_VERSION.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Self

import h5py
import msgspec
import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from sgg_jax.data.dataset import Dataset
from sgg_jax.data.scenes import (
    Example,
    Features,
    FeatureSpec,
    ImageId,
    Scene,
    detected_scene,
    union_count,
)
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError

FORMAT = "sgg-jax feature store"
FORMAT_VERSION = 1
_PAIRS_PER_CHUNK = 1 << 14
_DETECTIONS = "detections"

Extract = Callable[[Sequence[Scene]], Features]


class Detected(NamedTuple):
    """A dataset's scenes with a detector's boxes, and features with logits and per-class boxes."""

    splits: Mapping[str, Sequence[Scene]]
    extract: Extract


def store_file(path: Path) -> Path:
    """A store is named by its file, or by a folder that holds it."""
    return path / "store.h5" if path.is_dir() else path


def offsets(counts: Sequence[int] | Int[np.ndarray, " runs"]) -> Int[np.ndarray, " runs+1"]:
    """Where each of several consecutive runs starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def write_store(
    target: Path | IO[bytes],
    dataset: Dataset,
    spec: FeatureSpec,
    extract: Extract,
    detected: Detected | None = None,
    progress: bool = False,
) -> None:
    """Writes `dataset` with the features that `extract` gives for a few scenes at a time."""
    vocabulary = msgspec.json.encode(dataset.vocabulary)
    fingerprint = hashlib.sha256(vocabulary + msgspec.json.encode(spec))
    total = sum(map(len, dataset.splits.values())) * (2 if detected else 1)
    with (
        h5py.File(target, "w") as file,
        tqdm(total=total, desc="extract", unit="scene", disable=None if progress else True) as bar,
    ):
        for name, scenes in dataset.splits.items():
            group = file.create_group(name)
            columns = _scene_columns(scenes)
            _write_features(group, scenes, spec, extract, bar.update)
            if detected:
                found = detected.splits[name]
                columns |= {f"{_DETECTIONS}/{k}": v for k, v in _box_columns(found).items()}
                inner = group.create_group(_DETECTIONS)
                _write_features(inner, found, spec, detected.extract, bar.update)
            for key, column in columns.items():
                group[key] = column
                if name != "test" and column.dtype != object:
                    fingerprint.update(column.tobytes())
        file.attrs.update(
            format=FORMAT,
            format_version=FORMAT_VERSION,
            vocabulary=vocabulary.decode(),
            features=msgspec.json.encode(spec).decode(),
            fingerprint=fingerprint.hexdigest(),
        )


def _box_columns(scenes: Sequence[Scene]) -> dict[str, np.ndarray]:
    return {
        "object_offsets": offsets([len(s.boxes) for s in scenes]),
        "boxes": np.concatenate([np.empty((0, 4), np.float32), *(s.boxes for s in scenes)]),
    }


def _scene_columns(scenes: Sequence[Scene]) -> dict[str, np.ndarray]:
    text = h5py.string_dtype()
    return {
        "image_id": np.array([msgspec.json.encode(s.image_id) for s in scenes], text),
        "file": np.array([s.file for s in scenes], text),
        "size": np.array([(s.width, s.height) for s in scenes], np.float32).reshape(-1, 2),
        **_box_columns(scenes),
        "relation_offsets": offsets([len(s.relations) for s in scenes]),
        "labels": np.concatenate([np.empty(0, np.int32), *(s.labels for s in scenes)]),
        "relations": np.concatenate([np.empty((0, 3), np.int32), *(s.relations for s in scenes)]),
    }


def _write_features(
    group: h5py.Group,
    scenes: Sequence[Scene],
    spec: FeatureSpec,
    extract: Extract,
    advance: Callable[[int], object],
) -> None:
    counts = np.array([len(scene.boxes) for scene in scenes], np.int64)
    objects, unions = offsets(counts), offsets(union_count(counts, spec.directed))
    _, firsts = np.unique(offsets(counts**2)[:-1] // _PAIRS_PER_CHUNK, return_index=True)
    for first, end in itertools.pairwise([*firsts, len(scenes)]):
        for key, rows in extract(scenes[first:end])._asdict().items():
            if rows is None:
                continue
            starts = unions if key == "union" else objects
            with np.errstate(over="ignore"):
                rows = rows.astype(np.float32 if key == "boxes_per_class" else np.float16)
            if not np.isfinite(rows).all():
                row = starts[first] + np.argwhere(~np.isfinite(rows))[0, 0]
                scene = scenes[np.searchsorted(starts, row, side="right") - 1]
                raise SggError(
                    f"image {scene.image_id!r}: its {key} features hold NaN, "
                    "or a value too large for half precision (65,504)"
                )
            stored = group.require_dataset(key, (starts[-1], *rows.shape[1:]), rows.dtype)
            stored[starts[first] : starts[end]] = rows
        advance(end - first)


class Split:
    """One split of a store. Annotations are held in memory and features read on demand.

    `split[i]` is what a model sees: the annotated boxes, or with `detections` the detector's.
    `split.scene(i)` is always the annotation.
    """

    def __init__(
        self,
        name: str,
        group: h5py.Group,
        spec: FeatureSpec,
        vocabulary: Vocabulary,
        detections: bool,
    ) -> None:
        self.name, self.spec, self.vocabulary, self.detections = name, spec, vocabulary, detections
        self._ids, self._files, self._sizes = (group[k][:] for k in ("image_id", "file", "size"))
        self._boxes, self._labels = group["boxes"][:], group["labels"][:]
        self._relations = group["relations"][:]
        self._object_offsets = group["object_offsets"][:]
        self._relation_offsets = group["relation_offsets"][:]
        self.relation_counts: Int[np.ndarray, " scenes"] = np.diff(self._relation_offsets)

        seen = group[_DETECTIONS] if detections else group
        self._seen_boxes, self._seen_offsets = seen["boxes"][:], seen["object_offsets"][:]
        self.object_counts: Int[np.ndarray, " scenes"] = np.diff(self._seen_offsets)
        self._union_offsets = offsets(union_count(self.object_counts, spec.directed))
        self._features = {key: seen[key] for key in Features._fields if key in seen}

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        objects = slice(*self._seen_offsets[index : index + 2])
        unions = slice(*self._union_offsets[index : index + 2])
        rows = {k: v[unions if k == "union" else objects] for k, v in self._features.items()}
        return Example(self.seen(index), Features(**rows))

    def seen(self, index: int) -> Scene:
        """The scene of `split[index]`, without reading its features."""
        scene, objects = self.scene(index), slice(*self._seen_offsets[index : index + 2])
        return detected_scene(scene, self._seen_boxes[objects]) if self.detections else scene

    def scene(self, index: int) -> Scene:
        objects = slice(*self._object_offsets[index : index + 2])
        width, height = self._sizes[index].tolist()
        return Scene(
            image_id=_ID_DECODER.decode(self._ids[index]),
            width=width,
            height=height,
            boxes=self._boxes[objects],
            labels=self._labels[objects],
            relations=self._relations[slice(*self._relation_offsets[index : index + 2])],
            file=self._files[index].decode(),
        )

    def scenes(self) -> Iterator[Scene]:
        return map(self.scene, range(len(self)))


_ID_DECODER = msgspec.json.Decoder(ImageId)


class Store:
    """An open feature store: `store["test"][0]` is the first example of the test split."""

    def __init__(self, source: Path | IO[bytes], name: str, detections: bool = False) -> None:
        """With `detections`, a split's examples have the detector's boxes."""
        self.name, self._detections = name, detections
        try:
            self._file = h5py.File(source, "r")
        except OSError as error:
            raise SggError(f"{name}: not a readable feature store ({error})") from None
        attributes = self._file.attrs
        if attributes.get("format") != FORMAT:
            raise SggError(f"{name}: an HDF5 file, but not a feature store made by extract.py")
        if attributes["format_version"] > FORMAT_VERSION:
            raise SggError(
                f"{name}: store format {attributes['format_version']} is newer than this "
                f"release reads ({FORMAT_VERSION}); upgrade sgg-jax"
            )
        self.vocabulary = msgspec.json.decode(attributes["vocabulary"], type=Vocabulary)
        self.spec = msgspec.json.decode(attributes["features"], type=FeatureSpec)
        self.fingerprint: str = attributes["fingerprint"]
        self.splits: tuple[str, ...] = tuple(self._file)

    def __getitem__(self, split: str) -> Split:
        if split not in self.splits:
            raise SggError(f"{self.name}: has no {split!r} split, only {', '.join(self.splits)}")
        if self._detections and _DETECTIONS not in self._file[split]:
            raise SggError(
                f"{self.name}: SGDet needs stored detections; give extract.py --detections FILE"
            )
        return Split(split, self._file[split], self.spec, self.vocabulary, self._detections)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
