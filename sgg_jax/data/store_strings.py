"""Checks the strings of a store of format 1 or 2, on which HDF5 could loop for ever.

Those formats keep strings in HDF5's global heaps, which have no checksums. HDF5 walks a heap by
the sizes of its entries, so an entry that was overwritten with zeros never ends.
"""

import mmap
import re
import struct
from pathlib import Path

import h5py

_HEAP = re.compile(b"GCOL\x01")
_HEADER = struct.Struct("<H6xQ")  # of an entry: its index and size. A heap's has the same length.


def check_string_heaps(file: h5py.File) -> None:
    """Raises ValueError if a heap is damaged. Heaps lie in the gaps between the arrays."""
    arrays = []

    def note(_: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and (start := item.id.get_offset()) is not None:
            arrays.append((start, start + item.id.get_storage_size()))

    file.visititems(note)
    with (
        Path(file.filename).open("rb") as raw,
        mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        gap, heaps = 0, []
        for start, end in [*sorted(arrays), (len(data), 0)]:
            heaps += [found.start() for found in _HEAP.finditer(data, gap, start)]
            gap = end
        if not all(_is_whole(data, heap) for heap in heaps):
            raise ValueError("its strings are damaged")


def _is_whole(data: mmap.mmap, heap: int) -> bool:
    entry = heap + _HEADER.size
    end = heap + int.from_bytes(data[heap + 8 : entry], "little")
    while entry + _HEADER.size <= end <= len(data):
        index, size = _HEADER.unpack_from(data, entry)
        if not index:  # the free space, which comes last
            return entry + size == end
        entry += _HEADER.size + -(-size // 8) * 8
    return entry <= end <= len(data)
