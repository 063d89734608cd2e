"""Computes what a store lacks from its maps or its photos: every union, or a model's maps."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from sgg_jax.data.photos import Photos, check_photo, scene_photo
from sgg_jax.data.scenes import Example, Examples, FeatureMaps, Features, union_count
from sgg_jax.data.store.reading import Split, Store
from sgg_jax.errors import SggError
from sgg_jax.features.extractors import Extractor
from sgg_jax.features.networks import PhotoMaps, PhotoNetwork
from sgg_jax.formats.named import photos_of
from sgg_jax.vision.resizing import Canvas

_KEPT_BYTES = 2 << 30
_READERS = 8  # threads that decode one step's photos
Request = tuple[int, bool]  # a scene's index, and whether to flip its photo


class StoredPhotos:
    """The photos of a store's splits, as its network sees them."""

    def __init__(
        self, store: Store, location: str | Path | None, network: Callable[[], Any]
    ) -> None:
        """`location` is the dataset's new place, if it has moved. `network` loads the store's."""
        self._store, self._location, self._load = store, location, network

    @cached_property
    def network(self) -> PhotoNetwork:
        return self._load()

    @cached_property
    def photos(self) -> Photos:
        return photos_of(str(self._location or self._store.photos))

    def check_photos(self, split: Split) -> None:
        try:
            check_photo(self.photos, split.scene(0))
        except SggError as error:
            raise SggError(
                f"{self._store.name}: this run reads the photos; if the dataset has moved, say "
                f"where with --photos or the config's `photos` ({error})"
            ) from None

    def examples(self, split: Split, for_heads: bool, keep: bool = False) -> Examples:
        """Returns the split's examples with every union, or `for_heads` with maps in their place.

        With `keep`, the first 2 GB of what is computed stay in memory for the next pass.
        """
        if split.has_every_union and not for_heads:
            return split
        if split.maps is None and len(split):
            self.check_photos(split)
        if not for_heads:
            return _Kept(_WithEveryUnion(split, self), _KEPT_BYTES * keep)
        return _Kept(SplitWithMaps(split, self), _KEPT_BYTES * (keep and split.maps is None))

    def look(self, split: Split, index: int) -> PhotoMaps:
        scene = split.scene(index)
        if split.maps is not None:
            return self.network.recalled(split.maps[index][0], scene)
        return self.network.look(scene_photo(self.photos, scene), scene)

    def maps(self, split: Split, requests: Sequence[Request]) -> list[FeatureMaps]:
        """Returns the scenes' maps. Those that the store lacks are computed from the photos."""
        stored, network = split.maps, self.network
        cells = {one: stored[one[0]][0] for one in requests if stored and not one[1]}
        missing = [one for one in dict.fromkeys(requests) if one not in cells]
        groups: dict[tuple[int, ...], list[tuple[Request, Canvas]]] = {}
        for one, canvas in zip(missing, self._canvases(split, missing), strict=True):
            groups.setdefault(canvas.pixels.shape, []).append((one, canvas))
        places = min(network.photos_a_call, len(requests))
        for group in groups.values():
            for start in range(0, len(group), places):
                asked, canvases = zip(*group[start : start + places], strict=True)
                found = network.look_together(canvases, [split.scene(i) for i, _ in asked], places)
                cells.update(zip(asked, (maps.pooled.cells for maps in found), strict=True))
        return [
            network.for_model(cells[index, flip], split.scene(index))._replace(flipped=flip)
            for index, flip in requests
        ]

    def _canvases(self, split: Split, requests: Sequence[Request]) -> list[Canvas]:
        def canvas(request: Request) -> Canvas:
            photo = scene_photo(self.photos, scene := split.scene(request[0]))
            return self.network.resizing.canvas(
                ImageOps.mirror(photo) if request[1] else photo, scene
            )

        if len(requests) < 2:
            return list(map(canvas, requests))
        import grain  # takes most of a second

        options = grain.ReadOptions(min(_READERS, len(requests)), len(requests))
        return list(grain.MapDataset.source(requests).map(canvas).to_iter_dataset(options))


class SplitWithMaps(Split):
    """A split whose scenes have the backbone's maps in place of features."""

    def __init__(self, split: Split, photos: StoredPhotos) -> None:
        vars(self).update(vars(split))
        self.photos, self.spec = photos, split.spec.without_features()
        self.union_counts, self._union_rows = union_count(self.object_counts, False), None
        self._features = {k: x for k, x in self._features.items() if k not in ("roi", "union")}

    def features(self, index: int) -> Features:
        return self.features_of([(index, False)])[0]

    def features_of(self, requests: Sequence[Request]) -> list[Features]:
        def features(index: int, maps: FeatureMaps) -> Features:
            stored: Any = {key: rows[index] for key, rows in self._features.items()}
            return Features.of_maps(maps, int(self.object_counts[index]))._replace(**stored)

        return list(
            map(features, (i for i, _ in requests), self.photos.maps(self, requests), strict=True)
        )


class _WithEveryUnion:
    def __init__(self, split: Split, photos: StoredPhotos) -> None:
        self._split, self._photos = split, photos
        self._extractor = Extractor(photos.network, split.vocabulary)

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: int) -> Example:
        scene, features = example = self._split[index]
        if features.union_rows is None:
            return example
        union = self._extractor.unions(self._photos.look(self._split, index), scene, None)
        return Example(
            scene, features._replace(union=np.asarray(union, np.float16), union_rows=None)
        )


class _Kept:
    """Keeps the first examples that are read, up to a number of bytes."""

    def __init__(self, examples: Examples, room: int) -> None:
        self._examples, self._kept, self._room = examples, dict[int, Example](), room

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        if (example := self._kept.get(index)) is None:
            roi, union, *_, maps = (example := self._examples[index]).features
            size = roi.nbytes + union.nbytes + (maps.cells.nbytes if maps else 0)
            if size < self._room:
                self._kept[index], self._room = example, self._room - size
        return example
