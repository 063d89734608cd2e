"""A run keeps the code that it trained with, and runs no stranger's code unasked."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, tiny_config

import sgg_jax
from sgg_jax import SggError
from sgg_jax.runs.probes import function_probe, same_probe

pytestmark = pytest.mark.usefixtures("only_one_device")
MINE = """
from sgg_jax.config.loading import fusion_config
def doubled(c, v, z):
    return 2 * (c + v + z)
def get_config(preset=None):
    return fusion_config(doubled, preset)
"""
SIGN_OF_LIFE = "open('ran', 'w').close()\n"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    yield
    sys.modules.pop("helper", None)


@pytest.fixture
def mine(store):
    Path("mine.py").write_text(MINE)
    return sgg_jax.train(tiny_config(store, {"steps": 2}, "mine.py:small"), "run")


def scores(run):
    return run.scores(run.examples()[0], "none").triple_scores


def test_a_run_keeps_its_fusion_when_the_file_is_edited_or_gone(mine, store, command):
    trained, plain = scores(mine), scores(sgg_jax.load_run("run", fusion="sum"))
    np.testing.assert_allclose(np.diff(np.log(trained)), 2 * np.diff(np.log(plain)), atol=1e-4)

    Path("mine.py").write_text(MINE.replace("2 *", "-2 *"))
    status, _, errors = command("evaluate", "--workdir", "run")
    assert status == 0 and "mine.py:doubled has changed since training" in errors
    np.testing.assert_array_equal(scores(sgg_jax.load_run("run")), trained)
    with pytest.raises(SggError, match=r"cannot resume.*now computes something else"):
        sgg_jax.train(tiny_config(store, {"steps": 2}, "mine.py:small"), "run")

    # A comment and a move change nothing that it computes.
    Path("mine.py").unlink()
    np.testing.assert_array_equal(scores(sgg_jax.load_run("run")), trained)
    Path("moved.py").write_text(f"# Notes\n{MINE}")
    resumed = sgg_jax.train(tiny_config(store, {"steps": 2}, "moved.py:small"), "run")
    np.testing.assert_array_equal(scores(resumed), trained)


@pytest.mark.slow
def test_a_comparison_never_reuses_weights_under_edited_code(mine, store):
    changes = TINY | {"data": store, "steps": 2}
    options = {"seeds": [0], "changes": changes, "samples": 1}
    sgg_jax.compare(["mine.py:small"], **options)
    Path("mine.py").write_text(MINE.replace("2 *", "3 *"))
    with pytest.raises(SggError, match="now computes something else"):
        sgg_jax.compare(["mine.py:small"], **options)
    sgg_jax.train(tiny_config(store, {"steps": 2, "seed": 1}, "mine.py:small"), "tripled")
    assert [row.name for row in sgg_jax.compare(["run", "tripled"], samples=1).rows] == [
        "run, TDE",
        "tripled, TDE",
    ]


def test_a_change_in_what_the_fusion_imports_is_noticed(store):
    Path("helper.py").write_text("FACTOR = 2")
    Path("mine.py").write_text(f"import helper\n{MINE.replace('2 *', 'helper.FACTOR *')}")
    sgg_jax.train(tiny_config(store, {"steps": 2}, "mine.py:small"), "run")
    sys.modules["helper"].FACTOR = 2.01
    with pytest.raises(SggError, match="or code that this imports, has changed since training"):
        sgg_jax.load_run("run")


def test_the_probe_tells_a_change_from_rounding():
    import jax

    def probe(function):
        return function_probe(function, 51)

    plain = probe(lambda c, v, z: c + v + z)
    assert same_probe(plain, probe(lambda c, v, z: (3 * z + 3 * v) / 3 + c))
    for changed in (
        lambda c, v, z: c + v + 1.001 * z,
        lambda c, v, z: c + v + z.clip(-50, 50),
        lambda c, v, z: c + v + z[:, ::-1],
        lambda c, v, z: c + v + jax.lax.stop_gradient(z),
        lambda c, v, z: (c + v + z).at[:, 50].set(0),
    ):
        assert not same_probe(plain, probe(changed))


@pytest.mark.parametrize("source", ["helper", "helper.py", "{}/helper.py", "theirs.helper"])
def test_a_downloaded_run_runs_no_code_unasked(run, tmp_path, command, source):
    reference = f"{source.format(tmp_path)}:f"
    record = shutil.copytree(run.path, tmp_path / "theirs") / "config.json"
    record.write_text(record.read_text().replace('"dist"', json.dumps(reference)))
    for file in ("helper.py", "theirs/helper.py"):
        Path(file).write_text(f"{SIGN_OF_LIFE}def f(c, v, z):\n    return c + v")
    with pytest.raises(SggError, match="pass --trust-code"):
        sgg_jax.load_run("theirs")
    for line in ("evaluate --workdir theirs", "predict theirs a.jpg", "compare freq:demo theirs"):
        status, _, errors = command(*line.split(), *["--data", run.config.data] * ("freq" in line))
        assert status == 1 and "pass --trust-code" in errors
    assert not Path("ran").exists()
    assert sgg_jax.load_run("theirs", trust_code=True).step and Path("ran").exists()
    assert sgg_jax.load_run("theirs", fusion=reference).step
    with pytest.raises(SggError, match="pass --trust-code"):
        sgg_jax.load_run("theirs")


def test_trust_belongs_to_the_user_and_to_the_very_code(mine, command, monkeypatch, tmp_path):
    copy = shutil.copytree("run", "tampered") and Path("tampered/trained_fusion.py")
    copy.write_text(SIGN_OF_LIFE + MINE)
    with pytest.raises(SggError, match="pass --trust-code"):
        sgg_jax.load_run("tampered")
    assert not Path("ran").exists()

    monkeypatch.setattr("platformdirs.user_state_path", lambda _: tmp_path / "another user")
    Path("mine.py").unlink()
    assert command("evaluate", "--workdir", "run")[0] == 1
    assert command("evaluate", "--workdir", "run", "--trust-code")[0] == 0
