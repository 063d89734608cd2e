"""ResCAGCN (Yang et al., 2021).

    python train.py --config configs/rescagcn.py[:small|:demo|:vgg] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import preset_config

MODEL = {
    "model.encoder": "rescagcn",
    "model.head": "own",
}
PAPER = {
    "steps": 108_000,  # 15 epochs of VG150
    "batch_size": 8,
    "model.hidden_dim": 512,
    "model.pair_dim": 1024,
    "model.heads": 8,
    "optimizer.name": "adamw",
    "optimizer.rate_per_image": 1e-5,
    "optimizer.epsilon": 1e-3,
    "optimizer.weight_decay": 0.0,
    "optimizer.schedule": "milestones",
    "optimizer.milestones": (50_400, 86_400),
    "sampling.max_pairs": 256,
    "sampling.max_related": 64,
    "validation.every": 7200,
}
# The uncertainty paper's setting, with the VGG16 detector. These change PAPER.
VGG = {
    "model.roi_rate": 0.1,
}
# Chosen on validation data.
SMALL = {
    "steps": 3000,
    "batch_size": 32,
    "model.hidden_dim": 64,
    "model.pair_dim": 128,
    "model.heads": 4,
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
    return preset_config(preset, MODEL, PAPER, SMALL, VGG)
