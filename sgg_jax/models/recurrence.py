"""Recurrent cells, run along each image's objects in a packed batch.

Every image is a lane, and step t visits the t-th object of every lane. The loop runs as long as
the batch's longest image, a number known only at run time, so no array has a time axis and no
compilation depends on it. Such a loop has no automatic derivative; the one written here also
gathers the recurrent kernel's gradient into one large product after the loop.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sgg_jax.data.batch import Batch
from sgg_jax.models.matmul import input_gradient, kernel_gradient, matmul

Carry = TypeVar("Carry")
State = Float[Array, "lanes hidden"]
Cell = Callable[[Float[Array, "lanes gates"], State], tuple[State, State]]


class Lanes(NamedTuple):
    order: Int[Array, " objects"]  # each image's rows in the order of their visit
    start: Int[Array, " lanes"]
    length: Int[Array, " lanes"]

    @classmethod
    def by_key(cls, batch: Batch, key: Float[Array, " objects"]) -> "Lanes":
        """Visits each image's objects by rising key, and equal keys in the input's order."""
        return cls(jnp.lexsort((key, batch.object_image)), batch.object_start, batch.object_count)

    def rows(self, step: Int[Array, ""]) -> Int[Array, " lanes"]:
        """The row that each lane visits; one past the last row where a lane has ended."""
        return jnp.where(step < self.length, self.order[self.start + step], len(self.order))

    def reversed(self, batch: Batch) -> "Lanes":
        last = (2 * self.start + self.length - 1)[batch.object_image]
        return self._replace(order=self.order[last - jnp.arange(len(self.order))])

    def repeated(self, copies: int) -> "Lanes":
        """Lanes for `copies` versions of the objects, one after another."""
        shift = len(self.order) * jnp.arange(copies)[:, None]
        order, start = (self.order + shift).ravel(), (self.start + shift).ravel()
        return Lanes(order, start, jnp.tile(self.length, copies))

    def previous(self, values: Int[Array, " objects"], first: int) -> Int[Array, " objects"]:
        """For each row, the value of the row visited before it."""
        starts = jnp.where(self.length > 0, self.start, len(values))
        shifted = jnp.roll(values[self.order], 1).at[starts].set(first, mode="drop")
        return jnp.zeros_like(values).at[self.order].set(shifted)

    def walk(
        self, visit: Callable[[Array, Carry], Carry], carry: Carry, backwards: bool = False
    ) -> Carry:
        """Calls `visit(rows, carry)` at each step."""
        steps = self.length.max()

        def body(step: Array, carry: Carry) -> Carry:
            return visit(self.rows(steps - 1 - step if backwards else step), carry)

        return jax.lax.fori_loop(0, steps, body, carry)


def read(array: Array, rows: Int[Array, " lanes"]) -> Array:
    """Lanes that have ended read zeros."""
    return array.at[rows].get(mode="fill", fill_value=0)


def write(array: Array, rows: Int[Array, " lanes"], values: Array) -> Array:
    """Lanes that have ended write nothing."""
    return array.at[rows].set(values, mode="drop")


def lstm_cell(gates: Float[Array, "lanes 4*hidden"], memory: State) -> tuple[State, State]:
    """c′ = σ(i) ⊙ tanh g + σ(f) ⊙ c and h′ = σ(o) ⊙ tanh c′, for gates [i; f; g; o]."""
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    memory = jax.nn.sigmoid(i) * jnp.tanh(g) + jax.nn.sigmoid(f) * memory
    return jax.nn.sigmoid(o) * jnp.tanh(memory), memory


def highway_cell(gates: Float[Array, "lanes 6*hidden"], memory: State) -> tuple[State, State]:
    """An LSTM whose output is σ(r) ⊙ h′ + (1 − σ(r)) ⊙ p, for gates [i; f; g; o; r; p]."""
    width = memory.shape[-1]
    lstm_gates, carry_gate, bypass = jnp.split(gates, [4 * width, 5 * width], axis=-1)
    hidden, memory = lstm_cell(lstm_gates, memory)
    return bypass + jax.nn.sigmoid(carry_gate) * (hidden - bypass), memory


def add_recurrent(
    inputs: Float[Array, "lanes gates"],
    hidden: State,
    kernel: Float[Array, "hidden recurrent_gates"],
    precision: str,
) -> Float[Array, "lanes gates"]:
    """Adds the state's projection to the leading gates; a highway's bypass has none."""
    missing = inputs.shape[-1] - kernel.shape[-1]
    return inputs + jnp.pad(matmul(hidden, kernel, precision), ((0, 0), (0, missing)))


class _Trace(NamedTuple):
    """What each row's step saw."""

    gates: Float[Array, "objects gates"]
    hidden: Float[Array, "objects hidden"]
    memory: Float[Array, "objects hidden"]


_Saved = tuple[_Trace, Array, Lanes, Array]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def recur(
    cell: Cell,
    precision: str,
    inputs: Float[Array, "objects gates"],
    kernel: Float[Array, "hidden recurrent_gates"],
    lanes: Lanes,
    keep: Float[Array, "#lanes #hidden"],
) -> Float[Array, "objects hidden"]:
    """Each row's hidden state, given its projected input. `keep` is a lane's dropout mask."""
    return _recur_forward(cell, precision, inputs, kernel, lanes, keep)[0]


def _recur_forward(
    cell: Cell, precision: str, inputs: Array, kernel: Array, lanes: Lanes, keep: Array
) -> tuple[Array, _Saved]:
    kernel = kernel.astype(precision)

    def visit(rows: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        hidden, memory, outputs, *trace = carry
        gates = add_recurrent(read(inputs, rows), hidden, kernel, precision)
        trace = [
            write(t, rows, seen) for t, seen in zip(trace, (gates, hidden, memory), strict=True)
        ]
        hidden, memory = cell(gates, memory)
        return hidden * keep, memory, write(outputs, rows, hidden * keep), *trace

    state, per_row = (jnp.zeros((len(rows), len(kernel))) for rows in (lanes.start, inputs))
    start: tuple[Array, ...] = state, state, per_row, jnp.zeros_like(inputs), per_row, per_row
    _, _, outputs, *trace = lanes.walk(visit, start)
    return outputs, (_Trace(*trace), kernel, lanes, keep)


def _recur_backward(
    cell: Cell, precision: str, saved: _Saved, d_outputs: Array
) -> tuple[Array, Array, None, None]:
    trace, kernel, lanes, keep = saved
    recurrent = kernel.shape[1]

    def visit(rows: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        d_hidden, d_memory, d_inputs = carry
        _, pull_back = jax.vjp(cell, read(trace.gates, rows), read(trace.memory, rows))
        d_gates, d_memory = pull_back(((d_hidden + read(d_outputs, rows)) * keep, d_memory))
        d_hidden = input_gradient(d_gates[:, :recurrent], kernel, precision)
        return d_hidden, d_memory, write(d_inputs, rows, d_gates)

    state = jnp.zeros((len(lanes.start), len(kernel)))
    *_, d_inputs = lanes.walk(visit, (state, state, jnp.zeros_like(trace.gates)), backwards=True)
    return d_inputs, kernel_gradient(trace.hidden, d_inputs[:, :recurrent], precision), None, None


recur.defvjp(_recur_forward, _recur_backward)
