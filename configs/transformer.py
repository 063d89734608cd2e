"""The Transformer encoder of Tang's 2020 benchmark.

    python train.py --config configs/transformer.py[:small|:demo] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import encoder_config


def get_config(preset: str | None = None) -> ConfigDict:
    return encoder_config("transformer", preset)
