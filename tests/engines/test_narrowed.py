"""A GPU sends the host only a result's distinct columns. None of this needs a GPU."""

from dataclasses import replace

import numpy as np
import pytest
from forests import Run, complete_forest, hard_rows
from numpy.testing import assert_array_equal

from skshap_gpu._machine._native import cpu_module, record
from skshap_gpu._machine._resources import Copier


def values_of(program, rows):
    values = np.empty((len(rows), program.n_columns), rows.dtype)
    cpu_module().explain_rows(program.on_host, rows, False, values, None, 1)
    return values


@pytest.mark.parametrize("outputs_last", [False, True])
@pytest.mark.parametrize(("n_features", "pairs"), [(9, "matrix"), (60, "matrix"), (400, ())])
def test_the_distinct_columns_give_the_whole_result(n_features, pairs, outputs_last, method):
    forest = complete_forest(0, 12, 4, n_features, n_outputs=3)
    rows, run = hard_rows(forest, 0, 20), Run(forest, "cpu", tuning=method)
    columns = replace(run.columns(pairs), outputs_last=outputs_last)
    (program,) = run.solver.planners[0].programs(columns)
    whole, narrowed = values_of(program, rows), program.narrowed
    with Copier() as copier:
        copier.expand(values_of(narrowed.program, rows), narrowed.cells, found := whole + 1)
    assert_array_equal(found, whole)


def test_a_result_whose_columns_all_differ_is_sent_whole():
    (program,) = Run(complete_forest(0, 12, 4, 9), "cpu").programs()
    assert program.narrowed is None


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("share", [0, 0.01, 1])
@pytest.mark.parametrize("shape", [(1, 1), (9000, 7), (40, 2048), (3, 70_001)])
def test_expanding_at_any_address(shape, share, dtype):
    rng = np.random.default_rng(0)
    places = np.flatnonzero(rng.random(shape[1]) < share)
    cells = np.empty(len(places), record("ExpandedCell"))
    cells["place"], cells["source"] = places, rng.integers(5, size=len(places))
    narrow, expected = rng.random((shape[0], 5)).astype(dtype), np.zeros(shape, dtype)
    expected[:, places] = narrow[:, cells["source"]]
    for lead in (1, 6, 16):
        memory = np.ones(expected.size + lead + 1, dtype)
        wide = memory[lead:-1].reshape(shape)
        with Copier(3, 2**30, wide) as copier:
            copier.expand(narrow, cells, wide)
        assert_array_equal(wide, expected)
        assert memory[lead - 1] == memory[-1] == 1
