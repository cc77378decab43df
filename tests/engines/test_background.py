"""Background values, by every method, against brute force over mixtures of rows."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import oracle
import pytest
from forests import (
    DESCENT,
    TABLES,
    Run,
    chain_forest,
    changed,
    complete_forest,
    hard_rows,
    random_forest,
)
from oracle import assert_close
from scipy.special import expit

from skshap_gpu._forest._links import logistic
from skshap_gpu._forest._trees import added, predict_raw

RULES = ("float32_input", "missing_value", "truncates_negatives")


@cache
def random_case(seed, n_background=20, **settings):
    forest = random_forest(seed, **settings)
    rows, background = hard_rows(forest, seed, 9), hard_rows(forest, seed + 1000, n_background)
    np.testing.assert_allclose(predict_raw(forest, rows), oracle.predict(forest, rows), atol=1e-12)
    game = oracle.mixture_game(partial(predict_raw, forest), rows, background)
    return forest, rows, background, game


@pytest.mark.parametrize("table_features", [3, 10])
@pytest.mark.parametrize("seed", range(8))
def test_random_forests(seed, table_features, every_device, background_method):
    tuning = replace(background_method, leaf_table_features=table_features)
    forest, rows, background, game = random_case(seed, [1, 20, 70][seed % 3])
    banzhaf, game = seed % 4 == 3, game.mean(axis=2)
    run = Run(forest, every_device, background, banzhaf=banzhaf, tuning=tuning)
    assert_close(run.values(rows), oracle.brute_values(game, banzhaf))
    matrix = run.matrix(rows)
    assert_close(matrix, oracle.brute_matrix(game, banzhaf))
    np.testing.assert_array_equal(matrix, matrix.swapaxes(2, 3))
    np.testing.assert_allclose(run.expected(), game[0, 0], atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_the_descent_of_a_forest_that_is_too_deep_for_lanes(seed, every_device):
    bushy, rows, background, _ = random_case(seed, 140, n_outputs=1, width=1, categorical=(0,))
    deep = changed(chain_forest(seed, 40, 6), **{name: getattr(bushy, name) for name in RULES})
    forest = added([bushy, deep])
    game = oracle.mixture_game(partial(predict_raw, forest), rows, background).mean(axis=2)
    run = Run(forest, every_device, background, tuning=DESCENT)
    assert_close(run.values(rows), oracle.brute_values(game))
    assert_close(run.matrix(rows), oracle.brute_matrix(game))


@cache
def long_path_case(depth, n_features):
    forest, rng = chain_forest(depth, depth, n_features), np.random.default_rng(depth)
    strays = rng.random((16, n_features)) < np.tile([0, 1, 2, 5], 4)[:, None] / n_features
    rows, background = np.split(np.where(strays, rng.random(strays.shape), 2), [5])
    strayed = np.flatnonzero(strays[:5].any(axis=0))[[0, 1, -1]].tolist()
    pairs = ((strayed[0], strayed[2]), (strayed[1], strayed[2]))
    wanted = [*([f] for f in strayed), *pairs]
    return (
        forest,
        rows,
        background,
        strayed,
        pairs,
        oracle.by_leaf(forest, rows, wanted, background),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "n_features"), [(14, 14), (32, 32), (33, 33), (150, 70), (2000, 5)]
)
@pytest.mark.parametrize("tuning", [TABLES, DESCENT], ids=["tables", "descent"])
def test_long_paths(depth, n_features, tuning, every_device):
    forest, rows, background, features, pairs, expected = long_path_case(depth, n_features)
    run = Run(forest, every_device, background, tuning=tuning)
    values = run.values(rows)
    found = np.concatenate([values[..., features], run.values(rows, pairs)[..., n_features:]], -1)
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(values).max())
    assert_close(values.sum(axis=2) + run.expected(), oracle.predict(forest, rows))


@pytest.mark.parametrize(
    ("seed", "n_background", "slope"), [(1, 5, 1.0), (2, 600, 2.0), (4, 9, 30.0)]
)
def test_probabilities(seed, n_background, slope, every_device):
    forest, rows, background, game = random_case(seed, n_background, n_outputs=1, width=1)
    forest = changed(forest, link=logistic(slope=slope))
    before, after = game[0], game[-1]
    gap = np.where(after == before, 1, after - before)
    flat = slope * expit(slope * after) * expit(-slope * after)
    chord = np.where(after == before, flat, (expit(slope * after) - expit(slope * before)) / gap)
    rescaled = (game * chord).mean(axis=2)
    run = Run(forest, every_device, background, probability=True)
    assert_close(run.values(rows), oracle.brute_values(rescaled))
    assert_close(run.matrix(rows), oracle.brute_matrix(rescaled))
    assert_close(run.values(rows).sum(axis=2) + run.expected(), expit(slope * after[:, 0]))


def test_summaries_cut_into_parts(method, device):
    forest, rows, background, game = random_case(5, 70)
    run = Run(forest, device, background, tuning=replace(method, part_bytes=1))
    assert len(run.programs()) > forest.n_trees or method == TABLES
    assert_close(run.values(rows), oracle.brute_values(game.mean(axis=2)))
    np.testing.assert_allclose(run.expected(), game[0, 0].mean(axis=0), atol=1e-12)


@pytest.mark.parametrize("n_background", [15, 16, 17, 127, 128, 129, 300])
def test_the_descent_with_any_number_of_tiles(n_background, every_device):
    forest, rows, background, game = random_case(3, n_background)
    assert_close(
        Run(forest, every_device, background, tuning=DESCENT).values(rows),
        oracle.brute_values(game.mean(2)),
    )


def test_the_descent_cuts_many_pairs_into_parts(device):
    forest, rows, background, game = random_case(5, 70)
    run = Run(forest, device, background, tuning=replace(DESCENT, part_bytes=1))
    assert len(run.programs("matrix")) > 1
    assert_close(run.matrix(rows), oracle.brute_matrix(game.mean(axis=2)))


@pytest.mark.parametrize(
    ("depth", "n_background", "descends"), [(13, 100, True), (13, 5000, False), (6, 100, False)]
)
def test_only_deep_trees_with_a_small_background_are_descended(depth, n_background, descends):
    forest = complete_forest(0, 1, depth, 12)
    plan = Run(forest, "cpu", hard_rows(forest, 0, n_background)).plan()
    assert ("descent" in plan.methods) == descends


def test_a_shallow_model_does_the_same_work_for_any_background():
    forest, rng = complete_forest(0, 4, 6, 12), np.random.default_rng(0)
    runs = [Run(forest, "cpu", rng.normal(size=(size, 12))) for size in (100, 100_000)]
    (small,), (large,) = (run.programs() for run in runs)
    assert small.work == large.work


def test_a_huge_leaf_that_no_row_reaches_costs_no_precision(device, background_method):
    forest = chain_forest(3, 6, 6)
    forest = changed(forest, value=np.where(np.arange(13)[:, None] == 1, 1e9, forest.value))
    rows = np.random.default_rng(0).uniform(0.3, 2, (20, 6))
    rows[:, 0] = 2
    game = oracle.mixture_game(partial(predict_raw, forest), rows[:8], rows[8:]).mean(axis=2)
    assert_close(
        Run(forest, device, rows[8:], tuning=background_method).values(rows[:8]),
        oracle.brute_values(game),
    )


def test_a_path_with_too_many_features_to_weigh_is_refused():
    tuning = replace(DESCENT, most_tree_bytes=4 * 99**2)
    with pytest.raises(MemoryError, match="so many features on its paths"):
        Run(chain_forest(0, 100, 100), "cpu", np.zeros((2, 100)), tuning=tuning).programs()
