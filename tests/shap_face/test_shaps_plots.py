"""A typical script draws the same pictures with either explainer."""

import numpy as np
import pytest
from face_helpers import X, fitted

from skshap_gpu import TreeExplainer

shap = pytest.importorskip("shap")
pytest.importorskip("matplotlib").use("Agg")
plt = pytest.importorskip("matplotlib.pyplot")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ROWS = X[:30]


def script(explainer):
    """Yields each plot's name once it is drawn."""
    values, explanation = explainer.shap_values(ROWS), explainer(ROWS)
    pairs, expected = explainer.shap_interaction_values(ROWS), explainer.expected_value
    shap.summary_plot(values, ROWS, show=False)
    yield "summary"
    if values.ndim == 3:
        values, explanation, pairs = values[..., 1], explanation[:, :, 1], pairs[..., 1]
        expected = expected[1]
    plots = {
        "beeswarm": lambda: shap.plots.beeswarm(explanation, show=False),
        "bar": lambda: shap.plots.bar(explanation, show=False),
        "dependence": lambda: shap.dependence_plot("c", values, ROWS, show=False),
        "scatter": lambda: shap.plots.scatter(explanation[:, "c"], color=explanation, show=False),
        "waterfall": lambda: shap.plots.waterfall(explanation[0], show=False),
        "force": lambda: shap.force_plot(
            expected, values[0], ROWS.iloc[0].round(2), matplotlib=True, show=False
        ),
        "heatmap": lambda: shap.plots.heatmap(explanation, np.arange(len(ROWS)), show=False),
        "decision": lambda: shap.decision_plot(expected, values, ROWS, show=False),
        "interactions": lambda: shap.summary_plot(pairs, ROWS, show=False),
        "pair": lambda: shap.dependence_plot(("b b", "c"), pairs, ROWS, show=False),
    }
    for name, draw in plots.items():
        draw()
        yield name


def pictures(explainer):
    drawn = {}
    plt.close("all")  # or the first would be drawn over whatever another test left
    np.random.seed(0)  # noqa: NPY002 (shap's jitter)
    for name in script(explainer):
        (canvas := plt.gcf().canvas).draw()
        drawn[name] = np.array(canvas.buffer_rgba(), np.int16)
        plt.close("all")
    return drawn


@pytest.mark.parametrize(
    ("library", "task"),
    [("xgboost", "regression"), ("forest", "binary"), ("lightgbm", "multiclass")],
)
def test_the_same_pictures(library, task):
    model = fitted(library, task)
    ours, theirs = pictures(TreeExplainer(model)), pictures(shap.TreeExplainer(model))
    for name, picture in ours.items():
        assert picture.std() > 5, name
        assert picture.shape == theirs[name].shape, name
        assert (np.abs(picture - theirs[name]) > 32).mean() < 0.01, name
