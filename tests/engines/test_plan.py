"""A plan says what will be built, before anything is."""

from dataclasses import replace

import pytest
from forests import WALK, Run, complete_forest, hard_rows

from skshap_gpu._planning import _planner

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
