"""How well the objects are found and labelled, apart from their relations."""

from typing import Any

import numpy as np

from sgg_jax.boxes import extent
from sgg_jax.data.scenes import Scene
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.matching import IOU_THRESHOLD, given_boxes
from sgg_jax.settings import Task

_BOX = np.dtype([("image", "i4"), ("label", "i4"), ("score", "f4"), ("box", "f4", 4)])


class ObjectTotals:
    """`accuracy` in SGCls, and `mAP@0.5` in SGDet where boxes have scores. Both in percent."""

    def __init__(self, task: Task) -> None:
        self._task, self._images, self._right, self._boxes = task, 0, 0, 0
        self._true, self._found, self._scored = bytearray(), bytearray(), True

    def add(self, scene: Scene, graph: Graph) -> None:
        self._images += 1
        if self._task == "sgcls" and len(scene.boxes):
            given = given_boxes(graph.boxes, scene.boxes)
            self._right += len(np.unique(given[graph.labels == scene.labels[given]]))
            self._boxes += len(scene.boxes)
        self._scored &= graph.box_scores is not None or not len(graph.boxes)
        if self._task == "sgdet" and self._scored:
            self._true += self._packed(scene, 1)
            self._found += self._packed(graph, 0 if graph.box_scores is None else graph.box_scores)

    def _packed(self, objects: Scene | Graph, scores: Any) -> bytes:
        rows = np.empty(len(objects.boxes), _BOX)
        rows["image"], rows["label"], rows["score"] = self._images, objects.labels, scores
        rows["box"] = objects.boxes
        return rows.tobytes()

    def result(self) -> dict[str, float] | None:
        if self._boxes:
            return {"accuracy": 100 * self._right / self._boxes}
        if not (self._scored and self._true):
            return None
        true, found = (np.frombuffer(rows, _BOX) for rows in (self._true, self._found))
        # One class at a time, as the library needs twenty times the memory for a box.
        precisions = [
            _average_precision(true[true["label"] == label], found[found["label"] == label])
            for label in np.unique(true["label"])
        ]
        return {f"mAP@{IOU_THRESHOLD}": 100 * float(np.mean(precisions))}


def _average_precision(true: np.ndarray, found: np.ndarray) -> float:
    """COCO's, at one IoU and with no limit on an image's detections."""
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
