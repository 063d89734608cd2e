"""Times train.py and evaluate.py as whole processes, on a generated store of VG150's shape.

    python benchmarks/commands.py [--images N] [--steps N] [--config.KEY=VALUE ...]

The defaults are the fusion paper's run: 24,000 steps of 64 images, with a validation and a
checkpoint every 2,000. The store takes 0.86 MB an image, or 77 GB, in the temporary folder.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from workloads import random_box_counts, write_random_store

ROOT = Path(__file__).parent.parent
_VG150 = {"train": 57_723, "val": 5000, "test": 26_446}
# A child's peak memory starts from its parent's, so a small process stands between.
_MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Spent(NamedTuple):
    seconds: float
    peak_megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s and {self.peak_megabytes:,.0f} MB"


def megabytes(peak_size: float) -> float:
    """From the units of `ru_maxrss`."""
    return peak_size / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def run_command(script: str, *flags: str) -> Spent:
    start, command = time.perf_counter(), [sys.executable, str(ROOT / script), *flags]
    peak = subprocess.check_output([sys.executable, "-c", _MEASURED, *command])
    return Spent(time.perf_counter() - start, megabytes(int(peak)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=_VG150["train"], help="to train on")
    parser.add_argument("--steps", type=int, default=24_000)
    flags, overrides = parser.parse_known_args()
    sizes = {name: count * flags.images // _VG150["train"] for name, count in _VG150.items()}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/compiled"
        counts = {name: random_box_counts(size) for name, size in sizes.items()}
        write_random_store(Path(folder, "store.h5"), counts, directed=False)
        run = f"--workdir={folder}/run"
        config = ["--config=dist", f"--config.data={folder}", f"--config.steps={flags.steps}"]
        config.append("--config.optimizer.max_decays=999")  # random features soon reach a plateau
        spent = run_command("train.py", run, *config, *overrides)
        print(f"train.py, {flags.steps:,} steps on {sizes['train']:,} images: {spent}", flush=True)
        for which in ("first", "second"):
            spent = run_command("evaluate.py", run)
            print(f"evaluate.py, {sizes['test']:,} images, the {which} time: {spent}", flush=True)


if __name__ == "__main__":
    main()
