"""Converts a public dataset's annotations into a dataset folder."""

import inspect
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from tqdm import tqdm

from sgg_jax._internal.locks import exclusive
from sgg_jax._internal.outputs import replace_durably, write_json, writing_to
from sgg_jax._internal.run_files import is_run
from sgg_jax._internal.signals import deferred_signals
from sgg_jax.data.dataset import (
    MAX_BOXES,
    MAX_RELATIONS,
    SPLITS,
    UNFINISHED,
    SceneRecord,
    check_limit,
    parse_record,
)
from sgg_jax.data.scenes import Scene
from sgg_jax.data.vocabulary import FILE_NAME
from sgg_jax.errors import SggError, located
from sgg_jax.formats import (
    benchmarks,
    coco,
    gqa,
    label_studio,
    spreadsheet,
    vg150,
    visual_genome,
    vrd,
)
from sgg_jax.formats.source import Annotations, Source

_log = logging.getLogger(__name__)
READERS: dict[str, Callable[..., Annotations]] = {
    "vg150": vg150.read,
    "vg": visual_genome.read,
    "vrd": vrd.read,
    "gqa": gqa.read,
    "coco": coco.read,
    "open-images": benchmarks.read_open_images,
    "gqa200": benchmarks.read_gqa200,
    "csv": spreadsheet.read,
    "label-studio": label_studio.read,
}
_DATASET_FILES = [FILE_NAME, *(f"{s}.jsonl{end}" for s in SPLITS for end in ("", ".gz"))]


class SplitSize(NamedTuple):
    scenes: int
    boxes: int
    relations: int


def convert(
    format: str,
    source: str | Path,
    out: str | Path,
    *,
    images: str | Path | None = None,
    objects: int | None = None,
    predicates: int | None = None,
    val_images: int | None = None,
    skip_oversized: bool = False,
    overwrite: bool = False,
) -> dict[str, SplitSize]:
    """Converts a public dataset into a dataset folder, and returns the size of each split.

    Args:
        format: `vg150`, `vg`, `vrd`, `gqa`, `coco`, `open-images`, `gqa200`, `csv` or
            `label-studio`.
        source: The folder with the unpacked downloads. For the last two, it may be the file.
        out: The dataset folder to write. It points to the photos, which are not copied.
        images: The folder with the photos, if they are not under `source`.
        objects: For `vg` and `gqa`, how many of the most frequent classes to keep. 0 keeps all.
        predicates: The same, for predicates.
        val_images: How many training scenes to use for validation. The default depends on `format`.
        skip_oversized: Whether to skip and log scenes with too many boxes or relations.
        overwrite: Whether to replace an existing dataset.
    """
    if format not in READERS:
        raise SggError(f"unknown format {format!r}; choose from {', '.join(READERS)}")
    options = {k: v for k, v in (("objects", objects), ("predicates", predicates)) if v is not None}
    for option in options.keys() - inspect.signature(READERS[format]).parameters:
        raise SggError(f"--{option} would be ignored: {format} lists its own classes")
    if min([val_images or 0, *options.values()]) < 0:
        raise SggError("a number of classes or images cannot be negative")
    folder = Path(out).expanduser()
    _replaceable(folder, overwrite)

    files = Source(*(Path(path).expanduser() for path in (source, images) if path is not None))
    annotations = READERS[format](files, **options)
    busy = f"{folder}: another process is writing this dataset"
    with exclusive(folder / ".lock", busy), writing_to(folder), _scratch(folder) as scratch:
        old = _replaceable(folder, overwrite)
        scenes = checked_scenes(annotations, val_images, source, skip_oversized)
        sizes = _write(scenes, scratch, folder.resolve(), files.has_photos)
        if not sizes:
            raise SggError(f"{source}: holds no scene")
        write_json(scratch / FILE_NAME, annotations.vocabulary)
        with deferred_signals():
            (folder / UNFINISHED).touch()
            for path in old:
                path.unlink()
            for path in sorted(scratch.iterdir(), reverse=True):  # vocabulary.json goes first
                replace_durably(path, folder / path.name)
            (folder / UNFINISHED).unlink()
    return sizes


def _replaceable(folder: Path, overwrite: bool) -> list[Path]:
    """Returns the old dataset's files. Raises if they may not be replaced."""
    if is_run(folder):
        raise SggError(f"{folder}: is a run, whose vocabulary would be lost; use another --out")
    old = [path for name in _DATASET_FILES if (path := folder / name).exists()]
    if old and not overwrite and not (folder / UNFINISHED).exists():
        raise SggError(f"{old[0]}: already exists; pass --overwrite to replace the dataset")
    return old


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """Yields an empty scratch folder, and first removes any that a killed conversion left."""
    scratch = folder / ".partial"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch)


def checked_scenes(
    annotations: Annotations, val_images: int | None, source: object, skip_oversized: bool = False
) -> Iterator[tuple[str, SceneRecord, Scene]]:
    """Checks each scene, and yields its split, its record and its arrays.

    The first `val_images` training scenes that have a relation become the validation split. If the
    source has a validation split and no test split, that becomes the test split.
    """
    wanted = annotations.val_images if val_images is None else val_images
    left, testing, seen = wanted, set(), set()
    for split, given in annotations.scenes:
        place = f"{source}: image {given.image_id!r}"
        try:
            check_limit(given.boxes, MAX_BOXES, "boxes")
            check_limit(given.relations, MAX_RELATIONS, "relations")
        except SggError as error:
            if not skip_oversized:
                raise SggError(f"{place}: {error}; --skip-oversized leaves it out") from None
            _log.warning("left out image %r of %s: %s", given.image_id, split, error)
            continue
        with located(place):
            record = parse_record(msgspec.structs.asdict(given), SceneRecord)
            scene = record.scene(annotations.vocabulary)
        if wanted and split != "train" and not annotations.has_test:
            testing.add(split)
            split = "test"
        elif left and split == "train" and record.relations:
            left, split = left - 1, "val"
        if len(testing) > 1:
            raise SggError(f"--val-images would be ignored: {source} has a validation split")
        if (key := (split, str(record.image_id))) in seen:
            raise SggError(f"{place}: appears a second time in the {split} split")
        seen.add(key)
        yield split, record, scene
    if left:
        raise SggError(f"{source}: has too few training scenes to hold out {wanted:,}")


def _write(
    scenes: Iterator[tuple[str, SceneRecord, Scene]], scratch: Path, folder: Path, has_photos: bool
) -> dict[str, SplitSize]:
    files: dict[str, IO[bytes]] = {}
    counts: dict[str, Counter[str]] = {split: Counter() for split in SPLITS}
    without_photo = 0
    with ExitStack() as stack:
        for split, record, _ in tqdm(scenes, "convert", unit="scene", disable=None):
            if split not in files:
                files[split] = stack.enter_context((scratch / f"{split}.jsonl").open("wb"))
            if record.file:
                record.file = Path(os.path.relpath(record.file, folder)).as_posix()
            without_photo += not record.file
            files[split].write(msgspec.json.encode(record) + b"\n")
            counts[split].update(scenes=1, boxes=len(record.boxes), relations=len(record.relations))
    if without_photo:
        cause = "have no photo" if has_photos else "have no photo, as none was found (see --images)"
        _log.warning("%d scenes %s, so they can only get layout features", without_photo, cause)
    return {split: SplitSize(**count) for split, count in counts.items() if count}
