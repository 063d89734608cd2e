"""Finds damage in a checkpoint's files. Orbax alone would load a flipped bit unnoticed."""

import logging
import tempfile
import zlib
from pathlib import Path

import msgspec

from sgg_jax._internal.files import read_json
from sgg_jax._internal.older_formats import checkpoint_is_unchecked
from sgg_jax._internal.outputs import write_json
from sgg_jax.errors import SggError

_log = logging.getLogger(__name__)
_FILE = "checksums.json"


class _Sums(msgspec.Struct):
    best_step: int
    crc32: dict[str, int]  # by path within the checkpoint


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def _crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return value


def write_checksums(checkpoint: Path, best_step: int) -> None:
    files = (path for path in checkpoint.glob("*/**/*") if path.is_file())
    sums = {path.relative_to(checkpoint).as_posix(): _crc32(path) for path in files}
    write_json(checkpoint / _FILE, _Sums(best_step, sums))


def add_file(checkpoint: Path, name: str, value: object, best_step: int) -> None:
    """Adds a JSON file to a saved checkpoint. It is ignored until the checksums list it."""
    sums = read_json(checkpoint / _FILE, _Sums).crc32
    write_json(checkpoint / name, value)
    write_json(checkpoint / _FILE, _Sums(best_step, sums | {name: _crc32(checkpoint / name)}))


def has_file(checkpoint: Path, name: str) -> bool:
    return (checkpoint / _FILE).exists() and name in read_json(checkpoint / _FILE, _Sums).crc32


def verify(checkpoint: Path, item: str = "") -> int:
    """Checks one item or all, and returns the step that was best when they were saved."""
    if not checkpoint.is_dir():
        raise SggError(f"{checkpoint}: is missing")
    folder, step = checkpoint.parent, int(checkpoint.name)
    if checkpoint_is_unchecked(folder / str(s) / _FILE for s in saved_steps(folder) if s <= step):
        return step
    sums = read_json(checkpoint / _FILE, _Sums)
    for name, expected in sums.crc32.items():
        path = checkpoint / name
        if name.startswith(item) and not (path.is_file() and _crc32(path) == expected):
            raise SggError(f"{path}: is damaged or missing")
    return sums.best_step


def set_aside_damaged(folder: Path) -> None:
    """Moves away checkpoints newer than the last intact one. Raises if all are damaged."""
    faults: dict[int, SggError] = {}
    for step in reversed(saved_steps(folder)):
        try:
            if (best := verify(folder / str(step))) != step:
                verify(folder / str(best), "variables")
        except SggError as fault:
            faults[step] = fault
            continue
        for damaged, cause in faults.items():
            aside = tempfile.mkdtemp(prefix="damaged-", dir=folder.parent)
            (folder / str(damaged)).rename(Path(aside, str(damaged)))
            _log.warning("%s; going back to step %d, with the newer one in %s", cause, step, aside)
        return
    if faults:
        raise SggError(
            f"{faults[max(faults)]}, and no earlier checkpoint can take its place; restore it "
            "from a copy, or use another --workdir"
        )
