"""The feature store: scenes and their half-precision features in one HDF5 file.

docs/data.md describes the layout. Any change to it needs a new FORMAT_VERSION.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

import h5py
import msgspec
import numpy as np
from jaxtyping import Int

from sgg_jax._internal import older_formats
from sgg_jax.data.dataset import SPLITS
from sgg_jax.data.scenes import (
    Example,
    Features,
    FeatureSpec,
    ImageId,
    Scene,
    detected_scene,
    offsets,
    union_count,
)
from sgg_jax.data.store.arrays import SceneRows, open_hdf5, read_whole
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError

FORMAT = "sgg-jax feature store"
FORMAT_VERSION = 4
_SUMMED_SCENES = 32
# h5py raises all of these for a damaged file.
_UNREADABLE = (
    OSError, LookupError, RuntimeError, ValueError, TypeError, MemoryError, AttributeError,
    OverflowError,
)  # fmt: skip
DETECTIONS, EXTRACTOR, MAPS, PROGRESS = "detections", "extractor", "maps", "scenes_done"


def store_file(path: Path) -> Path:
    """Returns the store's file: `path` itself, or `store.h5` inside it if it is a folder."""
    return path / "store.h5" if path.is_dir() else path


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
        store: str,
    ) -> None:
        self.name, self.spec, self.vocabulary, self.detections = name, spec, vocabulary, detections
        self._ids, self._files = _names(group)
        self._sizes, self._boxes, self._labels, self._relations = (
            read_whole(group[key]) for key in ("size", "boxes", "labels", "relations")
        )
        self._object_offsets = read_whole(group["object_offsets"])
        self._relation_offsets = read_whole(group["relation_offsets"])
        self.relation_counts: Int[np.ndarray, " scenes"] = np.diff(self._relation_offsets)
        self._check_annotations()

        seen = group[DETECTIONS] if detections else group
        objects = read_whole(seen["object_offsets"])
        self._detected = SceneRows(seen, "boxes", objects, store) if detections else None
        self.object_counts: Int[np.ndarray, " scenes"] = np.diff(objects)
        self._all_unions = union_count(self.object_counts, spec.directed)
        sampled = "union_offsets" in seen
        unions = read_whole(seen["union_offsets"]) if sampled else offsets(self._all_unions)
        self.union_counts: Int[np.ndarray, " scenes"] = np.diff(unions)
        self.has_every_union = np.array_equal(self.union_counts, self._all_unions)
        needed = ["roi", "union", *["detector_logits"] * (detections or spec.detector_logits)]
        needed += ["boxes_per_class"] * detections
        self._features = {
            key: SceneRows(seen, key, unions if key == "union" else objects, store)
            for key in needed
        }
        self._union_rows = SceneRows(seen, "union_rows", unions, store) if sampled else None
        each = np.arange(len(self) + 1)
        # `maps[i][0]` has the cells of the backbone's map, where the store keeps them.
        self.maps = SceneRows(group, MAPS, each, store) if MAPS in group else None

    def _check_annotations(self) -> None:
        """Raises if the annotations are impossible. Older stores have no checksums to show it."""
        counts, classes = np.diff(self._object_offsets), self.vocabulary
        ends, predicates = self._relations[:, ::2], self._relations[:, 1]
        if not (
            len(self) == len(self._files) == len(self._sizes) == len(counts)
            and (self._sizes >= 1).all()
            and len(self._boxes) == len(self._labels) == counts.clip(min=0).sum()
            and np.isfinite(self._boxes).all()
            and ((self._labels > 0) & (self._labels <= len(classes.objects))).all()
            and ((predicates > 0) & (predicates <= len(classes.predicates))).all()
            and len(ends) == self.relation_counts.clip(min=0).sum()
            and ((ends >= 0) & (ends < counts.repeat(self.relation_counts)[:, None])).all()
        ):
            raise ValueError(f"the annotations of its {self.name} split are damaged")

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        return Example(self.seen(index), self.features(index))

    def features(self, index: int) -> Features:
        rows: dict[str, Any] = {key: rows[index] for key, rows in self._features.items()}
        return Features(**rows, union_rows=self.union_rows(index))

    def union_rows(self, index: int) -> Int[np.ndarray, " unions"] | None:
        """Returns the indices of the stored unions, or None if all are stored."""
        if self._union_rows is None or self.union_counts[index] == self._all_unions[index]:
            return None
        return self._union_rows[index]

    def seen(self, index: int) -> Scene:
        """Returns the scene of `split[index]`, without reading its features."""
        scene = self.scene(index)
        return scene if self._detected is None else detected_scene(scene, self._detected[index])

    def scene(self, index: int) -> Scene:
        objects = slice(*self._object_offsets[index : index + 2])
        width, height = self._sizes[index].tolist()
        return Scene(
            image_id=self._ids[index],
            width=width,
            height=height,
            boxes=self._boxes[objects],
            labels=self._labels[objects],
            relations=self._relations[slice(*self._relation_offsets[index : index + 2])],
            file=self._files[index],
        )

    def predicate_counts(self) -> Int[np.ndarray, " predicates"]:
        return np.bincount(self._relations[:, 1] - 1, minlength=len(self.vocabulary.predicates))

    def summary(self) -> dict[str, int | str]:
        """Returns the split's sizes, with checksums of some scenes' features."""
        checksums = {"features": 0, "unions": 0}
        for index in range(0, len(self), len(self) // _SUMMED_SCENES + 1):
            for key, rows in self._features.items():
                kind = "unions" if key == "union" else "features"
                checksums[kind] = zlib.crc32(rows[index].tobytes(), checksums[kind])
        return {
            "scenes": len(self),
            "boxes": int(self.object_counts.sum()),
            "relations": len(self._relations),
            **{kind: f"{value:08x}" for kind, value in checksums.items()},
        }

    def scenes(self) -> Iterator[Scene]:
        return map(self.scene, range(len(self)))


def _names(group: h5py.Group) -> tuple[list[ImageId], list[str]]:
    """Returns the scenes' ids and files."""
    if older_formats.store_is_unchecked(group.file):
        ids, files = older_formats.store_names(group)
    else:
        ids, files = (read_whole(group[key]).tobytes() for key in ("image_id", "file"))
    return msgspec.json.decode(ids, type=list[ImageId]), msgspec.json.decode(files, type=list[str])


class Store:
    """An open feature store: `store["test"][0]` is the first example of the test split."""

    def __init__(self, source: Path | IO[bytes], name: str, detections: bool = False) -> None:
        """With `detections`, a split's examples have the detector's boxes."""
        self.name, self._detections = name, detections
        with self._reading():
            self._file = open_hdf5(source)
            try:
                self._read_attributes()
            except BaseException:
                self._file.close()
                raise

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _UNREADABLE as error:
            raise SggError(f"{self.name}: not a readable feature store ({error})") from None

    def _read_attributes(self) -> None:
        name, attributes = self.name, self._file.attrs
        if "format" not in attributes or "format_version" not in attributes:
            raise SggError(f"{name}: an HDF5 file, but not a feature store made by `sgg extract`")
        if (version := attributes["format_version"]) > FORMAT_VERSION:
            raise SggError(
                f"{name}: store format {version} is newer than this "
                f"release reads ({FORMAT_VERSION}); upgrade sgg-jax"
            )
        if "fingerprint" not in attributes:
            raise SggError(f"{name}: is unfinished; run the same `sgg extract` to finish it")
        keys = "vocabulary", "features", "photos"  # the last is where the dataset was
        if older_formats.store_is_unchecked(self._file):
            texts = older_formats.store_texts(self._file, keys)
        else:
            texts = [read_whole(self._file[key]).tobytes().decode() for key in keys]
        vocabulary, features, self.photos = texts
        self.vocabulary = msgspec.json.decode(vocabulary, type=Vocabulary)
        self.spec = msgspec.json.decode(features, type=FeatureSpec)
        self.fingerprint = str(np.array(attributes["fingerprint"], str))
        self.splits: tuple[str, ...] = tuple(name for name in self._file if name in SPLITS)
        self._annotated = attributes.get("annotated", True)

    def identity(self) -> tuple[str | int, ...]:
        """Returns a key that changes with any part of the store, even the test split."""
        if self._file.driver != "sec2":
            return self.name, self.fingerprint
        file = Path(self._file.filename).stat()
        return self.name, file.st_size, file.st_mtime_ns

    def extractor_weights(self) -> bytes:
        with self._reading():
            return read_whole(self._file[EXTRACTOR]).tobytes()

    def __getitem__(self, split: str) -> Split:
        if split not in self.splits:
            raise SggError(f"{self.name}: has no {split!r} split, only {', '.join(self.splits)}")
        if not self._detections and not self._annotated:
            raise SggError(f"{self.name}: holds detections alone, so it serves only SGDet")
        with self._reading():
            if self._detections and DETECTIONS not in self._file[split]:
                raise SggError(
                    f"{self.name}: SGDet needs stored detections; give `sgg extract` "
                    "--detector NAME or --detections FILE"
                )
            about = self.spec, self.vocabulary, self._detections, self.name
            return Split(split, self._file[split], *about)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
