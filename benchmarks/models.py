"""Training and evaluation at the papers' widths, on generated features."""

import itertools
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from measuring import Figures, matmul_rate, product_operations, timed
from workloads import BOX_COUNTS, random_box_counts, write_random_store

from sgg_jax._internal.devices import Devices
from sgg_jax.config.loading import load_config, overridden, settings_from
from sgg_jax.config.schema import Effect
from sgg_jax.data.store.reading import Store
from sgg_jax.evaluation.inference import Predictor
from sgg_jax.evaluation.splits import Evaluator, Request
from sgg_jax.models.assembly import Parts
from sgg_jax.models.variables import initial_variables
from sgg_jax.training.batches import TrainingBatches
from sgg_jax.training.objective import supervised
from sgg_jax.training.starting import data_info
from sgg_jax.training.step import build_step, initial_state

_EVALUATION_BATCHES = 16
_WITH_TDE = "motifs", "vctree", "transformer", "vtranse", "imp", "rescagcn"
_TDE, _PUM = {"model.head": "causal", "effect": "tde"}, {"pum.enabled": True}


class Workload(NamedTuple):
    config: str
    changes: Mapping[str, Any] = {}
    box_counts: Sequence[int] = BOX_COUNTS  # of one device's images
    classes: int = 150


WORKLOADS = {
    **{name: Workload(name) for name in ("dist", *_WITH_TDE, "kern", "penet", "smn")},
    **{f"{name}/pum": Workload(name, _PUM) for name in ("dist", *_WITH_TDE, "kern", "penet")},
    **{f"{name}/tde": Workload(name, _TDE) for name in _WITH_TDE},
    **{f"{name}/tde/pum": Workload(name, _TDE | _PUM) for name in _WITH_TDE},
    "dist/float32": Workload("dist", {"model.precision": "float32"}),
    "dist/sgcls": Workload("dist", {"task": "sgcls"}),
    "dist/64-images": Workload("dist", box_counts=BOX_COUNTS * 8),
    "dist/2-boxes": Workload("dist", box_counts=(2,) * 64),
    "dist/80-boxes": Workload("dist", box_counts=(80,)),
    "dist/1000-classes": Workload("dist", classes=1000),
}


def random_store(box_counts: Mapping[str, Sequence[int]], **options: Any) -> Store:
    """On disk. The file's name goes at once, and its room when the store is closed."""
    with tempfile.TemporaryDirectory() as folder:
        write_random_store(path := Path(folder, "store.h5"), box_counts, **options)
        return Store(path, "generated")


class _Trainer:
    def __init__(self, store: Store, config: str, changes: Mapping[str, Any]) -> None:
        self.devices = Devices()
        self.settings = settings = settings_from(overridden(load_config(config), changes))
        parts, split = Parts(settings), store["train"]
        self.model = model = parts.model(data_info(settings, split))
        self.state = self.devices.replicate(initial_state(initial_variables(model, 0), settings))
        self.step = build_step(model, settings, self.devices, supervised(parts, model, None))
        sampler = parts.built("sampler", model.data)
        self.batches = TrainingBatches(split, settings, sampler, self.devices)

    def train(self, batches: Any) -> object:
        for batch in batches:
            self.state, _ = self.step(self.state, batch)
        return self.state


def model_figures(name: str, repeats: int) -> Figures:
    workload, figures = WORKLOADS[name], Figures()
    counts = list(workload.box_counts) * len(Devices())
    splits = {"train": counts, "test": counts * _EVALUATION_BATCHES}
    store = random_store(splits, directed=True, classes=workload.classes)
    # Every model trains on every pair of these images.
    same_work = {"batch_size": len(counts), "sampling.max_pairs": max(counts) ** 2}
    trainer = _Trainer(store, workload.config, {**same_work, **workload.changes})
    settings, batch = trainer.settings, next(trainer.batches.after(0))
    peak, effect = matmul_rate(settings.model.precision), Effect(settings.effect)

    def record(key: str, work: Any, batches: int, one_batch: Any, *inputs: Any) -> None:
        timing = timed(work, max(repeats // min(batches, 3), 1))
        figures.setdefault("images_per_second", {})[key] = batches * len(counts) / timing.seconds
        figures.setdefault("seconds", {})[f"compile/{key}"] = timing.compiling
        each = product_operations(jax.make_jaxpr(one_batch)(*inputs).jaxpr, max(counts))
        share = batches * len(trainer.devices) * each / timing.seconds / peak
        figures.setdefault("percent_of_matmul_rate", {})[key] = 100 * share

    shapes = jax.eval_shape(lambda: trainer.state)
    record(f"train/{name}", partial(trainer.train, [batch]), 1, trainer.step, shapes, batch)

    predictor = Predictor(trainer.model, effect, trainer.devices)
    variables, shard = trainer.state.variables, jax.tree.map(lambda x: x[0], batch)
    test = store["test"]
    evaluator = Evaluator(predictor, settings.task, store.vocabulary, test.predicate_counts())

    def scores(seeds: Any) -> Any:
        outputs: Any = trainer.model.apply(variables, shard, effect=effect, seeds=seeds)
        return outputs.predicate_scores

    for suffix, seeds in [("", None), ("/10-seeds", range(10))][: 1 + settings.pum.enabled]:
        request = Request(seeds=seeds, batch_size=len(counts))
        work = partial(evaluator.evaluate, variables, test, request)
        record(
            f"eval/{name}{suffix}",
            work,
            _EVALUATION_BATCHES,
            scores,
            np.array(seeds or [0], np.uint32),
        )
    return figures


def store_figures(repeats: int) -> Figures:
    """DIST's steps on a store's batches: read as they go, and all on the device beforehand."""
    size, steps = (8, 32) if Devices().are_cpus else (64 * len(Devices()), 128)
    store = random_store({"train": random_box_counts(size * 32)}, directed=False)
    trainer = _Trainer(store, "dist", {"batch_size": size})

    def read() -> Any:
        return itertools.islice(trainer.batches.after(0), steps)

    ready = list(read())
    works = {
        "store/reading": lambda: deque(read(), maxlen=1)[0],
        "store/bare-steps": lambda: trainer.train(ready),
        "store/steps": lambda: trainer.train(read()),
    }
    seconds = {key: timed(work, max(repeats // 4, 1)).seconds for key, work in works.items()}
    return {"images_per_second": {key: size * steps / value for key, value in seconds.items()}}
