"""A comparison's tables, as text, Markdown, LaTeX and CSV. Names are escaped in each."""

import csv
import io
import re
from collections.abc import Callable
from typing import NamedTuple

import jinja2

from sgg_jax.comparison.bootstrap import CONFIDENCE, RESAMPLES, Interval
from sgg_jax.comparison.results import Comparison, Row
from sgg_jax.report.tables import aligned

_ABSENT = "n/a"
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    | {"[": "{[}", "*": "{*}", "\n": " "}  # after a row's end, LaTeX would take these for options
)


class Table(NamedTuple):
    caption: str
    rows: list[list[str]]  # the heading is first


def subject(comparison: Comparison) -> str:
    protocol = comparison.protocol
    per_pair = f", k = {protocol.vrd} predicates a pair" if protocol.vrd else ""
    return (
        f"{protocol.task}{per_pair}, on {comparison.images:,} {comparison.split} images "
        f"with {' and '.join(comparison.features)}"
    )


def tables(comparison: Comparison) -> list[Table]:
    baseline, *others = rows = comparison.rows
    keys = comparison.metrics

    def spread(row: Row, key: str) -> str:
        std = row.std(key)
        return f"{row.interval(key).value:.2f}" + ("" if std is None else f" ± {std:.2f}")

    def span(row: Row, key: str) -> str:
        return "{1:.2f} to {2:.2f}".format(*row.interval(key))

    def gain(row: Row, key: str) -> str:
        return _difference(row.gain_over(baseline, key)) if key in baseline.by_seed else _ABSENT

    def cells(row: Row, cell: Callable[[Row, str], str]) -> list[str]:
        return [cell(row, key) if key in row.by_seed else _ABSENT for key in keys]

    means = [[row.name, str(len(row.evaluations)), *cells(row, spread)] for row in rows]
    for name, source, metrics in comparison.published:
        listed = (f"{metrics[key]:g}" if key in metrics else _ABSENT for key in keys)
        means.append([f"{name} (published: {source})", _ABSENT, *listed])
    made = [
        Table(
            "Mean ± standard deviation over seeds, in percent", [["model", "seeds", *keys], *means]
        ),
        Table(
            f"{CONFIDENCE}% intervals of the means, from {RESAMPLES:,} resamplings of the images "
            "and seeds",
            [["model", *keys], *([row.name, *cells(row, span)] for row in rows)],
        ),
    ]
    if others:
        caption = (
            f"Gain over {baseline.name}, with its paired {CONFIDENCE}% interval. "
            "A star marks one that excludes zero"
        )
        made.append(
            Table(caption, [["model", *keys], *([r.name, *cells(r, gain)] for r in others)])
        )
    if adjusted := [[r.name, ", ".join(map(str, r.adjustments))] for r in rows if r.adjustments]:
        made.append(Table("Each seed's logit adjustment", [["model", "strength"], *adjusted]))
    return made


def _difference(gain: Interval) -> str:
    return "{:+.2f} ({:+.2f} to {:+.2f})".format(*gain) + "*" * gain.excludes_zero


def as_text(comparison: Comparison) -> str:
    parts = (f"{caption}\n{aligned(rows)}" for caption, rows in tables(comparison))
    return "\n\n".join([subject(comparison), *parts])


def as_markdown(comparison: Comparison) -> str:
    def escaped(text: str) -> str:
        return re.sub(
            r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split())
        )

    parts = [escaped(subject(comparison))]
    for caption, rows in tables(comparison):
        header, *body = (list(map(escaped, row)) for row in rows)
        parts += [f"{escaped(caption)}:", aligned(body, "pipe", header)]
    return "\n\n".join(parts) + "\n"


def as_latex(comparison: Comparison) -> str:
    return rendered("comparison.tex", comparison, escaped=lambda text: text.translate(_LATEX))


def rendered(template: str, comparison: Comparison, **values: object) -> str:
    """Fills in a template with the comparison's tables. In HTML, every value is escaped."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("sgg_jax.report"),
        autoescape=jinja2.select_autoescape(),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    about = {"subject": subject(comparison), "tables": tables(comparison)}
    return templates.get_template(template).render(about | values)


def as_csv(comparison: Comparison) -> str:
    """Returns a line for each row and metric, including metrics that the other tables omit."""
    baseline, text = comparison.rows[0], io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    heading = "model source metric seeds mean std low high gain gain_low gain_high"
    writer.writerow(heading.split())
    for row in comparison.rows:
        for key in row.by_seed:
            mean, *ends = row.interval(key)
            gain = row.gain_over(baseline, key) if key in baseline.by_seed else [None] * 3
            numbers = [
                None if x is None else round(x, 4) for x in (mean, row.std(key), *ends, *gain)
            ]
            writer.writerow(
                [_no_formula(row.name), "measured", key, len(row.evaluations), *numbers]
            )
    for name, source, metrics in comparison.published:
        for key, value in metrics.items():
            writer.writerow([name, f"published: {source}", key, None, value, *[None] * 6])
    return text.getvalue()


def _no_formula(text: str) -> str:
    """Prefixes a quote to text that a spreadsheet would run as a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text
