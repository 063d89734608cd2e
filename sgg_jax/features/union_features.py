"""Computes all union features from the photos, for a store that holds only a sample of them."""

from pathlib import Path

import numpy as np

from sgg_jax._internal.devices import Devices
from sgg_jax.data.photos import Photos, check_photo, scene_photo
from sgg_jax.data.scenes import Example, Examples
from sgg_jax.data.store.reading import Split, Store
from sgg_jax.errors import SggError
from sgg_jax.features.extractors import Extractor, ImageFeatures
from sgg_jax.features.loading import stored_network
from sgg_jax.formats.named import photos_of

_KEPT_BYTES = 2 << 30


def with_every_union(
    store: Store,
    split: Split,
    photos: str | Path | None,
    devices: Devices | None = None,
    keep: bool = False,
) -> Examples:
    """Returns the split's examples with the union features of all pairs.

    `photos` is the dataset's new location, if it has moved. With `keep`, the first 2 GB of computed
    features stay in memory for the next pass.
    """
    if split.has_every_union:
        return split
    source = photos_of(str(photos or store.photos))
    try:
        check_photo(source, split.scene(0))
    except SggError as error:
        raise SggError(
            f"{store.name}: SGDet reads the photos; if the dataset has moved, say where with "
            f"--photos or the config's `photos` ({error})"
        ) from None
    network = stored_network(store.extractor_weights(), store.name, devices)
    return _WithEveryUnion(split, Extractor(network, store.vocabulary), source, _KEPT_BYTES * keep)


class _WithEveryUnion:
    def __init__(self, split: Split, extractor: Extractor, photos: Photos, room: int) -> None:
        self._split, self._extractor, self._photos = split, extractor, photos
        self._kept, self._room = dict[int, np.ndarray](), room

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: int) -> Example:
        scene, features = example = self._split[index]
        if features.union_rows is None:
            return example
        if (union := self._kept.get(index)) is None:
            image_features = ImageFeatures(self._extractor, scene, scene_photo(self._photos, scene))
            union = image_features.unions(scene).astype(np.float16, copy=False)
            if union.nbytes < self._room:
                self._kept[index], self._room = union, self._room - union.nbytes
        return Example(scene, features._replace(union=union, union_rows=None))
