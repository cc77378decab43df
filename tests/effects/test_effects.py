"""TreeEffects against the model's own predictions, and against scikit-learn."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from effect_helpers import curves, one_to_one
from numpy.testing import assert_array_equal
from rescaling import assert_near
from scipy import sparse
from sklearn import ensemble, inspection
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, OneHotEncoder, StandardScaler
from transformer_helpers import NO_WARNINGS, classes_of, numbers, one_hot, people, small_model

from skshap_gpu import TreeEffects

ARRAY, Y = numbers(150)
X = pd.DataFrame(ARRAY, columns=list("abcd"))
WEIGHTS = np.exp(ARRAY[:, 0])
PEOPLE, SCORE = people(150)


def with_ratio(rows):
    return rows.assign(a=rows.a / (1 + rows.b**2))


MODELS = {
    "regressor": (lambda: small_model("lightgbm"), 1e6 + Y),
    "binary": (lambda: small_model("xgboost", "Classifier"), Y > 1),
    "classes": (lambda: small_model("histogram", "Classifier"), classes_of(Y, list("xyz"))),
    "targets": (lambda: small_model("forest"), np.c_[Y, -(Y**2)]),
    "calibrated": (
        lambda: CalibratedClassifierCV(small_model("forest", "Classifier"), cv=2),
        Y > 1,
    ),
    "transformed": (
        lambda: TransformedTargetRegressor(small_model("forest"), func=np.log, inverse_func=np.exp),
        np.exp(Y),
    ),
    "scaled": (lambda: make_pipeline(StandardScaler(), small_model("histogram")), Y),
    "untraceable": (lambda: make_pipeline(PCA(), small_model("histogram")), Y),
    "mixed under the same names": (lambda: make_pipeline(Normalizer(), small_model("forest")), Y),
    "a ratio": (lambda: make_pipeline(one_to_one(with_ratio), small_model("forest")), Y),
    "bagged": (
        lambda: make_pipeline(StandardScaler(), ensemble.BaggingRegressor(n_estimators=2)),
        Y,
    ),
    "flat": (lambda: small_model("lightgbm", min_child_samples=999), Y),
}


@cache
def trained(name):
    make, target = MODELS[name]
    return make().fit(X, target)


@pytest.mark.slow
@NO_WARNINGS
@pytest.mark.parametrize("features", [["b"], ["c", "a"]], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_equals_scikit_learns_brute_force(name, features, device):
    model, options = trained(name), {"kind": "both", "grid_resolution": 4, "percentiles": (0, 1)}
    effects = TreeEffects(model, X, sample_weight=WEIGHTS, device=device)
    found = effects.partial_dependence(features, **options)
    expected = inspection.partial_dependence(
        model, X, features, method="brute", sample_weight=WEIGHTS, **options
    )
    assert_near(found.grid_values, expected.grid_values, 1e-12)
    offset = 1e6 * (name == "regressor")
    for part in ("average", "individual"):
        assert found[part].shape == expected[part].shape
        assert_near(found[part] - offset, expected[part] - offset)
    alone = effects.partial_dependence(features, **options | {"kind": "average"})
    assert_near(alone.average - offset, expected.average - offset)


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_a_rows_curve_has_the_same_bits_beside_any_rows(n_jobs, device):
    rows = pd.DataFrame(numbers(5000)[0], columns=X.columns)
    order = np.random.default_rng(0).permutation(len(rows))

    def individual(rows):
        effects = TreeEffects(trained("binary"), rows, device=device, n_jobs=n_jobs)
        grid = {"b": np.linspace(-2, 2, 100)}
        return effects.partial_dependence("b", kind="individual", custom_values=grid).individual

    assert_array_equal(individual(rows.iloc[order]), individual(rows)[:, order])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_default_grid_is_scikit_learns(dtype):
    pytest.importorskip("sklearn", minversion="1.10")
    rows = X.assign(b=X.b.round().where(X.a > 0), c=X.c.where(X.a > 0)).to_numpy(dtype)
    model = small_model("lightgbm").fit(rows, Y)
    for column in range(3):
        found = TreeEffects(model, rows).partial_dependence(column, grid_resolution=9)
        expected = inspection.partial_dependence(model, rows, [column], grid_resolution=9)
        assert_array_equal(found.grid_values, expected.grid_values)
        assert_near(found.average, expected.average)


@pytest.mark.parametrize("kind", ["one-hot", "lightgbm", "catboost", "combinations"])
def test_labels_and_gaps_in_the_users_own_columns(kind, device):
    rows = PEOPLE
    if kind == "one-hot":
        model = make_pipeline(one_hot(), small_model("xgboost")).fit(rows, SCORE)
    elif kind == "lightgbm":
        rows = rows.astype({"job": "category", "town": "category"})
        model = small_model("lightgbm").fit(rows, SCORE)
    else:
        rows, most = rows.fillna({"job": "none"}), 1 + (kind == "combinations")
        target = SCORE + 9 * ((rows.job.factorize()[0] + rows.town.factorize()[0]) % 2)
        model = small_model("catboost", max_ctr_complexity=most, one_hot_max_size=2)
        model.fit(rows, target, cat_features=["job", "town"])
    effects = TreeEffects(model, rows, device=device)
    for names in (["job"], ["town", "age"], ["owns home"]):
        found = effects.partial_dependence(names, kind="individual", grid_resolution=3)
        grid = [[np.nan if x is None else x for x in axis] for axis in found.grid_values]
        assert len(grid[0]) == rows[names[0]].nunique(dropna=False)
        assert_near(found.individual, curves(model.predict, rows, names, grid))
    chosen = {"town": ["south", "east"], "job_years": [np.nan, 3]}
    found = effects.partial_dependence(list(chosen), custom_values=chosen)
    assert_near(found.average, curves(model.predict, rows, chosen, chosen.values()).mean(axis=1))


@pytest.mark.parametrize("form", ["array", "integers", "sparse", "polars", "pyarrow", "records"])
@pytest.mark.parametrize("steps", [[], [PCA(3, svd_solver="arpack")]], ids=len)
def test_every_kind_of_table_gives_the_same(form, steps):
    rows = (X * 3).round().astype(int)
    given = {
        "array": lambda: rows.to_numpy(float),
        "integers": rows.to_numpy,
        "sparse": lambda: sparse.csr_matrix(rows.to_numpy(float)),
        "polars": lambda: pytest.importorskip("polars").DataFrame(rows.to_dict("list")),
        "pyarrow": lambda: pytest.importorskip("pyarrow").table(rows.to_dict("list")),
        "records": lambda: rows.to_dict("records"),
    }[form]()
    is_named = form in ("polars", "pyarrow", "records")
    model = make_pipeline(*steps, small_model("forest")).fit(rows if is_named else given, Y)
    found = TreeEffects(model, given).partial_dependence(1, grid_resolution=5)

    def predict(frame):
        return model.predict(frame if is_named else frame.to_numpy())

    assert_near(found.average, curves(predict, rows, ["b"], found.grid_values).mean(axis=1))


def test_gpu_arrays(cupy):
    model = small_model("lightgbm").fit(ARRAY, Y)
    on_gpu, on_host = (TreeEffects(model, rows) for rows in (cupy.asarray(ARRAY), ARRAY))
    for ask in (
        lambda effects: effects.partial_dependence(0).average,
        lambda effects: effects.partial_dependence(0, kind="individual").individual,
        lambda effects: effects.accumulated_local_effects(0).average,
        lambda effects: effects.h_statistic().h_squared,
    ):
        assert_near(ask(on_gpu), ask(on_host))


def test_numbers_that_a_model_takes_for_labels_are_categories():
    codes = pd.DataFrame({"code": np.arange(150) % 7})
    for model in (
        make_pipeline(OneHotEncoder(), small_model("forest")).fit(codes, codes.code % 3),
        small_model("lightgbm").fit(codes, codes.code % 3, categorical_feature=["code"]),
    ):
        found = TreeEffects(model, codes).partial_dependence("code", grid_resolution=3)
        assert found.grid_values[0].tolist() == list(range(7))


@pytest.mark.parametrize("name", ["regressor", "binary", "targets", "scaled", "flat"])
def test_a_point_in_every_step(name):
    effects = TreeEffects(trained(name), X[:9], model_output="raw")
    found = effects.partial_dependence("a", kind="individual", grid_resolution=None)
    fine = effects.partial_dependence(
        "a",
        kind="individual",
        custom_values={"a": np.linspace(-3, 3, 9 if name == "flat" else 3000)},
    )
    steps, seen = (np.unique(own.individual, axis=2) for own in (found, fine))
    assert len(found.grid_values[0]) < 60
    assert all(
        np.isclose(steps, seen[..., [k]]).all(axis=(0, 1)).any() for k in range(seen.shape[2])
    )


@pytest.mark.parametrize("name", ["classes", "untraceable"])
@pytest.mark.parametrize("weights", [None, WEIGHTS * (Y > -1)], ids=["equal", "weighted"])
def test_accumulated_local_effects(name, weights, device):
    model, rows = trained(name), X.assign(b=X.b.where(X.d < 1.5)) if name == "classes" else X
    predict = getattr(model, "predict_proba", lambda rows: model.predict(rows)[:, None])
    effects = TreeEffects(model, rows, sample_weight=weights, device=device)
    found = effects.accumulated_local_effects("b", bins=5)
    (edges,), weights = found.grid_values, np.ones(len(X)) if weights is None else weights
    rows, weights = (own[rows.b.notna().to_numpy() & (weights > 0)] for own in (rows, weights))
    bins = np.clip(edges.searchsorted(rows.b) - 1, 0, 4)
    steps = predict(rows.assign(b=edges[bins + 1])) - predict(rows.assign(b=edges[bins]))
    means = [np.average(steps[bins == k], 0, weights[bins == k]) for k in range(5)]
    curve = np.cumsum([0 * means[0], *means], axis=0)
    curve -= np.average((curve[bins] + curve[bins + 1]) / 2, 0, weights)
    assert_near(found.average, curve.T)
    assert_array_equal(found.counts, np.bincount(bins))
    assert np.ptp(np.bincount(bins, weights)) < weights.sum() / 10


def test_friedmans_h(device):
    rows, weights = PEOPLE[:40].drop(columns="owns home"), WEIGHTS[:40]
    targets = np.c_[SCORE * PEOPLE.age, SCORE][:40]
    model = make_pipeline(one_hot(0), small_model("forest")).fit(
        rows.fillna({"job_years": 0}), targets
    )
    own, other = (rows.iloc[at].reset_index(drop=True) for at in np.divmod(np.arange(1600), 40))

    def dependence(*names):
        mixed = model.predict(other.assign(**{name: own[name] for name in names}))
        means = np.average(mixed.reshape(40, 40, 2), 1, weights)
        return means - np.average(means, 0, weights)

    def variance(centred):
        return np.average(centred**2, 0, weights)

    effects = TreeEffects(model, rows, sample_weight=weights, device=device)
    found = effects.h_statistic()
    together = [variance(dependence(a, b) - dependence(a) - dependence(b)) for a, b in found.pairs]
    assert_near(found.strength**2, together)
    assert_near(
        found.h_squared, np.divide(together, [variance(dependence(*p)) for p in found.pairs])
    )
    assert (np.diff(np.sum(together, axis=1)) <= 0).all()
    whole = dependence(*rows)
    rest = [whole - dependence(name) - dependence(*rows.columns.drop(name)) for name in rows]
    assert_near(found.overall, np.divide(list(map(variance, rest)), variance(whole)))
    some = effects.h_statistic(["job", "age"])
    assert (some.pairs, some.features) == ([("age", "job")], ["job", "age"])
    assert_near(some.overall, found.overall[[1, 0]])


def test_what_has_no_interactions_or_no_spread():
    stumps = ensemble.GradientBoostingRegressor(n_estimators=9, max_depth=1).fit(X, Y)
    for model in (stumps, trained("flat")):
        found = TreeEffects(model, X).h_statistic()
        assert (found.pairs, found.h_squared.shape) == ([], (0,))
        assert abs(found.overall).max() < 1e-10
    constant = TreeEffects(stumps, X.assign(a=1.0))
    assert_near(constant.partial_dependence("a").average, stumps.predict(X.assign(a=1.0)).mean())
    assert constant.accumulated_local_effects("a").average.tolist() == [[0]]


def test_plots_are_scikit_learns():
    pytest.importorskip("matplotlib").use("Agg")
    model = make_pipeline(one_hot(0), small_model("lightgbm", "Classifier"))
    effects = TreeEffects(model.fit(PEOPLE, classes_of(SCORE, list("xyz"))), PEOPLE)
    panels = ["age", "job_years", "job", ("age", "job_years"), ("job", "town")]
    kinds = ["both", "ale", *["average"] * 3]
    display = effects.plot(panels, kind=kinds, target="y", grid_resolution=5, subsample=3)
    assert isinstance(display, inspection.PartialDependenceDisplay)
    drawn = display.axes_[0, 1].lines[0].get_ydata()
    assert_array_equal(drawn, effects.accumulated_local_effects("job_years").average[1])
    for features, options, message in [
        (["age"], {}, r"\['x', 'y', 'z'\]. Pass one of those as target"),
        ([("age", "job")], {"target": "x"}, "cannot share a panel"),
        (["job"], {"target": "x", "kind": "both"}, "one numeric feature"),
    ]:
        with pytest.raises(ValueError, match=message):
            effects.plot(features, **options)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda e: e.partial_dependence("aeg"), "features refers to 'aeg'.*'age'"),
        (lambda e: e.partial_dependence(["age", 0]), "two that differ"),
        (lambda e: e.partial_dependence([]), "one feature, or two"),
        (lambda e: e.partial_dependence("age", kind="ale"), "kind must be"),
        (lambda e: e.partial_dependence("age", custom_values={"age": []}), "at least one value"),
        (
            lambda e: e.partial_dependence("job", custom_values={"job": ["spy"]}),
            "no category 'spy'",
        ),
        (lambda e: e.partial_dependence("age", custom_values={"age": ["old"]}), "'age'"),
        (lambda e: e.partial_dependence("age", grid_resolution=1), "2 or more"),
        (lambda e: e.partial_dependence("age", percentiles=(5, 95)), "from 0 to 1"),
        (
            lambda e: e.partial_dependence([0, 2], custom_values={0: range(2000), 2: range(2000)}),
            "4,000,000 points",
        ),
        (lambda e: e.accumulated_local_effects("job"), "'job' holds categories"),
        (lambda e: e.accumulated_local_effects("age", bins=0), "bins must be"),
    ],
)
def test_a_bad_question_names_its_fault(ask, message):
    rows = PEOPLE.astype({"job": "category", "town": "category"})
    with pytest.raises(ValueError, match=message):
        ask(TreeEffects(small_model("lightgbm", n_estimators=2).fit(rows, SCORE), rows))


def test_bad_arguments_are_refused():
    model = trained("regressor")
    for weights in (-WEIGHTS, 0 * WEIGHTS, WEIGHTS[1:], WEIGHTS * np.nan, ["heavy"] * len(X)):
        with pytest.raises(ValueError, match="sample_weight"):
            TreeEffects(model, X, sample_weight=weights)
    with pytest.raises(ValueError, match="needs a classifier"):
        TreeEffects(model, X, model_output="probability")
    with pytest.raises(ValueError, match="order"):
        TreeEffects(model, X.iloc[:, ::-1])
    with pytest.raises(NotFittedError):
        TreeEffects(small_model("lightgbm"), X)
    untraceable = TreeEffects(trained("untraceable"), X)
    with pytest.raises(ValueError, match="cannot follow this pipeline"):
        untraceable.h_statistic()
    with pytest.raises(ValueError, match="cannot find the model's steps, because PCA"):
        untraceable.partial_dependence("a", grid_resolution=None)


def test_curves_that_would_not_fit_are_refused_at_once():
    effects = TreeEffects(trained("regressor"), X.sample(10**5, replace=True))
    with pytest.raises(MemoryError, match=r'800\.0 GB.*kind="average"'):
        effects.partial_dependence(
            ["a", "b"], kind="both", custom_values=dict.fromkeys("ab", range(1000))
        )


def test_what_needs_a_columns_own_splits_refuses_a_step_that_may_mix_columns():
    effects = TreeEffects(trained("a ratio"), X)
    with pytest.raises(ValueError, match="FunctionTransformer makes features from several"):
        effects.h_statistic()
    with pytest.raises(ValueError, match="FunctionTransformer makes features from several"):
        effects.partial_dependence("b", grid_resolution=None)


def test_every_step_is_found_where_a_pipeline_comes_back_to_a_value():
    rows = np.linspace(-3, 3, 61)[:, None]
    model = make_pipeline(one_to_one(np.abs), small_model("forest", bootstrap=False))
    model.fit(rows, abs(rows[:, 0]) < 1.05)
    found = TreeEffects(model, rows).partial_dependence(0, grid_resolution=None)
    assert_near(found.average[0], np.array([0, 1, 0]))
