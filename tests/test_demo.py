"""The demo's promises, and the manual's example."""

import re

import pytest
from helpers import ROOT, SHIPPED

import sgg_jax
from sgg_jax.config import overridden


@pytest.fixture(scope="module")
def frequency_recall(tmp_path_factory):
    run = sgg_jax.train(sgg_jax.load_config("freq:demo"), tmp_path_factory.mktemp("freq"))
    return run.evaluate().metrics["R@50"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SHIPPED if name != "freq"])
def test_every_learned_config_beats_freq_on_the_demo(name, frequency_recall, tmp_path, one_device):
    run = sgg_jax.train(sgg_jax.load_config(f"{name}:demo"), tmp_path, one_device)
    assert run.evaluate(effect="none").metrics["R@50"] > frequency_recall


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["motifs", "vctree", "transformer", "vtranse", "imp", "kern", "rescagcn"]
)
def test_every_encoder_beats_freq_in_sgdet_on_the_demo(name, tmp_path, one_device):
    def recall(name):
        config = overridden(sgg_jax.load_config(f"{name}:demo"), {"task": "sgdet"})
        return sgg_jax.train(config, tmp_path / name, one_device).evaluate().metrics["R@50"]

    assert recall(name) > recall("freq")


def test_the_manuals_comparison(tmp_path, monkeypatch, only_one_device):
    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs/comparing.md").read_text()
    exec(*re.findall(r"```python\n(.*?)```", manual, re.DOTALL), names := {})
    assert names["adjusted"].gain_over(names["plain"], "mR@100").low > 0
    assert (tmp_path / "comparison/comparison.html").exists()


def test_the_manuals_python_example(tmp_path, monkeypatch, one_device):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jax.local_devices", lambda local=one_device._devices: local)
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    exec(example, names := {})
    frequency = sgg_jax.train(sgg_jax.load_config("freq:demo"), "freq").evaluate("val")
    assert names["run"].evaluate("val", effect="none").metrics["R@50"] > frequency.metrics["R@50"]
