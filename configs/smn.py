"""Neural Motifs in its original form, with stacked highway LSTMs (Zellers et al., 2018).

    python train.py --config configs/smn.py[:small|:demo|:vgg] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import preset_config

MODEL = {
    "model.encoder": "smn",
    "model.head": "own",
}
PAPER = {
    "steps": 192_000,  # 20 epochs of VG150
    "batch_size": 6,
    "model.hidden_dim": 512,
    "model.pair_dim": 4096,
    "model.object_layers": 2,
    "model.edge_layers": 4,
    "model.dropout": 0.1,
    "optimizer.name": "sgd",
    "optimizer.rate_per_image": 1e-3,
    "optimizer.weight_decay": 1e-4,
    "optimizer.schedule": "plateau",
    "optimizer.patience": 3,
    "optimizer.max_decays": 1,
    "validation.every": 9600,
}
# The uncertainty paper's setting, with the VGG16 detector. These change PAPER.
VGG = {
    "model.roi_rate": 0.1,
}
# The sizes and rates of motifs.py, not tuned again.
SMALL = {
    "steps": 3000,
    "batch_size": 32,
    "model.hidden_dim": 64,
    "model.pair_dim": 128,
    "model.object_layers": 2,
    "model.edge_layers": 2,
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
