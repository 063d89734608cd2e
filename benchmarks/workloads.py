"""Generated scenes and features of the papers' sizes."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from sgg_jax.data.dataset import Dataset
from sgg_jax.data.scenes import Features, FeatureSpec, Scene, ordered_pairs, union_count
from sgg_jax.data.store.layout import Contents
from sgg_jax.data.store.writing import SceneFeatures, write_store
from sgg_jax.data.vocabulary import Vocabulary

BOX_COUNTS = (4, 7, 9, 11, 12, 14, 17, 24)  # 12.25 on average, like VG150's 12.3
FEATURE_DIM = 4096


def numbered_classes(objects: int) -> Vocabulary:
    return Vocabulary(tuple(f"o{i}" for i in range(objects)), tuple(f"p{i}" for i in range(50)))


VOCABULARY = numbered_classes(150)


def random_box_counts(images: int) -> list[int]:
    """With the mean of VG150's test split, 12.3, and a deviation of 6.7."""
    return (2 + np.random.default_rng(0).gamma(2.6, 4.15, images)).astype(int).tolist()


def random_scene(
    image_id: int, objects: int, random: np.random.Generator, classes: int = 150
) -> Scene:
    corner = random.uniform(0, 500, (objects, 2))
    boxes = np.hstack([corner, corner + random.uniform(10, 300, (objects, 2))]).astype(np.float32)
    pairs = random.choice(ordered_pairs(objects), max(objects // 2, 1))
    predicates = random.integers(1, len(VOCABULARY.predicates) + 1, len(pairs))
    relations = np.column_stack([pairs[:, 0], predicates, pairs[:, 1]]).astype(np.int32)
    labels = random.integers(1, classes + 1, objects, np.int32)
    return Scene(image_id, 800, 800, boxes, labels, relations)


def write_random_store(
    target: Path | IO[bytes],
    box_counts: Mapping[str, Sequence[int]],
    directed: bool,
    classes: int = 150,
) -> None:
    """Writes a store with one scene for each of a split's box counts."""
    random = np.random.default_rng(0)
    spec = FeatureSpec("random", 1, FEATURE_DIM, FEATURE_DIM, directed, detector_logits=True)
    # Rows are drawn from a pool, because drawing every number would take longer than the runs.
    pool = np.maximum(random.normal(size=(1024, FEATURE_DIM)), 0).astype(np.float16)

    def extract(split: str, first: int) -> Iterator[SceneFeatures]:
        for count in box_counts[split][first:]:
            roi, union = (random.choice(pool, n) for n in (count, union_count(count, directed)))
            logits = random.normal(size=(count, classes + 1))
            yield SceneFeatures(Features(roi, union, logits))

    splits = {
        name: [random_scene(index, count, random, classes) for index, count in enumerate(counts)]
        for name, counts in box_counts.items()
    }
    write_store(target, Contents(Dataset(numbered_classes(classes), splits), spec), extract)
