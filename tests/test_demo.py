"""The demo's promises."""

import pytest
from helpers import SHIPPED

import sgg_jax
from sgg_jax.config.loading import overridden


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
    "name", ["motifs", "vctree", "transformer", "vtranse", "imp", "kern", "rescagcn", "penet"]
)
def test_every_encoder_beats_freq_in_sgdet_on_the_demo(name, tmp_path, one_device):
    def recall(name):
        config = overridden(sgg_jax.load_config(f"{name}:demo"), {"task": "sgdet"})
        return sgg_jax.train(config, tmp_path / name, one_device).evaluate().metrics["R@50"]

    assert recall(name) > recall("freq")
