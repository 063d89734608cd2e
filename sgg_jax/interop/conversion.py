"""Turns PyTorch's layers into ours, with a record of which tensors were read."""

from collections.abc import Mapping, Sequence

import numpy as np

from sgg_jax.errors import SggError


class Tensors:
    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self._tensors, self.unread = tensors, set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._tensors:
            raise SggError(f"the checkpoint lacks the weight {name!r}")
        self.unread.discard(name)
        return np.asarray(self._tensors[name], np.float32)

    def stacked(self, names: Sequence[str]) -> np.ndarray:
        return np.concatenate([self[name] for name in names])

    def ignore(self, *prefixes: str) -> None:
        """For what the reference saves and never reads."""
        self.unread = {name for name in self.unread if not name.startswith(prefixes)}

    def check_all_read(self) -> None:
        if self.unread:
            names = sorted(self.unread)
            more = f" and {len(names) - 6} more" if len(names) > 6 else ""
            raise SggError(f"the model has no use for the weights {', '.join(names[:6])}{more}")


class Conversion:
    """Collects our variables by path. A layer that our model lacks in this task is skipped."""

    def __init__(self, state: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.state, self.shapes = state, shapes
        self.converted: dict[str, np.ndarray] = {}

    def wants(self, ours: str, *theirs: str) -> bool:
        """Whether our model has this layer. If not, their tensors count as accounted for."""
        wanted = any(f"{name}/".startswith(f"{ours}/") for name in self.shapes)
        if not wanted:
            self.state.ignore(*theirs)
        return wanted

    def copy(self, ours: str, theirs: str) -> None:
        if self.wants(ours, theirs):
            self.converted[ours] = self.state[theirs]

    def dense(
        self, ours: str, weight: np.ndarray, bias: np.ndarray | None, order: Sequence[int] = ()
    ) -> None:
        """Splits a weight into one kernel an input. `order` lists our inputs in their order."""
        names = sorted(name for name in self.shapes if name.startswith(f"{ours}/kernel"))
        names = [names[index] for index in order] or names
        ends = np.cumsum([self.shapes[name][0] for name in names])
        kernels = np.split(weight.reshape(len(weight), -1).T, ends[:-1])
        self.converted.update(zip(names, kernels, strict=True))
        if bias is not None:
            self.converted[f"{ours}/bias"] = bias

    def linear(self, ours: str, *theirs: str, order: Sequence[int] = ()) -> None:
        """Several layers on one input become one layer, with their outputs side by side."""
        if self.wants(ours, *(f"{name}." for name in theirs)):
            has_bias = f"{ours}/bias" in self.shapes
            bias = self.state.stacked([f"{name}.bias" for name in theirs]) if has_bias else None
            self.dense(ours, self.state.stacked([f"{n}.weight" for n in theirs]), bias, order)

    def norm(self, ours: str, theirs: str) -> None:
        self.copy(f"{ours}/scale", f"{theirs}.weight")
        self.copy(f"{ours}/bias", f"{theirs}.bias")
        if self.wants(f"{ours}/moments"):
            moments = [f"{theirs}.running_{name}" for name in ("mean", "var")]
            self.converted[f"{ours}/moments/mean"] = self.state.stacked(moments)
            self.state.ignore(f"{theirs}.num_batches_tracked")
