"""Where each reference model keeps each of our weights."""

from collections.abc import Callable, Sequence

import numpy as np

from sgg_jax.interop.conversion import Conversion

CONTEXT = "context_layer."
KERN_RELATIONS = "ggnn_rel_reason."
_KERN_OBJECTS = "ggnn_obj_reason."
_DECODER = CONTEXT + "decoder_rnn."
# For each of our gates [i; f; g; o; r], its place among the tree cells', by number of sources.
_TREE_GATES = {1: (0, 2, 3, 1, 4), 2: (0, 2, 3, 4, 1, 5)}


def _frequency(c: Conversion, ours: str) -> None:
    table = c.state["freq_bias.obj_baseline.weight"]
    c.converted[ours] = table.reshape(c.shapes[ours][0], -1, table.shape[1])


def causal_head(c: Conversion) -> None:
    c.linear("head/roles", "post_emb")
    c.linear("head/pair", "post_cat.0")
    c.linear("head/geometry", "spt_emb.0")
    c.linear("head/spatial", "spt_emb.2")
    c.linear("classifier", "ctx_compress")
    c.linear("head/visual_logits", "vis_compress")
    if c.wants("head/gate_logits"):
        c.linear("head/gate_logits", "ctx_gate_fc")
    c.copy("head/geometry_input/mean", "untreated_spt")
    _frequency(c, "head/frequency/bias")
    c.state.ignore("avg_post_ctx", "untreated_feat", "untreated_conv_spt")


def _product_head(c: Conversion, classifier: str) -> None:
    if "vis_compress.weight" not in c.state:  # or else the head is the causal one
        c.linear("head/roles", "post_emb")
        c.linear("head/pair", "post_cat")
        c.linear("classifier", classifier)
        _frequency(c, "head/frequency/bias")
        for ours, theirs in (("head/union", "up_dim"), ("head/role_logits", "ctx_compress")):
            if c.wants(ours):
                c.linear(ours, theirs)


def _embeddings(c: Conversion) -> None:
    c.copy("encoder/object_embedding", CONTEXT + "obj_embed1.weight")
    c.copy("encoder/edge_embedding", CONTEXT + "obj_embed2.weight")


def _position(c: Conversion, prefix: str) -> None:
    c.linear("encoder/position/geometry", prefix + "pos_embed.0")
    c.norm("encoder/position/norm", prefix + "pos_embed.1")
    c.linear("encoder/position/output", prefix + "pos_embed.2")


def _object_inputs(c: Conversion) -> None:
    _embeddings(c)
    _position(c, CONTEXT)
    c.copy("encoder/object_input/mean", CONTEXT + "untreated_obj_feat")
    c.copy("encoder/decoder_input/mean", CONTEXT + "untreated_dcd_feat")
    c.copy("encoder/edge_input/mean", CONTEXT + "untreated_edg_feat")


def _decoder(c: Conversion, weight: np.ndarray, bias: np.ndarray, recurrent: np.ndarray) -> None:
    c.copy("encoder/decoder/previous_embedding", _DECODER + "obj_embed.weight")
    embed_dim = c.shapes["encoder/decoder/previous_embedding"][1]
    c.dense("encoder/decoder/input", weight[:, :-embed_dim], bias)
    c.dense("encoder/decoder/previous", weight[:, -embed_dim:], None)
    c.converted["encoder/decoder/recurrent"] = recurrent


def _motifs(c: Conversion) -> None:
    _object_inputs(c)
    _product_head(c, "rel_compress")
    for ours, theirs in (("encoder/object_lstm", "obj"), ("encoder/edge_lstm", "edge")):
        weight_ih, weight_hh, bias_ih, bias_hh = (
            c.state.stacked(
                [f"{CONTEXT}{theirs}_ctx_rnn.{key}_l0{end}" for end in ("", "_reverse")]
            )
            for key in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        c.dense(f"{ours}/input", weight_ih, bias_ih + bias_hh)
        names = f"{ours}/recurrent_forward", f"{ours}/recurrent_backward"
        c.converted.update(zip(names, np.split(weight_hh.T, 2, axis=1), strict=True))
        c.linear(f"{ours}/output", f"{CONTEXT}lin_{theirs}_h")
    if c.wants("encoder/decoder", _DECODER):
        weight, bias, recurrent, state_bias = (
            c.state[f"{_DECODER}{layer}_linearity.{key}"]
            for layer in ("input", "state")
            for key in ("weight", "bias")
        )
        _decoder(
            c, weight, bias + np.pad(state_bias, (0, len(bias) - len(state_bias))), recurrent.T
        )
        c.linear("encoder/decoder/classifier", _DECODER + "out_obj")


def _tree_cell(
    c: Conversion, cell: str, input_layer: str, state_layers: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The input weight, the sum of all biases and the recurrent kernel, in our order of gates."""
    order = _TREE_GATES[len(state_layers)]

    def gates(layer: str, key: str) -> np.ndarray:
        blocks = np.split(c.state[f"{cell}{layer}.{key}"], len(order))
        return np.concatenate([blocks[index] for index in order])

    bias = np.sum([gates(layer, "bias") for layer in (input_layer, *state_layers)], axis=0)
    return (
        np.concatenate([gates(input_layer, "weight"), c.state[cell + "px.weight"]]),
        np.concatenate([bias, c.state[cell + "px.bias"]]),
        np.concatenate([gates(layer, "weight").T for layer in state_layers]),
    )


def _vctree(c: Conversion) -> None:
    _object_inputs(c)
    _product_head(c, "ctx_compress")
    scorer = "encoder/scorer/"
    for ours, theirs in (
        ("appearance", "obj_reduce"),
        ("label", "emb_reduce"),
        ("hidden", "score_pre"),
        ("child", "score_sub"),
        ("parent", "score_obj"),
    ):
        c.linear(scorer + ours, CONTEXT + theirs)
    for name in ("box", "overlap"):
        c.linear(f"{scorer}{name}/geometry", f"{CONTEXT}{name}_embed.0")
        c.norm(f"{scorer}{name}/norm", f"{CONTEXT}{name}_embed.1")
    prior = c.state[CONTEXT + "bi_freq_prior.weight"]
    c.converted[scorer + "prior"] = prior.reshape(c.shapes[scorer + "prior"][0], -1)
    gate = (c.state[f"{CONTEXT}vision_prior.{key}"] for key in ("weight", "bias"))
    c.converted[scorer + "gate"] = np.append(*gate)

    passes = {
        "up": ("foreward", "ioffux", ("ioffuh_left", "ioffuh_right")),
        "down": ("backward", "iofux", ("iofuh",)),
    }
    for ours, theirs in (("encoder/object_lstm", "obj"), ("encoder/edge_lstm", "edge")):
        for name, (direction, input_layer, state_layers) in passes.items():
            cell = f"{CONTEXT}{theirs}_ctx_rnn.multi_layer_lstm.0.treeLSTM_{direction}.treeLSTM."
            weight, bias, recurrent = _tree_cell(c, cell, input_layer, state_layers)
            c.dense(f"{ours}/{name}", weight, bias)
            c.converted[f"{ours}/recurrent_{name}"] = recurrent
    if c.wants("encoder/decoder", _DECODER):
        _decoder(c, *_tree_cell(c, _DECODER + "decoderLSTM.", "iofux", ["iofuh"]))
        c.linear("encoder/decoder/classifier", _DECODER + "out")
        c.state.ignore(_DECODER + "decoderLSTM.embed_")  # second names of two of its layers


def _transformer(c: Conversion) -> None:
    _embeddings(c)
    _product_head(c, "rel_compress")
    c.linear("encoder/position/geometry", CONTEXT + "bbox_embed.0")
    c.linear("encoder/position/output", CONTEXT + "bbox_embed.3")
    c.linear("encoder/object_logits", CONTEXT + "out_obj")
    c.linear("encoder/object_stack/input", CONTEXT + "lin_obj")
    c.linear("encoder/edge_stack/input", CONTEXT + "lin_edge", order=(1, 2, 0))
    for stack, name in (("object_stack", "obj"), ("edge_stack", "edge")):
        index = 0
        while c.wants(ours := f"encoder/{stack}/layer_{index}"):
            theirs = f"{CONTEXT}context_{name}.layer_stack.{index}."
            c.linear(f"{ours}/attention", *(f"{theirs}slf_attn.w_{role}s" for role in "qkv"))
            c.linear(f"{ours}/attended", theirs + "slf_attn.fc")
            c.norm(f"{ours}/attention_norm", theirs + "slf_attn.layer_norm")
            c.linear(f"{ours}/expand", theirs + "pos_ffn.w_1")
            c.linear(f"{ours}/contract", theirs + "pos_ffn.w_2")
            c.norm(f"{ours}/feedforward_norm", theirs + "pos_ffn.layer_norm")
            index += 1


def _vtranse(c: Conversion) -> None:
    _object_inputs(c)
    c.linear("encoder/object_logits", CONTEXT + "pred_layer")
    c.linear("encoder/output", CONTEXT + "fc_layer")


def _imp(c: Conversion) -> None:
    c.linear("encoder/input", CONTEXT + "obj_unary")
    c.linear("encoder/union", CONTEXT + "edge_unary")
    c.linear("encoder/object_logits", CONTEXT + "obj_fc")
    c.linear("classifier", CONTEXT + "rel_fc")
    for cell in ("node_gru", "edge_gru"):
        for ours, theirs in (("input", "ih"), ("state", "hh")):
            weight, bias = (
                c.state[f"{CONTEXT}{cell}.{key}_{theirs}"] for key in ("weight", "bias")
            )
            c.dense(f"encoder/{cell}/{ours}", weight, bias)
    gates = [f"{CONTEXT}{name}_w_fc.0" for name in ("sub_vert", "obj_vert", "out_edge", "in_edge")]
    of_nodes, of_edges = np.split(c.state.stacked([f"{gate}.weight" for gate in gates]), 2, axis=1)
    c.dense("encoder/node_gates", of_nodes, c.state.stacked([f"{gate}.bias" for gate in gates]))
    c.dense("encoder/edge_gates", of_edges, None)


def _gated_graph(c: Conversion, ours: str, theirs: str) -> None:
    messages = [f"{theirs}fc_eq{number}_w" for number in (3, 4, 5)]
    c.dense(f"{ours}/message", c.state.stacked([f"{name}.weight" for name in messages]), None)
    c.converted[f"{ours}/bias"] = c.state.stacked([f"{name}.bias" for name in messages])
    c.linear(f"{ours}/state", theirs + "fc_eq3_u")
    c.linear(f"{ours}/candidate", theirs + "fc_eq5_u")
    c.linear(f"{ours}/output", theirs + "fc_output")
    c.state.ignore(theirs + "fc_eq4_u.")


def _kern(c: Conversion) -> None:
    """KERN does not save its statistics. Give them as `cooccurrence` and `predicate_prior`."""
    c.linear("encoder/end", KERN_RELATIONS + "obj_proj")
    c.linear("head/union", KERN_RELATIONS + "rel_proj")
    _gated_graph(c, "head/graph", KERN_RELATIONS + "ggnn_rel.")
    c.linear("classifier", KERN_RELATIONS + "ggnn_rel.fc_rel_cls")
    c.copy("head/prior", "predicate_prior")
    c.copy("encoder/cooccurrence", "cooccurrence")
    if c.wants("encoder/graph", _KERN_OBJECTS):
        c.linear("encoder/input", _KERN_OBJECTS + "obj_proj")
        _gated_graph(c, "encoder/graph", _KERN_OBJECTS + "ggnn_obj.")
        c.linear("encoder/object_logits", _KERN_OBJECTS + "ggnn_obj.fc_obj_cls")


def _penet(c: Conversion) -> None:
    c.copy("encoder/object_embedding", "obj_embed1.weight")
    c.copy("head/label_embedding", "obj_embed.weight")
    c.copy("classifier/predicate_embedding", "rel_embed.weight")
    c.copy("classifier/logit_scale", "logit_scale")
    _position(c, "")
    c.linear("encoder/output", "lin_obj_cyx")
    c.linear("object_logits", "out_obj")
    c.linear("head/roles", "post_emb")
    for role, short in (("subject", "sub"), ("object", "obj"), ("pair", "rel_rep")):
        c.linear(f"head/{role}", f"linear_{short}")
        c.linear(f"head/{role}_gate", "gate_pred" if role == "pair" else f"gate_{short}")
        c.norm(f"head/{role}_norm", f"norm_{short}")
    c.linear("head/to_semantic/first", "vis2sem.0")
    c.linear("head/to_semantic/second", "vis2sem.3")
    for ours, theirs in (
        ("head/subject_words", "W_sub"),
        ("head/object_words", "W_obj"),
        ("head/union", "down_samp"),
        ("classifier/words", "W_pred"),
        ("classifier/project", "project_head"),
    ):
        c.linear(f"{ours}/first", f"{theirs}.layers.0")
        c.linear(f"{ours}/second", f"{theirs}.layers.1")
    c.state.ignore("linear_pred.")


# For each encoder, a tensor that only it has, and its conversion.
LAYOUTS: dict[str, tuple[str, Callable[[Conversion], None]]] = {
    "motifs": (CONTEXT + "lin_obj_h.weight", _motifs),
    "vctree": (CONTEXT + "score_pre.weight", _vctree),
    "transformer": (CONTEXT + "lin_obj.weight", _transformer),
    "vtranse": (CONTEXT + "pred_layer.weight", _vtranse),
    "imp": (CONTEXT + "obj_unary.weight", _imp),
    "kern": (KERN_RELATIONS + "rel_proj.weight", _kern),
    "penet": ("W_pred.layers.0.weight", _penet),
}
