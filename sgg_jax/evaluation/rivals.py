"""Reads the predictions that Scene-Graph-Benchmark.pytorch, and code built on it, writes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import numpy as np
from jaxtyping import Float, Int

from sgg_jax._internal.files import read_json, stream_json_members
from sgg_jax.data.dataset import MAX_BOXES, Box, check_limit
from sgg_jax.data.scenes import Scene, network_scale, pair_rows
from sgg_jax.data.vocabulary import ClassIndex
from sgg_jax.errors import SggError, located
from sgg_jax.evaluation.predictions import Prediction
from sgg_jax.interop.checkpoints import opened

Reader = Callable[[Path, Sequence[Scene], ClassIndex, ClassIndex], Iterator[tuple[str, Prediction]]]
_SAME_BOX = 2.0  # pixels


class _Info(msgspec.Struct):
    idx_to_files: list[str]
    ind_to_classes: list[str]
    ind_to_predicates: list[str]


class _Custom(msgspec.Struct):
    bbox: list[Box]
    bbox_labels: list[int]
    bbox_scores: list[float]
    rel_pairs: list[tuple[int, int]]
    rel_all_scores: list[list[float]]


def reader_for(path: Path) -> Reader | None:
    """Returns None for a file of our own format."""
    if path.suffix.lower() in (".pytorch", ".pth", ".pt"):
        return _eval_results
    return _custom_predictions if path.name.startswith("custom_prediction") else None


def _eval_results(
    path: Path, scenes: Sequence[Scene], objects: ClassIndex, predicates: ClassIndex
) -> Iterator[tuple[str, Prediction]]:
    """The file has no ids or names. Its copy of each scene's annotations identifies the scene."""
    waiting = defaultdict(list)
    for scene in scenes:
        waiting[_annotations(scene.labels, scene.relations)].append(scene)
    with opened(path) as (saved, array):
        if not (isinstance(saved, dict) and {"groundtruths", "predictions"} <= saved.keys()):
            raise SggError("has no `groundtruths` and `predictions`, as eval_results.pytorch does")

        def read(boxes: Any, *names: str) -> list[np.ndarray]:
            fields = boxes.state["extra_fields"]
            if boxes.state["mode"] != "xyxy" or not fields.keys() >= set(names):
                raise SggError(f"needs boxes in the mode xyxy, with {', '.join(names)}")
            shares = array("bbox", boxes.state["bbox"]) / np.tile(boxes.state["size"], 2)
            return [shares, *(array(name, fields[name]) for name in names)]

        for index, pair in enumerate(zip(saved["groundtruths"], saved["predictions"], strict=True)):
            with located(f"image {index}"):
                true, labels, relations = read(pair[0], "labels", "relation_tuple")
                alike = waiting[_annotations(labels, relations.reshape(-1, 3)[:, [0, 2, 1]])]
                errors = [np.abs(true * _size(s) - s.boxes).max() for s in alike]
                if min(errors, default=np.inf) > _SAME_BOX:
                    raise SggError(
                        "its annotations are those of no scene in --annotations. Use the same "
                        "split, and the same class numbers, as in --vocabulary VG-SGG-dicts.json"
                    )
                scene = alike.pop(int(np.argmin(errors)))
                names = "pred_labels", "pred_scores", "rel_pair_idxs", "pred_rel_scores"
                shares, labels, *rest = read(pair[1], *names)
                known = np.arange(len(objects) + 1), np.arange(len(predicates) + 1)
                found = _prediction(scene, shares * _size(scene), labels, *rest, numbers=known)
            yield f"{path}: image {index}", found


def _size(scene: Scene) -> np.ndarray:
    return np.array([scene.width, scene.height] * 2)


def _annotations(labels: np.ndarray, relations: np.ndarray) -> tuple[object, ...]:
    return tuple(labels.tolist()), frozenset(map(tuple, relations.tolist()))


def _custom_predictions(
    path: Path, scenes: Sequence[Scene], objects: ClassIndex, predicates: ClassIndex
) -> Iterator[tuple[str, Prediction]]:
    """Its boxes are in the pixels of the resized photo, whose shorter side is 600."""
    info = read_json(path.with_name("custom_data_info.json"), _Info)
    numbers = tuple(
        np.array([0, *(index[name] for name in names[1:])])
        for index, names in ((objects, info.ind_to_classes), (predicates, info.ind_to_predicates))
    )
    named = {_stem(s.file): s for s in scenes if s.file} | {str(s.image_id): s for s in scenes}
    stems = {str(index): _stem(file) for index, file in enumerate(info.idx_to_files)}
    for key, one in stream_json_members(path, _Custom):
        with located(place := f"{path}: entry {key}"):
            if (scene := named.pop(stems.get(key, ""), None)) is None:
                raise SggError(f"its photo {stems.get(key)!r} is not in --annotations, or repeats")
            if len(set(map(len, one.rel_all_scores))) > 1:
                raise SggError("the rows of `rel_all_scores` differ in length")
            boxes, *rest = map(np.array, msgspec.structs.astuple(one))
            boxes = boxes.reshape(-1, 4) / network_scale(scene)
            found = _prediction(scene, boxes, *rest, numbers=numbers)
        yield place, found


def _stem(file: str) -> str:
    return PurePosixPath(file.replace("\\", "/")).stem


def _prediction(
    scene: Scene,
    boxes: Float[np.ndarray, "objects 4"],
    *arrays: np.ndarray,
    numbers: Sequence[Int[np.ndarray, " _"]],
) -> Prediction:
    """`arrays` are the labels, their scores, the pairs and their scores. Other pairs are ruled out.

    `numbers` has our number for each of the file's object classes, and then for its predicates.
    """
    labels, box_scores, pairs, scores = arrays
    labels, pairs, count = labels.astype(int), pairs.astype(int).reshape(-1, 2), len(boxes)
    check_limit(boxes, MAX_BOXES, "boxes")
    fits = labels.shape == box_scores.shape == (count,) and len(scores) == len(pairs)
    if not (
        fits
        and np.isin(pairs, range(count)).all()
        and np.isin(labels, range(1, len(numbers[0]))).all()
    ):
        raise SggError("its boxes, labels and pairs do not fit together")
    if len(pairs) and scores.shape[1:] != numbers[1].shape:
        raise SggError(
            f"has {scores.shape[-1] - 1} predicates, but {len(numbers[1]) - 1} are named"
        )
    if not all(np.isfinite(x).all() for x in (boxes, box_scores, scores)):
        raise SggError("its boxes or scores are not finite")
    every = np.zeros((count * (count - 1), numbers[1].max() + 1), np.float32)
    every[:, 0] = 1
    if (apart := pairs[:, 0] != pairs[:, 1]).any():  # a lone box has a pair with itself
        every[pair_rows(pairs[apart], count)[:, None], numbers[1]] = scores[apart]
    return Prediction(
        scene.image_id, numbers[0][labels], box_scores, np.float32(boxes), every, None
    )
