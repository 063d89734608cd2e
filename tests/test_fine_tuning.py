"""Starting from another run, and training in a loop of the user's own."""

import shutil

import jax
import numpy as np
import optax
import pytest
from helpers import (
    OBJECTS,
    PREDICATES,
    assert_trees_close,
    random_records,
    read_lines,
    tiny_config,
    write_dataset,
)
from scipy.special import log_softmax

import sgg_jax
from sgg_jax import SggError
from sgg_jax.data.scenes import ordered_pairs

pytestmark = pytest.mark.usefixtures("only_one_device")
STILL = {"steps": 1, "optimizer.rate_per_image": 1e-12, "seed": 5}


def store_of(folder, objects=OBJECTS, predicates=PREDICATES, **splits):
    return sgg_jax.extract_store(
        write_dataset(folder, objects, predicates, **splits), "layout", folder
    )


@pytest.mark.parametrize(("name", "task"), [("kern", "sgcls"), ("motifs", "sgcls")])
@pytest.mark.slow
def test_with_its_classes_in_another_order_a_model_starts_as_it_was(name, task, tmp_path):
    """KERN has a block of rows for each class, and Motifs' decoder a row before them."""
    scenes = random_records(8, 0)
    stores = [
        store_of(tmp_path / str(order), OBJECTS[::order], PREDICATES[::order], train=scenes)
        for order in (1, -1)
    ]
    changes = {"task": task, **STILL} | ({"model.dropout": 0.0} if name == "motifs" else {})
    old = sgg_jax.train(
        tiny_config(stores[0], changes | {"seed": 0}, f"{name}:small"), tmp_path / "old"
    )
    changes |= {"init_from": str(old.path)}
    new = sgg_jax.train(tiny_config(stores[1], changes, f"{name}:small"), tmp_path / "new")
    before, after = (run.scores(scenes[0]) for run in (old, new))
    np.testing.assert_array_equal(after.labels, len(OBJECTS) + 1 - before.labels)
    np.testing.assert_allclose(after.triple_scores[:, ::-1], before.triple_scores, rtol=2e-3)


def test_rows_go_by_name_and_counts_come_from_the_new_data(run, tmp_path, command):
    scenes = random_records(8, 7)
    for scene in scenes:
        scene["labels"] = ["zebra" if name in ("cat", "dog") else name for name in scene["labels"]]
        scene["relations"] = [
            [s, "under" if p == "above" else "near", o] for s, p, o in scene["relations"]
        ]
    store = store_of(
        tmp_path / "data", ["table", "zebra", "hat", "man"], ["under", "near"], train=scenes
    )
    source = shutil.copytree(run.path, tmp_path / "source")
    config = tiny_config(store, STILL | {"init_from": str(source)})
    new = sgg_jax.train(config, tmp_path / "new")
    scratch = sgg_jax.train(tiny_config(store, STILL), tmp_path / "scratch")

    table, old, fresh = (r.params["encoder"]["edge_embedding"] for r in (new, run, scratch))
    np.testing.assert_allclose(table, [old[0], old[5], fresh[2], old[3], old[4]], atol=1e-6)
    kernel, old, fresh = (
        r.params["head"]["visual_logits"]["kernel"].T for r in (new, run, scratch)
    )
    np.testing.assert_allclose(kernel, [old[0], fresh[1], old[3]], atol=1e-6)
    assert_trees_close(new.params["head"]["spatial"], run.params["head"]["spatial"], atol=1e-6)
    assert_trees_close(
        new.params["head"]["frequency"], scratch.params["head"]["frequency"], atol=1e-6
    )
    assert len(new.statistics.seen_triples) > len(scratch.statistics.seen_triples)

    shutil.rmtree(source)
    config.steps = 2
    assert sgg_jax.train(config, tmp_path / "new").step == 2


def test_what_was_carried_over_is_said(run, store, tmp_path, command):
    flags = ["--config=dist:small", f"--config.data={store}", f"--config.init_from={run.path}"]
    flags += ["--config.steps=1", "--config.model.hidden_dim=8", "--config.model.pair_dim=12"]
    status, _, log = command("train", *flags, "--workdir", tmp_path)
    assert status == 0 and "5 of 5 object classes and 3 of 3 predicates" in log
    assert "of another shape: classifier/kernel" in log


def test_the_earlier_runs_training_scenes_stay_unfit_for_scoring(run, dataset, tmp_path):
    seen, changes = read_lines(dataset / "train.jsonl")[:3], STILL | {"init_from": str(run.path)}
    leaky = store_of(tmp_path / "a", train=random_records(8, 7), val=seen)
    with pytest.raises(SggError, match=r"val split: 3 of its scenes .* init_from"):
        sgg_jax.train(tiny_config(leaky, changes), tmp_path / "run")
    config = tiny_config(store_of(tmp_path / "b", train=random_records(8, 7), test=seen), changes)
    for _ in ("trained", "resumed"):
        with pytest.raises(SggError, match="3 of its scenes"):
            sgg_jax.train(config, tmp_path / "run").evaluate()


def test_a_run_that_cannot_serve_is_named(run, store, tmp_path):
    for source, name, cause in [
        (tmp_path / "none", "dist", "init_from: .*none: is not a folder"),
        (run.path, "kern", "no weight of .* fits this model"),
        (run.path, "freq", "init_from = .* would be ignored"),
    ]:
        with pytest.raises(SggError, match=cause):
            config = tiny_config(store, {"init_from": str(source)}, f"{name}:small")
            sgg_jax.train(config, tmp_path / name)


def test_a_batch_gives_each_scenes_own_scores(run, dataset):
    scenes = [run.examples()[0], read_lines(dataset / "test.jsonl")[1]]
    batch = run.batch(scenes)
    scores = jax.jit(lambda *a: run.model.apply(*a).predicate_scores)(run.variables, batch)
    expected = np.vstack([run.scores(scene, "none").predicate_scores for scene in scenes])
    np.testing.assert_allclose(scores[0, batch.pair_mask], expected, atol=1e-4)


def test_the_public_loss_is_the_cross_entropy_of_the_annotations(store, tmp_path):
    changes = STILL | {"loss.predicates": "all"}
    run = sgg_jax.train(tiny_config(store, changes, "imp:small"), tmp_path)
    scene = (example := run.examples("train")[0]).scene
    pairs = ordered_pairs(len(scene.boxes)).tolist()
    targets = np.zeros((len(pairs), 4))
    for s, p, o in scene.relations.tolist():
        targets[pairs.index([s, o]), p] += 1
    targets[:, 0] = ~targets.any(axis=1)
    targets /= targets.sum(axis=1, keepdims=True)
    logs = log_softmax(np.log(run.scores(example).predicate_scores), axis=1)
    total, (terms, _) = jax.jit(run.loss)(run.variables, run.batch([example]), jax.random.key(0))
    assert float(total) == float(terms["predicate"])
    assert float(total) == pytest.approx(-(targets * logs).sum(axis=1).mean(), rel=1e-4)


def test_a_users_own_loop_learns_and_its_run_is_saved(run, dataset, tmp_path):
    batch, optimizer = run.batch(run.examples("train")), optax.adam(1e-2)

    @jax.jit
    def step(variables, state):
        def loss(params):
            return run.loss({**variables, "params": params}, batch, jax.random.key(0))

        gradients, (_, averages) = jax.grad(loss, has_aux=True)(variables["params"])
        updates, state = optimizer.update(gradients, state)
        return {"params": optax.apply_updates(variables["params"], updates), **averages}, state

    variables, state = run.variables, optimizer.init(run.params)
    for _ in range(60):
        variables, state = step(variables, state)
    saved = sgg_jax.load_run(run.save(tmp_path / "mine", variables))
    assert_trees_close(saved.variables, jax.device_get(variables))
    before, after = (one.evaluate("train", effect="none").metrics["R@100"] for one in (run, saved))
    assert after > before + 10
    assert len(sgg_jax.compare([run.path, saved.path], tmp_path, samples=1).rows) == 2
    with pytest.raises(SggError, match="48 of its scenes"):
        saved.evaluate(data=store_of(tmp_path / "leaky", test=read_lines(dataset / "train.jsonl")))
    with pytest.raises(SggError, match="already exists"):
        run.save(saved.path)
    with pytest.raises(SggError, match="names and shapes"):
        run.save(tmp_path / "other", {"params": {}})
