"""Exact values through a link, and predict_output, against the model's own predictions."""

import pickle

import numpy as np
import oracle
import pandas as pd
import pytest
from brute_force import shapley
from linked_models import ARRAY, BACKGROUND, MODELS, ROWS, X, Y, booster, trained, transformed
from numpy.testing import assert_array_equal
from rescaling import assert_near
from sklearn import ensemble
from sklearn.multioutput import MultiOutputClassifier
from transformer_helpers import NO_WARNINGS, classes_of, people, quick, small_model, totals

from skshap_gpu import ShapTransformer


def exact(model, model_output="probability", background=BACKGROUND, X=X, **options):
    usual = {"background": background, "model_output": model_output, "link_method": "exact"}
    return ShapTransformer(model, **usual | options).fit(X)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("name", MODELS)
def test_values_and_losses_equal_brute_force(name, device):
    model, units, predict = trained(name)
    transformer = exact(model, units, device=device)
    assert_near(transformer.shap_values(ROWS), shapley(predict, ROWS, BACKGROUND))
    assert_near(transformer.predict_output(ROWS), predict(ROWS), 1e-6)
    assert_near(totals(transformer, ROWS), predict(ROWS))

    labels = MODELS[name][1][:5]

    def loss(rows):
        own = np.resize(np.repeat(labels, len(BACKGROUND)), len(rows))
        if units == "response":
            return (model.predict(rows) - own) ** 2
        shares = model.predict_proba(rows)[np.arange(len(rows)), own.astype(int)]
        return -np.log(shares.astype(float).clip(np.finfo(float).eps))

    assert_near(transformer.loss_values(ROWS, labels)[0], shapley(loss, ROWS, BACKGROUND))


def test_members_with_categories_and_targets_of_their_own(device):
    frame, score = people()
    frame = frame.astype({"job": "category", "town": "category"})
    targets = np.c_[score > 4, classes_of(frame.age.to_numpy(), range(3))]
    model = ShapTransformer(MultiOutputClassifier(booster())).fit(frame, targets).estimator_

    def predict(rows):
        first, second = model.predict_proba(rows)
        return np.c_[first[:, 1], second]

    found = exact(model, background=frame[50:58], X=frame, device=device).shap_values(frame[:4])
    assert_near(found, shapley(predict, frame[:4], frame[50:58]))


@NO_WARNINGS
def test_every_result_and_option_works(device):
    model, _, predict = trained("softmax")
    plain, expected = exact(model, device=device), shapley(predict, ROWS, BACKGROUND)
    assert_near(plain.top_features(ROWS, 1)[1] ** 2, (expected**2).max(axis=1))
    assert_near(plain.summarize(ROWS).mean, expected.mean(axis=0).T)
    assert_near(plain.feature_importances_, abs(plain.shap_values(X)).mean(axis=(0, 2)))
    assert_near(plain.shap_values(ROWS, out=np.empty((5, 4, 3), np.float32)), expected)
    banzhaf = exact(model, attribution="banzhaf", device=device)
    assert_near(banzhaf.shap_values(ROWS), shapley(predict, ROWS, BACKGROUND, banzhaf=True))

    options = {"feature_groups": {"ac": ["a", "c"]}, "outputs": [2, 0], "include_bias": True}
    rich = exact(model, device=device, **options)
    dense = rich.transform(ROWS)
    assert_near(rich.shap_values(ROWS)[:, 0], (expected[:, 0] + expected[:, 2])[:, [2, 0]])
    assert_near(totals(rich, ROWS), rich.predict_output(ROWS))
    assert_array_equal(pickle.loads(pickle.dumps(rich)).transform(ROWS), dense)
    assert_array_equal(rich.set_params(batch_size=2, n_jobs=3).transform(ROWS), dense)
    assert_array_equal(rich.set_params(sparse_output=True).transform(ROWS).toarray(), dense)


def test_gpu_arrays_stay_on_the_gpu(cupy):
    transformer = exact(booster().fit(ARRAY, Y > 1), background=ARRAY[:9], X=ARRAY, device="cuda")
    for method in (transformer.transform, transformer.predict_output):
        assert_array_equal(method(cupy.asarray(ARRAY)).get(), method(ARRAY))


def test_a_feature_that_changes_nothing_is_no_reason():
    rows = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]] * 5)
    model = ensemble.GradientBoostingClassifier(n_estimators=3).fit(rows, rows.min(axis=1))
    transformer = exact(model, background=rows[:1], X=rows)
    assert not transformer.transform(rows[:3]).any()
    assert not transformer.loss_values(rows[:3], [0, 1, 1])[0].any()
    flat = booster(min_child_samples=999).fit(X, Y > 1)
    assert not exact(flat).transform(ROWS).any()


def test_too_many_players_are_refused_unless_they_need_no_link():
    wide = np.random.default_rng(0).normal(size=(400, 24))
    model = booster(num_leaves=30).fit(wide, wide.sum(axis=1) > 0)
    with pytest.raises(ValueError, match=r'at most 20 .* 24 features.*group_method="joint"'):
        exact(model, background=2, X=wide)
    raw = exact(model, "raw", 2, wide)
    assert_near(totals(raw, wide), model.predict(wide, raw_score=True))
    with pytest.raises(ValueError, match="at most 20"):
        raw.loss_values(wide, wide[:, 0] > 0)
    groups = {"feature_groups": {"first": range(5)}, "group_method": "joint"}
    twenty = exact(model, background=wide[:1], X=wide, **groups)
    assert_near(totals(twenty, wide[1:2]), model.predict_proba(wide[1:2])[:, 1])


@pytest.mark.parametrize("link_method", ["auto", "exact", "sample"])
@pytest.mark.parametrize("name", ["logistic", "softmax", "isotonic"])
def test_interactions_equal_brute_force(name, link_method, device):
    model, _, predict = trained(name)

    def frames(mixtures):
        return predict(pd.DataFrame(mixtures, columns=X.columns))

    game = oracle.mixture_game(frames, ROWS.to_numpy(), BACKGROUND.to_numpy()).mean(axis=2)
    expected = np.moveaxis(oracle.brute_matrix(game), 1, -1)
    options = {"link_method": link_method, "device": device}
    assert_near(exact(model, **options).shap_interaction_values(ROWS), expected)
    for interactions in (True, 2, [("d", "b")]):
        transformer = exact(model, interactions=interactions, **options)
        assert_near(totals(transformer, ROWS), predict(ROWS))
    assert_near(transformer.transform(ROWS)[:, 4::5], 2 * expected[:, 1, 3])


def test_features_that_share_no_path_interact_through_the_link():
    stumps = booster(num_leaves=2, learning_rate=1).fit(X, X.a + X.b > 0)
    transformer = exact(stumps, interactions=1, sparse_output=True)
    assert transformer.get_feature_names_out()[-1] == "shap_a*b"
    assert abs(transformer.transform(ROWS).toarray()[:, -1]).max() > 1e-3


@pytest.mark.parametrize("link_method", ["exact", "sample"])
def test_a_mixture_without_a_prediction_is_refused(link_method, device):
    rows = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    model = transformed(func=np.positive, inverse_func=np.log, check_inverse=False)
    model.set_params(regressor=small_model("forest", bootstrap=False)).fit(rows, [1, -1, 2, 3])
    transformer = exact(
        model, "response", rows[:1], rows[::2], device=device, link_method=link_method
    )
    assert_near(transformer.transform(rows[2:3]), [np.log(2), 0])
    with pytest.raises(ValueError, match=r"mixture .* infinite or undefined"):
        transformer.transform(rows[3:])


@NO_WARNINGS
def test_predict_output_takes_the_raw_frame_in_any_units(device):
    frame, score = people()
    transformer = quick(device=device).fit(frame, np.where(score > 4, "yes", "no"))
    raw = transformer.predict_output(frame)
    assert (raw.shape, raw.dtype) == ((len(frame),), np.float64)
    assert_near(raw, totals(transformer, frame))
    assert_near(transformer.predict_output(frame, "probability"), 1 / (1 + np.exp(-raw)), 1e-12)
    assert_array_equal(transformer.predict_output(frame.iloc[7].to_dict()), raw[7:8])
    assert transformer.predict_output(frame[:0]).shape == (0,)
    for units, message in [("response", "is a classifier"), ("odds", "must be")]:
        with pytest.raises(ValueError, match=message):
            transformer.predict_output(frame, units)


def test_predict_output_of_some_outputs_and_of_a_model_without_a_raw_one():
    model = trained("softmax")[0]
    some = ShapTransformer(model, outputs=[2, 1]).fit()
    assert_near(some.predict_output(X, "probability"), model.predict_proba(X)[:, [2, 1]], 1e-9)
    with pytest.raises(ValueError, match="no raw output"):
        exact(trained("voting")[0]).predict_output(X, "raw")
