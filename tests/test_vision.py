"""The parts of the photo networks, against PyTorch and plain loops."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
import torch
import transformers
from helpers import assert_matches
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from sgg_jax.data.dataset import read_dataset
from sgg_jax.data.photos import read_photo
from sgg_jax.data.scenes import FeatureMaps, Scene, network_size
from sgg_jax.features.hub import download
from sgg_jax.features.loading import load_network
from sgg_jax.ops import nms
from sgg_jax.ops.boxes import iou
from sgg_jax.vision import layers as convolution
from sgg_jax.vision.pooling import box_means, roi_align


def blank(width, height):
    return Scene(0, width, height, np.empty((0, 4)), np.empty(0, int), np.empty((0, 3), int))


@pytest.mark.parametrize("form", [convolution._by_products, convolution._native])
@pytest.mark.parametrize(
    ("size", "stride", "groups"), [(1, 1, 1), (1, 2, 1), (3, 1, 1), (3, 1, 2), (3, 2, 2), (7, 2, 1)]
)
def test_convolutions_against_pytorch(form, size, stride, groups):
    random = np.random.default_rng(0)
    x = random.normal(size=(4, 9, 12, 3)).astype(np.float32)
    kernel = random.normal(size=(6, 4 // groups, size, size)).astype(np.float32)
    tensors = torch.tensor(x).permute(3, 0, 1, 2), torch.tensor(kernel)
    expected = torch.conv2d(*tensors, None, stride, size // 2, 1, groups).permute(1, 2, 3, 0)
    assert_matches(jax.jit(partial(form, stride=stride))(x, kernel), expected.numpy())


def test_roi_align_against_a_plain_loop():
    random, (rows, columns) = np.random.default_rng(0), (5, 6)
    maps = random.normal(size=(rows, columns + 2, 3)).astype(np.float32)  # two spare columns
    layout = [0], [8], [[columns, rows]], [[4.0, 4.0]], False
    pyramid = FeatureMaps(maps.reshape(-1, 3), *map(np.array, layout))
    corners = random.uniform(-12, 25, (12, 2))
    boxes = np.hstack([corners, corners + random.uniform(0, 20, (12, 2))]).astype(np.float32)

    def sample(x, y):
        if not (-1 <= x <= columns and -1 <= y <= rows):
            return 0
        across = np.maximum(1 - abs(np.clip(x, 0, columns - 1) - np.arange(columns)), 0)
        down = np.maximum(1 - abs(np.clip(y, 0, rows - 1) - np.arange(rows)), 0)
        return np.einsum("r,c,rcd", down, across, maps[:, :columns])

    expected = np.zeros((3, 7, 7, len(boxes)))
    for index, (x1, y1, x2, y2) in enumerate(boxes / 4):
        for row, column in itertools.product(range(14), repeat=2):
            x, y = (
                x1 + (column + 0.5) * max(x2 - x1, 1) / 14,
                y1 + (row + 0.5) * max(y2 - y1, 1) / 14,
            )
            expected[:, row // 2, column // 2, index] += sample(x, y) / 4
    assert_matches(jax.jit(roi_align)(pyramid, boxes, np.zeros(12, int)), expected.swapaxes(0, 3))


@given(*[st.lists(st.integers(0, side - 1), min_size=2, max_size=2) for side in (24, 16)])
def test_a_boxs_mean_is_that_of_its_pixels(xs, ys):
    maps, (x1, x2), (y1, y2) = np.arange(48.0).reshape(2, 4, 6) ** 1.5, sorted(xs), sorted(ys)
    pixels = maps.repeat(4, axis=1).repeat(4, axis=2)[:, y1 : y2 + 1, x1 : x2 + 1]
    found = box_means(
        jax.numpy.array(maps.transpose(1, 2, 0)), 4, jax.numpy.array([[x1, y1, x2, y2]], float)
    )
    assert_matches(found[0], pixels.mean(axis=(1, 2)))


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([3, 300]), st.sampled_from([40, 400]))
def test_detections_against_plain_per_class_nms(seed, limit, spread):
    random = np.random.default_rng(seed)
    scores = random.dirichlet(np.full(7, 0.4), 290).astype(np.float32)  # several tiles
    corners = random.uniform(0, spread, (290, 7, 2)).astype(np.float32)
    boxes, best = np.concatenate([corners, corners + 30], axis=-1), {}
    for label in range(1, 7):
        kept = []
        for row in np.argsort(-scores[:, label], kind="stable"):
            if (
                scores[row, label] > 0.01
                and (iou(boxes[kept, label], boxes[row, label]) <= 0.3).all()
            ):
                kept.append(row)
                best[row] = max(best.get(row, (0, 0)), (scores[row, label], label))
    top = sorted(sorted(best, key=best.get, reverse=True)[:limit])
    chosen = jax.device_get(jax.jit(nms.best_detections, static_argnums=2)(scores, boxes, limit))
    real = chosen.label > 0
    assert list(zip(*(column[real] for column in chosen), strict=True)) == [
        (row, *best[row][::-1]) for row in top
    ]


@pytest.mark.parametrize(
    ("size", "expected"),
    [((500, 375), (800, 600)), ((333, 500), (600, 900)), ((1024, 300), (1000, 293)),
     ((64, 64), (600, 600)), ((9000, 2), (1024, 1))],
)  # fmt: skip
def test_the_size_at_which_networks_see_a_photo(size, expected):
    assert network_size(blank(*size)) == expected


def transformers_resnet(file, **config):
    """Another implementation, with timm's weights."""
    model, state = transformers.ResNetModel(transformers.ResNetConfig(**config)).eval(), {}
    for name, tensor in load_file(file).items():
        *place, layer, key = name.replace("downsample.", "shortcut").split(".")
        kind = "convolution" if layer.startswith(("conv", "shortcut0")) else "normalization"
        if place:
            block = f"encoder.stages.{int(place[0][-1]) - 1}.layers.{place[1]}"
            part = "shortcut" if "shortcut" in layer else f"layer.{int(layer[-1]) - 1}"
            state[f"{block}.{part}.{kind}.{key}"] = tensor
        elif layer != "fc":
            state[f"embedder.embedder.{kind}.{key}"] = tensor
    model.load_state_dict(state)
    return model


RESNET_18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}


@pytest.mark.parametrize(
    ("name", "config"),
    [("resnet18", RESNET_18), ("resnet50", {})],
)
@pytest.mark.slow
def test_a_pretrained_resnet_matches_pytorch_on_a_real_photo(
    name, config, real_data, hub, one_device
):
    folder = real_data / "vg150-photos"
    scene = read_dataset(folder).splits["test"][0]
    photo = read_photo(folder / scene.file)
    exact, rounded = (load_network(name, None, p, one_device) for p in ("float32", "bfloat16"))
    resized = np.asarray(photo.resize(network_size(scene), 2)) / 255
    pixels = torch.tensor((resized - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    pixels = torch.nn.functional.pad(pixels.permute(2, 0, 1), (0, 30, 0, 8))  # to 832 × 608
    with torch.no_grad():
        # In float32, PyTorch's own ResNet-50 is further than 1e-4 from the true values.
        model = transformers_resnet(download(name), **config).double()
        stages = model(pixels[None], output_hidden_states=True).hidden_states[1:]
    maps = jax.device_get(exact.look(photo, scene).maps)
    for ours, theirs in zip(maps.values(), stages, strict=True):
        assert_matches(ours[:, :, : theirs.shape[3]], theirs.permute(0, 2, 3, 1).numpy())
    fine, coarse = (net.objects(net.look(photo, scene), scene)[0] for net in (exact, rounded))
    assert np.linalg.norm(coarse - fine) < 0.05 * np.linalg.norm(fine)
