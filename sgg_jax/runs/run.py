"""A trained model, loaded from its run folder."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flax.linen as nn
import msgspec

from sgg_jax import references
from sgg_jax.data.scenes import Example, FeatureSpec
from sgg_jax.data.sources import open_store
from sgg_jax.data.statistics import Statistics
from sgg_jax.data.store import Store
from sgg_jax.data.translation import Renumbering, TranslatedSplit
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.devices import Devices
from sgg_jax.errors import SggError, located
from sgg_jax.evaluation.inference import Predictor, Reading, to_graph
from sgg_jax.evaluation.metrics import Evaluation
from sgg_jax.evaluation.splits import evaluate_split
from sgg_jax.evaluation.zero_shot import ZeroShot
from sgg_jax.features.extraction import example_from
from sgg_jax.files import open_file, written_whole
from sgg_jax.models.building import Variables, build_model, variable_shapes
from sgg_jax.models.compatibility import check_effect
from sgg_jax.models.layers import AVERAGES
from sgg_jax.runs.checkpoints import Checkpoints
from sgg_jax.runs.folder import RunFolder
from sgg_jax.settings import Effect, Settings, checked

SceneInput = Example | Mapping[str, Any]


@dataclass
class Run:
    """The best checkpoint of a run. `params` is a plain pytree of NumPy arrays."""

    path: Path
    step: int
    config: Settings = field(repr=False)
    features: FeatureSpec = field(repr=False)
    vocabulary: Vocabulary = field(repr=False)
    statistics: Statistics = field(repr=False)
    model: nn.Module = field(repr=False)
    params: dict[str, Any] = field(repr=False)
    averages: dict[str, Any] = field(repr=False)
    _predictors: dict[Effect, Predictor] = field(default_factory=dict, init=False, repr=False)

    @property
    def variables(self) -> Variables:
        return {"params": self.params, AVERAGES: self.averages}

    def effect(
        self, kind: str | None = None, baseline: str | None = None, subtract: str | None = None
    ) -> Effect:
        """The effect that the run's config asks for, with any part replaced."""
        config = self.config
        parts = {
            "kind": kind or config.effect,
            "baseline": baseline or config.effect_baseline,
            "subtract": subtract or config.effect_subtract,
        }
        effect = checked(parts, Effect)
        if effect.kind == "none" and (baseline or subtract):
            raise SggError(f"{baseline or subtract!r} would be ignored: the effect is 'none'")
        return effect

    def examples(self, split: str = "test", data: str | Path | None = None) -> TranslatedSplit:
        """The scenes of a split with their features, ready for `predict`."""
        return TranslatedSplit(
            self._store(data)[split], self.vocabulary, self.config.task == "predcls"
        )

    def scores(self, scene: SceneInput, effect: str | Effect | None = None) -> Reading:
        """Every label and score, with pairs ordered by subject and then by object."""
        return self._predictor(effect).read_one(self.variables, self._example(scene))

    def predict(
        self, scene: SceneInput, effect: str | Effect | None = None, top_k: int = 100
    ) -> dict[str, Any]:
        """The best triples, one a pair, as a line of a predictions file.

        `scene` is one of `examples`, or a dictionary in the dataset format.
        """
        example = self._example(scene)
        graph = to_graph(example.scene, self.scores(example, effect), depth=0)
        record = graph.record(self.vocabulary)
        return {**record, "triples": record["triples"][:top_k]}

    def evaluate(
        self,
        split: str = "test",
        *,
        data: str | Path | None = None,
        effect: str | Effect | None = None,
        zero_shot: str | Path | None = None,
        batch_size: int | None = None,
        save_predictions: str | Path | None = None,
    ) -> Evaluation:
        """Scores a split of the store trained on, or of another with the same kind of features.

        Triples that the run's training split lacks are zero-shot, unless a list is given.
        """
        predictor = self._predictor(effect)
        with ExitStack() as stack:
            store = stack.enter_context(self._store(data))
            scenes, unseen = store[split], self._zero_shot(store.vocabulary, zero_shot)
            file = None
            if save_predictions is not None:
                scratch = stack.enter_context(written_whole(Path(save_predictions)))
                file = stack.enter_context(open_file(scratch, "wb"))
            with located(f"{store.name}, {split} split"):
                return evaluate_split(
                    predictor,
                    self.variables,
                    scenes,
                    task=self.config.task,
                    model_vocabulary=self.vocabulary,
                    zero_shot=unseen,
                    batch_size=batch_size,
                    save_to=file,
                )

    def _predictor(self, effect: str | Effect | None) -> Predictor:
        effect = effect if isinstance(effect, Effect) else self.effect(effect)
        check_effect(self.config, effect)
        if effect not in self._predictors:
            self._predictors[effect] = Predictor(self.model, self.features, effect, Devices())
        return self._predictors[effect]

    def _store(self, data: str | Path | None) -> Store:
        store = open_store(self.config.data if data is None else data)
        if store.spec != self.features:
            raise SggError(f"{store.name}: has {store.spec}, but the run needs {self.features}")
        return store

    def _example(self, scene: SceneInput) -> Example:
        if isinstance(scene, Example):
            return scene
        return example_from(scene, self.vocabulary, self.features, self.config.task == "predcls")

    def _zero_shot(self, classes: Vocabulary, listed: str | Path | None) -> ZeroShot:
        if listed is None:
            seen = Renumbering(self.vocabulary, classes).triples(self.statistics.seen_triples)
            return ZeroShot.all_but(seen)
        known = classes.extended(self.vocabulary.objects, self.vocabulary.predicates)
        return ZeroShot.read(Path(listed), known.object_index, known.predicate_index)


def load_run(workdir: str | Path, fusion: str | Callable[..., Any] | None = None) -> Run:
    """Loads the checkpoint that did best on validation. The dataset is not needed.

    `fusion` replaces the run's own, or says where a user's function has moved to.
    """
    folder = RunFolder(Path(workdir).expanduser())
    record = folder.record()
    settings = record.config
    if fusion is not None:
        if settings.model.head != "causal":
            raise SggError(f"{folder.path}: this model has no fusion to replace")
        model_settings = msgspec.structs.replace(
            settings.model, fusion=references.reference_to(fusion)
        )
        settings = msgspec.structs.replace(settings, model=model_settings)
    if not any(path.name.isdigit() for path in folder.checkpoints.glob("*")):
        raise SggError(f"{folder.path}: has no checkpoint; train it first")

    vocabulary = folder.vocabulary()
    with located(folder.path):
        model = build_model(settings, vocabulary)
    with Checkpoints(folder.checkpoints, read_only=True) as checkpoints:
        step = checkpoints.progress(checkpoints.latest_step() or 0)["best_step"]
        variables = checkpoints.tree(step, "variables", variable_shapes(model, record.features))
    return Run(
        folder.path,
        step,
        settings,
        record.features,
        vocabulary,
        folder.statistics(),
        model,
        variables["params"],
        variables.get(AVERAGES, {}),
    )
