"""Iterative Message Passing (Xu et al., 2017).

    python train.py --config configs/imp.py[:small|:demo|:vgg] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import preset_config

MODEL = {
    "model.encoder": "imp",
    "model.head": "own",
}
PAPER = {
    "steps": 50_000,
    "batch_size": 12,
    "model.hidden_dim": 512,
    "model.rounds": 3,
    "model.roi_rate": 0.1,  # with `finetune`
    "optimizer.name": "sgd",
    "optimizer.rate_per_image": 1e-3,
    "optimizer.weight_decay": 1e-4,
    "optimizer.schedule": "plateau",
}
# The uncertainty paper's setting, with the VGG16 detector. These change PAPER.
VGG = {
    "steps": 192_000,  # 20 epochs of VG150
    "batch_size": 6,
    "optimizer.patience": 3,
    "optimizer.max_decays": 1,
    "validation.every": 9600,
    "sgdet.nms": "per_class",
}
# Chosen on validation data.
SMALL = {
    "steps": 6000,
    "batch_size": 32,
    "model.hidden_dim": 128,
    "model.rounds": 2,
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
