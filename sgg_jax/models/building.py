"""From settings to a model and its first weights."""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import msgspec
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Float

from sgg_jax.data.batch import pack
from sgg_jax.data.packing import Shape
from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.data.statistics import Statistics
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.data.word_vectors import read_word_vectors
from sgg_jax.errors import SggError
from sgg_jax.models.causal import CausalModel
from sgg_jax.models.frequency import FrequencyModel
from sgg_jax.models.fusions import bind_fusion
from sgg_jax.models.motifs import Motifs
from sgg_jax.settings import Effect, Settings

Variables = dict[str, Any]  # "params", and the running "averages"
WordVectors = Float[np.ndarray, "names embed_dim"]

ENCODERS = {"motifs": Motifs}


def build_model(settings: Settings, vocabulary: Vocabulary) -> nn.Module:
    model, given_labels = settings.model, settings.task == "predcls"
    classes, predicates = len(vocabulary.objects) + 1, len(vocabulary.predicates) + 1
    if model.head == "frequency":
        return FrequencyModel(model, classes, predicates, given_labels)
    encoder = ENCODERS[model.encoder](model, classes, given_labels)
    return CausalModel(encoder, model, bind_fusion(model), classes, predicates)


def with_word_vectors(
    settings: Settings, vocabulary: Vocabulary
) -> tuple[Settings, WordVectors | None]:
    """Reads the word vectors, if there are any, and sets the embeddings' width to theirs."""
    if settings.model.word_vectors is None:
        return settings, None
    path = Path(settings.model.word_vectors).expanduser()
    vectors = read_word_vectors(path, vocabulary.objects)
    if settings.model.embed_dim not in (None, vectors.shape[1]):
        raise SggError(
            f"{path}: its vectors have {vectors.shape[1]} numbers, "
            f"but model.embed_dim is {settings.model.embed_dim}"
        )
    model = msgspec.structs.replace(settings.model, embed_dim=vectors.shape[1])
    return msgspec.structs.replace(settings, model=model), vectors


def _random_variables(model: Any, spec: FeatureSpec, key: Array) -> Variables:
    batch = jax.tree.map(lambda array: array[0], pack([[]], Shape(1, 2, 2, 2), spec, model.classes))
    # An effect reads every running average, which creates them all.
    return model.init(key, jax.device_put(batch), effect=Effect("te"))


def variable_shapes(model: nn.Module, spec: FeatureSpec) -> Variables:
    return jax.eval_shape(lambda: _random_variables(model, spec, jax.random.key(0)))


def initial_variables(
    model: Any,
    spec: FeatureSpec,
    statistics: Statistics,
    seed: int,
    word_vectors: WordVectors | None = None,
) -> Variables:
    variables = jax.jit(lambda key: _random_variables(model, spec, key))(jax.random.key(seed))
    params = traverse_util.flatten_dict(variables["params"])
    # FREQ ranks by P itself. Inside a model, the floor keeps unseen triples within reach.
    floor = 1e-30 if isinstance(model, FrequencyModel) else 1e-3
    params["frequency", "bias"] = np.log(
        statistics.probabilities(model.settings.count_smoothing) + floor
    )
    if word_vectors is not None:
        for path in (path for path in params if path[-1].endswith("_embedding")):
            table = np.array(params[path])
            # Class names are a table's last rows, after the background and any start token.
            np.copyto(table[-len(word_vectors) :], word_vectors, where=~np.isnan(word_vectors))
            params[path] = table
    return {**variables, "params": traverse_util.unflatten_dict(params)}
