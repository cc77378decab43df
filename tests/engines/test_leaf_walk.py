"""Trees whose leaves are mostly zero. The tests of path-dependent values take this walk too."""

import numpy as np
import oracle
import pytest
from forests import LEAVES, Run, chain_forest, complete_forest, hard_rows, with_pure_leaves
from oracle import assert_close

from skshap_gpu._forest._trees import predict_raw


@pytest.mark.parametrize("n_features", [*range(1, 20), 25, 32])
def test_paths_of_every_length(n_features, every_device):
    forest, rng = chain_forest(0, n_features + 3, n_features), np.random.default_rng(0)
    strays = rng.random((5, n_features)) < np.array([0, 0.05, 0.2, 0.5, 1])[:, None]
    rows, wanted = np.where(strays, rng.random(strays.shape), 2), [0, n_features - 1]
    run = Run(forest, every_device, tuning=LEAVES)
    assert run.plan().methods == {"leaf_walk"}
    expected = oracle.by_leaf(forest, rows, [[feature] for feature in wanted])
    assert_close(run.values(rows)[..., wanted], expected)


@pytest.mark.parametrize(
    ("depth", "n_features", "method"),
    [(33, 33, "path_walk"), (127, 4, "leaf_walk"), (128, 4, "path_walk")],
)
def test_trees_past_the_limits_take_the_path_walk(depth, n_features, method, device):
    forest, rows = chain_forest(0, depth, n_features), np.full((1, n_features), 2.0)
    run = Run(forest, device, tuning=LEAVES)
    assert run.plan().methods == {method}
    assert_close(run.values(rows).sum(axis=2) + run.expected(), predict_raw(forest, rows))


def test_only_pure_leaves_are_taken_one_by_one(device):
    dense = complete_forest(0, 1, 11, 40, n_outputs=30, width=30)
    assert Run(dense, device).plan().methods == {"path_walk"}
    run, rows = Run(pure := with_pure_leaves(dense), device), hard_rows(dense, 0, 20)
    assert "leaf_walk" in run.plan().methods
    assert_close(run.values(rows).sum(axis=2) + run.expected(), oracle.predict(pure, rows))
