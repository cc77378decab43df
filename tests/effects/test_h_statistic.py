"""Friedman's H against every mixture of two rows, on forests that no library trains."""

from functools import partial

import numpy as np
import pytest
from forests import chain_forest, changed, complete_forest, hard_rows, random_forest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import VotingRegressor
from sklearn.pipeline import make_pipeline
from transformer_helpers import one_hot, people, small_model

from skshap_gpu import TreeEffects
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain import _dependences, _h_statistic
from skshap_gpu._explain._effects import Effects
from skshap_gpu._forest._rules import InputRules
from skshap_gpu._forest._trees import predict_raw
from skshap_gpu._inputs import as_table
from skshap_gpu._machine._native import instruction_sets
from skshap_gpu._models._ensemble import Ensemble, Member


def h_of(forest, rows, weights=None, among=None, n_threads=1, advance=None):
    ensemble, outputs = Ensemble.of(Member(forest, InputRules())), np.arange(forest.n_outputs)
    shares = None if weights is None else weights / weights.sum()
    effects = Effects.of(ensemble, outputs, "raw", as_table(rows), shares)
    runtime = Runtime("cpu", n_threads, advance=advance)
    with runtime.preparing():
        return _h_statistic.find_interactions(effects, among, runtime)


def by_definition(predict, rows, pairs, weights=None):
    """Returns the pairs' H squared and strengths, and each column's H squared with the others."""
    n_rows, n_columns = rows.shape

    def dependence(columns):
        mixed = np.where(np.isin(range(n_columns), columns), rows[:, None], rows[None])
        predicted = predict(mixed.reshape(-1, n_columns)).reshape(n_rows, n_rows, -1)
        return np.average(predicted, 1, weights)

    def variance(values):
        return np.average((values - np.average(values, 0, weights)) ** 2, 0, weights)

    def share(part, whole):
        return np.divide(part, whole, out=np.zeros_like(part), where=whole > 1e-25)

    everything = np.arange(n_columns)
    whole, alone = dependence(everything), list(map(dependence, everything))
    joint = list(map(dependence, pairs))
    together = [both - alone[a] - alone[b] for both, (a, b) in zip(joint, pairs, strict=True)]
    rest = [whole - alone[c] - dependence(np.delete(everything, c)) for c in everything]
    joint, together, rest = (
        np.reshape(list(map(variance, effects)), (-1, whole.shape[1]))
        for effects in (joint, together, rest)
    )
    return share(together, joint), np.sqrt(together), share(rest, variance(whole))


def check(forest, rows, weights=None, among=None):
    found = h_of(forest, rows, weights, among)
    expected = by_definition(partial(predict_raw, forest), rows, found.pairs, weights)
    assert_same(found, expected)
    return found


def numbers_of(found):
    return found.h_squared, found.strength, found.overall


def assert_same(found, expected):
    for own, other in zip(numbers_of(found), expected, strict=True):
        assert_allclose(own, other, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("seed", range(24))
def test_random_forests(seed):
    forest, rng = random_forest(seed), np.random.default_rng(seed)
    rows = hard_rows(forest, seed, rng.choice([2, 3, 20, 64, 70]))
    weights = np.append(1, rng.integers(0, 4, len(rows) - 1)) if seed % 2 else None
    check(forest, rows, weights, np.array([0, 2, 3]) if seed % 3 == 0 else None)


def test_a_path_with_more_features_than_a_word_has_bits():
    forest = chain_forest(0, 150, 70)
    rows = np.random.default_rng(0).uniform(0.9, 9, (9, 70))
    assert len(check(forest, rows, among=np.array([0, 33, 68, 69])).pairs) == 6


def test_many_classes_of_rows_and_many_runs_of_labels():
    forest = complete_forest(1, 40, 4, 3, categorical=[0, 1])
    rng = np.random.default_rng(0)
    check(forest, np.c_[rng.integers(0, 80, (90, 2)), rng.normal(size=90)])


@pytest.mark.parametrize("seed", range(8))
def test_a_constant_column_interacts_with_nothing(seed):
    forest = complete_forest(seed, 2, 4, 5)
    rows = np.random.default_rng(seed).normal(size=(3, 5))
    rows[:, :3] = rows[0, :3]
    found = check(forest, rows)
    assert not found.h_squared[found.pairs.min(axis=1) < 3].any()


def test_a_huge_leaf_leaves_other_features_alone():
    forest = complete_forest(0, 6, 2, 8)
    rows = np.random.default_rng(0).normal(size=(30, 8))
    value = forest.value.copy()
    value[2] = 1e18  # the first leaf, below the first two splits
    usual, huge = h_of(forest, rows), h_of(changed(forest, value=value), rows)
    usual, huge = (
        {
            tuple(pair): share
            for pair, share in zip(found.pairs, found.h_squared[:, 0], strict=True)
            if not np.isin(pair, forest.feature[:3]).any()
        }
        for found in (usual, huge)
    )
    assert any(usual.values())
    assert huge == pytest.approx(usual)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_many_rows_in_slabs_and_batches(is_weighted, monkeypatch):
    monkeypatch.setattr(_h_statistic, "_SLAB_CELLS", 6 * 17_000)
    monkeypatch.setattr(_dependences, "_EVALUATED_TERMS", 1)
    forest, heard = complete_forest(0, 12, 5, 6), []
    rows, counts = hard_rows(forest, 0, 20), np.arange(20) * 100 + 1
    repeated = rows.repeat(counts, axis=0)
    weights = np.arange(20.0) // 12 * np.arange(20)  # so whole batches have no weight
    by_row = weights.repeat(counts) if is_weighted else None
    found = h_of(forest, repeated, by_row, advance=heard.append)
    total = counts * weights if is_weighted else counts
    assert_same(found, by_definition(partial(predict_raw, forest), rows, found.pairs, total))
    assert sum(heard) == pytest.approx(len(repeated))
    for n_threads in (3, 16):
        shared = h_of(forest, repeated, by_row, n_threads=n_threads)
        list(map(assert_array_equal, numbers_of(shared), numbers_of(found)))


def test_every_instruction_set_gives_the_same_bits(monkeypatch):
    forest = complete_forest(0, 9, 5, 6, categorical=[0])
    rows, found = hard_rows(forest, 0, 700), []
    for name in instruction_sets():
        monkeypatch.setenv("SKSHAP_GPU_INSTRUCTION_SET", name)
        found.append(numbers_of(h_of(forest, rows)))
        list(map(assert_array_equal, found[-1], found[0]))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")  # in old libraries
def test_members_with_their_own_steps():
    rows, y = people(30)
    rows = rows.drop(columns="owns home").fillna({"job_years": 0})
    models = {
        "encoded": make_pipeline(one_hot(0), small_model("forest")),
        "boosted": make_pipeline(one_hot(0), small_model("lightgbm")),
        "flat": make_pipeline(one_hot(0), small_model("forest", min_samples_leaf=99)),
    }
    model = VotingRegressor(list(models.items()), weights=[1, 3, 1]).fit(rows, y)
    found = TreeEffects(model, rows).h_statistic()

    def predict(values):
        return model.predict(type(rows)(values, columns=rows.columns).astype(rows.dtypes))

    pairs = [rows.columns.get_indexer(pair) for pair in found.pairs]
    assert pairs
    assert_same(found, [own[:, 0] for own in by_definition(predict, rows.to_numpy(), pairs)])


def test_a_model_that_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(
        "skshap_gpu._layout._dependences.lacks_memory", lambda size: "only 1 GB is available"
    )
    forest = complete_forest(0, 2, 3, 4)
    with pytest.raises(MemoryError, match=r"only 1 GB is available\. Ask for fewer features"):
        h_of(forest, hard_rows(forest, 0, 5))
