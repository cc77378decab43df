"""A case for each method, on which a GPU and a CPU with fused multiply-add agree to the bit.

Run this file on a GPU to store that GPU's results, to which the tests then hold the CPU. That is
needed after any change to the order of a method's sums.
"""

from functools import partial
from pathlib import Path

import numpy as np
from forests import (
    DESCENT,
    LEAVES,
    TABLES,
    WALK,
    Run,
    chain_forest,
    changed,
    complete_forest,
    effects_of,
    hard_rows,
)

from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._grids import axis_at
from skshap_gpu._forest._links import Link, LinkKind, logistic
from skshap_gpu._planning._request import Tuning

STORED = Path(__file__).parents[1] / "engines" / "gpu_results.npz"
BOTH = Tuning(method="tables", table_bytes=60_000)
NO_CONTROL = Tuning(most_control_splits=0)
FORESTS = {
    "shallow": partial(complete_forest, 0, 60, 5, 7, categorical=[2]),
    "wide": partial(complete_forest, 0, 4, 8, 300),
    "vector": partial(complete_forest, 0, 4, 5, 6, n_outputs=4, width=4),
    "deep": partial(chain_forest, 0, 150, 6),
    "long": partial(chain_forest, 0, 40, 30),
    "binary": lambda: changed(complete_forest(0, 40, 4, 15, categorical=[2]), link=logistic()),
    "classes": lambda: changed(
        complete_forest(0, 12, 3, 6, n_outputs=3), link=Link(LinkKind.SOFTMAX)
    ),
}


def values(forest, n_background=0, pairs=(), **options):
    def run(device):
        trees = FORESTS[forest]()
        background = hard_rows(trees, 1, n_background) if n_background else None
        return Run(trees, device, background, **options).values(hard_rows(trees, 2, 4), pairs)

    return run


def curves(device):
    forest = FORESTS["classes"]()
    effects = effects_of(forest, hard_rows(forest, 2, 4))
    axis = axis_at(effects.table, 1, np.arange(-8, 8) / 4)
    return effects.individual([axis], Runtime(device, 1)).astype(np.float32)


exact = partial(values, probability=True, link_method="exact")
sampled = partial(values, probability=True, link_method="sample", tuning=NO_CONTROL, tol=0.05)
CASES = {
    "tables": values("shallow", tuning=TABLES),
    "tables with pairs": values("shallow", 0, "all", tuning=TABLES),
    "tables and the path walk": values("shallow", 0, "all", tuning=BOTH),
    "tables with a background": values("shallow", 40, tuning=TABLES),
    "the path walk": values("shallow", tuning=WALK),
    "the path walk, wide": values("wide", tuning=WALK),
    "the path walk, deep": values("deep", 0, "all", tuning=WALK),
    "the path walk, several outputs": values("vector", 0, "all", tuning=WALK),
    "the leaf walk": values("shallow", tuning=LEAVES),
    "the leaf walk, long paths": values("long", tuning=LEAVES),
    "the background walk": values("shallow", 40, "all", tuning=WALK),
    "the background walk, lists": values(
        "deep", 40, "all", tuning=Tuning(method="walk", leaf_table_features=0)
    ),
    "the descent": values("shallow", 200, "all", tuning=DESCENT),
    "the descent, deep": values("deep", 40, "all", tuning=DESCENT),
    "the cubes": exact("binary", 3),
    "the cubes with pairs": exact("classes", 9, "all"),
    "the chains": sampled("binary", 9),
    "the chains, Banzhaf": sampled("binary", 9, banzhaf=True),
    "the curves": curves,
}
# These take slopes or totals from NumPy and LAPACK, whose last digits differ between machines.
ON_ONE_MACHINE = {
    "rescaling by stand-ins": values(
        "binary", 40, probability=True, tuning=Tuning(rescaling="stand-ins")
    ),
    "rescaling by pairs": values("classes", 40, probability=True),
    "the chains, a large background": sampled("classes", 900),
    "the chains with a control": values("binary", 40, probability=True, link_method="sample"),
}

if __name__ == "__main__":
    np.savez_compressed(STORED, **{name: run("cuda") for name, run in CASES.items()})
