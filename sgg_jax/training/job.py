"""What stays the same throughout one call of `train`."""

from typing import NamedTuple

import flax.linen as nn

from sgg_jax._internal.devices import Devices
from sgg_jax.config.schema import Settings
from sgg_jax.data.store.reading import Split, Store


class Job(NamedTuple):
    settings: Settings
    model: nn.Module
    store: Store
    training: Split
    validation: Split | None
    devices: Devices
