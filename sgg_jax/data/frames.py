"""Checks that a file's boxes are x1, y1, x2, y2 in the image's pixels, or names the likely mistake.

A "frame" is a convention for boxes: the order of the four numbers, and their scale. One box is not
enough to tell the frame, so the checks use a sample of the file's images.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sgg_jax.data.pairs import MATCH_IOU
from sgg_jax.data.scenes import Scene, offsets
from sgg_jax.errors import SggError
from sgg_jax.ops.boxes import iou

Boxes = Float[np.ndarray, "boxes 4"]
Sizes = Float[np.ndarray, "boxes 2"]  # of each box's image

_ADVICE = "give x1, y1, x2, y2 in the pixels of the annotated width and height"
_SAMPLED_IMAGES, _BEST_BOXES = 256, 40
_SAME_IOU = 0.9
_CLEAR_CHANGE = 0.2  # in IoU


class Sample[Item]:
    """Keeps a bounded number of a stream's items, evenly spread over it."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self._seen, self._stride = 0, 1

    def takes_next(self) -> bool:
        """Counts the next item, and returns whether to append it to `items`."""
        if len(self.items) == _SAMPLED_IMAGES:
            self.items, self._stride = self.items[::2], 2 * self._stride
        self._seen += 1
        return (self._seen - 1) % self._stride == 0


class Predicted(NamedTuple):
    """An image's annotation, and a model's highest-scoring boxes for it."""

    truth: Scene
    boxes: Boxes
    labels: Int[np.ndarray, " boxes"]

    @classmethod
    def best(
        cls,
        truth: Scene,
        boxes: Boxes,
        labels: Int[np.ndarray, " boxes"],
        scores: Float[np.ndarray, " boxes"],
    ) -> Predicted:
        rows = np.lexsort((labels, *boxes.T, -scores))[:_BEST_BOXES]
        return cls(truth, boxes[rows], labels[rows])


def check_annotated_frame(scenes: Sequence[Scene]) -> None:
    """Raises if the image borders suggest another frame. Some boxes may pass the borders."""
    boxes, sizes = _joined([scene.boxes for scene in scenes], scenes)
    outside = _past_the_border(boxes, sizes)
    swapped = {"in the order y, x, or the width and height are swapped": sizes[:, ::-1]}
    misfits = {}
    for cause, frame in (swapped | _resized_frames(sizes)).items():
        reach = boxes[:, 2:] / frame
        if len(boxes) and 10 * _past_the_border(boxes, frame) <= outside:
            misfits[cause] = np.abs(np.quantile(reach, 0.99, axis=0) - 1).sum()
        # In a frame that is smaller than the image, many boxes end at that frame's edges.
        cut = reach[(frame < 0.9 * sizes).all(axis=1)]
        if len(cut) >= 100 and (np.abs(np.quantile(cut, [0.97, 0.99], axis=0) - 1) < 0.02).all():
            raise SggError(f"its boxes seem to be {cause}; {_ADVICE}")
    if _many(outside, len(boxes), 0.07 if misfits else 1 / 3):
        cause = min(misfits, key=misfits.__getitem__, default="of resized images")
        raise SggError(
            f"{outside / len(boxes):.0%} of its boxes pass the image's border. They may be "
            f"{cause}; {_ADVICE}"
        )


def check_predicted_frame(images: Sequence[Predicted]) -> None:
    """Raises if the boxes match the annotations far better in another frame, or cannot fit the
    images at all. A poor model's boxes match in no frame, so they are allowed."""
    boxes, sizes = _joined([one.boxes for one in images], [one.truth for one in images])
    if not len(boxes):
        return
    truth, own, true = _of_one_class(images)

    def overlap_of(boxes: Boxes) -> Float[np.ndarray, " annotated"]:
        best = np.zeros(len(truth))
        np.maximum.at(best, true, iou(boxes[own], truth[true]))
        return best

    as_given, fits = overlap_of(boxes), {}
    # Boxes that are all shifted come from a poor model, so another frame must beat a plain shift.
    shift = np.median((truth[true] - boxes[own]).reshape(-1, 2), axis=0) if len(own) else [0, 0]
    to_beat = overlap_of(boxes + np.tile(shift, 2)).sum()
    for cause, converted in _conversions(boxes, sizes):
        overlap = overlap_of(converted)
        change = (overlap - as_given)[np.maximum(overlap, as_given) >= MATCH_IOU]
        gained, lost = (change > _CLEAR_CHANGE).sum(), (change < -_CLEAR_CHANGE).sum()
        if _many(gained - 5 * lost, len(overlap), 0.05) and overlap.sum() >= to_beat:
            fits[cause] = overlap.sum()
    if not fits and boxes.max() < 1.5 and sizes.min() > 2:
        fits["normalised to [0, 1]"] = 1.0
    if not fits and _many((boxes[:, 2:] < boxes[:, :2]).any(axis=1).sum(), len(boxes), 1 / 3):
        fits["x, y, width, height, as many are inverted"] = 1.0
    if not fits and _many(_past_the_border(boxes, 1.1 * sizes), len(boxes), 1 / 2):
        fits["of resized images, as most pass the border"] = 1.0
    if fits:
        raise SggError(f"its boxes seem to be {max(fits, key=fits.__getitem__)}; {_ADVICE}")


def check_detected_frame(images: Iterable[tuple[Scene, Scene]]) -> None:
    """Runs `check_predicted_frame` on a sample of (annotated, detected) pairs of scenes."""
    sample = Sample[Predicted]()
    for truth, found in images:
        if sample.takes_next():
            sample.items.append(Predicted.best(truth, found.boxes, found.labels, found.scores))
    check_predicted_frame(sample.items)


def is_annotated_box(boxes: Float[np.ndarray, "*shape 4"], truth: Scene) -> Bool[np.ndarray, "..."]:
    """Returns where `boxes` equal `truth.boxes`, except for rounding. Leading axes broadcast."""
    rounding = max(2, max(truth.width, truth.height) / 200)
    close = np.abs(boxes - truth.boxes).max(axis=-1) <= rounding
    return close | (iou(boxes, truth.boxes) >= _SAME_IOU)


def check_given(images: Sequence[Predicted], labels_too: bool) -> None:
    """Raises if too many boxes, or with `labels_too` labels, differ from the annotated ones."""
    boxes = other_boxes = other_labels = 0
    for truth, own, labels in images:
        same = is_annotated_box(own[:, None], truth)
        given = same.any(axis=1)
        boxes, other_boxes = boxes + len(own), other_boxes + (~given).sum()
        other_labels += (given & ~(same & (labels[:, None] == truth.labels)).any(axis=1)).sum()
    if _many(other_boxes, boxes, 0.2):
        raise SggError(
            f"{other_boxes / boxes:.0%} of its boxes are not the annotated ones, which this task "
            f"gives. If a detector found them, pass --task sgdet. Otherwise {_ADVICE}"
        )
    if labels_too and _many(other_labels, boxes, 0.1):
        raise SggError(
            f"{other_labels / boxes:.0%} of its labels are not the annotated ones, which PredCls "
            "gives. If the model chose them, pass --task sgcls"
        )


def _many(count: int | np.integer, total: int, share: float) -> bool:
    """Returns whether `count` is clearly more than `share` of `total`, or more than half of it."""
    return bool(count > share * total + 3 or count > max(total / 2, 1))


def _joined(boxes: Sequence[Boxes], images: Sequence[Scene]) -> tuple[Boxes, Sizes]:
    sizes = np.reshape([(image.width, image.height) for image in images], (-1, 2))
    return np.concatenate([np.empty((0, 4)), *boxes]), sizes.repeat(list(map(len, boxes)), axis=0)


def _past_the_border(boxes: Boxes, frame: Sizes) -> int:
    """Counts the boxes past the right or lower border, minus those past the left or upper one.

    Objects partly out of view pass all borders equally often. A wrong frame affects only the right
    and lower ones.
    """
    before: Bool[np.ndarray, " boxes"] = (boxes[:, :2] < -0.02 * frame).any(axis=1)
    return max(int((boxes[:, 2:] > 1.02 * frame).any(axis=1).sum() - before.sum()), 0)


def _resized_frames(sizes: Sizes) -> dict[str, Sizes]:
    """Returns the sizes that detectors commonly resize the images to, by description."""
    short, long = sizes.min(axis=1, keepdims=True), sizes.max(axis=1, keepdims=True)
    scales = {f"{side:,} pixels on the longer side": side / long for side in (1024, 640, 592, 512)}
    for side, limit in ((600, 1000), (800, 1333)):
        scales[f"{side} pixels on the shorter side"] = np.minimum(side / short, limit / long)
    return {f"of images resized to {name}": sizes * scale for name, scale in scales.items()}


def _conversions(boxes: Boxes, sizes: Sizes) -> Iterator[tuple[str, Boxes]]:
    """Yields each possible frame's name, and the boxes converted from that frame to pixels."""
    first, second, size = boxes[:, :2], boxes[:, 2:], np.tile(sizes, 2)
    yield "normalised to [0, 1]", boxes * size
    for layout, corners in {
        "x, y, width, height": np.hstack([first, first + second]),
        "centre x, centre y, width, height": np.hstack([first - second / 2, first + second / 2]),
        "y1, x1, y2, x2": boxes[:, [1, 0, 3, 2]],
        "y1, y2, x1, x2": boxes[:, [2, 0, 3, 1]],
    }.items():
        yield layout, corners
        yield f"{layout}, normalised to [0, 1]", corners * size
    for cause, frame in _resized_frames(sizes).items():
        yield cause, boxes * size / np.tile(frame, 2)
    # For any other resizing, estimate the scale from the largest coordinates.
    reach, scale = np.quantile(second, 0.99, axis=0), np.quantile(second / sizes, 0.99)
    if reach.min() > 2:
        yield "of images that were all resized to one size", boxes * size / np.tile(reach, 2)
        yield "of images that were all scaled by one factor", boxes / scale


def _of_one_class(
    images: Sequence[Predicted],
) -> tuple[Boxes, Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Returns all annotated boxes, then the predicted and the annotated index of every pair of
    boxes with the same image and class."""
    starts = [offsets([len(one.boxes) for one in images])]
    starts.append(offsets([len(one.truth.boxes) for one in images]))
    own, true = np.hstack([
        np.argwhere(one.labels[:, None] == one.truth.labels).T + np.array([[a], [b]])
        for one, a, b in zip(images, *starts, strict=False)
    ])  # fmt: skip
    return np.concatenate([one.truth.boxes for one in images]), own, true
