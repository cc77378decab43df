"""Every label of ``TreeEffects.plot`` can be read, and ALE has its own scale."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from transformer_helpers import quick

from skshap_gpu import TreeEffects

LONG = r"a long name, in $\frac{$ for each household, " * 3
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(300, 3)) * [1, 1e5, 1], columns=["a", "b", LONG])
X["town"] = RNG.choice([f"{LONG}{i}" for i in range(25)], len(X))
X["side"] = RNG.choice(["$left$", "right"], len(X))
EFFECTS = TreeEffects(quick().fit(X, 100 + 9 * X["a"] + X[LONG]), X)


@pytest.fixture(autouse=True)
def pyplot():
    pytest.importorskip("matplotlib").use("Agg")
    yield (pyplot := pytest.importorskip("matplotlib.pyplot"))
    pyplot.close("all")


@pytest.mark.slow
def test_panels_do_not_overlap_or_leave_the_figure():
    panels = ["a", "b", LONG, "town", ("a", LONG), "side"]
    display = EFFECTS.plot(panels, grid_resolution=5)
    display.figure_.draw_without_rendering()
    boxes = [axes.get_tightbbox() for axes in display.axes_.ravel()]
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert all(display.figure_.bbox.count_contains(box.corners()) == 4 for box in boxes)
    towns = [label.get_window_extent() for label in display.axes_[1, 0].get_xticklabels()]
    assert len(towns) == 25
    assert not any(first.overlaps(second) for first, second in combinations(towns, 2))


@pytest.mark.parametrize("centered", [False, True])
def test_ale_fills_its_own_axis(centered):
    display = EFFECTS.plot(["a", LONG], kind=["both", "ale"], subsample=3, centered=centered)
    ice, ale = display.axes_.ravel()
    assert np.ptp(ale.lines[0].get_ydata()) > 0.9 * np.ptp(ale.get_ylim())
    assert ale.get_ylabel() == "Accumulated local effect"
    assert all(label.get_text() for label in ale.get_yticklabels())
    assert (ice.get_ylim()[0] > 50) != centered
