"""What a method of your own is written with. docs/own-method.md shows how.

A part is any `flax.linen.Module`, so nothing here is required.
"""

from sgg_jax.config.schema import Effect, Fraction, Positive
from sgg_jax.data.batch import Batch
from sgg_jax.data.resampling import Visits
from sgg_jax.data.scenes import FeatureMaps, Scene
from sgg_jax.models.encoders.inputs import Position, class_probabilities
from sgg_jax.models.geometry import box_geometry, pair_geometry
from sgg_jax.models.interface import DataInfo, Encoded, Outputs, PairFeatures, Part
from sgg_jax.models.label_tables import label_table
from sgg_jax.models.labelling import predicted_labels
from sgg_jax.models.layers import BatchNorm, Dense, LayerNorm, dropout
from sgg_jax.models.pair_tables import FrequencyTable
from sgg_jax.models.rows import (
    image_means,
    object_keys,
    pair_keys,
    same_image,
    shared_key,
    sum_pairs,
)
from sgg_jax.models.weights import constant, embeddings, weight
from sgg_jax.ops.matmul import matmul
from sgg_jax.vision.pooling import roi_align
from sgg_jax.vision.resizing import PaddedSquare, ShorterSide, Stretched

__all__ = [
    "Batch", "BatchNorm", "DataInfo", "Dense", "Effect", "Encoded", "FeatureMaps", "Fraction",
    "FrequencyTable", "LayerNorm", "Outputs", "PaddedSquare", "PairFeatures", "Part", "Position",
    "Positive", "Scene", "ShorterSide", "Stretched", "Visits", "box_geometry",
    "class_probabilities",
    "constant", "dropout", "embeddings", "image_means", "label_table", "matmul", "object_keys",
    "pair_geometry", "pair_keys", "predicted_labels", "roi_align", "same_image", "shared_key",
    "sum_pairs", "weight",
]  # fmt: skip
