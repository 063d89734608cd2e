"""Lets Ctrl-C and SIGTERM wait until the work is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sgg_jax.errors import SggError


class _Terminated(BaseException):
    pass


@contextmanager
def _handled(handler: Callable[[int, object], None], *numbers: int) -> Iterator[None]:
    """Installs `handler` during the block, on the main thread only. Ignored signals are skipped."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, handler)
        for number in numbers
        if on_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals received so far, and delivers the first when the block ends.

    A second Ctrl-C is delivered at once. A second SIGTERM is not, as a scheduler and a launcher
    may each send one.
    """
    received: list[int] = []

    def defer(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with _handled(defer, signal.SIGINT, signal.SIGTERM):
        yield received
    if received:
        signal.raise_signal(received[0])
        # Reached only if the caller's own handler returned. The work is still unfinished.
        raise SggError(
            f"stopped by {signal.Signals(received[0]).name}; run the same call to resume"
        )


@contextmanager
def tidy_termination() -> Iterator[None]:
    """Makes SIGTERM unwind the stack as Ctrl-C does, so that scratch files are removed."""

    def unwind(*_: object) -> None:
        raise _Terminated

    try:
        with _handled(unwind, signal.SIGTERM):
            yield
    except _Terminated:
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM) from None  # PID 1 in a container survives it
