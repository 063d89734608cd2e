"""The recipe that we recommend: a Transformer, the MLP head and logit adjustment.

    python train.py --config configs/best.py[:small|:demo] --config.data=STORE

docs/results.md has its scores, its run time and the ablation behind it.
"""

from ml_collections import ConfigDict

from sgg_jax.config import best_config


def get_config(preset: str | None = None) -> ConfigDict:
    return best_config(preset)
