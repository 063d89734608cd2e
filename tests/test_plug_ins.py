"""Parts from a user's own file."""

import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import ROOT, after_step, assert_trees_close, new_model, tiny_config
from scipy.special import log_softmax

import sgg_jax
from sgg_jax import SggError
from sgg_jax._internal.devices import Devices
from sgg_jax.config.loading import overridden, settings_from
from sgg_jax.data.packing import EMPTY
from sgg_jax.data.store.opening import open_store
from sgg_jax.models.variables import decay_mask
from sgg_jax.training.batches import TrainingBatches

EXAMPLE = (ROOT / "examples/my_method.py").read_text()
OTHERS = """
import flax.linen as nn
import jax.numpy as jnp
from sgg_jax.parts import DataInfo

class Peeking(nn.Module):
    @nn.compact
    def __call__(self, batch):
        self.sow("intermediates", "labels", batch.labels)
        return nn.Dense(4)(batch.roi_features)

class Head(nn.Module):
    sizes: tuple[int, ...] = (6,)

    @nn.compact
    def __call__(self, encoded, batch):
        x = jnp.hstack([encoded.context[batch.subjects], encoded.context[batch.objects]])
        for size in self.sizes:
            x = nn.tanh(nn.Dense(size)(x))
        self.sow("losses", "constant", 0.25)
        self.sow("losses", "per_pair", batch.subjects * 1.0)
        return x

class Cosine(nn.Module):
    data: DataInfo
    scale: float = 8.0

    @nn.compact
    def __call__(self, features, batch, train):
        x = nn.BatchNorm(not train)(features, mask=batch.pair_mask[:, None])
        x = nn.Dropout(0.1, deterministic=not train)(x)
        return self.scale * nn.Dense(self.data.predicates)(nn.LayerNorm()(x))

class PerPair(nn.Module):
    def __call__(self, batch):
        return batch.union_features

class Failing(nn.Module):
    def __call__(self, batch):
        return batch.features

class Needy(nn.Module):
    width: int

def summed(logits, targets):
    return (logits * targets).sum()

def too_far(scenes, random):
    return [len(scenes)]
"""
OWN = {
    "task": "sgcls", "model.encoder": "others.py:Peeking", "model.head": "others.py:Head",
    "model.classifier": "others.py:Cosine", "model.sizes": "[5, 7]", "pum.enabled": True,
}  # fmt: skip


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(EXAMPLE)
    Path("others.py").write_text(OTHERS)


def mine(store, changes=None):
    return tiny_config(store, changes, "mine.py:small")


def test_each_part_has_its_own_settings(store):
    flags = {"model.depth": "3", "loss.gamma": "0.5", "sampling.threshold": ".2"}
    settings = settings_from(mine(store, flags))
    assert (settings.model.depth, settings.loss.gamma, settings.sampling.threshold) == (3, 0.5, 0.2)
    model, variables = new_model(mine(store, flags))
    assert len(variables["batch_stats"]["encoder"]) == 3
    assert decay_mask(model)["encoder"]["Dense_0"] == {"kernel": True, "bias": False}
    # For an ablation, the settings of a replaced part go with it.
    plain = overridden(sgg_jax.load_config("mine.py"), {"loss.name": "cross_entropy"})
    assert settings_from(plain).loss.options == {}


@pytest.mark.usefixtures("only_one_device")
@pytest.mark.slow
def test_a_method_resumes_exactly_and_only_under_the_same_code(store, one_cpu, monkeypatch):
    changes = {"sampling.threshold": 0.5}
    whole = sgg_jax.train(mine(store, changes), "whole", one_cpu)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, 13, lambda _: os.kill(os.getpid(), signal.SIGINT))
        sgg_jax.train(mine(store, changes), "broken", one_cpu)
    for old, new, kind in [
        ("Dropout(0.1", "Dropout(0.2", "encoder"),
        ("weights[2] * prior", "prior", "fusion"),
        ("1e-6", "1e-5", "loss"),
        ("clip(min=1)", "clip(min=2)", "sampler"),
    ]:
        Path("mine.py").write_text(EXAMPLE.replace(old, new))
        with pytest.raises(SggError, match=f"cannot resume, as the {kind} .* something else"):
            sgg_jax.train(mine(store, changes), "broken", one_cpu)
    example = whole.examples()[0]
    Path("mine.py").write_text(EXAMPLE.replace("nn.relu", "nn.tanh"))
    assert sgg_jax.load_run("whole").predict(example) == whole.predict(example)

    reworded = EXAMPLE.replace("Lets each", "Makes each") + "\ndef unrelated(): pass  # new\n"
    Path("moved.py").write_text(reworded)
    resumed = sgg_jax.train(tiny_config(store, changes, "moved.py:small"), "broken", one_cpu)
    assert resumed.step == whole.step
    assert_trees_close(resumed.variables, whole.variables)
    assert whole.variables["batch_stats"]["encoder"]["BatchNorm_0"]["mean"].any()
    assert (whole.params["head"]["fusion"]["weights"] != 1).all()
    tde, plain = (whole.scores(example, effect).triple_scores for effect in ("tde", "none"))
    assert tde.std() > 0 and not np.allclose(tde, plain)

    saved = sgg_jax.load_run(sgg_jax.load_run("whole").save("saved"))
    assert saved.predict(example) == whole.predict(example)
    monkeypatch.setattr("platformdirs.user_state_path", lambda _: Path("another user"))
    with pytest.raises(SggError, match="pass --trust-code"):
        sgg_jax.load_run("whole")


@pytest.mark.usefixtures("only_one_device")
def test_a_users_loss_is_used_and_needs_trust_only_to_compute_it(store, monkeypatch):
    changes = {"loss.name": "mine.py:focal", "loss.gamma": 3, "steps": 2}
    run = sgg_jax.train(tiny_config(store, changes, "imp:small"), "run")
    batch = run.batch([run.examples()[0]])
    logits = np.asarray(jax.jit(run.model.apply)(run.variables, batch).predicate_logits)
    log_p = log_softmax(logits, axis=1)[np.arange(len(logits)), batch.predicates][batch.pair_mask]
    loss, _ = jax.jit(run.loss)(run.variables, batch, jax.random.key(0))
    assert loss == pytest.approx(-((1 - np.exp(log_p)) ** 3 * log_p).mean(), rel=1e-4)

    monkeypatch.setattr("platformdirs.user_state_path", lambda _: Path("another user"))
    theirs = sgg_jax.load_run("run")
    for call in (lambda: theirs.loss(run.variables, batch, None), lambda: theirs.save("copy")):
        with pytest.raises(SggError, match="pass --trust-code"):
            call()


def test_a_head_and_a_classifier_train_with_pum_on_more_devices_than_scenes(store, monkeypatch):
    config = tiny_config(store, OWN | {"batch_size": 6, "steps": 4})
    run = sgg_jax.train(config, "run", Devices(jax.devices("cpu")))
    assert run.params["head"]["Dense_1"]["kernel"].shape == (5, 7)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.variables))
    assert run.variables["batch_stats"]["classifier"]["BatchNorm_0"]["mean"].any()
    example = run.examples()[0]
    first, second = (run.scores(example, seed=seed).triple_scores for seed in (0, 1))
    assert not np.allclose(first, second)
    # The true labels are hidden from a model that must predict them.
    assert run.internals(example)["labels"].tolist() == [0] * len(example.scene.boxes)
    batch = run.batch([example])
    _, (terms, state) = jax.jit(run.loss)(run.variables, batch, jax.random.key(0))
    assert terms["constant"] == 0.25 and set(state) == {"averages", "batch_stats"}
    assert terms["per_pair"] == pytest.approx((len(example.scene.boxes) - 1) / 2)


@pytest.mark.usefixtures("only_one_device")
def test_a_change_in_what_a_module_imports_is_noticed(store, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("beside_mine.py").write_text("SLOPE = 0.1")
    leaky = EXAMPLE.replace("nn.relu(x)", "nn.leaky_relu(x, beside_mine.SLOPE)")
    Path("mine.py").write_text(leaky + "import beside_mine")
    sgg_jax.train(mine(store, {"steps": 2}), "run")
    monkeypatch.setattr("beside_mine.SLOPE", 0.2)
    with pytest.raises(SggError, match="or code that this imports, has changed since training"):
        sgg_jax.load_run("run")
    with pytest.raises(SggError, match="code that its parts import now computes something else"):
        sgg_jax.train(mine(store, {"steps": 2}), "run")


def test_an_epoch_visits_what_the_sampler_drew_in_few_shapes(store, one_device):
    split, drawn = open_store(store)["train"], []

    def sampler(scenes, random):
        drawn.append(random.integers(len(scenes), size=random.integers(30, 90)))
        return drawn[-1]

    settings = settings_from(tiny_config(store, {"steps": 200}))
    batches = TrainingBatches(split, settings, sampler, one_device)
    steps = list(batches._steps(0))
    visited = np.concatenate([scenes[slots[slots != EMPTY]] for _, (scenes, _), slots, _ in steps])
    assert [step for step, *_ in steps] == list(range(len(steps)))
    assert sorted(visited) == sorted(np.concatenate(drawn[1:])) and len(drawn) > 20
    assert len({shape for *_, shape in steps}) <= 6
    for _, (scenes, _), slots, shape in steps:
        counts = split.object_counts[scenes[slots[slots != EMPTY]]]
        assert counts.sum() <= shape.objects and (counts * (counts - 1)).sum() <= shape.pairs
    np.testing.assert_equal(next(batches._steps(150)), steps[150])


def test_penet_works_from_a_copy_outside_the_package(store):
    shutil.copy(ROOT / "sgg_jax/methods/penet.py", "copied.py")
    imports = [
        line for line in Path("copied.py").read_text().splitlines() if "from sgg_jax" in line
    ]
    assert all(
        line.startswith(("from sgg_jax import parts", "from sgg_jax.parts")) for line in imports
    )
    ours, theirs = (
        new_model(tiny_config(store, {"model.encoder": name}, "penet:small"))[1]
        for name in ("penet", "copied.py:PeNet")
    )
    assert_trees_close(theirs, ours)


@pytest.mark.usefixtures("only_one_device")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.encoder": "others.py:PerPair"}, r"encoder must return .*\[objects=5, width\]"),
        ({"model.encoder": "others.py:Failing"}, r"others.py:\d+: AttributeError: .*'features'"),
        ({"model.encoder": "others.py:Needy"}, "model.width has no default"),
        ({"model.encoder": "others.py:Absent"}, "others.py: defines no 'Absent'"),
        ({"model.encoder": "absent.py:Mine"}, "absent.py: no such file"),
        ({"model.fusion": "jax.numpy:vdot"}, r"fusion must return .* but gave the shape \(\)"),
        ({"model.fusion": "mfb", "model.merge_dim": 10}, "must be a multiple of"),
        ({"loss.name": "others.py:summed"}, r"loss must return an array of shape \[pairs="),
        ({"loss.name": "others.py:Head"}, "the loss .* must be a function"),
        ({"loss.name": "mine.py:focal", "loss.gama": 1}, "Did you mean 'loss.gamma'"),
        ({"loss.name": "mine.py:focal", "loss.gamma": "high"}, "loss.gamma cannot be 'high'"),
        ({"sampling.name": "others.py:too_far"}, r"from 0 to 47, but gave \[48\]"),
    ],
)
def test_a_part_that_cannot_work_is_named_with_the_cause(store, changes, message):
    with pytest.raises(SggError, match=message):
        sgg_jax.train(tiny_config(store, changes), "run")
