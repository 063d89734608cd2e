"""Finds the parts that a config names, and gives each one its settings.

A built-in name is short for a reference, so our parts and users' parts are treated alike.
"""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn

from sgg_jax.config import plugins
from sgg_jax.config.options import Option, accepted, declared_options, is_plain, takes
from sgg_jax.config.schema import Effect, Settings, flattened
from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.fusion import FUSIONS
from sgg_jax.models.interface import DataInfo
from sgg_jax.models.model import RelationModel

BUILT_IN = {
    "roi_head": {
        "plain": "vision.roi_heads:RoiHeads",
        "fpn": "vision.roi_heads:FpnHeads",
        "vgg": "vision.roi_heads:VggHeads",
    },
    "encoder": {
        "motifs": "models.encoders.motifs:Motifs",
        "smn": "models.encoders.smn:Smn",
        "vctree": "models.encoders.vctree:VcTree",
        "transformer": "models.encoders.transformer:Transformer",
        "vtranse": "models.encoders.vtranse:VTransE",
        "imp": "models.encoders.imp:Imp",
        "kern": "models.encoders.kern:Kern",
        "rescagcn": "models.encoders.rescagcn:ResCagcn",
        "penet": "methods.penet:PeNet",
    },
    "head": {
        "causal": "models.heads.causal:CausalHead",
        "mlp": "models.heads.mlp:MlpHead",
        "frequency": "models.heads.frequency:FrequencyHead",
    },
    "classifier": {"linear": "models.layers:Linear", "prototypes": "methods.penet:Prototypes"},
    "fusion": {name: f"fusion:{function.__name__}" for name, function in FUSIONS.items()},
    "loss": {
        "cross_entropy": "losses.cross_entropy:cross_entropy",
        "focal": "losses.reweighted:focal",
        "class_balanced": "losses.reweighted:class_balanced",
    },
    "sampler": {"every_scene": "data.pairs:every_scene", "bilevel": "data.resampling:bilevel"},
}
_MODULES = "encoder", "head", "classifier", "roi_head"
_FUSION_KEYS = {"factor": "merge_factor", "blocks": "merge_blocks"}  # for those keyword arguments

# Given a plug-in's kind and reference, raises if it may not run. It may return a copy to run.
Locate = Callable[[str, str], Path | None]


class Parts:
    """The parts of one config. Each part's code is loaded when it is first needed."""

    def __init__(self, settings: Settings, locate: Locate = lambda *_: None) -> None:
        self.settings, self.locate = settings, locate
        self._found: dict[str, Any] = {}

    def __getitem__(self, kind: str) -> Any:
        """Returns the class or the function of that kind."""
        if kind not in self._found:
            self._found[kind] = self._find(kind, flattened(self.settings)[plugins.KEYS[kind]])
        return self._found[kind]

    def _find(self, kind: str, name: str) -> Any:
        if kind == "encoder" and hasattr(self["head"], "own_encoder"):
            return self["head"].own_encoder
        if (kind, name) == ("classifier", "own"):
            return getattr(self["head"], "own_classifier", None) or self._find(kind, "linear")
        if (kind, name) == ("roi_head", "own"):  # training puts the backbone's in its place
            return self._named(kind, "plain")
        if (kind, name) == ("head", "own"):
            encoder = self._named("encoder", self.settings.model.encoder)
            if not hasattr(encoder, "own_head"):
                raise SggError(
                    f"{self.settings.model.encoder} has no head of its own; set model.head to "
                    "'causal' or 'mlp'"
                )
            return encoder.own_head
        return self._named(kind, name)

    def _named(self, kind: str, name: str) -> Any:
        if name in BUILT_IN[kind]:
            return plugins.resolve(f"sgg_jax.{BUILT_IN[kind][name]}")
        if ":" not in name:
            names = ", ".join([*BUILT_IN[kind], *["own"] * (kind in _MODULES[1:])])
            raise SggError(
                f"unknown {kind} {name!r}; choose from {names}, or name your own as FILE.py:NAME "
                "or MODULE:NAME"
            )
        part = plugins.resolve(name, self.locate(kind, name))
        is_module = isinstance(part, type) and issubclass(part, nn.Module)
        is_function = callable(part) and not isinstance(part, type | nn.Module)
        if kind in _MODULES and not is_module:
            raise SggError(f"the {kind} {name!r} must be a subclass of flax.linen.Module")
        if kind not in _MODULES and not (is_function or (is_module and kind == "fusion")):
            raise SggError(f"the {kind} {name!r} must be a function")
        return part

    @property
    def _modules(self) -> tuple[str, ...]:
        return _MODULES if self.settings.finetune == "heads" else _MODULES[:-1]

    @property
    def learns(self) -> bool:
        return getattr(self["head"], "learns", True)

    @property
    def fuses(self) -> bool:
        return takes(self["head"], "fusion")

    @property
    def has_effects(self) -> bool:
        return takes(self["head"].__call__, "effect")

    @property
    def explores(self) -> bool:
        """Whether the encoder makes random choices that reinforcement can train."""
        return getattr(self["encoder"], "explores", False)

    def check_effect(self, effect: Effect) -> None:
        if effect.kind != "none" and not self.has_effects:
            raise SggError(
                f"the effect {effect.kind!r} needs the causal head, which this model lacks"
            )

    def described(self, section: str) -> str:
        """Names the parts that a section of the config sets up, for a message."""
        if section != "model":
            return getattr(self.settings, section).name
        model = self.settings.model
        words = f"{model.encoder} with the {model.head} head in {self.settings.task}"
        return words + f" and the fusion {model.fusion!r}" * self.fuses

    def described_options(self, kind: str) -> str:
        return "".join(f", {name} = {value!r}" for name, value in self._values(kind).items())

    def options(self, section: str) -> tuple[list[str], dict[str, Any]]:
        """Returns the names of the settings that a section's parts read, and the values to store.

        A setting that is not given, and whose default differs between parts, has no value to store.
        """
        kinds = {"loss": ["loss"], "sampling": ["sampler"]}.get(section)
        unused = self._unused_options() if section == "model" else {}
        values: dict[str, list[Any]] = {}
        for kind in kinds or [*self._modules, *["fusion"] * self.fuses]:
            for name, value in self._values(kind).items():
                if name not in unused.get(kind, ()):
                    values.setdefault(name, []).append(value)
        agreed = {name: found[0] for name, found in values.items() if len(set(found)) == 1}
        return list(values), {name: value for name, value in agreed.items() if is_plain(value)}

    def _unused_options(self) -> dict[str, Any]:
        """Builds the modules for stand-in data, which also lets each one check its settings."""
        spec = FeatureSpec("", 1, 1, 1, directed=True, detector_logits=False)
        labels = self.settings.model.labels == "detector"
        data = DataInfo(
            Vocabulary(("a",), ("b",)), spec, self.settings.task, detector_labels=labels
        )
        return {k: getattr(self.built(k, data), "unused_settings", ()) for k in self._modules}

    def _declared(self, kind: str) -> dict[str, Option]:
        renamed = _FUSION_KEYS if kind == "fusion" and not inspect.isclass(self[kind]) else {}
        return {renamed.get(name, name): one for name, one in declared_options(self[kind]).items()}

    def _values(self, kind: str) -> dict[str, Any]:
        name = plugins.KEYS[kind].partition(".")[0]
        section = getattr(self.settings, name)
        given = section.options | {key: getattr(section, key) for key in section.__struct_fields__}
        declared = self._declared(kind).items()
        return {key: option.value(f"{name}.{key}", given.get(key)) for key, option in declared}

    def built(self, kind: str, data: DataInfo) -> Any:
        """Returns a module with its fields filled in, or a function with its settings bound."""
        part, declared = self[kind], self._declared(kind)
        supplied = {"data": data, "precision": self.settings.model.precision}
        if kind == "head" and self.fuses:
            supplied["fusion"] = self.built("fusion", data)
        arguments = {declared[key].argument: value for key, value in self._values(kind).items()}
        arguments |= accepted(part, supplied)
        with plugins.naming_users_lines():
            return part(**arguments) if isinstance(part, type) else partial(part, **arguments)

    def model(self, data: DataInfo) -> RelationModel:
        encoder, head, classifier, *roi_head = (self.built(kind, data) for kind in self._modules)
        pum, precision = self.settings.pum, self.settings.model.precision
        return RelationModel(data, encoder, head, classifier, pum, precision, *roi_head)
