"""Mistakes that are easy to make get a message that names them, and leave no wrong state."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.ensemble import VotingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from transformer_helpers import NO_WARNINGS, numbers, one_hot, people, small_model

from skshap_gpu import ShapTransformer

FRAME, SCORE = people()


def fitted(**settings):
    return ShapTransformer(
        make_pipeline(one_hot(handle_unknown="error"), small_model("lightgbm")), **settings
    )


@NO_WARNINGS
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_series_with_another_index_is_matched_by_position_with_a_warning():
    transformer, labels = fitted(background=5).fit(FRAME, SCORE), pd.Series(SCORE, FRAME.index)
    calls = {
        "by": lambda column: transformer.summarize(FRAME, by=column > 4).mean,
        "y": lambda column: transformer.loss_values(FRAME, column)[0],
    }
    for name, call in calls.items():
        with pytest.warns(UserWarning, match=rf"{name}\.loc\[X.index\]"):
            found = call(labels.reset_index(drop=True))
        np.testing.assert_array_equal(found, call(labels))
        np.testing.assert_array_equal(found, call(SCORE))


@pytest.mark.parametrize(
    "name", ["y", "groups", "sample_weight", "y_val", "by", "labels of a loss"]
)
def test_an_index_in_another_order_is_refused(name):
    transformer = fitted(background=5).fit(FRAME, SCORE)
    calls = {
        "y": lambda X, column: fitted().fit(X, column),
        "y_val": lambda X, column: fitted().fit(X, SCORE, X_val=X, y_val=column),
        "by": lambda X, column: transformer.summarize(X, by=column > 4),
        "labels of a loss": transformer.loss_values,
    }
    call = calls.get(name, lambda X, column: fitted().fit(X, SCORE, **{name: column}))
    rows, shuffled = (
        FRAME.reset_index(drop=True),
        pd.Series(abs(SCORE)).sample(frac=1, random_state=0),
    )
    with pytest.raises(ValueError, match=r"in another order.*\.loc\[X\.index\]"):
        call(rows, shuffled)
    call(rows, shuffled.loc[rows.index])
    call(rows.to_dict("records"), shuffled)  # which have no index


@pytest.mark.parametrize(
    "change",
    [
        {"model_output": "probability"},
        {"background": np.zeros((1, 4))},
        {"interactions": True},
        {"outputs": [True]},
        {"estimator": small_model("forest", "Classifier")},
        {"estimator__max_depth": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting_that_changed_after_fit_is_refused_until_the_next(change):
    X, y = numbers()
    transformer = ShapTransformer(small_model("lightgbm", "Classifier"), background=5).fit(X, y > 0)
    before, values = transformer.get_params(), transformer.transform(X)
    transformer.set_params(**before).set_params(n_jobs=1, cv=None).transform(X)
    transformer.set_params(**change)
    for stale in (transformer, pickle.loads(pickle.dumps(transformer))):
        for call in (stale.transform, stale.predict_output, stale.get_feature_names_out):
            with pytest.raises(ValueError, match=f"{next(iter(change))} changed after fit"):
                call(X)
    copy.deepcopy(transformer).fit(X, y > 0).transform(X)
    transformer.set_params(**{name: before[name] for name in change})
    np.testing.assert_array_equal(transformer.transform(X), values)


def test_a_fold_that_fails_leaves_nothing_fitted():
    X, labels = numbers()[0], np.repeat([0, 1, 2, 0], 50)
    halves = np.arange(100), np.arange(100, 200)
    transformer = ShapTransformer(small_model("lightgbm", "Classifier"), cv=[halves, halves[::-1]])
    with pytest.raises(ValueError, match="lack the class"):
        transformer.fit_transform(X, labels)
    with pytest.raises(NotFittedError):
        transformer.transform(X)


def test_a_pickle_keeps_why_there_is_no_raw_output():
    X, y = numbers()
    members = [(name, small_model(name, "Classifier")) for name in ("lightgbm", "forest")]
    model = VotingClassifier(members, voting="soft").fit(X, y > 0)
    transformer = ShapTransformer(model, background=5, model_output="probability").fit(X)
    loaded = pickle.loads(pickle.dumps(transformer))
    assert "averages the probabilities" in loaded._explainer.ensemble.why_no_raw_output


@pytest.mark.parametrize("form", ["record", "frame", "fit", "train"])
def test_a_number_among_a_pipelines_text_is_named(form):
    transformer, odd = fitted().fit(FRAME, SCORE), FRAME.copy()
    odd.iloc[0, odd.columns.get_loc("town")] = 7
    calls = {
        "record": lambda: transformer.transform(odd.iloc[0].to_dict()),
        "frame": lambda: transformer.transform(odd),
        "fit": lambda: ShapTransformer(transformer.estimator_).fit(odd),
        "train": lambda: fitted().fit(odd, SCORE),
    }
    with pytest.raises(TypeError, match="Column 'town' holds the number 7"):
        calls[form]()


def test_none_in_records_for_validation_stays_as_it_is_in_x():
    frame = FRAME.assign(
        job=pd.Series(FRAME.job.to_numpy(object, na_value=None), FRAME.index, object)
    )
    model = make_pipeline(one_hot(handle_unknown="error"), small_model("lightgbm"))
    found, expected = (
        ShapTransformer(model).fit_transform(frame, SCORE, X_val=rows, y_val=SCORE)
        for rows in (frame.to_dict("records"), frame)
    )
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("holder", [np.array, pd.DataFrame, sparse.csr_matrix, np.ndarray.tolist])
def test_a_forest_refuses_what_float32_cannot_hold(holder, device):
    X, y = numbers()
    transformer = ShapTransformer(small_model("forest").fit(X, y), device=device).fit()
    X[3, 0] = float(np.finfo(np.float32).max)
    assert np.isfinite(transformer.transform(holder(X))).all()
    X[3, 0] = -1e300
    with pytest.raises(ValueError, match="Column 0"):
        transformer.transform(holder(X))


VALIDATION_SETS = {
    "a list of sets": lambda rows, y, other: {"eval_set": [(rows, y), (rows, other)]},
    "one set": lambda rows, y, other: {"eval_set": (rows, other)},
    "eval_y": lambda rows, y, other: {"eval_X": rows, "eval_y": other},
    "several eval_y": lambda rows, y, other: {"eval_X": (rows, rows), "eval_y": (y, other)},
    "weights": lambda rows, y, other: {"eval_set": [(rows, y)], "eval_sample_weight": [other]},
    "offsets": lambda rows, y, other: {"X_val": rows, "y_val": y, "eval_init_score": [other]},
}


@pytest.mark.parametrize("case", VALIDATION_SETS)
def test_a_validation_sets_column_in_another_order(case):
    rows, y = pd.DataFrame({"a": SCORE}), pd.Series(abs(SCORE))
    params = VALIDATION_SETS[case](rows, y, y.sample(frac=1, random_state=0))
    with pytest.raises(ValueError, match="index in another order"):
        ShapTransformer(small_model("lightgbm")).fit(rows, y, **params)
