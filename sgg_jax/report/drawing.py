"""A picture of a predicted graph: the photo with its boxes, and the triples beside it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from sgg_jax.data.photos import read_photo
from sgg_jax.ops.boxes import area, iou
from sgg_jax.report.style import coloured, shortened

_SAME_PLACE = 0.5  # boxes with a higher IoU count as the same object
_PHOTO_INCHES, _GRAPH_INCHES, _ROW_INCHES, _DPI = 6.0, 6.0, 0.5, 110
Triple = tuple[int, str, int]  # with the text to show for its predicate


def draw_graph(graph: Mapping[str, Any], triples: int = 10) -> Figure:
    """Returns a figure of a prediction: the photo with its boxes, and the triples beside it.

    Args:
        graph: A result of `predict_photos` or `Run.predict`. Without a `file`, the background is
            blank. With several seeds, an edge lists its three most frequent predicates.
        triples: How many of the best triples to draw. A triple is skipped if a better one joins
            nearly the same two boxes.
    """
    shown = _distinct(graph, triples)
    names = _numbered(graph["labels"], [box for s, _, o in shown for box in (s, o)])
    names = names or _numbered(graph["labels"], range(min(len(graph["labels"]), triples)))
    colours = coloured(names)

    if "file" not in graph:
        corner = np.reshape(graph["boxes"], (-1, 4))[:, 2:].max(axis=0, initial=1) * 1.05
        graph = {"width": corner[0], "height": corner[1], **graph}
    photo = read_photo(Path(graph["file"])) if "file" in graph else _blank(graph)
    photo_size = _PHOTO_INCHES * np.array(photo.size) / max(photo.size)
    photo.thumbnail(tuple(np.ceil(2 * _DPI * photo_size)), Image.Resampling.BILINEAR)
    width, height = photo_size[0] + _GRAPH_INCHES, max(photo_size[1], _ROW_INCHES * len(shown), 1)
    figure, split = Figure((width, height), dpi=_DPI), photo_size[0] / width
    _draw_boxes(figure.add_axes((0, 0, split, 1)), photo, graph, names, colours)
    _draw_triples(figure.add_axes((split, 0, 1 - split, 1)), shown, names, colours)
    return figure


def _blank(graph: Mapping[str, Any]) -> Image.Image:
    size = np.array([graph["width"], graph["height"]])
    return Image.new("RGB", tuple(np.ceil(500 * size / size.max()).astype(int)), "#f1f3f5")


def _distinct(graph: Mapping[str, Any], most: int) -> list[Triple]:
    boxes, shown = np.array(graph["boxes"]).reshape(-1, 4), list[Triple]()
    alike = iou(boxes[:, None], boxes) > _SAME_PLACE
    for index, (subject, predicate, object_, _) in enumerate(graph["triples"]):
        if len(shown) == most:
            break
        ends = alike[subject], alike[object_]
        if any(ends[0][a] and ends[1][b] for s, _, o in shown for a, b in ((s, o), (o, s))):
            continue
        counts = Counter(prediction[index] for prediction in graph.get("readings", ()))
        text = " / ".join(f"{name} ×{count}" for name, count in counts.most_common(3))
        shown.append((subject, text if len(counts) > 1 else predicate, object_))
    return shown


def _numbered(labels: Sequence[str], boxes: Sequence[int]) -> dict[int, str]:
    """Returns a name for each box: its class, with a number if several boxes share it."""
    distinct = list(dict.fromkeys(boxes))
    totals, seen, names = Counter(labels[box] for box in distinct), Counter[str](), {}
    for box in distinct:
        label = labels[box]
        seen[label] += 1
        short = shortened(label)
        names[box] = f"{short} {seen[label]}" if totals[label] > 1 else short
    return names


def _tag(axes: Axes, place: Sequence[float], text: str, fill: str, **style: Any) -> Any:
    frame = {"boxstyle": "round,pad=0.25", "facecolor": fill, "edgecolor": "none"}
    style = {"color": "white", "ha": "center", "va": "center", "fontsize": 11, **style}
    return axes.text(place[0], place[1], text, bbox=frame, parse_math=False, zorder=3, **style)


def _draw_boxes(
    axes: Axes,
    photo: Image.Image,
    graph: Mapping[str, Any],
    names: Mapping[int, str],
    colours: Mapping[int, str],
) -> None:
    size = np.array([graph["width"], graph["height"]])
    axes.imshow(np.asarray(photo), extent=(0, size[0], size[1], 0))
    axes.set_axis_off()
    per_inch, taken = size.max() / _PHOTO_INCHES, list[np.ndarray]()
    # Small boxes have the fewest good positions for a name, so they are placed first.
    for box in sorted(names, key=lambda box: area(np.array(graph["boxes"][box]))):
        x1, y1, x2, y2 = graph["boxes"][box]
        for colour, width in (("white", 3.2), (colours[box], 2.0)):
            axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, ec=colour, lw=width))
        tag = per_inch * np.array([0.078 * len(names[box]) + 0.1, 0.2])
        tops = [y1 - tag[1], y2, y1, y2 - tag[1], *(y1 + tag[1] * np.array([-2, 1, -3, 2]))]
        corners = np.array([(x, y) for y in tops for x in (x1, x2 - tag[0])])
        corners = corners.clip(0, np.maximum(size - tag, 0))
        places = np.hstack([corners, corners + tag])
        covered = sum((iou(places, other) for other in taken), np.zeros(len(places)))
        taken.append(places[covered.round(2).argmin()])
        _tag(axes, taken[-1][:2] + tag / 2, names[box], colours[box], fontsize=9)


def _draw_triples(
    axes: Axes, shown: Sequence[Triple], names: Mapping[int, str], colours: Mapping[int, str]
) -> None:
    """Draws subjects, predicates and objects in three columns, with a row per predicate."""
    axes.set(xlim=(0, 1), ylim=(max(len(shown), 1) - 0.4, -0.6))
    axes.set_axis_off()
    if not shown:
        axes.text(0.5, 0, "no relation", ha="center", va="center", color="0.4")
        return
    rows = list(shown)
    for _ in range(4):  # a subject's rows stay together, and move towards its objects
        level = _heights([object_ for _, _, object_ in rows])
        pull = {s: np.mean([level[o] for other, _, o in rows if other == s]) for s, _, _ in rows}
        rows.sort(key=lambda triple: (pull[triple[0]], triple[0], level[triple[2]]))
    middles = [
        _tag(axes, (0.5, row), text, "#eceff1", color="black", fontsize=10)
        for row, (_, text, _) in enumerate(rows)
    ]
    for x, ends in ((0.13, [row[0] for row in rows]), (0.87, [row[2] for row in rows])):
        heights = _heights(ends)
        nodes = {box: _tag(axes, (x, y), names[box], colours[box]) for box, y in heights.items()}
        for middle, box in zip(middles, ends, strict=True):
            tail, head = (nodes[box], middle) if x < 0.5 else (middle, nodes[box])
            style = "-" if x < 0.5 else "-|>"
            arrow = {"arrowstyle": style, "color": colours[box], "lw": 1.4, "shrinkB": 4}
            axes.annotate("", (0, 0.5), (1, 0.5), xycoords=head, textcoords=tail, arrowprops=arrow)


def _heights(ends: Sequence[int]) -> dict[int, float]:
    """Returns each box's y position: the mean of its rows, but at least one row from others."""
    wanted = {box: np.flatnonzero(np.equal(ends, box)).mean() for box in dict.fromkeys(ends)}
    order, steps = sorted(wanted, key=wanted.__getitem__), np.arange(len(wanted))
    slack = np.maximum.accumulate([wanted[box] for box in order] - steps)
    return dict(zip(order, slack.clip(max=len(ends) - len(order)) + steps, strict=True))
