"""The feature store: scenes and their half-precision features in one HDF5 file.

docs/data.md describes the layout. Any change to it needs a new FORMAT_VERSION.
"""

import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Self

import h5py
import msgspec
import numpy as np
from jaxtyping import Int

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
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError

FORMAT = "sgg-jax feature store"
FORMAT_VERSION = 2
_SUMMED_SCENES = 32
DETECTIONS, EXTRACTOR, PROGRESS = "detections", "extractor", "scenes_done"


def store_file(path: Path) -> Path:
    """A store is named by its file, or by a folder that holds it."""
    return path / "store.h5" if path.is_dir() else path


class _Rows:
    """An array's rows, read straight from the file where they lie in it plainly.

    h5py lets one thread read at a time, and takes longer over a call than over a scene's bytes.
    """

    def __init__(self, array: h5py.Dataset) -> None:
        self._array, self._width, self._dtype = array, array.shape[1:], array.dtype
        self._row_bytes = math.prod(self._width) * self._dtype.itemsize
        on_disk = array.file.driver == "sec2" and hasattr(os, "preadv")
        self._offset = array.id.get_offset() if on_disk else None
        self._descriptor = array.file.id.get_vfd_handle() if on_disk else -1

    def __getitem__(self, rows: slice) -> np.ndarray:
        # Once the store is closed, its descriptor may belong to another file.
        if self._offset is None or not self._array.id.valid:
            return self._array[rows]
        out = np.empty((rows.stop - rows.start, *self._width), self._dtype)
        start = self._offset + rows.start * self._row_bytes
        whole = os.preadv(self._descriptor, [out.data], start) == out.nbytes
        return out if whole else self._array[rows]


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

        seen, self._seen_boxes, self._seen_offsets = group, self._boxes, self._object_offsets
        if detections:
            seen = group[DETECTIONS]
            self._seen_offsets = seen["object_offsets"][:]
            self._seen_boxes = seen["boxes"][: self._seen_offsets[-1]]
        self.object_counts: Int[np.ndarray, " scenes"] = np.diff(self._seen_offsets)
        self._all_unions = union_count(self.object_counts, spec.directed)
        sampled = "union_offsets" in seen
        self._union_offsets = seen["union_offsets"][:] if sampled else offsets(self._all_unions)
        self.union_counts: Int[np.ndarray, " scenes"] = np.diff(self._union_offsets)
        self.has_every_union = np.array_equal(self.union_counts, self._all_unions)
        self._features = {key: _Rows(seen[key]) for key in Features._fields if key in seen}
        self._union_rows = self._features.pop("union_rows", np.empty(0, np.int32))

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        return Example(self.seen(index), self.features(index))

    def features(self, index: int) -> Features:
        objects = slice(*self._seen_offsets[index : index + 2].tolist())
        unions = slice(*self._union_offsets[index : index + 2].tolist())
        rows = {k: v[unions if k == "union" else objects] for k, v in self._features.items()}
        return Features(**rows, union_rows=self.union_rows(index))

    def union_rows(self, index: int) -> Int[np.ndarray, " unions"] | None:
        """Which unions are stored, if not all."""
        if self.union_counts[index] == self._all_unions[index]:
            return None
        return self._union_rows[slice(*self._union_offsets[index : index + 2].tolist())]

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

    def predicate_counts(self) -> Int[np.ndarray, " predicates"]:
        return np.bincount(self._relations[:, 1] - 1, minlength=len(self.vocabulary.predicates))

    def summary(self) -> dict[str, int | str]:
        """What a person can tell two splits apart by, with a checksum of some boxes' features."""
        checksum = 0
        for index in range(0, len(self), len(self) // _SUMMED_SCENES + 1):
            objects = slice(*self._seen_offsets[index : index + 2].tolist())
            for rows in (rows for key, rows in self._features.items() if key != "union"):
                checksum = zlib.crc32(rows[objects].tobytes(), checksum)
        return {
            "scenes": len(self),
            "boxes": int(self.object_counts.sum()),
            "relations": len(self._relations),
            "features": f"{checksum:08x}",
        }

    def scenes(self) -> Iterator[Scene]:
        return map(self.scene, range(len(self)))


_ID_DECODER = msgspec.json.Decoder(ImageId)


class Store:
    """An open feature store: `store["test"][0]` is the first example of the test split."""

    def __init__(self, source: Path | IO[bytes], name: str, detections: bool = False) -> None:
        """With `detections`, a split's examples have the detector's boxes."""
        self.name, self._detections = name, detections
        with self._reading():
            self._file = h5py.File(source, "r")
            try:
                self._read_attributes()
            except BaseException:
                self._file.close()
                raise

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, RuntimeError, ValueError) as error:  # h5py raises them all
            raise SggError(f"{self.name}: not a readable feature store ({error})") from None

    def _read_attributes(self) -> None:
        name, attributes = self.name, self._file.attrs
        if attributes.get("format") != FORMAT:
            raise SggError(f"{name}: an HDF5 file, but not a feature store made by extract.py")
        if attributes["format_version"] > FORMAT_VERSION:
            raise SggError(
                f"{name}: store format {attributes['format_version']} is newer than this "
                f"release reads ({FORMAT_VERSION}); upgrade sgg-jax"
            )
        if "fingerprint" not in attributes:
            raise SggError(f"{name}: is unfinished; repeat the extract.py command to finish it")
        self.vocabulary = msgspec.json.decode(attributes["vocabulary"], type=Vocabulary)
        self.spec = msgspec.json.decode(attributes["features"], type=FeatureSpec)
        self.fingerprint: str = attributes["fingerprint"]
        self.splits: tuple[str, ...] = tuple(name for name in self._file if name in SPLITS)
        self.photos: str = attributes.get("photos", "")  # the dataset, where it was at extraction

    def identity(self) -> tuple[str | int, ...]:
        """Changes with anything in the store, where the fingerprint leaves out the test split."""
        if self._file.driver != "sec2":
            return self.name, self.fingerprint
        file = Path(self._file.filename).stat()
        return self.name, file.st_size, file.st_mtime_ns

    def extractor_weights(self) -> bytes:
        return self._file[EXTRACTOR][:].tobytes()

    def __getitem__(self, split: str) -> Split:
        if split not in self.splits:
            raise SggError(f"{self.name}: has no {split!r} split, only {', '.join(self.splits)}")
        if not self._detections and not self._file.attrs.get("annotated", True):
            raise SggError(f"{self.name}: was made with --only-detections, so it serves only SGDet")
        with self._reading():
            if self._detections and DETECTIONS not in self._file[split]:
                raise SggError(
                    f"{self.name}: SGDet needs stored detections; give extract.py --detector NAME "
                    "or --detections FILE"
                )
            return Split(split, self._file[split], self.spec, self.vocabulary, self._detections)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
