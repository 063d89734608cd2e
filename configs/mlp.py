"""A Transformer, one MLP head and logit adjustment. `photos` is built on it.

    python train.py --config configs/mlp.py[:small|:demo] --config.data=STORE

docs/results.md has its scores and its run time.
"""

from ml_collections import ConfigDict

from sgg_jax.config import preset_config

MODEL = {
    "batch_size": 32,
    "adjustment.enabled": True,
    "model.encoder": "transformer",
    "model.head": "mlp",
    "model.heads": 4,
    "model.object_layers": 1,
    "model.edge_layers": 1,
    "model.pair_layers": 2,
    "model.pair_dropout": 0.4,
    "model.count_pairs": "all",
    "model.count_mixing": 0.15,
    "loss.predicates": "all",
    "optimizer.name": "adamw",
    "optimizer.epsilon": 1e-7,
    "optimizer.weight_decay": 0.3,
    "optimizer.warmup_steps": 100,
    "optimizer.schedule": "cosine",
    "sampling.max_pairs": 32,
    "sampling.flips": True,
    "sgdet.matches": 1,  # with more, related pairs would crowd out all others
    "sgdet.max_pairs": 96,
    "validation.every": 4000,
    "validation.effect": "none",
}
# For all of VG150 and features from photos. Scaled from SMALL, and not tuned.
PAPER = {
    "steps": 36_000,
    "model.hidden_dim": 256,
    "model.pair_dim": 768,
    "optimizer.rate_per_image": 3e-5,
}
# Chosen on validation data.
SMALL = {
    "steps": 12_000,
    "model.hidden_dim": 64,
    "model.pair_dim": 192,
    "optimizer.rate_per_image": 1e-4,
}


def get_config(preset: str | None = None) -> ConfigDict:
    return preset_config(preset, MODEL, PAPER, SMALL)
