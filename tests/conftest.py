import os
import signal
import tempfile
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest
from helpers import (
    OBJECTS,
    SIZES,
    random_records,
    tiny_config,
    tiny_resnet,
    tiny_vits,
    write_dataset,
    write_lines,
)
from PIL import Image, ImageDraw

import sgg_jax
from sgg_jax._internal.devices import Devices
from sgg_jax.process import tune_process

if "PYTEST_XDIST_WORKER" not in os.environ:  # workers and commands inherit the variables
    # Tests share their compiled code, and leave the user's own cache and trusted code alone.
    HOME = tempfile.TemporaryDirectory()
    os.environ["XDG_STATE_HOME"] = HOME.name
    options = {
        "jax_compilation_cache_dir": f"{HOME.name}/compiled",
        "jax_compilation_cache_max_size": -1,  # with a limit, each write reads the whole folder
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    # Most programs here run a few times, so compiling them is most of the work.
    if not os.environ.get("SGG_OPTIMISE"):
        options["jax_disable_most_optimizations"] = True
        flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
        flags.append("--xla_cpu_opt_preset=FAST_COMPILE")
        os.environ["XLA_FLAGS"] = " ".join(flags).strip()
    for name, value in options.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)
tune_process()
# Eight CPU devices stand in for eight GPUs. This must come before JAX's first use.
jax.config.update("jax_num_cpu_devices", 8)
# A shell's background job starts with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SGG_DATA"):
        pytest.skip("SGG_DATA does not name a folder of real annotations")
    return Path(os.environ["SGG_DATA"])


@pytest.fixture(scope="session")
def hub():
    from sgg_jax.features.hub import download

    try:
        download("resnet18")
    except sgg_jax.SggError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    return tiny_vits(tmp_path_factory.mktemp("hub"))


@pytest.fixture(scope="module")
def tiny_hub(tiny_models):
    """Narrow models with random weights stand in for the hub's OWL-ViT and DINOv2."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sgg_jax.features.hub.download", lambda name, file: tiny_models[name] / file)
        for module in ("models.label_tables", "runs.names"):
            patch.setattr(f"sgg_jax.{module}.NAME_WIDTH", 128)
        yield


@pytest.fixture
def compilations():
    """A list that grows whenever JAX prepares a program, even one that it finds in its cache."""
    found = []

    def note(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            found.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield found
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture(scope="session")
def one_device():
    return Devices(jax.devices()[:1])


@pytest.fixture(scope="module")
def only_one_device():
    """For a module that would otherwise compile each network for all eight."""
    first = jax.local_devices()[:1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax.local_devices", lambda: first)
        yield


@pytest.fixture(scope="session")
def one_cpu():
    """For training that must repeat bit for bit. A GPU adds up gradients in no fixed order."""
    return Devices(jax.devices("cpu")[:1])


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    sizes = {"train": 48, "val": 8, "test": 12}
    splits = {name: random_records(n, seed) for seed, (name, n) in enumerate(sizes.items())}
    return write_dataset(tmp_path_factory.mktemp("dataset"), **splits)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A dataset in which each class has a colour, and a detector that is nearly right."""
    folder, colours = tmp_path_factory.mktemp("photos"), ["red", "lime", "blue", "yellow", "white"]
    splits = {n: random_records(c, s, 3) for s, (n, c) in enumerate(SIZES.items())}
    (folder / "images").mkdir()
    for record in (record for records in splits.values() for record in records):
        image, record["file"] = Image.new("RGB", (640, 480)), f"images/{record['image_id']}.jpg"
        for box, label in zip(record["boxes"], record["labels"], strict=True):
            ImageDraw.Draw(image).rectangle(box, colours[OBJECTS.index(label)])
        image.save(folder / record["file"])
    lines = [
        {**r, "boxes": (np.array(r["boxes"]) + 1).tolist(), "scores": [0.9] * len(r["boxes"])}
        for records in splits.values()
        for r in records
    ]
    write_lines(folder / "detections.jsonl", lines)
    tiny_resnet(folder)
    return write_dataset(folder, **splits)


@pytest.fixture(scope="session")
def store(dataset, tmp_path_factory):
    return sgg_jax.extract_store(dataset, "layout", tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def run(store, tmp_path_factory, one_cpu):
    """A small PredCls run, shared by the tests that only read it."""
    return sgg_jax.train(tiny_config(store), tmp_path_factory.mktemp("run"), one_cpu)


@pytest.fixture
def command(capsys):
    """Runs a command in this process, and gives its status, output and errors."""
    from sgg_jax import cli

    def run_command(name, *flags):
        try:
            status = cli.run(name, [str(flag) for flag in flags])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run_command
