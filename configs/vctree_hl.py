"""VCTree with hybrid learning: supervised training, then reinforcement of the tree.

    python train.py --config configs/vctree_hl.py[:small|:demo] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import encoder_config


def get_config(preset: str | None = None) -> ConfigDict:
    return encoder_config("vctree", preset, reinforced=True)
