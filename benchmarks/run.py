"""Times the models, extraction, the store, the metrics and start-up, on generated data.

    python benchmarks/run.py [--quick | WORKLOAD ...] [--json OUT]

docs/performance.md describes each workload and has the current figures.
"""

import argparse
import multiprocessing
import os
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import extraction
import finetuning
import jax
import models
import predicting
import scoring
from commands import megabytes, run_command
from measuring import Figures

from sgg_jax._internal.devices import Devices
from sgg_jax._internal.outputs import write_json
from sgg_jax.process import tune_process


def start_up_figures(_: int) -> Figures:
    scripts = "train.py", "evaluate.py", "data_prep/extract.py", "data_prep/convert.py"
    return {"seconds": {f"help/{name}": run_command(name, "--help").seconds for name in scripts}}


WORKLOADS: dict[str, Callable[[int], Figures]] = {
    **{name: partial(models.model_figures, name) for name in models.WORKLOADS},
    **{f"extract/{name}": partial(extraction.figures, name) for name in extraction.WORKLOADS},
    **{name: partial(finetuning.figures, name) for name in finetuning.WORKLOADS},
    "predict": predicting.figures,
    "store": models.store_figures,
    "metrics": scoring.metrics_figures,
    "file": scoring.file_figures,
    "start-up": start_up_figures,
}


def measured(name: str, repeats: int) -> tuple[str, Figures]:
    """Runs in a process of its own, which has compiled nothing and whose memory is its own."""
    tune_process()
    figures = WORKLOADS[name](repeats)
    peak = megabytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    figures.setdefault("peak_megabytes", {name: peak})
    return f"JAX {jax.__version__} on {Devices()}", figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only DIST in PredCls, and metrics")
    parser.add_argument("--json", type=Path, metavar="OUT")
    parser.add_argument("--repeats", type=int, default=9, help="steps timed; the median counts")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    flags = parser.parse_args()
    if unknown := set(flags.workloads).difference(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    every: Figures = {}
    for name in flags.workloads or (["dist", "metrics"] if flags.quick else WORKLOADS):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            machine, figures = pool.submit(measured, name, flags.repeats).result()
        for unit, values in figures.items():
            every.setdefault(unit, {}).update(values)
            for key, value in values.items():
                print(f"{key:<44}{value:>12,.2f} {unit.replace('_', ' ')}", flush=True)
        if flags.json:
            write_json(flags.json, {"devices": machine, **every})
    print(machine)


if __name__ == "__main__":
    main()
