"""``model``, ``save``, ``load``, ``assert_additivity`` and ``supports_model_with_masker``."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge

from skshap_gpu import TreeExplainer

shap = pytest.importorskip("shap")
from face_helpers import ARRAY, TARGETS, X, assert_same, fitted  # noqa: E402

PICKLES = sorted(Path(__file__).parents[1].glob("pickles/explainer_format_*/paths.pkl"))


@pytest.mark.parametrize(
    ("library", "task", "output"),
    [
        ("lightgbm", "regression", "raw"),
        ("lightgbm", "regression", "log_loss"),
        ("lightgbm", "multiclass", "raw"),
        ("xgboost", "binary", "predict_proba"),
        ("lightgbm", "binary", "log_loss"),
        ("forest", "binary", "raw"),
    ],
)
def test_the_model_is_as_shaps(library, task, output):
    model, y = fitted(library, task), TARGETS[task].astype(float)
    ours, theirs = (kind(model, X[:20], output) for kind in (TreeExplainer, shap.TreeExplainer))
    assert_same(ours.model.predict(X, y), theirs.model.predict(X, y))
    assert_same(ours.model.predict(ARRAY[0], y[:1]), theirs.model.predict(ARRAY[0], y[:1]))
    assert ours.model.model_type == theirs.model.model_type
    assert ours.model.original_model is getattr(theirs.model, "original_model", model)


def test_predict_needs_no_background_and_leaves_the_expected_value():
    explainer = TreeExplainer(model := fitted("lightgbm", "multiclass"))
    before = explainer.expected_value
    assert_same(explainer.model.predict(X, output="probability"), model.predict_proba(X))
    first = model.predict(X, raw_score=True, num_iteration=2)
    assert_same(explainer.model.predict(X, tree_limit=2), first)
    assert explainer.expected_value is before
    with pytest.raises(ValueError, match="needs a classifier"):
        TreeExplainer(fitted("tree", "regression")).model.predict(X, output="probability")


@pytest.mark.parametrize("task", TARGETS)
def test_assert_additivity(task):
    explainer = TreeExplainer(fitted("forest", task))
    values, outputs = explainer.shap_values(X), explainer.model.predict(X)
    explainer.assert_additivity(values, outputs)
    if values.ndim == 3:
        explainer.assert_additivity(list(np.moveaxis(values, -1, 0)), outputs)
    for wrong in (outputs + 0.1, outputs[1:]):
        with pytest.raises(ValueError, match="same rows"):
            explainer.assert_additivity(values, wrong)


def test_save_and_load():
    explainer, file = TreeExplainer(fitted("lightgbm", "binary"), X, "probability"), io.BytesIO()
    explainer.save(file)
    saved = file.getvalue()
    made_again = TreeExplainer(**TreeExplainer.load(io.BytesIO(saved), instantiate=False))
    for loaded in (TreeExplainer.load(io.BytesIO(saved)), pickle.loads(saved), made_again):
        assert np.array_equal(loaded.shap_values(X), explainer.shap_values(X))
    with pytest.raises(ValueError, match=r"shap\.Explainer\.load"):
        TreeExplainer.load(io.BytesIO(pickle.dumps(shap.TreeExplainer)))


def test_supports_model_with_masker():
    supports, model = TreeExplainer.supports_model_with_masker, fitted("tree", "binary")
    assert supports(model, None)
    assert supports(model, shap.maskers.Independent(ARRAY[:9]))
    assert not supports(model, shap.maskers.Partition(ARRAY[:9], clustering=None))
    for other in (Ridge().fit(X, X.a), RandomForestRegressor(), model.predict, None, "absent.txt"):
        assert not supports(other, None)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("path", PICKLES, ids=lambda path: path.parent.name)
def test_a_released_pickle_has_the_members(path):
    with path.open("rb") as file:
        explainer = TreeExplainer.load(file)
    booster = explainer.model.original_model
    rows = np.random.default_rng(0).integers(2, size=(5, booster.num_feature())).astype(float)
    assert_same(explainer.model.predict(rows), booster.predict(rows, raw_score=True))
    explainer.assert_additivity(explainer.shap_values(rows), explainer.model.predict(rows))
    explainer.save(io.BytesIO())


def test_what_would_lose_weights_or_labels_is_refused():
    model, file = fitted("lightgbm", "binary"), io.BytesIO()
    explainer = TreeExplainer(model, shap.kmeans(X.fillna(0), 5), "log_loss")
    explainer.save(file)
    with pytest.raises(ValueError, match="has weights"):
        TreeExplainer.load(io.BytesIO(file.getvalue()), instantiate=False)
    with pytest.raises(ValueError, match=r"expected_value\(y\)"):
        explainer.assert_additivity(np.zeros(X.shape), np.zeros(len(X)))
