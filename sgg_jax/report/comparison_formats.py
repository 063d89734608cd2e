"""Writes a comparison's tables as text, Markdown, LaTeX and CSV. Names are escaped in each."""

import csv
import io
import re
from collections.abc import Callable

import jinja2

from sgg_jax.comparison.results import Comparison
from sgg_jax.report.comparison_tables import TASK_NAMES, method_tables, paper_table, subject, tables
from sgg_jax.report.tables import aligned

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "−": "$-$", "–": "--", "†": r"$^\dagger$"}
    | {"[": "{[}", "*": "{*}", "\n": " "}  # after a row's end, LaTeX would take these for options
)


def _paper_rows(
    comparison: Comparison, escaped: Callable[[str], str], bold: str
) -> list[list[str]]:
    """Returns the paper's table with one row of headings. `bold` goes around a best score."""
    table = paper_table(comparison)
    rows = [["model", *(f"{t} {escaped(h)}" for t, own in table.headings.items() for h in own)]]
    for name, cells in table.measured + table.published:
        marked = ([f"{bold}{text}{bold}" if best else text for text, best in one] for one in cells)
        rows.append([escaped(name), *map(" / ".join, marked)])
    return rows


def as_text(comparison: Comparison) -> str:
    parts = []
    for one in map(comparison.of_task, comparison.tasks):
        parts += [subject(one), *(f"{t.caption}\n{aligned(t.rows)}" for t in tables(one))]
    if len(comparison.tasks) > 1:
        parts.append(aligned(_paper_rows(comparison, str, "")))
    return "\n\n".join(parts)


def as_markdown(comparison: Comparison) -> str:
    def escaped(text: str) -> str:
        return re.sub(
            r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split())
        )

    header, *body = _paper_rows(comparison, escaped, "**")
    parts = [escaped(subject(comparison)), f"{escaped(paper_table(comparison).caption)}:"]
    parts.append(aligned(body, "pipe", header))
    for task in comparison.tasks:
        parts.append(f"## {TASK_NAMES[task]}")
        for _, caption, rows in tables(one := comparison.of_task(task)) + method_tables(one):
            header, *body = (list(map(escaped, row)) for row in rows)
            parts += [f"{escaped(caption)}:", aligned(body, "pipe", header)]
    return "\n\n".join(parts) + "\n"


def as_latex(comparison: Comparison, name: str = "comparison") -> str:
    """Returns the paper's table, labelled `tab:NAME`, and then the tables with error bars."""
    label = "tab:" + (re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "comparison")
    return rendered(
        "comparison.tex", comparison, label=label, escaped=lambda s: s.translate(_LATEX)
    )


def rendered(template: str, comparison: Comparison, **values: object) -> str:
    """Fills in a template with the comparison's tables. In HTML, every value is escaped."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("sgg_jax.report"),
        autoescape=jinja2.select_autoescape(),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals.update(subject=subject, tables=tables, method_tables=method_tables)
    tasks = {TASK_NAMES[task]: comparison.of_task(task) for task in comparison.tasks}
    about = {"comparison": comparison, "paper": paper_table(comparison), "tasks": tasks}
    return templates.get_template(template).render(about | values)


def as_csv(comparison: Comparison) -> str:
    """Returns a line for each row and metric, including metrics that the other tables omit."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    heading = "model source metric seeds mean std low high gain gain_low gain_high task gain_over"
    writer.writerow(heading.split())
    for row in comparison.rows:
        baseline = comparison.baseline_of(row) or row
        for key in row.by_seed:
            mean, *ends = row.interval(key)
            gain = row.gain_over(baseline, key) if key in baseline.by_seed else [None] * 3
            numbers = [
                None if x is None else round(x, 4) for x in (mean, row.std(key), *ends, *gain)
            ]
            about = _no_formula(row.name), "measured", key, len(row.evaluations)
            writer.writerow([*about, *numbers, row.protocol.task, _no_formula(baseline.name)])
    for name, source, metrics, task in comparison.published:
        for key, value in metrics.items():
            writer.writerow(
                [name, f"published: {source}", key, None, value, *[None] * 6, task, None]
            )
    return text.getvalue()


def _no_formula(text: str) -> str:
    """Prefixes a quote to text that a spreadsheet would run as a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text
