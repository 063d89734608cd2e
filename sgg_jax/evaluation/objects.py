"""Metrics for the objects alone: label accuracy and detection mAP."""

from collections import Counter
from typing import Any

import numpy as np

from sgg_jax.config.schema import Task
from sgg_jax.data.scenes import Scene
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.identity import box_numbers, place_in_group, snapped
from sgg_jax.evaluation.matching import IOU_THRESHOLD
from sgg_jax.ops.boxes import extent

_BOX = np.dtype([("image", "i4"), ("label", "i4"), ("score", "f4"), ("box", "f4", 4)])


class ObjectTotals:
    """Computes `accuracy` in SGCls, and `mAP@0.5` in SGDet if boxes have scores, in percent."""

    def __init__(self, task: Task) -> None:
        self._task, self._right, self._boxes = task, 0.0, 0
        self._image_ids: list[str] = []
        self._true, self._found, self._scored = bytearray(), bytearray(), True

    def add(self, scene: Scene, graph: Graph) -> None:
        if self._task == "sgcls" and len(scene.boxes):
            self._right += _right_labels(scene, graph)
            self._boxes += len(scene.boxes)
        self._scored &= graph.box_scores is not None or not len(graph.boxes)
        if self._task == "sgdet" and self._scored:
            self._image_ids.append(str(scene.image_id))
            self._true += self._packed(scene, 1)
            self._found += self._packed(graph, 0 if graph.box_scores is None else graph.box_scores)

    def _packed(self, objects: Scene | Graph, scores: Any) -> bytes:
        rows = np.empty(len(objects.boxes), _BOX)
        rows["image"], rows["label"] = len(self._image_ids) - 1, objects.labels
        rows["score"], rows["box"] = scores, objects.boxes
        return rows.tobytes()

    def result(self) -> dict[str, float] | None:
        if self._boxes:
            return {"accuracy": 100 * self._right / self._boxes}
        if not (self._scored and self._true):
            return None
        true, found = (np.frombuffer(rows, _BOX) for rows in (self._true, self._found))
        by_id = np.argsort(sorted(range(len(self._image_ids)), key=self._image_ids.__getitem__))
        true["image"], found["image"] = by_id[true["image"]], by_id[found["image"]]
        self._image_ids.sort()
        # One class at a time, as faster-coco-eval needs twenty times our memory per box.
        precisions = []
        for label in np.unique(true["label"]):
            of_class = true[true["label"] == label]
            distinct = _without_copies(found[found["label"] == label], of_class)
            precisions.append(_average_precision(of_class, distinct))
        return {f"mAP@{IOU_THRESHOLD}": 100 * float(np.mean(precisions))}


def _right_labels(scene: Scene, graph: Graph) -> float:
    """Counts the boxes with the right label. A box with several guesses counts as a fraction."""

    def counted(boxes: np.ndarray, labels: np.ndarray) -> Counter[tuple[tuple[float, ...], int]]:
        return Counter(zip(map(tuple, boxes.tolist()), labels.tolist(), strict=True))

    true = counted(scene.boxes, scene.labels)
    guessed = counted(snapped(graph.boxes, scene.boxes), graph.labels)
    guesses, objects = Counter[tuple[float, ...]](), Counter(box for box, _ in true.elements())
    for (box, label), count in guessed.items():
        guesses[box] += min(count, max(true[box, label], 1))
    right = (true & guessed).items()
    return sum(count * min(objects[box] / guesses[box], 1) for (box, _), count in right)


def _without_copies(found: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Keeps each box's best copy, or as many copies as are annotated. Sorts by image and box."""
    rows = np.concatenate([found[np.argsort(-found["score"], kind="stable")], true])
    group = box_numbers(rows["image"], rows["box"], rows["label"])[0]
    own, allowed = group[: len(found)], np.bincount(group[len(found) :], minlength=len(rows))
    kept = np.flatnonzero(place_in_group(own) < allowed[own].clip(min=1))
    return rows[kept[np.argsort(own[kept], kind="stable")]]


def _average_precision(true: np.ndarray, found: np.ndarray) -> float:
    """Returns COCO's average precision at one IoU, with no limit on detections per image."""
    from faster_coco_eval import COCO, COCOeval_faster

    images = [{"id": image} for image in np.union1d(true["image"], found["image"]).tolist()]

    def listed(rows: np.ndarray) -> Any:
        boxes = np.hstack([rows["box"][:, :2], extent(rows["box"])])
        columns = zip(rows["image"].tolist(), boxes.tolist(), rows["score"].tolist(), strict=True)
        shared = {"category_id": 1, "area": 1, "iscrowd": 0}
        annotations = [
            {"id": number, "image_id": image, "bbox": box, "score": score, **shared}
            for number, (image, box, score) in enumerate(columns, 1)
        ]
        return COCO({"images": images, "categories": [{"id": 1}], "annotations": annotations})

    evaluator = COCOeval_faster(listed(true), listed(found), "bbox")
    params = evaluator.params
    params.iouThrs, params.maxDets = np.array([IOU_THRESHOLD]), [max(len(found), 1)]
    params.areaRng, params.areaRngLbl = params.areaRng[:1], params.areaRngLbl[:1]
    evaluator.evaluate()
    evaluator.accumulate()
    return float(evaluator.eval["precision"].mean())
