"""Under ``accelerate_shap``, shap's own classes give what they gave before."""

import copy
import io
import pickle

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skshap_gpu import TreeExplainer, accelerate_shap

shap = pytest.importorskip("shap")
from face_helpers import ARRAY, SCORE, TARGETS, X, assert_same, fitted  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:LightGBM binary classifier")
ROWS = X[:12]


def is_ours(explainer):
    return isinstance(explainer, TreeExplainer) and isinstance(explainer, shap.TreeExplainer)


def is_on():
    return is_ours(shap.TreeExplainer(fitted("tree", "regression")))


def both(make):
    theirs = make()
    with accelerate_shap():
        return make(), theirs


def assert_alike(ours, theirs):
    assert isinstance(ours, list) == isinstance(theirs, list)
    assert_same(ours, theirs)


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost", "forest"])
def test_shaps_numbers_and_shapes_come_from_our_engine(library, task):
    model = fitted(library, task)
    ours, theirs = both(lambda: shap.Explainer(model, seed=0))
    assert is_ours(ours)
    if library != "catboost":  # shap may correct the number at its first call, or only set it then
        assert np.shape(ours.expected_value) == np.shape(theirs.expected_value)
    assert_alike(ours.shap_interaction_values(ROWS), theirs.shap_interaction_values(ROWS))
    if library != "catboost":
        assert_same(ours.expected_value, theirs.expected_value)
    found, expected = ours(ROWS), theirs(ROWS)
    for name in ("values", "base_values", "data"):
        assert_alike(getattr(found, name), getattr(expected, name))
    assert found.feature_names == expected.feature_names
    assert_alike(ours.expected_value, theirs.expected_value)
    assert "_fallback" not in vars(ours)


@pytest.mark.parametrize("output", ["raw", "probability", "log_loss"])
@pytest.mark.parametrize("data", [X, ARRAY], ids=["frame", "array"])
def test_a_background_is_shaps_sample(data, output):
    model, y = fitted("lightgbm", "binary"), TARGETS["binary"][:12]
    ours, theirs = both(lambda: shap.TreeExplainer(model, data, model_output=output))
    assert_same(ours.shap_values(ROWS, y), theirs.shap_values(ROWS, y))
    assert is_ours(ours)
    assert "_fallback" not in vars(ours)
    assert len(data) > 100
    assert np.array_equal(ours.data, theirs.data)
    assert np.array_equal(ours.masker.data, theirs.masker.data)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("library", "call"),
    [
        ("forest", lambda e: e.shap_values(ROWS, approximate=True)),
        ("xgboost", lambda e: e(ROWS, approximate=True).values),
        ("forest", lambda e: e.shap_values(ROWS, tree_limit=2, check_additivity=False)),
        ("lightgbm", lambda e: e.shap_values(ROWS, tree_limit=2)),
        ("lightgbm", lambda e: e.shap_interaction_values(ROWS, tree_limit=2)),
        ("forest", lambda e: e.shap_values(ROWS.add_prefix("other "))),
        ("forest", lambda e: e.model.values),
        ("xgboost", lambda e: e.shap_values(with_offset(ROWS))),
    ],
)
def test_shap_answers_the_calls_that_we_would_not(library, call):
    model = fitted(library, "regression")
    ours, theirs = both(lambda: shap.TreeExplainer(model))
    assert is_ours(ours)
    for each in (call, lambda e: e.shap_values(ROWS)):
        assert_same(each(ours), each(theirs))
        assert_same(ours.expected_value, theirs.expected_value)


def with_offset(rows):
    return pytest.importorskip("xgboost").DMatrix(rows, base_margin=np.ones(len(rows)))


def test_shap_keeps_what_we_would_refuse_or_do_otherwise():
    class Own(shap.TreeExplainer):
        pass

    tree, forest = fitted("tree", "regression"), fitted("forest", "binary")
    bagged = LGBMRegressor(
        boosting_type="rf", n_estimators=2, subsample=0.5, subsample_freq=1, verbose=-1
    )
    pipeline = make_pipeline(StandardScaler(), clone(tree)).fit(X, SCORE)
    with accelerate_shap():
        for explainer in (
            shap.TreeExplainer(tree, X, feature_perturbation="tree_path_dependent"),
            shap.TreeExplainer(tree, X.add_prefix("other ")),
            shap.TreeExplainer(forest, X, "log_loss"),
            shap.TreeExplainer(bagged.fit(X, SCORE)),
        ):
            assert type(explainer) is shap.TreeExplainer
            assert explainer.shap_values(ROWS, TARGETS["binary"][:12]).any()
        assert not is_ours(Own(tree))
        assert type(shap.Explainer(Ridge().fit(X, SCORE), X)) is shap.LinearExplainer
        assert type(shap.Explainer(tree.predict, X)) is shap.ExactExplainer
        assert not shap.TreeExplainer.supports_model_with_masker(pipeline, None)
        assert shap.TreeExplainer(pipeline)(ROWS).shape == ROWS.shape
        with pytest.raises(ValueError, match="Unsupported masker"):
            shap.TreeExplainer(tree, shap.maskers.Partition(ROWS))
        with pytest.raises(ValueError, match="not yet supported") as caught:
            shap.TreeExplainer(Ridge())
    assert "Ridge is not a supported" in caught.value.__notes__[0]


@pytest.mark.parametrize("member", ["model", "data"])
def test_shap_takes_over_once_a_member_is_replaced(member):
    ours, theirs = both(lambda: shap.TreeExplainer(fitted("tree", "regression"), X[:20]))
    other = shap.TreeExplainer(fitted("forest", "regression"), X[20:40])
    before = ours.shap_values(ROWS)
    for explainer in (ours, theirs):
        setattr(explainer, member, getattr(other, member))
    assert type(ours) is shap.TreeExplainer
    after = ours.shap_values(ROWS, check_additivity=False)
    assert_same(after, theirs.shap_values(ROWS, check_additivity=False))
    assert not np.allclose(after, before)


def test_shap_is_not_given_a_model_that_has_grown():
    model = clone(fitted("forest", "regression")).fit(X, SCORE)
    with accelerate_shap():
        explainer = shap.TreeExplainer(model)
    model.set_params(warm_start=True, n_estimators=model.n_estimators + 1).fit(X, -SCORE)
    with pytest.raises(ValueError, match="has been trained or changed"):
        explainer.shap_values(ROWS, approximate=True)


def test_it_nests_and_can_be_undone():
    imported_before, methods = shap.TreeExplainer, dict(vars(shap.TreeExplainer))
    assert not is_on()
    with accelerate_shap():
        with accelerate_shap():
            assert is_ours(imported_before(fitted("tree", "binary")))
        assert is_on()
    assert not is_on()
    with pytest.raises(KeyError), accelerate_shap():
        raise KeyError
    assert not is_on()
    accelerate_shap()
    accelerate_shap().undo()
    assert dict(vars(shap.TreeExplainer)) == methods


def test_its_explainers_pickle_save_and_load():
    model, file, plain_file = fitted("forest", "binary"), io.BytesIO(), io.BytesIO()
    ours, theirs = both(lambda: shap.TreeExplainer(model, X, "probability"))
    approximate = ours.shap_values(ROWS, approximate=True)
    ours.save(file)
    assert b"skshap_gpu._" not in file.getvalue()
    copies = [pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)]
    for kind in (shap.Explainer, shap.TreeExplainer, TreeExplainer, type(ours)):
        copies.append(kind.load(io.BytesIO(file.getvalue())))
    TreeExplainer(model).save(plain_file)
    shap.Explainer(Ridge().fit(X, SCORE).predict, ARRAY[:5]).save(shaps_file := io.BytesIO())
    with accelerate_shap():
        copies.append(shap.Explainer.load(io.BytesIO(file.getvalue())))
        assert type(shap.Explainer.load(io.BytesIO(plain_file.getvalue()))) is TreeExplainer
        assert type(shap.Explainer.load(io.BytesIO(shaps_file.getvalue()))) is shap.ExactExplainer
    for loaded in copies:
        assert is_ours(loaded)
        assert_same(loaded(ROWS).values, theirs(ROWS).values)
        assert_same(loaded.shap_values(ROWS, approximate=True), approximate)
