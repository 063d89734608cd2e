"""The trainable RoI heads against the same layers in PyTorch, and against imported checkpoints."""

import itertools

import jax
import numpy as np
import pytest
import torch
from helpers import DETECTOR, assert_matches, checkpoint_vocabulary, one_batch, under, write_dataset
from safetensors.numpy import load_file
from torch import nn

import sgg_jax
from sgg_jax.config.loading import overridden
from sgg_jax.config.schema import flattened
from sgg_jax.data.packing import Shape
from sgg_jax.data.scenes import Example, FeatureMaps, Features, FeatureSpec, Scene, ordered_pairs
from sgg_jax.interop import convnets
from sgg_jax.interop.conversion import Tensors
from sgg_jax.training.loop import Trainer
from sgg_jax.vision import roi_heads

CHANNELS, WIDTH, SIZE = 6, 10, (96, 64)
SPEC = FeatureSpec("", 1, 0, 0, directed=False, detector_logits=False)
pytestmark = pytest.mark.usefixtures("only_one_device")


def sampled(level, xs, ys):
    """Bilinear samples by PyTorch, for places inside the map."""
    grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1)
    last = torch.tensor(level.shape[:0:-1]) - 1
    options = {"align_corners": True, "padding_mode": "border"}
    return nn.functional.grid_sample(level[None], (2 * grid / last - 1)[None], **options)[0]


def aligned(level, stride, box):
    low, sides = box[:2] / stride, ((box[2:] - box[:2]) / stride).clamp(min=1)
    places = low[:, None] + sides[:, None] * (torch.arange(14) + 0.5) / 14
    return nn.functional.avg_pool2d(sampled(level, *places), 2)


def cropped(level, stride, box):
    return sampled(level, *(torch.linspace(box[n], box[n + 2], 7) / stride for n in range(2)))


def mask(box, union, of_vgg):
    cells = torch.arange(27.0)
    if of_vgg:
        x1, y1, x2, y2 = (box - union[:2].repeat(2)) * 27 / (union[2:] - union[:2]).repeat(2)
        across, down = (
            (cells + 1 - a).clamp(0, 1) * (b - cells).clamp(0, 1) for a, b in ((x1, x2), (y1, y2))
        )
        return down[:, None] * across - 0.5
    x1, y1, x2, y2 = box * 27 / torch.tensor(SIZE * 2)
    across, down = ((cells >= a.floor()) & (cells <= b.ceil()) for a, b in ((x1, x2), (y1, y2)))
    return (down[:, None] & across).float()


class Reference(nn.Module):
    """Each pair is pooled by itself, as in the references."""

    def __init__(self, of_vgg):
        super().__init__()
        self.of_vgg, half = of_vgg, CHANNELS // 2
        self.objects, self.unions = (
            nn.Sequential(nn.Linear(49 * CHANNELS, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
            for _ in "ou"
        )
        self.masks = nn.Sequential(
            nn.Conv2d(2, half, 7, 2, 3), nn.ReLU(), nn.BatchNorm2d(half), nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(half, CHANNELS, 3, 1, 1), nn.ReLU(), nn.BatchNorm2d(CHANNELS),
        )  # fmt: skip
        self.reduce = nn.Identity() if of_vgg else nn.Conv2d(2 * CHANNELS, CHANNELS, 3, 1, 1)

    def forward(self, images):
        boxes, unions, masks = [], [], []
        for levels, own in images:
            pool = cropped if self.of_vgg else aligned
            boxes += [pool(levels[4], 4, box) for box in own]  # these small boxes are on level 0
            for subject, object_ in own[ordered_pairs(len(own)).copy()]:
                union = torch.cat([subject.minimum(object_)[:2], subject.maximum(object_)[2:]])
                unions.append(torch.cat([pool(x, stride, union) for stride, x in levels.items()]))
                masks.append(torch.stack([mask(b, union, self.of_vgg) for b in (subject, object_)]))
        last = nn.Identity() if self.of_vgg else nn.ReLU()
        x = last(self.reduce(torch.stack(unions))) + self.masks(torch.stack(masks))
        return self.objects(torch.stack(boxes).flatten(1)).relu(), last(self.unions(x.flatten(1)))

    def converted(self, read):
        """Our variables, made of `read(tensor)` for each of the weights."""
        boxes, union = "box_feature_extractor.", "union_feature_extractor."
        own = union + "feature_extractor."
        names = {
            "objects.0": boxes + "fc6", "objects.2": boxes + "fc7", "masks": union + "rect_conv",
            "unions.0": own + "fc6", "unions.2": own + "fc7",
            "reduce": own + "pooler.reduce_channel.0",
        }  # fmt: skip
        if self.of_vgg:
            names = {
                "objects.0": "roi_fmap_obj.0", "objects.2": "roi_fmap_obj.3",
                "unions.0": "roi_fmap.1.0", "unions.2": "roi_fmap.1.3", "masks": "union_boxes.conv",
            }  # fmt: skip
        found = {k: read(x) for k, x in self.named_parameters()} | dict(self.named_buffers())
        state = {
            convnets.RELATION + theirs + key.removeprefix(ours): x.detach().numpy().copy()
            for (key, x), (ours, theirs) in itertools.product(found.items(), names.items())
            if key.startswith(ours)
        }
        return (convnets.vgg_heads if self.of_vgg else convnets.fpn_heads)(Tensors(state))


def drawn_images(strides):
    random, images, examples = np.random.default_rng(0), [], []
    for count in (3, 2):
        corners = random.uniform(0, 25, (count, 2))
        boxes = np.float32(np.hstack([corners, corners + random.uniform(5, 30, (count, 2))]))
        levels = {
            s: np.float32(random.normal(size=(SIZE[1] // s, SIZE[0] // s, CHANNELS)))
            for s in strides
        }
        cells = [x.reshape(-1, CHANNELS) for x in levels.values()]
        extents = np.array([x.shape[1::-1] for x in levels.values()])
        starts = np.cumsum([0, *map(len, cells)])[:-1]
        layout = starts, extents[:, 0], extents, np.outer(strides, [1, 1]), False
        scene = Scene(count, *SIZE, boxes, np.ones(count, int), np.empty((0, 3), int))
        examples.append(
            Example(scene, Features.of_maps(FeatureMaps(np.vstack(cells), *layout), count))
        )
        images.append(
            ({s: torch.tensor(x).permute(2, 0, 1) for s, x in levels.items()}, torch.tensor(boxes))
        )
    return images, one_batch(examples, Shape(3, 8, 16, 8), SPEC, classes=2)


class Undropped(roi_heads.VggHeads):
    dropout = 0.0


@pytest.mark.parametrize(("heads", "strides"), [(roi_heads.FpnHeads, (4, 8)), (Undropped, (4,))])
def test_outputs_and_gradients_match_pytorchs(heads, strides, monkeypatch):
    torch.manual_seed(0)
    reference, (images, batch) = Reference(heads is Undropped), drawn_images(strides)
    module, variables = heads(roi_dim=WIDTH), reference.converted(lambda x: x)
    monkeypatch.setattr(roi_heads, "_UNIONS_A_BLOCK", 3)
    found = jax.jit(module.apply, static_argnums=2)(variables, batch, False)
    for ours, theirs in zip(found, reference.eval()(images), strict=True):
        assert_matches(ours[: len(theirs)], theirs.detach().numpy())

    outputs = reference.train()(images)
    weights = [torch.randn(x.shape) for x in outputs]
    sum((x * w).sum() for x, w in zip(outputs, weights, strict=True)).backward()

    def loss(params):
        found, _ = module.apply({**variables, "params": params}, batch, True, mutable="averages")
        return sum((x[: len(w)] * w.numpy()).sum() for x, w in zip(found, weights, strict=True))

    gradients = jax.jit(jax.grad(loss))(variables["params"])
    jax.tree.map(assert_matches, gradients, reference.converted(lambda x: x.grad)["params"])


@pytest.mark.parametrize("task", [pytest.param("predcls", marks=pytest.mark.slow), "sgcls"])
def test_an_imported_checkpoint_starts_fine_tuning_with_the_references_outputs(
    tmp_path, monkeypatch, task
):
    golden, names = load_file(DETECTOR / "expected.safetensors"), checkpoint_vocabulary(tmp_path)
    options = {"task": task, "vocabulary": names, "fusion": "sum"}
    imported = sgg_jax.import_checkpoint(DETECTOR / "model_final.pth", tmp_path / "old", **options)
    scene = {"image_id": 0, "file": str(DETECTOR / "image.png"), "width": 500, "height": 375}
    scene |= {"boxes": golden["boxes"].tolist(), "relations": [[0, "p1", 1]]}
    scene["labels"] = [f"o{label}" for label in golden["labels"]]
    write_dataset(tmp_path, **vars(imported.vocabulary), train=[scene])
    store = sgg_jax.extract_store(tmp_path, imported.path, tmp_path)
    changes = {k: x for k, x in flattened(imported.config).items() if k.startswith("model.")}
    changes |= {"data": store, "task": task, "finetune": "heads", "init_from": imported.path}
    monkeypatch.setattr(Trainer, "run", lambda self, first: self._save(variables=first()))
    run = sgg_jax.train(overridden(sgg_jax.load_config("sum"), changes), tmp_path / "new")

    assert run.step == 0 and "reduce" in run.params["roi_head"]
    before, after, expected = imported.scores(scene), run.scores(scene), under(golden, f"{task}.")
    assert_matches(after.predicate_scores, before.predicate_scores)
    assert after.labels.tolist() == expected["labels"].tolist()
    order = np.lexsort(expected["pairs"].T[::-1])
    assert_matches(after.predicate_scores, expected["predicate_probabilities"][order])
