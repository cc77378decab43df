"""What is particular to the tables: their limits, their choice, and how they are built."""

from dataclasses import replace

import numpy as np
import oracle
import pytest
from forests import (
    AUTO,
    TABLES,
    Run,
    build_forest,
    chain_forest,
    changed,
    complete_forest,
    hard_rows,
    tables_of,
    walk_of,
)
from numpy.testing import assert_array_equal
from oracle import assert_close

from skshap_gpu._forest._trees import LEAF, predict_raw
from skshap_gpu._layout import _tables
from skshap_gpu._machine._native import cpu_module


def assert_matches_oracle(forest, device, rows, background=None, pairs=(), tuning=TABLES):
    run = Run(forest, device, background, tuning=tuning)
    used = forest.used_features.tolist()
    expected = oracle.by_leaf(forest, rows, [[feature] for feature in used], background)
    assert_close(run.values(rows)[..., used], expected)
    if pairs:
        expected = oracle.by_leaf(forest, rows, pairs, background)
        assert_close(run.values(rows, pairs)[..., forest.n_features :], expected)
    return run.programs()[0]


@pytest.mark.parametrize("n_background", [0, 7])
def test_a_shallow_model_is_all_tables(n_background, every_device):
    forest = complete_forest(0, 12, 5, 14)
    background = hard_rows(forest, 1, n_background) if n_background else None
    pairs = ((0, 1), (5, 2), (13, 4))
    program = assert_matches_oracle(
        forest, every_device, hard_rows(forest, 0, 9), background, pairs, AUTO
    )
    assert walk_of(program) is None


@pytest.mark.parametrize("n_trees", [1, 10])
def test_a_deep_model_is_all_walk(n_trees):
    (program,) = Run(complete_forest(0, n_trees, 11, 200), "cpu").programs()
    assert tables_of(program) is None


def test_a_symmetric_tree_is_one_patch():
    shapes = [lambda level, _, tree=tree: tree + level if level < 8 else None for tree in range(80)]
    forest = build_forest(np.random.default_rng(0), shapes, 88, odd=False)
    forest = changed(forest, threshold=0 * forest.threshold, missing_left=forest.left < 0)
    (program,) = Run(forest, "cpu").programs()
    assert walk_of(program) is None
    assert len(tables_of(program).patches) == 1 + forest.n_trees


@pytest.mark.parametrize("n_background", [0, 7])
@pytest.mark.parametrize(("depth", "n_features"), [(12, 12), (100, 3)])
def test_long_paths_go_to_the_walk(depth, n_features, n_background, every_device):
    forest, rng = chain_forest(0, depth, n_features), np.random.default_rng(0)
    rows = np.where(rng.random((19, n_features)) < 0.1, rng.random((19, n_features)), 2)
    background = rows[-n_background:] if n_background else None
    program = assert_matches_oracle(forest, every_device, rows, background, ((0, 2),))
    assert tables_of(program)
    assert walk_of(program)


def test_more_columns_than_a_sketch_has_bits(every_device):
    forest = complete_forest(0, 60, 3, 300)
    roots = forest.tree_start[:-1][:9]
    pairs = tuple(tuple(forest.feature[root : root + 2].tolist()) for root in roots)
    program = assert_matches_oracle(forest, every_device, hard_rows(forest, 0, 5), None, pairs)
    assert program.encoding.n_columns > 128


@pytest.mark.parametrize("kind", ["stumps", "categories"])
def test_axes_with_many_steps_have_maps(kind, every_device):
    if kind == "stumps":
        forest = complete_forest(0, 700, 1, 2)
    else:
        forest = complete_forest(1, 6, 5, 8, categorical=range(8))
    assert len(
        tables_of(assert_matches_oracle(forest, every_device, hard_rows(forest, 0, 40))).maps
    )


@pytest.mark.slow
def test_a_feature_with_too_many_thresholds_goes_to_the_walk(device):
    rng = np.random.default_rng(0)
    shapes = [lambda level, _: 0 if level < 16 else None] * 2
    shapes += [lambda level, _: rng.integers(3) if level < 4 else None] * 3
    forest = build_forest(rng, shapes, 3, odd=False)
    forest = changed(forest, threshold=rng.normal(size=len(forest.left)))
    rows = rng.normal(size=(50, 3))
    for background in (None, rows[:3]):
        run = Run(forest, device, background, tuning=TABLES)
        (program,) = run.programs()
        assert program.encoding.columns["n_thresholds"].max() > 2**16
        assert tables_of(program)
        assert_close(run.values(rows).sum(axis=2) + run.expected(), predict_raw(forest, rows))


@pytest.mark.parametrize("pairs", [(), "all"])
@pytest.mark.parametrize("budget", [2**12, 2**16, 2**18])
def test_tables_stay_within_their_budget(budget, pairs):
    tuning = replace(TABLES, table_bytes=budget)
    forest = complete_forest(0, 40, 6, 12, categorical=[3])
    (program,) = Run(forest, "cpu", hard_rows(forest, 0, 3), tuning=tuning).programs(pairs)
    assert walk_of(program)
    assert tables_of(program) is None or tables_of(program).nbytes < budget + 1000


@pytest.mark.parametrize("n_background", [0, 3000])
def test_tables_are_the_same_on_any_number_of_threads(n_background, device, monkeypatch):
    monkeypatch.setattr(_tables, "_SECTION_SPLITS", 300)
    monkeypatch.setattr(_tables, "_COUNTED_CELLS", 1)
    forest = complete_forest(0, 60, 5, 9, n_outputs=2, categorical=[1])
    rows = hard_rows(forest, 0, 5000)
    runs = [Run(forest, device, rows[:n_background] if n_background else None) for _ in "ab"]
    values = runs[0].values(rows)
    assert_array_equal(runs[1].values(rows, n_threads=5), values)
    assert_array_equal(runs[1].expected(), runs[0].expected())
    assert_close(values.sum(axis=2) + runs[0].expected(), predict_raw(forest, rows))


def test_a_small_feature_stays_accurate_beside_a_huge_one(device):
    shapes = [lambda level, _: level if level < 2 else None]
    forest = build_forest(np.random.default_rng(0), shapes, 2, odd=False)
    value = np.where(forest.left == LEAF, [0, 0, 1e6, 1e6 + 1, 0, -1e6, -1e6 + 2], 0)
    forest, rows = changed(forest, value=value[:, None]), hard_rows(forest, 0, 20)
    expected = oracle.brute_values(oracle.cover_game(forest, rows))
    assert_close(Run(forest, device, tuning=TABLES).values(rows)[..., 1], expected[..., 1])


def test_the_builder_checks_the_arrays_that_it_fills():
    run, native = Run(complete_forest(0, 9, 4, 4), "cpu"), cpu_module()
    splits, (program,) = run.solver.planners[0].ordered.splits(), run.programs()
    plan = _tables.Patches(splits, run.columns(), None, AUTO.table_bytes)._plan
    entries, counts = tables_of(program).entries, np.zeros(len(tables_of(program).entries))
    records, rows, reached = (
        (tables_of(program).on_host(), program.encoding.on_host()),
        np.zeros((3, 4)),
        np.zeros(1),
    )
    for call, cause in [
        (lambda: native.fill_tables(plan, None, entries[1:], reached, 1), "wrong shape"),
        (lambda: native.fill_tables(plan, counts[1:], entries, reached, 1), "wrong shape"),
        (lambda: native.fill_tables(plan, None, counts, reached, 1), "wrong type"),
        (lambda: native.fill_tables(splits.owner, None, entries, reached, 1), "incorrect name"),
        (lambda: native.count_background(*records, rows, None, counts[1:], 1), "wrong shape"),
        (lambda: native.count_background(*records, rows[:, :1], None, counts, 1), "too few"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
