"""Scores a model on a split of a store."""

from collections.abc import Iterator
from dataclasses import replace
from typing import IO

from tqdm import tqdm

from sgg_jax.data.scenes import Scene
from sgg_jax.data.store import Split
from sgg_jax.data.translation import Renumbering, TranslatedSplit
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.inference import Predictor, to_graph
from sgg_jax.evaluation.metrics import Evaluation, evaluate_graphs
from sgg_jax.evaluation.zero_shot import ZeroShot
from sgg_jax.models.building import Variables
from sgg_jax.settings import Task

BATCH_SIZE = 64


def evaluate_split(
    predictor: Predictor,
    variables: Variables,
    split: Split,
    *,
    task: Task,
    model_vocabulary: Vocabulary,
    zero_shot: ZeroShot | None = None,
    batch_size: int | None = None,
    save_to: IO[bytes] | None = None,
) -> Evaluation:
    """Scores in the split's numbering, extended by the classes that only the model has."""
    classes = split.vocabulary.extended(model_vocabulary.objects, model_vocabulary.predicates)
    from_model = Renumbering(model_vocabulary, classes)
    examples = TranslatedSplit(split, model_vocabulary, labels_given=task == "predcls")

    def predicted() -> Iterator[tuple[Scene, Graph]]:
        readings = predictor.read(
            variables, examples, split.object_counts, batch_size or BATCH_SIZE
        )
        for index, reading in tqdm(
            readings, split.name, len(split), leave=False, unit="scene", disable=None
        ):
            scene = split.scene(index)
            graph = to_graph(scene, reading)
            labels, triples = from_model.labels[graph.labels], from_model.relations(graph.triples)
            graph = replace(graph, labels=labels, triples=triples)
            if save_to is not None:
                save_to.write(graph.line(classes))
            yield scene, graph

    return evaluate_graphs(predicted(), split.vocabulary.predicates, task, zero_shot)
