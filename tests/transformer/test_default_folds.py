"""With its default cv, fit_transform keeps each row's label out of its values, and takes whatever
fit takes."""

import warnings

import lightgbm
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingRegressor, GradientBoostingRegressor, IsolationForest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import RFECV, SelectKBest, VarianceThreshold, f_regression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from transformer_helpers import (
    LIBRARIES,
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
from skshap_gpu._inputs import as_table
from skshap_gpu._inputs._records import DocumentTable
from skshap_gpu._training._duplicates import find_copies, find_duplicates

pytestmark = NO_WARNINGS
X, Y = numbers(300)
NOISE = np.random.default_rng(1).normal(size=300)
COIN = classes_of(NOISE, [0, 1])


def counting(kind, **params):
    """Returns a model that lists the number of rows of each of its fits."""
    sizes = []

    class Counting(kind):
        def fit(self, X, y, sample_weight=None, check_input=True):
            sizes.append(len(y))
            return super().fit(X, y, sample_weight, check_input)

    return Counting(**params), sizes


# No leak


@pytest.mark.parametrize("n_rows", [40, 300])
@pytest.mark.parametrize("target", [NOISE, COIN, classes_of(NOISE, [0, 1, 2])], ids=["y", "2", "3"])
def test_a_target_of_noise_does_not_show_in_the_values(target, n_rows, device):
    rows, target, transformer = X[:n_rows], target[:n_rows], quick(device=device)
    unseen, seen = transformer.fit_transform(rows, target), transformer.transform(rows)
    assert transformer.cross_fitted_
    leaks = [np.corrcoef(values[:, -4:].sum(axis=1), target)[0, 1] for values in (unseen, seen)]
    assert leaks[0] < 3 / np.sqrt(n_rows) < leaks[1]
    assert not transformer.fit(rows, target).cross_fitted_


@pytest.mark.parametrize(
    ("params", "target"),
    [
        ({"learning_rate": 1e-4}, NOISE),
        ({"objective": "quantile", "alpha": 0.9}, NOISE),
        ({"objective": "l1"}, np.r_[[1e6] * 2, NOISE[2:]]),
    ],
    ids=["small steps", "a bias", "outliers"],
)
def test_a_leak_is_found_however_little_it_changes_the_squared_error(params, target):
    transformer = ShapTransformer(small_model("lightgbm", **params))
    transformer.fit_transform(X, target)
    assert transformer.cross_fitted_


def test_the_values_are_those_of_models_that_never_saw_the_rows():
    model, expected = small_model("xgboost"), np.empty_like(X)
    for kept, test in KFold(5, shuffle=True, random_state=3).split(X):
        matrix = pytest.importorskip("xgboost").DMatrix(X[test])
        booster = model.fit(X[kept], NOISE[kept]).get_booster()
        expected[test] = booster.predict(matrix, pred_contribs=True)[:, :-1]
    transformer = ShapTransformer(small_model("xgboost"), random_state=3)
    assert_close(transformer.fit_transform(X, NOISE), expected)


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_same_call_gives_the_same_values_on_any_number_of_threads(library):
    params = {"lightgbm": {"n_jobs": None}, "forest": {"random_state": None}}.get(library, {})
    model = small_model(library, **params)
    one, many = (ShapTransformer(model, n_jobs=n).fit_transform(X, NOISE) for n in (1, 8))
    assert_array_equal(one, many)


# No needless folds


def test_one_fold_is_enough_to_clear_a_modest_model():
    rows, score = numbers(20_000)
    model, sizes = counting(DecisionTreeRegressor, max_depth=2)
    values = (transformer := ShapTransformer(model)).fit_transform(rows, score)
    assert (sizes, transformer.cross_fitted_) == ([20_000, 16_000], False)
    assert_array_equal(values, transformer.transform(rows))


def test_fit_trains_one_model():
    model, sizes = counting(DecisionTreeRegressor)
    ShapTransformer(model).fit(X, NOISE, groups=np.arange(300) % 7).transform(X)
    assert sizes == [300]


@pytest.mark.parametrize("library", ["histogram", "forest"])
def test_classes_that_lie_far_apart_need_no_folds(library):
    labels, transformer = np.arange(40) % 2, ShapTransformer(small_model(library, "Classifier"))
    rows = 10 * labels[:, None] + X[:40] / 10
    assert_array_equal(transformer.fit_transform(rows, labels), transformer.transform(rows))


def test_a_fitted_model_and_an_outlier_detector_have_no_folds():
    for model in (small_model("forest").fit(X, Y), IsolationForest(n_estimators=3)):
        transformer = ShapTransformer(model)
        assert_array_equal(transformer.fit_transform(X, Y), transformer.transform(X))


# Copies of a row

CONTAINERS = {
    "array": np.asarray,
    "one column": lambda rows: rows[:, :1],
    "sparse": lambda rows: sparse.csr_matrix(np.maximum(rows, -1) + 1),
    "frame": lambda rows: (
        pd.DataFrame(rows).assign(text=np.where(rows[:, 0] > 0, "a", None)).rename(columns=str)
    ),
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("cv", ["auto", 3])
def test_oversampled_rows_do_not_give_each_other_away(cv, container):
    rows = np.random.default_rng(0).permutation(np.arange(900) % 300)
    transformer = ShapTransformer(DecisionTreeClassifier(), cv=cv)
    values = transformer.fit_transform(container(X[rows]), COIN[rows])
    assert roc_auc_score(COIN[rows], values.sum(axis=1)) < 0.6


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_rows_that_tie_by_chance_are_not_held_out_together(container, noise):
    """Only rows with the same two labels say anything about a row's target."""
    rng = np.random.default_rng(0)
    cells, effects = rng.integers(4, size=(1000, 2)), 3 * rng.normal(size=(4, 4))
    y = effects[*cells.T] + noise * rng.normal(size=1000)
    transformer = ShapTransformer(DecisionTreeRegressor(), cv=5)
    assert np.corrcoef(transformer.fit_transform(container(cells), y).sum(axis=1), y)[0, 1] > 0.85


@pytest.mark.parametrize("error", [0.05, 0.4])
def test_replicates_with_nearly_the_same_target_do_not_give_each_other_away(error):
    y = np.tile(NOISE, 3) + error * np.random.default_rng(0).normal(size=900)
    values = ShapTransformer(DecisionTreeRegressor()).fit_transform(np.tile(X, (3, 1)), y)
    assert np.corrcoef(values.sum(axis=1), y)[0, 1] < 0.2


@pytest.mark.parametrize("task", ["classes", "numbers"])
def test_oversampling_a_narrow_table_does_not_leak(task):
    """Many rows also tie by chance, most of all where the second column has its usual value."""
    rng = np.random.default_rng(0)
    cells = np.c_[rng.integers(40, size=900), rng.integers(30, size=900) * (rng.random(900) < 0.4)]
    score = rng.normal(size=900)
    is_high = score > 1.3
    rows = np.r_[np.arange(900), rng.choice(np.flatnonzero(is_high), 700)]
    model = DecisionTreeClassifier if task == "classes" else DecisionTreeRegressor
    transformer, y = ShapTransformer(model(random_state=0)), is_high if task == "classes" else score
    values = transformer.fit_transform(cells[rows], y[rows])
    assert roc_auc_score(is_high[rows], values.sum(axis=1)) < 0.6


def test_the_levels_of_a_category_are_not_replicates():
    rng = np.random.default_rng(0)
    town = rng.integers(150, size=1500)
    y = 3 * rng.normal(size=150)[town] + rng.normal(size=1500)
    for rows in (town[:, None], np.c_[town, town // 3]):
        assert find_copies(as_table(rows), y).max() == 1499


def test_repeated_measurements_are_not_copies():
    table, rng = as_table(np.tile(X, (3, 1))), np.random.default_rng(0)
    assert find_copies(table, np.tile(COIN, 3)).max() == 299
    assert find_copies(table, rng.integers(2, size=900)).max() == 899


@pytest.mark.parametrize("seed", range(5))
def test_duplicates_are_those_that_pandas_finds(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "number": rng.choice([0.0, -0.0, 1.5, np.nan], 200),
            "text": rng.choice(np.array(["a", "b", None]), 200),
            "day": pd.to_datetime(rng.integers(2, size=200), unit="D"),
            "kind": pd.Categorical(rng.integers(2, size=200)),
            "count": pd.array(rng.choice(np.array([1, 2, None]), 200), "Int64"),
        }
    )
    expected = frame.groupby(list(frame), sort=False, dropna=False, observed=True).ngroup()
    expected = pd.factorize(expected)[0]
    assert_array_equal(find_duplicates(as_table(frame)), expected)
    assert_array_equal(find_duplicates(as_table(frame.assign(words=[["a"]] * 200))), expected)
    assert_array_equal(find_duplicates(DocumentTable([{"id": n} for n in expected])), expected)


# Whatever fit takes


@pytest.mark.parametrize("kind", ["polars", "pyarrow", "records", "objects"])
def test_any_kind_of_table_gets_the_same_folds(kind):
    rows, y = people(120)
    rows, y = pd.concat([rows, rows[:60]], ignore_index=True), np.r_[y, y[:60]]
    if kind in ("polars", "pyarrow"):
        given = pytest.importorskip("pyarrow").Table.from_pandas(rows)
        given = pytest.importorskip("polars").from_arrow(given) if kind == "polars" else given
    else:
        given = rows.to_dict("records") if kind == "records" else rows.to_numpy()
    assert_close(quick().fit_transform(given, y), quick().fit_transform(rows, y))


LONE = np.where(np.arange(300) == 7, "a", np.array(["b", "c"])[COIN])


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_class_with_one_row(library):
    transformer = ShapTransformer(small_model(library, "Classifier"))
    assert transformer.fit_transform(X, LONE).shape == (300, 12)


def test_the_only_row_of_a_class_is_not_recognised():
    transformer = ShapTransformer(DecisionTreeClassifier(random_state=0), outputs=["a"])
    unseen, seen = transformer.fit_transform(X, LONE), transformer.transform(X)
    assert unseen[7].sum() < 0.1 < 0.9 < seen[7].sum()


@pytest.mark.parametrize("n_rows", [2, 3, 6])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_handful_of_rows(task, n_rows):
    assert quick(task=task).fit_transform(X[:n_rows], np.arange(n_rows) % 2).shape == (n_rows, 4)


ONCE = np.arange(300) == 7
AWKWARD = {
    "one count": lambda: (small_model("lightgbm", objective="poisson"), 3.0 * ONCE),
    "one number": lambda: (small_model("catboost"), 2.5 * ONCE),
    "a rare label of two": lambda: (small_model("forest", "Classifier"), np.c_[COIN, ONCE]),
    "a calibrator's own folds": lambda: (
        CalibratedClassifierCV(small_model("lightgbm", "Classifier"), cv=3),
        np.arange(300) < 3,
    ),
    "a search with listed folds": lambda: (
        GridSearchCV(DecisionTreeRegressor(), {"max_depth": [5, 6]}, cv=PredefinedSplit(COIN)),
        NOISE,
    ),
    "a calibrator with listed folds": lambda: (
        CalibratedClassifierCV(DecisionTreeClassifier(), cv=list(KFold(2).split(X))),
        COIN,
    ),
    "a wrapped search with listed folds": lambda: (
        TransformedTargetRegressor(
            GridSearchCV(DecisionTreeRegressor(), {}, cv=PredefinedSplit(COIN - 1))
        ),
        NOISE,
    ),
    "a count of rows": lambda: (BaggingRegressor(n_estimators=2, max_samples=290), NOISE),
    "a search among libraries": lambda: (
        GridSearchCV(
            make_pipeline(StandardScaler(), DecisionTreeClassifier()),
            {
                "decisiontreeclassifier": [
                    small_model(n, "Classifier") for n in ("forest", "lightgbm")
                ]
            },
            cv=2,
        ),
        COIN,
    ),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_a_model_that_a_plain_fold_could_not_train(case):
    model, target = AWKWARD[case]()
    transformer = ShapTransformer(model)
    assert transformer.fit_transform(X, target).shape == transformer.transform(X).shape


@pytest.mark.parametrize("cv", ["auto", 3])
def test_fixed_splits_follow_their_rows(cv):
    tested = []

    def scoring(model, rows, y):
        tested.extend(y)
        return rows.shape[1]

    splits = PredefinedSplit(np.where(NOISE > 0, 0, -1))
    selector = RFECV(DecisionTreeRegressor(max_depth=1), step=3, cv=splits, scoring=scoring)
    model = make_pipeline(SelectKBest(f_regression, k=3), selector, DecisionTreeRegressor())
    ShapTransformer(model, cv=cv).fit_transform(np.c_[X, X**2], NOISE)
    assert min(tested) > 0


@pytest.mark.parametrize("case", ["by name", "constraints", "catboost", "two rows"])
def test_a_column_that_is_constant_in_a_fold(case):
    rows, y = pd.DataFrame({"a": X[:, 0], "rare": 1.0 * ONCE}), NOISE
    varying = VarianceThreshold().set_output(transform="pandas")
    if case == "by name":
        product = FunctionTransformer(lambda frame: frame.assign(a=frame["a"] + frame["rare"]))
        model = make_pipeline(varying, product, small_model("lightgbm"))
    elif case == "constraints":
        model = make_pipeline(varying, small_model("lightgbm", monotone_constraints=[1, 0]))
    else:
        model = small_model("catboost")
        rows, y = (rows[["rare"]], y) if case == "catboost" else (rows[:2], y[:2])
    assert ShapTransformer(model).fit_transform(rows, y).shape == rows.shape


def test_any_error_in_a_fold_names_the_remedy():
    class Choosy(DecisionTreeRegressor):
        def fit(self, X, y):
            if not np.array_equal(y, NOISE):
                raise KeyError("other rows")
            return super().fit(X, y)

    with pytest.raises(KeyError, match="cv=None"):
        ShapTransformer(Choosy()).fit_transform(X, NOISE)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_a_search_runs_once_and_its_weights_reach_the_folds(in_pipeline, routing):
    model, sizes = counting(DecisionTreeRegressor)
    weight, scaler = np.where(COIN, 1, 1e-9), StandardScaler()
    with sklearn.config_context(enable_metadata_routing=routing):
        model = small_model("forest") if routing else model
        if routing:
            model.set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
            scaler.set_fit_request(sample_weight=False)
        search = GridSearchCV(model, {"max_depth": [4]}, cv=GroupKFold(2))
        estimator = make_pipeline(scaler, search) if in_pipeline else search
        values = ShapTransformer(estimator, include_bias=True).fit_transform(
            X, 9 * COIN + NOISE, sample_weight=weight, groups=np.arange(300) % 10
        )
    assert values[:, -1].min() > 9
    assert routing or sizes == [150, 150, 300, *[240] * 5]


@pytest.mark.parametrize("n_rare", [2, 200])
@pytest.mark.parametrize("stops_early", [False, True])
def test_an_encoder_that_refuses_labels_it_has_not_seen(n_rare, stops_early):
    rows, y = people()[0], NOISE[:240]
    rows.iloc[:n_rare, -1] = [f"village {n}" for n in range(n_rare)]
    model = make_pipeline(one_hot(0, handle_unknown="error"), small_model("lightgbm"))
    transformer = ShapTransformer(model, feature_groups="input")
    validation = {"X_val": rows[:9], "y_val": y[:9]} if stops_early else {}
    values = transformer.fit_transform(rows, y, **validation)
    assert transformer.cross_fitted_
    assert np.corrcoef(values.sum(axis=1), y)[0, 1] < 0.15


def test_a_model_that_takes_no_gap_meets_a_rare_label():
    rows = people()[0][["age", "town"]].copy()
    rows.iloc[0, -1] = "village"
    transformer = ShapTransformer(GradientBoostingRegressor(n_estimators=5))
    assert transformer.fit_transform(rows, NOISE[:240]).shape == (240, 2)


@pytest.mark.parametrize("settings", [{}, {"interactions": True, "include_bias": True}])
def test_features_that_only_a_fold_chooses_are_left_out(settings, device):
    rows = numbers(300, 30)[0]
    y = 0.5 * rows[:, 29] + NOISE
    model = make_pipeline(SelectKBest(f_regression, k=5), small_model("lightgbm"))
    transformer = ShapTransformer(model, device=device, **settings)
    values = transformer.fit_transform(rows, y)
    assert transformer.cross_fitted_
    assert values.shape == transformer.transform(rows).shape
    assert transformer.get_feature_names_out()[4].startswith("shap_x29")
    assert np.corrcoef(values[:, 4], rows[:, 29])[0, 1] > 0.8
    stored = transformer.set_params(sparse_output=True).fit_transform(rows, y)
    assert_array_equal(stored.toarray(), values)


def test_a_vectorizer_keeps_other_words_in_each_fold():
    words = np.random.default_rng(0).integers(100, 200, (300, 8)).astype(str)
    model = make_pipeline(CountVectorizer(max_features=20), small_model("forest"))
    assert ShapTransformer(model).fit_transform(list(map(" ".join, words)), NOISE).shape == (
        300,
        20,
    )


QUERIES = np.repeat(np.arange(40), [5, 10] * 20)
RANKERS = {
    "sizes": lambda: ("lightgbm", X, {"group": np.bincount(QUERIES)}),
    "weights by query": lambda: ("xgboost", X, {"qid": QUERIES, "sample_weight": np.ones(40)}),
    "a column": lambda: ("xgboost", pd.DataFrame(X, columns=list("abcd")).assign(qid=QUERIES), {}),
    "names": lambda: ("catboost", X, {"group_id": [f"q{99 - n}" for n in QUERIES]}),
    "pairs": lambda: (
        "catboost",
        X,
        {"group_id": QUERIES, "pairs": [(n, n + 1) for n in range(0, 300, 5)]},
    ),
}


@pytest.mark.parametrize("cv", ["auto", 2, KFold(2)], ids=type)
@pytest.mark.parametrize("case", RANKERS)
def test_a_rankers_queries_are_cut_by_fold(case, cv):
    library, rows, params = RANKERS[case]()
    loss = {"loss_function": "PairLogit"} if case == "pairs" else {}
    transformer = ShapTransformer(small_model(library, "Ranker", **loss), cv=cv)
    values = transformer.fit_transform(rows, classes_of(X[:, 0], [0, 1, 2]), **params)
    assert transformer.cross_fitted_
    assert case == "pairs" or np.corrcoef(values[:, 0], X[:, 0])[0, 1] > 0.8


def test_a_query_stays_whole():
    seen = []

    class Recording(lightgbm.LGBMRanker):
        def fit(self, X, y, group):
            seen.append(set(np.asarray(group).tolist()))
            return super().fit(X, y, group=group)

    ranker = Recording(n_estimators=2, verbose=-1)
    ShapTransformer(ranker).fit_transform(X, COIN, group=np.bincount(QUERIES))
    assert seen == [{5, 10}] * 6


def test_offsets_follow_their_rows():
    offset = 5 * NOISE
    transformer = ShapTransformer(small_model("xgboost", n_estimators=20))
    values = transformer.fit_transform(X, offset + X[:, 0], base_margin=offset)
    assert transformer.cross_fitted_
    assert np.corrcoef(values.sum(axis=1), X[:, 0])[0, 1] > 0.98


@pytest.mark.parametrize(
    ("library", "name", "order"), [("lightgbm", "init_score", "F"), ("xgboost", "base_margin", "C")]
)
def test_a_flat_offset_of_several_classes_follows_its_rows(library, name, order):
    transformer, y = ShapTransformer(small_model(library, "Classifier")), classes_of(Y, [0, 1, 2])
    flat, table = (
        transformer.fit_transform(X, y, **{name: offset})
        for offset in (X[:, 1:].ravel(order), X[:, 1:].copy())
    )
    assert_array_equal(flat, table)


def test_a_callback_that_holds_an_open_file(tmp_path):
    class Logging:
        def __init__(self, file):
            self.file, self.rounds = file, []

        def __call__(self, env):
            self.rounds.append(env.iteration)

    with (tmp_path / "log").open("w") as file:
        transformer, callback = quick(), Logging(file)
        transformer.fit_transform(X, NOISE, callbacks=[callback])
    assert transformer.cross_fitted_
    assert callback.rounds == list(range(transformer.estimator_.n_estimators))


def test_the_users_callbacks_hear_only_of_the_model_that_is_kept():
    log, transformer = {}, quick()
    callbacks = [lightgbm.record_evaluation(log)]
    transformer.fit_transform(X, NOISE, X_val=X[:50], y_val=Y[:50], callbacks=callbacks)
    assert log == transformer.estimator_.evals_result_


@pytest.mark.parametrize("library", LIBRARIES[:3])
def test_an_eval_set_is_coded_as_x_and_y_are(library):
    warnings.filterwarnings("ignore", "The argument 'eval_set' is deprecated")
    (rows, y), (X_val, y_val) = people(), people(seed=1)
    rows = rows.astype({"job": "category", "town": pd.CategoricalDtype(["south", "north", "east"])})
    X_val = X_val.astype({"job": "category", "town": "category"})
    y, y_val = classes_of(y + NOISE[:240], ["no", "yes"]), classes_of(y_val, ["no", "yes"])
    model = small_model(library, "Classifier", learning_rate=1, early_stopping_rounds=2)
    quiet = {"verbose": False} if library == "xgboost" else {}
    listed = ShapTransformer(model).fit(rows, y, eval_set=[(X_val, y_val)], **quiet)
    named = ShapTransformer(model).fit(rows, y, X_val=X_val, y_val=y_val)
    assert_array_equal(totals(listed, rows), totals(named, rows))
    assert listed.fit_transform(rows, y, eval_set=[(X_val, y_val)], **quiet).shape == rows.shape
