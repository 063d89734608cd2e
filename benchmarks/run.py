"""Times training, evaluation and the metrics at the paper's widths, on generated features.

    python benchmarks/run.py [--quick | WORKLOAD ...] [--json OUT]

docs/performance.md describes each workload and has the current figures.
"""

import argparse
import io
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from workloads import BOX_COUNTS, VOCABULARY, random_scene, write_random_store

from sgg_jax.config import load_config, overridden, settings_from
from sgg_jax.data.statistics import count_statistics
from sgg_jax.data.store import Store
from sgg_jax.devices import Devices
from sgg_jax.evaluation.inference import Predictor
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import evaluate_graphs
from sgg_jax.evaluation.readings import Reading, to_graph
from sgg_jax.evaluation.splits import evaluate_split
from sgg_jax.files import write_json
from sgg_jax.models.building import build_model, initial_variables
from sgg_jax.process import tune_process
from sgg_jax.settings import Effect
from sgg_jax.training.batches import TrainingBatches
from sgg_jax.training.step import build_step, initial_state

Rate = tuple[str, float]
_EVALUATION_BATCHES = 8
_PUM = "dist_pum", "motifs_pum", "imp_pum", "rescagcn_pum", "kern_pum"
_PLAIN = "dist", "motifs", "vctree", "transformer", "vtranse", "imp", "rescagcn", "kern"
# For each workload: its config, changes to it, and its images a device, in eights.
WORKLOADS: dict[str, tuple[str, dict[str, Any], int]] = {
    **{name: (name, {}, 1) for name in (*_PLAIN, *_PUM)},
    "dist/float32": ("dist", {"model.precision": "float32"}, 1),
    "dist/sgcls": ("dist", {"task": "sgcls"}, 1),
    "dist/64-images": ("dist", {}, 8),
}


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """The first call, which compiles, is not counted."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(work())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def model_rates(name: str, repeats: int) -> Iterator[Rate]:
    devices, memory, (config_name, overrides, eights) = Devices(), io.BytesIO(), WORKLOADS[name]
    batch_counts = list(BOX_COUNTS) * eights * len(devices)
    splits = {"train": batch_counts, "test": batch_counts * _EVALUATION_BATCHES}
    write_random_store(memory, splits, directed=True)
    store = Store(memory, "generated")
    # Every model trains on every pair of these images.
    same_work = {"batch_size": len(batch_counts), "sampling.max_pairs": 1024}
    settings = settings_from(overridden(load_config(config_name), same_work | overrides))
    model = build_model(settings, VOCABULARY)
    counted = count_statistics(store["train"].scenes(), VOCABULARY)
    state = devices.replicate(
        initial_state(initial_variables(model, store.spec, counted, 0), settings)
    )
    step = build_step(model, settings, devices)
    batch = next(TrainingBatches(store["train"], settings, devices).after(0))

    def train() -> object:
        nonlocal state
        state, _ = step(state, batch)
        return state

    yield f"train/{name}", len(batch_counts) / median_seconds(train, repeats)

    predictor, test = Predictor(model, store.spec, Effect(settings.effect), devices), store["test"]

    def evaluate(seeds: Sequence[int] | None = None) -> object:
        return evaluate_split(
            predictor,
            state.variables,
            test,
            task=settings.task,
            model_vocabulary=VOCABULARY,
            batch_size=len(batch_counts),
            seeds=seeds,
        )

    yield f"eval/{name}", len(test) / median_seconds(evaluate, max(repeats // 3, 1))
    if settings.pum.enabled:
        seconds = median_seconds(lambda: evaluate(range(10)), max(repeats // 3, 1))
        yield f"eval/{name}/10-seeds", len(test) / seconds


def metrics_rate(repeats: int) -> Rate:
    random = np.random.default_rng(0)
    predicted = []
    for index, count in enumerate(BOX_COUNTS * 250):
        scene = random_scene(index, count, random)
        scores = random.random((count * (count - 1), len(VOCABULARY.predicates) + 1), np.float32)
        reading = Reading(index, scene.labels, np.ones(count), scene.boxes, scores, None)
        predicted.append((scene, to_graph(reading)))
    seconds = median_seconds(
        lambda: evaluate_graphs(predicted, VOCABULARY.predicates, Protocol("predcls")), repeats
    )
    return "metrics", len(predicted) / seconds


def rates(names: Sequence[str], repeats: int) -> Iterator[Rate]:
    for name in names:
        yield from [metrics_rate(repeats)] if name == "metrics" else model_rates(name, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only DIST in PredCls, and metrics")
    parser.add_argument("--json", type=Path, metavar="OUT")
    parser.add_argument("--repeats", type=int, default=9, help="steps timed; the median counts")
    every = [*WORKLOADS, "metrics"]
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(every))
    flags = parser.parse_args()
    if unknown := set(flags.workloads).difference(every):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(every)}")
    names = flags.workloads or (["dist", "metrics"] if flags.quick else every)
    tune_process()
    print(f"JAX {jax.__version__} on {Devices()}, in images a second")
    measured = {}
    for name, rate in rates(names, flags.repeats):
        measured[name] = rate
        print(f"{name:<28}{rate:>10,.1f}", flush=True)
    if flags.json:
        write_json(flags.json, {"devices": str(Devices()), "images_per_second": measured})


if __name__ == "__main__":
    main()
