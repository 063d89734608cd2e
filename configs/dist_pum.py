"""Causal Motifs with the DIST fusion and PUM, evaluated with TDE.

    python train.py --config configs/dist_pum.py[:small|:demo] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import fusion_config


def get_config(preset: str | None = None) -> ConfigDict:
    return fusion_config("dist", preset, pum=True)
