"""VCTree with hybrid learning: supervised training, then reinforcement of the tree.

    python train.py --config configs/vctree_hl.py[:small|:demo|:vgg] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import load_config, overridden

REINFORCEMENT = {
    "paper": {"reinforcement.steps": 20_000, "reinforcement.batch_size": 1},
    "vgg": {"reinforcement.steps": 20_000, "reinforcement.batch_size": 1},
    "small": {"reinforcement.steps": 500, "reinforcement.batch_size": 16},
    "demo": {"reinforcement.steps": 100, "reinforcement.batch_size": 16},
}


def get_config(preset: str | None = None) -> ConfigDict:
    return overridden(load_config("vctree", preset), REINFORCEMENT[preset or "paper"])
