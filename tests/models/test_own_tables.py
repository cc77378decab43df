"""Each kind of table is read as the model's library reads it, or is refused."""

from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
from transformer_helpers import assert_close, small_model, totals

from skshap_gpu import ShapTransformer
from skshap_gpu._inputs import as_table
from skshap_gpu._models._read import read
from skshap_gpu._models._verify import check_table

# float32 holds only the even ones of these days.
DAYS = pd.DataFrame({"day": 20240101 + np.arange(400) % 28, "shop": np.arange(400) % 5})
Y = DAYS["day"] % 7
SETTINGS = {"objective": "regression_l2", "verbose": -1, "num_threads": 1, "min_data_in_leaf": 2}
FRAMES = {
    "integers": DAYS,
    "short integers": DAYS.astype("int32"),
    "floats": DAYS.astype({"shop": "float32"}),
    "floats and flags": DAYS.astype({"day": float, "shop": bool}),
    "categories": DAYS.astype({"shop": "category"}),
}


def gpboost_model(frame):
    gpboost = pytest.importorskip("gpboost")
    return gpboost.train(SETTINGS, gpboost.Dataset(frame, Y), 4)


@pytest.mark.parametrize("kind", FRAMES)
def test_gpboost_rounds_a_frame_unless_it_holds_floats(kind):
    frame = FRAMES[kind]
    model = gpboost_model(frame)
    transformer, expected = ShapTransformer(model).fit(frame), model.predict(frame)
    assert_close(totals(transformer, frame), expected)
    assert_close(totals(transformer, frame[:9]), expected[:9])
    from_records = transformer.transform(frame.to_dict("records"))
    assert_close(from_records, transformer.transform(frame))


def test_gpboost_has_no_one_rounding_where_a_category_is_missing():
    frame = DAYS.assign(shop=pd.Categorical(DAYS["shop"], [0, 1, 2, 3, 4]))
    frame.loc[7, "shop"] = np.nan
    model = gpboost_model(frame)
    with pytest.raises(ValueError, match=r"'day'.*float64"):
        ShapTransformer(model).fit(frame)
    frame = frame.astype({"day": "float64"})
    assert_close(totals(ShapTransformer(model).fit(frame), frame), model.predict(frame))


@pytest.mark.parametrize("library", ["lightgbm", "booster", "xgboost", "histogram", "forest"])
@pytest.mark.parametrize("kind", ["pandas", "polars", "integers", "objects"])
def test_large_integers_in_each_kind_of_table(library, kind):
    rows = {"pandas": DAYS, "integers": DAYS.to_numpy(), "objects": DAYS.to_numpy(object)}.get(kind)
    if rows is None:
        rows = pytest.importorskip("polars").DataFrame(DAYS.to_dict("list"))
    if library != "booster":
        model = small_model(library).fit(DAYS.astype(float), Y)
    elif kind == "polars":
        pytest.skip("A Booster takes polars only in newer releases.")
    else:
        model = lightgbm.train(SETTINGS, lightgbm.Dataset(DAYS, Y), 4)
    assert_close(totals(ShapTransformer(model).fit(rows), rows), model.predict(rows))


def test_a_reader_that_misses_a_rounding_is_caught():
    model = lightgbm.train(SETTINGS, lightgbm.Dataset(DAYS, Y), 4)
    (member,) = read(model).ensemble.members
    wrong = replace(member, rules=replace(member.rules, integers_as_float32=frozenset()))
    check_table(model, wrong, as_table(DAYS))
    with pytest.raises(ValueError, match=r"LightGBM reads this ndarray.*float64"):
        check_table(model, wrong, as_table(DAYS.to_numpy()))


def test_gpboost_rounds_a_frame_whose_text_we_coded_for_it():
    model = pytest.importorskip("gpboost").GPBoostRegressor(n_estimators=4, n_jobs=1)
    frame = DAYS.assign(shop=DAYS["shop"].map("shop {}".format))
    transformer = ShapTransformer(model).fit(frame, Y)
    coded = frame.astype({"shop": "category"})
    assert_close(totals(transformer, frame), transformer.estimator_.booster_.predict(coded))
