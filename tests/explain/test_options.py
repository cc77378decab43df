"""The parameters that choose the question and the columns, alone and together."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.pipeline import make_pipeline, make_union
from transformer_helpers import (
    NO_WARNINGS,
    assert_close,
    classes_of,
    numbers,
    one_hot,
    people,
    quick,
    small_model,
    totals,
)

from skshap_gpu import ShapTransformer

pytestmark = NO_WARNINGS


@pytest.fixture(scope="module")
def three_classes():
    X, y = people()
    pipeline = make_pipeline(one_hot(), small_model("xgboost", "Classifier", n_estimators=3))
    return pipeline.fit(X, classes_of(y, [0, 1, 2])), X


@pytest.mark.slow
@pytest.mark.parametrize("interactions", [False, True, 2, [(0, 2), (3, 1)]], ids=str)
@pytest.mark.parametrize("feature_groups", [None, "input", {"work": ["job", "job_years"]}], ids=str)
@pytest.mark.parametrize("background", [None, 7])
def test_options_combine_and_add_up(
    three_classes, interactions, feature_groups, background, device
):
    pipeline, X = three_classes
    margin = pipeline.predict(X, output_margin=True)
    options = {"interactions": interactions, "feature_groups": feature_groups, "device": device}
    for outputs, include_bias in [(None, False), ([2, 0], True)]:
        transformer = ShapTransformer(
            pipeline, background=background, outputs=outputs, include_bias=include_bias, **options
        ).fit(X)
        expected = margin[:, outputs or slice(None)]
        assert_close(totals(transformer, X), expected)
        assert_close(transformer.shap_values(X).sum(axis=1) + transformer.expected_value_, expected)
        assert len(set(transformer.get_feature_names_out())) == transformer.transform(X).shape[1]


def test_options_combine_with_cv(device):
    X, y = people()
    y = classes_of(y, ["a", "b", "c"])
    pipeline = make_pipeline(one_hot(), small_model("lightgbm", "Classifier", n_estimators=3))
    splits = [(np.arange(120), np.arange(120, 240)), (np.arange(120, 240), np.arange(120))]
    options = {"interactions": 2, "feature_groups": "input", "outputs": ["c"], "include_bias": True}
    values = ShapTransformer(pipeline, cv=splits, device=device, **options).fit_transform(X, y)
    assert values.shape == (240, 5 + 2 + 1)
    for train, test in splits:
        pipeline.fit(X.iloc[train], y[train])
        margin = pipeline[-1].booster_.predict(pipeline[0].transform(X.iloc[test]), raw_score=True)
        assert_close(values[test].sum(axis=1), margin[:, 2])


def test_pair_columns_come_from_the_matrix(device):
    X, y = numbers()
    X = pd.DataFrame(X, columns=list("abcd"))
    model = small_model("lightgbm").fit(X, y)

    def columns(interactions):
        transformer = ShapTransformer(model, interactions=interactions, device=device)
        return transformer.set_output(transform="pandas").fit_transform(X)

    transformer = ShapTransformer(model, device=device).fit(X)
    matrix, values = transformer.shap_interaction_values(X), transformer.shap_values(X)
    assert_array_equal(matrix, matrix.transpose(0, 2, 1))
    assert_close(matrix.sum(axis=2), values)
    every = columns(True)
    pairs = [(i, i) for i in range(4)] + list(itertools.combinations(range(4), 2))
    assert every.columns.tolist() == [f"shap_{X.columns[i]}*{X.columns[j]}" for i, j in pairs]
    assert_close(every, np.column_stack([matrix[:, i, j] * (1 + (i != j)) for i, j in pairs]))
    listed = columns([("c", 1)])
    assert_close(listed["shap_c*b"], every["shap_b*c"])
    assert_close(listed["shap_b*b"], values[:, 1] - matrix[:, 1, 2])
    strongest = every.iloc[:, 4:].abs().mean().nlargest(2).index
    assert columns(2).columns[4:].tolist() == strongest.tolist()
    assert columns(99).shape == every.shape


def test_outputs_by_class_or_position():
    X, y = numbers()
    y = classes_of(y, ["a", "b", "c"])
    every = quick().fit(X, y).shap_values(X)
    assert_close(quick(outputs=["c", 0]).fit(X, y).shap_values(X), every[:, :, [2, 0]])
    one = quick(outputs="b").fit(X, y)
    assert_close(one.shap_values(X), every[:, :, 1])
    assert one.get_feature_names_out()[0] == "shap_b_x0"
    with pytest.raises(ValueError, match="explains its second class"):
        quick(outputs=[0]).fit(X, y == "a")


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_names_are_unique_and_legal_for_the_boosters(library):
    X, y = numbers()
    X = pd.DataFrame(X, columns=["bias", "a", "a*a", "bias_2"])
    y = classes_of(y, ["<=50K", "[1:2]", "(1:2]"])
    for interactions in (False, True):
        transformer = quick(interactions=interactions, include_bias=True)
        values = transformer.set_output(transform="pandas").fit_transform(X, y)
        assert values.columns.is_unique
        assert small_model(library).fit(values, X["a"]).n_features_in_ == values.shape[1]


def test_names_follow_an_outer_pipeline():
    X, y = numbers()
    pipeline = make_pipeline(preprocessing.StandardScaler(), quick(interactions=[(1, 2)]))
    pipeline.fit(pd.DataFrame(X, columns=list("abcd")), y)
    assert pipeline.get_feature_names_out()[[0, -1]].tolist() == ["shap_a*a", "shap_b*c"]


def by_column(*branches, **params):
    return ColumnTransformer([(f"t{i}", *branch) for i, branch in enumerate(branches)], **params)


def encoder(**params):
    return preprocessing.OneHotEncoder(**params)


NUMERIC = ["age", "job_years"]
STEPS = {
    "one-hot": one_hot,
    "dropped level": lambda: one_hot(0, drop="first", handle_unknown="error"),
    "rare levels": lambda: one_hot(max_categories=3),
    "remainder": lambda: by_column((encoder(), [1, 4]), remainder="passthrough"),
    "selector": lambda: by_column(
        (encoder(), make_column_selector("^job$|town")), ("passthrough", slice("age", "age"))
    ),
    "indicators": lambda: by_column((SimpleImputer(add_indicator=True), NUMERIC)),
    "neighbours": lambda: by_column((KNNImputer(add_indicator=True), ["job_years"])),
    "own function": lambda: by_column(
        (preprocessing.FunctionTransformer(np.sqrt), ["age"]), (encoder(), ["job"])
    ),
    "union": lambda: make_pipeline(
        by_column((SimpleImputer(), NUMERIC)),
        make_union(preprocessing.SplineTransformer(), preprocessing.StandardScaler()),
    ),
    "selection": lambda: make_pipeline(
        by_column((encoder(), ["job", "town"])), SelectKBest(f_regression, k=4)
    ),
}


@pytest.mark.parametrize("kind", STEPS)
def test_input_groups_hold_the_features_that_each_column_moves(kind):
    X, y = people()
    pipeline = make_pipeline(STEPS[kind](), small_model("xgboost")).fit(X, y)
    apart = ShapTransformer(pipeline).fit_transform(X)
    transformer = ShapTransformer(pipeline, feature_groups="input").fit(X)
    assert transformer.get_feature_names_out().tolist() == [f"shap_{name}" for name in X]

    def made(frame):
        features = pipeline[:-1].transform(frame)
        dense = features.toarray() if hasattr(features, "toarray") else features
        return np.nan_to_num(dense.astype(float))

    grouped = transformer.transform(X)
    for column, name in enumerate(X):
        shuffled = X.assign(**{name: np.roll(X[name].to_numpy(), 1)})
        moved = (np.abs(made(shuffled) - made(X)) > 1e-9).any(axis=0)
        assert_close(grouped[:, column], apart[:, moved].sum(axis=1))
    assert_close(transformer.feature_importances_, np.abs(grouped).mean(axis=0))


def test_a_step_that_mixes_columns_cannot_be_traced():
    X, y = numbers()
    pipeline = make_pipeline(PCA(3), small_model("forest")).fit(X, y)
    with pytest.raises(ValueError, match="PCA makes features from several columns"):
        ShapTransformer(pipeline, feature_groups="input").fit(X)
    transformer = ShapTransformer(pipeline, feature_groups={"minor": ["pca1", "pca2"]}).fit(X)
    assert transformer.get_feature_names_out().tolist() == ["shap_pca0", "shap_minor"]
    with pytest.raises(AttributeError, match="cannot be followed"):
        _ = transformer.feature_importances_


@pytest.mark.parametrize(
    ("library", "labels"),
    [("xgboost", [0, 1]), ("lightgbm", [0, 1]), ("histogram", [0, 1]), ("forest", [0, 1, 2])],
)
def test_probabilities_add_up(library, labels, device):
    X, y = people()
    pipeline = make_pipeline(one_hot(0), small_model(library, "Classifier"))
    shares = pipeline.fit(X, classes_of(y, labels)).predict_proba(X)[:, len(labels) == 2 :]
    transformer = ShapTransformer(
        pipeline, background=X[:20], model_output="probability", device=device
    ).fit(X)
    assert_close(transformer.expected_value_, shares[:20].mean(axis=0))
    assert_close(totals(transformer, X), shares)


def test_a_drawn_background_follows_the_seed():
    X, y = people()
    first, again, other = (
        quick(background=10, random_state=seed).fit_transform(X, y) for seed in (0, 0, 1)
    )
    assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert_array_equal(
        *(quick(background=rows, cv=None).fit_transform(X, y) for rows in (10**6, X))
    )


def test_banzhaf_values_are_not_shapley_values(device):
    X, y = numbers()
    shapley, banzhaf = (
        quick(attribution=kind, device=device).fit_transform(X, y)
        for kind in ("shapley", "banzhaf")
    )
    assert 1e-3 < np.abs(shapley - banzhaf).max() < 0.3 * np.abs(shapley).max()


def test_batches_threads_and_progress_change_no_bit(device, capsys):
    X, y = people()
    transformer = quick(device=device).fit(X, y)
    expected = transformer.transform(X)
    assert capsys.readouterr() == ("", "")
    assert_array_equal(
        transformer.set_params(batch_size=7, n_jobs=2, verbose=True).transform(X), expected
    )
    assert "240/240" in capsys.readouterr().err
    transformer.set_params(cv=3, background=5, model_output="probability").fit_transform(X, y > 4)
    assert "240/240" in capsys.readouterr().err.split("\r")[-1]


@pytest.mark.parametrize(
    ("direction", "score"), [("abs", abs), ("positive", np.positive), ("negative", np.negative)]
)
def test_top_features(direction, score, device):
    X, y = people(60)
    transformer = quick(device=device, interactions=2, include_bias=True)
    values = transformer.fit(X, classes_of(y, [0, 1, 2])).shap_values(X)
    names, top = transformer.top_features(X, k=6, direction=direction)
    assert names.shape == top.shape == (60, 6, 3)
    for row, output in itertools.product(range(60), range(3)):
        ranked = sorted(zip(X, values[row, :, output], strict=True), key=lambda p: -score(p[1]))
        ranked = [pair for pair in ranked if direction == "abs" or score(pair[1]) > 0]
        ranked += [(None, np.nan)] * (6 - len(ranked))
        assert names[row, :, output].tolist() == [name for name, _ in ranked]
        assert_array_equal(top[row, :, output], [value for _, value in ranked])


def test_listing_features_by_name_does_not_search_the_names():
    comparisons = 0

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            nonlocal comparisons
            comparisons += 1
            return str.__eq__(self, other)

    X, y = numbers(40, 500)
    names = [Name(f"x{i}") for i in range(500)]
    quick(feature_groups={"all": names[2:]}).fit(X, y)
    quick(interactions=list(zip(names[::2], names[1::2], strict=True))).fit(X, y)
    assert 0 < comparisons < 10 * len(names)


def test_names_are_built_once_and_cannot_be_changed_from_outside():
    transformer = quick(interactions=True).fit(*numbers())
    first, second = transformer.get_feature_names_out(), transformer.get_feature_names_out()
    assert first[-1] is second[-1]
    first[0] = "mine"
    assert transformer.get_feature_names_out()[0] == "shap_x0*x0"
