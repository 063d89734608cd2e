"""The names of a run's files, for code that must not wait for JAX to be imported."""

from pathlib import Path

SHIPPED = Path(__file__).parent.parent / "shipped"  # the run that comes with the package
SCENES_FILE, WEIGHTS_FILE = "training_scenes.npz", "weights.npz"


def is_run(folder: Path) -> bool:
    has_weights = (folder / "checkpoints").exists() or (folder / WEIGHTS_FILE).exists()
    return has_weights and (folder / "config.json").exists()
