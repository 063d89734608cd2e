"""IETrans (Zhang et al., 2022): moves a dataset's training annotations towards rarer predicates."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from sgg_jax._internal.outputs import whole_folder
from sgg_jax.data.dataset import read_dataset, write_dataset
from sgg_jax.data.pairs import annotated_pairs, overlapping
from sgg_jax.data.scenes import Scene, offsets, ordered_pairs, pair_rows
from sgg_jax.data.statistics import class_triples
from sgg_jax.errors import SggError
from sgg_jax.runs.loading import load_run
from sgg_jax.runs.run import Run
from sgg_jax.runs.writing import vacant_folder

_FREQUENT = 0.3  # external transfer adds none of this share of the predicates, 15 of VG150's 50


class Relabelled(NamedTuple):
    relations: int
    changed: int
    added: int


def relabel(
    run: Run | str | Path,
    dataset: str | Path,
    out: str | Path,
    *,
    internal: float = 0.7,
    external: float = 1.0,
) -> Relabelled:
    """Writes a new dataset whose training split is relabelled by a run's scores.

    Args:
        run: A PredCls run that trained on a store of `dataset`, or its folder.
        dataset: A dataset folder. Its validation and test splits are copied unchanged.
        out: The new folder. It points to the same photos.
        internal: The share of a general predicate's relations that a more specific one takes.
        external: The share of the likely unannotated pairs that may get a relation.
    """
    if not (0 <= internal <= 1 and 0 <= external <= 1):
        raise SggError("--internal and --external must be from 0 to 1")
    run, folder = run if isinstance(run, Run) else load_run(run), Path(dataset).expanduser()
    target, source = vacant_folder(out).path, read_dataset(folder)
    if run.config.task != "predcls":
        raise SggError(
            f"{run.path}: relabelling needs a PredCls run, and this is {run.config.task}"
        )
    scenes, examples = source.splits.get("train", ()), run.examples("train")
    with run.inputs.store() as store:
        stored = [(s.image_id, s.labels.tolist()) for s in store["train"].scenes()]
    if source.vocabulary != run.vocabulary or stored != [
        (s.image_id, s.labels.tolist()) for s in scenes
    ]:
        raise SggError(f"{dataset}: is not the dataset that {run.path} trained on")

    triples = np.vstack([class_triples(scene.relations, scene.labels) for scene in scenes])
    predicates, starts = len(run.vocabulary.predicates), offsets([len(s.relations) for s in scenes])
    seen: dict[tuple[int, int], np.ndarray] = {}
    for subject, predicate, object_ in np.unique(triples, axis=0).tolist():
        seen.setdefault((subject, object_), np.zeros(predicates, bool))[predicate - 1] = True
    # A box that is related to itself has no scores, and keeps its predicate.
    shares, offered = np.eye(predicates, dtype=np.float32)[triples[:, 1] - 1], []
    counts = np.array([len(scene.boxes) for scene in scenes])
    found = run.predictor("none").read(run.variables, examples, counts, np.arange(len(scenes)))
    for index, [prediction] in tqdm(found, "score", len(scenes), unit="scene", disable=None):
        scene, scores = scenes[index], prediction.predicate_scores
        rows, pairs, _ = annotated_pairs(scene)
        real = scores[pair_rows(pairs.boxes, len(scene.boxes)), 1:]
        shares[starts[index] + rows] = real / real.sum(axis=1, keepdims=True).clip(min=1e-30)
        new = unannotated_relations(scene, scores, seen)
        offered.append(np.c_[np.full(len(new), index), new])

    changed = internal_transfer(triples, shares, internal)
    added = external_transfer(
        np.vstack(offered), np.bincount(triples[:, 1], minlength=predicates + 1), external
    )
    added = added[np.lexsort(added.T[::-1])]
    relabelled = []
    for index, scene in enumerate(scenes):
        first, last = np.searchsorted(added[:, 0], [index, index + 1])
        own = scene.relations.copy()
        own[:, 1] = changed[starts[index] : starts[index + 1]]
        relabelled.append(replace(scene, relations=np.vstack([own, added[first:last, 1:]])))

    def moved(scenes: Sequence[Scene]) -> list[Scene]:
        here, there = folder.resolve(), target.resolve()
        return [replace(s, file=s.file and os.path.relpath(here / s.file, there)) for s in scenes]

    splits = {name: moved(some) for name, some in {**source.splits, "train": relabelled}.items()}
    with whole_folder(target) as scratch:
        write_dataset(scratch, source.vocabulary, splits)
    return Relabelled(len(triples), int((changed != triples[:, 1]).sum()), len(added))


def internal_transfer(
    triples: Int[np.ndarray, "relations 3"],
    shares: Float[np.ndarray, "relations predicates"],
    portion: float,
) -> Int[np.ndarray, " relations"]:
    """Returns each relation's new predicate, given its classes and the model's probabilities.

    For two classes, a predicate takes relations from each other one that the model prefers to it on
    its own relations. The two classes must make up a larger share of the taker's relations, which
    is called its attraction. Where several would take a relation, the most attractive one does.
    """
    old = triples[:, 1] - 1
    new, totals = old.copy(), np.bincount(old, minlength=shares.shape[1]).clip(min=1)
    _, group, sizes = np.unique(triples[:, ::2], axis=0, return_inverse=True, return_counts=True)
    for rows in np.split(np.argsort(group, stable=True), sizes.cumsum()[:-1]):
        attraction = np.bincount(old[rows], minlength=len(totals)) / totals
        for taker in sorted(set(old[rows].tolist()), key=lambda p: (attraction[p], -p)):
            confusion = shares[rows[old[rows] == taker]].sum(axis=0)
            gives = (confusion > confusion[taker]) & (attraction < attraction[taker])
            offered = rows[gives[old[rows]]]
            likeliest = offered[np.argsort(-shares[offered, taker], stable=True)]
            new[likeliest[: int(portion * len(offered))]] = taker
    return new + 1


def unannotated_relations(
    scene: Scene,
    scores: Float[np.ndarray, "pairs 1+predicates"],
    seen: dict[tuple[int, int], Bool[np.ndarray, " predicates"]],
) -> Float[np.ndarray, "offered 4"]:
    """Returns a triple and its chance of no relation, for each unannotated pair that overlaps.

    A pair is offered the best of the predicates that its two classes have in training.
    """
    pairs = ordered_pairs(len(scene.boxes))
    free = overlapping(scene, pairs)
    free[pair_rows(annotated_pairs(scene).pairs.boxes, len(scene.boxes))] = False
    offered = []
    for (subject, object_), own in zip(pairs[free], scores[free], strict=True):
        if (known := seen.get((scene.labels[subject], scene.labels[object_]))) is not None:
            possible = np.where(known, own[1:], -1)
            unrelated = own[0] / max(own[0] + own[1:][known].sum(), 1e-30)
            offered.append((subject, possible.argmax() + 1, object_, unrelated))
    return np.array(offered, float).reshape(-1, 4)


def external_transfer(
    offered: Float[np.ndarray, "offered 5"],
    counts: Int[np.ndarray, " 1+predicates"],
    portion: float,
) -> Int[np.ndarray, "added 4"]:
    """Returns the scene and the triple of the likeliest offers, without frequent predicates."""
    frequent = np.argsort(-counts[1:], stable=True)[: round(_FREQUENT * (len(counts) - 1))] + 1
    best = offered[np.lexsort(offered.T)[: int(portion * len(offered))], :4].astype(int)
    return best[~np.isin(best[:, 2], frequent)]
