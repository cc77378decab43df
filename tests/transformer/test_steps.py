"""Whatever a pipeline's steps hand back is checked before it is explained."""

import datetime

import numpy as np
import pandas as pd
import pytest
from brute_force import shapley
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, OneHotEncoder, StandardScaler
from transformer_helpers import NO_WARNINGS, assert_close, numbers, small_model, totals

from skshap_gpu import ShapReport, ShapTransformer, TreeEffects, TreeExplainer

ROWS, Y = numbers()
X = pd.DataFrame(ROWS, columns=list("abcd")).sort_values("a", ignore_index=True)
WITH_GAP = X.assign(b=X["b"].mask(X.index == 3))


def pipeline(function, *more):
    return make_pipeline(FunctionTransformer(function), *more, small_model("lightgbm"))


def by_a(frame):
    return frame.sort_values("a")


USES = {
    "transform": lambda t, rows: t.fit(X, Y).transform(rows),
    "in batches": lambda t, rows: t.fit(X, Y).set_params(batch_size=7).transform(rows),
    "top_features": lambda t, rows: t.fit(X, Y).top_features(rows),
    "training": lambda t, rows: t.fit(rows, Y),
    "folds": lambda t, rows: t.set_params(cv=2).fit_transform(rows, Y),
    "background": lambda t, rows: t.set_params(background=rows).fit(X, Y),
    "validation": lambda t, rows: t.fit(X, Y, X_val=rows, y_val=Y),
    "fitted": lambda t, rows: ShapTransformer(t.estimator.fit(X, Y)).fit(rows),
}
FAULTS = {
    "fewer": (pd.DataFrame.dropna, WITH_GAP, r"returned \d+ rows for \d+"),
    "more": (lambda f: pd.concat([f, f[f["b"].isna()]]), WITH_GAP, r"returned \d+ rows for \d+"),
    "reordered": (by_a, X[::-1].reset_index(drop=True), "another order"),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("fault", FAULTS)
def test_rows_that_do_not_match_are_an_error(fault, use):
    function, rows, message = FAULTS[fault]
    with pytest.raises(ValueError, match=message):
        USES[use](ShapTransformer(pipeline(function, StandardScaler())), rows)


def test_a_reordering_inside_a_nested_pipeline():
    steps = make_pipeline(FunctionTransformer(pd.DataFrame.sort_index), StandardScaler())
    transformer = ShapTransformer(make_pipeline(steps, small_model("forest"))).fit(X, Y)
    with pytest.raises(ValueError, match="another order"):
        transformer.transform(X.sample(frac=1, random_state=0))


def test_rows_in_a_list_are_counted_too():
    transformer = ShapTransformer(pipeline(lambda f: f.dropna().to_numpy().tolist())).fit(X, Y)
    with pytest.raises(ValueError, match="199 rows for 200"):
        transformer.transform(WITH_GAP)


@pytest.mark.parametrize(
    "function",
    [
        lambda f: f.reset_index(drop=True),
        lambda f: pd.DataFrame(f.to_numpy(), columns=f.columns),
        lambda f: f.set_index(f["a"].argsort().to_numpy()).rename_axis("id"),
        lambda f: by_a(f).loc[f.index],
    ],
)
def test_a_new_index_is_no_reordering(function):
    model, rows = pipeline(function).fit(X, Y), X.sample(frac=1, random_state=0)
    assert_close(totals(ShapTransformer(model).fit(rows), rows), model.predict(rows))


def test_a_step_that_sorts_takes_sorted_rows():
    model = pipeline(by_a).fit(X, Y)
    assert_close(totals(ShapTransformer(model).fit(X), X), model.predict(X))


def test_columns_that_depend_on_the_rows():
    def dummies(frame):
        return pd.get_dummies(frame).add_prefix("[]")  # names that the model cannot keep

    rows = X.assign(d=np.resize(["x", "y"], len(X)))
    transformer = ShapTransformer(pipeline(dummies)).fit(rows, Y)
    with pytest.raises(ValueError, match=r"(?s)d_y.*d_x.*get_dummies"):
        transformer.transform(rows.replace({"x": "z"}))


@pytest.mark.parametrize("holder", [np.array, pd.DataFrame])
@pytest.mark.parametrize("is_fitted", [False, True])
def test_a_step_that_writes_to_its_input(holder, is_fitted):
    def double(table):
        table *= 2
        return table

    model, rows = pipeline(double), holder(ROWS.copy())
    transformer = ShapTransformer(model.fit(rows.copy(), Y) if is_fitted else model).fit(rows, Y)
    assert_close(totals(transformer, rows), transformer.estimator_.predict(rows.copy()))
    assert_array_equal(rows, ROWS)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: GridSearchCV(model, {}, cv=2)])
def test_refitting_the_trained_estimator_changes_nothing(wrap):
    transformer = ShapTransformer(wrap(make_pipeline(StandardScaler(), small_model("forest"))))
    before = transformer.fit(X, Y).transform(X)
    trained = getattr(transformer.estimator_, "best_estimator_", transformer.estimator_)
    trained.fit(10 * X + 3, -Y)
    assert_array_equal(transformer.transform(X), before)


# ---- Steps that read other rows ----

OTHER_ROWS = {
    "sorts and renumbers": lambda f: by_a(f).reset_index(drop=True),
    "sorts an array": lambda f: by_a(f).to_numpy(),
    "lags": lambda f: f.assign(b=f["b"].shift()),
    "centres": lambda f: f - f.mean(),
    "ranks in groups": lambda f: f.assign(d=f.groupby(f["a"].round(1))["d"].rank()),
    "fills gaps from the batch": lambda f: f.fillna(f.median()),
    "fills gaps from above": lambda f: f.ffill(),
    "fills gaps by an imputer": lambda f: SimpleImputer().fit_transform(f),
    "scales by the largest": lambda f: f / f.max(),
    "draws": lambda f: f + np.random.default_rng().normal(size=f.shape),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", OTHER_ROWS)
def test_a_step_that_reads_other_rows_is_refused(kind):
    model = pipeline(OTHER_ROWS[kind], StandardScaler()).fit(X, Y)
    without_rows = ShapTransformer(model).fit()
    without_rows.transform(X[:1])
    for use in [
        lambda: ShapTransformer(model).fit(X),
        lambda: ShapTransformer(clone(model)).fit(X, Y),
        lambda: without_rows.transform(X),
        lambda: TreeExplainer(model).shap_values(X),
        lambda: TreeEffects(model, X).partial_dependence("a"),
    ]:
        with pytest.raises(ValueError, match="step FunctionTransformer reorders rows, reads other"):
            use()


@NO_WARNINGS
def test_rounding_and_labels_are_no_dependence_on_other_rows():
    rows = (X * [1, 10, 100, 1000]).astype("float32")
    labelled = pipeline(lambda f: f.assign(d=pd.Categorical(np.where(f["d"] > 0, "up", "down"))))
    for model in (pipeline(lambda f: f * 2, PCA()), labelled):
        assert_close(
            totals(ShapTransformer(model.fit(rows, Y)).fit(rows), rows), model.predict(rows)
        )


# ---- Steps that read other columns ----

MIXERS = {
    "normalizer": Normalizer(),
    "neighbours, though no row has a gap yet": KNNImputer(),
    "ratio": FunctionTransformer(
        lambda f: f.assign(a=f["a"] / f["b"]), feature_names_out="one-to-one"
    ),
    "in a branch": make_column_transformer((Normalizer(), ["b", "d"]), remainder="passthrough"),
    "in a few rows": FunctionTransformer(lambda f: f.assign(a=f["a"].mask(f["d"] > 1.85, 0))),
}


@pytest.mark.parametrize("kind", MIXERS)
@pytest.mark.parametrize("rows", [X, None], ids=["rows", "no rows"])
def test_a_step_that_mixes_columns_has_no_input_groups(kind, rows):
    model = make_pipeline(clone(MIXERS[kind]), small_model("lightgbm")).fit(X, Y)
    with pytest.raises(ValueError, match="makes features from several columns"):
        ShapTransformer(model, feature_groups="input").fit(rows)
    transformer = ShapTransformer(model).fit(rows)
    assert_close(totals(transformer, X), model.predict(X))
    assert not hasattr(transformer, "feature_importances_")


def test_a_feature_of_the_index_has_no_input():
    model = pipeline(lambda f: f.assign(row=f.index)).fit(X, Y)
    with pytest.raises(ValueError, match="from no column"):
        ShapTransformer(model, feature_groups="input").fit(X)


@pytest.mark.parametrize("kind", ["array", "pandas", "polars", "sparse"])
def test_features_go_to_the_column_that_moves_them_and_not_to_their_namesake(kind):
    holders = {"array": np.array, "pandas": pd.DataFrame, "sparse": sparse.csr_matrix}
    rows = (holders.get(kind) or pytest.importorskip("polars").from_numpy)(ROWS)
    swap = FunctionTransformer(lambda t: getattr(t, "values", t)[:, [2, 0, 3, 1]])
    model = make_pipeline(swap, small_model("lightgbm")).fit(rows, Y)
    apart = ShapTransformer(model).fit_transform(rows)
    grouped = ShapTransformer(model, feature_groups="input").fit_transform(rows)
    assert_close(grouped[:, [2, 0, 3, 1]], apart)


ENCODERS = {
    "category_encoders": lambda module: module.OneHotEncoder(),
    "category_encoders.binary": lambda module: module.BinaryEncoder(),
    "feature_engine.encoding": lambda module: module.OneHotEncoder(),
    "sklearn": lambda _: make_pipeline(
        FunctionTransformer(lambda f: f.replace({"town": {"east": "west"}})),
        make_column_transformer((OneHotEncoder(), ["town", "town_kind"]), remainder="passthrough"),
    ),
}


@NO_WARNINGS
@pytest.mark.parametrize("library", ENCODERS)
def test_any_encoder_of_single_columns_has_input_groups(library):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "town": rng.choice(["north", "kind_of", "east"], 3000),
            "size": rng.normal(size=3000),
            "town_kind": rng.choice(["old", "new"], 3000),
        }
    ).astype({"town": object, "town_kind": object})
    rows.loc[1777, "town_kind"] = "rare"
    y = (rows["town"] == "north") * rows["size"] + rows["town_kind"].map(len) ** 3
    encoder = ENCODERS[library](pytest.importorskip(library))
    model = make_pipeline(encoder, small_model("forest", bootstrap=False)).fit(rows, y)
    background = rows[1775:1778]
    options = {"feature_groups": "input", "group_method": "joint", "background": background}
    transformer = ShapTransformer(model, **options).fit(rows)
    expected = shapley(model.predict, rows[:3], background, [[name] for name in rows])
    assert_close(transformer.transform(rows[:3]), expected)


def test_a_step_that_writes_to_a_polars_frame_gets_a_copy():
    def without_d(frame):
        frame.drop_in_place("d")
        return frame

    frame = pytest.importorskip("polars").DataFrame(ROWS, list("abcd"), orient="row")
    values = ShapTransformer(pipeline(without_d)).fit(frame, Y).transform(frame)
    assert (frame.columns, values.shape) == (list("abcd"), (len(ROWS), 3))


def test_a_step_that_writes_to_y_gets_a_copy():
    class Shifting(StandardScaler):
        def fit(self, X, y):
            y -= 1
            return super().fit(X)

    target = Y.copy()
    ShapTransformer(make_pipeline(Shifting(), small_model("lightgbm"))).fit_transform(ROWS, target)
    assert_array_equal(target, Y)


ODD_CELLS = {
    "times": (datetime.time, lambda time: time.hour),
    "tuples": (lambda count: ("a",) * count, len),
    "lists": (lambda count: ["a"] * count, len),
    "text and numbers": (lambda count: str(count) if count % 2 else count, int),
}


def with_odd_cells(kind):
    """Returns a fitted transformer, and rows whose column "odd" only its pipeline can read."""
    to_cell, to_number = ODD_CELLS[kind]
    counts = np.arange(len(X)) % 4
    frame = X[["a"]].assign(odd=list(map(to_cell, counts.tolist())))
    step = FunctionTransformer(
        lambda rows: rows.assign(odd=rows["odd"].map(to_number)), feature_names_out="one-to-one"
    )
    model = make_pipeline(step, small_model("lightgbm"))
    return ShapTransformer(model).fit(frame, counts + X["a"]), frame


@pytest.mark.parametrize("kind", ODD_CELLS)
def test_odd_cells_have_reasons_and_effects(kind):
    transformer, frame = with_odd_cells(kind)
    reasons = transformer.top_features(frame, k=2, as_frame=True)
    assert set(reasons["feature"]) == {"a", "odd"}
    assert reasons["feature_value"].notna().all()
    effects = TreeEffects(transformer, frame)
    curve = effects.partial_dependence("a", custom_values={"a": [0.5]}).average
    assert_close(curve.item(), transformer.estimator_.predict(frame.assign(a=0.5)).mean())
    if kind in ("times", "tuples"):
        assert (np.diff(effects.partial_dependence("odd").average) > 0).all()
    else:
        with pytest.raises(TypeError, match=r"Column 'odd' (mixes|holds a list)"):
            effects.partial_dependence("odd")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["times", "text and numbers"])
def test_odd_cells_have_a_report(kind):
    pytest.importorskip("shap")
    pytest.importorskip("jinja2")
    page = ShapReport(*with_odd_cells(kind), max_features=1)._repr_html_()
    assert ("There is no effect curve" in page) == (kind != "times")
