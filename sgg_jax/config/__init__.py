"""Configs. A config file's `get_config` starts from one of the functions here."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgg_jax.config.loading import fusion_config, load_config, overridden, preset_config

__all__ = ["fusion_config", "load_config", "overridden", "preset_config"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that code which needs only the schema does not import JAX.
    if name not in __all__:
        raise AttributeError(f"module 'sgg_jax.config' has no attribute {name!r}")
    return getattr(importlib.import_module("sgg_jax.config.loading"), name)
