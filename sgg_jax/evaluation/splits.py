"""Scores a model on a split of a store."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from tqdm import tqdm

from sgg_jax._internal.devices import Devices
from sgg_jax.config.schema import Task
from sgg_jax.data.scenes import Examples, Scene
from sgg_jax.data.store.reading import Split
from sgg_jax.data.translation import Renumbering, TranslatedSplit
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.evaluation.curve import Curve
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.inference import Predictor
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import KS, Evaluation, evaluate_graphs
from sgg_jax.evaluation.predictions import Prediction, for_each_seed, softmax_draws
from sgg_jax.evaluation.protocols import graph_to_score
from sgg_jax.evaluation.saving import PredictionFiles
from sgg_jax.evaluation.seeds import Samples, evaluate_samples
from sgg_jax.evaluation.temperature import TemperatureFit
from sgg_jax.evaluation.zero_shot import ZeroShot
from sgg_jax.losses.debiasing import Adjustment
from sgg_jax.models.interface import Variables


@dataclass(frozen=True)
class Request:
    """What an evaluation should measure and write, beyond the plain metrics."""

    protocol: Protocol | None = None  # the usual one for the task, unless given
    zero_shot: ZeroShot | None = None
    seeds: Sequence[int] | None = None  # None means seed 0, and no oracle recall
    adjustment: Adjustment | None = None
    curve: bool = False  # the recalls at every strength of that adjustment, under the first seed
    matches: bool = False  # each true relation's ranks
    batch_size: int | None = None
    files: PredictionFiles = field(default_factory=PredictionFiles)
    fit: TemperatureFit | None = None  # is shown each scene's unadjusted prediction


@dataclass(frozen=True)
class Evaluator:
    """Scores one model's weights. Its `vocabulary` may differ from a split's."""

    predictor: Predictor
    task: Task
    vocabulary: Vocabulary
    among: Devices | None = None  # if given, its processes share the scenes

    def evaluate(
        self,
        variables: Variables,
        split: Split,
        request: Request | None = None,
        examples: Examples | None = None,
    ) -> Evaluation:
        """Returns the metrics. Classes are the split's, plus any that only the model has.

        If given, `examples` are read instead of the split's own features.
        """
        request = request or Request()
        seeds, protocol = request.seeds or [0], request.protocol or Protocol(self.task)
        classes = split.vocabulary.extended(self.vocabulary.objects, self.vocabulary.predicates)
        renumbered, predicates = self._renumbering(classes), split.vocabulary.predicates
        summed = self.among.summed if self.among else None

        def graph_of(prediction: Prediction, depth: int = max(KS)) -> Graph:
            return renumbered(graph_to_score(prediction, protocol, depth))

        adjustment, best_only = request.adjustment, partial(graph_of, depth=0)
        curve = (
            Curve(adjustment, predicates, protocol, best_only)
            if request.curve and adjustment
            else None
        )
        to_model = Renumbering(split.vocabulary, self.vocabulary)

        def predicted() -> Iterator[tuple[Scene, Samples]]:
            for scene, unadjusted in self._predict(variables, split, examples, request):
                if curve:
                    curve.add(scene, unadjusted[0])
                if request.fit:
                    labels, relations = (
                        to_model.labels[scene.labels],
                        to_model.relations(scene.relations),
                    )
                    request.fit.add_scene(
                        replace(scene, labels=labels, relations=relations), unadjusted[0]
                    )
                predictions = [one.adjusted(adjustment) for one in unadjusted]
                graphs = list(map(graph_of, predictions))
                request.files.add_graph(graphs[0], classes)
                request.files.add_predictions(for_each_seed(predictions, seeds), self.vocabulary)
                draws = (
                    softmax_draws(predictions[0], seeds) if len(seeds) > len(predictions) else []
                )
                yield scene, Samples(graphs, list(map(renumbered, draws)))

        scoring = predicates, protocol, request.zero_shot
        if request.seeds or request.matches:
            result = evaluate_samples(predicted(), seeds, *scoring, request.matches)
        else:
            graphs = ((scene, samples.graphs[0]) for scene, samples in predicted())
            result = evaluate_graphs(graphs, *scoring, summed)
        return replace(result, adjustment_curve=curve.points(summed) if curve else None)

    def _predict(
        self, variables: Variables, split: Split, examples: Examples | None, request: Request
    ) -> Iterator[tuple[Scene, list[Prediction]]]:
        """Yields this process's scenes, each with its predictions."""
        source, among = split if examples is None else examples, self.among
        source = TranslatedSplit(source, split.vocabulary, self.vocabulary, self.task == "predcls")
        own = np.arange(among.process if among else 0, len(split), among.processes if among else 1)
        options = request.batch_size, request.seeds or [0]
        found = self.predictor.read(variables, source, split.object_counts[own], own, *options)
        bar = tqdm(found, split.name, len(own), leave=False, unit="scene", disable=None)
        return ((split.scene(index), predictions) for index, predictions in bar)

    def _renumbering(self, classes: Vocabulary) -> Callable[[Graph], Graph]:
        """Returns a function that renumbers a graph from the model's classes to `classes`."""
        if classes == self.vocabulary:
            return lambda graph: graph
        numbers = Renumbering(self.vocabulary, classes)
        return lambda graph: replace(
            graph, labels=numbers.labels[graph.labels], triples=numbers.relations(graph.triples)
        )
