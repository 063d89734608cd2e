"""Process-wide settings for the commands. Importing the library never applies them."""

import ctypes
import importlib.util
import os
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def tune_process() -> None:
    """Suits the process to its devices. Call it before JAX first computes anything."""
    if importlib.util.find_spec("jax_plugins") and os.environ.get("JAX_PLATFORMS") != "cpu":
        # Tuning Triton's products doubles the time to compile, and cuBLAS's are as fast here.
        # The user's own flags come last, and so win.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_triton_gemm=false {flags}"
    elif platform.libc_ver()[0] == "glibc":
        _reuse_freed_memory()


def _reuse_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system.

    XLA on a CPU allocates its scratch memory anew for every step, and faulting those pages in
    again takes over a third of a step at the paper's widths. A GPU has nothing to gain, and its
    compiler's threads would queue for the one arena.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_ARENA_MAX, 1)  # other arenas cannot hold large blocks
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
