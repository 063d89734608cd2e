"""Scene graphs for a user's own photos."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sgg_jax.config.schema import Effect
from sgg_jax.data.box_files import BoxFile
from sgg_jax.data.given_boxes import blank_scene, with_given_boxes
from sgg_jax.data.photo_files import find_photos, photo_ids
from sgg_jax.data.photos import read_photo
from sgg_jax.data.prefetch import prefetched
from sgg_jax.data.scenes import Example, Scene, pair_rows
from sgg_jax.errors import SggError, located, shortened
from sgg_jax.evaluation.predictions import Prediction
from sgg_jax.evaluation.seeds import checked_seeds
from sgg_jax.runs.records import check_top_k, graph_record
from sgg_jax.runs.run import Run

_log = logging.getLogger(__name__)
_FAILURES_SHOWN, _FAILURE_LENGTH = 10, 360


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

    A photo that fails is skipped. After the last graph, one `SggError` lists the failures.

    Args:
        run: From `load_run` or `train`.
        photos: Files, or folders to search.
        boxes: A file or a list, with an entry for each photo. Without it, a detector is used.
        detector: "own", "owlvit" or "FILE.py:NAME". The default is the run's own, if it has one.
        max_detections: The most boxes to detect in a photo. The default is 80, or 64 on VGG16.
        effect: Replaces the config's effect, for example with "tde" or "none".
        seeds: With PUM, one prediction is made for each.
        top_k: The number of triples to keep for each photo.
    """
    chosen, task = checked_seeds(seeds), run.config.task
    if boxes is not None and (detector or max_detections is not None):
        raise SggError("a detector's options would be ignored, as the boxes are given")
    if len(chosen) > 1 and not run.config.pum.enabled:
        raise SggError("several seeds would be ignored: without PUM, a photo has one prediction")
    check_top_k(top_k)
    # These two calls raise on an invalid effect, before a detector is loaded.
    run.predictor(effect)
    run.strength(effect)
    paths, faults = find_photos([photos] if isinstance(photos, str | Path) else photos)
    if not paths:
        raise _failure(faults or ["no photo was given"])
    ids, extractor = photo_ids(paths), run.inputs.extractor
    given = None if boxes is None else BoxFile(boxes, paths)
    finder = None if given else extractor.detector(detector, max_detections)

    def example(path: Path) -> Example:
        with located(path):
            entry = given.entry(path) if given else None
        # Decoded even for layout features, so that a damaged photo fails with or without a picture.
        photo = read_photo(path)
        scene = blank_scene(ids[path], *photo.size, str(path))
        with located(path):
            if entry:
                with located(entry.place):
                    scene = with_given_boxes(
                        scene, entry.fields, run.vocabulary, task, run.features.detector_logits
                    )
            image_features = extractor.image_features(scene, photo, finder)
            if finder and task == "sgdet":
                return image_features.detected()
            scene = _of_known_classes(image_features.detect().scene) if finder else scene
            return image_features.given(scene, as_detections=task == "sgdet")

    failures = _Failures([*faults, *(given.faults if given else ())])

    def graphs() -> Iterator[dict[str, Any]]:
        examples = failures.without(example, paths, extractor.threads)
        while True:
            try:
                for scene, predictions in run.predict_each(examples, effect, chosen):
                    yield _record(scene, predictions, run, top_k)
                break
            except SggError as error:  # one photo failed in the model; continue with the rest
                failures.blame_latest(error)
        if failures.messages:
            raise _failure(failures.messages)

    return graphs()


class _Failures:
    """Collects what went wrong, and logs each failure as it happens."""

    def __init__(self, messages: Iterable[str]) -> None:
        self.messages: list[str] = []
        self._latest: Path | None = None
        for message in messages:
            self._add(message)

    def without(
        self, work: Callable[[Path], Example], paths: Sequence[Path], threads: int
    ) -> Iterator[Example]:
        """Yields `work(path)` for each path, and skips those that fail."""

        def attempt(path: Path) -> Example | str:
            try:
                return work(path)
            except SggError as error:
                return str(error)

        for path, result in zip(paths, prefetched(attempt, paths, threads), strict=True):
            if isinstance(result, str):
                self._add(result)
            else:
                self._latest = path
                yield result

    def blame_latest(self, error: SggError) -> None:
        """Records the error for the photo yielded last. Raises it if there is no such photo."""
        if self._latest is None:
            raise error
        self._add(f"{self._latest}: {error}")
        self._latest = None

    def _add(self, message: str) -> None:
        message = shortened(message, _FAILURE_LENGTH)
        _log.warning("%s", message)
        self.messages.append(message)


def _failure(messages: Sequence[str]) -> SggError:
    if len(messages) == 1:
        return SggError(messages[0])
    rest = len(messages) - _FAILURES_SHOWN
    listed = [f"({number}) {text}" for number, text in enumerate(messages[:_FAILURES_SHOWN], 1)]
    more = [f"and {rest:,} more"] if rest > 0 else []
    return SggError("\n".join([f"{len(messages):,} inputs failed:", *listed, *more]))


def _of_known_classes(found: Scene) -> Scene:
    """Drops the detections whose class is not in the run's vocabulary."""
    kept = found.labels > 0
    return replace(found, **{k: getattr(found, k)[kept] for k in ("boxes", "labels", "scores")})


def _record(
    scene: Scene, predictions: Sequence[Prediction], run: Run, top_k: int
) -> dict[str, Any]:
    """Returns a photo's output line. Scores are averaged over the predictions."""
    mean = np.mean([prediction.predicate_scores for prediction in predictions], axis=0)
    prediction = predictions[0]._replace(predicate_scores=mean)
    record = graph_record(scene, prediction, run.vocabulary, run.config.task, top_k)
    labels, triples = record["labels"], record.pop("triples")
    record |= {
        "file": scene.file,
        "width": scene.width,
        "height": scene.height,
        "triples": triples,
        "named_triples": [[labels[s], p, labels[o], score] for s, p, o, score in triples],
    }
    if len(predictions) > 1:
        rows = pair_rows(np.array([row[:3:2] for row in triples], int).reshape(-1, 2), len(labels))
        best = np.array([one.predicate_scores[rows, 1:].argmax(axis=1) for one in predictions])
        record["readings"] = [[run.vocabulary.predicates[p] for p in row] for row in best]
    return record
