"""How far a run has come, which its checkpoints hold beside the arrays."""

import msgspec

from sgg_jax.config.schema import OptimizerSettings, Settings


class Plateau(msgspec.Struct, frozen=True):
    """The validation history that the schedule needs."""

    best: float | None = None
    failures: int = 0
    decays: int = 0

    def after(self, score: float, settings: OptimizerSettings) -> Plateau:
        """`patience` checks in a row that miss the best score by `threshold` cause a decay."""
        if self.best is None or score > self.best + settings.threshold:
            return Plateau(score, 0, self.decays)
        if self.failures + 1 < settings.patience:
            return Plateau(self.best, self.failures + 1, self.decays)
        return Plateau(self.best, 0, self.decays + 1)


class Progress(msgspec.Struct):
    step: int = 0
    best_step: int = 0  # the newest step until a validation says better
    best_score: float | None = None
    best_adjustment: float = 0.0  # the strength that validation chose at that step
    temperature: float | None = None  # of the best step's scores, once it is fitted
    plateau: Plateau = Plateau()
    reinforced_from: int | None = None  # the step at which supervised training ended
    validation_due: bool = False  # a step is saved first, and validated afterwards

    def stage(self, settings: Settings) -> tuple[Settings, int]:
        """Returns the current stage's settings, and the steps that it has done."""
        if self.reinforced_from is None:
            return settings, self.step
        return reinforcement_settings(settings), self.step - self.reinforced_from

    def stage_finished(self, settings: Settings) -> bool:
        stage, steps_done = self.stage(settings)
        ended = steps_done >= stage.steps or self.plateau.decays >= stage.optimizer.max_decays
        return ended and not self.validation_due

    def finished(self, settings: Settings) -> bool:
        last = not settings.reinforcement.steps or self.reinforced_from is not None
        return last and self.stage_finished(settings)

    def stopped_at(self, settings: Settings) -> int | None:
        """Returns the step of an unfinished run. FREQ and an imported model are whole at step 0."""
        return self.step if self.step and not self.finished(settings) else None


def reinforcement_settings(settings: Settings) -> Settings:
    """Returns the settings of VCTree's second stage, which has a constant rate.

    It has no weight decay, which would move the layers that are frozen.
    """
    stage, replace = settings.reinforcement, msgspec.structs.replace
    optimizer = replace(
        settings.optimizer,
        rate_per_image=stage.rate_per_image,
        weight_decay=0.0,
        warmup_steps=0,
        schedule="constant",
        milestones=(),
    )
    return replace(settings, steps=stage.steps, batch_size=stage.batch_size, optimizer=optimizer)
