"""FREQ, the baseline that counts predicates for each pair of classes and trains no further.

    python train.py --config configs/freq.py[:small|:demo|:vgg] --config.data=STORE

docs/results.md has its scores and run times.
"""

from ml_collections import ConfigDict

from sgg_jax.config import preset_config


def get_config(preset: str | None = None) -> ConfigDict:
    vgg = {"sgdet.nms": "per_class"}
    return preset_config(preset, {"model.head": "frequency"}, paper={}, small={}, vgg=vgg)
