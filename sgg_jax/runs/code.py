"""The user's own code in a run: the copy that the run keeps, and whether it may be run."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

import platformdirs

from sgg_jax._internal.outputs import written_whole
from sgg_jax.config import plugins
from sgg_jax.errors import SggError

_log = logging.getLogger(__name__)


def keep_code(reference: str, source: bytes, copy: Path) -> None:
    """Saves the source in a run, and notes that this user has trained with it."""
    with written_whole(copy) as scratch:
        scratch.write_bytes(source)
    # With a read-only home folder, loading asks for --trust-code.
    with suppress(OSError):
        note = _trust_note(reference, copy)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def check_trusted(reference: str, copy: Path, trusted: bool) -> None:
    """Raises unless the code is `trusted`, or this user has trained with it."""
    if not trusted and not _trust_note(reference, copy).exists():
        kept = f"Read {copy}. " if copy.exists() else ""
        raise SggError(
            f"{copy.parent}: loading it would run the code {reference!r}, and nothing shows that "
            f"you trained it here. {kept}If you trust it, pass --trust-code (in Python, "
            "trust_code=True), or name the code with --fusion"
        )


def code_to_run(reference: str, copy: Path, trusted: bool) -> str:
    """Returns a reference to the code that a run trained with, if this user may run it.

    That is the original while it is unchanged, since it may read files beside it. Otherwise it is
    the run's copy.
    """
    check_trusted(reference, copy, trusted)
    if not copy.exists() or not plugins.can_run_as_file(reference):
        return reference
    current = plugins.source_of(reference)
    if current == copy.read_bytes():
        return reference
    if current:
        _log.warning("%s has changed since training; using the copy in %s", reference, copy)
    return f"{copy}:{reference.rpartition(':')[2]}"


def _trust_note(reference: str, copy: Path) -> Path:
    """Returns the file, outside any run, that says that this user trained with this very code."""
    source = copy.read_bytes() if copy.exists() else b""
    digest = hashlib.sha256(hashlib.sha256(source).digest() + reference.encode()).hexdigest()
    return platformdirs.user_state_path("sgg-jax") / "trusted-code" / digest
