"""ResCAGCN (Yang et al., 2021), with PUM.

    python train.py --config configs/rescagcn_pum.py[:small|:demo] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import encoder_config


def get_config(preset: str | None = None) -> ConfigDict:
    return encoder_config("rescagcn", preset, pum=True)
