"""Scene graph generation in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgg_jax.comparison.comparing import compare
    from sgg_jax.config.loading import load_config
    from sgg_jax.errors import SggError
    from sgg_jax.evaluation.prediction_files import evaluate_predictions
    from sgg_jax.features.extraction import extract_store
    from sgg_jax.features.user_store import store_features
    from sgg_jax.formats.conversion import convert
    from sgg_jax.report.drawing import draw_graph
    from sgg_jax.report.page import write_report
    from sgg_jax.runs.imported import import_checkpoint
    from sgg_jax.runs.loading import load_run
    from sgg_jax.runs.photos import predict_photos
    from sgg_jax.runs.run import Run
    from sgg_jax.training.starting import train

__all__ = [
    "Run", "SggError", "compare", "convert", "draw_graph", "evaluate_predictions", "extract_store",
    "import_checkpoint", "load_config", "load_run", "predict_photos", "store_features", "train",
    "write_report",
]  # fmt: skip

# Loaded on first use, so that `--help` and scoring a file never wait for JAX.
_MODULES = {
    "Run": "runs.run",
    "SggError": "errors",
    "compare": "comparison.comparing",
    "convert": "formats.conversion",
    "draw_graph": "report.drawing",
    "evaluate_predictions": "evaluation.prediction_files",
    "extract_store": "features.extraction",
    "import_checkpoint": "runs.imported",
    "load_config": "config.loading",
    "load_run": "runs.loading",
    "predict_photos": "runs.photos",
    "store_features": "features.user_store",
    "train": "training.starting",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sgg_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sgg_jax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
