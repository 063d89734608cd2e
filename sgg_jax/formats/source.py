"""The input (`Source`) and the output (`Annotations`) of every format's reader."""

import filecmp
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from sgg_jax.data.dataset import SceneRecord, Side, names_in
from sgg_jax.data.photo_files import walk_files
from sgg_jax.data.photos import SUFFIXES, displayed_size
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError


class PhotoSize(msgspec.Struct):
    width: Side
    height: Side


class Annotations(NamedTuple):
    vocabulary: Vocabulary
    scenes: Iterable[tuple[str, SceneRecord]]  # each with its split; `file` is an absolute path
    val_images: int = 0  # the default number of training scenes to use for validation
    has_test: bool = False  # if so, held-out scenes join any validation split of its own


class Source:
    """Finds a download's files by name, in any of its subfolders."""

    def __init__(self, *folders: Path) -> None:
        """The first may be a file instead, whose own folder is then searched for the rest."""
        self.file = folders[0] if folders[0].is_file() else None
        folders = (folders[0].parent, *folders[1:]) if self.file else folders
        self._folder = folders[0]
        self._paths: dict[str, list[str]] = defaultdict(list)
        for folder in folders:
            if not folder.is_dir():
                raise SggError(f"{folder}: no such folder")
        for parent, name in walk_files(*(folder.resolve() for folder in folders)):
            self._paths[name].append(f"{parent}/{name}")
        self.has_photos = any(name.lower().endswith(SUFFIXES) for name in self._paths)

    def every(self, suffix: str) -> list[Path]:
        names = (name for name in self._paths if name.lower().endswith(suffix) and name[0] != ".")
        return sorted(Path(path) for name in names for path in self._paths[name])

    def find(self, name: str, near: Path | None = None) -> Path | None:
        """Returns the file whose path ends in `name`, or None. Files under `near` are preferred."""
        name = name.replace("\\", "/")
        found = self._paths.get(name.rpartition("/")[2], [])
        found = [path for path in found if path.endswith(f"/{name}")] or found
        found = [path for path in found if near and Path(path).is_relative_to(near)] or found
        return one_file(found, name) if found else None

    def require(self, *names: str) -> Path:
        """Returns the file for the first of `names` that exists. Raises if none does."""
        for name in names:
            if path := self.find(name):
                return path
        raise SggError(f"{self._folder}: holds no {' or '.join(names)}")

    def photo(self, name: str, near: Path | None = None) -> str | None:
        path = self.find(name, near)
        return str(path) if path else None


def one_file(paths: Sequence[str | Path], meant: str) -> Path:
    """Returns the first path. Raises if any other file has different bytes."""
    for other in paths[1:]:
        if not filecmp.cmp(paths[0], other, shallow=False):
            raise SggError(f"{paths[0]} and {other} differ, so {meant} is ambiguous; keep one")
    return Path(paths[0])


def true_size(photo: str | None, listed: tuple[float, float]) -> tuple[float, float]:
    """Returns the photo's size, or `listed` if there is no photo. Some listed sizes are wrong."""
    return displayed_size(Path(photo)) if photo else listed


def class_name(names: Sequence[str], index: int) -> str:
    if not 0 <= index < len(names):
        raise SggError(f"uses class {index}, but {len(names)} are listed")
    return names[index]


def with_found_names(scenes: Sequence[tuple[str, SceneRecord]]) -> Annotations:
    """Returns the annotations of a format that does not list its classes."""
    has_test = any(split == "test" for split, _ in scenes)
    return Annotations(names_in(record for _, record in scenes), scenes, 0, has_test)
