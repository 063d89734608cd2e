"""VCTree, supervised (Tang et al., 2019), with PUM.

    python train.py --config configs/vctree_pum.py[:small|:demo] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import encoder_config


def get_config(preset: str | None = None) -> ConfigDict:
    return encoder_config("vctree", preset, pum=True)
