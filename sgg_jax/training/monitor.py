"""Watches a run: the progress bar, TensorBoard, and the check that every step was finite."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Self

import jax
from tqdm import tqdm

from sgg_jax.errors import SggError
from sgg_jax.losses.supervised import Scalars
from sgg_jax.runs.curves import CurveWriter

_LOG_EVERY = 50
_STEPS_IN_FLIGHT = 2  # reading a step's scalars waits for it, so the devices get a head start


class Monitor:
    def __init__(
        self,
        folder: Path,
        steps_done: int,
        steps: int,
        check_inputs: Callable[[int], None],
        silent: bool = False,
    ) -> None:
        """`check_inputs(step)` raises if a step that was not finite was given bad features."""
        self._check_inputs = check_inputs
        self._curves = None if silent else CurveWriter(folder, steps_done)
        self._bar = tqdm(
            desc="train", initial=steps_done, total=steps, unit="step", disable=silent or None
        )
        self._in_flight: deque[tuple[int, Scalars]] = deque()
        self._window: list[dict[str, float]] = []
        self.loss = math.nan

    def add(self, step: int, scalars: Scalars) -> None:
        self._in_flight.append((step, scalars))
        if len(self._in_flight) > _STEPS_IN_FLIGHT:
            self._read_oldest()

    def catch_up(self) -> None:
        """Waits for every step so far, and raises if one was not finite."""
        while self._in_flight:
            self._read_oldest()

    def _read_oldest(self) -> None:
        step, scalars = self._in_flight.popleft()
        values = {name: float(value) for name, value in jax.device_get(scalars).items()}
        for name in ("loss", "gradient_norm"):
            if not math.isfinite(values[name]):
                self._check_inputs(step)
                raise SggError(
                    f"training stopped: at step {step}, {name} became {values[name]}. Earlier "
                    "checkpoints are kept. Try a lower optimizer.rate_per_image"
                )
        self._window.append(values)
        self._bar.update()
        if step % _LOG_EVERY == 0 or step == self._bar.total:
            means = {name: fmean(seen[name] for seen in self._window) for name in values}
            self.write(step, "train", means)
            self.loss, self._window = means["loss"], []
            self._bar.set_postfix(loss=f"{self.loss:.3f}", refresh=False)

    def write(self, step: int, group: str, values: Mapping[str, float]) -> None:
        if self._curves:
            self._curves.write(step, {f"{group}/{name}": value for name, value in values.items()})

    def flush(self) -> None:
        if self._curves:
            self._curves.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        if self._curves:
            self._curves.close()
