"""The trainer: its schedule, its checkpoints and what it refuses."""

import shutil

import jax
import numpy as np
import pytest
from helpers import (
    OBJECTS,
    after_step,
    assert_trees_close,
    edited_store,
    new_model,
    random_records,
    saved_steps,
    tiny_config,
    write_dataset,
)
from tensorboardX.proto.event_pb2 import Event

import sgg_jax
from sgg_jax import SggError
from sgg_jax.config.loading import settings_from
from sgg_jax.config.schema import OptimizerSettings, Settings
from sgg_jax.data.batch import Item, pack
from sgg_jax.data.packing import Shape
from sgg_jax.data.pairs import candidate_pairs
from sgg_jax.data.store.opening import open_store
from sgg_jax.evaluation.metrics import Evaluation
from sgg_jax.models.assembly import Parts
from sgg_jax.runs.claiming import claimed
from sgg_jax.runs.folder import RunFolder
from sgg_jax.training.monitor import Monitor
from sgg_jax.training.objective import supervised
from sgg_jax.training.optimizer import build_optimizer, rate_schedule
from sgg_jax.training.step import build_step, initial_state


def logged(workdir, tag):
    """Reads TensorBoard's records: a length, a checksum, an event and another checksum."""
    values = {}
    for path in sorted((workdir / "tensorboard").iterdir()):
        data = path.read_bytes()
        while data:
            end = 12 + int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12:end]), data[end + 4 :]
            values.update((event.step, v.simple_value) for v in event.summary.value if v.tag == tag)
    return values


def test_the_papers_optimiser_against_plain_numpy():
    params = {"layer": {"kernel": np.float32([3, -1]), "bias": np.float32([2])}}
    gradients = {"layer": {"kernel": np.float32([6, 0]), "bias": np.float32([8])}}
    optimizer = build_optimizer(OptimizerSettings(), {"layer": {"kernel": True, "bias": False}})
    first, state = optimizer.update(gradients, optimizer.init(params), params)
    second, _ = optimizer.update(gradients, state, params)
    # A norm of 10 is clipped to 5, and only the kernel decays.
    expected = {"layer": {"kernel": np.array([3 + 3e-4, -1e-4]), "bias": np.array([4.0])}}
    assert_trees_close(first, expected, rtol=1e-6)
    assert_trees_close(second, jax.tree.map(lambda x: 1.9 * x, expected), rtol=1e-6)
    rates = [rate_schedule(Settings())(step) for step in (0, 250, 500, 9000)]
    assert rates == pytest.approx([0.064, 0.352, 0.64, 0.64], rel=1e-5)
    cosine = rate_schedule(Settings(steps=900, optimizer=OptimizerSettings(schedule="cosine")))
    stepped = OptimizerSettings(schedule="milestones", milestones=(600, 800))
    rates = [rate_schedule(Settings(optimizer=stepped))(step) for step in (599, 600, 900)]
    assert rates == pytest.approx([0.64, 0.064, 0.0064], rel=1e-5)
    assert [cosine(step) for step in (500, 700, 900)] == pytest.approx([0.64, 0.32, 0], abs=1e-6)


def test_plateaus_lower_the_rate_then_stop_and_the_best_step_is_kept(
    store, tmp_path, one_device, monkeypatch
):
    scores = iter([10, 30, 30.05, 20, 25, 29, 5, 5])

    def scripted(*_, **__):
        return Evaluation({"R@100": next(scores), "mR@100": 0}, {}, 1, 0)

    monkeypatch.setattr("sgg_jax.evaluation.splits.Evaluator.evaluate", scripted)
    changes = {
        "steps": 1000,
        "validation.every": 50,
        "optimizer.decay": 0.5,
        "optimizer.max_decays": 3,
    }
    config = tiny_config(store, changes)
    run = sgg_jax.train(config, tmp_path, one_device)
    assert (run.step, saved_steps(tmp_path)) == (150, [150, 350, 400])
    rates = logged(tmp_path, "train/learning_rate")
    assert [rates[step] for step in (200, 250, 400)] == pytest.approx([8e-3, 4e-3, 2e-3], rel=1e-5)
    losses = logged(tmp_path, "train/loss")
    assert losses[400] < 0.7 * losses[50]
    assert logged(tmp_path, "val/R_at_100")[100] == 30
    assert sgg_jax.train(config, tmp_path, one_device).step == 150
    assert saved_steps(tmp_path)[-1] == 400


def test_a_loss_that_is_not_finite_stops_training_and_keeps_the_last_checkpoint(
    store, tmp_path, one_device, monkeypatch
):
    after_step(monkeypatch, 20, lambda scalars: {**scalars, "loss": np.nan})
    with pytest.raises(SggError, match="at step 20, loss became nan"):
        sgg_jax.train(tiny_config(store), tmp_path, one_device)
    assert saved_steps(tmp_path) == [10]


def test_a_run_that_really_diverges_says_so(store, tmp_path, one_device):
    config = tiny_config(store, {"optimizer.rate_per_image": 1e20})
    with pytest.raises(SggError, match=r"at step \d, \w+ became"):
        sgg_jax.train(config, tmp_path, one_device)
    assert saved_steps(tmp_path) == []


def test_a_batch_with_no_pair_is_finite_and_its_state_is_donated(tmp_path, one_device):
    write_dataset(tmp_path, train=random_records(4, 3, fewest=0, most=1))
    store = open_store(sgg_jax.extract_store(tmp_path, "layout", tmp_path))
    settings = settings_from(tiny_config(tmp_path, {"task": "sgcls"}))
    model, variables = new_model(tiny_config(tmp_path, {"task": "sgcls"}))
    state, step = (
        one_device.replicate(initial_state(variables, settings)),
        build_step(model, settings, one_device, supervised(Parts(settings), model, None)),
    )
    items = [
        Item(i, example, candidate_pairs(example.scene)) for i, example in enumerate(store["train"])
    ]
    for shard in (items, []):
        old = state
        state, scalars = step(old, pack([shard], Shape(4, 8, 8, 8), store.spec, model.data.classes))
        assert scalars["loss/predicate"] == 0
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, scalars)))
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old.optimizer))


def test_nothing_recompiles_after_the_first_validation(store, tmp_path, one_device, monkeypatch):
    compiled_at, current = [], [0]

    def listen(event, _, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compiled_at.append(current[0])

    monkeypatch.setattr(Monitor, "write", lambda self, step, *_: current.__setitem__(0, step))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        sgg_jax.train(
            tiny_config(store, {"steps": 120, "validation.every": 20}), tmp_path, one_device
        )
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert current[0] > 40
    assert set(compiled_at) == {0}


def test_resuming_another_config_or_store_is_refused_with_the_difference(
    run, store, dataset, tmp_path
):
    workdir = shutil.copytree(run.path, tmp_path / "run")
    with pytest.raises(SggError, match=r"config.model.fusion was 'dist' and is now 'sum'"):
        sgg_jax.train(tiny_config(store, {"model.fusion": "sum"}), workdir)
    other = write_dataset(tmp_path / "other", train=random_records(9, 7))
    with pytest.raises(SggError, match=r"holds other data; .*train.scenes was 48 and is now 9"):
        sgg_jax.train(tiny_config(sgg_jax.extract_store(other, "layout", other)), workdir)
    reordered = write_dataset(shutil.copytree(dataset, tmp_path / "reordered"), OBJECTS[::-1])
    with pytest.raises(SggError, match=r"objects\[0\] was 'cat' and is now 'table'"):
        sgg_jax.train(tiny_config(sgg_jax.extract_store(reordered, "layout", reordered)), workdir)

    def retouch(file):
        file["train/roi"][:] *= 0.5

    edited_store(store, tmp_path / "blurred.h5", retouch)
    with pytest.raises(
        SggError, match=r"as trained_on.train.features was '\w+' and is now '\w+'\."
    ):
        sgg_jax.train(tiny_config(tmp_path / "blurred.h5"), workdir)
    assert sgg_jax.train(tiny_config(shutil.copy(store, tmp_path / "moved.h5")), workdir).step
    assert_trees_close(sgg_jax.load_run(workdir).variables, run.variables)


def test_a_folder_in_use_or_holding_a_dataset_is_left_alone(run, store, dataset, tmp_path):
    with (
        claimed(RunFolder(tmp_path), RunFolder(run.path).record(), run.vocabulary, None),
        pytest.raises(SggError, match="another process"),
    ):
        sgg_jax.train(tiny_config(store), tmp_path)
    with pytest.raises(SggError, match=r"holds vocabulary.json but no run"):
        sgg_jax.train(tiny_config(store), dataset)


@pytest.mark.slow
def test_word_vectors_start_every_embedding_and_no_validation_keeps_the_last_step(
    tmp_path, one_device
):
    write_dataset(tmp_path, train=random_records(8, 0))
    (glove := tmp_path / "glove.txt").write_text("dog 1 2 3\ntable 4 5 6\n")
    changes = {
        "task": "sgcls", "steps": 2, "optimizer.rate_per_image": 1e-9,
        "model.word_vectors": str(glove),
    }  # fmt: skip
    config = tiny_config(sgg_jax.extract_store(tmp_path, "layout", tmp_path), changes)
    with pytest.raises(SggError, match=r"have 3 numbers, but model.embed_dim is 6"):
        sgg_jax.train(config, tmp_path / "run", one_device)
    config.model.embed_dim = None
    run = sgg_jax.train(config, tmp_path / "run", one_device)
    encoder = run.params["encoder"]
    tables = (
        encoder["object_embedding"],
        encoder["edge_embedding"],
        encoder["decoder"]["previous_embedding"][1:],
    )
    for table in tables:
        np.testing.assert_allclose(table[[2, 5]], [[1, 2, 3], [4, 5, 6]], atol=1e-5)
        assert np.isfinite(table).all()
    expected = np.log(run.statistics.probabilities(run.config.model.count_smoothing) + 1e-3)
    np.testing.assert_allclose(run.params["head"]["frequency"]["bias"], expected, atol=1e-5)
    assert run.step == 2
