"""Finds and reads a user's feature files: one .npz per image, or bottom-up attention's TSV."""

import base64
import binascii
import codecs
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from sgg_jax._internal.files import MAX_LINE_BYTES
from sgg_jax.data.scenes import Scene
from sgg_jax.errors import SggError, located

# Maps each name that an array may have in a file to our name for it.
_KEYS = {
    **dict.fromkeys(("roi", "x", "features"), "roi"),
    **dict.fromkeys(("boxes", "bbox"), "boxes"),
    **dict.fromkeys(("width", "image_w"), "width"),
    **dict.fromkeys(("height", "image_h"), "height"),
    **{key: key for key in ("union", "logits", "labels", "scores")},
}
# The columns of id, width, height, count, boxes and features. The second layout is LXMERT's.
_COLUMNS = {6: (0, 1, 2, 3, 4, 5), 10: (0, 2, 1, 7, 8, 9)}


class NpzFile(NamedTuple):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def read(self, wanted: Collection[str] = tuple(_KEYS.values())) -> dict[str, Any]:
        """Returns those of the `wanted` arrays that the file has. Nothing is unpickled."""
        with self.path.open("rb") as file:
            try:
                stored = np.load(file, allow_pickle=False)
                names = sorted(stored.files, key=lambda name: _KEYS.get(name) == name)
                return {_KEYS[name]: stored[name] for name in names if _KEYS.get(name) in wanted}
            except Exception as error:  # zipfile and NumPy raise many kinds
                raise SggError(f"not an .npz file of plain arrays, or cut off ({error})") from None

    def unread_keys(self) -> list[str]:
        with np.load(self.path, allow_pickle=False) as stored:
            return [name for name in stored.files if name not in _KEYS]


class TsvLine(NamedTuple):
    path: Path
    number: int
    offset: int
    about: dict[str, Any]  # its boxes, width and height

    def __str__(self) -> str:
        return f"{self.path}:{self.number}"

    def read(self, wanted: Collection[str] = ("roi",)) -> dict[str, Any]:
        if "roi" not in wanted:
            return self.about
        with self.path.open("rb") as file:
            file.seek(self.offset)
            features = _fields(file.readline())[-1]
        return self.about | {"roi": _decoded(features, len(self.about["boxes"]), "features")}


FeatureFile = NpzFile | TsvLine


def find_features(source: Path, scenes: Sequence[tuple[str, Scene]]) -> list[FeatureFile | None]:
    """Returns the file, or line of a file, for each scene of each split.

    It is found by the image's id, or else by its photo's name. A scene with no box needs none.
    """
    if not source.exists():
        raise SggError(f"{source}: no such file or folder")
    if source.is_file() and source.suffix == ".npz":
        raise SggError(f"{source}: give the folder, with one IMAGE_ID.npz for each image")
    tables = sorted(source.glob("[!.]*.tsv*")) if source.is_dir() else [source]
    has_npz = source.is_dir() and any(source.rglob("*.npz"))
    lines = {} if has_npz else _lines(tables, {n for _, scene in scenes for n in _names(scene)})

    def find(split: str, scene: Scene) -> FeatureFile | None:
        for name in _names(scene):
            if not has_npz and name in lines:
                return lines[name]
            for path in (source / split / f"{name}.npz", source / f"{name}.npz") * has_npz:
                if path.is_file():
                    return NpzFile(path)
        return None

    found = [find(*pair) for pair in scenes]
    missing = [s for (_, s), file in zip(scenes, found, strict=True) if not file and len(s.boxes)]
    if missing:
        ids = ", ".join(repr(scene.image_id) for scene in missing[:5])
        expected = "line" if tables and not has_npz else "file IMAGE_ID.npz"
        raise SggError(f"{source}: has no {expected} for {len(missing):,} images, such as {ids}")
    owners: dict[str, tuple[str, Scene]] = {}
    for (split, scene), file in zip(scenes, found, strict=True):
        first_split, first = owners.setdefault(str(file), (split, scene))
        if file and first is not scene:
            raise SggError(
                f"{file}: would serve both image {first.image_id!r} of {first_split} and image "
                f"{scene.image_id!r} of {split}. Name each by its id, in a subfolder for its split"
            )
    return found


def _names(scene: Scene) -> list[str]:
    photo = PurePosixPath(scene.file.replace("\\", "/")).stem
    return [str(scene.image_id), *[photo] * bool(photo)]


def _lines(tables: Sequence[Path], wanted: Collection[str]) -> dict[str, TsvLine]:
    found: dict[str, TsvLine] = {}
    for path in tables:
        for name, line in tqdm(_index(path, wanted), path.name, leave=False, disable=None):
            first = found.setdefault(name, line)
            if not np.array_equal(first.about["boxes"], line.about["boxes"]):
                raise SggError(f"{line}: image {name!r} has other boxes in {first}")
    return found


def _index(path: Path, wanted: Collection[str]) -> Iterator[tuple[str, TsvLine]]:
    with path.open("rb", buffering=1 << 20) as file:
        offset = 0
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
            if line.strip():
                with located(f"{path}:{number}"):
                    image_id, width, height, count, boxes, _ = _fields(line)
                    if (name := image_id.decode(errors="replace")) in wanted:
                        about = _about(width, height, count, boxes)
                        yield name, TsvLine(path, number, offset, about)
            offset += len(line)


def _fields(line: bytes) -> list[bytes]:
    fields = line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").split(b"\t")
    if len(fields) not in _COLUMNS:
        raise SggError(
            f"has {len(fields)} columns, or is cut off. Bottom-up attention's are image_id, "
            "image_w, image_h, num_boxes, boxes and features, with tabs between"
        )
    return [fields[column] for column in _COLUMNS[len(fields)]]


def _about(width: bytes, height: bytes, count: bytes, boxes: bytes) -> dict[str, Any]:
    try:
        size, rows = (float(width), float(height)), int(count)
    except ValueError:
        raise SggError("its width, height and number of boxes must be numbers") from None
    return {"width": size[0], "height": size[1], "boxes": _decoded(boxes, rows, "boxes")}


def _decoded(field: bytes, rows: int, name: str) -> np.ndarray:
    """Decodes base64 into rows of float32. Accepts b'…' too, which Python 3's csv module writes."""
    text = field[2:-1] if field.startswith(b"b'") else field
    try:
        values = np.frombuffer(base64.b64decode(text, validate=True), "<f4")
        return values.reshape(rows, -1) if rows or len(values) else values
    except binascii.Error, ValueError:
        raise SggError(f"its {name} are not {rows} rows of float32 in base64") from None
