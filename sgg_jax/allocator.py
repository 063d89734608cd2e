"""A process-wide setting for the commands. Importing the library never applies it."""

import ctypes
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def reuse_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system. Call it before JAX starts.

    XLA on a CPU allocates its scratch memory anew for every step, and faulting those pages in
    again takes over a third of a step at the paper's widths.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # other arenas cannot hold large blocks
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
