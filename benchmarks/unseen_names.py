"""Trains like the shipped model, without every fifth object class, and scores those classes.

    python benchmarks/unseen_names.py DATASET WORK [--split val] [--config.KEY=VALUE ...]

It prints the share of their relations whose pair's best predicate is right, with the true boxes.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import sgg_jax
from sgg_jax.cli.flags import parse_with_config
from sgg_jax.config import overridden
from sgg_jax.data.dataset import read_dataset, write_dataset
from sgg_jax.data.noisy_boxes import noisy_scenes
from sgg_jax.data.scenes import Example, Scene, pair_rows
from sgg_jax.data.translation import TranslatedSplit
from sgg_jax.features import layout
from sgg_jax.features.names import NameEncoder
from sgg_jax.process import tune_process


def without_classes(scene: Scene, numbers: np.ndarray) -> Scene:
    """Renumbers the labels, and drops the boxes whose new number is 0."""
    labels = numbers[scene.labels]
    kept = labels > 0
    relations = scene.relations[kept[scene.relations[:, ::2]].all(axis=1)]
    relations[:, ::2] = (kept.cumsum() - 1)[relations[:, ::2]]
    return replace(scene, boxes=scene.boxes[kept], labels=labels[kept], relations=relations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--run", help="score this run, which may know every class; train nothing")
    flags, changes = parse_with_config(parser, sys.argv[1:])
    tune_process()
    dataset, store = read_dataset(flags.dataset), flags.work / "seen.h5"
    names = dataset.vocabulary.objects
    seen = replace(dataset.vocabulary, objects=tuple(n for n in names if n not in names[4::5]))
    numbers = seen.object_index.renumbering(names)
    if not (flags.run or store.exists()):
        vectors, splits = NameEncoder()(seen.objects), {}
        for name in ("train", "val"):
            kept = [without_classes(scene, numbers) for scene in dataset.splits[name]]
            splits[name] = noisy_scenes(kept, vectors)
        write_dataset(flags.work / "seen", seen, splits)
        sgg_jax.extract_store(flags.work / "seen", "layout", store)
    config = overridden(sgg_jax.load_config("photos"), {"data": str(store), **changes})
    run = sgg_jax.load_run(flags.run) if flags.run else sgg_jax.train(config, flags.work / "run")
    run = run.with_objects(names)

    scenes = dataset.splits[flags.split]
    examples = list(map(Example, scenes, layout.extract_each(scenes), strict=True))
    translated = TranslatedSplit(examples, dataset.vocabulary, run.vocabulary, labels_given=True)
    each = run.predict_each((translated[index] for index in range(len(scenes))), None, [0])
    right = []
    for scene, (_, [prediction]) in zip(scenes, each, strict=True):
        rows = scene.relations[(numbers[scene.labels[scene.relations[:, ::2]]] == 0).any(axis=1)]
        scores = prediction.predicate_scores[pair_rows(rows[:, ::2], len(scene.boxes))]
        right += (scores[:, 1:].argmax(axis=1) + 1 == rows[:, 1]).tolist()
    print(f"predicate accuracy {100 * np.mean(right):.2f} on {len(right):,} relations")


if __name__ == "__main__":
    main()
