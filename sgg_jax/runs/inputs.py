"""Turns what a user has, a store or a described scene, into the examples that a run reads."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from sgg_jax.config.schema import Settings
from sgg_jax.data.batch import Batch, Item, pack
from sgg_jax.data.given_boxes import described_image, with_given_boxes
from sgg_jax.data.packing import Shape
from sgg_jax.data.pairs import annotated_pairs, candidate_pairs, recall_shares
from sgg_jax.data.photos import photos_in, scene_photo
from sgg_jax.data.scenes import Example, Examples, FeatureSpec, MapSpec, Scene, pair_rows
from sgg_jax.data.store.opening import open_store
from sgg_jax.data.store.reading import Split, Store
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.features import layout
from sgg_jax.features.extractors import Extractor, MapExtractor
from sgg_jax.features.loading import RUN_FILE, stored_network
from sgg_jax.features.stored_photos import StoredPhotos
from sgg_jax.features.user_arrays import FEATURE_KEYS, Arrays, user_example

SceneInput = Example | Mapping[str, Any]


@dataclass
class RunInputs:
    path: Path
    config: Settings
    features: FeatureSpec
    vocabulary: Vocabulary
    maps: MapSpec | None
    trust_code: bool

    @cached_property
    def extractor(self) -> Extractor:
        """Computes this run's kind of features, with the run's own copy of any weights."""
        if self.features.weights:
            file = self.path / RUN_FILE
            network = stored_network(file.read_bytes(), file, trust_code=self.trust_code)
            return (MapExtractor if self.maps else Extractor)(network, self.vocabulary)
        if self.features.is_users_own:
            raise SggError(
                f"{self.path}: reads your own features, which it cannot compute from a photo. In "
                "Python, give `run.predict` a scene with its `roi`"
            )
        if self.features != layout.SPEC:
            raise SggError(
                f"{self.path}: reads {self.features}, which no photo or box can give; train on a "
                "store from `sgg extract`, or in Python pass one of `run.examples()`"
            )
        return Extractor(None, self.vocabulary)

    def store(self, data: str | Path | None = None) -> Store:
        """Opens the store trained on, or another with the same kind of features."""
        store = open_store(self.config.data if data is None else data, self.config.task == "sgdet")
        if store.spec != (needed := self.features):
            maker = f"--extractor {self.path if needed.weights else needed.extractor}"
            raise SggError(
                f"{store.name}: has {store.spec}, but the run needs {needed}; make a store with "
                f"{'--features like those' if needed.is_users_own else maker}"
            )
        return store

    def examples(
        self, store: Store, split: Split, data: str | Path | None, photos: str | Path | None
    ) -> Examples:
        """Returns the split's examples with every union. `data` is what named the store."""
        if photos is not None and self.config.task != "sgdet" and not self.maps:
            raise SggError("--photos would be ignored: only SGDet and fine-tuning read photos")
        photos = photos or (self.config.photos if data is None else None)
        source = StoredPhotos(store, photos, lambda: self.extractor.network)
        return source.examples(split, for_heads=bool(self.maps))

    def example(self, scene: SceneInput) -> Example:
        """Returns a scene with its features, which are computed unless they are the user's own."""
        if isinstance(scene, Example):
            return scene
        arrays = {key: scene[key] for key in FEATURE_KEYS if scene.get(key) is not None}
        entry = {key: value for key, value in scene.items() if key not in arrays}
        image, task = described_image(entry), self.config.task
        if self.features.is_users_own:
            return self._with_arrays(image, entry, arrays)
        if arrays:
            raise SggError(f"`{next(iter(arrays))}` would be ignored: the run has {self.features}")
        image = with_given_boxes(image, entry, self.vocabulary, task, self.features.detector_logits)
        photo = scene_photo(photos_in(Path()), image) if self.extractor.network else None
        return self.extractor.image_features(image, photo).given(
            image, as_detections=task == "sgdet"
        )

    def batch(self, scenes: Iterable[SceneInput], random: np.random.Generator) -> Batch:
        """Packs scenes with every pair, and with the targets of those that have annotations."""
        items, predicates = [], len(self.vocabulary.predicates) + 1
        for index, example in enumerate(map(self.example, scenes)):
            scene, matched = example.scene, annotated_pairs(example.scene)
            if example.features.union_rows is not None:
                raise SggError(f"image {scene.image_id!r}: has only a sample of its unions")
            pairs, order = candidate_pairs(scene), random.permutation(len(matched.relation))
            rows = pair_rows(matched.pairs.boxes, len(scene.boxes))
            pairs.predicates[rows[order]] = matched.pairs.predicates[order]
            shares = None
            if self.config.loss.predicates == "all":
                shares = recall_shares(scene, matched, pairs, len(scene.boxes), predicates)
            items.append(Item(index, example, pairs, shares))
        if not items:
            raise SggError("a batch needs a scene")
        # Rounded up to powers of two, so that batches of many sizes share a few compilations.
        objects = sum(len(item.example.scene.boxes) for item in items)
        sizes = objects, sum(len(item.pairs.boxes) for item in items)
        objects, room = (1 << max(size - 1, 1).bit_length() for size in sizes)
        shape = Shape(len(items), objects, room, room)
        spec = self.features.without_features() if self.maps else self.features
        packed = pack([items], shape, spec, len(self.vocabulary.objects) + 1)
        return jax.tree.map(lambda array: jnp.asarray(array[0]), packed)

    def _with_arrays(self, image: Scene, entry: Mapping[str, Any], arrays: Arrays) -> Example:
        task, spec = self.config.task, self.features
        image = with_given_boxes(image, entry, self.vocabulary, task, finds_labels=True)
        if task == "predcls":  # which never reads logits
            spec = msgspec.structs.replace(spec, detector_logits=False)
        with located(f"image {image.image_id!r}"):
            return user_example(image, arrays, spec, self.vocabulary, detected=task == "sgdet")
