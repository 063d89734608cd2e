"""One scene's prediction as a line of a predictions file."""

from typing import Any

from sgg_jax.data.given_boxes import DETECTOR_SCORES
from sgg_jax.data.scenes import Scene
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.evaluation.predictions import Prediction, to_graph


def check_top_k(top_k: int) -> None:
    if top_k < 1:
        raise SggError("--top-k must be at least 1")


def graph_record(
    scene: Scene, prediction: Prediction, vocabulary: Vocabulary, task: str, top_k: int
) -> dict[str, Any]:
    """Returns the boxes and the `top_k` best triples, one per pair."""
    check_top_k(top_k)
    record = to_graph(prediction, depth=0).record(vocabulary)
    if task == "sgcls" and len(scene.scores):
        # `box_scores` includes the model's confidence. If this record is given as input again,
        # that must not be applied twice.
        record[DETECTOR_SCORES] = scene.scores.tolist()
    return {**record, "triples": record["triples"][:top_k]}
