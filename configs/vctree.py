"""VCTree, supervised (Tang et al., 2019).

    python train.py --config configs/vctree.py[:small|:demo|:vgg] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import preset_config

MODEL = {
    "model.encoder": "vctree",
    "model.head": "own",
}
PAPER = {
    "steps": 50_000,
    "batch_size": 12,
    "model.hidden_dim": 512,
    "model.pair_dim": 4096,
    "optimizer.name": "sgd",
    "optimizer.rate_per_image": 0.01,
    "optimizer.weight_decay": 1e-4,
    "optimizer.schedule": "plateau",
}
# The uncertainty paper's setting, with the VGG16 detector. These change PAPER.
VGG = {
    "steps": 230_000,  # 20 epochs of VG150
    "batch_size": 5,
    "model.roi_rate": 0.1,
    "optimizer.rate_per_image": 1e-4,
    "optimizer.decay": 0.5,
    "sgdet.nms_overlap": 0.5,
    "validation.every": 11_500,
}
# Chosen on validation data.
SMALL = {
    "steps": 3000,
    "batch_size": 32,
    "model.hidden_dim": 64,
    "model.pair_dim": 128,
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
    return preset_config(preset, MODEL, PAPER, SMALL, VGG)
