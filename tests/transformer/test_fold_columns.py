"""A fold's values land in the columns that hold the same thing in the model of all the rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingRegressor, VotingRegressor
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, TargetEncoder
from sklearn.random_projection import GaussianRandomProjection
from sklearn.tree import DecisionTreeRegressor
from transformer_helpers import NO_WARNINGS

from skshap_gpu import ShapTransformer

pytestmark = NO_WARNINGS
RNG = np.random.default_rng(0)
X, NOISE = RNG.random((200, 30)), RNG.normal(size=200)
HAS_WORD = RNG.random(200) < 0.5
WORDS = RNG.integers(100, 900, (200, 12)).astype(str)
DOCUMENTS = [
    " ".join(words) + " 500X" * int(has) for words, has in zip(WORDS, HAS_WORD, strict=True)
]
TOWNS = pd.DataFrame({"town": RNG.permutation(np.resize(list("abcdefgh"), 200))})
IDS = pd.DataFrame({"id": [f"id{n}" for n in range(200)], "x": X[:, 0]})


class ByAppearance(TransformerMixin, BaseEstimator):
    """A one-hot encoder that numbers the levels as they appear, as category_encoders does."""

    def fit(self, X, y=None):
        self.levels_ = X["town"].unique()
        return self

    def transform(self, X):
        flags = X["town"].to_numpy()[:, None] == np.asarray(self.levels_)
        return pd.DataFrame(1.0 * flags).add_prefix("town_")


class Strict(TransformerMixin, BaseEstimator):
    """Uses y, and refuses a value of the first column that it has not seen."""

    def fit(self, X, y):
        self.seen_, self.shift_ = X[:, 0], y[0]
        return self

    def transform(self, X):
        if not np.isin(X[:, 0], self.seen_).all():
            raise KeyError("unknown")
        return X + self.shift_


def tree():
    return DecisionTreeRegressor(min_samples_leaf=3, random_state=0)


def cleaning():
    return FunctionTransformer(lambda documents: [text.lower() for text in documents])


def selecting():
    return FunctionTransformer(np.log1p), SelectKBest(f_regression, k=8)


CASES = {
    "a selector": lambda: (selecting(), X, 4 * X[:, 15]),
    "a selector and a scaler": lambda: ((*selecting(), StandardScaler()), X, 4 * X[:, 15]),
    "the commonest words": lambda: (
        (cleaning(), CountVectorizer(max_features=60)),
        DOCUMENTS,
        3 * HAS_WORD,
    ),
    "all the words": lambda: ((cleaning(), TfidfVectorizer()), DOCUMENTS, 3 * HAS_WORD),
    "levels as they appear": lambda: (
        (ByAppearance(),),
        TOWNS,
        5 * TOWNS["town"].eq(TOWNS.iat[1, 0]),
    ),
}
WRAPPERS = {
    "auto": lambda model: ShapTransformer(model),
    "a number": lambda model: ShapTransformer(model, cv=4),
    "in a wrapper": lambda model: ShapTransformer(TransformedTargetRegressor(model)),
}


def assert_like_the_whole_model(transformer, rows, signal):
    """The strongest column has the same values in and out of the folds, and at the same size."""
    unseen = transformer.fit_transform(rows, np.asarray(signal) + 0.3 * NOISE)
    seen = transformer.transform(rows)
    assert transformer.cross_fitted_
    column = seen.std(axis=0).argmax()
    assert np.corrcoef(unseen[:, column], seen[:, column])[0, 1] > 0.94
    assert unseen[:, column].std() == pytest.approx(seen[:, column].std(), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("case", CASES)
def test_features_are_not_matched_by_their_names(case, wrapper):
    steps, rows, signal = CASES[case]()
    assert_like_the_whole_model(WRAPPERS[wrapper](make_pipeline(*steps, tree())), rows, signal)


def test_members_with_steps_of_their_own():
    members = [("some", make_pipeline(*selecting(), tree())), ("all", tree())]
    assert_like_the_whole_model(ShapTransformer(VotingRegressor(members)), X, 4 * X[:, 15])


def test_a_step_that_draws_at_random_keeps_its_draw():
    draws = []

    class Recording(GaussianRandomProjection):
        def transform(self, X):
            draws.append(self.components_.tobytes())
            return super().transform(X)

    transformer = ShapTransformer(make_pipeline(Recording(3), tree()))
    transformer.fit_transform(X, NOISE)
    assert transformer.cross_fitted_
    assert draws[-1] == transformer.estimator_[0].components_.tobytes()


def test_one_level_does_not_take_the_column_of_another():
    """Without its last rows, town "a" has the larger effect."""
    towns = pd.DataFrame({"town": np.resize(list("abcdef"), 200)})
    is_late = np.arange(200) >= 100
    y = 2 * towns["town"].eq("a") + 9 * (towns["town"].eq("b") & is_late) + 0.1 * NOISE
    model = make_pipeline(OneHotEncoder(), SelectKBest(f_regression, k=1), tree())
    transformer = ShapTransformer(model, cv=[(~is_late, is_late), (is_late, ~is_late)])
    values = transformer.fit_transform(towns, y)
    assert transformer.get_feature_names_out().tolist() == ["shap_town_b"]
    assert values[~is_late].all()
    assert not values[is_late].any()


def test_a_step_that_uses_y_is_fitted_in_each_fold():
    """The encoder of all the rows knows each row's own target."""
    model = make_pipeline("passthrough", TargetEncoder(smooth=0.0), tree())
    rows = np.c_[np.arange(200) // 2, np.arange(200)]
    values = ShapTransformer(model).fit_transform(rows, NOISE)
    assert np.corrcoef(values.sum(axis=1), NOISE)[0, 1] < 0.2


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_labels_that_are_all_new_to_a_fold_do_not_shrink_its_values(in_pipeline):
    model, rows = GradientBoostingRegressor(n_estimators=20, learning_rate=0.3), IDS
    if in_pipeline:
        rows = np.c_[np.arange(200) + 0.5, X[:, 0] > 0.5]
        model = make_pipeline(Strict(), model)
    assert_like_the_whole_model(ShapTransformer(model), rows, 3 * (X[:, 0] > 0.5))
