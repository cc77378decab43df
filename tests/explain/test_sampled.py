"""Sampled values through a link, against exact ones, and the choice between the two."""

import io
import os
import pickle
import signal
import sys
import threading
from functools import cache

import numpy as np
import pandas as pd
import pytest
from brute_force import shapley
from linked_models import BACKGROUND, MODELS, ROWS, X, booster, trained
from numpy.testing import assert_array_equal
from rescaling import assert_near
from sklearn import ensemble
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from transformer_helpers import NO_WARNINGS, classes_of, one_hot, people, quick, totals

from skshap_gpu import ShapTransformer, TreeEffects, TreeExplainer
from skshap_gpu._engines import _progress

WIDE = pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 24))).add_prefix("x")
SCORE = (WIDE + WIDE * np.roll(WIDE, 1, axis=1)).to_numpy() @ np.arange(1, 25) ** -0.3
NARROW = WIDE.iloc[:, :7]


def fitted(model, X, background, link_method="sample", units="probability", **options):
    options |= {"background": background, "model_output": units, "link_method": link_method}
    return ShapTransformer(model, **options).fit(X)


@cache
def classifier(width, n_classes=2):
    model = booster(n_estimators=20, learning_rate=0.3, colsample_bytree=0.5)
    return model.fit(WIDE.iloc[:, :width], classes_of(SCORE, range(n_classes)))


def methods_of(transformer):
    explainer = transformer._explainer
    return explainer.solver.plan(explainer.selection.columns).methods


def assert_within_errors(found, errors, expected):
    expected = np.reshape(expected, found.shape)
    assert (abs(found - expected) <= 5 * errors + 1e-5 * abs(expected).max()).all()


def assert_meets(tol, found, errors):
    axes = tuple(range(1, found.ndim))
    assert (errors.max(axis=axes) <= tol * abs(found).max(axis=axes)).all()


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("name", MODELS)
def test_every_link_and_loss(name, device):
    model, units, predict = trained(name)
    transformer = fitted(model, X, BACKGROUND, units=units, device=device)
    found, errors = transformer.shap_values(ROWS, return_std=True)
    assert_within_errors(found, errors, shapley(predict, ROWS, BACKGROUND))
    assert_meets(0.01, found, errors)
    assert_near(totals(transformer, ROWS), predict(ROWS))

    labels = MODELS[name][1][:5]
    exact, _ = fitted(model, X, BACKGROUND, "exact", units).loss_values(ROWS, labels)
    found, _, errors = transformer.loss_values(ROWS, labels, return_std=True)
    assert_within_errors(found, errors, exact)
    assert_near(found.sum(axis=1), exact.sum(axis=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_classes", "n_background", "options"),
    [
        (2, 1, {}),
        (2, 2000, {"tol": 0.02}),
        (3, 20, {}),
        (3, 2000, {"tol": 0.1}),
        (2, 20, {"attribution": "banzhaf"}),
        (3, 20, {"feature_groups": {"first": ["x0", "x4", "x1"]}}),
        (3, 20, {"feature_groups": {"first": ["x0", "x4"]}, "group_method": "joint"}),
    ],
    ids=str,
)
def test_two_standard_errors_cover_the_exact_value(n_classes, n_background, options, device):
    model, rows = classifier(7, n_classes), NARROW[-100 // n_classes :]
    options = options | {"background": NARROW[:n_background], "device": device}
    exact = fitted(model, NARROW, link_method="exact", **options).shap_values(rows)
    covered = []
    for seed in range(3):
        transformer = fitted(model, NARROW, random_state=seed, **options)
        found, errors = transformer.shap_values(rows, return_std=True)
        covered.append((abs(found - exact) <= 2 * errors)[errors > 1e-6])
        assert_meets(transformer.tol, found, errors)
        if "attribution" not in options:
            assert_near(found.sum(axis=1), exact.sum(axis=1))
    assert 0.925 < np.concatenate(covered).mean() < 0.975


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_weighted_background_that_is_only_sampled(n_classes, device):
    shap, model = pytest.importorskip("shap"), classifier(7, n_classes)
    summary = shap.kmeans(NARROW[:3], 3)
    summary.data, weights = NARROW[:1500].to_numpy(), np.exp(SCORE[:1500] / 4)
    weights[:3] = 1000  # which a few hundred draws would often miss
    summary.weights = weights / weights.sum()
    exact, found = (
        TreeExplainer(model, summary, "probability", link_method=method, device=device)
        for method in ("exact", "sample")
    )
    rows = NARROW[-6:]
    assert_near(found.shap_values(rows), exact.shap_values(rows), 0.04)
    assert_near(found.shap_values(rows).sum(axis=1), exact.shap_values(rows).sum(axis=1))


def test_a_background_that_was_made_from_the_same_seed(device):
    rows = np.random.default_rng(0).random((3, 4000)).T
    model = booster(learning_rate=0.5).fit(rows, rows @ [3, 1, 1] > 2.5)
    exact = fitted(model, rows, rows, "exact").shap_values(rows[:8])
    found = fitted(model, rows, rows, device=device, tol=0.1).shap_values(rows[:8], return_std=True)
    assert_within_errors(*found, exact)


def test_a_rare_background_row_that_is_not_drawn_still_counts(device):
    rows = np.zeros((50_000, 2))
    rows[:3] = [[1, 1], [1, 0], [0, 1]]
    model = ensemble.GradientBoostingClassifier(n_estimators=3).fit(rows[:4], [2, 1, 1, 0])
    transformer = fitted(model, rows[:4], rows, device=device)
    assert_near(totals(transformer, rows[:4]), model.predict_proba(rows[:4]), 1e-6)
    exact = fitted(model, rows[:4], rows, "exact").shap_values(rows[3:4])
    assert_within_errors(*transformer.shap_values(rows[3:4], return_std=True), exact)


@NO_WARNINGS
@pytest.mark.parametrize("n_classes", [2, 3])
def test_every_result_has_the_same_values(n_classes, device):
    model, rows = classifier(24, n_classes), WIDE[:9].assign(unused=0.0)
    pipeline = make_pipeline(FunctionTransformer(pd.DataFrame.filter, kw_args={"like": "x"}), model)
    transformer = fitted(pipeline, rows, rows[-4:], "auto", device=device, feature_groups="input")
    found, errors = transformer.shap_values(rows, return_std=True)
    assert errors[:, :24].any()
    assert not errors[:, 24].any()
    assert not found[:, 24].any()
    dense = transformer.transform(rows)
    assert_array_equal(dense.reshape(9, -1, 25).swapaxes(1, 2).reshape(found.shape), found)
    assert_array_equal(transformer.shap_values(rows[4:6]), found[4:6])
    assert_array_equal(abs(transformer.top_features(rows, 1)[1][:, 0]), abs(found).max(axis=1))
    assert_near(transformer.summarize(rows).mean, dense.mean(axis=0))
    out = np.empty(found.shape)
    assert_array_equal(transformer.shap_values(rows, out=out, return_std=True), (found, errors))
    assert_array_equal(out, found)
    assert_array_equal(transformer.set_params(batch_size=2, n_jobs=3).transform(rows), dense)
    assert_array_equal(transformer.set_params(sparse_output=True).transform(rows).toarray(), dense)


@NO_WARNINGS
def test_pickles_importances_and_explanations(device):
    pytest.importorskip("shap")
    transformer = fitted(classifier(24), WIDE[:40], WIDE[-9:], "auto", device=device, tol=0.02)
    found, errors = transformer.shap_values(WIDE[:40], return_std=True)
    assert_array_equal(pickle.loads(pickle.dumps(transformer)).shap_values(WIDE[:40]), found)
    assert_near(transformer.feature_importances_, abs(found).mean(axis=0), 0.02)
    explanation = transformer.explain(WIDE[:40])
    assert_array_equal((explanation.values, explanation.error_std), (found, errors))


def test_a_seed_gives_other_permutations_and_none_is_fixed():
    found = [
        fitted(classifier(24), WIDE, WIDE[-3:], random_state=seed).transform(WIDE[:2])
        for seed in (None, None, 1)
    ]
    assert_array_equal(found[0], found[1])
    assert (found[0] != found[2]).any()


def test_text_and_gaps_through_a_pipeline(device):
    frame, score = people()
    model = make_pipeline(one_hot(0), booster()).fit(frame, score > 4)
    options = {"feature_groups": "input", "group_method": "joint", "device": device}
    found = fitted(model, frame, frame[50:58], **options).shap_values(frame[:4], return_std=True)
    assert_within_errors(*found, shapley(model.predict_proba, frame[:4], frame[50:58])[..., 1])
    default = quick(background=5, model_output="probability", link_method="sample", device=device)
    assert default.fit_transform(frame, score > 4).shape == frame.shape


def test_gpu_arrays_stay_on_the_gpu(cupy):
    rows = WIDE.to_numpy()
    transformer = fitted(booster().fit(rows, SCORE > 0), rows, rows[:9], device="cuda")
    found = transformer.shap_values(cupy.asarray(rows[:20]), return_std=True)
    assert_array_equal(
        [x.get() for x in found], transformer.shap_values(rows[:20], return_std=True)
    )


def test_auto_is_exact_where_that_costs_no_more():
    assert methods_of(fitted(classifier(7), NARROW, 100, "auto")) == {"cubes"}
    assert methods_of(fitted(classifier(18), WIDE.iloc[:, :18], 100, "auto")) == {"chains"}
    assert methods_of(fitted(classifier(18), WIDE.iloc[:, :18], 100, "auto", tol=1e-300)) == {
        "cubes"
    }
    assert methods_of(fitted(classifier(24), WIDE, 100, "auto", tol=1e-5)) == {"chains"}


@NO_WARNINGS
def test_auto_is_exact_for_the_rows_that_would_need_too_many_draws(device):
    table = WIDE.iloc[:, :14]
    model = booster(n_estimators=30, learning_rate=1).fit(table, table.sum(axis=1) > 0)
    low = table[table.sum(axis=1) < -4]
    transformer, rows = fitted(model, table, low[:20], "auto", device=device, tol=0.03), table[:12]
    found, errors = transformer.shap_values(rows, return_std=True)
    assert 0 < errors.any(axis=1).sum() < len(rows)
    assert_within_errors(found, errors, fitted(model, table, low[:20], "exact").shap_values(rows))
    assert_meets(0.03, found, errors)
    assert_array_equal(transformer.set_params(batch_size=1).shap_values(rows), found)


@pytest.mark.parametrize("method", ["auto", "exact", "rescale"])
def test_values_that_are_not_sampled_have_no_error(method):
    for units in ("raw", "probability"):
        transformer = fitted(classifier(7, 3), NARROW, 5, method, units)
        found, errors = transformer.shap_values(NARROW[:3], return_std=True)
        assert_array_equal(found, transformer.shap_values(NARROW[:3]))
        assert_array_equal(errors, np.zeros_like(found), strict=True)


def test_interactions_of_many_players_are_refused():
    with pytest.raises(ValueError, match=r'at most 20 .* 24 features.*link_method="rescale"'):
        fitted(classifier(24), WIDE, 5, "auto", interactions=2)
    with pytest.raises(ValueError, match='link_method="rescale"'):
        fitted(classifier(24), WIDE, 5, "auto").shap_interaction_values(WIDE[:1])


@pytest.mark.parametrize("units", [1e-22, 1e19])
def test_one_background_row_and_a_response_in_any_units(units, device):
    """Variances are added up in float32, whose range the squares of such predictions leave."""
    trees = ensemble.HistGradientBoostingRegressor(max_iter=10)
    model = TransformedTargetRegressor(trees, func=np.log, inverse_func=np.exp, check_inverse=False)
    model.fit(NARROW, units * np.exp(SCORE / 8))
    exact, sampled = (
        fitted(model, NARROW, NARROW[:1], method, "response", device=device)
        for method in ("exact", "sample")
    )
    found = sampled.shap_values(NARROW[-5:], return_std=True)
    assert_within_errors(*found, exact.shap_values(NARROW[-5:]))


@pytest.mark.parametrize("n_background", [1, 50])
@pytest.mark.parametrize(("centre", "units"), [(0, 1e11), (0, 1e-7), (1e7, 1), (1e9, 1)])
def test_a_loss_in_any_units(centre, units, n_background, device):
    y = centre + units * SCORE
    model = ensemble.GradientBoostingRegressor(n_estimators=5, max_depth=4).fit(NARROW, y)
    exact, sampled = (
        fitted(model, NARROW, NARROW[:n_background], method, "raw", device=device).loss_values(
            NARROW[-5:], y[-5:], return_std=True
        )
        for method in ("exact", "sample")
    )
    assert_within_errors(*sampled[::2], exact[0])
    for values, base, _ in exact, sampled:
        assert_near(values.sum(axis=1) + base, (model.predict(NARROW[-5:]) - y[-5:]) ** 2, 1e-5)


@NO_WARNINGS
def test_a_row_with_nothing_to_explain_gets_zeros(device):
    transformer = fitted(classifier(24, 3), WIDE, WIDE[:1], device=device)
    assert not np.any(transformer.shap_values(WIDE[:1], return_std=True))
    assert np.shape(transformer.shap_values(WIDE[:0], return_std=True)) == (2, 0, 24, 3)
    flat = booster(min_child_samples=9999).fit(WIDE, SCORE > 0)
    assert not np.any(fitted(flat, WIDE, 2).shap_values(WIDE[:3], return_std=True))


@pytest.mark.slow
def test_the_rounds_have_a_limit(device):
    model, _, predict = trained("logistic")
    transformer = fitted(model, X, BACKGROUND, tol=1e-9, device=device)
    with pytest.warns(ConvergenceWarning, match=r"limit of [\d,]+ permutations for 1 row"):
        found, errors = transformer.shap_values(ROWS[:1], return_std=True)
    assert_within_errors(found, errors, shapley(predict, ROWS[:1], BACKGROUND))


@pytest.mark.parametrize("tol", [0, -0.1, 2, np.nan, np.inf, None, "0.01", True, [0.1]])
def test_a_bad_tolerance_is_refused(tol):
    with pytest.raises(ValueError, match="tol must be a number above 0 and at most 1"):
        fitted(classifier(7), NARROW, 5, tol=tol)


@pytest.mark.usefixtures("_ctrl_c_raises")
@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_ctrl_c_stops_a_call_that_would_take_hours(device):
    transformer = fitted(classifier(24), WIDE, 100, tol=1e-9, device=device)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        transformer.transform(WIDE.iloc[np.arange(100_000) % len(WIDE)])


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "patience", "verbose", "is_shown"),
    [
        (Terminal, -1, "auto", True),
        (Terminal, 1e9, "auto", False),
        (io.StringIO, -1, "auto", False),
        (Terminal, -1, False, False),
        (io.StringIO, 1e9, True, True),
    ],
)
def test_a_long_call_shows_its_progress(stream, patience, verbose, is_shown, monkeypatch):
    monkeypatch.setattr(_progress, "_PATIENCE", patience)
    options = {} if verbose == "auto" else {"verbose": verbose}
    transformer = fitted(classifier(24), WIDE, 5, **options)
    effects = TreeEffects(classifier(24), WIDE[:30], **options)
    for call in (
        lambda: transformer.transform(WIDE[:30]),
        lambda: effects.partial_dependence([0, 1], grid_resolution=20),
        lambda: effects.h_statistic([0, 1]),
    ):
        monkeypatch.setattr(sys, "stderr", stream())
        call()
        assert ("30/30" in sys.stderr.getvalue()) == is_shown
