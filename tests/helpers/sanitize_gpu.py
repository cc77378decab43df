"""Runs each kind of kernel on a few rows, since compute-sanitizer is too slow for the tests."""

from unittest import mock

import cupy
import numpy as np
from forests import (
    DESCENT,
    LEAVES,
    Run,
    chain_forest,
    changed,
    complete_forest,
    effects_of,
    hard_rows,
    random_forest,
)
from oracle import assert_close
from scipy import sparse
from sklearn.tree import DecisionTreeRegressor

from skshap_gpu import ShapTransformer
from skshap_gpu._engines._cuda import _kernels
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._grids import axis_at
from skshap_gpu._forest._links import Link, LinkKind, logistic

# Without the pool every allocation has its own bounds.
cupy.cuda.set_allocator(None)

FORESTS = {
    "lopsided": random_forest(1),
    "categories": complete_forest(0, 9, 6, 9, categorical=[2]),
    "wide": complete_forest(0, 3, 8, 700),
    "vector leaves": complete_forest(0, 2, 5, 6, n_outputs=5, width=5),
    "tables and walk": complete_forest(0, 2, 9, 11),
    "maps": complete_forest(0, 700, 1, 2),
    "deep": chain_forest(0, 200, 40),
}

for name, forest in FORESTS.items():
    rows, background = hard_rows(forest, 0, 3 if name == "deep" else 131), hard_rows(forest, 1, 5)
    pairs = ((0, 1),) if name == "wide" else "matrix"
    questions = [({}, ()), ({}, pairs), ({"background": background}, ())]
    if name == "categories":
        forest = changed(forest, link=logistic())
        questions.append(({"background": background, "probability": True}, "all"))
        questions.append(({"background": hard_rows(forest, 1, 3000), "probability": True}, ()))
    if name == "vector leaves":
        forest = changed(forest, link=Link(LinkKind.SOFTMAX))
        questions.append(({"background": background, "probability": True}, ()))
    for question, wanted in questions:
        on_gpu, on_cpu = (Run(forest, d, **question).values(rows, wanted) for d in ("cuda", "cpu"))
        assert_close(on_gpu, on_cpu)
        with mock.patch.object(_kernels, "_MOST_FEW_ROWS_BLOCKS", 0):
            assert (Run(forest, "cuda", **question).values(rows, wanted) == on_gpu).all()
    for wanted in ((), pairs):
        runs = (Run(forest, d, hard_rows(forest, 1, 131), tuning=DESCENT) for d in ("cuda", "cpu"))
        assert_close(*(run.values(rows[:5], wanted) for run in runs))
    assert_close(*(Run(forest, d, tuning=LEAVES).values(rows) for d in ("cuda", "cpu")))
    print(name, "agrees with the CPU", flush=True)

LINKED = [
    ("exact", False, ()),
    ("exact", False, "all"),
    ("sample", False, ()),
    ("sample", True, ()),
]
for n_outputs in (1, 9):
    forest = complete_forest(0, 40, 4, 12, n_outputs=n_outputs, categorical=[2])
    forest = changed(forest, link=Link(LinkKind.SOFTMAX) if n_outputs > 1 else logistic())
    rows = hard_rows(forest, 0, 35)
    for method, banzhaf, pairs in LINKED:
        options = {"probability": True, "link_method": method, "banzhaf": banzhaf, "tol": 1.0}
        runs = (Run(forest, d, rows[3:5], **options) for d in ("cuda", "cpu"))
        assert_close(*(run.values(rows[:3], pairs) for run in runs))
    effects = effects_of(forest, rows)
    axes = [axis_at(effects.table, 1, np.linspace(-2, 2, 130))]
    assert_close(*(effects.individual(axes, Runtime(d, 1)) for d in ("cuda", "cpu")))
print("cubes, chains and curves agree with the CPU", flush=True)

X = sparse.random(9000, 30, 0.3, "csr", np.float32, random_state=0)
tree = DecisionTreeRegressor(max_depth=6).fit(X, X @ np.arange(30))
on_gpu, on_cpu = (ShapTransformer(tree, device=device).fit() for device in ("cuda", "cpu"))
for job in (
    lambda shap: shap.transform(X),
    lambda shap: shap.top_features(X, 3)[1],
    lambda shap: shap.summarize(X).mean_abs,
    lambda shap: shap.summarize(X, by=np.arange(9000) % 7, sample_weight=np.arange(9000)).std,
):
    assert_close(job(on_gpu), job(on_cpu))
print("sparse rows and reductions agree with the CPU")
