"""What backbones and detectors take and return."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int, Real

Images = Real[Array, "images rows columns 3"]  # RGB, from 0 to 255
Sizes = Int[Array, "images 2"]  # each photo's width and height within its image
Maps = dict[int, Float[Array, "images rows columns channels"]]  # by stride
Boxes = Float[Array, "boxes 4"]


class Candidates(NamedTuple):
    """A detector's boxes before NMS, in the pixels of the backbone's image."""

    boxes: Float[Array, "boxes #classes 4"]  # one for each class, or one for all
    scores: Float[Array, "boxes classes"]  # the background is first; padding has only zeros
    logits: Float[Array, "boxes classes"] | None = None  # what a relation model reads
