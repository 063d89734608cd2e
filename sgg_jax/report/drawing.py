"""A picture of a predicted graph: the photo with its boxes, and the graph beside or below it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.path
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyArrowPatch, Rectangle
from matplotlib.textpath import text_to_path
from PIL import Image

from sgg_jax.data.photos import as_photo
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.inference.cleaning import Rules
from sgg_jax.inference.lines import Ranking, clean, object_names
from sgg_jax.ops.boxes import area, iou
from sgg_jax.report.graph_layout import Layout, laid_out
from sgg_jax.report.style import coloured, shortened

_PHOTO_INCHES, _PANORAMA_INCHES, _MARGIN, _DPI = 6.0, 13.0, 0.2, 110
_WIDE = 2.0  # a photo with a larger aspect ratio has its graph below it
_NODE_POINTS, _EDGE_POINTS, _BOX_POINTS = 11, 10, 9  # the sizes of their text
Edge = tuple[int, str, int]  # with the text to show


def draw_graph(graph: Mapping[str, Any], triples: int = 20, photo: Any = None) -> Figure:
    """Returns a figure of a prediction: the photo with its boxes, and each object as one node.

    Args:
        graph: A result of `Predictor` or `Run.predict`. A plain ranking is cleaned first. With
            several seeds, an edge also shows its two most frequent alternatives.
        triples: How many of the best triples to draw.
        photo: Anything that `Predictor` takes. The default is the graph's `file`, or else a blank.
    """
    edges = _edges(graph, triples)
    boxes = list(dict.fromkeys(box for s, _, o in edges for box in (s, o)))
    if "names" in graph or not boxes:  # a clean graph may have objects with no relation
        related = {box for triple in graph["triples"] for box in triple[:3:2]}
        boxes += [box for box in range(len(graph["boxes"])) if box not in related][:triples]
    numbered = object_names(*([graph[key][box] for box in boxes] for key in ("labels", "boxes")))
    names = {
        box: _short(graph["names"][box] if "names" in graph else name)
        for box, name in zip(boxes, numbered, strict=True)
    }
    colours = coloured(names)

    corner = np.reshape(graph["boxes"], (-1, 4))[:, 2:].max(axis=0, initial=1) * 1.05
    size = np.array([graph.get("width", corner[0]), graph.get("height", corner[1])])
    is_wide = size[0] > _WIDE * size[1]
    texts = [(name, _NODE_POINTS) for name in names.values()] or [("no relation", _NODE_POINTS)]
    texts += [(text, _EDGE_POINTS) for _, text, _ in edges]
    # A predicate is a node too, between its subject and its object.
    links = [
        link
        for middle, (subject, _, object_) in enumerate(edges, len(boxes))
        for link in ((boxes.index(subject), middle), (middle, boxes.index(object_)))
    ]
    layout = laid_out([_extent(*text) for text in texts], links, downwards=is_wide)
    panel = layout.size + 2 * _MARGIN
    # A large graph makes the photo larger, so that its boxes stay readable beside it.
    longest = _PANORAMA_INCHES if size.max() > _WIDE * size.min() else _PHOTO_INCHES
    inches = size / size.max() * np.clip(panel[int(not is_wide)], longest, 1.5 * longest)
    photo = graph.get("file") if photo is None else photo
    image = Image.new("RGB", (1, 1), "#f1f3f5") if photo is None else as_photo(photo)
    image = image.resize(tuple(np.ceil(_DPI * inches).astype(int)), reducing_gap=2)
    along = np.array([not is_wide, is_wide])
    whole = np.where(along, inches + panel, np.maximum(inches, panel))
    figure = Figure(tuple(whole), dpi=_DPI)

    def axes(extent: np.ndarray, is_first: bool) -> Axes:
        start = (whole - extent) * np.where(along, is_first == is_wide, 0.5)
        made = figure.add_axes((*start / whole, *extent / whole), xticks=[], yticks=[])
        made.set_axis_off()
        return made

    _draw_boxes(axes(inches, True), image, graph, names, colours, size, size.max() / inches.max())
    fills = [*colours.values()] or ["0.5"]
    _draw_nodes(axes(panel, False), layout, texts, fills, [colours[s] for s, _, _ in edges])
    return figure


def _edges(graph: Mapping[str, Any], most: int) -> list[Edge]:
    rows = range(len(graph["triples"]))
    chosen = [(row, *graph["triples"][row][:3:2]) for row in rows]
    if "names" not in graph and chosen:
        chosen = _cleaned(graph)
    edges = []
    for row, subject, object_ in chosen[:most]:
        _, predicate, _, score = graph["triples"][row]
        counts = Counter(reading[row] for reading in graph.get("readings", ()))
        others = graph["alternatives"][row] if "alternatives" in graph else counts.most_common()
        others = [shortened(name) for name, _ in others if name != predicate][:2]
        text = (
            f"{shortened(predicate)}  {score:.2f}"
            if abs(score) >= 0.01
            else f"{shortened(predicate)}  {score:.1g}"
        )
        edges.append((subject, text + f"\nor {', '.join(others)}" * bool(others), object_))
    return edges


def _cleaned(line: Mapping[str, Any]) -> list[tuple[int, ...]]:
    """Returns the row, the subject and the object of each triple that a clean graph would keep."""
    classes = Vocabulary((), ()).extended(line["labels"], (row[1] for row in line["triples"]))
    labels = np.array([classes.object_index[name] for name in line["labels"]])
    triples = np.array([(s, classes.predicate_index[p], o) for s, p, o, _ in line["triples"]])
    scores = np.array([row[3] for row in line["triples"]])
    graph = Graph(0, np.array(line["boxes"]), labels, triples, scores, np.ones(len(labels)))
    rules = Rules.of(classes.predicates, -np.inf)
    rows = np.arange(len(scores))
    kept, rows, _ = clean(Ranking(graph, rows, rows), rules, every_box=True)
    return list(map(tuple, np.c_[rows, kept.triples[:, ::2]].tolist()))


def _short(name: str) -> str:
    """Shortens a long name, and keeps any number at its end."""
    label, _, number = name.rpartition(" ")
    return f"{shortened(label)} {number}" if label and number.isdigit() else shortened(name)


def _extent(text: str, points: int) -> tuple[float, float]:
    """Returns the width and height of a tag, in inches."""
    font, lines = FontProperties(size=points), text.split("\n")
    width = max(text_to_path.get_text_width_height_descent(x, font, False)[0] for x in lines)
    return (width + points) / 72, (1.2 * len(lines) + 0.5) * points / 72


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
    size: np.ndarray,
    per_inch: float,
) -> None:
    axes.imshow(np.asarray(photo), extent=(0, size[0], size[1], 0), interpolation="nearest")
    taken = list[np.ndarray]()
    # Small boxes have the fewest good positions for a name, so they are placed first.
    for box in sorted(names, key=lambda box: area(np.array(graph["boxes"][box]))):
        x1, y1, x2, y2 = graph["boxes"][box]
        for colour, width in (("white", 3.2), (colours[box], 2.0)):
            axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, ec=colour, lw=width))
        tag = per_inch * (np.array(_extent(names[box], _BOX_POINTS)) - (0.04, 0))
        tops = [y1 - tag[1], y2, y1, y2 - tag[1], *(y1 + tag[1] * np.array([-2, 1, -3, 2]))]
        corners = np.array([(x, y) for y in tops for x in (x1, x2 - tag[0])])
        corners = corners.clip(0, np.maximum(size - tag, 0))
        places = np.hstack([corners, corners + tag])
        covered = sum((iou(places, other) for other in taken), np.zeros(len(places)))
        taken.append(places[covered.round(2).argmin()])
        _tag(axes, taken[-1][:2] + tag / 2, names[box], colours[box], fontsize=_BOX_POINTS)


def _draw_nodes(
    axes: Axes,
    layout: Layout,
    texts: Sequence[tuple[str, int]],
    fills: Sequence[str],
    edge_colours: Sequence[str],
) -> None:
    """Draws the objects, which have the `fills`, and then the predicates and their arrows."""
    axes.set(xlim=(-_MARGIN, layout.size[0] + _MARGIN), ylim=(-_MARGIN, layout.size[1] + _MARGIN))
    for node, (centre, (text, points)) in enumerate(zip(layout.centres, texts, strict=True)):
        fill, colour = (fills[node], "white") if node < len(fills) else ("#eceff1", "black")
        _tag(axes, centre, text, fill, color=colour, fontsize=points)
    for link, controls in enumerate(layout.curves):
        codes = [matplotlib.path.Path.MOVETO, *[matplotlib.path.Path.CURVE4] * (len(controls) - 1)]
        style: Any = {"arrowstyle": "-|>" if link % 2 else "-", "mutation_scale": 11, "lw": 1.4}
        curve = matplotlib.path.Path(controls, codes)
        axes.add_artist(FancyArrowPatch(path=curve, color=edge_colours[link // 2], **style))
