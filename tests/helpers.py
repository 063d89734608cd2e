import json
from pathlib import Path

import jax
import numpy as np

import sgg_jax
from sgg_jax.config import overridden

ROOT = Path(__file__).parent.parent
OBJECTS = ["cat", "dog", "hat", "man", "table"]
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
    return overridden(sgg_jax.load_config(name), {"data": str(store), **TINY, **(changes or {})})


def assert_trees_close(actual, expected, rtol=0.0, atol=0.0):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, equal_nan=False, err_msg=name)
