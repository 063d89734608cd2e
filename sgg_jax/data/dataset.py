"""Reads and checks dataset folders, which have one JSON line per scene."""

import logging
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from jaxtyping import Float, Int

from sgg_jax._internal.files import converted, read_json_lines
from sgg_jax._internal.outputs import write_json
from sgg_jax.data.frames import Sample, check_annotated_frame
from sgg_jax.data.scenes import ImageId, Scene
from sgg_jax.data.vocabulary import FILE_NAME, ClassIndex, Vocabulary, read_vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.ops.boxes import Boxes, extent

_log = logging.getLogger(__name__)
SPLITS = ("train", "val", "test")
UNFINISHED = ".unfinished"  # a marker file that exists while `sgg convert` moves files in
MAX_BOXES, MAX_RELATIONS = 300, 100_000
_MOST_CLIPPED = 0.1  # of a box's side; so small that the clipped box still matches the original

Coordinate = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
Box = tuple[Coordinate, Coordinate, Coordinate, Coordinate]
Side = Annotated[float, msgspec.Meta(ge=1, le=1e9)]
BoxIndex = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]


def check_limit(items: Sized, limit: int, kind: str) -> None:
    if len(items) > limit:
        raise SggError(f"{len(items):,} {kind}; the limit is {limit:,} an image")


def _within_border(boxes: Boxes, width: float, height: float) -> Boxes:
    """Clips edges that are just past the border. Edges far past it are kept as they are."""
    clipped = boxes.clip(0, (width, height) * 2)
    is_near = np.abs(boxes - clipped) <= _MOST_CLIPPED * np.tile(extent(boxes), 2)
    return np.where(is_near, clipped, boxes)


class ObjectsRecord(msgspec.Struct, gc=False):
    """The fields that a line of annotations and a line of predictions share."""

    image_id: ImageId
    boxes: list[Box]
    labels: list[str]

    def check_one_a_box(self, **lists: Sequence[Any] | None) -> None:
        for key, values in lists.items():
            if values is not None and len(values) != len(self.boxes):
                raise SggError(f"{len(self.boxes)} boxes but {len(values)} {key}")

    def arrays(
        self, index: ClassIndex
    ) -> tuple[Float[np.ndarray, "objects 4"], Int[np.ndarray, " objects"]]:
        self.check_one_a_box(labels=self.labels)
        labels = np.array([index[name] for name in self.labels], np.int32)
        return np.array(self.boxes, np.float32).reshape(-1, 4), labels

    def checked_arrays(
        self, vocabulary: Vocabulary, width: float, height: float
    ) -> tuple[Float[np.ndarray, "objects 4"], Int[np.ndarray, " objects"]]:
        """Returns the boxes and labels, after the checks and clipping that model input needs."""
        check_limit(self.boxes, MAX_BOXES, "boxes")
        if self.boxes and max(map(max, self.boxes)) < 1.5 and min(width, height) > 2:
            raise SggError("the boxes look normalised to [0, 1]; give them in pixels")
        past_border = []
        for number, (x1, y1, x2, y2) in enumerate(self.boxes):
            if x2 < x1 or y2 < y1:
                raise SggError(
                    f"box {number}, {[x1, y1, x2, y2]}, is inverted; boxes are x1, y1, x2, y2, "
                    "with no width or height"
                )
            if x1 < 0 or y1 < 0 or x2 > width or y2 > height:
                past_border.append(number)
        boxes, labels = self.arrays(vocabulary.object_index)
        if past_border:
            boxes[past_border] = _within_border(boxes[past_border], width, height)
        return boxes, labels

    def indexed(self, rows: Sequence[Any], index: ClassIndex) -> Int[np.ndarray, "rows 3"]:
        """Turns rows that start with [subject, "predicate", object] into indices."""
        flat = [value for row in rows for value in (row[0], index[row[1]], row[2])]
        triples = np.array(flat, np.int32).reshape(-1, 3)
        if len(rows) and triples[:, ::2].max() >= len(self.boxes):
            row = rows[int(triples[:, ::2].max(axis=1).argmax())]
            raise SggError(
                f"{list(row)} points past the {len(self.boxes)} boxes, which count from 0"
            )
        return triples


class SceneRecord(ObjectsRecord, gc=False, omit_defaults=True):
    width: Side
    height: Side
    relations: list[tuple[BoxIndex, str, BoxIndex]]
    file: str | None = None

    def scene(self, vocabulary: Vocabulary) -> Scene:
        boxes, labels = self.checked_arrays(vocabulary, self.width, self.height)
        check_limit(self.relations, MAX_RELATIONS, "relations")
        relations = self.indexed(self.relations, vocabulary.predicate_index)
        if "\0" in (file := self.file or ""):
            raise SggError(f"{file!r} cannot be the name of a file")
        # An id of over 64 bits, such as a UUID given as a number, is kept as text.
        too_long = isinstance(self.image_id, int) and not -(2**63) <= self.image_id < 2**64
        image_id = str(self.image_id) if too_long else self.image_id
        return Scene(image_id, self.width, self.height, boxes, labels, relations, file)


def read_records[Record: ObjectsRecord](
    path: Path, kind: type[Record]
) -> Iterator[tuple[str, Record]]:
    """Yields `FILE:LINE` and the record of each image. The ids 17 and "17" are the same."""
    seen: set[str] = set()
    for place, record in read_json_lines(path, kind):
        if str(record.image_id) in seen:
            raise SggError(f"{place}: image {record.image_id!r} appears a second time")
        seen.add(str(record.image_id))
        yield place, record


def read_scenes(path: Path, vocabulary: Vocabulary) -> Iterator[Scene]:
    """Yields a file's scenes. After the last, raises if the boxes seem to be in another frame."""
    sample = Sample[Scene]()
    for place, record in read_records(path, SceneRecord):
        with located(place):
            scene = record.scene(vocabulary)
        if sample.takes_next():
            sample.items.append(scene)
        yield scene
    with located(path):
        check_annotated_frame(sample.items)


def parse_record[Parsed](record: Mapping[str, Any], kind: type[Parsed]) -> Parsed:
    """Checks a dictionary and converts it to `kind`. Its values may be arrays and paths."""
    fields = msgspec.to_builtins(dict(record), enc_hook=_plain)
    return converted(fields, kind, "not a scene")


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value.tolist()


def names_found(paths: Iterable[Path]) -> Vocabulary:
    return names_in(record for path in paths for _, record in read_json_lines(path, SceneRecord))


def names_in(records: Iterable[SceneRecord]) -> Vocabulary:
    """Returns the classes that occur, and warns of two that look like one."""
    objects: set[str] = set()
    predicates: set[str] = set()
    for record in records:
        objects.update(record.labels)
        predicates.update(predicate for _, predicate, _ in record.relations)
    found = Vocabulary((), ()).extended(objects, predicates)
    for names in (found.objects, found.predicates):
        spellings: dict[str, str] = {}
        for name in names:
            plain = unicodedata.normalize("NFKC", name).casefold().strip(" .")
            if (first := spellings.setdefault(plain, name)) != name:
                _log.warning(
                    "%r and %r count as two classes; if they are one, spell them alike", first, name
                )
                break
    return found


@dataclass(frozen=True)
class Dataset:
    vocabulary: Vocabulary
    splits: Mapping[str, Sequence[Scene]]


def read_dataset(folder: Path) -> Dataset:
    if not folder.is_dir():
        raise SggError(f"{folder}: no such dataset folder")
    if (folder / UNFINISHED).exists():
        raise SggError(f"{folder}: is unfinished; run the same `sgg convert` to finish it")
    files: dict[str, Path] = {}
    for split in SPLITS:
        found = [p for end in ("jsonl", "jsonl.gz") if (p := folder / f"{split}.{end}").exists()]
        if len(found) > 1:
            raise SggError(f"{folder}: both {found[0].name} and {found[1].name} exist; keep one")
        files.update((split, path) for path in found)
    if not files:
        raise SggError(f"{folder}: holds no train, val or test file (.jsonl or .jsonl.gz)")
    listed = folder / FILE_NAME
    vocabulary = read_vocabulary(listed) if listed.exists() else names_found(files.values())
    splits = {split: list(read_scenes(path, vocabulary)) for split, path in files.items()}
    return Dataset(vocabulary, splits)


def write_dataset(
    folder: Path, vocabulary: Vocabulary, splits: Mapping[str, Iterable[Scene]]
) -> None:
    def line(scene: Scene) -> bytes:
        labels = [vocabulary.objects[label - 1] for label in scene.labels]
        relations = [(s, vocabulary.predicates[p - 1], o) for s, p, o in scene.relations.tolist()]
        objects, size = (scene.image_id, scene.boxes.tolist(), labels), (scene.width, scene.height)
        return msgspec.json.encode(SceneRecord(*objects, *size, relations, scene.file or None))

    write_json(folder / FILE_NAME, vocabulary)
    for name, scenes in splits.items():
        (folder / f"{name}.jsonl").write_bytes(b"\n".join(map(line, scenes)))
