"""The notebook runs from top to bottom, and shows what it says."""

import re

import nbformat
import pytest
from helpers import ROOT
from nbclient import NotebookClient


@pytest.mark.slow
def test_the_tour(tmp_path, monkeypatch):
    # It trains for long enough that optimised code pays.
    for name in ("JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    notebook = nbformat.read(ROOT / "notebooks/tour.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.get("data", {}) for output in outputs]
    assert sum("image/png" in data for data in shown) == 5
    assert any("treescope" in data.get("text/html", "") for data in shown)
    printed = "".join(output.get("text", "") for output in outputs)
    recalls = dict(re.findall(r"^(.+?) +R@50 +([\d.]+)", printed, re.MULTILINE))
    assert len(recalls) == 6
    assert min(float(recalls[name]) for name in ("loudest", "SUM", "trained further")) > 75
    assert float(recalls["SUM with TDE"]) < float(recalls["SUM"])
