"""From a dataset folder to a feature store."""

from pathlib import Path

from sgg_jax.data.dataset import read_dataset
from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.data.store import Extract, store_file, write_store
from sgg_jax.errors import SggError
from sgg_jax.features import layout
from sgg_jax.files import written_whole

EXTRACTORS: dict[str, tuple[FeatureSpec, Extract]] = {"layout": (layout.SPEC, layout.extract)}


def extract_store(
    dataset: str | Path, extractor: str, out: str | Path, overwrite: bool = False
) -> Path:
    """Writes the store and returns its file. A failed extraction leaves `out` as it was."""
    if extractor not in EXTRACTORS:
        raise SggError(f"unknown extractor {extractor!r}; choose from {', '.join(EXTRACTORS)}")
    target = store_file(Path(out).expanduser())
    if target.exists() and not overwrite:
        raise SggError(f"{target}: already exists; pass --overwrite to replace it")
    scenes = read_dataset(Path(dataset).expanduser())
    with written_whole(target) as scratch:
        write_store(scratch, scenes, *EXTRACTORS[extractor], progress=True)
    return target
