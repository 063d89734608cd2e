"""VCTree's trees against SciPy and plain Python."""

from collections import Counter

import jax
import numpy as np
import pytest
from helpers import packed_scenes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import minimum_spanning_tree

from sgg_jax.models import trees
from sgg_jax.models.recurrence import NO_ROW
from sgg_jax.models.rows import object_keys

ROWS = 32
counts = st.lists(st.integers(0, 8), min_size=4, max_size=4)


@jax.jit
def build(scores, batch):
    tree = trees.spanning_trees(scores, batch)
    return tree, trees.binary_routes(tree, batch)


def images(sizes):
    return [
        range(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True) if size
    ]


def prim(scores, rows):
    """The edges in the order of their attachment. `max` keeps the first of equal candidates."""
    inside, edges = [max(rows, key=lambda row: scores[row, rows].sum())], []
    while len(inside) < len(rows):
        candidates = [(p, c) for p in inside for c in rows if c not in inside]
        edges.append(max(candidates, key=lambda edge: scores[edge]))
        inside.append(edges[-1][1])
    return inside[0], edges


@settings(max_examples=40)
@given(counts, st.integers(0, 999))
def test_the_tree_is_scipys_maximum_spanning_tree(sizes, seed):
    scores = np.random.default_rng(seed).random((ROWS, ROWS), np.float32)
    scores = (scores + scores.T) / 2
    tree, _ = jax.device_get(build(scores, packed_scenes(sizes, ROWS)))
    for rows in images(sizes):
        expected = np.argwhere(minimum_spanning_tree(2 - scores[np.ix_(rows, rows)]).toarray())
        edges = {frozenset((row, tree.parent[row])) for row in rows if tree.parent[row] != NO_ROW}
        assert edges == set(map(frozenset, expected + rows.start))


@settings(max_examples=40)
@given(counts, st.integers(0, 999), st.sampled_from([2, 4, 1024]))
def test_directed_and_tied_scores_and_the_binary_form_against_plain_python(sizes, seed, levels):
    scores = np.float32(np.random.default_rng(seed).integers(levels, size=(ROWS, ROWS)) / levels)
    tree, (up, down) = jax.device_get(build(scores, packed_scenes(sizes, ROWS)))
    for rows in images(sizes):
        root, edges = prim(scores, rows)
        order = [root, *(child for _, child in edges)]
        assert down.order[rows].tolist() == order == up.order[rows].tolist()[::-1]
        assert [(tree.parent[child], child) for child in order] == [(NO_ROW, root), *edges]
        assert (down.sources[root, 0], up.sources[root, 1]) == (NO_ROW, NO_ROW)
        for parent in rows:
            children = [child for p, child in edges if p == parent]
            assert [up.sources[parent, 0], *up.sources[children, 1]] == [*children, NO_ROW]
            assert down.sources[children, 0].tolist() == [parent, *children][:-1]


def test_explored_edges_follow_the_softmax_and_report_their_probability():
    scores, draws = np.random.default_rng(3).random((ROWS, ROWS), np.float32), 20_000
    batch, rows = packed_scenes([1, 4, 2, 0], ROWS), range(1, 5)

    def explore(key, scores):
        tree = trees.spanning_trees(scores, batch, object_keys(key, batch))
        return tree, trees.log_probability(scores, tree, batch)

    keys = jax.random.split(jax.random.key(0), draws)
    tree, logs = jax.device_get(jax.jit(jax.vmap(explore, (0, None)))(keys, scores))
    # Images with fewer than three objects have no choice.
    assert (tree.explored[:, [0, 2]] == NO_ROW).all() and not logs[:, [0, 2, 3]].any()

    root, greedy = prim(scores, rows)
    inside, still_greedy, chance, log_choice = [root], 1.0, {}, {None: 0}
    for step, best in enumerate(greedy, 1):
        weights = {(p, c): np.exp(scores[p, c]) for p in inside for c in rows if c not in inside}
        for edge in set(weights) - {best}:
            log_choice[step, *edge] = np.log(weights[edge] / sum(weights.values()))
            chance[step, *edge] = still_greedy * np.exp(log_choice[step, *edge])
        still_greedy *= weights[best] / sum(weights.values())
        inside.append(best[1])

    seen = [
        None if child == NO_ROW else (rank[child], parent[child], child)
        for parent, rank, child in zip(tree.parent, tree.rank, tree.explored[:, 1], strict=True)
    ]
    shares = {choice: count / draws for choice, count in Counter(seen).items()}
    assert shares == pytest.approx({**chance, None: still_greedy}, abs=0.012)
    np.testing.assert_allclose(logs[:, 1], [log_choice[choice] for choice in seen], atol=1e-5)
    # After the explored edge, every edge is the best one left.
    for parent, rank, choice in list(zip(tree.parent, tree.rank, seen, strict=True))[:200]:
        order = sorted(rows, key=lambda row: rank[row])
        for step in range(choice[0] + 1 if choice else 1, len(order)):
            best = scores[np.ix_(order[:step], order[step:])].max()
            assert scores[parent[order[step]], order[step]] == best
