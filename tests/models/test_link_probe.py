"""Values in the units of a prediction add up to the user's own method, or are refused."""

import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
from model_zoo import CASES, cat_model, lgb_model, numbers, thirds, towns, version_of, xgb_model
from sklearn import ensemble
from sklearn._loss import HalfSquaredError, HalfTweedieLoss
from sklearn._loss.link import LogLink
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from transformer_helpers import NO_WARNINGS, assert_close, totals

from skshap_gpu import ShapTransformer, TreeExplainer

X, SCORE = numbers()
Y = np.exp(SCORE / 3)
REFUSAL = r"do not reproduce its predict.*TransformedTargetRegressor"


class Unlogged:
    def predict(self, X, **options):
        return np.expm1(super().predict(X, **options))


class UnloggedPipeline(Unlogged, Pipeline):
    pass


class UnloggedLightGBM(Unlogged, lightgbm.LGBMRegressor):
    pass


def unlogged(kind):
    if kind == "xgboost":
        return type("Unlogged", (Unlogged, type(xgb_model())), {})(n_estimators=3, n_jobs=1)
    if kind == "pipeline":
        return UnloggedPipeline([("scale", StandardScaler()), ("trees", lgb_model())])
    model = UnloggedLightGBM(n_estimators=3, verbose=-1, n_jobs=1)
    return make_pipeline(StandardScaler(), model) if kind == "in a pipeline" else model


@pytest.mark.parametrize("kind", ["xgboost", "lightgbm", "pipeline", "in a pipeline"])
@pytest.mark.parametrize("units", ["raw", "response"])
def test_a_changed_predict_is_refused(kind, units):
    with pytest.raises(ValueError, match=REFUSAL):
        ShapTransformer(unlogged(kind), model_output=units).fit(X, Y)
    model = unlogged(kind).fit(X, Y)
    for given, rows in [(model, X), (model, None), ([model, lgb_model().fit(X, Y)], X)]:
        with pytest.raises(ValueError, match=REFUSAL):
            ShapTransformer(given, model_output=units).fit(rows)


def test_a_pickle_checks_its_losses_too():
    raw = pickle.loads(pickle.dumps(ShapTransformer(lgb_model(), background=5).fit(X, Y)))
    raw.estimator_.__class__ = UnloggedLightGBM
    with pytest.raises(ValueError, match=REFUSAL):
        raw.loss_values(X, Y)


def test_losses_are_those_of_the_model_as_it_was_in_fit():
    model = lgb_model().fit(X, Y)
    errors, transformer = (model.predict(X) - Y) ** 2, ShapTransformer(model, background=5).fit(X)
    model.fit(X, -Y)
    values, base = transformer.loss_values(X, Y)
    assert_close(values.sum(axis=1) + base, errors)


def test_raw_output_runs_no_predict_that_is_a_librarys_own(monkeypatch):
    def watched(self, X):
        pytest.fail("It was run.")

    model = Pipeline([("scale", StandardScaler()), ("trees", lgb_model())]).fit(X, Y)
    monkeypatch.setattr(Pipeline, "predict", watched)
    ShapTransformer(model, background=5).fit(X).transform(X)


def test_a_predict_that_cannot_be_run_waits_for_rows():
    documents = ["aa bb", "bb cc", "dd"] * 9
    model = UnloggedPipeline(
        [("count", CountVectorizer()), ("trees", ensemble.ExtraTreesRegressor(2))]
    )
    transformer = ShapTransformer(model.fit(documents, Y[:27]), model_output="response")
    with pytest.raises(ValueError, match=REFUSAL):
        transformer.fit().transform(documents)
    with pytest.raises(ValueError, match=REFUSAL):
        transformer.fit(documents)


@pytest.mark.slow
@NO_WARNINGS
@pytest.mark.parametrize("name", CASES)
def test_no_plain_model_is_refused(name):
    model, rows, _ = CASES[name]()
    link = ShapTransformer(model).fit(rows)._explainer.ensemble.link
    if link.stages is not None:
        units = "probability" if link.gives_probabilities else "response"
        ShapTransformer(model, background=2, model_output=units).fit(rows)


@NO_WARNINGS
@pytest.mark.parametrize("objective", ["multi:softmax", "multi:softprob"])
def test_a_boosters_probabilities(objective):
    model = xgb_model("XGBClassifier", objective=objective).fit(X, thirds(Y))
    transformer = ShapTransformer(model.get_booster(), background=3, model_output="probability")
    assert_close(totals(transformer.fit(X), X), model.predict_proba(X))


def test_quantiles_that_cross_give_their_prediction_or_an_error():
    model = xgb_model(objective="reg:quantileerror", quantile_alpha=[0.49, 0.5, 0.51]).fit(X, Y)
    for given in (model, model.get_booster()):
        assert_close(totals(ShapTransformer(given).fit(X), X), model.predict(X, output_margin=True))
        transformer = ShapTransformer(given, model_output="response")
        if version_of("xgboost") >= (3, 4):
            with pytest.raises(ValueError, match=r"sorted quantiles.*raw"):
                transformer.fit(X)
        else:
            assert_close(totals(transformer.fit(X), X), model.predict(X))


def test_a_plain_catboost_predicts_its_raw_output_but_a_file_has_its_link(tmp_path):
    catboost, path = pytest.importorskip("catboost"), tmp_path / "model.cbm"
    model = cat_model(loss_function="Poisson").fit(X, Y)
    model.save_model(path)
    plain, options = catboost.CatBoost().load_model(path), {"background": X[:5]}
    with pytest.raises(ValueError, match="to_regressor"):
        ShapTransformer(plain, model_output="response", **options).fit()
    for given in (catboost.to_regressor(plain), path, [path, model]):
        transformer = ShapTransformer(given, model_output="response", **options).fit()
        assert_close(totals(transformer, X), model.predict(X))
        transformer.set_params(model_output="raw").fit().loss_values(X, Y)
    for limit in (None, 2):
        TreeExplainer(path, X[:5], "predict").shap_values(X, tree_limit=limit)
    cat_model("CatBoostClassifier").fit(X, Y > 1).save_model(path)
    ShapTransformer(
        catboost.CatBoost().load_model(path), model_output="probability", **options
    ).fit()


@NO_WARNINGS
def test_offsets_and_coded_columns_are_no_alarm():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(a=np.where(X[:, 0] > 0, "up", "down"))
    model = xgb_model(objective="count:poisson")
    transformer = ShapTransformer(model, background=3, model_output="response")
    transformer.fit(frame, Y, base_margin=X[:, 1])
    ShapTransformer(model, background=3).fit(frame, Y).loss_values(frame, Y)


@NO_WARNINGS
def test_labels_that_the_library_would_take_for_codes_are_no_alarm():
    polars, (frame, y) = pytest.importorskip("polars"), towns([3, 0, 2, 1], gaps=False)
    model = lgb_model().fit(frame, y)
    rows = polars.DataFrame({name: frame[name].tolist() for name in frame})
    transformer = ShapTransformer(model, model_output="response").fit(rows)
    assert_close(totals(transformer, rows), model.predict(frame))


def test_a_vote_that_is_sharpened():
    class Sharp(ensemble.VotingClassifier):
        def predict_proba(self, X):
            cubes = super().predict_proba(X) ** 3
            return cubes / cubes.sum(axis=1, keepdims=True)

    members = [("a", lgb_model("LGBMClassifier")), ("b", ensemble.RandomForestClassifier(3))]
    model = Sharp(members, voting="soft").fit(X, Y > 1)
    with pytest.raises(ValueError, match="do not reproduce its predict_proba"):
        ShapTransformer(model, background=5, model_output="probability").fit(X)


def test_bagged_boosters_that_met_different_classes():
    labels = np.where(np.arange(len(Y)) < 6, np.arange(len(Y)) % 2 + 2, Y > 1)
    member = make_pipeline(StandardScaler(), ensemble.GradientBoostingClassifier(n_estimators=1))
    model = ensemble.BaggingClassifier(member, 3, max_samples=25, random_state=0).fit(X, labels)
    with pytest.raises(ValueError, match="never met the class"):
        ShapTransformer(model, background=5, model_output="probability").fit(X)


def test_a_loss_object_brings_its_link():
    model = ensemble.HistGradientBoostingRegressor(loss=HalfTweedieLoss(power=1.5), max_iter=3)
    transformer = ShapTransformer(model.fit(X, Y), background=5, model_output="response")
    assert_close(totals(transformer.fit(X), X), model.predict(X))

    loss = HalfSquaredError()
    loss.link = type("OddLink", (LogLink,), {})()
    model.set_params(loss=loss).fit(X, Y)
    with pytest.raises(ValueError, match='cannot follow this model\'s link, "OddLink"'):
        transformer.fit(X)
