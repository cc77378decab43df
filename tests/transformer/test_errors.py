"""Bad input gets an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, ShuffleSplit, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformer_helpers import LIBRARIES, classes_of, numbers, people, quick, small_model

from skshap_gpu import ShapTransformer
from skshap_gpu._engines._devices import find_gpus

X, Y = numbers()
FRAME = pd.DataFrame(X, columns=["age", "pay", "rent", "debt"])

BAD_PARAMETERS = [
    ({"task": "ranking"}, "task must be"),
    ({"task": "classification"}, "y is continuous"),
    ({"cv": 1}, "cv must be"),
    ({"cv": ShuffleSplit(2, random_state=0)}, "exactly one test set"),
    ({"cv": [(np.arange(200), np.arange(200))]}, "its own test rows"),
    ({"attribution": "owen"}, "attribution must be"),
    ({"background": 0}, "background must be"),
    ({"background": 0.5}, "background must be"),
    ({"background": []}, "background must be a table"),
    ({"background": FRAME[:0]}, "background is empty"),
    ({"background": X[:, :3]}, "background has 3 columns, but X has 4"),
    ({"background": FRAME.iloc[:, ::-1]}, "background has the column 'debt' where X has 'age'"),
    ({"background": FRAME.assign(pay="low")}, "background.*'pay' holds text"),
    ({"background": 5, "model_output": "probability"}, 'link is "identity"'),
    ({"interactions": -1}, "interactions must be"),
    ({"interactions": ("age", "pay")}, "must list pairs"),
    ({"interactions": [("age", "pai")]}, "'pai', which is not a feature.*'pay'"),
    ({"interactions": [(0, 4)]}, "4, which is not a feature"),
    ({"interactions": [(0, "age")]}, "repeats"),
    ({"interactions": [(0, 1), (1, 0)]}, "repeats"),
    ({"feature_groups": "inputs"}, "feature_groups must be"),
    ({"feature_groups": {"a": "age"}}, "must list at least one feature"),
    ({"feature_groups": {"a": ["age"], "b": [0]}}, "'age' in both"),
    ({"outputs": [1]}, "outputs lists 1"),
    ({"outputs": []}, "at least one output"),
    ({"include_bias": "yes"}, "include_bias must be"),
    ({"device": "gpu"}, "device must be"),
    ({"n_jobs": 0}, "n_jobs must be"),
    ({"batch_size": 0}, "batch_size must be"),
    ({"verbose": "yes"}, "verbose must be"),
]


@pytest.mark.parametrize(("params", "message"), BAD_PARAMETERS)
def test_parameters(params, message):
    with pytest.raises(ValueError, match=message):
        quick(**params).fit_transform(FRAME, Y)


@pytest.mark.parametrize(
    ("labels", "params", "message"),
    [
        ([0, 1], {}, "needs a background"),
        ([0, 1], {"background": 5, "attribution": "banzhaf", "link_method": "rescale"}, "Banzhaf"),
        ([0, 1, 2], {"background": 5, "task": "regression"}, 'link is "identity"'),
    ],
)
def test_probabilities(labels, params, message):
    with pytest.raises(ValueError, match=message):
        quick(model_output="probability", **params).fit(X, classes_of(Y, labels))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (None, "requires y"),
        (Y[:5], "one entry for each of 200 rows"),
        (np.where(Y > 3, np.nan, Y), "missing values"),
        (["a", "b", None, "a"] * 50, "missing values"),
        (["a", "b", np.nan, "a"] * 50, "missing values"),
        (pd.Series([1, 0, None, 1] * 50, dtype="Int64"), "missing values"),
        (np.ones(200, int), "only 1 class"),
        (np.c_[Y, Y], "takes one target"),
    ],
)
def test_targets(y, message):
    with pytest.raises(ValueError, match=message):
        quick().fit(X, y)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (Ridge, TypeError, "Ridge is not a supported tree model"),
        (lambda: Ridge().fit(X, Y), TypeError, "Ridge is not"),
        (lambda: "xgboost", ValueError, "not the path of a model"),
        (lambda: type(small_model("forest")), TypeError, "not its class"),
        (lambda: make_pipeline(StandardScaler(), LogisticRegression()), TypeError, "Logistic"),
        (lambda: TunedThresholdClassifierCV(small_model("forest")), TypeError, "TunedThreshold"),
        (lambda: GridSearchCV(small_model("forest"), {}, refit=False), ValueError, "refit=True"),
        (lambda: small_model("xgboost", booster="gblinear", max_depth=None), ValueError, "gbtree"),
        (lambda: small_model("lightgbm", linear_tree=True), ValueError, "linear_tree=False"),
    ],
)
def test_models_that_cannot_be_explained(make, error, message):
    with pytest.raises(error, match=message):
        ShapTransformer(make()).fit(X, Y)


WRONG_COLUMNS = {
    "narrow": (lambda frame: frame.iloc[:, :-1], "features|missing"),
    "reordered": (lambda frame: frame.iloc[:, ::-1], "order"),
    "renamed": (lambda frame: frame.rename(columns={"age": "years"}), "years"),
}


@pytest.mark.parametrize("library", LIBRARIES[:4])
@pytest.mark.parametrize("fault", WRONG_COLUMNS)
def test_wrong_columns_at_fit_and_at_transform(fault, library):
    frame, y = people()
    frame = frame[["age", "job_years", "town"]].astype({"town": "category"})
    params = {
        "xgboost": {"enable_categorical": True},
        "catboost": {"cat_features": ["town"], "one_hot_max_size": 9},
    }
    model = small_model(library, **params.get(library, {})).fit(frame, y)
    spoil, message = WRONG_COLUMNS[fault]
    with pytest.raises(ValueError, match=message):
        ShapTransformer(model).fit(spoil(frame))
    with pytest.raises(ValueError, match=message):
        ShapTransformer(model).fit(frame).transform(spoil(frame))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("prefix", ["f", "Column_", ""])
def test_numbered_columns_in_another_order(library, prefix):
    frame = pd.DataFrame(X, columns=[f"{prefix}{i}" for i in range(4)])
    with pytest.raises(ValueError, match="another order"):
        ShapTransformer(small_model(library).fit(frame, Y)).fit(frame.iloc[:, ::-1])


@pytest.mark.filterwarnings("ignore")
def test_reordered_arrow_columns():
    table = pytest.importorskip("pyarrow").Table.from_pandas(FRAME)
    with pytest.raises(ValueError, match="order"):
        quick().fit(table, Y).transform(table.select([1, 0, 2, 3]))


def test_wrong_types_in_a_column():
    frame, y = people()
    transformer = quick().fit(frame, y)
    with pytest.raises(ValueError, match=r"'age' holds text \('\?'\)"):
        transformer.transform(frame.assign(age=["?", *frame["age"][1:]]))
    with pytest.raises(ValueError, match="'job' holds 1, but the model knows it by labels"):
        transformer.transform(frame.assign(job=1))
    with pytest.raises(ValueError, match="'job' holds b'chef'"):
        transformer.transform(frame.assign(job=pd.Series(b"chef", frame.index, object)))
    with pytest.raises(TypeError, match="'age' mixes int and str"):
        transformer.fit(frame.assign(age=["?", *frame["age"][1:]]), y)
    with pytest.raises(NotFittedError):
        transformer.transform(frame)
    assert not hasattr(transformer, "expected_value_")


def test_values_that_the_model_refuses():
    with pytest.raises(ValueError, match="'age' contains infinity"):
        ShapTransformer(small_model("forest")).fit(FRAME, Y).transform(FRAME.assign(age=np.inf))


def test_an_object_that_is_not_a_table_is_named():
    with pytest.raises(TypeError, match="X is a dict"):
        quick().fit(FRAME.to_dict("list"), Y)


@pytest.mark.parametrize("rows", [X[0], FRAME["age"], X[None], [[1, 2, 3, 4], [1]]])
def test_input_that_is_not_a_table(rows):
    with pytest.raises(ValueError, match="table"):
        quick().fit(X, Y).transform(rows)


@pytest.mark.parametrize(
    ("params", "fit_params", "message"),
    [({"cv": 3}, {}, "already fitted"), ({}, {"sample_weight": Y}, "would have no effect")],
)
def test_training_options_with_a_fitted_model(params, fit_params, message):
    with pytest.raises(ValueError, match=message):
        ShapTransformer(small_model("forest").fit(X, Y), **params).fit(X, Y, **fit_params)


@pytest.mark.parametrize(
    ("fit_params", "message"),
    [
        ({"X_val": X}, "go together"),
        ({"X_val": X[:, :2], "y_val": Y}, "X_val has 2 columns"),
        ({"groups": Y > 0}, "groups is for cv"),
    ],
)
def test_fit_parameters(fit_params, message):
    with pytest.raises(ValueError, match=message):
        quick(cv=None).fit(X, Y, **fit_params)


@pytest.mark.parametrize("arguments", [{"k": 0}, {"direction": "up"}])
def test_top_features(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
        quick().fit(X, Y).top_features(X, **arguments)


@pytest.mark.parametrize(
    "method", ["transform", "shap_values", "shap_interaction_values", "explain", "top_features"]
)
def test_not_fitted(method):
    with pytest.raises(NotFittedError):
        getattr(ShapTransformer(), method)(X)


def test_a_result_too_large_is_refused_at_once():
    wide, y = numbers(50, 2000)
    with pytest.raises(MemoryError, match=r"GB.*interactions"):
        quick().fit(wide, y).shap_interaction_values(np.broadcast_to(wide[0], (10**6, 2000)))


def test_a_gpu_that_is_not_there():
    if find_gpus().count:
        pytest.skip("this machine has a GPU")
    with pytest.raises(RuntimeError, match=r'needs a GPU.*device="cpu"'):
        quick(device="cuda").fit_transform(X, Y)


def test_a_masked_target_is_missing():
    with pytest.raises(ValueError, match="y contains missing values"):
        quick().fit(X, np.ma.masked_greater(Y, np.median(Y)))
