"""The Transformer encoder of Tang's 2020 benchmark.

    python train.py --config configs/transformer.py[:small|:demo] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import preset_config

MODEL = {
    "model.encoder": "transformer",
    "model.head": "own",
}
PAPER = {
    "steps": 16_000,
    "batch_size": 16,
    "model.hidden_dim": 512,
    "model.pair_dim": 4096,
    "model.heads": 8,
    "model.object_layers": 4,
    "model.edge_layers": 2,
    "optimizer.name": "sgd",
    "optimizer.rate_per_image": 1e-3,
    "optimizer.weight_decay": 1e-4,
    "optimizer.schedule": "milestones",
    "optimizer.milestones": (10_000,),
}
# Chosen on validation data.
SMALL = {
    "steps": 3000,
    "batch_size": 32,
    "model.hidden_dim": 64,
    "model.pair_dim": 128,
    "model.heads": 4,
    "model.object_layers": 1,
    "model.edge_layers": 1,
    "model.count_smoothing": 300.0,
    "model.precision": "float32",
    "optimizer.name": "adamw",
    "optimizer.rate_per_image": 2e-4,
    "optimizer.epsilon": 1e-4,
    "optimizer.weight_decay": 0.1,
    "optimizer.warmup_steps": 100,
    "optimizer.schedule": "cosine",
    "validation.every": 500,
    "validation.effect": "none",
}


def get_config(preset: str | None = None) -> ConfigDict:
    return preset_config(preset, MODEL, PAPER, SMALL)
