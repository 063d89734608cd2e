"""The error type for users, and helpers that build its messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_MESSAGE = 4000


class SggError(Exception):
    """A problem with a file, a config or a run. Commands print it as one line."""

    def __init__(self, message: str) -> None:
        # A message may quote a user's value of any length. The start and the end are kept.
        super().__init__(shortened(message, _LONGEST_MESSAGE))


def shortened(text: str, length: int) -> str:
    """Returns the text without its middle, if it is longer than `length`."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-length // 2 + 1 :]}"


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Turns a failed import of an optional dependency into an error that names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SggError(
            f"{purpose} needs {error.name}; install sgg-jax with its `{extra}` extra"
        ) from None


@contextmanager
def located(place: object) -> Iterator[None]:
    """Prefixes errors raised inside with the file, or file and line, that caused them."""
    try:
        yield
    except SggError as error:
        raise SggError(f"{place}: {error}") from None


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Turns running out of memory, in Python or on a device, into an error with that advice."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:  # XLA raises the last two
        cause = str(error).partition("\n")[0]
        if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", cause):
            raise SggError(f"out of memory ({cause[:200] or 'in Python'}). {advice}") from error
        raise
