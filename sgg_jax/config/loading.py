"""The ml_collections configs that users edit: their shared base, presets, files and overrides."""

import ast
import contextlib
import difflib
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from ml_collections import ConfigDict

from sgg_jax.config import plugins, recipes
from sgg_jax.config.recipes import Changes
from sgg_jax.config.schema import Settings, checked, flattened
from sgg_jax.data import demo
from sgg_jax.errors import SggError
from sgg_jax.models.compatibility import ignored_settings
from sgg_jax.models.encoders.registry import ENCODERS

PRESETS = "paper", "small", "demo"
_LONGEST_CHANGES = 120  # a file's name may have 255 bytes


def _defaults(preset: str | None) -> ConfigDict:
    if preset and preset not in PRESETS:
        raise SggError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    settings = Settings(data=demo.NAME) if preset == "demo" else Settings()
    # Types are checked by `settings_from`, so that a fusion can be a name or a function.
    return ConfigDict(msgspec.to_builtins(settings), type_safe=False).lock()


def _config(preset: str | None, model: Changes, published: Changes, small: Changes) -> ConfigDict:
    """A locked config, in which a mistyped key is an error."""
    if preset in (None, "", "paper"):
        return overridden(_defaults(preset), model | published)
    changes = recipes.SMALL | small | (recipes.DEMO if preset == "demo" else {})
    ignored = dict(ignored_settings(settings_from(overridden(_defaults(preset), changes | model))))
    kept = {key: value for key, value in changes.items() if key not in ignored}
    return overridden(_defaults(preset), kept | model)


def fusion_config(fusion: Any, preset: str | None = None, pum: bool = False) -> ConfigDict:
    """Causal Motifs with a fusion, by name or as a function, evaluated with TDE."""
    config = _config(preset, {"effect": "tde", "pum.enabled": pum}, {}, {})
    return overridden(config, {"model.fusion": fusion})


def encoder_config(
    encoder: str, preset: str | None = None, pum: bool = False, reinforced: bool = False
) -> ConfigDict:
    """An encoder as it was published: under its own head, or else the causal one with SUM."""
    head = "causal" if ENCODERS[encoder].own_head is None else "own"
    model = {"model.encoder": encoder, "model.head": head, "pum.enabled": pum}
    config = _config(preset, model, recipes.PUBLISHED[encoder], recipes.SMALL_BY_ENCODER[encoder])
    return overridden(config, recipes.REINFORCEMENT[preset or "paper"] if reinforced else {})


def best_config(preset: str | None = None) -> ConfigDict:
    """The recipe that we recommend. `:small` is the one that was tuned."""
    changes = recipes.BEST | ({} if preset in ("small", "demo") else recipes.BEST_AT_FULL_SIZE)
    return overridden(_defaults(preset), changes | (recipes.DEMO if preset == "demo" else {}))


def frequency_config(preset: str | None = None) -> ConfigDict:
    """FREQ, which has no widths and no schedule; a preset chooses only its data."""
    return overridden(_defaults(preset), {"model.head": "frequency"})


def overridden(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets dotted keys in place, and returns the config."""
    known = flattened(config.to_dict())
    for key in overrides:
        if key not in known:
            by_last_name = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
            close = by_last_name or difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else "docs/configs.md lists them all"
            raise SggError(f"unknown config key {key!r}; {hint}")
    config.update_from_flattened_dict({k: _parsed(v, known[k]) for k, v in overrides.items()})
    return config


def _parsed(value: Any, current: Any) -> Any:
    """Text for a key that is not text, as from a command line, is read as Python spells it."""
    if isinstance(value, str) and (value == "None" or not isinstance(current, str | None)):
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(value)
    return value


def _shipped_configs() -> Path:
    package = Path(__file__).parent.parent
    # A wheel has them inside the package, and a checkout beside it.
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def split_config_name(name: str) -> tuple[Path, str | None]:
    """The file and the preset of `FILE.py[:PRESET]`, or of `NAME[:PRESET]` for a shipped config."""
    file, _, preset = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    file, preset = (file, preset) if file else (name, "")
    if file.endswith(".py"):
        return Path(file).expanduser(), preset or None
    shipped = {path.stem: path for path in sorted(_shipped_configs().glob("*.py"))}
    if file not in shipped:
        raise SggError(f"unknown config {file!r}; give a .py file or one of {', '.join(shipped)}")
    return shipped[file], preset or None


def run_name(name: str, settings: Settings, changes: Sequence[str] = ()) -> str:
    """CONFIG-PRESET-TASK-SEED, with any changes after the preset."""
    file, preset = split_config_name(name)
    listed = [quote(change, safe="=") for change in changes]
    if sum(map(len, listed)) > _LONGEST_CHANGES:
        listed = [hashlib.sha256("+".join(changes).encode()).hexdigest()[:12]]
    return "-".join([file.stem, preset or "paper", *listed, settings.task, str(settings.seed)])


def load_config(name: str) -> ConfigDict:
    """Calls `get_config` in `FILE.py[:PRESET]`, or in a shipped config such as `dist:small`."""
    path, preset = split_config_name(name)
    get_config = plugins.load_from_file(path, "get_config")
    try:
        config = get_config(preset) if preset else get_config()
    except Exception as error:
        raise plugins.user_code_error(error, path) from error
    if not isinstance(config, ConfigDict):
        raise SggError(f"{path}: get_config must return a ConfigDict")
    return config


def settings_from(config: ConfigDict) -> Settings:
    """Checks every key, type and range. Text, as from a command line, becomes the key's type."""
    values = config.to_dict()
    if "fusion" in values.get("model", {}):
        values["model"]["fusion"] = plugins.reference_to(values["model"]["fusion"])
    return checked(values, Settings)
