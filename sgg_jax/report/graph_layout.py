"""Lays a graph out with Graphviz. No text goes to it, only sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pygraphviz
from jaxtyping import Float

_POINTS = 72  # in an inch
_SPACING = {"nodesep": 0.16, "ranksep": 0.26}  # inches


class Layout(NamedTuple):
    """All lengths are in inches, from the lower left corner."""

    size: Float[np.ndarray, "2"]
    centres: Float[np.ndarray, "nodes 2"]
    curves: list[Float[np.ndarray, "points 2"]]  # each edge's cubic Bézier segments


def laid_out(
    sizes: Sequence[tuple[float, float]], edges: Sequence[tuple[int, int]], downwards: bool
) -> Layout:
    graph = pygraphviz.AGraph(directed=True, rankdir="TB" if downwards else "LR", **_SPACING)
    graph.node_attr.update(shape="box", fixedsize=True)
    graph.edge_attr.update(arrowhead="none")
    for node, (width, height) in enumerate(sizes):
        graph.add_node(node, label="", width=f"{width:.3f}", height=f"{height:.3f}")
    graph.add_edges_from(edges)
    graph.layout("dot")

    def points(text: str) -> np.ndarray:
        return np.array(text.replace(",", " ").split(), float).reshape(-1, 2) / _POINTS

    centres = np.vstack([points(graph.get_node(node).attr["pos"]) for node in range(len(sizes))])
    curves = [points(graph.get_edge(*edge).attr["pos"]) for edge in edges]
    layout = Layout(points(graph.graph_attr["bb"])[1], centres, curves)
    graph.close()
    return layout
