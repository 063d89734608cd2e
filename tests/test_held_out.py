"""A run is never scored on what it trained on, or as finished when it is not."""

import json
import os
import shutil
import signal

import pytest
from helpers import (
    OBJECTS,
    ROOT,
    after_step,
    assert_trees_close,
    random_records,
    read_lines,
    saved_steps,
    tiny_config,
    write_dataset,
)

import sgg_jax
from sgg_jax import SggError

pytestmark = pytest.mark.usefixtures("only_one_device")


def store_of(folder, objects=OBJECTS, **splits):
    return sgg_jax.extract_store(
        write_dataset(folder, objects, **splits), "layout", folder, overwrite=True
    )


def backwards(scene):
    last = len(scene["boxes"]) - 1
    relations = [[last - s, p, last - o] for s, p, o in scene["relations"]]
    return scene | {k: scene[k][::-1] for k in ("boxes", "labels")} | {"relations": relations}


DISGUISES = {
    "as it is": lambda scene: scene,
    "under another id": lambda scene: scene | {"image_id": f"copy of {scene['image_id']}"},
    "in another order": lambda scene: backwards(scene) | {"image_id": -1},
    "at twice the size": lambda scene: (
        scene
        | {"width": 1280, "height": 960, "boxes": [[2 * x for x in b] for b in scene["boxes"]]}
    ),
    "with other relations and one more box": lambda scene: (
        scene
        | {"boxes": [*scene["boxes"], [1, 1, 9, 9]], "labels": [*scene["labels"], "hat"]}
        | {"relations": [[1, "near", 0]]}
    ),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_training_scene_is_refused_in_any_store_and_at_extraction(
    run, dataset, tmp_path, disguise
):
    train, test = (read_lines(dataset / f"{name}.jsonl") for name in ("train", "test"))
    leaky = [*test, DISGUISES[disguise](train[7])]
    store = store_of(tmp_path / "a", ["zebra", *OBJECTS[::-1]], test=leaky)
    with pytest.raises(SggError, match=r"test split: 1 of its scenes .* trained on"):
        run.evaluate(data=store)
    with pytest.raises(SggError, match=r"test split: 1 of its scenes .* trained on"):
        sgg_jax.compare([run.path], tmp_path, data=store)
    with pytest.raises(SggError, match=r"val split: 1 of its scenes .* the train split"):
        store_of(tmp_path / "b", train=train, val=leaky)


def test_unrelated_scenes_with_the_same_ids_and_the_training_split_itself_are_scored(run, tmp_path):
    others = [scene | {"image_id": n} for n, scene in enumerate(random_records(48, 9))]
    assert run.evaluate(data=store_of(tmp_path, test=others)).images == 48
    assert run.evaluate("train").images == 48


def test_scenes_drawn_from_a_few_templates_are_told_apart_by_their_ids(tmp_path):
    scenes = [scene | {"image_id": n} for n, scene in enumerate(random_records(3, 0) * 4)]
    assert store_of(tmp_path, train=scenes[:9], test=scenes[9:]).exists()
    with pytest.raises(SggError, match="1 of its scenes"):
        store_of(tmp_path, train=scenes[:9], test=scenes[8:])


def test_a_store_extracted_again_with_another_split_is_refused(tmp_path):
    first, second = random_records(9, 0), random_records(9, 1)
    store = store_of(tmp_path, train=first, test=second)
    sgg_jax.train(tiny_config(store, name="freq:small"), tmp_path / "run")
    store_of(tmp_path, train=second, test=first)
    with pytest.raises(SggError, match="9 of its scenes"):
        sgg_jax.load_run(tmp_path / "run").evaluate()


def test_a_run_of_an_earlier_release_is_checked_through_its_store(tmp_path, monkeypatch, command):
    shutil.unpack_archive(ROOT / "tests/released/version-4.tar.gz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    classes = json.loads((tmp_path / "dataset/vocabulary.json").read_text())
    write_dataset(tmp_path / "leaky", **classes, test=read_lines(tmp_path / "dataset/train.jsonl"))
    leaky = sgg_jax.extract_store("leaky", "layout", "leaky.h5")
    with pytest.raises(SggError, match="pass --trust-code"):
        sgg_jax.load_run("run")
    run = sgg_jax.load_run("run", trust_code=True)
    with pytest.raises(SggError, match="trained on, so its scores would be too high"):
        run.evaluate(data=leaky)
    shutil.copy(leaky, "store.h5")
    with pytest.raises(SggError, match="its store has changed or moved"):
        run.evaluate()


def test_an_unfinished_run_is_scored_only_on_request_and_with_its_adjustment(
    store, tmp_path, monkeypatch, command
):
    config = tiny_config(store, {"adjustment.enabled": True, "seed": 2})  # whose choice is not 0
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, 1, lambda _: os.kill(os.getpid(), signal.SIGINT))
        sgg_jax.train(config, tmp_path / "run")
    flags = "--workdir", tmp_path / "run", "--json", tmp_path / "out.json"
    status, output, errors = command("evaluate", *flags)
    assert (status, output) == (1, "") and "is unfinished, at step 1" in errors
    assert "unfinished_at 1" in command("evaluate", *flags, "--unfinished")[1]
    run, result = sgg_jax.load_run(tmp_path / "run"), json.loads(flags[-1].read_text())
    assert run.adjustment is None
    assert result["adjustment"] == run.adjusted("auto").adjustment > 0


def test_a_validation_that_runs_out_of_memory_loses_no_step(
    run, store, tmp_path, one_cpu, monkeypatch
):
    def too_large(*_, **__):
        import jax.numpy as jnp

        return jnp.ones(1 << 50).block_until_ready()

    with monkeypatch.context() as patch, pytest.raises(SggError, match=r"out of memory.*are kept"):
        patch.setattr("sgg_jax.evaluation.splits.Evaluator.evaluate", too_large)
        sgg_jax.train(tiny_config(store), tmp_path, one_cpu)
    assert saved_steps(tmp_path) == [10]
    resumed = sgg_jax.train(tiny_config(store), tmp_path, one_cpu)
    assert_trees_close(resumed.variables, run.variables)
    progress = [(path / "checkpoints/10/progress/validated.json") for path in (tmp_path, run.path)]
    assert progress[0].read_text() == progress[1].read_text()


def test_a_run_cannot_be_resumed_with_fewer_steps_than_it_has_done(run, store, tmp_path):
    with pytest.raises(SggError, match="it has done 20 steps"):
        sgg_jax.train(
            tiny_config(store, {"steps": 10}), shutil.copytree(run.path, tmp_path / "run")
        )
