"""Reads other detectors' own files, YOLO's text files and COCO's results, as entries of boxes."""

import codecs
import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from sgg_jax._internal.files import converted, open_file, read_json, read_lines, stream_json
from sgg_jax.data.dataset import MAX_BOXES, Box
from sgg_jax.data.detections import Confidence
from sgg_jax.data.scenes import ImageId
from sgg_jax.errors import SggError, located

_log = logging.getLogger(__name__)
# COCO's 80 classes. YOLO numbers them from 0, and COCO from 1, with gaps.
_COCO = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog",
    "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella",
    "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard", "sports ball", "kite",
    "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange",
    "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant",
    "bed", "dining table", "toilet", "tv", "laptop", "mouse", "remote", "keyboard", "cell phone",
    "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors",
    "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_NAME_FILES = "classes.txt", "data.yaml"
_HOW_TO_NAME = "give --box-names: a classes.txt, a data.yaml, COCO annotations, or `coco`"
Fields = dict[str, Any]


class _Category(msgspec.Struct):
    id: int
    name: str


class _Image(msgspec.Struct):
    id: ImageId
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotations(msgspec.Struct):
    categories: list[_Category]
    images: list[_Image] = []


class _YoloData(msgspec.Struct):
    names: list[str | int] | dict[int, str | int]


class _Result(msgspec.Struct):
    image_id: ImageId
    category_id: Annotated[int, msgspec.Meta(ge=0)]
    bbox: Box
    score: Confidence = 1.0


def _class_names(source: str | Path) -> dict[int, str]:
    """Returns the names in a file, by number. In a list or a text file, the first has number 0."""
    path = Path(source).expanduser()
    if path.suffix.lower() == ".json":
        return {one.id: one.name for one in read_json(path, _Annotations).categories}
    lines = [line for _, line in read_lines(path)]
    if path.suffix.lower() not in (".yaml", ".yml"):  # a line may start with its own number
        return {n: re.sub(rf"^{n}[:,]?\s+", "", line.strip()) for n, line in enumerate(lines)}
    try:  # this loader keeps all values as text, so that a class "no" is not read as false
        loaded = yaml.load("".join(lines), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise SggError(f"{path}: not YAML ({error})") from None
    names = converted(loaded, _YoloData, str(path)).names
    return {n: str(x) for n, x in (enumerate(names) if isinstance(names, list) else names.items())}


def _named(names: Mapping[int, str], number: int, source: object) -> str:
    if not names.get(number):
        raise SggError(f"{source} has no name for class {number}")
    return names[number]


def _fields(rows: Sequence[tuple[Sequence[float], str, float]]) -> Fields:
    """Returns an entry with the boxes in their order. Of too many, the best are kept."""
    best = sorted(sorted(range(len(rows)), key=lambda n: -rows[n][2])[:MAX_BOXES])
    return {key: [rows[n][i] for n in best] for i, key in enumerate(("boxes", "labels", "scores"))}


class YoloFolder:
    """A file NAME.txt for each photo, with lines of `class x y width height [confidence]`."""

    def __init__(self, folder: Path, names: str | Path | None, photos: Sequence[Path]) -> None:
        near = (up / name for up in (folder, *folder.resolve().parents[:2]) for name in _NAME_FILES)
        self._source = names or next(filter(Path.exists, near), None)
        if self._source is None:
            raise SggError(f"{folder}: YOLO's files do not name their classes; {_HOW_TO_NAME}")
        if names is None:
            _log.info("taking the class names from %s", self._source)
        self._names = dict(enumerate(_COCO)) if names == "coco" else _class_names(self._source)
        self._files, self._photos = defaultdict(list), defaultdict(list)
        for file in sorted(folder.rglob("*.txt")):
            self._files[file.stem].append(file)
        for photo in photos:
            self._photos[photo.stem].append(photo)
        if not self._files.keys() & self._photos.keys():
            raise SggError(f"{folder}: has no .txt file with the name of one of the photos")

    def fields(self, photo: Path, size: tuple[int, int]) -> Fields:
        """Returns a photo's entry. YOLO writes no file for a photo in which it finds nothing."""
        files, alike = self._files.get(photo.stem, []), self._photos[photo.stem]
        if files and max(len(files), len(alike)) > 1:  # their folders must tell them apart
            files = [file for file in files if file.parent.name == photo.parent.name]
            if len(files) != 1 or sum(p.parent.name == photo.parent.name for p in alike) > 1:
                raise SggError(f"several photos or .txt files are named {photo.stem!r}")
        rows = []
        for place, line in read_lines(files[0]) if files else ():
            with located(place):
                rows.append(self._row(line, size))
        return _fields(rows)

    def _row(self, line: str, size: tuple[int, int]) -> tuple[list[float], str, float]:
        try:
            number, x, y, width, height, *rest = values = list(map(float, line.split()))
            [score] = rest or [1.0]
        except ValueError:
            raise SggError("expected `class x y width height`, and at most a confidence") from None
        if not (number.is_integer() and all(map(math.isfinite, values))):
            raise SggError("the class must be a whole number, and every value finite")
        if not all(-0.01 <= value <= 1.01 for value in values[1:]):
            raise SggError("the box must be in shares of the photo, and the confidence from 0 to 1")
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        box = [share * side for share, side in zip(corners, size * 2, strict=True)]
        return box, _named(self._names, int(number), self._source), score


def is_json_list(path: Path) -> bool:
    if not path.is_file():
        return False
    with open_file(path, "rb") as file:
        return file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def coco_entries(path: Path, names: str | Path | None, photos: Sequence[Path]) -> list[Fields]:
    """Returns an entry for each image of a results file.

    Annotations in `names` give each id's file. Otherwise an id is the name or number of a photo.
    """
    if names is None:
        raise SggError(f"{path}: COCO's results do not name their classes; {_HOW_TO_NAME}")
    classes = dict(zip(_COCO_IDS, _COCO, strict=True)) if names == "coco" else _class_names(names)
    rows = defaultdict(list)
    for index, one in enumerate(stream_json(path, _Result)):
        x, y, width, height = one.bbox
        with located(f"{path}: entry {index}"):
            name = _named(classes, one.category_id, names)
        rows[str(one.image_id)].append(([x, y, x + width, y + height], name, one.score))

    is_annotations = Path(names).suffix.lower() == ".json"
    listed = read_json(Path(names).expanduser(), _Annotations).images if is_annotations else []
    entries = [
        {"image_id": one.id, "file": one.file_name, "width": one.width, "height": one.height}
        for one in listed
    ]
    for stem in dict.fromkeys(photo.stem for photo in photos if not listed):
        number = stem.rpartition("_")[2].lstrip("0") or "0"  # as in COCO_val2014_000000000042
        entries.append({"image_id": stem, "key": stem if stem in rows else number})
    keys = [str(entry.pop("key", entry["image_id"])) for entry in entries]
    if rows.keys().isdisjoint(keys):
        raise SggError(
            f"{path}: no `image_id` names one of the photos; give the annotations as --box-names"
        )
    return [entry | _fields(rows[key]) for entry, key in zip(entries, keys, strict=True)]
