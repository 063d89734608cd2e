"""Opening the store that a config or a flag names."""

import io
from pathlib import Path

from sgg_jax.data import demo
from sgg_jax.data.store.reading import Store, store_file
from sgg_jax.data.store.writing import write_store
from sgg_jax.errors import SggError


def open_store(source: str | Path, detections: bool = False) -> Store:
    """Opens the store at a path, or draws the demo's scenes for the name `:demo`.

    With `detections`, its examples have the detector's boxes.
    """
    if str(source) == demo.NAME:
        memory = io.BytesIO()
        write_store(memory, *demo.draw(0, detections))
        return Store(memory, demo.NAME, detections)
    path = store_file(Path(source).expanduser())
    if not path.exists():
        raise SggError(
            f"{source}: no feature store there. Make one with `sgg convert --format vg150 --source "
            f"DIR --out DATASET` and `sgg extract --dataset DATASET --out {source}`, or try the "
            "demo, which needs no data: `sgg train --config dist:demo`"
        )
    return Store(path, str(path.resolve()), detections)
