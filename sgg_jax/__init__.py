"""Scene graph generation in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgg_jax.comparison.comparing import compare as compare
    from sgg_jax.config.loading import load_config as load_config
    from sgg_jax.errors import SggError as SggError
    from sgg_jax.evaluation.prediction_files import evaluate_predictions as evaluate_predictions
    from sgg_jax.features.extraction import extract_store as extract_store
    from sgg_jax.features.user_store import store_features as store_features
    from sgg_jax.formats.conversion import convert as convert
    from sgg_jax.inference.export import export as export
    from sgg_jax.inference.photos import predict_photos as predict_photos
    from sgg_jax.inference.predictor import Predictor as Predictor
    from sgg_jax.report.drawing import draw_graph as draw_graph
    from sgg_jax.report.graph_formats import as_dot as as_dot
    from sgg_jax.report.graph_formats import as_node_link as as_node_link
    from sgg_jax.report.graph_formats import as_text as as_text
    from sgg_jax.report.page import write_report as write_report
    from sgg_jax.runs.imported import import_checkpoint as import_checkpoint
    from sgg_jax.runs.loading import load_run as load_run
    from sgg_jax.runs.run import Run as Run
    from sgg_jax.training.predictor import train_predictor as train_predictor
    from sgg_jax.training.relabelling import relabel as relabel
    from sgg_jax.training.starting import train as train

# Imported on first use, so that `--help` and scoring a file do not import JAX.
_MODULES = {
    "Predictor": "inference.predictor",
    "Run": "runs.run",
    "SggError": "errors",
    "as_dot": "report.graph_formats",
    "as_node_link": "report.graph_formats",
    "as_text": "report.graph_formats",
    "compare": "comparison.comparing",
    "convert": "formats.conversion",
    "draw_graph": "report.drawing",
    "evaluate_predictions": "evaluation.prediction_files",
    "export": "inference.export",
    "extract_store": "features.extraction",
    "import_checkpoint": "runs.imported",
    "load_config": "config.loading",
    "load_run": "runs.loading",
    "predict_photos": "inference.photos",
    "relabel": "training.relabelling",
    "store_features": "features.user_store",
    "train": "training.starting",
    "train_predictor": "training.predictor",
    "write_report": "report.page",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sgg_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sgg_jax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
