import json

import numpy as np
import pandas as pd
import pytest
from model_zoo import (
    ACCENTED,
    CASES,
    TOWNS,
    needs,
    numbers,
    thirds,
    towns,
    version_of,
    with_cells,
    xgb_model,
)
from reader_helpers import Table, assert_reproduces, expected_value, read, sigmoid

from skshap_gpu._forest._links import LinkKind, trace
from skshap_gpu._forest._trees import predict_raw
from skshap_gpu._models._readers import _ubjson, _xgboost

xgboost = pytest.importorskip("xgboost")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STORES_LABELS = version_of("xgboost") >= (3, 1)
MISWRITES_WIDE_UNSIGNED_LABELS = (3, 1) <= version_of("xgboost") < (3, 4)


def train(X, y, rounds=2, **params):
    data = xgboost.DMatrix(X, y, nthread=1, enable_categorical=True)
    if params.get("objective") == "survival:aft":
        data.set_info(label_lower_bound=y, label_upper_bound=y)
    return xgboost.train({"nthread": 1, "max_depth": 2} | params, data, rounds)


def assert_booster_is_read(booster, X):
    reading = read(booster, X)
    assert_reproduces(reading, X, booster.inplace_predict(X, predict_type="margin"))
    return reading


def document_of(booster):
    return _xgboost.parse(bytes(booster.save_raw("ubj")))


@pytest.mark.parametrize("objective", _xgboost._LINKS)
def test_the_intercept_of_each_objective(objective):
    X, y = numbers()
    y = y**2 + 1 if objective.startswith("survival") or "gamma" in objective else y > 2.5
    params = {"num_class": 2} if objective.startswith("multi") else {}
    if "quantile" in objective:
        params = {"quantile_alpha": [0.2, 0.9]}
    if "expectile" in objective:
        needs("xgboost", 3, 3)
        params = {"expectile_alpha": [0.2, 0.5, 0.9]}
    if objective in ("reg:normal", "reg:squaredlog1perror"):
        needs("xgboost", 3, 5)
    booster = train(X, y, objective=objective, **params)
    reading = assert_booster_is_read(booster, X)
    is_logistic = reading.forest.n_outputs == 1 and np.allclose(
        booster.inplace_predict(X), sigmoid(predict_raw(reading.forest, X)[:, 0])
    )
    assert (reading.forest.link.kind is LinkKind.LOGISTIC) == is_logistic
    if (stages := reading.forest.link.stages) is not None and objective != "multi:softmax":
        ours = trace(stages, predict_raw(reading.forest, X))[-1]
        np.testing.assert_allclose(ours.squeeze(), booster.inplace_predict(X), 1e-5, 1e-6)


@pytest.mark.parametrize("objective", ["count:poisson", "reg:tweedie", "survival:cox"])
def test_an_intercept_near_zero_under_a_log_link(objective):
    X, y = numbers()
    assert_booster_is_read(train(X, y**2, objective=objective, base_score=1e-9), X)


def test_raw_logits_give_probabilities_where_the_classifier_makes_them():
    X, y = numbers()
    model = xgb_model("XGBClassifier", objective="binary:logitraw").fit(X, y > 2)
    assert read(model.get_booster()).forest.link.kind is LinkKind.IDENTITY
    forest = read(model).forest
    ours = trace(forest.link.stages, predict_raw(forest, X))[-1]
    np.testing.assert_allclose(ours[:, 0], model.predict_proba(X)[:, 1], atol=1e-6)


@pytest.mark.parametrize("base_score", [1e-9, 0.50001, 0.9999999])
def test_an_extreme_intercept(base_score):
    X, y = numbers()
    assert_booster_is_read(train(X, y > 0, objective="binary:logistic", base_score=base_score), X)


def test_expectiles_that_coincide():
    needs("xgboost", 3, 3)
    X, y = numbers()
    params = {"objective": "reg:expectileerror", "expectile_alpha": [0.2, 0.9], "base_score": 1}
    assert_booster_is_read(train(X, y, **params), X)


def test_a_custom_objective_keeps_the_stored_link():
    X, y = numbers()
    model = xgb_model("XGBClassifier", objective=lambda y, raw: (raw - y, np.ones(len(y))))
    reading = read(model.fit(X, y > 2))
    assert reading.forest.link.kind is LinkKind.LOGISTIC
    np.testing.assert_allclose(
        sigmoid(predict_raw(reading.forest, X)[:, 0]), model.predict_proba(X)[:, 1], 1e-6
    )


@pytest.mark.parametrize(
    "name", ["xgb_pruned", "xgb_dart", "xgb_labels", "xgb_parallel_trees_per_class"]
)
def test_the_mean_is_the_library_s_bias(name):
    model, X, _ = CASES[name]()
    data = xgboost.DMatrix(X[:1], enable_categorical=True)
    bias = model.get_booster().predict(data, pred_contribs=True)[0, ..., -1]
    np.testing.assert_allclose(expected_value(read(model, X)), bias, atol=1e-5)


def test_vector_leaves_stay_vectors():
    X, y = numbers()
    booster = train(X, np.c_[y, -y, X[:, 0]], multi_strategy="multi_output_tree")
    forest = assert_booster_is_read(booster, X).forest
    assert forest.leaf_width == 3
    assert forest.has_cover == (version_of("xgboost") >= (3, 2))


def test_vector_leaves_with_labels():
    needs("xgboost", 3, 4)
    frame, y = towns()
    assert_booster_is_read(train(frame, np.c_[y, -y], multi_strategy="multi_output_tree"), frame)


def test_dropout_without_the_dart_booster():
    needs("xgboost", 3, 3)
    X, y = numbers()
    assert_booster_is_read(train(X, y, rounds=5, rate_drop=0.9), X)


def test_no_rounds():
    X, y = numbers()
    assert assert_booster_is_read(train(X, y, rounds=0, base_score=3), X).forest.n_trees == 0


def test_branches_left_empty_by_a_refresh():
    X, y = numbers()
    refresh = {"process_type": "update", "updater": "refresh", "nthread": 1}
    booster = xgboost.train(refresh, xgboost.DMatrix(X[:1], y[:1]), 2, xgb_model=train(X, y))
    assert (assert_booster_is_read(booster, X).forest.cover == 0).any()


def test_nothing_is_below_minus_infinity():
    X, y = numbers()
    document = _ubjson.loads(bytes(train(X, y).save_raw("ubj")))
    root = document["learner"]["gradient_booster"]["model"]["trees"][0]
    root["split_conditions"] = np.r_[-np.inf, root["split_conditions"][1:]]
    text = json.dumps(document, default=lambda array: array.tolist())
    booster = xgboost.Booster(model_file=bytearray(text.encode()))
    assert_booster_is_read(booster, with_cells(X, -np.inf, np.inf, np.nan))


def test_a_model_set_to_run_on_a_gpu():
    X, y = numbers()
    model = xgb_model().fit(X, y)
    margin = model.predict(X)
    assert_reproduces(read(model.set_params(device="cuda")), X, margin)
    assert model.device == "cuda"


def test_targets_are_not_taken_for_classes():
    model, X, _ = CASES["xgb_two_labels_per_row"]()
    reading = read(model)
    assert reading.output_labels == (0, 1)
    assert reading.forest.link.kind is not LinkKind.LOGISTIC
    assert read(xgb_model("XGBClassifier").fit(X, thirds(X[:, 0]))).output_labels is None


@pytest.mark.parametrize(
    ("columns", "names"),
    [(None, None), (["f0", "f1", "f2", "f3"], None), (list("abcd"), tuple("abcd"))],
)
def test_feature_names(columns, names):
    X, y = numbers()
    assert read(train(pd.DataFrame(X, columns=columns), y)).rules.feature_names == names


def test_labels_come_from_the_model_if_it_has_them():
    frame, y = towns()
    booster = train(frame, y)
    rules = read(booster, frame).rules
    assert rules.labels == {2: tuple(TOWNS)}
    assert rules.closed_columns == {2}
    assert read(booster).rules.labels == (rules.labels if STORES_LABELS else {})


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "int32", "uint32", "uint64"])
def test_integer_labels_of_each_width(dtype):
    labels = [min(np.iinfo(dtype).max, 2**63 - 1), 1, np.iinfo(dtype).min]
    frame, y = towns(pd.Index(labels, dtype=dtype))
    if MISWRITES_WIDE_UNSIGNED_LABELS and dtype in ("uint16", "uint32", "uint64"):
        # Training saves and reloads the model. XGBoost's message quotes the bytes that it could
        # not parse, which are not valid UTF-8.
        with pytest.raises(UnicodeDecodeError) as raised:
            train(frame, y)
        assert b"Unknown construct" in raised.value.object
        return
    booster = train(frame, y)
    assert read(booster, frame).rules.labels == {2: tuple(labels)}
    assert read(booster).rules.labels == ({2: tuple(labels)} if STORES_LABELS else {})


@pytest.mark.parametrize("labels", [["Köln", "", "東京"], [b"\xff", b"a", b"bc"]])
def test_labels_that_are_not_ascii(labels):
    needs("xgboost", 3, 5)
    frame, y = towns(labels)
    assert assert_booster_is_read(train(frame, y), frame).rules.labels == {2: tuple(labels)}


def test_labels_from_polars():
    needs("xgboost", 3, 3)
    polars = pytest.importorskip("polars")
    frame, y = towns(ACCENTED, gaps=False)
    town = polars.Series("town", list(frame["town"]), polars.Enum(ACCENTED))
    booster = train(town.to_frame(), y)
    assert read(booster, frame[["town"]]).rules.labels == {0: tuple(ACCENTED)}


def test_labels_that_the_model_lacks_need_the_training_dtype():
    frame, y = towns()
    codes = frame.assign(town=frame["town"].cat.codes.replace(-1, np.nan)).to_numpy()
    model = xgb_model(enable_categorical=True, feature_types=list("qqcq")).fit(codes, y)
    assert_reproduces(read(model, frame), frame, model.predict(codes))
    with pytest.raises(ValueError, match=r"column 2.*does not declare.*dtype"):
        read(model, frame.astype({"town": object}))
    with pytest.raises(ValueError, match="only 2 levels"):
        read(model, frame.assign(town=frame["town"].cat.set_categories(TOWNS[:2])))


@pytest.mark.parametrize("labels", [ACCENTED, ["öl", "x"]])
def test_damaged_labels_are_restored_from_the_table_or_not_at_all(labels):
    frame, y = towns(labels)
    document = document_of(train(frame, y))
    offsets = np.cumsum([0, *map(len, labels)])
    damaged = np.frombuffer("".join(labels).encode()[: offsets[-1]], np.int8)
    encoders = [{"offsets": [], "values": []}] * 4
    encoders[2] = {"offsets": offsets, "values": damaged}
    document["learner"]["gradient_booster"]["model"]["cats"] = {"enc": encoders}
    document["version"] = [3, 2, 0]

    assert _xgboost.convert(document, Table(frame)).rules.labels == {2: tuple(labels)}
    assert _xgboost.convert(document, Table()).rules.labels == {}
    reordered = frame.assign(town=frame["town"].cat.reorder_categories(labels[::-1]))
    with pytest.raises(ValueError, match=r"not ASCII.*'town'.*same order"):
        _xgboost.convert(document, Table(reordered))


def test_a_linear_booster_is_refused():
    model = xgboost.XGBRegressor(booster="gblinear", n_estimators=2, n_jobs=1).fit(*numbers())
    with pytest.raises(ValueError, match=r"gblinear.*booster='gbtree'"):
        read(model)


def test_an_unknown_objective_is_refused():
    document = document_of(train(*numbers()))
    document["learner"]["objective"]["name"] = "reg:novel"
    with pytest.raises(ValueError, match=r"reg:novel.*reg:squarederror"):
        _xgboost.convert(document, Table())


@pytest.mark.parametrize("fault", ["objective", "gradient_booster"])
@pytest.mark.parametrize("version", [[3, 5, 9], [3, 6, 0], [10, 0, 0]])
def test_an_error_tells_a_newer_release_from_damage(fault, version):
    document = document_of(train(*numbers())) | {"version": version}
    document["learner"][fault] = {"name": "reg:novel" if fault == "objective" else "gbtree"}
    with pytest.raises(ValueError, match="XGBoost") as raised:
        _xgboost.convert(document, Table())
    is_newer = version > [3, 5, 9]
    assert ("newer release" in str(raised.value)) == is_newer
    assert ("damaged" in str(raised.value)) == (not is_newer and fault != "objective")
