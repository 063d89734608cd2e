"""A trained model: its predictions and its scores."""

import copy
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Key

from sgg_jax._internal.devices import Devices
from sgg_jax._internal.result_files import check_outputs
from sgg_jax.config.schema import AdjustmentSettings, Effect, ProtocolName, Settings, checked
from sgg_jax.data.batch import Batch
from sgg_jax.data.scenes import Example, FeatureSpec, Scene
from sgg_jax.data.statistics import Statistics
from sgg_jax.data.translation import Renumbering, TranslatedSplit
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError, explaining_memory, located
from sgg_jax.evaluation.curve import best_point
from sgg_jax.evaluation.inference import ROOMS, Predictor
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import Evaluation
from sgg_jax.evaluation.predictions import Prediction, for_each_seed, uncertainty_record
from sgg_jax.evaluation.saving import saving_predictions
from sgg_jax.evaluation.seeds import checked_seeds
from sgg_jax.evaluation.splits import Evaluator, Request
from sgg_jax.evaluation.temperature import TemperatureFit
from sgg_jax.evaluation.zero_shot import ZeroShot
from sgg_jax.features.loading import RUN_FILE
from sgg_jax.losses.debiasing import Adjustment
from sgg_jax.losses.supervised import Loss, supervised_loss
from sgg_jax.models.assembly import Parts
from sgg_jax.models.interface import Variables
from sgg_jax.models.label_tables import NAMES
from sgg_jax.models.layers import AVERAGES
from sgg_jax.models.model import RelationModel
from sgg_jax.models.variables import blank_batch, variable_shapes
from sgg_jax.runs.code import Code
from sgg_jax.runs.folder import SAVED, RunRecord
from sgg_jax.runs.held_out import TrainingScenes
from sgg_jax.runs.inputs import RunInputs, SceneInput
from sgg_jax.runs.names import NameVectors, has_no_class_weights
from sgg_jax.runs.records import graph_record
from sgg_jax.runs.writing import vacant_folder, writing_run

_log = logging.getLogger(__name__)


@dataclass
class Run:
    """The best checkpoint of a run. `params` is a plain pytree of NumPy arrays."""

    path: Path
    step: int
    config: Settings = field(repr=False)
    features: FeatureSpec = field(repr=False)
    vocabulary: Vocabulary = field(repr=False)
    statistics: Statistics = field(repr=False)
    parts: Parts = field(repr=False)
    model: RelationModel = field(repr=False)
    params: dict[str, Any] = field(repr=False)
    averages: dict[str, Any] = field(repr=False)
    state: Variables = field(repr=False)  # any other collections, such as "batch_stats"
    training_scenes: TrainingScenes = field(repr=False)
    adjustment: float | None = 0.0  # the strength of logit adjustment; None until it is chosen
    # The effect that validation chose the strength for. None if it was given, for every effect.
    chosen_under: Effect | None = field(default=None, repr=False)
    # Of its scores with no effect. None until it is fitted, as for a fusion that was replaced.
    temperature: float | None = None
    stopped_at: int | None = None  # the newest step of a run that is unfinished
    trusts_backbone: bool = field(default=False, repr=False)  # to run a stranger's own backbone
    _predictors: dict[Effect, Predictor] = field(default_factory=dict, init=False, repr=False)
    _chosen: dict[object, float] = field(default_factory=dict, init=False, repr=False)

    @property
    def variables(self) -> Variables:
        return {"params": self.params, AVERAGES: self.averages, **self.state}

    @cached_property
    def inputs(self) -> RunInputs:
        about = self.config, self.features, self.vocabulary, self.model.data.maps
        return RunInputs(self.path, *about, self.trusts_backbone)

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

    def adjusted(
        self,
        strength: float | Literal["auto"] = "auto",
        effect: str | Effect | None = None,
        data: str | Path | None = None,
    ) -> Run:
        """The same model with another strength of logit adjustment; 0 turns it off.

        "auto" chooses it under `effect`, on the validation split of `data` if that has one, and
        otherwise of the store trained on.
        """
        run = copy.copy(self)
        run.chosen_under = self._effect(effect) if strength == "auto" else None
        if strength == "auto":
            strength = self._best_strength(self._effect(effect), data)
        with located("the adjustment"):
            run.adjustment = checked({"strength": strength}, AdjustmentSettings).strength or 0.0
        self._training_counts(needed=run.adjustment > 0)
        return run

    def strength(self, effect: str | Effect | None = None, data: str | Path | None = None) -> float:
        """Returns the strength of logit adjustment that predictions under `effect` get.

        A strength that validation chose holds only for its own effect and fusion. For any other,
        one is chosen as `adjusted` does.
        """
        effect = self._effect(effect)
        if self.adjustment is not None and self.chosen_under in (None, effect):
            return self.adjustment
        if (effect, data) not in self._chosen:
            try:
                self._chosen[effect, data] = self._best_strength(effect, data)
            except SggError as error:
                raise SggError(
                    f"{self.path}: has no strength of adjustment for the effect {effect.kind!r} "
                    "with this fusion. Give --adjustment off or a strength, since none can be "
                    f"chosen now ({error})"
                ) from None
        return self._chosen[effect, data]

    def logit_adjustment(
        self,
        effect: str | Effect | None = None,
        data: str | Path | None = None,
        curve: bool = False,
    ) -> Adjustment | None:
        """Returns what adjusts the scores under `effect`. At strength 0, only a curve needs one."""
        if not ((strength := self.strength(effect, data)) or curve):
            return None
        counts, usual = self._training_counts(needed=True), self.config.adjustment.usual_boxes
        return Adjustment(counts, strength, self.temperature or self._fit_temperature(data), usual)

    def _fit_temperature(self, data: str | Path | None) -> float:
        if ("temperature", data := self._with_validation(data)) not in self._chosen:
            with (
                located(f"{self.path}: adjustment needs a temperature, from validation data"),
                self.inputs.store(data) as store,
            ):
                scenes, fit = store["val"], TemperatureFit()
                run = self.with_objects(store.vocabulary.objects if self.takes_any_name else ())
                evaluator = Evaluator(run.predictor("none"), self.config.task, run.vocabulary)
                examples = self.inputs.examples(store, scenes, data, None)
                evaluator.evaluate(run.variables, scenes, Request(fit=fit), examples)
            self._chosen["temperature", data] = fit.result()
        return self._chosen["temperature", data]

    def _with_validation(self, data: str | Path | None) -> str | Path | None:
        """Returns `data` if it has a validation split, and else None for the store trained on."""
        if data is None:
            return None
        with self.inputs.store(data) as store:
            return data if "val" in store.splits else None

    def _best_strength(self, effect: Effect, data: str | Path | None) -> float:
        plain, data = self.adjusted(0), self._with_validation(data)
        scored = plain.evaluate("val", data=data, effect=effect, curve=True, unfinished=True)
        return best_point(scored.adjustment_curve or (), self.config.adjustment.metric)["strength"]

    @cached_property
    def takes_any_name(self) -> bool:
        """Whether it is a PredCls model with text labels, and with no weight for any one class."""
        return self.config.task == "predcls" and has_no_class_weights(self.parts, self.model)

    def with_objects(self, names: Iterable[str]) -> Run:
        """Returns the same model with these object classes too. It needs `model.text_labels`."""
        vocabulary = self.vocabulary.extended(names, ())
        if not (added := vocabulary.objects[len(self.vocabulary.objects) :]):
            return self
        if not self.takes_any_name:
            raise SggError(f"{self.path}: has no object class {added[0]!r}, and takes no new names")
        model = self.parts.model(replace(self.model.data, vocabulary=vocabulary))
        state = self.state | {NAMES: self.names.tables(vocabulary.objects)}
        return replace(self, vocabulary=vocabulary, model=model, state=state)

    @cached_property
    def names(self) -> NameVectors:
        return NameVectors(self.vocabulary.objects, self.state.get(NAMES, {}))

    def examples(
        self, split: str = "test", data: str | Path | None = None, photos: str | Path | None = None
    ) -> TranslatedSplit:
        """The scenes of a split with their features, ready for `predict`."""
        store = self.inputs.store(data)
        scenes = self.inputs.examples(store, store[split], data, photos)
        return TranslatedSplit(
            scenes, store.vocabulary, self.vocabulary, self.config.task == "predcls"
        )

    def scores(
        self, scene: SceneInput, effect: str | Effect | None = None, seed: int = 0
    ) -> Prediction:
        """Every label and score, with pairs ordered by subject and then by object."""
        return self._predictions(scene, effect, [seed])[0]

    def predict(
        self, scene: SceneInput, effect: str | Effect | None = None, top_k: int = 100, seed: int = 0
    ) -> dict[str, Any]:
        """The best triples, one a pair, as a line of a predictions file.

        `scene` is one of `examples`, or a dictionary in the dataset format. For a run on your own
        features, it also holds those, as `roi` and any `union` and `logits`.
        """
        example = self.inputs.example(scene)
        prediction = self.scores(example, effect, seed)
        return graph_record(example.scene, prediction, self.vocabulary, self.config.task, top_k)

    def uncertainty(
        self,
        scene: SceneInput,
        seeds: Iterable[int] = range(5),
        effect: str | Effect | None = None,
        top: int = 5,
    ) -> dict[str, Any]:
        """For each pair, likeliest first: its entropy, its top predicates and one guess a seed."""
        predictions = self._predictions(scene, effect, seeds)
        return uncertainty_record(predictions, self.vocabulary, top, pairs=None)

    def internals(self, scene: SceneInput) -> dict[str, Float[np.ndarray, "pairs ..."]]:
        """For each pair, with no effect or adjustment: the causal head's `contributions` of C, V
        and Z to each logit, and PUM's `log_variance`. Also whatever your own parts sow."""
        return self.predictor("none").internals(self.variables, self.inputs.example(scene))

    def batch(self, scenes: Iterable[SceneInput], seed: int = 0) -> Batch:
        """Packs scenes into what `model.apply(variables, batch)` and `loss` take.

        Args:
            scenes: Each is one of `examples`, or a dictionary as for `predict`.
            seed: Draws the target of a pair that has several annotations.

        Returns:
            Their objects and all their pairs, end to end. `object_mask` and `pair_mask` tell
            those from the padding.
        """
        return self.inputs.batch(scenes, np.random.default_rng(seed))

    def loss(self, variables: Variables, batch: Batch, key: Key[Array, ""]) -> Loss:
        """Returns the config's training loss, as a pure function for `jax.grad` and `jax.jit`.

        Args:
            variables: Like `run.variables`.
            batch: From `run.batch`, of some of `examples`.
            key: For dropout and PUM's samples.

        Returns:
            The total, and then a pair: its named terms, and the updated collections of state.
        """
        if self.config.task == "sgdet" or not self.parts.learns:
            raise SggError(f"{self.path}: only a learned PredCls or SGCls model has `loss`")
        self._training_counts(needed=self.config.loss.balance > 0)
        with located(self.path):
            pair_loss = self.parts.built("loss", self.model.data)
        return supervised_loss(self.config.loss, pair_loss, self.model, variables, batch, key)

    def save(self, workdir: str | Path, variables: Variables | None = None) -> Path:
        """Writes a new run with these `variables`, or its own, and returns its path."""
        folder, variables = vacant_folder(workdir), {**self.variables, **(variables or {})}
        shapes = variable_shapes(self.model)
        variables = {name: jax.device_get(variables[name]) for name in shapes}
        if jax.tree.map(np.shape, variables) != jax.tree.map(np.shape, shapes):
            raise SggError("the variables must have the names and shapes of `run.variables`")
        with located(self.path):
            code = Code.of(self.parts, self.model)
        record = RunRecord.new(self.config, self.features, SAVED, {}, code.probes, self.inputs.maps)
        with writing_run(folder, record, self.vocabulary, self.statistics, variables, code):
            folder.save_temperature(self.temperature)
            folder.save_scene_hashes(self.training_scenes.inherited())
            if self.features.weights:
                folder.save_extractor((self.path / RUN_FILE).read_bytes())
        return folder.path

    def evaluate(
        self,
        split: str = "test",
        *,
        data: str | Path | None = None,
        photos: str | Path | None = None,
        effect: str | Effect | None = None,
        vrd: int | None = None,
        protocol: ProtocolName = "visual-genome",
        relation_nms: bool = False,
        zero_shot: str | Path | None = None,
        batch_size: int | None = None,
        seeds: Iterable[int] | None = None,
        curve: bool = False,
        matches: bool = False,
        save_predictions: str | Path | None = None,
        save_uncertainty: str | Path | None = None,
        unfinished: bool = False,
    ) -> Evaluation:
        """Scores a split of the store trained on, or of another with the same kind of features.

        Triples that the run's training split lacks are zero-shot, unless a list is given.
        `curve` adds recalls at every strength of adjustment, and `matches` each relation's ranks.
        A run that stopped early is scored only with `unfinished`.
        """
        if self.stopped_at and not unfinished:
            raise SggError(
                f"{self.path}: is unfinished, at step {self.stopped_at:,}. Run its training "
                "command to resume it, or pass --unfinished to score it as it is"
            )
        rules = Protocol(self.config.task, vrd, protocol, relation_nms)
        self._training_counts(needed=curve)
        self.predictor(effect)  # raises on an invalid effect
        chosen = None if seeds is None else checked_seeds(seeds)
        if save_predictions is not None and len(chosen or ()) > 1:
            raise SggError("a predictions file holds one prediction an image; give one seed")
        check_outputs(
            [(save_predictions, "predictions"), (save_uncertainty, "uncertainty")], [zero_shot]
        )
        with self.inputs.store(data) as store:
            scenes = store[split]
            with located(f"{store.name}, {split} split"):
                self.training_scenes.check_held_out(scenes, own_store=data is None)
            adjustment = self.logit_adjustment(effect, data, curve)
            examples = self.inputs.examples(store, scenes, data, photos)
            unseen = self._zero_shot(store.vocabulary, zero_shot)
            run = self.with_objects(store.vocabulary.objects if self.takes_any_name else ())
            evaluator = Evaluator(run.predictor(effect), self.config.task, run.vocabulary)
            with (
                saving_predictions(save_predictions, save_uncertainty) as files,
                located(f"{store.name}, {split} split"),
                explaining_memory("Lower --batch-size, or give fewer --seeds"),
            ):
                request = Request(
                    rules, unseen, chosen, adjustment, curve, matches, batch_size, files
                )
                return evaluator.evaluate(run.variables, scenes, request, examples)

    def _predictions(
        self, scene: SceneInput, effect: str | Effect | None, seeds: Iterable[int]
    ) -> list[Prediction]:
        [(_, predictions)] = self.predict_each(
            [self.inputs.example(scene)], effect, checked_seeds(seeds)
        )
        return predictions

    def predict_each(
        self,
        examples: Iterable[Example],
        effect: str | Effect | None,
        seeds: Sequence[int],
        rooms: Sequence[int] = ROOMS,
    ) -> Iterator[tuple[Scene, list[Prediction]]]:
        """Yields each example's scene, and a prediction for each seed."""
        predictor, adjustment = self.predictor(effect), self.logit_adjustment(effect)

        def final(prediction: Prediction, scene: Scene) -> Prediction:
            if self.config.task != "sgdet" and len(scene.scores):
                # Such a model takes every box for an object, so the detector's doubt is added here.
                prediction = prediction._replace(
                    object_scores=prediction.object_scores * scene.scores
                )
            return prediction.adjusted(adjustment)

        return (
            (scene, for_each_seed([final(one, scene) for one in predictions], seeds))
            for scene, predictions in predictor.predict_each(self.variables, examples, seeds, rooms)
        )

    def _training_counts(self, needed: bool = False) -> Int[np.ndarray, " predicates"]:
        if needed and not self.statistics.predicate_counts.any():
            raise SggError(
                f"{self.path}: logit adjustment needs the training split's predicate counts, "
                "which an imported checkpoint lacks"
            )
        return self.statistics.predicate_counts

    def _effect(self, effect: str | Effect | None) -> Effect:
        return effect if isinstance(effect, Effect) else self.effect(effect)

    def predictor(self, effect: str | Effect | None) -> Predictor:
        effect = self._effect(effect)
        if effect not in self._predictors:
            self.parts.check_effect(effect)
            if effect.kind == "nie" and self._takes_labels_as_given():
                _log.warning("NIE is zero when labels are given, so every predicate ties")
            self._predictors[effect] = Predictor(self.model, effect, Devices())
        return self._predictors[effect]

    def _takes_labels_as_given(self) -> bool:
        outputs = jax.eval_shape(self.model.apply, self.variables, blank_batch(self.model.data))
        return outputs.object_logits is None

    def _zero_shot(self, classes: Vocabulary, listed: str | Path | None) -> ZeroShot | None:
        if listed is None and not len(self.statistics.seen_triples):
            return None  # an imported checkpoint does not say what it was trained on
        if listed is None:
            seen = Renumbering(self.vocabulary, classes).triples(self.statistics.seen_triples)
            return ZeroShot.all_but(seen)
        known = classes.extended(self.vocabulary.objects, self.vocabulary.predicates)
        return ZeroShot.read(Path(listed).expanduser(), known.object_index, known.predicate_index)
