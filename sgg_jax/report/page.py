"""A comparison as one HTML page that needs no other file, with its tables in other formats."""

import base64
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from warnings import catch_warnings, filterwarnings

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sgg_jax._internal.outputs import written_whole
from sgg_jax._internal.result_files import check_outputs
from sgg_jax.comparison.bootstrap import CONFIDENCE
from sgg_jax.comparison.results import Comparison
from sgg_jax.models.assembly import Parts
from sgg_jax.report import comparison_figures as figures
from sgg_jax.report import run_figures
from sgg_jax.report.comparison_formats import as_csv, as_latex, as_markdown, rendered
from sgg_jax.runs.curves import logged_curves
from sgg_jax.runs.inputs import SceneInput
from sgg_jax.runs.loading import load_run
from sgg_jax.runs.run import Run

_MOST_PER_SECTION = 4  # limits the sections that have one figure per row
_TYPICAL_BOXES = 8
_SUFFIXES = "md", "tex", "csv", "html"
_Section = tuple[str, str, list[Figure]]  # a title, an explanation and figures


def as_html(comparison: Comparison) -> str:
    return rendered("comparison.html", comparison, sections=_sections, as_svg=_as_svg)


def check_report_folder(out: str | Path) -> None:
    """Raises if a report in `out` would replace a file that is not an earlier report."""
    check_outputs((Path(out, f"comparison.{suffix}"), "report") for suffix in _SUFFIXES)


def write_report(comparison: Comparison, out: str | Path) -> Path:
    """Writes comparison.html, .md, .tex and .csv, and returns the path of the HTML page.

    Args:
        comparison: The result of `compare`.
        out: The folder to write to. An earlier report there is replaced.
    """
    check_report_folder(out)
    labelled = partial(as_latex, name=Path(out).expanduser().resolve().name)
    formats: list[Callable[[Comparison], str]] = [as_markdown, labelled, as_csv, as_html]
    for suffix, render in zip(_SUFFIXES, formats, strict=True):
        with written_whole(path := Path(out, f"comparison.{suffix}").expanduser()) as scratch:
            scratch.write_text(render(comparison), "utf-8")
    return path


def _as_svg(figure: Figure) -> str:
    """Returns the figure as base64 SVG. It has no date or random id, so pages are reproducible."""
    # Text is kept as text, so that the browser's fonts can draw names in any language.
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}), catch_warnings():
        filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return base64.b64encode(svg.getvalue()).decode()


def _sections(comparison: Comparison) -> Iterator[_Section]:
    rows = comparison.rows
    yield (
        "Each metric",
        f"A dot is the mean, a band its {CONFIDENCE}% interval, and a tick one seed. Overlapping "
        "bands can still hide a real difference: see the paired intervals above.",
        [figures.metrics_side_by_side(comparison)] if comparison.metrics else [],
    )
    yield (
        "Recall against mean recall",
        "A line follows a model as its logit adjustment grows from 0 to 1. A hollow mark is at the "
        "config's own strength, or at the one chosen on validation data.",
        [figures.trade_off(comparison)],
    )
    yield (
        "Gain for each predicate",
        "Predicates go from the commonest in training to the rarest. A grey bar's interval "
        "includes zero.",
        [figures.predicate_gain(comparison, row.name) for row in rows[1:][:_MOST_PER_SECTION]],
    )
    yield (
        "The most confused predicates",
        "How often the best predicate for a pair was not the true one.",
        [figures.confusions(comparison, row.name) for row in rows[:_MOST_PER_SECTION]],
    )
    several = len(rows[0].evaluations[0].seeds or ()) > 1
    several &= any(row.parts and row.settings.pum.enabled for row in rows)
    yield (
        "Oracle recall",
        "A relation counts if any of M predictions has it. Without PUM, all M are the same, so "
        "draws from the softmax are the fair baseline. A band spans the seeds.",
        [figures.oracle_recall(comparison)] if several else [],
    )
    yield (
        "Consecutive predictions under PUM",
        "The top five predicates of one scene's most ambiguous pairs, under three inference seeds.",
        _on_a_scene(
            comparison,
            lambda parts: parts.settings.pum.enabled,
            run_figures.consecutive_predictions,
        ),
    )
    yield (
        "Each branch's share of a prediction",
        "For one scene's likeliest triples, with no effect: the Shapley value of each branch in "
        "the predicate's lead over the average predicate. A share below zero speaks against it.",
        _on_a_scene(comparison, lambda parts: parts.fuses, run_figures.branch_shares),
    )
    trained = any(logged_curves(row.runs[0]) for row in rows if row.runs)
    yield (
        "Training",
        "A line for each seed. Losses of different heads are not comparable.",
        [figures.training_curves(comparison)] if trained else [],
    )


def _on_a_scene(
    comparison: Comparison,
    wanted: Callable[[Parts], bool],
    draw: Callable[[Run, SceneInput], Figure],
) -> list[Figure]:
    """Draws a figure for each wanted model's first run, on a scene with a typical box count."""
    drawn = []
    models = {row.model: row.runs[0] for row in comparison.rows if row.parts and wanted(row.parts)}
    for name, path in list(models.items())[:_MOST_PER_SECTION]:
        run = load_run(path, trust_code=True)  # the comparison has already run its code
        with run.inputs.store(comparison.data) as store:
            counts = store[comparison.split].object_counts
        index = int(np.where(counts > 1, np.abs(counts - _TYPICAL_BOXES), np.inf).argmin())
        if counts[index] > 1:
            example = run.examples(comparison.split, comparison.data)[index]
            with suppress(run_figures.NotSownError):  # as by a user's own head
                drawn.append(draw(run, example))
                title = f"{name}, image {example.scene.image_id}"
                drawn[-1].supxlabel(title, fontsize=10, parse_math=False)
    return drawn
