import lightgbm
import numpy as np
import pandas as pd
import pytest
from model_zoo import CASES, TOWNS, lgb_model, numbers, thirds, towns
from reader_helpers import assert_reproduces, expected_value, read, sigmoid

from skshap_gpu import ShapTransformer
from skshap_gpu._forest._links import LinkKind
from skshap_gpu._forest._trees import predict_raw

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


@pytest.mark.parametrize("name", ["lgb_labels", "lgb_dart", "lgb_single_leaf", "lgb_codes"])
def test_the_mean_is_the_library_s_bias(name):
    model, X, _ = CASES[name]()
    bias = model.predict(X, pred_contrib=True)[0, -1]
    np.testing.assert_allclose(expected_value(read(model, X)), bias, rtol=1e-12)


def test_cover_counts_rows_whatever_their_weights():
    X, y = numbers()
    model = lgb_model().fit(X, y, sample_weight=np.exp(X[:, 0]))
    bias = model.predict(X, pred_contrib=True)[0, -1]
    np.testing.assert_allclose(expected_value(read(model)), bias, rtol=1e-12)


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "binary", "sigmoid": 0.3},
        {"objective": "cross_entropy"},
        {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1},
    ],
)
def test_logistic_links(params):
    X, y = numbers()
    model = lgb_model("LGBMClassifier", **params).fit(X, y > 2)
    reading = read(model)
    assert reading.forest.link.kind is LinkKind.LOGISTIC
    probability = sigmoid(reading.forest.link.slope * predict_raw(reading.forest, X)[:, 0])
    np.testing.assert_allclose(probability, model.predict_proba(X)[:, 1])


@pytest.mark.parametrize(
    ("params", "link"),
    [
        ({"objective": "tweedie"}, "log"),
        ({"objective": "cross_entropy_lambda"}, "softplus"),
        ({"reg_sqrt": True}, "square root"),
        ({"objective": lambda y, raw: (raw - y, np.ones(len(y)))}, "identity"),
    ],
)
def test_other_links(params, link):
    X, y = numbers()
    assert read(lgb_model(**params).fit(X, sigmoid(y))).forest.link.name == link


def test_a_forest_of_classes_is_averaged_by_round():
    X, y = numbers()
    model = lgb_model("LGBMClassifier", boosting_type="rf", subsample=0.5, subsample_freq=1)
    odds = np.exp(predict_raw(read(model.fit(X, thirds(y))).forest, X))
    np.testing.assert_allclose(odds / odds.sum(axis=1, keepdims=True), model.predict_proba(X))


def test_feature_names():
    X, y = numbers()
    assert read(lgb_model().fit(X, y)).rules.feature_names is None
    assert read(lgb_model().fit(pd.DataFrame(X), y)).rules.feature_names is None
    frame = pd.DataFrame(X, columns=["net pay", "é=1", "Tree=0", "average_output"])
    rules = read(lgb_model().fit(frame, y)).rules
    assert rules.feature_names == ("net_pay", "é=1", "Tree=0", "average_output")
    assert rules.spaces_as_underscores


def test_labels_are_found_without_a_frame():
    frame, y = towns()
    frame = frame.assign(age=frame["age"] > 0, pay=pd.Categorical(["all"] * len(y)))
    saved = lgb_model().fit(frame, y).booster_.model_to_string()
    booster = lightgbm.Booster(model_str=saved)
    assert read(booster).rules.labels == {1: ("all",), 2: tuple(TOWNS)}
    assert read(booster, frame.astype({"town": object})).rules.labels == read(booster).rules.labels


def test_an_ordered_column_is_found_if_no_other_could_hold_its_codes():
    model, frame, _ = CASES["lgb_ordered_labels"]()
    assert read(model).rules.labels == {0: ("low", "mid", "high"), 2: tuple(TOWNS)}
    frame = frame.assign(**{"net pay": frame["net pay"] > 0})
    model = lgb_model().fit(frame, frame["rent"])
    assert read(model).rules.labels == {}
    assert read(model, frame).rules.labels.keys() == {0, 2}


def test_integer_codes_beside_a_labelled_column():
    frame, y = towns()
    frame["age"] = np.arange(len(y)) % 12
    model = lgb_model().fit(frame, y + frame["age"] % 3, categorical_feature=["age", "town"])
    assert read(model).rules.labels == {2: tuple(TOWNS)}
    assert_reproduces(read(model, frame), frame, model.predict(frame))


def test_categories_in_the_wrong_column_are_refused():
    frame, y = towns()
    with pytest.raises(ValueError, match=r"1 categorical column.*training order"):
        read(lgb_model().fit(frame, y), frame[["town", "age", "pay", "rent"]])


def test_a_model_of_codes_reads_a_frame_by_the_frame_s_codes():
    frame, y = towns()
    codes = frame.assign(town=frame["town"].cat.codes.replace(-1, np.nan)).to_numpy()
    model = lgb_model().fit(codes, y, categorical_feature=[2])
    assert_reproduces(read(model, frame), frame, model.predict(codes))
    with pytest.raises(ValueError, match="stores no labels for column 2"):
        read(model, frame.astype({"town": object}))


def test_linear_trees_are_refused():
    with pytest.raises(ValueError, match="linear_tree=False"):
        read(lgb_model(linear_tree=True).fit(*numbers()))


@pytest.mark.parametrize("settings", [{}, {"objective": "multiclass", "num_class": 3}])
def test_a_model_with_no_trees(settings):
    X, y = numbers()
    model = lightgbm.Booster({"verbose": -1} | settings, lightgbm.Dataset(X, y > 0))
    transformer = ShapTransformer(model).fit(X)
    assert not transformer.transform(X).any()
    assert (transformer.expected_value_ == model.predict(X, raw_score=True)[0]).all()
