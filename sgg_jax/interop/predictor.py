"""Builds the model that a reference predictor's tensors belong to."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from sgg_jax.config.checking import checked_settings
from sgg_jax.config.schema import Settings, Task
from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.interop.conversion import Conversion, Tensors
from sgg_jax.interop.layouts import CONTEXT, KERN_RELATIONS, LAYOUTS, causal_head
from sgg_jax.models.assembly import Parts
from sgg_jax.models.interface import DataInfo, Variables
from sgg_jax.models.layers import AVERAGES
from sgg_jax.models.model import RelationModel
from sgg_jax.models.variables import variable_shapes

_POSITION_DIM, _HEADS = 128, 8


@dataclass(frozen=True)
class Imported:
    settings: Settings
    spec: FeatureSpec
    model: RelationModel
    variables: Variables


class _Sizes(NamedTuple):
    classes: int
    predicates: int
    roi_dim: int
    union_dim: int
    settings: dict[str, int]


def import_predictor(
    tensors: Mapping[str, np.ndarray], *, task: Task, **model_settings: Any
) -> Imported:
    """Takes the encoder, the head and every width and count from the tensors.

    `model_settings` gives what they do not store: a causal head's `fusion`, which is required,
    and the Transformer's `heads`. A missing, misshapen or unused weight is an error.
    """
    state = Tensors(tensors)
    encoder = next((name for name, (marker, _) in LAYOUTS.items() if marker in state), None)
    if encoder is None:
        raise SggError(f"the checkpoint is of none of the models {', '.join(LAYOUTS)}")
    causal = "vis_compress.weight" in state
    if causal and "fusion" not in model_settings:
        raise SggError("SUM, DIST and MFB-GATE have the same weights, so the fusion must be given")
    sizes = _sizes(state, encoder, causal, model_settings.get("heads", _HEADS))
    found = {"encoder": encoder, "head": "causal" if causal else "own", "precision": "float32"}
    settings = checked_settings({"task": task, "model": found | sizes.settings | model_settings})
    spec = FeatureSpec("reference", 1, sizes.roi_dim, sizes.union_dim, True, detector_logits=True)
    names = (tuple(map(str, range(1, count))) for count in (sizes.classes, sizes.predicates))
    model = Parts(settings).model(DataInfo.of(settings, Vocabulary(*names), spec))

    wanted = traverse_util.flatten_dict(variable_shapes(model), sep="/")
    conversion = Conversion(state, {path.partition("/")[2]: x.shape for path, x in wanted.items()})
    LAYOUTS[encoder][1](conversion)
    if causal:
        causal_head(conversion)
    variables = {}
    for path, leaf in wanted.items():
        collection, _, name = path.partition("/")
        # The reference's averages count as fully warmed up, so they are used as they stand.
        is_weight = collection == AVERAGES and name.endswith("/weight")
        if not is_weight and name not in conversion.converted:
            raise SggError(f"the reference has no counterpart of {name}")
        variables[path] = np.float32(1) if is_weight else conversion.converted[name]
        if variables[path].shape != leaf.shape:
            raise SggError(f"{name} has shape {variables[path].shape}, expected {leaf.shape}")
    state.check_all_read()
    return Imported(settings, spec, model, traverse_util.unflatten_dict(variables, sep="/"))


def _sizes(state: Tensors, encoder: str, causal: bool, heads: int) -> _Sizes:
    def shape(layer: str) -> tuple[int, ...]:
        return state[f"{layer}.weight"].shape

    if encoder == "imp":
        (hidden_dim, roi_dim), (_, union_dim), (classes, _), (predicates, _) = (
            shape(CONTEXT + layer) for layer in ("obj_unary", "edge_unary", "obj_fc", "rel_fc")
        )
        return _Sizes(classes, predicates, roi_dim, union_dim, {"hidden_dim": hidden_dim})
    if encoder == "kern":
        classes, _, predicates = state["predicate_prior"].shape
        (hidden_dim, roi_dim), (_, union_dim) = (
            shape(KERN_RELATIONS + layer) for layer in ("obj_proj", "rel_proj")
        )
        return _Sizes(classes, predicates, roi_dim, union_dim, {"hidden_dim": hidden_dim})
    if encoder == "penet":
        (classes, embed_dim), (predicates, _), (_, roi_dim), (pair_dim, union_dim) = map(
            shape, ("obj_embed", "rel_embed", "post_emb", "down_samp.layers.0")
        )
        widths = {"hidden_dim": shape("out_obj")[1], "pair_dim": pair_dim, "embed_dim": embed_dim}
        return _Sizes(classes, predicates, roi_dim, union_dim, widths)

    classes, embed_dim = shape(CONTEXT + "obj_embed1")
    if encoder == "vctree":
        roi_dim = shape(CONTEXT + "obj_reduce")[1]
    else:
        first = {
            "motifs": "obj_ctx_rnn.weight_ih_l0",
            "transformer": "lin_obj.weight",
            "vtranse": "pred_layer.weight",
        }[encoder]
        roi_dim = state[CONTEXT + first].shape[1] - embed_dim - _POSITION_DIM
    union_dim = pair_dim = shape("spt_emb.2" if causal else "post_cat")[0]
    if causal or "up_dim.weight" in state:
        union_dim = shape("vis_compress" if causal else "up_dim")[1]
    settings = {"hidden_dim": shape("post_emb")[1], "pair_dim": pair_dim, "embed_dim": embed_dim}
    if encoder == "transformer":
        layer = CONTEXT + "context_{}.layer_stack.{}.{}"
        settings["head_dim"] = shape(layer.format("obj", 0, "slf_attn.w_qs"))[0] // heads
        settings["feedforward_dim"] = shape(layer.format("obj", 0, "pos_ffn.w_1"))[0]
        for key, stack in (("object_layers", "obj"), ("edge_layers", "edge")):
            settings[key] = next(
                n
                for n in itertools.count()
                if layer.format(stack, n, "pos_ffn.w_1.bias") not in state
            )
    return _Sizes(classes, shape("freq_bias.obj_baseline")[1], roi_dim, union_dim, settings)
