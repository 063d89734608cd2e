"""Turns a prediction into the graph that a protocol scores."""

from dataclasses import replace

from sgg_jax.errors import SggError
from sgg_jax.evaluation import open_images
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import KS
from sgg_jax.evaluation.predictions import Prediction, to_graph
from sgg_jax.evaluation.relation_nms import graph_after_nms, prediction_after_nms


def graph_to_score(prediction: Prediction, protocol: Protocol, depth: int = max(KS)) -> Graph:
    if protocol.relation_nms:
        prediction = prediction_after_nms(prediction)
    per_pair = open_images.PER_PAIR if protocol.name == "open-images" else 1
    graph = to_graph(prediction, depth, max(protocol.per_pair, per_pair))
    return replace(graph, relation_nms=True) if protocol.relation_nms else graph


def listed_graph_to_score(place: str, graph: Graph, protocol: Protocol) -> Graph:
    """Returns a predictions file's graph as the protocol scores it."""
    if graph.relation_nms and not protocol.relation_nms:
        raise SggError(f"{place}: was saved with relation NMS, so score it with --relation-nms")
    return graph_after_nms(graph) if protocol.relation_nms and not graph.relation_nms else graph
