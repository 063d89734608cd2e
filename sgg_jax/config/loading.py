"""The ml_collections configs that users edit: their presets, files and overrides."""

import ast
import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ml_collections import ConfigDict

from sgg_jax.config import plugins
from sgg_jax.config.checking import checked_settings, unknown_key
from sgg_jax.config.schema import OPEN_SECTIONS, Settings, as_written, flattened
from sgg_jax.data import demo
from sgg_jax.errors import SggError

Changes = Mapping[str, Any]
_DEMO = {"data": demo.NAME, "steps": 600, "validation.every": 100}
# What the uncertainty paper's models have in common, on the VGG16 detector.
_VGG = {
    "finetune": "heads",
    "sampling.flips": True,
    "sampling.max_pairs": 256,
    "sampling.max_related": 64,
    "sgdet.pairs": "overlapping",
    "sgdet.matches": 1,
    "sgdet.max_pairs": 64,
    "sgdet.max_related": 16,
    "sgdet.nms_overlap": 0.3,
}
_SOMETIMES_READ = "sgdet.", "model.roi_"  # a preset may set these for a task or for fine-tuning
_LONGEST_CHANGES = 120  # a file's name may have 255 bytes


def preset_config(
    preset: str | None, model: Changes, paper: Changes, small: Changes, vgg: Changes | None = None
) -> ConfigDict:
    """Returns the default config, changed by dotted keys.

    Args:
        preset: "paper" or None, "small", "vgg", or "demo", which is "small" cut short, on generated
            data.
        model: The changes for every preset.
        paper: The changes at full size.
        small: The changes for a model that trains in minutes on a laptop.
        vgg: Further changes to `paper`, if the model is in the uncertainty paper's table.
    """
    presets = {"paper": paper, "small": small, "demo": {**small, **_DEMO}}
    if vgg is not None:
        presets["vgg"] = {**paper, **_VGG, **vgg}
    if preset and preset not in presets:
        raise SggError(f"unknown preset {preset!r}; choose from {', '.join(presets)}")
    # Types are checked by `settings_from`, so that a part can be a name, a function or a class.
    config = ConfigDict(as_written(Settings()), type_safe=False).lock()
    for section in OPEN_SECTIONS:  # a part may add keys
        config[section].unlock()
    changes = {**model, **presets[preset or "paper"]}
    overridden(config, changes)
    _inherited(config).update({k: v for k, v in changes.items() if k.startswith(_SOMETIMES_READ)})
    _inherited(config).update({"demo": _DEMO, "vgg": _VGG}.get(preset or "paper", {}))
    return config


def fusion_config(fusion: Any, preset: str | None = None, pum: bool = False) -> ConfigDict:
    """Returns the `dist` config with another fusion: a name, a function or a Flax module."""
    return overridden(load_config("dist", preset), {"model.fusion": fusion, "pum.enabled": pum})


def overridden(config: ConfigDict, overrides: Changes) -> ConfigDict:
    """Sets dotted keys in place, and returns the config."""
    known = flattened(config.to_dict())
    for key, value in overrides.items():
        section, _, name = key.rpartition(".")
        if key not in known and section not in OPEN_SECTIONS:
            raise unknown_key(key, known)
        _inherited(config).pop(key, None)
        place = config[section] if section else config
        if section in OPEN_SECTIONS:
            place.unlock()  # a copy of a config locks them again
        place[name] = _parsed(value, known.get(key))
    return config


def overridden_where_read(config: ConfigDict, overrides: Changes) -> ConfigDict:
    """As `overridden`, but a key that the model does not read is dropped, and is no error."""
    values = flattened(overridden(config, overrides).to_dict())
    _inherited(config).update({key: values[key] for key in overrides})
    return config


def _inherited(config: ConfigDict) -> dict[str, Any]:
    """Returns the values that came with the config's file. A later change may make them unused."""
    return vars(config).setdefault("_inherited", {})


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


def load_config(name: str, preset: str | None = None) -> ConfigDict:
    """Returns the config that a file's `get_config` makes.

    Args:
        name: `FILE.py[:PRESET]`, or a shipped config's name, such as `dist:small`.
        preset: Used if `name` has none.
    """
    path, named = split_config_name(name)
    get_config, preset = plugins.load_from_file(path, "get_config"), named or preset
    with plugins.naming_users_lines():
        try:
            config = get_config(preset) if preset else get_config()
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            raise SggError(f"{path}: define it as `get_config(preset=None)`; {error}") from None
    if not isinstance(config, ConfigDict):
        raise SggError(f"{path}: get_config must return a ConfigDict")
    # A config that is not valid yet may become so with a flag. Otherwise `train` reports it.
    with contextlib.suppress(SggError):
        settings_from(config)
        _inherited(config).update(flattened(config.to_dict()))
    return config


def settings_from(config: ConfigDict) -> Settings:
    """Checks a config, and returns its settings with the defaults of its parts."""
    given, inherited = flattened(config.to_dict()), _inherited(config)
    unchanged = {key for key in inherited if given.get(key) == inherited[key]}
    return checked_settings(with_references(config), unchanged)


def with_references(config: ConfigDict) -> dict[str, Any]:
    """Returns the config as dictionaries, in which each part is named by text."""
    values = config.to_dict()
    for key in flattened(values).keys() & plugins.KEYS.values():
        section, _, name = key.partition(".")
        values[section][name] = plugins.reference_to(values[section][name])
    return values
