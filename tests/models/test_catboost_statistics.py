"""CatBoost's default treatment of categorical columns, against its own values and brute force."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from brute_force import shapley
from scipy import sparse
from transformer_helpers import assert_close, classes_of, run_without, small_model, totals

from skshap_gpu import ShapTransformer
from skshap_gpu._workers import Snapshot

catboost = pytest.importorskip("catboost")

RNG = np.random.default_rng(0)
CODES = pd.DataFrame(
    {
        "p": RNG.integers(6, size=400),
        "pay": np.where(RNG.random(400) < 0.1, np.nan, RNG.normal(size=400)),
        "q": RNG.integers(30, size=400),
        "flag": RNG.integers(2, size=400),
        "r": RNG.integers(3, size=400),
    }
)
LABELLED = ["p", "q", "flag", "r"]
X = CODES.astype(dict.fromkeys(LABELLED, str))
Y = (
    2 * ((CODES.p + CODES.r) % 2)
    + (CODES.pay.fillna(1) > 0) * (CODES.p % 3)
    + CODES.flag * (CODES.r - 1) * 2
    + CODES.q / 30
).to_numpy()
NEW = X.assign(p=X.p.mask(X.index % 7 == 0, "77"), q=X.q.mask(X.index % 5 == 0, "-4"))

SETTINGS = {
    "regressor": ("Regressor", Y, {}),
    "gaps_are_high": ("Regressor", Y, {"nan_mode": "Max"}),
    "binary": ("Classifier", Y > 2, {}),
    "classes": ("Classifier", classes_of(Y, list("abc")), {}),
    "other_statistics": (
        "Regressor",
        Y,
        {
            "simple_ctr": ["Buckets:TargetBorderCount=2", "BinarizedTargetMeanValue"],
            "combinations_ctr": ["Borders:TargetBorderCount=3:Prior=0.3", "Counter"],
        },
    ),
    "one_column": ("Regressor", Y, {"max_ctr_complexity": 1, "iterations": 30}),
    "one_column_binary": ("Classifier", Y > 2, {"max_ctr_complexity": 1, "iterations": 30}),
    "leafwise": ("Regressor", Y, {"grow_policy": "Lossguide", "iterations": 30}),
}


@cache
def trained(name):
    task, target, params = SETTINGS[name]
    # With fewer than 200 rounds, CatBoost combines no columns.
    model = small_model("catboost", task, **{"iterations": 200, "learning_rate": 0.05} | params)
    return model.fit(X, target, cat_features=LABELLED)


def own_values(model, rows):
    pool = catboost.Pool(rows, cat_features=LABELLED, thread_count=1)
    return model.get_feature_importance(pool, type="ShapValues", thread_count=1)


def margin(model, rows):
    return model.predict(rows, prediction_type="RawFormulaVal", thread_count=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "leafwise"])
def test_values_are_catboosts_own(name, device):
    model = trained(name)
    shap = ShapTransformer(model, include_bias=True, device=device).fit(X[:5])
    assert bool(shap._explainer.ensemble.why_splits_mix_columns) != name.startswith("one_column")
    assert_close(shap.transform(NEW), own_values(model, NEW))
    np.testing.assert_array_equal(shap.transform(NEW[7:8]), shap.transform(NEW)[7:8])


def test_trees_that_are_not_symmetric(device):
    model = trained("leafwise")
    assert_close(totals(ShapTransformer(model, device=device).fit(X), NEW), margin(model, NEW))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.astype(dict.fromkeys(LABELLED, "category")),
        lambda frame: frame.astype(dict.fromkeys(LABELLED, "Int64")),
        lambda frame: frame.astype(dict.fromkeys(LABELLED, int)),
        lambda frame: frame.to_numpy(object),
        lambda frame: frame.to_numpy(object).tolist(),
        lambda frame: frame.to_numpy(np.float32),
        lambda frame: sparse.csr_matrix(frame.to_numpy(float)),
        lambda frame: pytest.importorskip("polars").from_pandas(frame),
        lambda frame: pytest.importorskip("pyarrow").table(frame),
    ],
)
def test_every_kind_of_table(convert, device):
    model = trained("regressor")
    shap = ShapTransformer(model, device=device).fit()
    assert_close(shap.transform(convert(NEW)), own_values(model, NEW)[:, :-1])


@pytest.mark.parametrize("dtype", ["str", "category", object])
def test_a_long_frame_with_new_labels_near_its_end(dtype, device):
    shap = ShapTransformer(trained("regressor"), device=device, n_jobs=3, batch_size=3001).fit(X)
    long = pd.concat([X] * 21 + [NEW], ignore_index=True).astype(dict.fromkeys(LABELLED, dtype))
    expected = np.vstack([shap.transform(X)] * 21 + [shap.transform(NEW)])
    np.testing.assert_array_equal(shap.transform(long), expected)
    long.loc[len(long) - 1, "q"] = None
    with pytest.raises(ValueError, match="'q' has missing values"):
        shap.transform(long)


def test_rows_on_a_gpu(cupy):
    shap = ShapTransformer(trained("regressor"), device="cuda").fit(CODES.to_numpy())
    values = shap.transform(cupy.asarray(CODES.to_numpy()))
    assert_close(values.get(), own_values(trained("regressor"), X)[:, :-1])


def test_large_integer_labels():
    rows = CODES.assign(p=CODES.p + 2**60)
    model = small_model("catboost").fit(rows, Y, cat_features=LABELLED)
    rows_with_nulls = rows.astype({"p": "Int64"})
    assert_close(totals(ShapTransformer(model).fit(rows), rows_with_nulls), margin(model, rows))


@pytest.mark.parametrize("name", ["one_column", "leafwise"])
def test_statistics_of_one_column_against_a_background(name, device):
    model, rows, background = trained(name), NEW[:6], NEW[20:32]
    shap = ShapTransformer(model, background=background, device=device).fit()
    assert_close(shap.transform(rows), shapley(lambda r: margin(model, r), rows, background))


def test_statistics_of_one_column_in_probabilities_and_pairs(device):
    model = trained("one_column_binary")
    shap = ShapTransformer(model, background=9, model_output="probability", device=device).fit(X)
    assert_close(totals(shap, NEW), model.predict_proba(NEW)[:, 1])
    pool = catboost.Pool(NEW[:9], cat_features=LABELLED)
    expected = model.get_feature_importance(pool, type="ShapInteractionValues", thread_count=1)
    shap = ShapTransformer(model, device=device).fit(X)
    assert_close(shap.shap_interaction_values(NEW[:9]), expected[:, :-1, :-1])


def test_groups_and_importances_take_their_shares(device):
    model = trained("regressor")
    values = own_values(model, X)[:, :-1]
    shap = ShapTransformer(model, feature_groups={"both": ["p", "r"]}, device=device).fit(X)
    assert_close(shap.transform(X), np.c_[values[:, 0] + values[:, 4], values[:, 1:4]])
    assert_close(shap.feature_importances_, np.abs(values).mean(axis=0))


def test_fold_models(device):
    models = [trained("regressor"), trained("one_column")]
    shap = ShapTransformer(models, include_bias=True, device=device).fit(X)
    assert_close(shap.transform(NEW), np.mean([own_values(m, NEW) for m in models], axis=0))


@pytest.mark.parametrize("option", [{"background": 5}, {"interactions": True}, {"interactions": 2}])
def test_combinations_are_refused_where_they_have_no_meaning(option):
    with pytest.raises(ValueError, match=r"combinations of columns.*max_ctr_complexity=1"):
        ShapTransformer(trained("regressor"), **option).fit(X)


@pytest.mark.parametrize(
    ("cell", "message"), [(None, "'q' has missing values"), (0.5, "'q' holds 0.5")]
)
def test_cells_that_catboost_refuses(cell, message):
    rows = CODES[:3].assign(q=[1, 2, cell])
    with pytest.raises(ValueError, match=message):
        ShapTransformer(trained("regressor")).fit(CODES).transform(rows)


@pytest.mark.slow
def test_a_pickle_needs_no_catboost_to_work_out_statistics(tmp_path):
    shap = ShapTransformer(trained("regressor"), device="cpu").fit(X)
    for_workers = pickle.loads(Snapshot(shap, pickle.dumps).payload)[0]
    (tmp_path / "all").write_bytes(pickle.dumps((for_workers, NEW[:9])))
    code = (
        f"import pickle; shap, rows = pickle.load(open({str(tmp_path / 'all')!r}, 'rb'));"
        "print(shap.transform(rows).tolist())"
    )
    assert run_without(["catboost"], code).strip() == str(shap.transform(NEW[:9]).tolist())


@pytest.mark.parametrize("key", ["element_column", "projections", "key_start", "keys", "ranks"])
def test_a_pickle_with_damaged_statistics(key):
    state = ShapTransformer(trained("one_column")).fit().__getstate__()
    del state["_checksums"]  # as in an older pickle
    stored = state["_fitted"]["statistics"]
    stored[key] = stored[key][1:] if key == "ranks" else stored[key] + 99
    with pytest.raises(ValueError, match="damaged"):
        ShapTransformer.__new__(ShapTransformer).__setstate__(state)


def test_the_probe_notices_a_misread_statistic(monkeypatch):
    from skshap_gpu._models._readers import _catboost_statistics

    ranks = _catboost_statistics._ranks
    monkeypatch.setattr(_catboost_statistics, "_ranks", lambda *given: ranks(*given)[::-1])
    with pytest.raises(ValueError, match="do not reproduce"):
        ShapTransformer(trained("regressor")).fit(X)


@pytest.mark.parametrize("pickled", [False, True])
def test_a_model_that_was_read_without_labels_is_checked_on_the_first_rows(pickled, monkeypatch):
    from skshap_gpu._models._readers import _catboost_statistics

    def right_for_unseen_labels_alone(*given):
        found = ranks(*given)
        return np.append(np.roll(found[:-1], 1), found[-1])

    ranks = _catboost_statistics._ranks
    monkeypatch.setattr(_catboost_statistics, "_ranks", right_for_unseen_labels_alone)
    shap = ShapTransformer(trained("regressor")).fit()
    with pytest.raises(ValueError, match="do not reproduce"):
        (pickle.loads(pickle.dumps(shap)) if pickled else shap).transform(X)


@pytest.mark.parametrize("kind", ["MultiRMSE", "MultiLogloss", "two borders"])
def test_tables_that_differ_only_in_their_target_border(kind):
    def train(target, **params):
        return small_model("catboost", iterations=30, cat_features=LABELLED, **params).fit(
            X, target
        )

    targets = np.c_[Y, CODES.q / 10 - CODES.p]
    if kind == "MultiRMSE":
        model = train(targets, loss_function=kind)
    elif kind == "MultiLogloss":
        model = train((targets > np.median(targets, 0)) * 1, task="Classifier", loss_function=kind)
    else:
        model = train(Y, simple_ctr=["Borders:TargetBorderCount=1", "Borders:TargetBorderCount=3"])
    expected = catboost.CatBoost.predict(model, NEW, "RawFormulaVal")
    assert_close(totals(ShapTransformer(model).fit(), NEW), expected)


def test_a_sum_that_catboost_cannot_save_is_refused_with_the_cause():
    parts = [small_model("catboost", cat_features=LABELLED).fit(X, y) for y in (Y, CODES.q - Y)]
    with pytest.raises(ValueError, match="KeepAllTables"):
        ShapTransformer(catboost.sum_models(parts, ctr_merge_policy="KeepAllTables")).fit(X)
    assert_close(2 * totals(ShapTransformer(parts).fit(X), X), sum(p.predict(X) for p in parts))


def test_labels_beyond_int64():
    frame = CODES.assign(q=np.uint64(2**63) + CODES.q.astype("u8"))
    model = small_model("catboost", cat_features=["q", "r"]).fit(frame, Y)
    assert_close(totals(ShapTransformer(model).fit(frame), frame), model.predict(frame))
