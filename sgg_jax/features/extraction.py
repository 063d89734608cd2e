"""Applies an extractor: to a dataset folder, giving a store, or to one scene."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sgg_jax.data.dataset import parse_scene, read_dataset
from sgg_jax.data.scenes import Example, FeatureSpec
from sgg_jax.data.store import Extract, store_file, write_store
from sgg_jax.data.vocabulary import Vocabulary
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


def example_from(
    record: Mapping[str, Any], vocabulary: Vocabulary, spec: FeatureSpec, labels_given: bool
) -> Example:
    """Extracts the features of one scene, given as a dictionary in the dataset format."""
    if EXTRACTORS.get(spec.extractor, (None,))[0] != spec:
        raise SggError(
            f"{spec.extractor} features cannot be computed from boxes; pass one of `run.examples()`"
        )
    # A prediction never reads relations, nor labels where the task is to find them.
    record = {**record, "relations": []}
    if not labels_given:
        record["labels"] = [vocabulary.objects[0]] * len(record.get("boxes", ()))
    scene = parse_scene(record, vocabulary)
    return Example(scene, EXTRACTORS[spec.extractor][1]([scene]))
