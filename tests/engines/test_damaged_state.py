"""Damage to a forest or a pickle gives an exception or a valid run, never a crash or a hang.

CI also runs this with the native code under AddressSanitizer.
"""

import copy
from dataclasses import fields
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
from forests import Run, changed, complete_forest, hard_rows, random_forest
from sklearn.ensemble import GradientBoostingClassifier, RandomForestRegressor

from skshap_gpu import ShapTransformer
from skshap_gpu._machine._native import cpu_module

X = np.random.default_rng(0).normal(size=(60, 4))
WILD = [-1, -2, 0, 1, 3, 2**31, 2**62, -(2**62), np.nan, np.inf, 1e308]


def damage(value, rng):
    if not isinstance(value, np.ndarray) or not value.size or rng.random() < 0.1:
        return [None, "text", (), ((0, 99),), np.zeros(3), *WILD][rng.integers(5 + len(WILD))]
    kind = rng.integers(8)
    if kind < 4:
        return [value[:-1], value[None], value.astype(float), rng.permutation(value)][kind]
    value = value.copy()
    with np.errstate(all="ignore"):
        wild = np.array(WILD[rng.integers(len(WILD))]).astype(value.dtype)
    value.flat[rng.integers(value.size)] = wild if kind < 7 else rng.choice(value.ravel())
    return value


def is_valid_forest(f):
    """What ``Forest`` promises, a node at a time."""
    floats = ["base", "threshold", "cover", "value"]
    flags = ["missing_left", "zero_is_missing", "is_categorical"]
    per_node = ["left", "right", "feature", *floats[1:], *flags]
    for name in [*per_node, "base", "tree_start", "tree_output", "category_start", "categories"]:
        array = np.asarray(getattr(f, name))
        kinds = "bif" if name in floats else "b" if name in flags else "bi"
        if array.ndim != 1 + (name == "value") or (array.size and array.dtype.kind not in kinds):
            return False
        setattr(f, name, array.tolist())
    n_nodes, width = len(f.left), len(f.value[0])

    def divides(starts, n_parts, total, least):
        steps = [b - a for a, b in pairwise(starts)]
        is_whole = len(steps) == n_parts and starts[0] == 0 and starts[-1] == total
        return is_whole and min(steps) >= least

    def is_valid_tree(root, end):
        splits = [n for n in range(root, end) if (f.left[n], f.right[n]) != (-1, -1)]
        children = [side[n] for n in splits for side in (f.left, f.right)]
        if len(set(children)) < len(children) or not all(root < c < end for c in children):
            return False
        reached = [root]
        for n in reached:
            reached += [f.left[n], f.right[n]] * (n in splits)
        return all(abs(x) <= 1e300 for n in {*reached} - {*splits} for x in f.value[n]) and all(
            0 <= f.feature[n] < f.n_features
            and (f.is_categorical[n] or f.threshold[n] == f.threshold[n])
            and not (f.zero_is_missing[n] and f.missing_value == f.missing_value)
            for n in splits
        )

    return (
        {len(getattr(f, name)) for name in per_node} == {n_nodes}
        and divides(f.tree_start, len(f.tree_output), n_nodes, 1)
        and divides(f.category_start, n_nodes, len(f.categories), 0)
        and all(0 <= output <= len(f.base) - width for output in f.tree_output)
        and all(0 <= code < 2**31 for code in f.categories)
        and all(-(2**31) <= feature < 2**31 for feature in f.feature)
        and all(0 <= cover <= 1e300 for cover in f.cover)
        and all(abs(base) <= 1e300 for base in f.base)
        and all(is_valid_tree(*bounds) for bounds in pairwise(f.tree_start))
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(6))
def test_damaged_forests(seed, device, method):
    rng, forest = np.random.default_rng(seed), random_forest(seed, n_trees=3)
    rows = hard_rows(forest, seed, 5)
    arrays = {f.name: getattr(forest, f.name) for f in fields(forest) if f.init}
    names = [name for name, value in arrays.items() if isinstance(value, np.ndarray)]
    for _ in range(100):
        name = rng.choice(names)
        change = {name: damage(arrays[name], rng)}
        if not is_valid_forest(SimpleNamespace(**arrays | change)):
            with pytest.raises(ValueError, match="trees are not valid"):
                changed(forest, **change)
            continue
        damaged = changed(forest, **change)
        # Whatever passes the checks is some other forest, and must be explained as such.
        for background in (None, rows[:2]):
            run = Run(damaged, device, background, tuning=method)
            total = run.matrix(rows).sum(axis=(2, 3)) + run.expected()
            scale = np.abs(np.nan_to_num(damaged.value[damaged.left < 0])).max()
            np.testing.assert_allclose(total, oracle.predict(damaged, rows), atol=1e-4 * scale)


@pytest.mark.parametrize(
    ("name", "place", "value", "cause"),
    [
        ("left", 1, 0, "outside its tree"),
        ("left", 1, 1, "two parents"),
        ("right", 0, 9, "outside its tree"),
        ("right", 0, -1, "one child"),
        ("feature", 0, 3, "feature that does not exist"),
        ("threshold", 0, np.nan, "threshold"),
        ("cover", 2, -1, "cover"),
        ("value", 2, np.inf, "not finite"),
        ("tree_output", 0, 1, "output"),
    ],
)
def test_each_kind_of_damage_is_named(name, place, value, cause):
    forest = complete_forest(0, 2, 2, 3)
    array = getattr(forest, name).copy()
    array[place] = value
    with pytest.raises(ValueError, match=cause):
        changed(forest, **{name: array})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["pairs", "probability"])
def test_damaged_pickles(kind):
    if kind == "pairs":
        model = RandomForestRegressor(2, max_depth=4, random_state=0).fit(X, X[:, :3])
        settings = {"interactions": [(0, 2)], "outputs": [2, 0], "feature_groups": {"g": [1, 3]}}
    else:
        model = GradientBoostingClassifier(n_estimators=3, random_state=0).fit(X, X.sum(1) > 0)
        settings = {"background": X[:7], "model_output": "probability", "include_bias": True}
    sound = ShapTransformer(model, device="cpu", **settings).fit(X)
    state, values = sound.__getstate__(), sound.transform(X[:3])
    del state["_checksums"]  # as in an older pickle, since they would catch all of this
    rng, refusals = np.random.default_rng(0), set()
    for _ in range(600):
        holder = fitted = copy.deepcopy(state["_fitted"])
        room = name = rng.choice(["forest", "question", "question", "columns", "columns", *holder])
        if isinstance(holder[name], dict):
            holder, name = holder[name], rng.choice(list(holder[name]))
        holder[name] = damage(holder[name], rng)
        shap = ShapTransformer.__new__(ShapTransformer)
        try:
            shap.__setstate__(state | {"_fitted": fitted})
        except ValueError as error:
            refusals.add((room, str(error).partition(",")[0]))
            continue
        # Whatever loads has to work. Some damage makes another sound model, such as a new
        # threshold.
        found = shap.transform(X[:3])
        assert found.shape == (3, len(shap.get_feature_names_out()))
        if room not in ("forest", "question", "columns", "expected_value", "ensemble", "rules"):
            np.testing.assert_array_equal(found, values)
    assert {message for _, message in refusals} == {"This ShapTransformer pickle is damaged"}
    assert {room for room, _ in refusals} == state["_fitted"].keys()


def test_the_native_module_checks_its_arrays():
    run = Run(complete_forest(0, 2, 3, 4), "cpu")
    (program,), explain = run.programs(), cpu_module().explain_rows
    for packed, rows, output, cause in [
        (program.on_host[:-1], X, np.empty((60, 4)), "wrong size"),
        (program.on_host, X[:, :1], np.empty((60, 4)), "too few columns"),
        (program.on_host, X.astype(int), np.empty((60, 4)), "aligned 2-D array"),
        (program.on_host, X, np.empty((59, 4)), "wrong shape"),
    ]:
        with pytest.raises(ValueError, match=cause):
            explain(packed, rows, False, output, None, 1)
