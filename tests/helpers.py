import functools
import itertools
import json
import os
import shutil
from pathlib import Path

import h5py
import jax
import numpy as np
from safetensors.numpy import load_file, save_file

import sgg_jax
from sgg_jax.config.loading import overridden, settings_from, with_references
from sgg_jax.config.schema import LossSettings, Settings, SgdetSettings, checked
from sgg_jax.data.batch import Item, pack
from sgg_jax.data.packing import Shape
from sgg_jax.data.pairs import candidate_pairs, every_scene
from sgg_jax.data.scenes import Example, Features, FeatureSpec, Scene
from sgg_jax.data.store.arrays import checksum
from sgg_jax.data.store.opening import open_store
from sgg_jax.losses.cross_entropy import cross_entropy
from sgg_jax.losses.supervised import supervised_loss
from sgg_jax.models.assembly import Parts
from sgg_jax.models.interface import DataInfo
from sgg_jax.models.variables import initial_variables
from sgg_jax.training.batches import TrainingBatches
from sgg_jax.training.monitor import Monitor
from sgg_jax.training.objective import supervised
from sgg_jax.training.sides import flips_for
from sgg_jax.training.starting import data_info

ROOT = Path(__file__).parent.parent
GOLDEN = Path(os.environ.get("SGG_GOLDEN") or ROOT / "tests/parity/golden")
# Another set of reference outputs may have only the models.
DETECTOR, VGG_DETECTOR = (
    (GOLDEN if (GOLDEN / name).is_dir() else ROOT / "tests/parity/golden") / name
    for name in ("detector", "vgg-detector")
)
SHIPPED = sorted(path.stem for path in (ROOT / "configs").glob("*.py"))
OBJECTS = ["cat", "dog", "hat", "man", "table"]
SIZES = {"train": 8, "val": 2, "test": 3}  # of the dataset with photos
PREDICATES = ["above", "left of", "near"]


def random_records(count, seed, fewest=2, most=7):
    """Scenes whose predicates follow from their boxes."""
    random, records = np.random.default_rng(seed), []
    for index in range(count):
        objects = int(random.integers(fewest, most + 1))
        corners = random.integers(0, 300, (objects, 2))
        boxes = np.hstack([corners, corners + random.integers(20, 180, (objects, 2))])
        relations = []
        for _ in range(objects if objects > 1 else 0):
            a, b = random.choice(objects, 2, replace=False).tolist()
            dx, dy = corners[b] - corners[a]
            relations.append([a, "above" if dy > 40 else "left of" if dx > 40 else "near", b])
        records.append({
            "image_id": 1000 * seed + index, "width": 640, "height": 480, "boxes": boxes.tolist(),
            "labels": random.choice(OBJECTS, objects).tolist(), "relations": relations,
        })  # fmt: skip
    return records


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_dataset(folder, objects=OBJECTS, predicates=PREDICATES, **splits):
    folder.mkdir(exist_ok=True)
    (folder / "vocabulary.json").write_text(
        json.dumps({"objects": objects, "predicates": predicates})
    )
    for name, records in splits.items():
        write_lines(folder / f"{name}.jsonl", records)
    return folder


TINY = {
    "steps": 20, "batch_size": 8, "validation.every": 10, "optimizer.warmup_steps": 2,
    "optimizer.rate_per_image": 1e-3, "model.hidden_dim": 8, "model.pair_dim": 16,
    "model.embed_dim": 6, "optimizer.schedule": "plateau",
}  # fmt: skip


def tiny_config(store, changes=None, name="dist:small"):
    config = overridden(sgg_jax.load_config(name), {"data": str(store), **(changes or {})})
    parts = Parts(checked(with_references(config), Settings))
    read = {*(f"model.{name}" for name in parts.options("model")[0]), "steps", "batch_size"}
    tiny = {k: v for k, v in TINY.items() if k in read or (parts.learns and "model." not in k)}
    return overridden(config, tiny | (changes or {}))


def new_model(config):
    """The config's model and its first variables."""
    settings = settings_from(config)
    model = Parts(settings).model(data_info(settings, open_store(settings.data)["train"]))
    return model, initial_variables(model, seed=0)


def objective_of(config, model, split):
    settings = settings_from(config)
    return supervised(Parts(settings), model, flips_for(settings, split))


def data_with(task, **rules):
    """For a function that reads only the task and its rules."""
    return DataInfo(None, None, task, sgdet=SgdetSettings(**rules))


def training_batches(split, settings, devices, rewarded=False):
    return TrainingBatches(split, settings, every_scene, devices, rewarded)


def one_batch(examples, shape, spec, classes):
    items = [Item(0, example, candidate_pairs(example.scene)) for example in examples]
    return jax.tree.map(lambda x: jax.device_put(x[0]), pack([items], shape, spec, classes))


def first_batch(store, count):
    """The first test scenes, and their batch with padding."""
    split = open_store(store)["test"]
    examples, shape = (
        [split[i] for i in range(count)],
        Shape(count + 1, 8 * count, 44 * count, 44 * count),
    )
    return examples, one_batch(examples, shape, split.spec, len(OBJECTS) + 1)


def packed_scenes(sizes, rows):
    """A batch of blank scenes with these numbers of objects."""
    examples = [
        Example(
            Scene(index, 9, 9, np.zeros((n, 4)), np.ones(n), np.empty((0, 3))),
            Features(np.zeros((n, 1)), np.zeros((n * (n - 1), 1))),
        )
        for index, n in enumerate(sizes)
    ]
    spec = FeatureSpec("blank", 1, 1, 1, directed=True, detector_logits=False)
    return one_batch(examples, Shape(len(sizes), rows, 256, 256), spec, classes=2)


def after_step(monkeypatch, number, action):
    add = Monitor.add

    def watched(self, step, scalars):
        add(self, step, action(scalars) or scalars if step == number else scalars)

    monkeypatch.setattr(Monitor, "add", watched)


def assert_matches(actual, expected):
    """Within 1e-4, absolute or relative."""
    assert np.shape(actual) == np.shape(expected)
    error = np.abs(np.asarray(actual) - expected) / np.maximum(np.abs(expected), 1)
    assert error.max() <= 1e-4


def under(tensors, prefix):
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def tiny_resnet(folder, seed=0):
    """Random weights in timm's layout, with one block a stage."""
    random, state = np.random.default_rng(seed), {}

    def layer(conv, norm, *shape):
        state[f"{conv}.weight"] = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        for key in ("weight", "bias", "running_mean", "running_var"):
            state[f"{norm}.{key}"] = random.uniform(0.5, 1, shape[0])

    layer("conv1", "bn1", 4, 3, 7, 7)
    for stage, number in itertools.product(range(1, 5), (1, 2)):
        layer(f"layer{stage}.0.conv{number}", f"layer{stage}.0.bn{number}", 4, 4, 3, 3)
    save_file({k: np.float32(v) for k, v in state.items()}, folder / "resnet.safetensors")
    return folder / "resnet.safetensors"


def tiny_vits(folder):
    """Writes a narrow OWL-ViT and DINOv2 as on the hub, and returns their folders by name."""
    import torch
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    torch.manual_seed(0)
    letters = sorted(ByteLevel.alphabet())
    words = [
        *letters,
        *(f"{x}</w>" for x in letters),
        "ph",
        "pho",
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    tower = {
        "hidden_size": 128,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    text = {
        **tower,
        "vocab_size": len(words),
        "bos_token_id": len(words) - 2,
        "eos_token_id": len(words) - 1,
    }
    owl = transformers.OwlViTConfig(
        text_config=text,
        vision_config={**tower, "image_size": 48, "patch_size": 8},
        projection_dim=128,
    )
    dino = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=1, image_size=20, patch_size=4
    )
    models = {
        "owlvit": transformers.OwlViTForObjectDetection(owl),
        "dinov2": transformers.Dinov2Model(dino),
    }
    for name, model in models.items():
        with torch.no_grad():
            for key, weight in model.named_parameters():
                weight.normal_(float("norm" in key and "weight" in key), 0.05)
        model.save_pretrained(folder / name)
    (folder / "owlvit/vocab.json").write_text(json.dumps({x: n for n, x in enumerate(words)}))
    (folder / "owlvit/merges.txt").write_text("#version: 0.2\np h\nph o\n")
    return {name: folder / name for name in models}


def checkpoint_vocabulary(folder):
    """Names for the classes of the reference detector's checkpoint."""
    expected = load_file(DETECTOR / "expected.safetensors")
    objects = [f"o{n}" for n in range(1, expected["detector.logits"].shape[1])]
    predicates = [f"p{n}" for n in range(1, expected["predcls.predicate_probabilities"].shape[1])]
    return write_dataset(folder, objects, predicates) / "vocabulary.json"


def assert_trees_close(actual, expected, rtol=0.0, atol=0.0):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, equal_nan=False, err_msg=name)


def saved_steps(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir())


def edited_store(store, copy, edit):
    """A copy of a store of layout features, as if `edit` had been part of its extraction."""
    with h5py.File(shutil.copy(store, copy), "r+") as file:
        edit(file)
        for split, key in itertools.product(("train", "val", "test"), ("roi", "union")):
            counts = np.diff(file[split]["object_offsets"])
            ends = np.cumsum(counts * (counts - 1) if key == "union" else counts)
            sums = map(checksum, np.split(file[split][key][:], ends[:-1]))
            file[split]["checksums"][key][:] = np.fromiter(sums, np.uint64)
    return copy


total_loss = functools.partial(supervised_loss, LossSettings(), cross_entropy)
