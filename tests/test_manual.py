"""The manual's commands, examples and links."""

import re
import shlex
import shutil
from argparse import ArgumentParser
from pathlib import Path

import pytest
from helpers import ROOT, TINY, read_lines
from PIL import Image

import sgg_jax
from sgg_jax.config.loading import settings_from

pytestmark = pytest.mark.usefixtures("only_one_device")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def commands(page):
    """Each command's name and flags, with the optional ones."""
    text = re.sub(r"\[:PRESET\]|\\\n| \.\.\.|[][]", "", page.read_text())
    pattern = r"^    .*?(?:python (?:data_prep/)?(\w+)\.py|sgg ([\w-]+))( .*)"
    return [
        (script or name, shlex.split(flags, comments=True))
        for script, name, flags in re.findall(pattern, text, re.MULTILINE)
    ]


@pytest.mark.slow
def test_the_readmes_commands(command, dataset, request):
    Path("DATASET").symlink_to(dataset)
    Path("configs").symlink_to(ROOT / "configs")
    Image.open(ROOT / "docs/example.png").crop((0, 0, 660, 430)).convert("RGB").save("photo.jpg")
    tiny = [f"--config.{key}={value}" for key, value in TINY.items()]
    quicker = {
        "extract": ["--extractor=layout"],
        "train": tiny,
        "compare": [*tiny, "--seeds=0", "--samples=1", "--jobs=1"],
    }
    _, *training, predicting, own_method = commands(ROOT / "README.md")
    assert (ROOT / own_method[1][-1].removesuffix(":demo")).exists()  # the tutorial's test runs it
    for name, flags in training:
        status, _, errors = command(name, *flags, *quicker.get(name, ()))
        assert status == 0, errors
    assert "best:small" in Path("comparison/comparison.md").read_text()
    request.getfixturevalue("hub")
    assert command(predicting[0], *predicting[1])[0] == 0
    assert read_lines(Path("graphs/graphs.jsonl"))[0]["width"] == 660


def test_every_command_has_the_flags_that_the_manual_gives_it(command, monkeypatch):
    class Parsed(Exception):
        pass

    def stopping(parse):
        def parse_and_stop(*arguments):
            raise Parsed(parse(*arguments))

        return parse_and_stop

    for method in ("parse_args", "parse_intermixed_args"):
        monkeypatch.setattr(ArgumentParser, method, stopping(getattr(ArgumentParser, method)))
    found = [one for page in PAGES for one in commands(page)]
    assert len(found) > 25
    for name, flags in found:
        with pytest.raises(Parsed):
            pytest.fail(str(command(name, *flags)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    for name in re.findall(r"`(test_\w+)`", page.read_text()):
        assert f"def {name}(" in tests
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_tutorial_shows_the_examples_code_and_its_commands_work(command, store):
    file = shutil.copy(ROOT / "examples/my_method.py", ".")
    *shown, function = examples("own-method.md")[:6]
    assert len(shown) == 5 and all(code in Path(file).read_text() for code in shown)
    Path("strongest.py").write_text(function)
    assert settings_from(sgg_jax.load_config("strongest.py")).model.fusion.endswith(":strongest")
    tiny = [f"--config.{key}={value}" for key, value in (TINY | {"data": store}).items()]
    tiny.remove("--config.model.embed_dim=6")
    quicker = {"train": tiny, "compare": [*tiny, "--seeds=0", "--samples=1", "--jobs=1"]}
    for name, flags in commands(ROOT / "docs/own-method.md")[:3]:
        status, _, errors = command(name, *flags, *quicker.get(name, ()))
        assert status == 0, errors
    assert "my_method:demo" in Path("comparison/comparison.md").read_text()


@pytest.mark.slow
def test_the_comparison():
    exec(*examples("evaluating.md"), names := {})
    assert names["adjusted"].gain_over(names["plain"], "mR@100").low > 0
    assert Path("comparison/comparison.html").exists()


@pytest.mark.slow
def test_the_python_example():
    exec(*examples("python.md"), names := {})
    frequency = sgg_jax.train(sgg_jax.load_config("freq:demo"), "freq").evaluate("val")
    assert names["run"].evaluate("val", effect="none").metrics["R@50"] > frequency.metrics["R@50"]
