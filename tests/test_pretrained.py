"""DINOv2, OWL-ViT and VGG16 against PyTorch: narrow ones with random weights, and the real ones."""

import jax
import numpy as np
import pytest
import torch
import transformers
from helpers import DETECTOR, assert_matches, tiny_vits
from safetensors.torch import load_file

from sgg_jax.data.photos import read_photo
from sgg_jax.data.scenes import Scene
from sgg_jax.features import names
from sgg_jax.features.hub import download
from sgg_jax.features.loading import load_network
from sgg_jax.vision.backbones import resnet, vgg, vit

pytestmark = pytest.mark.usefixtures("only_one_device")
NAMES = ["man", "red_square", "Café table", "cat's 2 toys"]
BOTH = pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])


@pytest.fixture
def photo(real, request):
    if not real:
        return read_photo(DETECTOR / "image.png")
    request.getfixturevalue("hub")
    return read_photo(min((request.getfixturevalue("real_data") / "vg150-photos").rglob("*.jpg")))


def file_of(name, real, folder):
    if not real:
        return tiny_vits(folder)[name] / "model.safetensors"
    for other in ["config.json", *["vocab.json", "merges.txt"] * (name == "owlvit")]:
        download(name, other)
    return download(name)


def scene_of(photo):
    return Scene(
        0, *photo.size, np.float32([[20, 30, 200, 180]]), np.ones(1, int), np.empty((0, 3))
    )


def normalised(pixels, mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225)):
    return torch.tensor((np.asarray(pixels) / 255 - mean) / deviation).permute(2, 0, 1)[None]


@BOTH
@pytest.mark.slow
def test_dinov2(real, photo, tmp_path):
    file = file_of("dinov2", real, tmp_path)
    [found] = load_network(str(file), None, "float32").look(photo, scene_of(photo)).maps.values()
    model = transformers.Dinov2Model.from_pretrained(file.parent).double()
    with torch.no_grad():
        tokens = model(normalised(photo.resize((24 * model.config.patch_size,) * 2, 3)))[0][0, 1:]
    assert_matches(found.reshape(tokens.shape), tokens.numpy())


@BOTH
def test_owlvit_from_names_and_a_photo_to_boxes_and_scores(real, photo, tmp_path):
    file, scene = file_of("owlvit", real, tmp_path), scene_of(photo)
    network = load_network(str(file), None, "float32", classes=NAMES)
    maps, heads = network.look(photo, scene), network.modules["by_name"]
    tokens = jax.jit(heads.apply, static_argnames="method")
    boxes, logits = tokens(network.variables["by_name"], maps.maps, maps.sizes, method="tokens")

    model = transformers.OwlViTForObjectDetection.from_pretrained(file.parent).double()
    tokenizer = transformers.CLIPTokenizer.from_pretrained(file.parent, pad_token="!")
    prompts = [f"a photo of a {name.replace('_', ' ')}" for name in NAMES]
    texts = tokenizer(
        prompts, padding="max_length", truncation=True, max_length=16, return_tensors="pt"
    )
    side, clip = model.config.vision_config.image_size, transformers.image_utils
    pixels = normalised(photo.resize((side, side), 3), clip.OPENAI_CLIP_MEAN, clip.OPENAI_CLIP_STD)
    with torch.no_grad():
        outputs = model(pixel_values=pixels, **texts)
    assert_matches(logits, outputs.logits[0].numpy())
    centre, sides = np.split(outputs.pred_boxes[0].numpy(), 2, axis=1)
    expected = np.hstack([centre - sides / 2, centre + sides / 2]).clip(0, 1 - 1 / side)
    assert_matches(boxes / side, expected)
    found = network.detect(maps, scene, 5, by_name=True).scene
    token, label = divmod(int(outputs.logits.argmax()), len(NAMES))
    assert found.labels[found.scores.argmax()] == label + 1
    np.testing.assert_allclose(
        found.boxes[found.scores.argmax()], expected[token] * (photo.size * 2), atol=0.1
    )


def test_names_are_split_as_by_the_real_tokenizer(hub):
    files = [download("owlvit", name) for name in ("vocab.json", "merges.txt")]
    texts = [*NAMES, "T-shirt", "a  b\tc", "咖啡杯", "they're 42", "very " * 20]
    tokenizer = transformers.CLIPTokenizer.from_pretrained(files[0].parent, pad_token="!")
    expected = tokenizer(texts, padding="max_length", truncation=True, max_length=16).input_ids
    assert names.token_numbers(texts, names.read_tokenizer(*files), 16).tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("real", [True])
def test_vgg16(photo):
    network, state = load_network("vgg16", None, "float32"), load_file(download("vgg16"))
    scene, functional = scene_of(photo), torch.nn.functional
    maps, x = network.look(photo, scene), normalised(network.resizing.canvas(photo, scene).pixels)

    def layer(name, x, padding=0):
        return functional.conv2d(
            x, *(state[f"{name}.{k}"].double() for k in ("weight", "bias")), 1, padding
        ).relu()

    for index in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28):
        x = layer(
            f"features.{index}", functional.max_pool2d(x, 2) if index in (5, 10, 17, 24) else x, 1
        )
    assert_matches(maps.maps[16], x.permute(0, 2, 3, 1).numpy())
    x1, y1, x2, y2 = scene.boxes[0].astype(float) * 592 / max(photo.size) / 16 / 18 - 1
    grid = torch.tensor(np.dstack(np.meshgrid(np.linspace(x1, x2, 7), np.linspace(y1, y2, 7))))
    pooled = functional.grid_sample(x, grid[None], align_corners=True)
    expected = layer("pre_logits.fc2", layer("pre_logits.fc1", pooled))
    assert_matches(network.objects(maps, scene)[0], expected.flatten(1).numpy())


@pytest.mark.parametrize(
    "backbone",
    [
        resnet.Fpn(resnet.ResNet(4, (resnet.Stage(2, 4, 2),) * 4), 4),
        vgg.Vgg((2,) * 5),
        vit.Dinov2(vit.Tower(8, 2, 8), 8, 4),
    ],
    ids=lambda module: type(module).__name__,
)
@pytest.mark.slow
def test_a_backbone_can_be_initialised_and_differentiated_like_any_flax_module(backbone):
    images = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype(np.float32)
    inputs = (images, np.full((2, 2), 32))[: 1 + isinstance(backbone, resnet.Fpn)]
    shapes = jax.eval_shape(backbone.init, jax.random.key(0), *inputs)
    for stride, found in jax.eval_shape(backbone.apply, shapes, *inputs).items():
        assert found.shape[:3] == (2, 32 // stride, 32 // stride)
    total = jax.grad(lambda v: sum(x.sum() for x in backbone.apply(v, *inputs).values()))
    assert jax.tree.structure(jax.eval_shape(total, shapes)) == jax.tree.structure(shapes)
