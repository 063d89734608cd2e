"""Streams an evaluation's predictions to files, a scene at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from sgg_jax._internal.files import open_file
from sgg_jax._internal.outputs import written_whole
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.predictions import Prediction, uncertainty_record


class PredictionFiles(NamedTuple):
    graphs: IO[bytes] | None = None
    uncertainty: IO[bytes] | None = None

    def add_graph(self, graph: Graph, vocabulary: Vocabulary) -> None:
        if self.graphs is not None:
            self.graphs.write(msgspec.json.encode(graph.record(vocabulary)) + b"\n")

    def add_predictions(self, predictions: Sequence[Prediction], vocabulary: Vocabulary) -> None:
        if self.uncertainty is not None:
            record = uncertainty_record(predictions, vocabulary)
            self.uncertainty.write(msgspec.json.encode(record) + b"\n")


@contextmanager
def saving_predictions(
    graphs: str | Path | None, uncertainty: str | Path | None
) -> Iterator[PredictionFiles]:
    with ExitStack() as stack:

        def opened(path: str | Path | None) -> IO[bytes] | None:
            if path is None:
                return None
            scratch = stack.enter_context(written_whole(Path(path)))
            return stack.enter_context(open_file(scratch, "wb"))

        yield PredictionFiles(opened(graphs), opened(uncertainty))
