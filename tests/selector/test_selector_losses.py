"""Scores are in the model's own loss, and no single target decides them."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingRegressor, VotingRegressor
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformer_helpers import small_model

from skshap_gpu import ShapSelector
from skshap_gpu._training._outliers import without_outliers

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (300, 3))
y = 5 + 2 * X[:, 0] + X[:, 1] + RNG.uniform(-1, 1, 300)
HALVES = list(KFold(2, shuffle=True, random_state=0).split(X))


def mean_of(loss):
    return lambda y, at: np.mean(loss(y - at))


def pinball(y, at):
    return metrics.mean_pinball_loss(y, at, alpha=0.8)


def tweedie(y, at):
    return metrics.mean_tweedie_deviance(y, at, power=1.3)


def log_cosh_objective(y, at):
    return np.tanh(at - y), np.ones(len(y))


class LogCoshObjective:
    def calc_ders_range(self, approxes, targets, weights):
        return [(np.tanh(targets[i] - approxes[i]), -1) for i in range(len(targets))]


ABSOLUTE, GAMMA = metrics.mean_absolute_error, metrics.mean_gamma_deviance
HUBER = mean_of(lambda r: np.where(abs(r) < 0.8, r**2 / 2, 0.8 * (abs(r) - 0.4)))
LOG_COSH = mean_of(lambda r: np.log(np.cosh(r)))
LOSSES = [
    ("lightgbm", {"objective": "quantile", "alpha": 0.8}, pinball),
    ("lightgbm", {"objective": "mae"}, ABSOLUTE),
    ("lightgbm", {"objective": "huber", "alpha": 0.8}, HUBER),
    ("lightgbm", {"objective": "fair"}, mean_of(lambda r: abs(r) - np.log1p(abs(r)))),
    ("lightgbm", {"objective": "mape"}, metrics.mean_absolute_percentage_error),
    ("lightgbm", {"objective": "gamma"}, GAMMA),
    ("lightgbm", {"objective": "tweedie", "tweedie_variance_power": 1.3}, tweedie),
    ("lightgbm", {"objective": log_cosh_objective, "learning_rate": 1}, LOG_COSH),
    ("lightgbm", {"reg_sqrt": True}, lambda y, at: np.mean((y**0.5 - at**0.5) ** 2)),
    ("xgboost", {"objective": "reg:quantileerror", "quantile_alpha": 0.8}, pinball),
    ("xgboost", {"objective": "reg:absoluteerror"}, ABSOLUTE),
    (
        "xgboost",
        {"objective": "reg:pseudohubererror", "huber_slope": 2, "base_score": 5},
        mean_of(lambda r: 4 * np.hypot(1, r / 2)),
    ),
    (
        "xgboost",
        {"objective": "reg:squaredlogerror", "base_score": 5, "min_child_weight": 0},
        metrics.mean_squared_log_error,
    ),
    ("xgboost", {"objective": "reg:tweedie", "tweedie_variance_power": 1.3}, tweedie),
    ("xgboost", {"objective": log_cosh_objective, "base_score": 5}, LOG_COSH),
    ("catboost", {"loss_function": "Quantile:alpha=0.8"}, pinball),
    ("catboost", {"loss_function": "Huber:delta=0.8", "leaf_estimation_method": "Gradient"}, HUBER),
    ("catboost", {"loss_function": "Lq:q=3"}, mean_of(lambda r: abs(r) ** 3)),
    (
        "catboost",
        {"loss_function": "Expectile:alpha=0.8"},
        mean_of(lambda r: np.where(r > 0, 0.8, 0.2) * r**2),
    ),
    (
        "catboost",
        {"loss_function": LogCoshObjective(), "eval_metric": "RMSE", "learning_rate": 1},
        LOG_COSH,
    ),
    ("histogram", {"loss": "quantile", "quantile": 0.8}, pinball),
    ("histogram", {"loss": "gamma"}, GAMMA),
    ("forest", {"criterion": "absolute_error"}, ABSOLUTE),
    ("forest", {"criterion": "poisson"}, metrics.mean_poisson_deviance),
]


def check_scores_add_up(model, loss):
    fitted, falls = ShapSelector(model, cv=HALVES).fit(X, y), []
    for train, test in HALVES:
        at = model.fit(X[train], y[train]).predict(X[test]).astype(float)
        falls.append(loss(np.repeat(y[test], 150), np.tile(at, 150)) - loss(y[test], at))
    assert fitted.scores_.sum() == pytest.approx(np.mean(falls), rel=0.03)
    assert fitted.get_support()[[0, 2]].tolist() == [True, False]


@pytest.mark.filterwarnings("ignore:Failed to (import numba|optimize)", "ignore:.*deprecated")
@pytest.mark.parametrize(("library", "params", "loss"), LOSSES)
def test_scores_add_up_to_the_fall_in_the_model_s_own_loss(library, params, loss):
    check_scores_add_up(small_model(library, random_state=0, **params), loss)


@pytest.mark.parametrize("kind", ["logged", "voting", "huber"])
def test_the_loss_is_found_inside_wrappers_and_in_what_training_set(kind):
    median = small_model("lightgbm", objective="mae")
    if kind == "logged":
        logged = TransformedTargetRegressor(median, func=np.log, inverse_func=np.exp)
        model = make_pipeline(StandardScaler(), logged)
        check_scores_add_up(model, lambda y, at: ABSOLUTE(np.log(y), np.log(at)))
    elif kind == "voting":
        model = VotingRegressor([("a", median), ("b", small_model("forest"))])
        check_scores_add_up(model, mean_of(lambda r: (abs(r) + r**2) / 2))
    else:  # its reach is a quantile of the residuals before the last round
        model = GradientBoostingRegressor(loss="huber", alpha=0.5, n_estimators=8, random_state=0)

        def loss(targets, at):
            return special.huber(model._loss.closs.delta, targets - at).mean()

        check_scores_add_up(model, loss)


def test_a_quantile_model_keeps_the_column_of_the_spread():
    rows = np.random.default_rng(0).normal(size=(1500, 5))
    target = rows[:, 0] + np.exp(0.7 * rows[:, 1]) * rows[:, 4]
    model = small_model("lightgbm", objective="quantile", alpha=0.9, learning_rate=0.4)
    fitted = ShapSelector(model, cv=3).fit(rows[:, :4], target)
    assert fitted.get_support().tolist() == [True, True, False, False]


def test_a_loss_that_rows_do_not_have_alone_is_refused():
    with pytest.raises(ValueError, match="cannot work out 'survival:cox'"):
        ShapSelector(small_model("xgboost", objective="survival:cox")).fit(X, y)


@pytest.mark.parametrize("outlier", [50, -1e12])
@pytest.mark.parametrize("objective", ["default", "huber"])
def test_one_outlier_drops_no_column(objective, outlier):
    model = None if objective == "default" else small_model("lightgbm", objective=objective)
    target = np.r_[outlier, y[1:]]
    assert ShapSelector(model, cv=2).fit(X, target).get_support().tolist() == [True, True, False]
    assert target[0] == outlier


def test_only_outliers_are_moved():
    rng, weights = np.random.default_rng(0), np.ones(1000)
    claims = np.where(rng.random(1000) < 0.02, rng.uniform(1, 9, 1000), 0)
    for target in (rng.normal(size=1000), claims, rng.choice([0, 1, 2, 3, 500], 1000)):
        np.testing.assert_array_equal(without_outliers(target, weights), target)
        moved = without_outliers(np.r_[target[1:], 1e9], weights)
        np.testing.assert_array_equal(moved, np.r_[target[1:], target[1:].max()])


def test_the_highest_predictions_may_have_next_to_no_weight():
    model = GradientBoostingRegressor(loss="absolute_error", n_estimators=5, random_state=0)
    weights = np.where(X[:, 0] > 0.3, 1e-30, 1)
    selector = ShapSelector(model, cv=HALVES).fit(X, y, sample_weight=weights)
    assert selector.scores_[0] > abs(selector.scores_[2])
