"""Times training, evaluation and the metrics at the paper's widths, on generated features.

    python benchmarks/run.py [--quick] [--json OUT]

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


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """The first call, which compiles, is not counted."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(work())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def model_rates(
    name: str, overrides: dict[str, Any], box_counts: Sequence[int], repeats: int
) -> Iterator[Rate]:
    """Each device gets one image of each of `box_counts`."""
    devices, memory = Devices(), io.BytesIO()
    batch_counts = list(box_counts) * len(devices)
    splits = {"train": batch_counts, "test": batch_counts * _EVALUATION_BATCHES}
    write_random_store(memory, splits, directed=True)
    store = Store(memory, "generated")
    config = overridden(load_config("dist"), {"batch_size": len(batch_counts), **overrides})
    settings = settings_from(config)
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

    predictor, test = Predictor(model, store.spec, Effect("tde"), devices), store["test"]

    def evaluate() -> object:
        return evaluate_split(
            predictor,
            state.variables,
            test,
            task=settings.task,
            model_vocabulary=VOCABULARY,
            batch_size=len(batch_counts),
        )

    yield f"eval/{name}", len(test) / median_seconds(evaluate, max(repeats // 3, 1))


def metrics_rate(repeats: int) -> Rate:
    random = np.random.default_rng(0)
    predicted = []
    for index, count in enumerate(BOX_COUNTS * 250):
        scene = random_scene(index, count, random)
        scores = random.random((count * (count - 1), len(VOCABULARY.predicates) + 1), np.float32)
        reading = Reading(index, scene.labels, np.ones(count), scene.boxes, scores, None)
        predicted.append((scene, to_graph(reading)))
    seconds = median_seconds(
        lambda: evaluate_graphs(predicted, VOCABULARY.predicates, "predcls"), repeats
    )
    return "metrics", len(predicted) / seconds


def rates(quick: bool) -> Iterator[Rate]:
    repeats = 9 if quick else 15
    yield from model_rates("dist", {}, BOX_COUNTS, repeats)
    yield metrics_rate(repeats)
    if not quick:
        yield from model_rates("dist/float32", {"model.precision": "float32"}, BOX_COUNTS, repeats)
        yield from model_rates("dist/sgcls", {"task": "sgcls"}, BOX_COUNTS, repeats)
        yield from model_rates("dist/64-images", {}, BOX_COUNTS * 8, 6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only DIST in PredCls, and metrics")
    parser.add_argument("--json", type=Path, metavar="OUT")
    flags = parser.parse_args()
    tune_process()
    print(f"JAX {jax.__version__} on {Devices()}, in images a second")
    measured = {}
    for name, rate in rates(flags.quick):
        measured[name] = rate
        print(f"{name:<24}{rate:>10,.1f}", flush=True)
    if flags.json:
        write_json(flags.json, {"devices": str(Devices()), "images_per_second": measured})


if __name__ == "__main__":
    main()
