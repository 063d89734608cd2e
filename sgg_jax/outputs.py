"""Writing files whole or not at all, by one process, and never over what took work to make."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from sgg_jax.errors import SggError
from sgg_jax.files import read_lines

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_KEPT_NAMES = "vocabulary.json", "statistics.npz", "extractor.safetensors"


def check_outputs(
    outputs: Iterable[str | Path | None], inputs: Iterable[str | Path | None]
) -> None:
    """Results may replace earlier results, but no input, and no part of a dataset, store or run."""
    taken = {Path(path).expanduser().resolve(): "an input" for path in inputs if path}
    for output in filter(None, outputs):
        path = Path(output).expanduser().resolve()
        if use := taken.get(path) or _stored_at(path):
            raise SggError(f"{output} is also {use}, and would be overwritten")
        taken[path] = "another output"


def is_run(folder: Path) -> bool:
    return (folder / "config.json").exists() and (folder / "checkpoints").exists()


def _stored_at(path: Path) -> str | None:
    if not path.is_file():
        return "a folder" if path.is_dir() else None
    for run in filter(is_run, path.parents):
        if path.relative_to(run).parts[0] in ("config.json", "checkpoints", "tensorboard"):
            return "part of a run"
    if path.name in _KEPT_NAMES:
        return "part of a dataset or run"
    with path.open("rb") as file:
        if file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
            return "an HDF5 file"
    with suppress(SggError, StopIteration):
        _, line = next(read_lines(path))
        if '"relations"' in line and '"boxes"' in line and '"triples"' not in line:
            return "a file of annotations"
    return None


def readable_size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def check_room(path: Path, needed: float) -> None:
    disk = shutil.disk_usage(path.parent)
    if disk.total and needed > disk.free:  # some network file systems report only zeros
        wanted, free = readable_size(needed), readable_size(disk.free)
        raise SggError(f"{path}: needs {wanted}, but its disk has {free} free")


def replace_durably(scratch: Path, target: Path) -> None:
    """The data reaches the disk before its name does, or a power cut could leave an empty file."""
    with scratch.open("r+b") as file:
        os.fsync(file.fileno())
    scratch.replace(target)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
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


def write_json(path: Path, value: object) -> None:
    with written_whole(path) as scratch:
        scratch.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


@contextmanager
def exclusive(lock: Path, busy: str) -> Iterator[None]:
    """Fails with `busy` if another process is inside. A killed one's lock ends with it."""
    import filelock  # slow to import

    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise SggError(busy) from None
    with held:
        try:
            yield
        finally:
            with suppress(PermissionError):  # Windows keeps an open file
                lock.unlink(missing_ok=True)
