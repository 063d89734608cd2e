"""Neural Motifs in its original form (Zellers et al., 2018), with PUM.

    python train.py --config configs/smn_pum.py[:small|:demo|:vgg] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import load_config, overridden

PUM = {
    "pum.enabled": True,
    "pum.samples": 8,
    "pum.training_samples": 8,
    "pum.sample_weight": 0.1,
    "pum.entropy_weight": 1e-4,
}


def get_config(preset: str | None = None) -> ConfigDict:
    return overridden(load_config("smn", preset), PUM)
