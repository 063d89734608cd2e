"""Converts PyTorch's ResNets, VGG16, Faster R-CNNs and RoI heads. Widths come from the tensors.

Each function returns a module and its variables, in float32.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sgg_jax.interop.conversion import Tensors
from sgg_jax.models.layers import AVERAGES
from sgg_jax.vision.backbones.resnet import STRIDES, Fpn, ResNet, Stage
from sgg_jax.vision.backbones.vgg import DEPTHS, Vgg
from sgg_jax.vision.detectors.rcnn import FasterRcnn, FpnRpn, VggFasterRcnn, VggRpn
from sgg_jax.vision.layers import Params
from sgg_jax.vision.pooling import BINS

_ALIGNMENT = 64  # bytes
RELATION = "roi_heads.relation."
FPN_BOX_HEAD = "roi_heads.box.feature_extractor.fc6", "roi_heads.box.feature_extractor.fc7"
VGG_BOX_HEAD, TIMM_BOX_HEAD = ("roi_fmap.0", "roi_fmap.3"), ("pre_logits.fc1", "pre_logits.fc2")
_BGR_MEAN = 102.9801, 115.9465, 122.7717


def layer(state: Tensors, name: str) -> Params:
    return {"kernel": state[f"{name}.weight"], "bias": state[f"{name}.bias"]}


def stacked(blocks: Sequence[Params]) -> Params:
    """Stacks the blocks' arrays, aligned so that JAX on a CPU uses them with no further copy."""

    def stack(*each: np.ndarray) -> np.ndarray:
        size = len(each) * each[0].nbytes
        room = np.empty(size + _ALIGNMENT, np.uint8)
        aligned = room[-room.ctypes.data % _ALIGNMENT :][:size].view(each[0].dtype)
        return np.stack(each, out=aligned.reshape(len(each), *each[0].shape))

    return jax.tree.map(stack, *blocks)


def timm_resnet(state: Tensors) -> tuple[ResNet, Params]:
    state.ignore("fc.")
    return _resnet(state, "", _folded(state, "conv1", "bn1", 1e-5), 1e-5)


def fpn(state: Tensors) -> tuple[Fpn, Params]:
    prefix = "backbone.body."
    stem = _folded(state, prefix + "stem.conv1", prefix + "stem.bn1", epsilon=0)
    stem["kernel"] = stem["kernel"][:, ::-1]  # the reference reads BGR
    body, of_body = _resnet(state, prefix, stem, epsilon=0)
    params = {
        f"{ours}{level}": layer(state, f"backbone.fpn.fpn_{theirs}{level + 1}")
        for ours, theirs in (("inner", "inner"), ("output", "layer"))
        for level in range(len(STRIDES))
    }
    body = body.clone(mean=_BGR_MEAN[::-1], deviation=(1, 1, 1))
    return Fpn(body, len(params["inner0"]["bias"])), {"body": of_body, **params}


def vgg(state: Tensors) -> tuple[Vgg, Params]:
    params, index = {}, 0
    for stage, depth in enumerate(DEPTHS, 1):
        for number in range(1, depth + 1):
            params[f"conv{stage}_{number}"] = layer(state, f"features.{index}")
            index += 2  # past the ReLU
        index += 1  # past the pooling
    return Vgg(tuple(len(params[f"conv{n + 1}_1"]["bias"]) for n in range(len(DEPTHS)))), params


def box_head(state: Tensors, names: Sequence[str]) -> Params:
    """PyTorch flattens a pooled box channel by channel, and we flatten it bin by bin."""
    fc6, fc7 = (layer(state, name) for name in names)
    width = len(fc6["kernel"])
    by_bin = fc6["kernel"].reshape(width, -1, BINS**2).swapaxes(1, 2).reshape(width, -1)
    return {
        "fc6": fc6 | {"kernel": by_bin.T},
        "fc7": fc7 | {"kernel": fc7["kernel"].reshape(-1, width).T},
    }


def fpn_detector(state: Tensors, head: Any) -> tuple[FasterRcnn, Params]:
    """The parameters lack those of `head`, the box head."""
    anchors = [state[f"rpn.anchor_generator.cell_anchors.{n}"] for n in range(len(STRIDES) + 1)]
    names = {"hidden": "conv", "objectness": "cls_logits", "deltas": "bbox_pred"}
    rpn = {ours: layer(state, f"rpn.head.{theirs}") for ours, theirs in names.items()}
    params = {
        "rpn": {**rpn, "anchors": np.stack(anchors)},
        "classifier": layer(state, "roi_heads.box.predictor.cls_score"),
        "regressor": layer(state, "roi_heads.box.predictor.bbox_pred"),
    }
    proposer = FpnRpn(len(rpn["hidden"]["bias"]), len(anchors[0]))
    return FasterRcnn(proposer, head, len(params["classifier"]["bias"])), params


def vgg_detector(state: Tensors, head: Any) -> tuple[FasterRcnn, Params]:
    """The parameters lack those of `head`, the box head."""
    hidden, output = (layer(state, f"rpn_head.conv.{index}") for index in (0, 2))
    params = {
        "rpn": {"hidden": hidden, "output": output, "anchors": state["rpn_head.anchors"]},
        "classifier": layer(state, "score_fc"),
        "regressor": layer(state, "bbox_fc"),
    }
    proposer = VggRpn(len(hidden["bias"]), len(output["bias"]) // 6)
    return VggFasterRcnn(proposer, head, len(params["classifier"]["bias"])), params


def fpn_heads(state: Tensors) -> Params:
    """Returns the variables of a trained relation model's `FpnHeads`."""
    union = RELATION + "union_feature_extractor."
    first, second = RELATION + "box_feature_extractor.", union + "feature_extractor."
    heads = [first + "fc6", first + "fc7"], [second + "fc6", second + "fc7"]
    variables = _heads(state, *heads, union + "rect_conv.")
    variables["params"]["reduce"] = _small_conv(state, second + "pooler.reduce_channel.0")
    return variables


def vgg_heads(state: Tensors) -> Params:
    """Returns the variables of a trained relation model's `VggHeads`."""
    names = ([f"{RELATION}{p}.0", f"{RELATION}{p}.3"] for p in ("roi_fmap_obj", "roi_fmap.1"))
    return _heads(state, next(names), next(names), RELATION + "union_boxes.conv.")


def _heads(state: Tensors, objects: Sequence[str], unions: Sequence[str], masks: str) -> Params:
    params, averages = {}, {}
    for number, conv, norm in ((1, f"{masks}0", f"{masks}2"), (2, f"{masks}4", f"{masks}6")):
        scale, bias, mean, variance = _norm(state, norm)
        params[f"conv{number}"] = _small_conv(state, conv)
        params[f"norm{number}"] = {"scale": scale, "bias": bias}
        moments = {"mean": np.r_[mean, variance], "weight": np.ones((), np.float32)}
        averages[f"norm{number}"] = {"moments": moments}
    heads = {"object_head": box_head(state, objects), "union_head": box_head(state, unions)}
    return {"params": {**heads, "mask_net": params}, AVERAGES: {"mask_net": averages}}


def _small_conv(state: Tensors, name: str) -> Params:
    found = layer(state, name)
    return found | {"kernel": found["kernel"].transpose(2, 3, 1, 0)}


def _norm(state: Tensors, name: str) -> list[np.ndarray]:
    state.ignore(f"{name}.num_batches_tracked")
    return [state[f"{name}.{key}"] for key in ("weight", "bias", "running_mean", "running_var")]


def _folded(state: Tensors, conv: str, norm: str, epsilon: float) -> Params:
    """Returns a convolution that includes the batch norm after it."""
    weight, bias, mean, variance = _norm(state, norm)
    scale = weight / np.sqrt(variance + epsilon)
    kernel = state[f"{conv}.weight"] * scale[:, None, None, None]
    return {"kernel": kernel, "bias": bias - mean * scale}


def _resnet(state: Tensors, prefix: str, stem: Params, epsilon: float) -> tuple[ResNet, Params]:
    layers = (1, 2, 3) if f"{prefix}layer1.0.conv3.weight" in state else (1, 2)

    def block(name: str) -> Params:
        names = {f"conv{n}": (f"{name}.conv{n}", f"{name}.bn{n}") for n in layers}
        if f"{name}.downsample.0.weight" in state:
            names["downsample"] = f"{name}.downsample.0", f"{name}.downsample.1"
        return {key: _folded(state, *theirs, epsilon) for key, theirs in names.items()}

    params, stages = {"stem": stem}, []
    for index in range(len(STRIDES)):
        names = (f"{prefix}layer{index + 1}.{number}" for number in itertools.count())
        first = params[f"first{index}"] = block(next(names))
        later = itertools.takewhile(lambda name: f"{name}.conv2.weight" in state, names)
        if rest := [block(name) for name in later]:
            params[f"rest{index}"] = stacked(rest)
        inner, per_group, *_ = first["conv2"]["kernel"].shape
        features, bottleneck = len(first[f"conv{layers[-1]}"]["bias"]), len(layers) == 3
        sizes = features, inner if bottleneck else None, inner // per_group
        stages.append(Stage(1 + len(rest), *sizes, "downsample" in first))
    return ResNet(len(stem["bias"]), tuple(stages)), params
