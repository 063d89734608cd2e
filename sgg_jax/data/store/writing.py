"""Writes a feature store, in a way that can resume after the process is killed.

All arrays are allocated at the start. After that only their contents change, never HDF5's metadata.
The number of finished scenes is written only after their data is on disk.
"""

import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import h5py
import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from sgg_jax._internal.locks import exclusive
from sgg_jax._internal.outputs import check_room, readable_size, replace_durably, writing_to
from sgg_jax._internal.signals import deferred_signals
from sgg_jax.data.scenes import Example, Features, Scene, check_finite, offsets, union_count
from sgg_jax.data.store.arrays import CHECKSUMS, checksum, read_whole
from sgg_jax.data.store.layout import Contents, create, plan_of, seal
from sgg_jax.data.store.reading import DETECTIONS, EXTRACTOR, FORMAT_VERSION, MAPS, PROGRESS
from sgg_jax.errors import SggError

_log = logging.getLogger(__name__)
_BUFFER_BYTES = 8 << 20
_COMMIT_SECONDS = 10.0


class SceneFeatures(NamedTuple):
    """One scene's features: of its annotated boxes, and of a detector's."""

    annotated: Features | None
    detected: Example | None = None
    cells: Float[np.ndarray, "cells channels"] | None = None  # of the backbone's map


# Takes a split's name and a scene's index. Yields the features of that scene and all later ones.
Extract = Callable[[str, int], Iterable[SceneFeatures]]


def write_store(target: Path | IO[bytes], contents: Contents, extract: Extract) -> None:
    create(target, contents)
    with _reopened(target) as file:
        _fill(file, contents, extract, show_progress=False)


def _reopened(target: Path | IO[bytes]) -> h5py.File:
    """Opens the file for writing. HDF5's locking is off, as many clusters do not support it."""
    return h5py.File(target, "r+", libver=("v108", "v108"), locking=False)


def check_vacant(target: Path, overwrite: bool) -> None:
    if target.exists() and not overwrite:
        raise SggError(f"{target}: already exists; pass --overwrite to replace it")


def write_store_file(target: Path, contents: Contents, extract: Extract, overwrite: bool) -> None:
    """Writes or resumes `TARGET.partial`, and renames it to `target` when it is complete.

    A partial file made from other inputs is discarded only with `overwrite`.
    """
    partial, lock = (target.with_name(f"{target.name}.{end}") for end in ("partial", "lock"))
    with exclusive(lock, f"{target}: another process is writing this store"), writing_to(partial):
        check_vacant(target, overwrite)
        _finish(partial, contents, extract, overwrite)
        replace_durably(partial, target)


def unfinished_work(target: Path) -> tuple[str, bytes] | None:
    """Returns the plan and the extractor's weights of the store's partial file, if it has both."""
    partial = target.with_name(f"{target.name}.partial")
    with (
        suppress(OSError, KeyError, RuntimeError, ValueError),  # writing the store reports these
        h5py.File(partial, "r", locking=False) as file,
    ):
        return file.attrs["plan"].decode(), read_whole(file[EXTRACTOR]).tobytes()
    return None


def _finish(partial: Path, contents: Contents, extract: Extract, start_over: bool) -> None:
    found, done = _unfinished(partial, start_over)
    if (other := found != plan_of(contents)) or not contents.resumable:
        if other and done and not start_over:
            raise SggError(
                f"{partial}: is unfinished work with other data or options; repeat the command "
                "that began it, or pass --overwrite to discard it"
            )
        partial.unlink(missing_ok=True)
        done = 0
    total = sum(map(len, contents.dataset.splits.values()))
    size = contents.size()
    check_room(partial, size * (1 - done / max(total, 1)))
    resumed = f", resuming after {done:,} of {total:,} scenes" if done else ""
    _log.info("the store will take up to %s%s", readable_size(size), resumed)
    if not partial.exists():
        # Renamed only once it is readable, so an unreadable partial file always means damage.
        blank = partial.with_name(f"{partial.name}-new")
        try:
            create(blank, contents)
            replace_durably(blank, partial)
        finally:
            blank.unlink(missing_ok=True)
    with _reopened(partial) as file:
        try:
            _fill(file, contents, extract, show_progress=True)
        except BaseException:
            if not contents.resumable or not (done or file[PROGRESS][()]):
                partial.unlink()
            raise


def _unfinished(partial: Path, start_over: bool) -> tuple[str | None, int]:
    """Returns the plan of an earlier extraction, and the number of scenes that it has done."""
    try:
        with h5py.File(partial, "r", locking=False) as file:
            same_format = file.attrs["format_version"] == FORMAT_VERSION
            return file.attrs["plan"].decode() if same_format else None, int(file[PROGRESS][()])
    except FileNotFoundError:
        return None, 0
    except (OSError, KeyError, RuntimeError) as error:
        if getattr(error, "errno", None):  # a system error; the file itself may be fine
            raise
        if start_over:
            return None, 0
        raise SggError(
            f"{partial}: cannot be read ({error}); try again, or pass --overwrite to discard it"
        ) from None


def _fill(file: h5py.File, contents: Contents, extract: Extract, show_progress: bool) -> None:
    done, before, committed_at = int(file[PROGRESS][()]), 0, -math.inf
    total, hidden = sum(map(len, contents.dataset.splits.values())), None if show_progress else True

    def commit() -> None:
        nonlocal committed_at
        file.flush()
        if file.driver == "sec2":
            os.fsync(file.id.get_vfd_handle())
        file[PROGRESS][()] = done
        file.flush()
        committed_at = time.monotonic()

    commit()
    bar = tqdm(desc="extract", total=total, initial=done, unit="scene", disable=hidden)
    with deferred_signals() as signals, bar:
        try:
            for name, scenes in contents.dataset.splits.items():
                writer = _SplitWriter(file[name], contents, scenes, min(done - before, len(scenes)))
                for seen in extract(name, writer.written):
                    stopping, due = bool(signals), time.monotonic() - committed_at > _COMMIT_SECONDS
                    done += writer.add(seen, now=due or stopping)
                    bar.update()
                    if stopping:
                        return
                    if due:
                        commit()
                before += len(scenes)
        finally:
            commit()
    seal(file, contents)


class _SplitWriter:
    """Gathers small scenes into large writes."""

    def __init__(
        self, group: h5py.Group, contents: Contents, scenes: Sequence[Scene], written: int
    ) -> None:
        self._group, self._contents, self._scenes = group, contents, scenes
        self.written, self._waiting, self._bytes = written, list[SceneFeatures](), 0
        counts = np.array([len(scene.boxes) for scene in scenes], np.int64)
        self._objects = offsets(counts)
        self._unions = offsets(union_count(counts, contents.spec.directed))
        found = group[DETECTIONS]["object_offsets"][: written + 1] if contents.detections else [0]
        self._detected_unions = int(union_count(np.diff(found), contents.spec.directed).sum())

    def add(self, seen: SceneFeatures, now: bool) -> int:
        """Buffers a scene, and writes the buffer when due. Returns how many scenes it wrote."""
        self._waiting.append(seen)
        for features in filter(None, (seen.annotated, seen.detected and seen.detected.features)):
            self._bytes += features.roi.nbytes + features.union.nbytes
        self._bytes += 0 if seen.cells is None else seen.cells.nbytes
        count = len(self._waiting)
        if not (now or self._bytes > _BUFFER_BYTES or self.written + count == len(self._scenes)):
            return 0
        if self._contents.annotated:
            starts = self._objects[self.written], self._unions[self.written]
            self._write(self._group, [s.annotated for s in self._waiting if s.annotated], *starts)
        if self._contents.detections:
            self._write_detections([s.detected for s in self._waiting if s.detected])
        if self._contents.maps:
            cells = [s.cells[None] for s in self._waiting if s.cells is not None]
            self._write_rows(self._group, MAPS, cells, self.written)
        self.written, self._waiting, self._bytes = self.written + count, [], 0
        return count

    def _write_detections(self, examples: Sequence[Example]) -> None:
        group, each = self._group[DETECTIONS], [example.features for example in examples]

        def extended(key: str, counts: list[int]) -> int:
            start = int(group[key][self.written])
            group[key][self.written : self.written + len(counts) + 1] = start + offsets(counts)
            return start

        objects = extended("object_offsets", [len(features.roi) for features in each])
        self._write_rows(group, "boxes", [example.scene.boxes for example in examples], objects)
        if "union_offsets" in group:
            unions = extended("union_offsets", [len(features.union) for features in each])
            each = [
                f._replace(union_rows=np.arange(len(f.union))) if f.union_rows is None else f
                for f in each
            ]
        else:
            unions = self._detected_unions
            self._detected_unions += sum(len(features.union) for features in each)
        self._write(group, each, objects, unions)

    def _write(
        self, group: h5py.Group, each: Sequence[Features], objects: int, unions: int
    ) -> None:
        for key, parts in zip(Features._fields, zip(*each, strict=True), strict=True):
            if parts[0] is not None:
                self._write_rows(group, key, parts, unions if key.startswith("union") else objects)

    def _write_rows(
        self, group: h5py.Group, key: str, parts: Sequence[np.ndarray], start: int
    ) -> None:
        """Writes the rows of the next scenes, and a checksum for each scene."""
        array, scenes = group[key], slice(self.written, self.written + len(parts))
        with np.errstate(over="ignore"):
            rows = np.concatenate(parts, dtype=array.dtype)
        counts = list(map(len, parts))
        check_finite(key, rows, counts, self._scenes[scenes])
        array[start : start + len(rows)] = rows
        spans = itertools.pairwise(offsets(counts).tolist())
        sums = [checksum(rows[first:end]) for first, end in spans]
        group[CHECKSUMS][key][scenes] = np.array(sums, np.uint64)
