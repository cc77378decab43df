"""Whatever a pipeline's steps hand back is checked before it is explained."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from transformer_helpers import assert_close, numbers, small_model, totals

from skshap_gpu import ShapTransformer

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
