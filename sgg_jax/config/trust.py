"""Notes, kept outside any run or store, of the code that this user has run by choice."""

import hashlib
from contextlib import suppress
from pathlib import Path

import platformdirs


def is_trusted(reference: str, source: bytes) -> bool:
    return _note(reference, source).exists()


def trust(reference: str, source: bytes) -> None:
    """With a read-only home folder this does nothing, and loading asks for --trust-code."""
    with suppress(OSError):
        note = _note(reference, source)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def _note(reference: str, source: bytes) -> Path:
    digest = hashlib.sha256(hashlib.sha256(source).digest() + reference.encode()).hexdigest()
    return platformdirs.user_state_path("sgg-jax") / "trusted-code" / digest
