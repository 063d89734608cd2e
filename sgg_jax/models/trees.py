"""Each image's maximum spanning tree, built for a whole packed batch inside one loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from sgg_jax.data.batch import Batch
from sgg_jax.models.recurrence import NO_ROW, Route
from sgg_jax.models.rows import best_in_image, same_image

Scores = Float[Array, "objects objects"]  # of attaching the column's object to the row's


class Tree(NamedTuple):
    parent: Int[Array, " objects"]  # NO_ROW for a root
    rank: Int[Array, " objects"]  # how many of the image's objects were attached before this one
    # The object whose edge was sampled and differs from the greedy one; NO_ROW if there is none.
    explored: Int[Array, " images"]


class _Growing(NamedTuple):
    tree: Tree
    best: Float[Array, " objects"]  # each object's best score from the tree so far
    best_parent: Int[Array, " objects"]
    total: Float[Array, " objects"]  # ln Σ exp of all its scores from the tree so far


def spanning_trees(
    scores: Scores, batch: Batch, keys: Key[Array, " objects"] | None = None
) -> Tree:
    """Prim's algorithm, from the object with the highest mean score.

    Equal scores go to the parent that was attached first, and then to the first object. With
    `keys`, edges are sampled from the softmax of the candidates' scores until one differs from
    the greedy choice.
    """
    scores, rows, image = jax.lax.stop_gradient(scores), jnp.arange(len(scores)), batch.object_image

    def best_of(values: Array, among: Array) -> Array:
        """For each object, the best row of its image."""
        return best_in_image(jnp.where(among, values, -jnp.inf), batch)[image]

    def attach(step: Array, state: _Growing, parent: Array, child: Array) -> _Growing:
        is_child = (rows == child) & (step < batch.object_count[image]) & batch.object_mask
        tree = state.tree._replace(
            parent=jnp.where(is_child, parent, state.tree.parent),
            rank=jnp.where(is_child, step, state.tree.rank),
        )
        offered = scores[child, rows]
        best_parent = jnp.where(offered > state.best, child, state.best_parent)
        best, total = jnp.maximum(offered, state.best), jnp.logaddexp(offered, state.total)
        return _Growing(tree, best, best_parent, total)

    def grow(step: Array, state: _Growing) -> _Growing:
        outside = state.tree.rank == NO_ROW
        tied = outside & (state.best == state.best[best_of(state.best, outside)])
        child = best_of(-state.tree.rank[state.best_parent], tied)
        parent = state.best_parent[child]
        if keys is None:
            return attach(step, state, parent, child)

        noise = jax.vmap(lambda key: jax.random.gumbel(jax.random.fold_in(key, step), (2,)))(keys)
        sampled_child = best_of(state.total + noise[:, 0], outside)
        sampled_parent = best_of(scores[rows, sampled_child] + noise[:, 1], ~outside)
        departs = ((sampled_child != child) | (sampled_parent != parent)) & (
            (state.tree.explored == NO_ROW) & (step < batch.object_count)
        )[image]
        child = jnp.where(departs, sampled_child, child)
        explored = jnp.where(departs, child, state.tree.explored[image])[batch.object_start]
        state = state._replace(tree=state.tree._replace(explored=explored))
        return attach(step, state, jnp.where(departs, sampled_parent, parent), child)

    none, lowest = jnp.full(len(rows), NO_ROW), jnp.full(len(rows), -jnp.inf)
    empty = _Growing(
        Tree(none, none, jnp.full_like(batch.object_start, NO_ROW)), lowest, rows, lowest
    )
    root = best_of(jnp.where(same_image(batch), scores, 0).sum(axis=1), batch.object_mask)
    rooted = attach(jnp.int32(0), empty, none, root)
    return jax.lax.fori_loop(1, batch.object_count.max(), grow, rooted).tree


def log_probability(scores: Scores, tree: Tree, batch: Batch) -> Float[Array, " images"]:
    """ln p of each image's explored edge among the candidates of its step; 0 if it has none."""
    images, child = len(tree.explored), tree.explored
    inside = tree.rank < tree.rank[child][batch.object_image]
    candidate = same_image(batch) & inside[:, None] & ~inside
    member = batch.object_image == jnp.arange(images)[:, None]
    # Scores lie in [0, 1], so the exponentials need no shift.
    total = (member * jnp.where(candidate, jnp.exp(scores), 0).sum(axis=1)).sum(axis=1)
    found = (child != NO_ROW) & (batch.object_count > 0)
    chosen = scores[tree.parent[child], child]
    return jnp.where(found, chosen - jnp.log(jnp.where(found, total, 1)), 0)


def binary_routes(tree: Tree, batch: Batch) -> tuple[Route, Route]:
    """The bottom-up and top-down routes of the left-child, right-sibling form of a tree."""
    rows = jnp.arange(len(tree.rank))

    def first_attached(among: Bool[Array, "objects objects"]) -> Array:
        return jnp.where(
            among.any(axis=1), jnp.where(among, tree.rank, NO_ROW).argmin(axis=1), NO_ROW
        )

    siblings = (tree.parent[:, None] == tree.parent) & (tree.parent != NO_ROW)
    left = first_attached(rows[:, None] == tree.parent)
    right = first_attached(siblings & (tree.rank[:, None] < tree.rank))
    children = jnp.stack([left, right], axis=1)
    above = jnp.full(len(rows), NO_ROW).at[children].set(rows[:, None], mode="drop")
    # A node is attached after its parent and its elder siblings, so ranks order both routes.
    return Route.by_key(batch, -tree.rank, children), Route.by_key(batch, tree.rank, above[:, None])
