"""Scores a model on a split of a store."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from sgg_jax.data.scenes import Examples, Scene
from sgg_jax.data.store import Split
from sgg_jax.data.translation import Renumbering, TranslatedSplit
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.devices import Devices
from sgg_jax.evaluation.curve import Curve
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.inference import Predictor
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import Evaluation, evaluate_graphs
from sgg_jax.evaluation.readings import Reading, for_each_seed, softmax_draws, to_graph
from sgg_jax.evaluation.saving import NO_FILES, PredictionFiles
from sgg_jax.evaluation.seeds import Samples, evaluate_samples
from sgg_jax.evaluation.zero_shot import ZeroShot
from sgg_jax.models.building import Variables
from sgg_jax.settings import Task


def evaluate_split(
    predictor: Predictor,
    variables: Variables,
    split: Split,
    *,
    task: Task,
    model_vocabulary: Vocabulary,
    examples: Examples | None = None,
    among: Devices | None = None,
    vrd: int | None = None,
    zero_shot: ZeroShot | None = None,
    batch_size: int | None = None,
    seeds: Sequence[int] | None = None,
    training_counts: Int[np.ndarray, " predicates"] | None = None,
    adjustment: float = 0,
    curve: bool = False,
    outcomes: bool = False,
    files: PredictionFiles = NO_FILES,
) -> Evaluation:
    """Scores in the split's numbering, extended by the classes that only the model has.

    The processes of `among` share the scenes.
    `examples` stand in for the split's own. Without `seeds`, the seed is 0 and there is no
    spread or oracle recall. An `adjustment` and the `curve` of all strengths, which is the first
    seed's, need the `training_counts` of the model's predicates.
    """
    classes = split.vocabulary.extended(model_vocabulary.objects, model_vocabulary.predicates)
    from_model, same_classes = Renumbering(model_vocabulary, classes), classes == model_vocabulary
    protocol, source = Protocol(task, vrd), split if examples is None else examples
    translated = TranslatedSplit(source, split.vocabulary, model_vocabulary, task == "predcls")

    process, processes = (among.process, among.processes) if among else (0, 1)
    own = np.arange(process, len(split), processes)
    counts = split.object_counts[own]

    def renumbered(graph: Graph) -> Graph:
        if same_classes:
            return graph
        labels, triples = from_model.labels[graph.labels], from_model.relations(graph.triples)
        return replace(graph, labels=labels, triples=triples)

    def best_predicates(reading: Reading) -> Graph:
        return renumbered(to_graph(reading, 0, protocol.per_pair))

    predicates, summed = split.vocabulary.predicates, among.summed if among else None
    if training_counts is None:
        training_counts = np.zeros(len(model_vocabulary.predicates), int)
    weights_at = partial(predictor.adjustment_weights, training_counts)
    weights = weights_at(adjustment)
    traced = Curve(weights_at, predicates, protocol, best_predicates) if curve else None

    def predicted() -> Iterator[tuple[Scene, Samples]]:
        read = predictor.read(variables, translated, counts, own, batch_size, seeds or [0])
        for index, unadjusted in tqdm(
            read, split.name, len(own), leave=False, unit="scene", disable=None
        ):
            scene, readings = split.scene(index), [one.adjusted(weights) for one in unadjusted]
            if traced:
                traced.add(scene, unadjusted[0])
            graphs = [
                renumbered(to_graph(reading, per_pair=protocol.per_pair)) for reading in readings
            ]
            files.add_graph(graphs[0], classes)
            files.add_readings(for_each_seed(readings, seeds or [0]), model_vocabulary)
            draws = (
                softmax_draws(readings[0], seeds) if seeds and len(seeds) > len(readings) else []
            )
            yield scene, Samples(graphs, [renumbered(graph) for graph in draws])

    if seeds or outcomes:
        result = evaluate_samples(
            predicted(), seeds or [0], predicates, protocol, zero_shot, outcomes
        )
    else:
        graphs = ((scene, samples.graphs[0]) for scene, samples in predicted())
        result = evaluate_graphs(graphs, predicates, protocol, zero_shot, summed)
    return replace(result, adjustment_curve=traced.points(summed) if traced else None)
