"""Sparse tables, which a large vocabulary gets, against dense ones."""

import json
import tracemalloc

import jax
import pytest
from helpers import (
    OBJECTS,
    assert_trees_close,
    first_batch,
    random_records,
    tiny_config,
    write_dataset,
)

import sgg_jax
from sgg_jax.config.loading import settings_from
from sgg_jax.config.schema import Effect
from sgg_jax.data.statistics import count_statistics
from sgg_jax.data.store.opening import open_store
from sgg_jax.models.assembly import Parts
from sgg_jax.models.interface import DataInfo
from sgg_jax.models.variables import initial_variables
from sgg_jax.report import run_figures

pytestmark = pytest.mark.usefixtures("only_one_device")


@pytest.mark.parametrize(
    ("name", "task", "effect"),
    [
        ("dist", "sgcls", "te"),
        ("best", "predcls", "none"),
        ("kern", "predcls", "none"),
        ("freq", "predcls", "none"),
    ],
)
@pytest.mark.slow
def test_a_sparse_table_starts_with_the_dense_ones_values(store, name, task, effect):
    opened, batch = open_store(store), first_batch(store, 4)[1]
    statistics = count_statistics(list(opened["train"].scenes())[:2], opened.vocabulary)
    assert 2 < len(statistics.related_pairs) < 12
    settings = settings_from(tiny_config(store, {"task": task}, f"{name}:small"))

    def scores(rows):
        data = DataInfo(opened.vocabulary, opened.spec, task, lambda: statistics, None, rows)
        model = Parts(settings).model(data)
        variables = initial_variables(model, seed=0)
        outputs = jax.jit(lambda *a: model.apply(*a, effect=Effect(effect))[:2])(variables, batch)
        return jax.device_get(outputs)

    assert_trees_close(scores(len(statistics.related_pairs)), scores(None), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_gqas_vocabulary_trains_resumes_and_is_drawn_with_no_table_of_every_pair(tmp_path):
    objects = [*OBJECTS, *(f"o{n}" for n in range(1695))]
    predicates = ["above", "left of", "near", *(f"p{n}" for n in range(307))]
    splits = {"train": random_records(20, 0, 2, 2), "val": random_records(4, 1, 2, 2)}
    store = sgg_jax.extract_store(
        write_dataset(tmp_path, objects, predicates, **splits), "layout", tmp_path
    )
    tracemalloc.start()
    try:
        first = sgg_jax.train(tiny_config(store, {"steps": 2}), tmp_path / "run")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1701 * 1701 * 311 * 4 / 10
    run = sgg_jax.train(tiny_config(store, {"steps": 10}), tmp_path / "run")
    related = {
        (s["labels"][a], s["labels"][b]) for s in splits["train"] for a, _, b in s["relations"]
    }
    assert run.params["head"]["frequency"]["bias"].shape == (len(related), 311)
    assert json.loads((run.path / "checkpoints/10/progress/metadata").read_text())["step"] == 10
    assert first.evaluate("val").metrics["ngR@100"] > 0
    assert len(run_figures.frequency_table(run).axes) == 3
