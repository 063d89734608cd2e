"""Converts DINOv2 and OWL-ViT from their layouts on the Hugging Face hub.

Each function returns a module and its parameters, in float32. Widths come from the tensors.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from sgg_jax.interop.conversion import Tensors
from sgg_jax.interop.convnets import layer, stacked
from sgg_jax.vision.backbones.vit import Dinov2, OwlVit, TextTower, Tower
from sgg_jax.vision.detectors.owlvit import OwlHeads
from sgg_jax.vision.layers import Params

TEXT_PREFIXES = "owlvit.text_", "owlvit.logit_scale", "owlvit.visual_projection"
QUERIES = "queries"  # the tensor that we add to OWL-ViT's, with the embeddings of the class names


def dinov2(state: Tensors, grid: int = Dinov2.grid) -> tuple[Dinov2, Params]:
    """Each layer scale is folded into the layer before it, and the positions are resized."""

    def scaled(name: str, scale: str) -> Params:
        found, factors = layer(state, name), state[f"{scale}.lambda1"]
        return {"kernel": found["kernel"] * factors[:, None], "bias": found["bias"] * factors}

    def block(at: str) -> Params:
        parts = [f"{at}attention.attention.{part}" for part in ("query", "key", "value")]
        return {
            "norm1": _norm(state, at + "norm1"),
            "qkv": _joined(state, parts),
            "output": scaled(at + "attention.output.dense", at + "layer_scale1"),
            "norm2": _norm(state, at + "norm2"),
            "fc1": layer(state, at + "mlp.fc1"),
            "fc2": scaled(at + "mlp.fc2", at + "layer_scale2"),
        }

    state.ignore("embeddings.mask_token")
    tower, blocks = _tower(state, "encoder.layer.", block)
    patches = layer(state, "embeddings.patch_embeddings.projection")
    [positions] = state["embeddings.position_embeddings"]
    side = math.isqrt(len(positions) - 1)
    resize, square = _bicubic(side, grid), positions[1:].reshape(side, side, -1)
    resized = np.einsum("ra,cb,abd->rcd", resize, resize, square, optimize=True)
    return Dinov2(tower, patches["kernel"].shape[-1], grid), {
        "patches": patches | {"kernel": patches["kernel"].reshape(tower.width, -1)},
        "class_token": state["embeddings.cls_token"].ravel(),
        "positions": np.vstack([positions[:1], resized.reshape(grid**2, -1)]),
        "blocks": blocks,
        "norm": _norm(state, "layernorm"),
    }


def owlvit(state: Tensors) -> tuple[OwlVit, Params]:
    at = "owlvit.vision_model."
    state.ignore(at + "embeddings.position_ids")
    tower, blocks = _clip_tower(state, at)
    patches = state[at + "embeddings.patch_embedding.weight"]
    positions = state[at + "embeddings.position_embedding.weight"]
    return OwlVit(tower, patches.shape[-1], math.isqrt(len(positions) - 1)), {
        "patches": _without_bias(patches.reshape(tower.width, -1)),
        "class_token": state[at + "embeddings.class_embedding"],
        "positions": positions,
        "first_norm": _norm(state, at + "pre_layernorm"),
        "blocks": blocks,
        "norm": _norm(state, at + "post_layernorm"),
        "merged_norm": _norm(state, "layer_norm"),
    }


def owlvit_heads(state: Tensors) -> tuple[OwlHeads, Params]:
    params = {f"box{n + 1}": layer(state, f"box_head.dense{n}") for n in range(3)}
    params["embedding"] = layer(state, "class_head.dense0")
    params["calibration"] = _joined(state, ["class_head.logit_shift", "class_head.logit_scale"])
    (query_dim, width), queries = params["embedding"]["kernel"].shape, state[QUERIES]
    return OwlHeads(len(queries) + 1, width, query_dim), {**params, "queries": queries}


def text_tower(state: Tensors) -> tuple[TextTower, Params]:
    at = "owlvit.text_model."
    tower, blocks = _clip_tower(state, at)
    words = state[at + "embeddings.token_embedding.weight"]
    projection = state["owlvit.text_projection.weight"]
    return TextTower(tower, len(projection), len(words)), {
        "words": words,
        "positions": state[at + "embeddings.position_embedding.weight"],
        "blocks": blocks,
        "norm": _norm(state, at + "final_layer_norm"),
        "projection": _without_bias(projection),
    }


def _clip_tower(state: Tensors, prefix: str) -> tuple[Tower, Params]:
    def block(at: str) -> Params:
        return {
            "norm1": _norm(state, at + "layer_norm1"),
            "qkv": _joined(state, [f"{at}self_attn.{part}_proj" for part in "qkv"]),
            "output": layer(state, at + "self_attn.out_proj"),
            "norm2": _norm(state, at + "layer_norm2"),
            "fc1": layer(state, at + "mlp.fc1"),
            "fc2": layer(state, at + "mlp.fc2"),
        }

    return _tower(state, prefix + "encoder.layers.", block)


def _tower(state: Tensors, prefix: str, block: Callable[[str], Params]) -> tuple[Tower, Params]:
    depth = next(n for n in itertools.count(1) if f"{prefix}{n}.mlp.fc1.bias" not in state)
    blocks = stacked([block(f"{prefix}{n}.") for n in range(depth)])
    _, hidden, width = blocks["fc1"]["kernel"].shape
    return Tower(width, depth, hidden), blocks


def _norm(state: Tensors, name: str) -> Params:
    return {"scale": state[f"{name}.weight"], "bias": state[f"{name}.bias"]}


def _joined(state: Tensors, names: list[str]) -> Params:
    kernel, bias = (state.stacked([f"{n}.{key}" for n in names]) for key in ("weight", "bias"))
    return {"kernel": kernel, "bias": bias}


def _without_bias(kernel: np.ndarray) -> Params:
    return {"kernel": kernel, "bias": np.zeros(len(kernel), np.float32)}


def _bicubic(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Returns the matrix of PyTorch's bicubic resizing, whose kernel differs from JAX's."""
    places = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    sources = np.floor(places).astype(int) + np.arange(-1, 3)
    x, a = np.abs(places - sources), -0.75
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], sources.clip(0, old - 1)), weights)
    return matrix
