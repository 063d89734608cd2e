"""From settings to a model and its first weights."""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import msgspec
import numpy as np
from flax import traverse_util

from sgg_jax.config.schema import Settings
from sgg_jax.data.batch import pack
from sgg_jax.data.packing import Shape
from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.data.statistics import Statistics
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.data.word_vectors import read_word_vectors
from sgg_jax.errors import SggError
from sgg_jax.models.causal import CausalModel
from sgg_jax.models.encoders.registry import ENCODERS
from sgg_jax.models.frequency import FrequencyModel
from sgg_jax.models.fusions import bind_fusion, is_users_own
from sgg_jax.models.mlp_head import MlpHead
from sgg_jax.models.plain import PlainModel
from sgg_jax.models.weights import INITIALIZERS, FromCounts, Sources, WordVectors

Variables = dict[str, Any]  # "params", and the running "averages"


def build_model(settings: Settings, vocabulary: Vocabulary) -> nn.Module:
    model = settings.model
    classes, predicates = len(vocabulary.objects) + 1, len(vocabulary.predicates) + 1
    sizes = model, classes, predicates, settings.task == "predcls"
    if model.head == "frequency":
        return FrequencyModel(*sizes)
    encoder = ENCODERS[model.encoder](*sizes)
    if model.head == "causal":
        return CausalModel(encoder, settings.pum, bind_fusion(model))
    head = MlpHead if model.head == "mlp" else encoder.own_head
    assert head is not None
    return PlainModel(encoder, settings.pum, head(*sizes))


def fusion_probe(model: nn.Module) -> tuple[float, ...]:
    """Returns `BoundFusion.probe` if the model has a user's own fusion, and otherwise nothing."""
    if not (isinstance(model, CausalModel) and is_users_own(model.settings)):
        return ()
    merges = model.fusion.inputs == 2
    return model.fusion.probe(model.settings.merge_dim if merges else model.encoder.predicates)


def with_label_embeddings(settings: Settings, spec: FeatureSpec) -> Settings:
    """Only a detector's features know the classes, so others come with label embeddings."""
    model = settings.model
    read = ENCODERS[model.encoder].reads(model, settings.task == "predcls")
    if "label_embeddings" not in read or model.label_embeddings is not None:
        return settings
    wanted = not spec.detector_logits or model.word_vectors is not None
    model = msgspec.structs.replace(model, label_embeddings=wanted)
    return msgspec.structs.replace(settings, model=model)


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


def _traced(model: Any, spec: FeatureSpec) -> Variables:
    """The shape of every variable, and the rule of every weight."""
    batch = jax.tree.map(lambda array: array[0], pack([[]], Shape(1, 2, 2, 2), spec, model.classes))
    return jax.eval_shape(lambda batch: model.init({}, batch), batch)


def variable_shapes(model: nn.Module, spec: FeatureSpec) -> Variables:
    return {name: tree for name, tree in _traced(model, spec).items() if name != INITIALIZERS}


def counted_weights(model: nn.Module, spec: FeatureSpec) -> set[tuple[str, ...]]:
    """Returns the paths of the weights that start from the training split's statistics."""
    found = traverse_util.flatten_dict(_traced(model, spec)[INITIALIZERS])
    return {path for path, one in found.items() if isinstance(one.initializer, FromCounts)}


def initial_variables(
    model: nn.Module,
    spec: FeatureSpec,
    statistics: Statistics,
    seed: int,
    word_vectors: WordVectors | None = None,
) -> Variables:
    """Each weight draws from its own stream, so two models start alike in the layers they share."""
    shapes = _traced(model, spec)
    initializers = traverse_util.flatten_dict(shapes.pop(INITIALIZERS))

    def first_value(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[1:] not in initializers:
            return np.zeros(leaf.shape, leaf.dtype)
        random = np.random.default_rng([seed, *"/".join(path).encode()])
        value = initializers[path[1:]].initializer(
            Sources(random, statistics, word_vectors), leaf.shape
        )
        return value.astype(leaf.dtype).reshape(leaf.shape)

    return dict(traverse_util.path_aware_map(first_value, shapes))
