"""KERN (Chen et al., 2019).

    python train.py --config configs/kern.py[:small|:demo|:vgg] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import preset_config

MODEL = {
    "model.encoder": "kern",
    "model.head": "own",
}
PAPER = {
    "steps": 720_000,  # 25 epochs of VG150
    "batch_size": 2,
    "model.hidden_dim": 512,
    "model.rounds": 3,
    "optimizer.name": "adamw",
    "optimizer.rate_per_image": 1e-5,
    "optimizer.epsilon": 1e-3,
    "optimizer.weight_decay": 0.0,
    "optimizer.schedule": "plateau",
    "optimizer.max_decays": 2,
    "sampling.max_pairs": 256,
    "sampling.max_related": 64,
    "validation.every": 28_800,
}
# The uncertainty paper's setting, with the VGG16 detector. These change PAPER.
VGG = {
    "model.roi_rate": 0.1,
    "sgdet.nms": "per_class",
}
# Chosen on validation data.
SMALL = {
    "steps": 4000,
    "batch_size": 32,
    "model.hidden_dim": 16,
    "model.rounds": 1,
    "model.count_pairs": "all",
    "model.count_smoothing": 100.0,
    "model.precision": "float32",
    "optimizer.name": "adamw",
    "optimizer.rate_per_image": 1e-4,
    "optimizer.epsilon": 1e-7,  # its gradients are small, so a large ε would drown them
    "optimizer.weight_decay": 0.03,
    "optimizer.warmup_steps": 100,
    "optimizer.schedule": "cosine",
    "validation.every": 500,
    "validation.effect": "none",
}


def get_config(preset: str | None = None) -> ConfigDict:
    return preset_config(preset, MODEL, PAPER, SMALL, VGG)
