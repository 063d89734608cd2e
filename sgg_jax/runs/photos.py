"""Scene graphs for a user's own photos."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sgg_jax.data.given_boxes import GivenBoxes
from sgg_jax.data.photos import SUFFIXES, displayed_size, read_photo
from sgg_jax.data.prefetch import prefetched
from sgg_jax.data.scenes import Example, Scene, pair_rows
from sgg_jax.errors import SggError
from sgg_jax.evaluation.readings import Reading, to_graph
from sgg_jax.evaluation.seeds import checked_seeds
from sgg_jax.features.extractors import View
from sgg_jax.runs.run import Run
from sgg_jax.settings import Effect

PICTURE_SUFFIX = ".graph.png"


def predict_photos(
    run: Run,
    photos: str | Path | Iterable[str | Path],
    *,
    boxes: str | Path | Sequence[Mapping[str, Any]] | None = None,
    detector: str | None = None,
    max_detections: int | None = None,
    effect: str | Effect | None = None,
    seeds: Iterable[int] = (0,),
    top_k: int = 100,
) -> Iterator[dict[str, Any]]:
    """Yields a line of a predictions file for each photo, in that photo's own pixels.

    `photos` are files or folders. `boxes` is a file or a list with an entry for each photo;
    without it, the run's own detector finds the boxes, or else OWL-ViT.
    """
    chosen, task = checked_seeds(seeds), run.config.task
    if boxes is not None and (detector or max_detections is not None):
        raise SggError("a detector's options would be ignored, as the boxes are given")
    if len(chosen) > 1 and not run.config.pum.enabled:
        raise SggError("several seeds would be ignored: without PUM, a photo has one reading")
    if top_k < 1:
        raise SggError("--top-k must be at least 1")
    run.predictor(effect)  # refuses a wrong effect before a detector is loaded
    paths = _listed(photos)
    scenes = [_blank(path, name) for path, name in zip(paths, _names(paths), strict=True)]
    extractor, finder = run.extractor, None
    if boxes is None:
        finder = extractor.detector(detector, max_detections)
    else:
        given = GivenBoxes(boxes, run.vocabulary)
        needs_labels = task == "predcls" or (task == "sgdet" and not run.features.detector_logits)
        scenes = [given.placed(scene, needs_labels) for scene in scenes]

    def example(scene: Scene) -> Example:
        photo = read_photo(Path(scene.file)) if finder or extractor.network else None
        view = View(extractor, scene, photo, finder)
        if finder and task == "sgdet":
            return view.detected()
        scene = _of_known_classes(view.detect().scene) if finder else scene
        return view.given(scene, as_detections=task == "sgdet")

    examples = prefetched(example, scenes, extractor.threads)
    return (
        _record(scene, readings, run, top_k)
        for scene, readings in run.read_each(examples, effect, chosen)
    )


def _of_known_classes(found: Scene) -> Scene:
    """A detector may have classes that the run lacks."""
    kept = found.labels > 0
    return replace(found, **{k: getattr(found, k)[kept] for k in ("boxes", "labels", "scores")})


def _listed(photos: str | Path | Iterable[str | Path]) -> list[Path]:
    paths: list[Path] = []
    for given in [photos] if isinstance(photos, str | Path) else photos:
        path = Path(given).expanduser()
        inside = sorted(filter(_is_photo, path.rglob("*")))
        if path.is_dir() and not inside:
            raise SggError(f"{path}: holds no photo ({', '.join(SUFFIXES)})")
        paths += inside or [path]
    return list(dict.fromkeys(paths))


def _is_photo(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(SUFFIXES) and not name.endswith(PICTURE_SUFFIX) and name[0] != "."


def _names(paths: Sequence[Path]) -> list[str]:
    """A photo is known by its name without the suffix, unless another has the same."""
    counts = Counter(path.stem for path in paths)
    return [path.stem if counts[path.stem] == 1 else path.as_posix() for path in paths]


def _blank(path: Path, name: str) -> Scene:
    none = np.empty(0, np.int32)
    boxes = np.empty((0, 4), np.float32)
    return Scene(name, *displayed_size(path), boxes, none, none.reshape(0, 3), str(path))


def _record(scene: Scene, readings: Sequence[Reading], run: Run, top_k: int) -> dict[str, Any]:
    """Pairs are ranked by their scores' mean over the readings."""
    mean = np.mean([reading.predicate_scores for reading in readings], axis=0)
    reading = readings[0]._replace(predicate_scores=mean)
    if run.config.task != "sgdet":
        # Such a model takes every box for an object, so the detector's doubt is added here.
        reading = reading._replace(object_scores=reading.object_scores * scene.scores)
    record = to_graph(reading, depth=0).record(run.vocabulary)
    labels, triples = record["labels"], record.pop("triples")[:top_k]
    record |= {
        "file": scene.file,
        "width": scene.width,
        "height": scene.height,
        "triples": triples,
        "named_triples": [[labels[s], p, labels[o], score] for s, p, o, score in triples],
    }
    if len(readings) > 1:
        rows = pair_rows(np.array([row[:3:2] for row in triples], int).reshape(-1, 2), len(labels))
        best = np.array([one.predicate_scores[rows, 1:].argmax(axis=1) for one in readings])
        record["readings"] = [[run.vocabulary.predicates[p] for p in row] for row in best]
    return record
