"""What stays the same throughout one call of `train`."""

from typing import NamedTuple

from sgg_jax._internal.devices import Devices
from sgg_jax.config.schema import Settings
from sgg_jax.data.store.reading import Split, Store
from sgg_jax.features.stored_photos import StoredPhotos
from sgg_jax.models.assembly import Parts
from sgg_jax.models.model import RelationModel


class Job(NamedTuple):
    parts: Parts
    model: RelationModel
    store: Store
    training: Split
    validation: Split | None
    devices: Devices
    photos: StoredPhotos

    @property
    def settings(self) -> Settings:
        return self.parts.settings
