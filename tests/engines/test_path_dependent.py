"""Path-dependent values against the oracle, by every method, engine and instruction set."""

from dataclasses import replace
from functools import cache

import numpy as np
import oracle
import pytest
from forests import (
    TABLES,
    WALK,
    Run,
    chain_forest,
    changed,
    complete_forest,
    hard_rows,
    random_forest,
    walk_of,
    with_pure_leaves,
)
from oracle import assert_close

from skshap_gpu._forest._links import IDENTITY, PROBABILITY
from skshap_gpu._forest._trees import LEAF


@cache
def random_case(seed):
    forest = random_forest(seed)
    rows = hard_rows(forest, seed, 40)
    if seed % 3 == 0:
        with np.errstate(over="ignore"):
            rows = rows.astype(np.float32)
    return forest, rows, oracle.cover_game(forest, rows)


def test_the_two_oracles_agree():
    forest, rows, game = random_case(1)
    by_leaf = oracle.by_leaf(forest, rows, [[0], [3], [1, 2]])
    brute = [oracle.attribute(game, features) for features in ([0], [3], [1, 2])]
    assert_close(by_leaf, np.stack(brute, axis=-1), 1e-12)


@pytest.mark.parametrize("seed", range(40))
def test_values_of_random_forests(seed, every_device, method):
    forest, rows, game = random_case(seed)
    run = Run(forest, every_device, tuning=method)
    assert_close(run.values(rows), oracle.brute_values(game))
    np.testing.assert_allclose(run.expected(), game[0, 0], atol=1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_interactions_of_random_forests(seed, every_device, method):
    forest, rows, game = random_case(seed)
    matrix = Run(forest, every_device, tuning=method).matrix(rows)
    assert_close(matrix, oracle.brute_matrix(game))
    np.testing.assert_array_equal(matrix, matrix.swapaxes(2, 3))


@pytest.mark.parametrize("seed", range(8))
def test_banzhaf(seed, every_device, method):
    forest, rows, game = random_case(seed)
    run = Run(forest, every_device, banzhaf=True, tuning=method)
    assert_close(run.values(rows), oracle.brute_values(game, banzhaf=True))
    assert_close(run.matrix(rows), oracle.brute_matrix(game, banzhaf=True))


@pytest.mark.parametrize("pairs", ["all", ((4, 1), (0, 5), (1, 2))])
def test_pair_columns_take_from_their_features(pairs, device, method):
    forest, rows, game = random_case(4)
    listed = list(zip(*np.triu_indices(6, 1), strict=True)) if pairs == "all" else pairs
    expected = oracle.brute_values(game)
    indices = [oracle.attribute(game, pair) for pair in listed]
    for pair, index in zip(listed, indices, strict=True):
        expected[..., list(pair)] -= index[..., None] / 2
    expected = np.concatenate([expected, np.stack(indices, axis=-1)], axis=-1)
    assert_close(Run(forest, device, tuning=method).values(rows, pairs), expected)


@cache
def long_path_case(depth, n_features):
    forest, rng = chain_forest(depth, depth, n_features), np.random.default_rng(depth)
    strays = rng.random((6, n_features)) < np.array([0, 0.01, 0.03, 0.1, 0.5, 1])[:, None]
    rows = np.where(strays, rng.random(strays.shape), 2)
    last = n_features - 1
    wanted = [[0], [last // 2], [last], [0, last], [last - 1, last]]
    return forest, rows, wanted, oracle.by_leaf(forest, rows, wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "n_features"),
    [(9, 9), (12, 12), (14, 14), (16, 16), (17, 17), (120, 40), (200, 200), (10_000, 4)],
)
def test_long_paths(depth, n_features, every_device):
    forest, rows, wanted, expected = long_path_case(depth, n_features)
    run = Run(forest, every_device)
    values, matrix = run.values(rows), run.matrix(rows)
    found = [values[..., f[0]] if len(f) == 1 else 2 * matrix[..., f[0], f[1]] for f in wanted]
    np.testing.assert_allclose(np.stack(found, -1), expected, atol=1e-5 * np.abs(values).max())
    assert_close(matrix.sum(axis=3), values)
    assert_close(values.sum(axis=2) + run.expected(), oracle.predict(forest, rows))


@pytest.mark.parametrize("outputs", [None, [5, 0, 2]])
@pytest.mark.parametrize("depth", [3, 6])
def test_dense_vector_leaves_share_a_walk(depth, outputs, every_device):
    forest = complete_forest(0, 3, depth, 7, n_outputs=7, width=7)
    rows = hard_rows(forest, 0, 20)
    game = oracle.cover_game(forest, rows)[..., outputs or slice(None)]
    run = Run(forest, every_device, outputs=outputs, tuning=WALK)
    assert walk_of(run.programs()[0]).width > 1
    assert_close(run.values(rows), oracle.brute_values(game))
    assert_close(run.matrix(rows), oracle.brute_matrix(game))


def test_pure_vector_leaves_are_walked_class_by_class(device):
    forest = with_pure_leaves(complete_forest(1, 2, 6, 5, n_outputs=20, width=20))
    rows, run = hard_rows(forest, 1, 20), Run(forest, device, tuning=WALK)
    (program,) = run.programs()
    assert len(walk_of(program).splits) < 6 * np.count_nonzero(forest.left != LEAF)
    assert_close(run.values(rows), oracle.brute_values(oracle.cover_game(forest, rows)))


@cache
def tree_on_one_feature(depth):
    return complete_forest(2, 1, depth, 1)


@cache
def many_thresholds_case(n_thresholds):
    forest = tree_on_one_feature(8 if n_thresholds < 256 else 16)
    order = np.cumsum(forest.left != LEAF) % n_thresholds
    forest = changed(forest, threshold=order.astype(float))
    rows = np.array([np.nan, -1, 0, 0.5, 77, *(n_thresholds - np.arange(3.0))])[:, None]
    return forest, rows, oracle.predict(forest, rows)


@pytest.mark.slow
@pytest.mark.parametrize("n_thresholds", [254, 255, 31_742, 31_743, 31_744, 65_534, 65_535])
def test_keys_at_the_limit_of_each_width(n_thresholds, device, method):
    forest, rows, predicted = many_thresholds_case(n_thresholds)
    run = Run(forest, device, tuning=method)
    assert_close(run.values(rows)[..., 0] + run.expected(), predicted)


@pytest.mark.parametrize(("scale", "offset"), [(1e-60, 0), (1e60, 0), (1, 1e7)])
def test_leaves_outside_the_reach_of_float32(scale, offset, device, method):
    forest, rows, game = random_case(2)
    far = changed(forest, value=forest.value * scale + offset)
    assert_close(Run(far, device, tuning=method).values(rows) / scale, oracle.brute_values(game))


@pytest.mark.parametrize(
    ("usual", "highest", "link"), [(1e6, 1e6, IDENTITY), (1e6, 1e7, IDENTITY), (1, 1, PROBABILITY)]
)
def test_a_rare_zero_does_not_blur_leaves_that_are_close(usual, highest, link, device, method):
    forest, rows = chain_forest(3, 6, 6), np.full((1, 6), 2.0)
    cover, value = forest.cover.copy(), usual * (1 - 1e-6 * np.abs(forest.value))
    rare = np.flatnonzero(forest.left == LEAF)[:2]
    cover[rare], value[rare, 0] = 1e-9, (0, highest)
    forest = changed(forest, cover=cover, value=value, link=link)
    assert_close(
        Run(forest, device, tuning=method).values(rows),
        oracle.brute_values(oracle.cover_game(forest, rows)),
    )


def test_a_rare_huge_leaf_does_not_blur_the_rows_that_miss_it(device, method):
    forest = chain_forest(3, 6, 6)
    cover, value = forest.cover.copy(), forest.value.copy()
    cover[1], value[1] = 1e-6, 1e6
    forest, rows = changed(forest, cover=cover, value=value), np.full((1, 6), 2.0)
    assert_close(
        Run(forest, device, tuning=method).values(rows),
        oracle.brute_values(oracle.cover_game(forest, rows)),
    )


def test_a_layout_cut_into_parts(method, device):
    forest, rows, game = random_case(5)
    run = Run(forest, device, tuning=replace(method, part_bytes=1))
    assert len(run.programs("matrix")) > 1 or method == TABLES
    assert_close(run.matrix(rows), oracle.brute_matrix(game))


@pytest.mark.parametrize("n_trees", [0, 3])
def test_a_forest_without_splits(n_trees, device):
    run = Run(complete_forest(0, n_trees, 0, 4), device)
    np.testing.assert_array_equal(run.matrix(np.ones((3, 4))), np.zeros((3, 1, 4, 4)))


def test_a_thousand_features_on_one_path_add_up(device):
    forest = chain_forest(0, 1000, 1000)
    rows = np.where(np.random.default_rng(0).random((5, 1000)) < 0.002, 0, 2.0)
    run = Run(forest, device)
    assert_close(run.values(rows).sum(axis=2) + run.expected(), oracle.predict(forest, rows))
