"""Writes files atomically: completely or not at all."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from sgg_jax.errors import SggError


def readable_size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def check_room(path: Path, needed: float) -> None:
    disk = shutil.disk_usage(path.parent)
    if disk.total and needed > disk.free:  # some network file systems report only zeros
        wanted, free = readable_size(needed), readable_size(disk.free)
        raise SggError(f"{path}: needs {wanted}, but its disk has {free} free")


def replace_durably(scratch: Path, target: Path) -> None:
    """Syncs `scratch` to disk and then renames it, so a power cut cannot leave an empty file."""
    with scratch.open("r+b") as file:
        os.fsync(file.fileno())
    scratch.replace(target)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Adds `path` to an `OSError` that names no file, such as the one for a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` once the block succeeds."""
    path = path.expanduser()
    if path.exists() and not path.is_file():  # a pipe or /dev/null
        yield path
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".partial-{secrets.token_hex(4)}-{path.name}")
    try:
        with writing_to(path):
            yield scratch
            replace_durably(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder, which becomes `path` once the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as parent,
        writing_to(path),
    ):
        yield (scratch := Path(parent, "new"))
        scratch.replace(path)


def write_json(path: Path, value: object) -> None:
    with written_whole(path) as scratch:
        scratch.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def write_arrays(path: Path, arrays: Mapping[str, Any], compressed: bool = True) -> None:
    import numpy as np  # slow to import

    with written_whole(path) as scratch:
        (np.savez_compressed if compressed else np.savez)(scratch, **arrays)
