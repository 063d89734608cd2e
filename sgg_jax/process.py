"""Process-wide settings for the commands. Importing the library never applies them."""

import ctypes
import importlib.util
import os
import platform
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from sgg_jax._internal.locks import has_file_locks

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_LARGEST_REUSED = 2**31 - 1  # the most that mallopt takes
_NO_LIMIT, _ZSTANDARD = -1, b"\x28\xb5\x2f\xfd"


def tune_process() -> None:
    """Sets up the compilation cache, and XLA or malloc. Call it before JAX computes anything."""
    _keep_compiled_code()
    if importlib.util.find_spec("jax_plugins") and os.environ.get("JAX_PLATFORMS") != "cpu":
        # Tuning Triton's matrix products doubles the compile time, and cuBLAS is as fast here.
        # The user's own flags come last, so they override this one.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_triton_gemm=false {flags}"
    elif platform.libc_ver()[0] == "glibc":
        _reuse_freed_memory()


def _keep_compiled_code() -> None:
    """Turns on JAX's compilation cache. Any JAX variable that the user has set is kept."""
    folder = platformdirs.user_cache_path("sgg-jax") / "compiled"
    is_ours = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(folder)) == str(folder)
    limit = 2 << 30
    with suppress(OSError):
        if is_ours:
            folder.mkdir(parents=True, exist_ok=True)
            # JAX needs file locks to enforce a size limit.
            limit = limit if has_file_locks(folder) else _NO_LIMIT
    options = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": limit,
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    for name, value in options.items():
        if name.upper() not in os.environ:
            # Importing JAX only to configure it would slow the commands that never use it.
            os.environ[name.upper()] = str(value)
            if "jax" in sys.modules:
                sys.modules["jax"].config.update(name, value)
    if is_ours and os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"].strip() != str(_NO_LIMIT):
        with suppress(OSError):
            _repair_cache(folder)


def _repair_cache(folder: Path) -> None:
    """Adds each missing last-use file, and deletes the entry instead if it is incomplete.

    If any such file is missing, JAX cannot add to a cache that has a size limit. It is missing if
    the entry was written with no limit, or was cut off by a kill or a full disk.
    """
    names = {path.name for path in folder.iterdir()}
    for name in names:
        entry, last_use = folder / name, folder / f"{name.removesuffix('-cache')}-atime"
        if name.endswith("-cache") and last_use.name not in names:
            if _is_cut_off(entry.read_bytes()):
                entry.unlink()
            else:
                last_use.write_bytes(entry.stat().st_mtime_ns.to_bytes(8, "little"))


def _is_cut_off(entry: bytes) -> bool:
    """Whether a zlib entry is incomplete. Zstandard entries are not checked."""
    try:
        return not (entry.startswith(_ZSTANDARD) or zlib.decompress(entry))
    except zlib.error:
        return True


def _reuse_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system.

    XLA on a CPU allocates its scratch memory anew for every step, and faulting those pages in
    again takes over a third of a step at the paper's widths. On a GPU this would not help, and the
    compiler's threads would wait for the single malloc arena.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_ARENA_MAX, 1)  # other arenas cannot hold large blocks
    # A freed block is often a few bytes too small for the next aligned request of its size, so
    # spare blocks pile up. Blocks over the threshold are therefore still returned to the system.
    # glibc before 2.35 refuses so high a threshold, and then all blocks are kept.
    if not mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED):
        mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
