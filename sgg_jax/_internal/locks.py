"""Lets one process at a time write a dataset, a store or a run, on any file system."""

import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from sgg_jax.errors import SggError

_log = logging.getLogger(__name__)
_LEASE_SECONDS = 60.0  # no less than the time for which NFS caches a file's attributes


def has_file_locks(folder: Path) -> bool:
    """Whether `flock` works in the folder. It often does not on Lustre and NFS."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


@contextmanager
def exclusive(lock: Path, busy: str) -> Iterator[None]:
    """Holds the lock, or raises the message `busy` if another live process holds it."""
    import filelock  # slow to import

    lock.parent.mkdir(parents=True, exist_ok=True)
    held: AbstractContextManager[object]
    try:
        if has_file_locks(lock.parent):
            held, left_behind = filelock.FileLock(lock).acquire(blocking=False), [lock]
        else:
            # A live holder keeps renewing the lease, so an unchanged one is from a killed process.
            lease = lock.with_name(f"{lock.name}.lease")
            if lease.exists():
                _log.info("waiting up to %.0f s to see if %s is in use", _LEASE_SECONDS, lease)
            waiting = filelock.SoftFileLease(lease, lease_duration=_LEASE_SECONDS)
            held, left_behind = waiting.acquire(timeout=1.2 * _LEASE_SECONDS), []
    except filelock.Timeout:
        raise SggError(busy) from None
    with held:
        try:
            yield
        finally:
            for file in left_behind:
                with suppress(PermissionError):  # Windows cannot delete an open file
                    file.unlink(missing_ok=True)
