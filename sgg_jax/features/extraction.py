"""Applies an extractor: to a dataset folder, giving a store, or to one scene."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sgg_jax.data.dataset import SceneRecord, parse_record, read_dataset
from sgg_jax.data.detections import DetectionsRecord, read_detections, supplied_logits
from sgg_jax.data.scenes import Example, Features, FeatureSpec, Scene
from sgg_jax.data.store import Detected, Extract, store_file, write_store
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.features import layout
from sgg_jax.files import written_whole
from sgg_jax.settings import Task

EXTRACTORS: dict[str, tuple[FeatureSpec, Extract]] = {"layout": (layout.SPEC, layout.extract)}


def extract_store(
    dataset: str | Path,
    extractor: str,
    out: str | Path,
    overwrite: bool = False,
    detections: str | Path | None = None,
) -> Path:
    """Writes the store and returns its file. A failed extraction leaves `out` as it was.

    With a file of `detections`, their boxes get features too, for SGDet.
    """
    if extractor not in EXTRACTORS:
        raise SggError(f"unknown extractor {extractor!r}; choose from {', '.join(EXTRACTORS)}")
    target = store_file(Path(out).expanduser())
    if target.exists() and not overwrite:
        raise SggError(f"{target}: already exists; pass --overwrite to replace it")
    scenes = read_dataset(Path(dataset).expanduser())
    spec, extract = EXTRACTORS[extractor]
    detected = None
    if detections is not None:
        found = read_detections(Path(detections).expanduser(), scenes)
        detected = Detected(found, partial(_extract_supplied, extract, scenes.vocabulary))
    with written_whole(target) as scratch:
        write_store(scratch, scenes, spec, extract, detected, progress=True)
    return target


def _extract_supplied(
    extract: Extract, vocabulary: Vocabulary, scenes: Sequence[Scene]
) -> Features:
    return extract(scenes)._replace(
        detector_logits=supplied_logits(scenes, len(vocabulary.objects) + 1),
        boxes_per_class=np.concatenate([scene.boxes for scene in scenes])[:, None],
    )


def example_from(
    record: Mapping[str, Any], vocabulary: Vocabulary, spec: FeatureSpec, task: Task
) -> Example:
    """Extracts the features of one scene, given as a dictionary in the dataset format."""
    if EXTRACTORS.get(spec.extractor, (None,))[0] != spec:
        raise SggError(
            f"{spec.extractor} features cannot be computed from boxes; pass one of `run.examples()`"
        )
    # A prediction never reads relations, nor labels where the task is to find them.
    record, extract = {**record, "relations": []}, EXTRACTORS[spec.extractor][1]
    if task == "sgcls":
        record["labels"] = [vocabulary.objects[0]] * len(record.get("boxes", ()))
    scene = parse_record(record, SceneRecord).scene(vocabulary)
    if task != "sgdet":
        return Example(scene, extract([scene]))
    scene = parse_record(record, DetectionsRecord).scene(scene, vocabulary)
    return Example(scene, _extract_supplied(extract, vocabulary, [scene]))
