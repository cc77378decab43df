"""Groups that play as one, against brute force."""

import pickle

import numpy as np
import oracle
import pytest
from brute_force import shapley
from forests import Run, hard_rows, random_forest
from numpy.testing import assert_array_equal
from rescaling import assert_near
from sklearn import ensemble
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from transformer_helpers import one_hot, people, small_model, totals

from skshap_gpu import ShapTransformer

X, Y = people()
X = X.drop(columns="owns home").fillna({"job": "none"})
ROWS, BACKGROUND = X[:4], X[50:58]
JOINT = {"group_method": "joint", "feature_groups": "input"}


def pipeline(task="Regressor", library="xgboost", **encoding):
    return make_pipeline(one_hot(0, **encoding), small_model(library, task))


@pytest.mark.parametrize("seed", range(4))
def test_path_dependent_values_and_pairs(seed, device):
    forest, group_of = random_forest(seed), np.array([0, 1, 0, 2, 1, 0])
    rows = hard_rows(forest, seed, 9)
    game = oracle.cover_game(forest, rows)
    # The coalitions that hold whole groups.
    game = game[oracle.coalitions(3)[:, group_of] @ (1 << np.arange(6))]
    matrix = Run(forest, device, players=group_of).matrix(rows)
    members = np.eye(3)[group_of]
    oracle.assert_close(members.T @ matrix @ members, oracle.brute_matrix(game))


def test_one_hot_columns_play_as_their_input(device):
    model = pipeline().fit(X, Y)
    joint = ShapTransformer(model, background=BACKGROUND, device=device, **JOINT).fit(X)
    assert_near(values := joint.shap_values(ROWS), shapley(model.predict, ROWS, BACKGROUND))
    assert_near(joint.shap_interaction_values(ROWS).sum(axis=2), values)
    assert_near(joint.feature_importances_, abs(joint.shap_values(X)).mean(axis=0))
    assert_array_equal(pickle.loads(pickle.dumps(joint)).shap_values(ROWS), values)


def test_a_mapping_through_members_with_features_of_their_own(device):
    members = [pipeline("Classifier"), pipeline("Classifier", "forest", drop="first")]
    model = ensemble.VotingClassifier(list(zip("ab", members, strict=True)), voting="soft")
    model.fit(X, Y > 4)
    groups = {"work": ["job", "job_years"], "town": ["town"]}
    options = {"background": BACKGROUND, "model_output": "probability", "link_method": "exact"}
    joint = ShapTransformer(model, feature_groups=groups, group_method="joint", **options)
    joint.set_params(device=device).fit(X)
    assert joint.get_feature_names_out().tolist() == ["shap_work", "shap_town", "shap_rest__age"]
    expected = shapley(model.predict_proba, ROWS, BACKGROUND, [*groups.values(), ["age"]])
    assert_near(joint.shap_values(ROWS), expected[..., 1])
    work, town, age = abs(joint.shap_values(X)).mean(axis=0)
    assert_near(joint.feature_importances_, [age, work / 2, work / 2, town])
    rescaled = joint.set_params(link_method="rescale").fit(X)
    assert_near(totals(rescaled, ROWS), model.predict_proba(ROWS)[:, 1])


def test_inputs_do_not_play_through_a_step_that_mixes_them_under_their_own_names():
    table = X[["age", "job_years"]].fillna(0)
    model = make_pipeline(Normalizer(), small_model("xgboost")).fit(table, Y)
    with pytest.raises(ValueError, match="Normalizer makes features from several columns"):
        ShapTransformer(model, **JOINT).fit(table)
    remedy = ShapTransformer(model, feature_groups={"years": ["age"]}, group_method="joint")
    assert_near(totals(remedy.fit(table), table), model.predict(table))


def test_folds_play_jointly_too():
    halves = [(np.arange(120), np.arange(120, 240)), (np.arange(120, 240), np.arange(120))]
    found = ShapTransformer(pipeline(), cv=halves, **JOINT).fit_transform(X, Y)
    first = ShapTransformer(pipeline(), **JOINT).fit(X[:120], Y[:120])
    assert_near(found[120:], first.transform(X[120:]))


def test_a_catboost_statistic_of_two_groups_is_refused():
    target = (X.job.factorize()[0] + X.town.factorize()[0]) % 2 + Y / 99
    model = small_model("catboost", iterations=200, depth=3, learning_rate=0.05)
    model.fit(X, target, cat_features=["job", "town"]).shrink(20)
    with pytest.raises(ValueError, match="statistic of columns from several"):
        ShapTransformer(model, **JOINT).fit(X)
    both = ShapTransformer(model, feature_groups={"both": ["job", "town"]}, group_method="joint")
    assert_near(totals(both.fit(X), X), model.predict(X))
