"""A comparison as one HTML page that needs no other file, with its tables in other formats."""

import base64
import io
from collections.abc import Callable, Iterator
from html import escape
from pathlib import Path
from warnings import catch_warnings, filterwarnings

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sgg_jax._internal.outputs import written_whole
from sgg_jax._internal.result_files import check_outputs, report_files
from sgg_jax.comparison.bootstrap import CONFIDENCE
from sgg_jax.comparison.results import Comparison
from sgg_jax.config.schema import Settings
from sgg_jax.report import comparison_figures as figures
from sgg_jax.report import run_figures
from sgg_jax.report.comparison_tables import Table, as_csv, as_latex, as_markdown, subject, tables
from sgg_jax.runs.curves import logged_curves
from sgg_jax.runs.inputs import SceneInput
from sgg_jax.runs.loading import load_run
from sgg_jax.runs.run import Run

_MOST_PER_SECTION = 4  # of the figures that are drawn for each row
_TYPICAL_BOXES = 8
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #212529; background: white;
       max-width: 72em; margin: 2em auto; padding: 0 1em; }
h2 { margin: 2em 0 0; } p { color: #495057; } img { width: 100%; margin-bottom: 1em; }
div { overflow-x: auto; margin-bottom: 2em; }
table { border-collapse: collapse; width: 100%; font-size: 14px;
        font-variant-numeric: tabular-nums; }
caption { text-align: left; color: #495057; padding-bottom: .4em; }
th, td { padding: .25em .6em; text-align: right; border-bottom: 1px solid #dee2e6; }
small { display: block; color: #495057; white-space: nowrap; }
th { border-color: #495057; } tr > :first-child { text-align: left; }
"""
_Section = tuple[str, str, list[Figure]]  # a title, an explanation and figures


def write_report(comparison: Comparison, out: str | Path) -> Path:
    """Writes comparison.html, .md, .tex and .csv in `out`, and returns the first's path."""
    check_outputs(report_files(out))
    formats = {"md": as_markdown, "tex": as_latex, "csv": as_csv, "html": as_html}
    for suffix, render in formats.items():
        with written_whole(path := Path(out, f"comparison.{suffix}").expanduser()) as scratch:
            scratch.write_text(render(comparison), "utf-8")
    return path


def as_html(comparison: Comparison) -> str:
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Comparison</title><style>{_STYLE}</style></head><body>",
        f"<h1>Comparison</h1><p>{escape(subject(comparison))}</p>",
        *map(_table, tables(comparison)),
    ]
    for title, text, drawn in _sections(comparison):
        if drawn:
            parts += [f"<h2>{escape(title)}</h2><p>{escape(text)}</p>"]
            parts += [_image(figure, title) for figure in drawn]
    return "\n".join([*parts, "</body></html>\n"])


def _table(table: Table) -> str:
    def text(cell: str) -> str:
        return escape(cell).replace(" (", " <small>(") + "</small>" * cell.count(" (")

    rows = (
        "<tr>" + "".join(f"<{tag}>{text(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * len(table.rows)], table.rows, strict=False)
    )
    return f"<div><table><caption>{escape(table.caption)}</caption>{''.join(rows)}</table></div>"


def _image(figure: Figure, title: str) -> str:
    """With no date and no random ids, so that the same results give the same page."""
    # As text, a name in any script is drawn with the browser's fonts.
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}), catch_warnings():
        filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    data = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(title)}" src="data:image/svg+xml;base64,{data}">'


def _sections(comparison: Comparison) -> Iterator[_Section]:
    rows = comparison.rows
    yield (
        "Each metric",
        f"A dot is the mean, a band its {CONFIDENCE}% interval, and a tick one seed. Overlapping "
        "bands can still differ: the paired intervals above decide that.",
        [figures.metrics_side_by_side(comparison)],
    )
    yield (
        "Recall against mean recall",
        "A line follows a model as its logit adjustment grows from 0 to 1. A diamond is at the "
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
        "How often a true predicate's pair got another as its best.",
        [figures.confusions(comparison, row.name) for row in rows[:_MOST_PER_SECTION]],
    )
    several = len(rows[0].evaluations[0].seeds or ()) > 1
    yield (
        "Oracle recall",
        "A relation counts if any of M predictions has it. Without PUM, all M are the same, so "
        "draws from the softmax are the fair rival. A band spans the seeds.",
        [figures.oracle_recall(comparison)] if several else [],
    )
    yield (
        "Consecutive predictions under PUM",
        "The top five predicates of one scene's most ambiguous pairs, under three inference seeds.",
        _on_a_scene(comparison, lambda s: s.pum.enabled, run_figures.consecutive_predictions),
    )
    yield (
        "Each branch's share of a prediction",
        "For one scene's likeliest triples, with no effect: the Shapley value of each branch in "
        "the predicate's lead over the average predicate. A share below zero speaks against it.",
        _on_a_scene(comparison, lambda s: s.model.head == "causal", run_figures.branch_shares),
    )
    trained = any(logged_curves(row.runs[0]) for row in rows)
    yield (
        "Training",
        "A line for each seed. Losses of different heads are not comparable.",
        [figures.training_curves(comparison)] if trained else [],
    )


def _on_a_scene(
    comparison: Comparison,
    wanted: Callable[[Settings], bool],
    draw: Callable[[Run, SceneInput], Figure],
) -> list[Figure]:
    """Draws the first seed of each wanted model, on the split's first scene of a typical size."""
    drawn = []
    models = {row.model: row.runs[0] for row in comparison.rows if wanted(row.settings)}
    for name, path in list(models.items())[:_MOST_PER_SECTION]:
        run = load_run(path, trust_code=True)  # the comparison has already run its code
        with run.inputs.store(comparison.data) as store:
            counts = store[comparison.split].object_counts
        index = int(np.where(counts > 1, np.abs(counts - _TYPICAL_BOXES), np.inf).argmin())
        if counts[index] > 1:
            example = run.examples(comparison.split, comparison.data)[index]
            drawn.append(draw(run, example))
            title = f"{name}, image {example.scene.image_id}"
            drawn[-1].supxlabel(title, fontsize=10, parse_math=False)
    return drawn
