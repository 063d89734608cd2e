"""Finds the photos among a user's files and folders."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from sgg_jax.data.photos import SUFFIXES, UNREAD_SUFFIXES

_log = logging.getLogger(__name__)
PICTURE_SUFFIX = ".graph.png"


def find_photos(places: Iterable[str | Path]) -> tuple[list[Path], list[str]]:
    """Returns each photo once, and a message for each folder or name that cannot be used.

    Photos in unsupported formats are included, so that each later gets its own error.
    """
    found: dict[Path, Path] = {}
    faults: list[str] = []
    for place in (Path(place).expanduser() for place in places):
        if not place.exists():
            faults.append(f"{place}: no such file")
            continue
        paths = _photos_in(place, faults) if place.is_dir() else [place]
        if not paths:
            faults.append(f"{place}: holds no photo")
        for path in paths:
            name = str(path).encode(errors="replace").decode()
            if name == str(path):
                found.setdefault(full_path(path), path)
            else:  # JSON could not hold it
                faults.append(f"{name}: its name is not UTF-8 text; rename it")
    return list(found.values()), faults


def full_path(path: Path) -> Path:
    """Returns the absolute path. Links to folders are resolved, but a link to a file is not."""
    return Path(os.path.realpath(path.parent), path.name)


def photo_ids(paths: Sequence[Path]) -> dict[Path, str]:
    """Returns each photo's name without the suffix, or its path if another has the same name."""
    counts = Counter(path.stem for path in paths)
    return {path: path.stem if counts[path.stem] == 1 else path.as_posix() for path in paths}


def walk_files(
    *folders: Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[str, str]]:
    """Yields each file's folder and name. Follows links, but visits each folder only once."""
    visited: set[str] = set()
    walks = (os.walk(folder, onerror=on_error, followlinks=True) for folder in folders)
    for parent, children, names in chain.from_iterable(walks):
        if (real := os.path.realpath(parent)) in visited:
            children.clear()
            continue
        visited.add(real)
        children.sort()
        yield from ((parent, name) for name in names)


def _photos_in(folder: Path, faults: list[str]) -> list[Path]:
    """Returns the photos under a folder, without hidden files and pictures of graphs."""
    every = walk_files(folder, on_error=lambda e: faults.append(f"{e.filename}: {e.strerror}"))
    files = sorted(
        Path(parent, name)
        for parent, name in every
        if name[0] != "." and not name.lower().endswith(PICTURE_SUFFIX)
    )
    photos = {path for path in files if path.suffix.lower() in SUFFIXES}
    # A camera often saves a raw file beside the JPEG of the same photo.
    stems = {path.with_suffix("") for path in photos}
    unread = (path for path in files if path.suffix.lower() in UNREAD_SUFFIXES)
    photos.update(path for path in unread if path.with_suffix("") not in stems)
    if others := Counter(path.suffix or "no suffix" for path in files if path not in photos):
        kinds = ", ".join(f"{suffix} ({count:,})" for suffix, count in others.most_common(10))
        _log.info("%s: skipped other files: %s", folder, kinds)
    return [path for path in files if path in photos]
