"""Scene graphs for a user's own photos."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sgg_jax.data.box_files import BoxFile
from sgg_jax.data.detector_outputs import YoloFolder, coco_entries, is_json_list
from sgg_jax.data.given_boxes import blank_scene
from sgg_jax.data.photo_files import find_photos, photo_ids
from sgg_jax.data.photos import read_photo
from sgg_jax.data.prefetch import prefetched
from sgg_jax.errors import SggError, located, shortened
from sgg_jax.inference.predictor import Entry, PhotoFeatures, Predictor
from sgg_jax.runs.run import Run

_log = logging.getLogger(__name__)
_FAILURES_SHOWN, _FAILURE_LENGTH = 10, 360
Boxes = str | Path | Sequence[Mapping[str, Any]]
# From a photo's path and size to its entry, and that entry's place for a message.
_Entries = Callable[[Path, tuple[int, int]], tuple[Entry, object]]


def predict_photos(
    run: Run | str | Path | None,
    photos: str | Path | Iterable[str | Path],
    *,
    boxes: Boxes | None = None,
    box_names: str | Path | None = None,
    skip: Callable[[Path], bool] = lambda _: False,
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """Yields a line of `graphs.jsonl` for each photo in files and folders.

    A photo that fails is skipped. After the last graph, one `SggError` lists the failures.

    Args:
        run: A run, its folder, or None for the shipped model.
        photos: Files, or folders to search.
        boxes: A file or a list with an entry for each photo, a folder of YOLO's text files, or
            COCO's results. Without it, a detector is used.
        box_names: For YOLO's and COCO's class numbers: a file of names, or "coco".
        skip: Tells which photos to leave out. The others keep the ids that they would have.
        options: Those of `Predictor`.
    """
    detecting = (options.get(key) for key in ("detector", "max_detections", "objects"))
    if boxes is not None and any(option is not None for option in detecting):
        raise SggError("a detector's options would be ignored, as the boxes are given")
    predictor = Predictor(run, **options)
    paths, faults = find_photos([photos] if isinstance(photos, str | Path) else photos)
    if not paths:
        raise _failure(faults or ["no photo was given"])
    ids, entries = photo_ids(paths), _entries(boxes, box_names, paths, faults)
    if boxes is None and not callable(options.get("detector")):
        _ = predictor.detector  # loaded now, so that a failure is not blamed on each photo

    def features(path: Path) -> PhotoFeatures | SggError:
        try:
            # Decoded even for layout features, so that a damaged photo always fails.
            photo = read_photo(path)
            image = blank_scene(ids[path], *photo.size, str(path))
            with located(path):
                if entries is None:
                    return predictor.features(photo, image)
                entry, place = entries(path, photo.size)
                with located(place):
                    return predictor.features(photo, image, entry)
        except SggError as error:
            return error

    def graphs() -> Iterator[dict[str, Any]]:
        failures, wanted = list(map(_logged, faults)), [path for path in paths if not skip(path)]
        for path, found in zip(
            wanted, prefetched(features, wanted, predictor.threads), strict=True
        ):
            try:
                if isinstance(found, SggError):
                    raise found
                with located(path):
                    graph = predictor.graph(found)
            except SggError as error:
                failures.append(_logged(str(error)))
            else:
                yield graph
        if failures:
            raise _failure(failures)

    return graphs()


def _entries(
    boxes: Boxes | None, names: str | Path | None, photos: Sequence[Path], faults: list[str]
) -> _Entries | None:
    """Opens any kind of `boxes`, and adds to `faults` the lines that name no photo."""
    path = Path(boxes).expanduser() if isinstance(boxes, str | Path) else None
    if path and path.is_dir():
        folder = YoloFolder(path, names, photos)
        return lambda photo, size: (folder.fields(photo, size), path)
    is_coco = path is not None and is_json_list(path)
    if names is not None and not is_coco:
        raise SggError("--box-names would be ignored: only YOLO's and COCO's files need it")
    if boxes is None:
        return None
    file = BoxFile(coco_entries(path, names, photos) if path and is_coco else boxes, photos)
    faults += file.faults

    def entry(photo: Path, _: object) -> tuple[Entry, object]:
        found = file.entry(photo)
        return found.fields, path if is_coco else found.place

    return entry


def _logged(message: str) -> str:
    message = shortened(message, _FAILURE_LENGTH)
    _log.warning("%s", message)
    return message


def _failure(messages: Sequence[str]) -> SggError:
    if len(messages) == 1:
        return SggError(messages[0])
    rest = len(messages) - _FAILURES_SHOWN
    listed = [f"({number}) {text}" for number, text in enumerate(messages[:_FAILURES_SHOWN], 1)]
    more = [f"and {rest:,} more"] if rest > 0 else []
    return SggError("\n".join([f"{len(messages):,} inputs failed:", *listed, *more]))
