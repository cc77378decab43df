"""The points that a curve is worked out at, for every kind of column."""

import numpy as np
import pandas as pd
import pytest
from effect_helpers import curves, one_to_one
from numpy.testing import assert_array_equal
from rescaling import assert_near
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    KBinsDiscretizer,
    OneHotEncoder,
    PowerTransformer,
    QuantileTransformer,
    StandardScaler,
)
from sklearn.tree import DecisionTreeRegressor
from transformer_helpers import NO_WARNINGS, numbers, one_hot, people, quick, small_model

from skshap_gpu import TreeEffects

RNG = np.random.default_rng(0)
PEOPLE, SCORE = people(150)
NOISE = RNG.normal(size=300)


def after(step, rows, y, *later):
    """A tree that fits exactly, after a step on the first column."""
    first = make_column_transformer((step, [rows.columns[0]]), remainder="passthrough")
    return make_pipeline(first, *later, DecisionTreeRegressor(random_state=0)).fit(rows, y)


# Every step


@pytest.mark.slow
@NO_WARNINGS
@pytest.mark.parametrize(
    ("step", "ends"),
    [
        (StandardScaler(), (-9, 99)),
        (PowerTransformer("box-cox"), (1e-3, 99)),
        (one_to_one(np.log), (1e-3, 99)),
        (one_to_one(lambda x: (x - 2) ** 2), (-9, 99)),
        (one_to_one(np.sin), (0, 12)),
        (KBinsDiscretizer(9, encode="onehot-dense", strategy="uniform"), (-9, 99)),
    ],
    ids=["scaler", "box-cox", "log", "parabola", "sine", "bins"],
)
def test_every_step_is_found_beyond_the_rows(step, ends):
    rows = pd.DataFrame({"x": np.geomspace(0.01, 40, 30)})
    model = after(step, rows, np.arange(30.0))
    found = TreeEffects(model, rows[22:24]).partial_dependence("x", grid_resolution=None)
    (grid,), fine = found.grid_values, np.linspace(*ends, 10**5)
    assert_near(found.average[0], model.predict(pd.DataFrame({"x": grid})))

    def steps(values):
        values = np.round(values)
        return "," + "".join(f"{x:.0f}," for x in values[np.diff(values, prepend=-1) != 0] + 0.0)

    assert steps(model.predict(pd.DataFrame({"x": fine}))) in steps(found.average[0])


@pytest.mark.parametrize("kind", [ensemble.BaggingClassifier, ensemble.AdaBoostClassifier])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fall_beyond_the_rows_shows_through_a_wrapper(kind, dtype):
    X = numbers()[0].astype(dtype)
    model = kind(n_estimators=5, random_state=0).fit(X, (X[:, 0] > 0) & (X[:, 0] < 1.5))
    effects = TreeEffects(model, X[abs(X[:, 0]) < 1.2])
    assert np.diff(effects.partial_dependence(0, grid_resolution=None).average).min() < -0.1


def test_a_step_that_mixes_columns_only_away_from_the_rows():
    rows = pd.DataFrame(numbers()[0][:, :2], columns=["a", "b"])
    step = one_to_one(lambda x: x.assign(a=x.a + x.b.where(x.b > 0, 0)))
    model = make_pipeline(step, small_model("forest")).fit(rows, rows.sum(axis=1))
    effects = TreeEffects(model, rows := rows[rows.b < 0])
    found = effects.partial_dependence("b", custom_values={"b": [-1, 2]})
    assert_near(found.average, curves(model.predict, rows, ["b"], [[-1, 2]]).mean(axis=1))
    with pytest.raises(ValueError, match="mixes other columns"):
        effects.partial_dependence("b", grid_resolution=None)
    assert np.ptp(effects.partial_dependence("a", grid_resolution=None).average) > 2


def test_a_column_that_no_tree_uses_has_one_step():
    rows = pd.DataFrame({"x": NOISE, "unused": 1.5})
    for model in (after(StandardScaler(), rows, NOISE), small_model("forest").fit(rows, NOISE)):
        found = TreeEffects(model, rows).partial_dependence("unused", grid_resolution=None)
        assert found.grid_values[0].tolist() == [1.5]


# Even grids


@NO_WARNINGS
@pytest.mark.parametrize(
    "values",
    [
        1.7e9 + 14_400 * RNG.random(3000),
        1e-12 * RNG.random(3000),
        np.where(np.arange(3000) < 120, 1 + RNG.random(3000), 0),
        np.where(np.arange(3000) < 120, RNG.normal(size=3000), 0.5),
        np.where(np.arange(3000) < 300, np.inf, RNG.random(3000)),
    ],
    ids=["epoch", "tiny", "mostly zero", "mostly one value", "infinite"],
)
def test_any_spread_of_numbers_gets_a_grid(values):
    rows, distinct = values[:, None], np.unique(values[np.isfinite(values)])
    model = small_model("lightgbm").fit(rows, values > np.median(distinct))
    found = TreeEffects(model, rows).partial_dependence(0)
    (grid,) = found.grid_values
    assert len(np.unique(grid)) == 100
    assert grid[0] <= np.median(values) <= grid[-1]
    assert_near(found.average[0], model.predict(grid[:, None]))
    assert np.ptp(found.average) > 0.5


# Numbers that are labels

SHOPS = pd.DataFrame({"shop": 3 * (np.arange(300) % 150), "x": NOISE})
SALES = RNG.normal(size=450)


def foreign(package, name, **options):
    return lambda: getattr(pytest.importorskip(package), name)(**options)


ENCODERS = {
    "lookup": lambda: one_to_one(lambda x: x.shop.map(dict(enumerate(SALES))).fillna(0).to_frame()),
    "strict lookup": lambda: one_to_one(lambda x: pd.Series(SALES).loc[x.shop].to_frame("shop")),
    "one label": lambda: one_to_one(lambda x: (x == 0) * 1),
    "text": lambda: make_pipeline(
        FunctionTransformer(lambda x: x.astype(str)), OneHotEncoder(handle_unknown="ignore")
    ),
    "category_encoders": foreign("category_encoders", "TargetEncoder", cols=["shop"]),
    "feature-engine": foreign("feature_engine.encoding", "MeanEncoder", ignore_format=True),
}


@NO_WARNINGS
@pytest.mark.parametrize("name", ENCODERS)
def test_integers_that_any_encoder_looks_up_are_labels(name):
    model = after(ENCODERS[name](), SHOPS, SALES[SHOPS.shop] + 9 * (SHOPS.shop == 0))
    effects = TreeEffects(model, SHOPS[:150])
    found = effects.partial_dependence("shop")
    assert found.grid_values[0].tolist() == list(range(0, 450, 3))
    expected = curves(model.predict, SHOPS[:150], ["shop"], [[0, 3, 6]]).mean(axis=1)
    assert_near(found.average[:, :3], expected)
    for given in ([0.0, 3.0], [0.0, 3.0, 4.0])[: 1 + (name != "feature-engine")]:
        chosen = effects.partial_dependence("shop", custom_values={"shop": given})
        assert_near(chosen.average[:, :2], expected[:, :2])


@pytest.mark.parametrize(
    "step",
    [
        StandardScaler(),
        QuantileTransformer(n_quantiles=300),
        Binarizer(),
        KBinsDiscretizer(strategy="uniform"),
        one_to_one(np.sqrt),
        one_to_one(lambda x: x // 30),
        one_to_one(lambda x: x % 24),
    ],
)
def test_integers_that_a_step_calculates_with_stay_numbers(step):
    effects = TreeEffects(after(step, SHOPS, SHOPS.shop), SHOPS)
    assert len(effects.partial_dependence("shop").grid_values[0]) == 100


def test_fractions_are_labels_only_if_an_encoder_sees_them_as_they_are():
    rows = pd.DataFrame({"size": SHOPS.shop / 8})
    bins = KBinsDiscretizer(encode="ordinal", strategy="uniform")
    for first, n_points in [(bins, 100), (StandardScaler(), 150)]:
        steps = make_pipeline(first, OneHotEncoder(handle_unknown="ignore"))
        found = TreeEffects(after(steps, rows, SALES[SHOPS.shop]), rows).partial_dependence(0)
        assert len(found.grid_values[0]) == n_points


# Gaps


@pytest.mark.parametrize("gap", [np.nan, None])
@pytest.mark.parametrize("has_gaps", [True, False])
@pytest.mark.parametrize("form", ["frame", "array"])
def test_a_gap_is_the_gap_of_training_however_it_is_written(gap, has_gaps, form):
    jobs = np.where(PEOPLE.job.isna(), gap, PEOPLE.job.to_numpy())[:, None]
    make = (lambda x: pd.DataFrame(x, dtype=object)) if form == "frame" else np.asarray
    steps = OneHotEncoder(handle_unknown="ignore", sparse_output=False), PCA()
    model = make_pipeline(*steps, DecisionTreeRegressor(random_state=0))
    model.fit(make(jobs), SCORE + 9 * PEOPLE.job.isna())
    effects = TreeEffects(model, make(jobs if has_gaps else jobs[PEOPLE.job.notna()]))
    expected = model.predict(make(np.array([["chef"], [gap], ["spy"]], object)))
    masked = np.ma.array(["chef", "clerk", "spy"], mask=[False, True, False])
    for given in (["chef", None, "spy"], ["chef", np.nan, "spy"], ["chef", pd.NA, "spy"], masked):
        for count in (2, 3):
            found = effects.partial_dependence(0, custom_values={0: given[:count]})
            assert_near(found.average[0], expected[:count])


@pytest.mark.parametrize("form", ["pandas", "nullable", "polars", "pyarrow"])
def test_a_grid_can_be_passed_back_in(form):
    rows = PEOPLE.convert_dtypes() if form == "nullable" else PEOPLE
    if form in ("polars", "pyarrow"):
        cells, library = rows.replace(np.nan, None).to_dict("list"), pytest.importorskip(form)
        rows = library.DataFrame(cells) if form == "polars" else library.table(cells)
    if form == "pandas":
        model = make_pipeline(one_hot(0), small_model("lightgbm")).fit(rows, SCORE)
    else:
        model = quick().fit(rows, SCORE)
    effects = TreeEffects(model, rows)
    for name in PEOPLE:
        found = effects.partial_dependence(name)
        again = effects.partial_dependence(name, custom_values={name: found.grid_values[0]})
        assert_array_equal(again.average, found.average)


def test_a_masked_number_is_a_gap():
    rows = PEOPLE[["job_years"]]
    model = small_model("lightgbm").fit(rows, SCORE)
    expected = model.predict(pd.DataFrame({"job_years": [1, np.nan]}))
    for given in (np.ma.array([1, 2], mask=[False, True]), [1, None], pd.array([1, None])):
        found = TreeEffects(model, rows).partial_dependence(0, custom_values={0: given})
        assert_array_equal(found.grid_values[0], [1, np.nan])
        assert_near(found.average[0], expected)


# Dates and booleans

DAYS = pd.Series(pd.date_range("2022", periods=300))
DATES = {
    "naive": DAYS,
    "with gaps": DAYS.where(NOISE < 1),
    "zoned": DAYS.dt.tz_localize("Asia/Tokyo"),
    "periods": DAYS.dt.to_period("D"),
    "objects": DAYS.dt.date,
    "durations": DAYS - DAYS[0],
}


def month_of(cells):
    return [0 if pd.isna(x) else getattr(x, "month", None) or x.days // 30 for x in cells]


@pytest.mark.parametrize("name", DATES)
@pytest.mark.parametrize("later", [[], [PCA()]], ids=len)
def test_dates_that_a_pipeline_converts(name, later):
    rows = pd.DataFrame({"day": DATES[name], "x": NOISE})
    step = FunctionTransformer(lambda x: np.c_[month_of(x.day)])
    model = after(step, rows, month_of(rows.day) + NOISE, *later)
    rows = rows[::10]
    effects = TreeEffects(model, rows)
    found = effects.partial_dependence("day", kind="individual", grid_resolution=4)
    (grid,) = found.grid_values
    assert pd.Series(grid).isin(rows.day).sum() == 4
    assert_near(found.individual, curves(model.predict, rows, ["day"], [grid]))
    again = effects.partial_dependence("day", kind="individual", custom_values={"day": grid})
    assert_array_equal(again.individual, found.individual)
    local = effects.accumulated_local_effects("day")
    assert local.grid_values[0][-1] == rows.day.max()
    assert np.ptp(local.average) > 5
    with pytest.raises(ValueError, match="holds dates or durations"):
        effects.partial_dependence("day", custom_values={"day": [1, 2]})
    with pytest.raises(ValueError, match="holds dates"):
        effects.partial_dependence("day", grid_resolution=None)


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_dates_in_polars(zone):
    polars = pytest.importorskip("polars")
    days = polars.Series("day", DAYS.to_numpy())
    days = days.dt.replace_time_zone(zone) if zone else days.dt.date()
    step = FunctionTransformer(lambda x: x["day"].dt.day().to_frame())
    model = make_pipeline(step, DecisionTreeRegressor()).fit(days.to_frame(), DAYS.dt.day)
    effects = TreeEffects(model, days[:9].to_frame())
    found = effects.partial_dependence("day")
    assert_near(found.average[0], np.arange(1, 10))
    again = effects.partial_dependence("day", custom_values={"day": found.grid_values[0]})
    assert_array_equal(again.average, found.average)


def test_booleans_and_dates_are_drawn_in_any_panel():
    pytest.importorskip("matplotlib").use("Agg")
    rows = pd.DataFrame({"day": DAYS, "flag": NOISE > 0, "x": np.where(NOISE < 1, NOISE, np.nan)})
    step = FunctionTransformer(lambda x: np.c_[month_of(x.day)])
    model = after(step, rows, DAYS.dt.month + 3 * rows.flag)
    effects = TreeEffects(model, rows)
    panels = ["flag", "flag", ("flag", "x"), ("day", "flag"), "day"]
    kinds = ["both", "ale", "average", "average", "average"]
    axes = effects.plot(panels, kind=kinds, grid_resolution=5, subsample=2).axes_.ravel()
    assert [label.get_text() for label in axes[0].get_xticklabels()] == ["False", "True"]
    assert_near(axes[0].lines[-1].get_ydata(), effects.partial_dependence("flag").average[0])
    assert "Jul" in [label.get_text() for label in axes[4].get_xticklabels()]


# Bins


@pytest.mark.parametrize("tie", [0, 0.5, 1])
@pytest.mark.parametrize("weights", [None, 1 + RNG.random(4000)], ids=["equal", "weighted"])
def test_local_effects_show_the_steps_beside_a_tied_value(tie, weights):
    values = np.where(np.arange(4000) < 160, np.linspace(0, 1, 4000) * 25, tie)
    model = DecisionTreeRegressor().fit(values[:, None], np.floor(4.5 * values) % 2)
    effects = TreeEffects(model, values[:, None], sample_weight=weights)
    found = effects.accumulated_local_effects(0)
    drawn = np.interp(values, found.grid_values[0], found.average[0] - found.average[0, 0])
    assert (abs(drawn - model.predict(values[:, None]))[:160] < 1e-5).mean() > 0.8
    assert found.counts.sum() == 4000
    assert found.counts.min() > 0


def test_local_effects_show_a_step_far_out_in_a_tail():
    values = np.exp(1.5 * np.random.default_rng(0).normal(size=(4000, 1)))
    model = DecisionTreeRegressor().fit(values, (values > 60) & (values < 100))
    assert np.ptp(TreeEffects(model, values).accumulated_local_effects(0).average) > 0.99
