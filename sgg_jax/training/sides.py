"""Finds what each class and predicate becomes when a scene is flipped from left to right."""

import logging
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sgg_jax.config.schema import Settings
from sgg_jax.data.scenes import Scene, offsets
from sgg_jax.data.store.reading import Split
from sgg_jax.data.vocabulary import Vocabulary

_log = logging.getLogger(__name__)
NO_FLIP = -1
_SIDE = re.compile("(?<![a-z])(left|right)")
_OTHER_SIDE = {"left": "right", "right": "left"}
_LEAN = 0.3  # how far one side must lead, as a share of the examples: 65% against 35%
_LEVEL = 0.005  # a share of the image's width; a box drawn to both borders is off by less


class FlipTargets(NamedTuple):
    """Each class's number in a flipped scene, or NO_FLIP. The background is first."""

    labels: Int[np.ndarray, " classes"]
    predicates: Int[np.ndarray, " predicates"]


def flips_for(settings: Settings, training: Split) -> FlipTargets | None:
    """Returns the targets, or None if the config has no flips."""
    if not settings.sampling.flips:
        return None
    return find_flip_targets(training.scenes(), training.vocabulary)


def find_flip_targets(scenes: Iterable[Scene], vocabulary: Vocabulary) -> FlipTargets:
    """Names with the English "left" and "right" change places.

    Any other name has no mirror if the training boxes show that it has a side.
    """
    listed = list(scenes)
    counts, related = [len(s.boxes) for s in listed], [len(s.relations) for s in listed]
    edges = np.concatenate([s.boxes[:, ::2] / s.width for s in listed])
    labels, rows = (
        np.concatenate([getattr(s, k) for s in listed]) for k in ("labels", "relations")
    )
    ends = rows[:, ::2] + offsets(counts)[:-1].repeat(related)[:, None]
    left, right = (edges[ends[:, 0]] - edges[ends[:, 1]]).T
    offset, from_middle = (left + right) / 2, edges.mean(axis=1) - 0.5

    # A flip negates each of these: where the subject is, and which of its edges is the closer.
    of_predicates = [(rows[:, 1], offset), (rows[:, 1], np.abs(left) - np.abs(right))]
    # For a class: where it is in the image, and where beside the objects that it is related to.
    of_classes = [(labels, from_middle), (labels[ends.T.ravel()], np.r_[offset, -offset])]
    return FlipTargets(
        _targets(vocabulary.objects, of_classes), _targets(vocabulary.predicates, of_predicates)
    )


def _targets(
    names: Sequence[str], measurements: Sequence[tuple[np.ndarray, np.ndarray]]
) -> Int[np.ndarray, " 1+names"]:
    targets = flip_names(names)
    sided = np.any([_leans(*measured, len(targets)) for measured in measurements], axis=0)
    targets[sided & (targets == np.arange(len(targets)))] = NO_FLIP
    if kept := [names[index] for index in np.flatnonzero(targets[1:] == NO_FLIP).tolist()]:
        shown = ", ".join(map(repr, kept[:5])) + f" and {len(kept) - 5} more" * (len(kept) > 5)
        _log.info("scenes are not flipped if they have a name that may have a side: %s", shown)
    return targets


def _leans(
    classes: Int[np.ndarray, " examples"], values: Float[np.ndarray, " examples"], count: int
) -> Bool[np.ndarray, " count"]:
    """Whether a class's values have one sign more often than chance explains, or always."""
    lead = np.abs(np.bincount(classes, np.sign(values) * (np.abs(values) > _LEVEL), count))
    examples = np.bincount(classes, minlength=count)
    beyond_chance = lead >= np.maximum(_LEAN * examples, 2 * np.sqrt(examples))
    return (examples > 0) & (beyond_chance | (lead == examples))


def flip_names(names: Sequence[str]) -> Int[np.ndarray, " 1+names"]:
    """Returns each class's mirror by its name alone, after the background.

    >>> flip_names(["on", "leftOf", "rightOf", "upright", "left hand"]).tolist()
    [0, 1, 3, 2, 4, -1]
    """
    plain = [re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower() for name in names]
    index = {name: number for number, name in enumerate(plain, 1)}
    flipped = [_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name) for name in plain]
    pairs = enumerate(zip(plain, flipped, strict=True), 1)
    return np.array([0, *(own if a == b else index.get(b, NO_FLIP) for own, (a, b) in pairs)])
