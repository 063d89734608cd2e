"""Imports a causal Motifs predictor's weights from Scene-Graph-Benchmark.pytorch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import flax.linen as nn
import numpy as np
from flax import traverse_util

from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.models.building import Variables, build_model, variable_shapes
from sgg_jax.models.layers import AVERAGES
from sgg_jax.settings import ModelSettings, Settings, Task

_CONTEXT = "context_layer."
_DECODER = _CONTEXT + "decoder_rnn."
_LINEAR_LAYERS = {
    "roles": "post_emb",
    "pair": "post_cat.0",
    "geometry": "spt_emb.0",
    "spatial": "spt_emb.2",
    "context_logits": "ctx_compress",
    "visual_logits": "vis_compress",
    "gate_logits": "ctx_gate_fc",
    "encoder/position/geometry": _CONTEXT + "pos_embed.0",
    "encoder/position/output": _CONTEXT + "pos_embed.2",
    "encoder/object_lstm/output": _CONTEXT + "lin_obj_h",
    "encoder/edge_lstm/output": _CONTEXT + "lin_edge_h",
    "encoder/decoder/classifier": _DECODER + "out_obj",
}
_LSTMS = {"encoder/object_lstm": "obj_ctx_rnn", "encoder/edge_lstm": "edge_ctx_rnn"}
_UNCHANGED = {
    "encoder/object_embedding": _CONTEXT + "obj_embed1.weight",
    "encoder/edge_embedding": _CONTEXT + "obj_embed2.weight",
    "encoder/decoder/previous_embedding": _DECODER + "obj_embed.weight",
    "encoder/position/norm/scale": _CONTEXT + "pos_embed.1.weight",
    "encoder/position/norm/bias": _CONTEXT + "pos_embed.1.bias",
    "encoder/decoder_input/mean": _CONTEXT + "untreated_dcd_feat",
    "encoder/edge_input/mean": _CONTEXT + "untreated_edg_feat",
    "geometry_input/mean": "untreated_spt",
}
# Buffers that the reference saves and never reads.
_NEVER_READ = (
    "avg_post_ctx", "untreated_feat", "untreated_conv_spt", _CONTEXT + "untreated_obj_feat",
    _CONTEXT + "pos_embed.1.num_batches_tracked",
)  # fmt: skip


@dataclass(frozen=True)
class Imported:
    settings: Settings
    spec: FeatureSpec
    model: nn.Module
    variables: Variables


class _State:
    """The reference's tensors, with a record of which were read."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self._tensors, self.unread = tensors, set(tensors).difference(_NEVER_READ)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._tensors:
            raise SggError(f"the checkpoint lacks the weight {name!r}")
        self.unread.discard(name)
        return np.asarray(self._tensors[name], np.float32)


def import_predictor(
    tensors: Mapping[str, np.ndarray], *, task: Task, fusion: str, dropout: float = 0.2
) -> Imported:
    """Builds the model that `tensors` belong to, taking every width and count from them.

    SUM, DIST and MFB-GATE have the same weights, so the fusion must be given. A missing,
    misshapen or unused weight is an error.
    """
    state = _State(tensors)
    classes, embed_dim = state[_CONTEXT + "obj_embed1.weight"].shape
    predicates, union_dim = state["vis_compress.weight"].shape
    pair_dim, hidden_dim = state["spt_emb.2.weight"].shape
    roi_dim = len(state[_CONTEXT + "untreated_edg_feat"]) - embed_dim
    model_settings = ModelSettings(
        fusion=fusion,
        hidden_dim=hidden_dim,
        pair_dim=pair_dim,
        embed_dim=embed_dim,
        dropout=dropout,
        precision="float32",
    )
    settings = Settings(task=task, model=model_settings)
    spec = FeatureSpec("reference", 1, roi_dim, union_dim, directed=True, detector_logits=True)
    numbered = Vocabulary(*(tuple(map(str, range(1, count))) for count in (classes, predicates)))
    model = build_model(settings, numbered)

    wanted = traverse_util.flatten_dict(variable_shapes(model, spec), sep="/")
    shapes = {path.partition("/")[2]: leaf.shape for path, leaf in wanted.items()}
    converted = dict(_convert(state, shapes))
    variables = {}
    for path, leaf in wanted.items():
        collection, _, name = path.partition("/")
        # The reference's averages count as fully warmed up, so they are used as they stand.
        is_weight = collection == AVERAGES and name.endswith("/weight")
        if not is_weight and name not in converted:
            raise SggError(f"the reference has no counterpart of {name}")
        variables[path] = np.float32(1) if is_weight else converted[name]
        if variables[path].shape != leaf.shape:
            raise SggError(f"{name} has shape {variables[path].shape}, expected {leaf.shape}")
    # PredCls never runs the decoder, though the reference saves it.
    skipped = (_DECODER, _CONTEXT + "untreated_dcd_feat") if task == "predcls" else ()
    if unused := sorted(name for name in state.unread if not name.startswith(skipped)):
        raise SggError(f"the model has no use for the weights {', '.join(unused)}")
    return Imported(settings, spec, model, traverse_util.unflatten_dict(variables, sep="/"))


_Shapes = Mapping[str, tuple[int, ...]]
_Weights = Iterator[tuple[str, np.ndarray]]


def _dense(shapes: _Shapes, layer: str, weight: np.ndarray, bias: np.ndarray) -> _Weights:
    """Transposes PyTorch's weight and splits it into one kernel an input."""
    names = sorted(name for name in shapes if name.startswith(f"{layer}/kernel"))
    ends = np.cumsum([shapes[name][0] for name in names])
    yield from zip(names, np.split(weight.T, ends[:-1]), strict=True)
    yield f"{layer}/bias", bias


def _convert(state: _State, shapes: _Shapes) -> _Weights:
    yield from ((ours, state[theirs]) for ours, theirs in _UNCHANGED.items() if ours in shapes)
    for ours, theirs in _LINEAR_LAYERS.items():
        if f"{ours}/bias" in shapes:
            yield from _dense(shapes, ours, state[f"{theirs}.weight"], state[f"{theirs}.bias"])
    table = state["freq_bias.obj_baseline.weight"]
    yield "frequency/bias", table.reshape(shapes["frequency/bias"][0], -1, table.shape[1])
    moments = [state[f"{_CONTEXT}pos_embed.1.running_{name}"] for name in ("mean", "var")]
    yield "encoder/position/norm/moments/mean", np.concatenate(moments)

    for ours, theirs in _LSTMS.items():
        weight_ih, weight_hh, bias_ih, bias_hh = (
            np.concatenate([state[f"{_CONTEXT}{theirs}.{key}_l0{end}"] for end in ("", "_reverse")])
            for key in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        yield from _dense(shapes, f"{ours}/input", weight_ih, bias_ih + bias_hh)
        forward, backward = np.split(weight_hh.T, 2, axis=1)
        yield f"{ours}/recurrent_forward", forward
        yield f"{ours}/recurrent_backward", backward

    if "encoder/decoder/recurrent" in shapes:
        embed_dim = shapes["encoder/decoder/previous_embedding"][1]
        weight, bias = (state[f"{_DECODER}input_linearity.{key}"] for key in ("weight", "bias"))
        state_bias = state[_DECODER + "state_linearity.bias"]
        bias = bias + np.pad(state_bias, (0, len(bias) - len(state_bias)))
        yield from _dense(shapes, "encoder/decoder/input", weight[:, :-embed_dim], bias)
        yield "encoder/decoder/previous/kernel", weight[:, -embed_dim:].T
        yield "encoder/decoder/recurrent", state[_DECODER + "state_linearity.weight"].T
