"""A plan says what will be built, before anything is."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from forests import WALK, Run, complete_forest, hard_rows
from sklearn.datasets import make_friedman1
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor, RandomForestRegressor

from skshap_gpu._models._read import read
from skshap_gpu._planning import _planner
from skshap_gpu._planning._request import Tuning

FOREST = complete_forest(0, 6, 7, 9)


@pytest.mark.parametrize("pairs", [(), "matrix"])
@pytest.mark.parametrize("n_background", [0, 40])
def test_what_is_built_is_what_was_planned(n_background, pairs, background_method):
    background = hard_rows(FOREST, 0, n_background) if n_background else None
    run = Run(FOREST, "cpu", background, tuning=background_method)
    for steps, program in zip(run.plan(pairs).parts, run.programs(pairs), strict=True):
        assert [step.method for step in steps] == [method.name for method in program.methods]
        assert 1 / 5 < sum(step.n_bytes for step in steps) / program.part.nbytes < 5


def test_planning_builds_nothing_and_gives_equal_plans(monkeypatch):
    monkeypatch.delattr(_planner, "lay_out_part")
    first, second = (Run(FOREST, "cpu").plan() for _ in range(2))
    assert first.parts
    assert first == second


def test_parts_take_each_tree_against_each_background_row_once():
    run = Run(FOREST, "cpu", hard_rows(FOREST, 0, 40), tuning=replace(WALK, part_bytes=1))
    steps = [step for part in run.plan().parts for step in part]
    assert len(steps) > FOREST.n_trees
    taken = [(tree, row) for step in steps for tree in step.trees for row in step.background_rows]
    assert sorted(taken) == [(tree, row) for tree in range(FOREST.n_trees) for row in range(40)]


@cache
def deep_forest():
    X = np.random.default_rng(0).normal(size=(10_000, 20))
    model = ExtraTreesRegressor(2, random_state=0).fit(X[:4000], X[:4000].sum(axis=1))
    return read(model).ensemble.members[0].forest, X


def test_a_deep_forest_descends_where_its_leaves_would_have_long_lists():
    forest, X = deep_forest()
    assert Run(forest, "cpu", X).plan().methods == {"descent"}


def test_a_background_of_few_distinct_rows_is_summarized():
    forest, X = deep_forest()
    assert "background_walk" in Run(forest, "cpu", np.tile(X[:20], (500, 1))).plan().methods


def test_summaries_of_a_small_background_are_not_repaid():
    forest = complete_forest(0, 10, 11, 10)
    assert "descent" in Run(forest, "cpu", hard_rows(forest, 0, 16)).plan().methods


def test_summaries_past_their_budget_give_way_to_the_descent():
    rows = hard_rows(FOREST, 0, 400)
    assert "descent" not in Run(FOREST, "cpu", rows).plan().methods
    assert Run(FOREST, "cpu", rows, tuning=Tuning(summary_bytes=999)).plan().methods == {"descent"}


def test_a_sample_of_leaves_tells_the_size_of_the_summaries():
    forest, X = deep_forest()
    tuning = Tuning(table_bytes=0, leaf_table_features=0)
    run = Run(forest, "cpu", np.tile(X[:5], (400, 1)), tuning=tuning)
    ((step,),), (program,) = run.plan().parts, run.programs()
    assert step.n_bytes == pytest.approx(program.part.nbytes, rel=0.2)
    assert step.row_work == pytest.approx(program.work, rel=0.2)


@pytest.mark.parametrize(("n_features", "method"), [(2, "tables"), (10, "path_walk")])
def test_large_trees_get_tables_only_for_a_large_gain(n_features, method):
    X, y = make_friedman1(3000, random_state=0)
    model = RandomForestRegressor(2, random_state=0).fit(X[:, :n_features], y)
    assert Run(read(model).ensemble.members[0].forest, "cpu").plan().parts[0][0].method == method


def test_a_booster_of_long_thin_trees_keeps_its_summaries():
    X, y = make_friedman1(1000, random_state=0)
    model = GradientBoostingRegressor(
        n_estimators=10, max_depth=14, max_leaf_nodes=255, random_state=0
    ).fit(X, y)
    assert "tables" in Run(read(model).ensemble.members[0].forest, "cpu", X[:100]).plan().methods
