"""How far a run has come, which its checkpoints hold beside the arrays."""

from pathlib import Path

import msgspec

from sgg_jax.runs.checkpoints import Checkpoints
from sgg_jax.runs.folder import RunFolder
from sgg_jax.settings import Settings
from sgg_jax.training import reinforcement
from sgg_jax.training.optimizer import Plateau


class Progress(msgspec.Struct):
    step: int = 0
    best_step: int = 0  # the newest step until a validation says better
    best_score: float | None = None
    best_adjustment: float = 0.0  # the strength that validation chose at that step
    plateau: Plateau = Plateau()
    reinforced_from: int | None = None  # the step at which supervised training ended

    def stage(self, settings: Settings) -> tuple[Settings, int]:
        """The current stage's settings, and the steps that it has done."""
        if self.reinforced_from is None:
            return settings, self.step
        return reinforcement.stage_settings(settings), self.step - self.reinforced_from

    def stage_finished(self, settings: Settings) -> bool:
        stage, steps_done = self.stage(settings)
        return steps_done >= stage.steps or self.plateau.decays >= stage.optimizer.max_decays

    def finished(self, settings: Settings) -> bool:
        last = not settings.reinforcement.steps or self.reinforced_from is not None
        return last and self.stage_finished(settings)


def is_finished(workdir: Path) -> bool:
    """FREQ and an imported checkpoint are whole at step 0."""
    folder = RunFolder(workdir)
    if not folder.has_checkpoint():
        return False
    with Checkpoints(folder.checkpoints, read_only=True) as checkpoints:
        progress = msgspec.convert(checkpoints.newest_progress(), Progress)
    return not progress.step or progress.finished(folder.record().config)
