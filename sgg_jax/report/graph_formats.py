"""A predicted graph as plain sentences, as DOT, and as node-link JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

Line = Mapping[str, Any]  # of graphs.jsonl
_FINITE_VERBS = {"has", "wears", "says", "and", "is", "are", "have"}  # these need no "is"


def names_of(graph: Line) -> Sequence[str]:
    """Returns a different name for each box, such as "man 2"."""
    from sgg_jax.inference.lines import object_names

    return graph.get("names") or object_names(graph["labels"], graph["boxes"])


def as_text(graph: Line) -> str:
    """Returns a sentence for each relation, best first, and then one that lists other objects.

    >>> graph = {"names": ["man 1", "hat", "man 2"], "triples": [[0, "wearing", 1, 0.4]]}
    >>> as_text(graph).splitlines()
    ['Man 1 is wearing hat.', 'Also in the photo: man 2.']
    """
    names, sentences = names_of(graph), []
    for subject, predicate, object_, _ in graph["triples"]:
        verb = predicate if predicate.partition(" ")[0] in _FINITE_VERBS else f"is {predicate}"
        sentences.append(f"{names[subject]} {verb} {names[object_]}.")
    related = {box for triple in graph["triples"] for box in triple[:3:2]}
    if others := [name for box, name in enumerate(names) if box not in related]:
        sentences.append(f"{'also ' * bool(sentences)}in the photo: {', '.join(others)}.")
    return "".join(f"{s[:1].upper()}{' '.join(s[1:].splitlines())}\n" for s in sentences)


def as_dot(graph: Line) -> str:
    """Returns the graph in Graphviz's language."""

    def quoted(text: str) -> str:
        escapes = {"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": " ", "\0": ""}
        return f'"{text.translate(str.maketrans(escapes))}"'

    nodes = [f"  {box} [label={quoted(name)}];" for box, name in enumerate(names_of(graph))]
    edges = [
        f"  {subject} -> {object_} [label={quoted(predicate)}, score={quoted(f'{score:.4g}')}];"
        for subject, predicate, object_, score in graph["triples"]
    ]
    return "\n".join(["digraph {", "  rankdir=LR;", *nodes, *edges, "}\n"])


def as_node_link(graph: Line) -> dict[str, Any]:
    """Returns what `networkx.node_link_graph` takes. A node's id is its name."""
    names = names_of(graph)
    objects = zip(names, graph["labels"], graph["boxes"], graph["box_scores"], strict=True)
    edges = [
        {"source": names[subject], "target": names[object_], "predicate": name, "score": score}
        for subject, name, object_, score in graph["triples"]
    ]
    for edge, others in zip(edges, graph.get("alternatives", ()), strict=False):
        edge["alternatives"] = others
    return {
        "directed": True,
        "multigraph": False,
        "graph": {k: graph[k] for k in ("image_id", "file", "width", "height") if k in graph},
        "nodes": [dict(zip(("id", "label", "box", "score"), row, strict=True)) for row in objects],
        "edges": edges,
    }
