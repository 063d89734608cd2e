"""VTransE (Zhang et al., 2017), under the causal head.

    python train.py --config configs/vtranse.py[:small|:demo] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import encoder_config


def get_config(preset: str | None = None) -> ConfigDict:
    return encoder_config("vtranse", preset)
