"""A store's arrays and their checksums."""

import errno
import math
import os
from pathlib import Path
from typing import IO

import h5py
import numpy as np
import xxhash
from jaxtyping import Int, UInt64

from sgg_jax._internal.older_formats import store_is_unchecked
from sgg_jax.errors import SggError

CHECKSUM = "checksum"  # the attribute of an array that is read whole
CHECKSUMS = "checksums"  # the group with per-scene checksums of all other arrays


def checksum(rows: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(rows).data)


def open_hdf5(source: Path | IO[bytes]) -> h5py.File:
    """Opens a file for reading, also on a file system that has no locks."""
    try:
        return h5py.File(source, "r")
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return h5py.File(source, "r", locking=False)


def write_whole(group: h5py.Group, key: str, values: np.ndarray | bytes) -> None:
    array = np.frombuffer(values, np.uint8) if isinstance(values, bytes) else values
    group.create_dataset(key, data=array).attrs[CHECKSUM] = np.uint64(checksum(array))


def read_whole(array: h5py.Dataset) -> np.ndarray:
    values = array[:]
    if CHECKSUM in array.attrs and checksum(values) != int(array.attrs[CHECKSUM]):
        raise ValueError(f"{array.name[1:]} does not match its checksum")
    return values


class SceneRows:
    """Reads one scene's rows of an array, and verifies their checksum.

    A contiguous array is read directly from the file. h5py allows only one thread at a time, and
    its overhead per call is larger than the time to read a scene.
    """

    def __init__(
        self, group: h5py.Group, key: str, offsets: Int[np.ndarray, " scenes+1"], store: str
    ) -> None:
        array = self._array = group[key]
        self._offsets, self._store = offsets, store
        self._width, self._dtype = array.shape[1:], array.dtype
        if self._dtype not in (np.float16, np.float32, np.int32):
            raise ValueError(f"{array.name[1:]} holds numbers of an unknown type")
        if offsets[0] or (np.diff(offsets) < 0).any() or offsets[-1] > len(array):
            raise ValueError(f"the offsets of {array.name[1:]} do not fit it")
        self._checksums: UInt64[np.ndarray, " scenes"] | None = (
            None if store_is_unchecked(group.file) else group[CHECKSUMS][key][:]
        )
        self._row_bytes = math.prod(self._width) * self._dtype.itemsize
        on_disk = array.file.driver == "sec2" and hasattr(os, "preadv")
        self._start = array.id.get_offset() if on_disk else None
        self._descriptor = array.file.id.get_vfd_handle() if on_disk else -1

    def __getitem__(self, scene: int) -> np.ndarray:
        rows = self._read(*self._offsets[scene : scene + 2].tolist())
        if self._checksums is not None and checksum(rows) != self._checksums.item(scene):
            raise SggError(
                f"{self._array.name[1:]} is damaged at scene {scene:,}, as it does not match its "
                f"checksum. Copy or extract {self._store} again"
            )
        return rows

    def _read(self, first: int, end: int) -> np.ndarray:
        # Once the store is closed, its descriptor may belong to another file.
        if self._start is None or not self._array.id.valid:
            return self._array[first:end]
        out = np.empty((end - first, *self._width), self._dtype)
        read = os.preadv(self._descriptor, [out.data], self._start + first * self._row_bytes)
        return out if read == out.nbytes else self._array[first:end]
