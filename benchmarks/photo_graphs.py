"""Scores a predictor's graphs on datasets with photos, and plots how reliable its scores are.

python benchmarks/photo_graphs.py DATASET [DATASET ...] [--run RUN] [--split S] [--plot FILE]
"""

import argparse
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import scipy.stats
from matplotlib.figure import Figure

import sgg_jax
from sgg_jax.data.dataset import read_dataset
from sgg_jax.data.photos import photos_in, scene_photo
from sgg_jax.data.scenes import Scene
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.evaluation.graphs import read_graphs
from sgg_jax.evaluation.precision import annotated_count, hits
from sgg_jax.process import tune_process
from sgg_jax.report.style import BLUE, GREY, styled

_BINS = 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 1
_KINDS: dict[str, dict[str, Any]] = {
    "default": {},
    "ranked": {"top_k": 100},
    "low": {"min_score": _BINS[0]},
}


def scored(
    file: Path, scenes: Sequence[Scene], classes: Vocabulary
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns each photo's scores, and whether each relation is annotated."""
    graphs = (
        graph for _, graph in read_graphs(file, classes.object_index, classes.predicate_index)
    )
    return [(g.scores, hits(scene, g)) for scene, g in zip(scenes, graphs, strict=True)]


def measure(folder: Path, split: str, run: str, scratch: Path) -> list[tuple[Any, Any]]:
    """Prints the figures of one dataset, and returns `scored` for a low threshold."""
    dataset = read_dataset(folder)
    scenes, classes = dataset.splits[split], dataset.vocabulary
    predictors = {kind: sgg_jax.Predictor(run, **options) for kind, options in _KINDS.items()}
    lines: dict[str, list[Mapping[str, Any]]] = {kind: [] for kind in _KINDS}
    for scene in scenes:
        photo = scene_photo(photos_in(folder), scene).resize((int(scene.width), int(scene.height)))
        features = predictors["default"].features(photo, scene)  # the detector runs only once
        for kind, predictor in predictors.items():
            lines[kind].append(predictor.graph(features))
    for kind, found in lines.items():
        (scratch / kind).write_bytes(b"\n".join(map(msgspec.json.encode, found)))

    ranked = sgg_jax.evaluate_predictions(scratch / "ranked", folder / f"{split}.jsonl", "sgdet")
    default = zip(scenes, scored(scratch / "default", scenes, classes), strict=True)
    rows = np.array([(hit.sum(), len(hit), annotated_count(scene)) for scene, (_, hit) in default])
    drawn = rows[np.random.default_rng(0).integers(len(rows), size=(2000, len(rows)))].sum(axis=1)
    low, high = np.percentile(200 * drawn[:, 0] / drawn[:, 1:].sum(axis=1), [2.5, 97.5])
    right, kept, annotated = rows.sum(axis=0)
    print(f"{folder.name}, {len(scenes)} photos: a median of {np.median(rows[:, 1]):g} relations")
    print(f"  precision {100 * right / kept:.1f}, recall {100 * right / annotated:.1f}", end=", ")
    print(f"F1 {200 * right / (kept + annotated):.1f} ({low:.1f} to {high:.1f})")
    keys = "R@20", "R@50", "R@100", "mR@100"
    print(" ", ", ".join(f"{key} {ranked.metrics[key]:.1f}" for key in keys))
    return scored(scratch / "low", scenes, classes)


@styled
def reliability(scores: np.ndarray, found: np.ndarray) -> Figure:
    figure = Figure((4.6, 3.8), dpi=110)
    axes, bins = figure.subplots(), np.digitize(scores, _BINS)
    axes.plot([0.003, 0.4], [0.003, 0.4], color=GREY, linestyle="--", label="perfectly calibrated")
    for number in np.unique(bins):
        score, some = scores[bins == number].mean(), found[bins == number]
        low, high = scipy.stats.binomtest(int(some.sum()), len(some)).proportion_ci(method="wilson")
        print(f"score {score:.3f}: {some.mean():.3f} of {len(some):,} relations are annotated")
        axes.plot([score, score], [max(low, 1e-3), high], color=BLUE)
        axes.plot(score, some.mean(), "o", color=BLUE)
    ticks = [0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4]
    axes.set(xscale="log", yscale="log", xlabel="score", ylabel="share that is annotated")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    axes.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--run", default="shipped")
    parser.add_argument("--split", default="test")
    parser.add_argument("--plot", type=Path, default=Path("reliability.png"))
    flags = parser.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        each = [measure(folder, flags.split, flags.run, Path(scratch)) for folder in flags.datasets]
    photos = [photo for dataset in each for photo in dataset]
    reliability(*map(np.concatenate, zip(*photos, strict=True))).savefig(flags.plot)


if __name__ == "__main__":
    main()
