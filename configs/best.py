"""The recipe that we recommend: a Transformer, an ensemble of MLP heads and logit adjustment.

    python train.py --config configs/best.py[:small|:demo] --config.data=STORE

docs/results.md has its scores and its run time.
"""

from ml_collections import ConfigDict

from sgg_jax.config import preset_config

MODEL = {
    "batch_size": 32,
    "adjustment.enabled": True,
    "adjustment.strength": 0.7,  # a small validation split would choose it less well
    "adjustment.usual_boxes": 8,
    "model.encoder": "transformer",
    "model.head": "mlp",
    "model.heads": 4,
    "model.object_layers": 1,
    "model.edge_layers": 1,
    "model.members": 4,
    "model.pair_layers": 1,
    "model.pair_dropout": 0.25,
    "model.label_scale": 8.0,
    "model.log_prior": True,
    "model.count_pairs": "all",
    "model.count_mixing": 0.15,
    "loss.predicates": "all",
    "optimizer.name": "adamw",
    "optimizer.epsilon": 1e-7,
    "optimizer.weight_decay": 0.1,
    "optimizer.warmup_steps": 100,
    "optimizer.schedule": "cosine",
    "sampling.max_pairs": 16,
    "sampling.max_related": 12,
    "sampling.flips": True,
    "sgdet.matches": 1,  # with more, related pairs would crowd out all others
    "sgdet.max_pairs": 96,
    "sgdet.max_related": 72,
    "validation.every": 6000,
    "validation.effect": "none",
}
# For all of VG150 and features from photos. Scaled from SMALL, and not tuned.
PAPER = {
    "steps": 18_000,
    "model.hidden_dim": 256,
    "model.pair_dim": 512,
    "optimizer.rate_per_image": 4e-5,
}
# Chosen by cross-validation on the training scenes.
SMALL = {
    "steps": 6000,
    "model.precision": "float32",
    "model.hidden_dim": 64,
    "model.embed_dim": 32,
    "model.pair_dim": 128,
    "optimizer.rate_per_image": 1.5e-4,
}


def get_config(preset: str | None = None) -> ConfigDict:
    return preset_config(preset, MODEL, PAPER, SMALL)
