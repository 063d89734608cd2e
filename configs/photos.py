"""The shipped model's relations: a small `mlp` that takes any object name.

    sgg train-predictor --scenes DATASET --photos DATASET --out RUN

That command trains it among detector-like boxes, and adds a detector. docs/model-card.md has the
scores.
"""

from ml_collections import ConfigDict

from sgg_jax.config import load_config, overridden

CHANGES = {
    "model.text_labels": True,
    "model.count_mixing": 0.0,  # a table of counts has no row for a new name
    "model.precision": "float32",
    "model.pair_dropout": 0.2,
    "adjustment.enabled": False,
    "sampling.max_pairs": 48,
}


def get_config(preset: str | None = None) -> ConfigDict:
    return overridden(load_config("mlp", preset or "small"), CHANGES)
