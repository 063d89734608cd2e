"""Recurrent cells, run along a chain or a tree of each image's objects in a packed batch.

Every image is a lane, and step t visits the t-th object of every lane. The loop runs as long as
the batch's longest image, a number known only at run time, so no array has a time axis and no
compilation depends on it. Such a loop has no automatic gradient; the one written here also
gathers the recurrent kernel's gradient into one large product after the loop.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sgg_jax.data.batch import Batch
from sgg_jax.ops.linear_maps import linear_map
from sgg_jax.ops.matmul import input_gradient, kernel_gradient, matmul

NO_ROW = 1 << 29  # reads zeros and writes nothing, as does any row past the last

State = Float[Array, "lanes hidden"]
Memories = Float[Array, "lanes sources hidden"]
Cell = Callable[[Float[Array, "lanes gates"], Memories], tuple[State, State]]


class Route(NamedTuple):
    """The order in which rows are visited, and whose states each one starts from."""

    order: Int[Array, " objects"]  # each image's rows in the order of their visit
    start: Int[Array, " lanes"]
    length: Int[Array, " lanes"]
    sources: Int[Array, "objects sources"]  # rows that were visited earlier, or NO_ROW

    @classmethod
    def by_key(cls, batch: Batch, key: Array, sources: Array | None = None) -> Route:
        """Visits each image's objects by rising key, and equal keys in the input's order.

        Without `sources`, it is a chain: each row starts from the one before it.
        """
        order = jnp.lexsort((key, batch.object_image))
        if sources is None:
            first = jnp.arange(len(order)) == batch.object_start[batch.object_image]
            before = jnp.where(first, NO_ROW, jnp.roll(order, 1))
            sources = jnp.zeros_like(order).at[order].set(before)[:, None]
        return cls(order, batch.object_start, batch.object_count, sources)

    def ranks(self) -> Int[Array, " objects"]:
        """Each row's place in `order`."""
        return jnp.zeros_like(self.order).at[self.order].set(jnp.arange(len(self.order)))

    def repeated(self, copies: int) -> Route:
        """The route through `copies` versions of the objects, one after another."""

        def shifted(rows: Array) -> Array:
            return jnp.concatenate([rows + copy * len(self.order) for copy in range(copies)])

        lengths = jnp.tile(self.length, copies)
        return Route(shifted(self.order), shifted(self.start), lengths, shifted(self.sources))

    def walk[Carry](
        self, visit: Callable[[Array, Array, Carry], Carry], carry: Carry, backwards: bool = False
    ) -> Carry:
        """Calls `visit(rows, their sources, carry)` at each step. An ended lane has NO_ROW."""
        steps = self.length.max()

        def body(step: Array, carry: Carry) -> Carry:
            step = steps - 1 - step if backwards else step
            rows = jnp.where(step < self.length, self.order[self.start + step], NO_ROW)
            return visit(rows, read(self.sources, rows, NO_ROW), carry)

        return jax.lax.fori_loop(0, steps, body, carry)


def read(array: Array, rows: Int[Array, "*rows"], missing: int = 0) -> Array:
    return array.at[rows].get(mode="fill", fill_value=missing)


def write(array: Array, rows: Int[Array, " lanes"], values: Array) -> Array:
    return array.at[rows].set(values, mode="drop")


def lstm_cell(gates: Float[Array, "lanes gates"], memories: Memories) -> tuple[State, State]:
    """c′ = σ(i) ⊙ tanh g + Σ σ(f) ⊙ c and h′ = σ(o) ⊙ tanh c′, for gates [i; f; g; o].

    There is one forget gate f for each source's memory c.
    """
    i, *forget, g, o = jnp.split(gates, 3 + memories.shape[1], axis=-1)
    memory = jax.nn.sigmoid(i) * jnp.tanh(g)
    for source, f in enumerate(forget):
        memory += jax.nn.sigmoid(f) * memories[:, source]
    return jax.nn.sigmoid(o) * jnp.tanh(memory), memory


def highway_cell(gates: Float[Array, "lanes gates"], memories: Memories) -> tuple[State, State]:
    """An LSTM whose output is σ(r) ⊙ h′ + (1 − σ(r)) ⊙ p, for gates [i; f; g; o; r; p]."""
    width = memories.shape[-1]
    hidden, memory = lstm_cell(gates[:, : -2 * width], memories)
    carry_gate, bypass = jnp.split(gates[:, -2 * width :], 2, axis=-1)
    return bypass + jax.nn.sigmoid(carry_gate) * (hidden - bypass), memory


def add_recurrent(
    inputs: Float[Array, "lanes gates"],
    hidden: Memories,
    kernel: Float[Array, "sources*hidden recurrent_gates"],
    precision: str,
) -> Float[Array, "lanes gates"]:
    """Adds the states' projection to the leading gates; a highway's bypass has none."""
    projected = matmul(hidden.reshape(len(hidden), -1), kernel, precision)
    return inputs + jnp.pad(projected, ((0, 0), (0, inputs.shape[1] - kernel.shape[1])))


class _Trace(NamedTuple):
    """What each row's step saw and made."""

    gates: Float[Array, "objects gates"]
    hidden: Float[Array, "objects hidden"]
    memory: Float[Array, "objects hidden"]


# The trace, and then the arguments of `recur`.
_Saved = tuple[_Trace, Array, Array, Route, Array]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def recur(
    cell: Cell,
    precision: str,
    inputs: Float[Array, "objects gates"],
    kernel: Float[Array, "sources*hidden recurrent_gates"],
    route: Route,
    keep: Float[Array, "#lanes #hidden"],
) -> Float[Array, "objects hidden"]:
    """Each row's hidden state, given its projected input. `keep` is a lane's dropout mask."""
    return _forward(cell, precision, inputs, kernel, route, keep).hidden


@recur.defjvp
def _recur_jvp(cell: Cell, precision: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    def forward(saved: _Saved, d_inputs: Array, d_kernel: Array) -> Array:
        _, inputs, kernel, route, keep = saved
        walk = partial(_forward, cell, precision, route=route, keep=keep)
        return jax.jvp(walk, (inputs, kernel.astype(d_kernel.dtype)), (d_inputs, d_kernel))[
            1
        ].hidden

    inputs, kernel, route, keep = primals
    arguments = inputs, kernel.astype(precision), route, keep
    trace, backward = _forward(cell, precision, *arguments), partial(_backward, cell, precision)
    saved = trace, *arguments
    return trace.hidden, linear_map(forward, backward, saved, tangents[:2], trace.hidden)


def _forward(
    cell: Cell, precision: str, inputs: Array, kernel: Array, route: Route, keep: Array
) -> _Trace:
    kernel = kernel.astype(precision)

    def visit(rows: Array, sources: Array, trace: _Trace) -> _Trace:
        gates = add_recurrent(read(inputs, rows), read(trace.hidden, sources), kernel, precision)
        hidden, memory = cell(gates, read(trace.memory, sources))
        made = gates, hidden * keep, memory
        return _Trace(*(write(old, rows, new) for old, new in zip(trace, made, strict=True)))

    states = jnp.zeros((len(inputs), len(kernel) // route.sources.shape[1]))
    return route.walk(visit, _Trace(jnp.zeros_like(inputs), states, states))


def _backward(cell: Cell, precision: str, saved: _Saved, d_outputs: Array) -> tuple[Array, Array]:
    trace, _, kernel, route, keep = saved
    recurrent = kernel.shape[1]

    def visit(rows: Array, sources: Array, d: _Trace) -> _Trace:
        _, pull_back = jax.vjp(cell, read(trace.gates, rows), read(trace.memory, sources))
        d_gates, d_memories = pull_back((read(d.hidden, rows) * keep, read(d.memory, rows)))
        d_hidden = input_gradient(d_gates[:, :recurrent], kernel, precision)
        return _Trace(
            write(d.gates, rows, d_gates),
            d.hidden.at[sources].add(d_hidden.reshape(d_memories.shape), mode="drop"),
            d.memory.at[sources].add(d_memories, mode="drop"),
        )

    start = _Trace(jnp.zeros_like(trace.gates), d_outputs, jnp.zeros_like(d_outputs))
    d_inputs = route.walk(visit, start, backwards=True).gates
    seen = read(trace.hidden, route.sources).reshape(len(d_inputs), -1)
    return d_inputs, kernel_gradient(seen, d_inputs[:, :recurrent], precision)
