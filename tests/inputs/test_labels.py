"""Labels that are respelled, stray, or known to the model only by their hashes."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from transformer_helpers import (
    LIBRARIES,
    NO_WARNINGS,
    assert_close,
    numbers,
    quick,
    run_without,
    small_model,
    totals,
)

from skshap_gpu import ShapTransformer
from skshap_gpu._inputs._label_hash import label_hash

pytestmark = NO_WARNINGS
ROWS, SCORE = numbers()
KIND = np.arange(len(ROWS)) % 3
Y = SCORE / 4 + 3 * KIND


def table(labels):
    return pd.DataFrame({"pay": ROWS[:, 0], "town": np.array(labels)[KIND]})


TOWNS = table(["Oslo", "New York", "Århus"])


RESPELLED = ["OSLO", " Oslo", "Oslo\xa0", "NewYork", "A\u030arhus"]


@pytest.mark.parametrize("cell", RESPELLED)
@pytest.mark.parametrize("n_rows", [2, 200])
def test_a_respelled_label_is_named_for_the_users_own_model(cell, n_rows):
    rows = TOWNS[:n_rows].assign(town=["Lyon"] * (n_rows - 1) + [cell])
    model = small_model("lightgbm").fit(TOWNS.astype({"town": "category"}), Y)
    with pytest.warns(UserWarning, match=re.escape(f"'town' holds {cell!r}")):
        ShapTransformer(model).fit().transform(rows)


@pytest.mark.parametrize("library", [*LIBRARIES, "catboost that is told"])
def test_a_model_that_fit_trained_reads_a_respelled_label(library):
    params = {"cat_features": ["town"], "one_hot_max_size": 2} if "told" in library else {}
    transformer = ShapTransformer(small_model(library.split()[0], **params)).fit(TOWNS, Y)
    transformer = pickle.loads(pickle.dumps(transformer))
    typed = TOWNS[:5].assign(town=RESPELLED)
    expected = transformer.transform(typed.assign(town=["Oslo"] * 3 + ["New York", "Århus"]))
    assert np.ptp(expected[:, 1]) > 1
    np.testing.assert_array_equal(transformer.transform(typed), expected)
    np.testing.assert_array_equal(transformer.transform(typed.to_dict("records")), expected)
    np.testing.assert_array_equal(transformer.transform(pd.concat([typed] * 2000))[-5:], expected)


def test_a_spelling_that_two_labels_share():
    transformer = quick().fit(table(["ab", "AB", "c"]), Y)
    clean, padded = (transformer.transform(table([name] * 3)) for name in ("AB", " AB"))
    np.testing.assert_array_equal(padded, clean)
    with pytest.raises(ValueError, match="'Ab', which could be either of the labels 'AB' and 'ab'"):
        transformer.transform(table(["Ab"] * 3))


def test_where_new_labels_are_errors_the_likely_one_is_named():
    rows = table(["Oslo", "Bonn", "Cork"]).astype({"town": "category"})
    model = small_model("xgboost", enable_categorical=True).fit(rows, Y)
    with pytest.raises(ValueError, match=r"'OSLO'.*'Oslo'"):
        ShapTransformer(model).fit(rows).transform(rows.assign(town="OSLO"))


@pytest.mark.parametrize("as_category", [False, True])
@pytest.mark.parametrize("widths", [("f8", "f4"), ("f4", "f8")])
def test_labels_of_another_float_width(widths, as_category):
    first, second = (table(np.array([0.1, 0.2, 0.3], width)) for width in widths)
    transformer = quick().fit(first.astype({"town": "category"}), Y)
    found = transformer.transform(second.astype({"town": "category"}) if as_category else second)
    np.testing.assert_array_equal(found, transformer.transform(first))


def test_identifiers_that_float32_has_rounded():
    rows = table(2**30 + np.array([1, 1001, 2001]))
    transformer = quick().fit(rows.astype({"town": "category"}), Y)
    assert_close(transformer.transform(rows.astype({"town": "f4"})), transformer.transform(rows))


@pytest.mark.parametrize(
    ("labels", "new"),
    [(["a", "b", "c"], "d"), ([0.1, 0.2, 0.3], 0.1001), ([1, 2, 2**30 + 1], 2**30)],
)
def test_a_label_that_is_really_new_is_quiet(labels, new):
    transformer = quick().fit(table(labels).astype({"town": "category"}), Y)
    rows = table(labels)
    assert_close(
        totals(transformer, rows.assign(town=new)), totals(transformer, rows.assign(town=None))
    )


def test_a_stray_cell_among_numbers_is_named():
    clean = table([1, 2, 3])
    dirty = clean.assign(pay=clean["pay"].astype(str).mask(clean.index == 150, "?"))
    with pytest.raises(ValueError, match=r"'pay' holds text \('\?'\)"):
        quick().fit(clean, Y).transform(dirty)
    with pytest.raises(ValueError, match=r"'pay' holds numbers as text, beside '\?'"):
        quick().fit(dirty, Y)


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2", "3", "?"],
        ["0", "1", " ", "#N/A"],
        [*map(str, range(30)), "unknown"],
        *(
            [form.format(n) for n in range(10, 40)]
            for form in ("{}.5", "{},5", "${}", "{} %", "{},000", "{}.000,50 €")
        ),
    ],
)
def test_training_on_numbers_as_people_type_them_is_refused(cells):
    rows = pd.DataFrame({"pay": np.resize(cells, 200)})
    with pytest.raises(ValueError, match=r"'pay' holds numbers as text.*categorical dtype"):
        quick().fit(rows, Y)
    quick().fit(rows.astype("category"), Y)


@pytest.mark.parametrize(
    "labels",
    [
        [f"{n:05}" for n in range(50)],
        ["2", "3", "4", "5more"],
        [*map(str, range(20)), *"abcdefghij"],
        pd.Categorical([*map(str, range(49)), "?"]),
    ],
)
def test_labels_that_look_like_numbers_are_quiet(labels):
    rows = pd.DataFrame({"code": pd.Series(labels).sample(200, replace=True, random_state=0)})
    assert quick().fit_transform(rows, Y).shape == (200, 1)


# CatBoost


def catboost_on(rows):
    return small_model("catboost", one_hot_max_size=9).fit(rows, Y, cat_features=[1])


def test_the_hash_is_catboosts(tmp_path):
    rng = np.random.default_rng(0)
    labels = ["".join(rng.choice(list("abcXYZ 019"), size)) for size in [*range(200), 1000]]
    labels += ["".join(rng.choice(list("éß東京🙂a"), size)) for size in range(1, 60)]
    rows = pd.DataFrame({"pay": 0.0, "town": labels})
    pool = pytest.importorskip("catboost").Pool(rows, cat_features=[1])
    catboost_on(TOWNS).save_model(str(tmp_path / "model"), format="json", pool=pool)
    listed = json.loads((tmp_path / "model").read_bytes())["features_info"]["cat_features_hash"]
    theirs = {entry["value"]: entry["hash"] % 2**32 for entry in listed}
    assert {label: label_hash(label) for label in labels} == theirs


@pytest.mark.parametrize(
    ("labels", "holder"),
    [
        (["Oslo", "New York", "Århus"], pd.DataFrame),
        (["Oslo", "New York", "Århus"], lambda rows: rows.astype({"town": "category"})),
        (["Oslo", "New York", "Århus"], pd.DataFrame.to_numpy),
        ([5, -7, 0], pd.DataFrame),
        ([2**60, 2**60 + 1, 2**60 + 2], pd.DataFrame),
        ([2**60, 2**60 + 1, 2**60 + 2], lambda rows: rows.astype("int64").to_numpy()),
    ],
)
def test_catboost_knows_labels_that_fit_did_not_see(labels, holder, device):
    rows = holder(table(labels))
    model = catboost_on(rows)
    transformer = ShapTransformer(model, device=device).fit(holder(table(labels)[:1]))
    pool = pytest.importorskip("catboost").Pool(rows, cat_features=[1])
    theirs = model.get_feature_importance(pool, type="ShapValues", thread_count=1)[:, :-1]
    assert_close(pickle.loads(pickle.dumps(transformer)).transform(rows), theirs)


def test_catboost_takes_a_number_for_its_digits_and_a_new_label_as_none_of_its_own():
    model = catboost_on(table([5, 6, 7]))
    transformer = ShapTransformer(model).fit(table([5, 6, 7]))
    for rows in (table(["5", "6", "7"]), table([5, 99, 7])):
        assert_close(totals(transformer, rows), model.predict(rows))


@pytest.mark.parametrize(
    ("cell", "outcome"),
    [
        (None, pytest.raises(ValueError, match="'town' has missing values")),
        (np.nan, pytest.raises(ValueError, match="'town' has missing values")),
        (0.5, pytest.raises(ValueError, match="only text and integers")),
        (2, pytest.raises(ValueError, match="knows it by labels such as")),
        ("oslo", pytest.warns(UserWarning, match="'oslo'.*'Oslo'")),
    ],
)
def test_what_catboost_would_not_recognise(cell, outcome):
    transformer = ShapTransformer(catboost_on(TOWNS)).fit(TOWNS)
    with outcome:
        transformer.transform(TOWNS.assign(town=cell))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["pl.Categorical", "pl.Enum(list('xyz'))"])
def test_catboost_trains_on_polars_categories(dtype):
    """In a process of its own, because CatBoost crashes on them."""
    pytest.importorskip("polars"), pytest.importorskip("catboost")
    code = f"""
import catboost, numpy as np, polars as pl
from skshap_gpu import ShapTransformer
text = pl.DataFrame({{"n": [4, 5] * 30, "c": list("xyz") * 20}})
X, y = text.cast({{"c": {dtype}}}), np.arange(60) % 6
model = catboost.CatBoostRegressor(3, one_hot_max_size=9, verbose=0, allow_writing_files=False)
for rows in (X, text.to_arrow()):
    t = ShapTransformer(model, include_bias=True, cv=None)
    values = t.fit_transform(rows, y, cat_features=["n", "c"], X_val=rows, y_val=y)
    print(np.allclose(values.sum(axis=1), t.estimator_.predict(text), atol=1e-5))
"""
    assert run_without((), code).split() == ["True", "True"]


def test_a_warning_points_to_the_callers_line():
    pandas = pytest.importorskip("pandas")
    X = pandas.DataFrame({"colour": ["red", "blue"] * 50})
    model = small_model("lightgbm").fit(X.astype("category"), [0, 1] * 50)
    shap = ShapTransformer(model, device="cpu").fit(X)
    with pytest.warns(UserWarning, match="RED") as caught:
        shap.transform(X.replace("red", "RED"))
    assert [warning.filename for warning in caught] == [__file__]
