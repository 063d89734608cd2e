"""Writes photo to graph as one StableHLO program, with its weights and names in it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array, Float, UInt8

from sgg_jax._internal.outputs import written_whole
from sgg_jax._internal.run_files import SHIPPED
from sgg_jax.data.batch import Batch
from sgg_jax.data.detections import supplied_logits
from sgg_jax.data.scenes import ordered_pairs, scene_seed
from sgg_jax.data.translation import renumbered_logits
from sgg_jax.errors import SggError
from sgg_jax.features import layout
from sgg_jax.features.networks import PhotoNetwork, applied
from sgg_jax.features.owl_networks import MEAN_OF_FOLDS, OwlNetwork
from sgg_jax.inference import finding
from sgg_jax.inference.calibration import evidence
from sgg_jax.inference.cleaning import TRIPLES, candidates, cleaned
from sgg_jax.models.labelling import final_objects
from sgg_jax.ops.boxes import enclosing
from sgg_jax.ops.nms import best_detections
from sgg_jax.runs.loading import load_run
from sgg_jax.runs.run import Run
from sgg_jax.vision.resizing import Canvas

_FRAMES = "jax_traceback_in_locations_limit"
PhotoToGraph = Callable[[UInt8[Array, "rows columns 3"], Float[Array, "2"]], dict[str, Any]]


def export(
    run: Run | str | Path | None,
    out: str | Path,
    *,
    objects: str | Sequence[str] | None = None,
    min_score: float | None = None,
    platforms: Sequence[str] = ("cpu", "cuda"),
) -> Path:
    """Writes a file that `jax.export.deserialize` reads. docs/photos.md shows how to call it.

    Args:
        run: A run on layout or OWL-ViT's features, its folder, or None for the shipped model.
        out: The file.
        objects: As for `Predictor`.
        min_score: As for `Predictor`.
        platforms: JAX's names of the devices that it must run on.
    """
    run = run if isinstance(run, Run) else load_run(SHIPPED if run is None else run)
    function, (width, height) = photo_to_graph(run, objects, min_score)
    inputs = jax.ShapeDtypeStruct((height, width, 3), np.uint8), jax.ShapeDtypeStruct((2,), "f4")
    # Without this, the file would hold the paths of this machine's source files.
    frames = jax.config.values[_FRAMES]
    jax.config.update(_FRAMES, 0)
    try:
        exported = jax.export.export(jax.jit(function), platforms=platforms)(*inputs)
    finally:
        jax.config.update(_FRAMES, frames)
    with written_whole(Path(out)) as scratch:
        scratch.write_bytes(exported.serialize())
    return Path(out)


def photo_to_graph(
    run: Run, objects: str | Sequence[str] | None = None, min_score: float | None = None
) -> tuple[PhotoToGraph, tuple[int, int]]:
    """Returns a pure function of a resized photo and its first size, and the size to resize to."""
    finding.check_min_score(min_score)
    scales, extractor = finding.calibration_of(run, None), run.inputs.extractor
    own = extractor.network
    if not isinstance(own, OwlNetwork | None) or run.model.data.maps:
        raise SggError(
            f"{run.path}: only a run on layout or frozen OWL-ViT features can be exported"
        )
    run, names = finding.looking_for(run, objects)
    detector: Any = finding.detector_of(run, names, None, None)
    network, source, task = detector.network, finding.source_of(detector), run.config.task
    rules = finding.rules_of(run, scales.get(source), min_score, bool(names))
    adjustment, classes = run.logit_adjustment(), run.model.data.classes
    pairs, canvas = ordered_pairs(detector.limit), network.resizing.largest()
    sizes = np.array([canvas], np.int32)
    text = msgspec.json.encode(run.vocabulary)

    def function(pixels: Array, size: Array) -> dict[str, Any]:
        maps, by_name = _maps(network, pixels, sizes), source == "by_name"
        found = network.candidates(network.variables, maps, sizes, MEAN_OF_FOLDS, by_name)
        rows, labels, scores = best_detections(
            found.scores, found.boxes, detector.limit, network.overlap(by_name)
        )
        labels, on_canvas = jnp.asarray(detector.labels)[labels], found.boxes[rows, 0]
        boxes = on_canvas / jnp.tile(sizes[0] / size, 2)
        roi, union = layout.of_boxes(boxes, size), layout.of_pairs(boxes, pairs)
        logits = supplied_logits(labels, scores, classes)
        if own:
            maps = maps if own is network else _maps(own, pixels, sizes)
            unions = enclosing(on_canvas[pairs[:, 0]], on_canvas[pairs[:, 1]])
            roi = jnp.hstack([_call(own, "means", "__call__", maps, on_canvas), roi])
            union = jnp.hstack([_call(own, "means", "__call__", maps, unions), union])
        if own is network and task == "sgdet":
            logits = renumbered_logits(found.logits[rows], extractor.to_own)
        elif own and task == "sgcls":
            logits = _call(own, "detector", "classify", maps, sizes, MEAN_OF_FOLDS, on_canvas)
            logits = renumbered_logits(logits, extractor.to_own)
        features = (x.astype(own.dtype if own else np.float16) for x in (roi, logits, union))
        seen = _network_size(size) if own else size
        batch = _batch(boxes * jnp.tile(seen / size, 2), labels, seen, *features)
        if task == "sgdet":
            every = jnp.broadcast_to(batch.boxes[:, None], (len(boxes), classes, 4))
            batch = batch._replace(boxes_per_class=every, labels=0 * labels)

        seeds = np.array(finding.usual_seeds(run), np.uint32)
        outputs: Any = run.model.apply(run.variables, batch, effect=run.effect(), seeds=seeds)
        final = final_objects(run.model.data, outputs.object_logits, batch)
        labels = final.labels * batch.object_mask
        scores = final.scores * (1 if task == "sgdet" else scores)
        predicates = outputs.predicate_scores
        if adjustment:
            predicates = jax.vmap(lambda x: adjustment(x, batch.object_mask.sum()))(predicates)
        predicates, scale = predicates.mean(axis=0), scales.get(source)
        triples = jnp.c_[pairs[:, 0], predicates[:, 1:].argmax(axis=1) + 1, pairs[:, 1]]
        of_triples = scores[pairs].prod(axis=1) * predicates[:, 1:].max(axis=1)
        of_triples = scale(evidence(predicates, scores[pairs])) if scale else of_triples
        best = candidates(boxes, labels, scores, triples, of_triples)
        kept, ends = cleaned(best, rules)
        return {
            "boxes": boxes,
            "labels": labels - 1,
            "box_scores": scores,
            "box_mask": jnp.zeros(len(boxes), bool).at[ends].max(kept[:, None]),
            "triples": jnp.c_[ends[:, 0], best.predicates - 1, ends[:, 1]][:TRIPLES],
            "scores": best.scores[:TRIPLES],
            "triple_mask": kept[:TRIPLES],
            "vocabulary": jnp.asarray(np.frombuffer(text, np.uint8)),
        }

    return function, canvas


def _maps(network: PhotoNetwork, pixels: Any, sizes: np.ndarray) -> Any:
    [(maps, _)] = network.looked_at(network.variables, Canvas(pixels[None], sizes))
    return maps


def _call(network: PhotoNetwork, name: str, method: str, *inputs: Any) -> Array:
    options = {"module": network.modules[name], "name": name, "method": method}
    return applied(network.variables, *inputs, **options)


def _network_size(size: Array) -> Array:
    """Returns `scenes.network_size` of a traced size."""
    short, long = size.min(), size.max()
    shorter = jnp.where(long / short * 600 <= 1000, 600, jnp.round(1000 * short / long).clip(1))
    longer = jnp.minimum(jnp.floor(shorter * long / short), 1024)
    return jnp.where(size[0] < size[1], jnp.r_[shorter, longer], jnp.r_[longer, shorter])


def _batch(
    boxes: Array, labels: Array, size: Array, roi: Array, logits: Array, union: Array
) -> Batch:
    """Returns the batch of one photo with every pair. Boxes with label 0 are padding."""
    pairs, real = ordered_pairs(len(boxes)), labels > 0
    return Batch(
        scene_seed=jnp.array([scene_seed(0)], jnp.uint32),
        object_start=jnp.zeros(1, int),
        object_count=real.sum(keepdims=True),
        object_mask=real,
        object_image=1 - real.astype(int),
        image_size=jnp.broadcast_to(size, (len(boxes), 2)),
        boxes=boxes,
        labels=labels,
        roi_features=roi,
        detector_logits=logits,
        pair_mask=real[pairs].all(axis=1),
        subjects=jnp.asarray(pairs[:, 0]),
        objects=jnp.asarray(pairs[:, 1]),
        predicates=jnp.zeros(len(pairs), int),
        union_index=jnp.arange(len(pairs)),
        union_features=union,
        boxes_per_class=None,
        recall_shares=None,
    )
