"""Times train.py and evaluate.py as whole processes, on a generated store on disk.

    python benchmarks/commands.py [--images N] [--steps N] [--config.KEY=VALUE ...]

The store has 4,096-d features and box counts like VG150's, and takes about 0.9 MB an image.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import write_random_store

ROOT = Path(__file__).parent.parent


def seconds(script: str, *flags: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, ROOT / script, *flags], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=4096, help="in each of train and test")
    parser.add_argument("--steps", type=int, default=2000)
    flags, overrides = parser.parse_known_args()
    random = np.random.default_rng(0)
    sizes = {"train": flags.images, "val": flags.images // 8, "test": flags.images}
    counts = {
        name: (2 + random.gamma(2.6, 4.15, n)).astype(int).tolist() for name, n in sizes.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        write_random_store(Path(folder, "store.h5"), counts, directed=False)
        run = f"--workdir={folder}/run"
        config = ["--config=dist", f"--config.data={folder}", f"--config.steps={flags.steps}"]
        print(f"{np.mean(counts['train']):.1f} boxes an image")
        print(
            f"train.py, {flags.steps} steps: {seconds('train.py', run, *config, *overrides):.1f} s"
        )
        print(f"evaluate.py, {flags.images} images: {seconds('evaluate.py', run):.1f} s")


if __name__ == "__main__":
    main()
