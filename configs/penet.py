"""PE-Net (Zheng et al., 2023), which matches pairs with prototypes of the predicates.

    python train.py --config configs/penet.py[:small|:demo] --config.data=STORE

The paper starts its embeddings from GloVe: add --config.model.word_vectors=glove.6B.300d.txt.
docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import preset_config

MODEL = {
    "model.encoder": "penet",
    "model.head": "own",
}
PAPER = {
    "steps": 60_000,
    "batch_size": 8,
    "model.hidden_dim": 512,
    "model.pair_dim": 2048,
    "model.dropout": 0.2,
    "optimizer.name": "sgd",
    "optimizer.rate_per_image": 1e-3,
    "optimizer.weight_decay": 1e-4,
    "optimizer.schedule": "milestones",
    "optimizer.milestones": (28_000, 48_000),
    "sampling.max_pairs": 512,
    "sampling.max_related": 128,
}
# Chosen on validation data.
SMALL = {
    "steps": 6000,
    "batch_size": 32,
    "model.precision": "float32",
    "model.hidden_dim": 64,
    "model.pair_dim": 96,
    "model.dropout": 0.1,
    "optimizer.name": "adamw",
    "optimizer.rate_per_image": 1e-4,
    "optimizer.epsilon": 1e-7,
    "optimizer.weight_decay": 0.1,
    "optimizer.warmup_steps": 100,
    "optimizer.schedule": "cosine",
    "validation.every": 500,
    "validation.effect": "none",
}


def get_config(preset: str | None = None) -> ConfigDict:
    return preset_config(preset, MODEL, PAPER, SMALL)
