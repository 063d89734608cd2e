"""Turns a prediction into the graph that a protocol scores."""

from sgg_jax.evaluation import open_images
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import KS
from sgg_jax.evaluation.predictions import Prediction, to_graph
from sgg_jax.evaluation.relation_nms import prediction_after_nms


def graph_to_score(prediction: Prediction, protocol: Protocol, depth: int = max(KS)) -> Graph:
    if protocol.relation_nms:
        prediction = prediction_after_nms(prediction)
    per_pair = open_images.PER_PAIR if protocol.name == "open-images" else 1
    return to_graph(prediction, depth, max(protocol.per_pair, per_pair))
