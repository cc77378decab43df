"""``explain`` gives shap's plots the rows as the user knows them."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformer_helpers import classes_of, numbers, one_hot, people, quick, small_model

from skshap_gpu import ShapTransformer


@pytest.fixture
def shap():
    return pytest.importorskip("shap")


@pytest.fixture
def pyplot(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    pyplot = pytest.importorskip("matplotlib.pyplot")
    yield pyplot
    pyplot.close("all")


@pytest.mark.parametrize("labels", [["no", "yes"], ["low", "mid", "high"]])
def test_plots_show_names_and_labels(shap, pyplot, labels):
    X, y = people(80)
    explanation = quick().fit(X, classes_of(y, labels)).explain(X)
    assert type(explanation) is shap.Explanation
    if len(labels) > 2:
        explanation = explanation[:, :, "mid"]

    def text_of(plot, *arguments, **options):
        pyplot.close("all")
        plot(*arguments, show=False, **options)
        ticks = [axes.get_xticklabels() + axes.get_yticklabels() for axes in pyplot.gcf().axes]
        return " | ".join(tick.get_text() for axis in ticks for tick in axis)

    assert "owns home" in text_of(shap.plots.beeswarm, explanation)
    assert "job_years" in text_of(shap.plots.bar, explanation)
    assert "(missing) = job" in text_of(
        shap.plots.waterfall, explanation[int(X["job"].isna().argmax())]
    )
    assert "south" in text_of(shap.plots.scatter, explanation[:, "town"])
    assert "south" in text_of(
        shap.plots.scatter, explanation[:, "job_years"], color=explanation[:, "town"]
    )


@pytest.mark.usefixtures("shap")
def test_a_pipelines_rows_are_shown_as_they_were_given():
    X, y = people()
    pipeline = make_pipeline(one_hot(0), StandardScaler(), small_model("forest")).fit(X, y)
    transformer = ShapTransformer(pipeline, feature_groups="input", interactions=True).fit(X)
    explanation = transformer.explain(X)
    assert explanation.feature_names == list(X)
    assert explanation[:, "town"].display_data.tolist() == X["town"].tolist()
    assert_array_equal(explanation.values, transformer.shap_values(X))
    np.testing.assert_allclose(
        explanation.values.sum(axis=1) + explanation.base_values, pipeline.predict(X), atol=1e-5
    )
    ungrouped = ShapTransformer(pipeline).fit(X).explain(X)
    assert ungrouped[:, "rest__age"].data.tolist() == X["age"].tolist()
    assert len(set(ungrouped[:, "text__town_south"].data)) == 2


@pytest.mark.usefixtures("shap")
def test_sparse_rows_groups_and_no_rows():
    X, y = numbers()
    transformer = quick(feature_groups={"both": [1, 2]}).fit(X, y)
    shown = transformer.explain(sparse.csr_matrix(X)).data
    assert_array_equal(shown, np.c_[X[:, 0], np.full(200, np.nan), X[:, 3]])
    assert transformer.explain(X[:0]).values.shape == (0, 3)


@pytest.mark.parametrize("labels", [[0, 1], ["low", "mid", "high"]])
def test_a_group_is_shown_by_its_size(shap, pyplot, labels):
    X, y = people(80)
    transformer = quick(feature_groups={"home": ["owns home", "job_years"]})
    explanation = transformer.fit(X, classes_of(y, labels)).explain(X)
    if len(labels) > 2:
        explanation = explanation[:, :, "mid"]
    shap.plots.waterfall(explanation[0], show=False)
    shown = " | ".join(label.get_text() for label in pyplot.gcf().axes[0].get_yticklabels())
    assert "(2 features) = home" in shown
    assert f"{X['age'].iloc[0]} = age" in shown
    shap.plots.beeswarm(explanation, show=False)
    shap.plots.bar(explanation, show=False)
    shap.plots.scatter(explanation[:, "age"], color=explanation[:, "town"], show=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(global RNG|unique|few)")
def test_plots_that_do_arithmetic_take_text(shap, pyplot):
    X, y = people(60)
    explanation = quick().fit(X, y).explain(X)
    shap.plots.violin(explanation, show=False)
    assert "town" in [label.get_text() for label in pyplot.gca().get_yticklabels()]
    shap.plots.bar(explanation.cohorts(2).abs.mean(0), show=False)
    shap.plots.heatmap(explanation, show=False)


@pytest.mark.usefixtures("shap")
def test_codes_follow_a_declared_order():
    X, y = people(60)
    order = sorted(set(X["town"]), reverse=True)
    X["town"] = X["town"].astype("category").cat.reorder_categories(order, ordered=True)
    assert_array_equal(quick().fit(X, y).explain(X)[:, "town"].data, X["town"].cat.codes)


@pytest.mark.usefixtures("shap")
@pytest.mark.parametrize(
    ("labels", "names"),
    [([0, 1, 2], ["0", "1", "2"]), ([1, 2, 3], ["class 1", "class 2", "class 3"])],
)
def test_no_class_is_named_like_the_position_of_another(labels, names):
    X, y = numbers()
    explanation = quick().fit(X, classes_of(y, labels)).explain(X)
    assert explanation.output_names == names
    assert_array_equal(explanation[:, :, names[1]].values, explanation.values[:, :, 1])


def test_without_shap(monkeypatch):
    X, y = numbers()
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(ImportError, match="pip install shap"):
        quick().fit(X, y).explain(X)


@pytest.mark.parametrize("labels", [[0, 1], ["low", "mid", "high"]])
def test_interactions(shap, pyplot, labels):
    X, y = people(80)
    transformer = quick().fit(X, classes_of(y, labels))
    explanation, plain = transformer.explain(X, interactions=True), transformer.explain(X)
    assert_array_equal(explanation.values, transformer.shap_interaction_values(X))
    assert_array_equal(explanation.base_values, plain.base_values)
    assert explanation[3].values.shape == explanation.values.shape[1:]
    if len(labels) == 2:
        assert_array_equal(explanation[:, 0, 4].values, explanation.values[:, 0, 4])
