"""Seeded forests that no library would train, and a short way to run an engine on them."""

from dataclasses import replace

import numpy as np

from skshap_gpu._engines._devices import start
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._effects import Effects
from skshap_gpu._explain._explainer import make_solver
from skshap_gpu._explain._results import Dense
from skshap_gpu._explain._solver import ByRow
from skshap_gpu._forest._rules import InputRules
from skshap_gpu._forest._trees import LEAF, ZERO_BAND, Forest
from skshap_gpu._inputs import as_table
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Ensemble, Member
from skshap_gpu._planning._request import Request, Tuning

AUTO, TABLES, WALK, LEAVES, DESCENT = (
    Tuning(method=name) for name in ("auto", "tables", "walk", "leaves", "descent")
)
ODD_THRESHOLDS = [0.0, 1e-42, -ZERO_BAND, ZERO_BAND, 3.4028234e38, -1e300, np.inf, -np.inf]
ODD_VALUES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-36, -1e-44, -0.5, -1, 7.0, 2.9999999999, 1e39]


def build_forest(rng, shapes, n_features, n_outputs=1, width=1, categorical=(), odd=True, **rules):
    """``shapes`` has a function for each tree, which maps (depth, is a right child) to the
    feature to split on, or to None for a leaf."""
    nodes, tree_start = [], [0]
    for shape in shapes:
        pending = [(None, "", 0)]
        while pending:
            parent, side, depth = pending.pop()
            if parent is not None:
                parent[side] = len(nodes)
            feature = shape(depth, side == "right")
            nodes.append(node := {"left": LEAF, "right": LEAF, "feature": feature or 0})
            if feature is not None:
                pending += [(node, "right", depth + 1), (node, "left", depth + 1)]
        tree_start.append(len(nodes))
    n = len(nodes)
    left, right, feature = (
        np.array([node[name] for node in nodes], np.int64) for name in ("left", "right", "feature")
    )
    cover = 10 ** rng.uniform(-3 * odd, 1, n) * (rng.random(n) >= 0.1 * odd)
    for node in reversed(np.flatnonzero(left != LEAF)):
        cover[node] = cover[left[node]] + cover[right[node]]
    is_categorical = np.isin(feature, categorical) & (left != LEAF)
    levels = rng.choice([6, 80])
    members = np.zeros((n, levels), bool)
    members[is_categorical] = rng.random((is_categorical.sum(), levels)) < 0.5
    is_odd = rng.random(n) < 0.05 * odd
    return Forest(
        n_features=n_features,
        base=rng.normal(size=n_outputs),
        tree_start=tree_start,
        tree_output=rng.integers(0, n_outputs - width + 1, len(shapes)),
        left=left,
        right=right,
        feature=feature,
        threshold=np.where(is_odd, rng.choice(ODD_THRESHOLDS, n), rng.normal(size=n).round(2)),
        missing_left=rng.random(n) < 0.5,
        zero_is_missing=(rng.random(n) < 0.2) & odd & ("missing_value" not in rules),
        is_categorical=is_categorical,
        category_start=np.append(0, members.sum(axis=1).cumsum()),
        categories=members.nonzero()[1].astype(np.int64),
        cover=cover,
        value=rng.normal(size=(n, width)),
        **rules,
    )


def random_forest(seed, n_features=6, n_trees=5, **settings):
    """Bushy, lopsided and single-leaf trees, with repeated features and zero covers."""
    rng = np.random.default_rng(seed)

    def random_shape():
        height = rng.choice([0, 1, 3, 6, 14], p=[0.1, 0.1, 0.2, 0.3, 0.3])
        chances = rng.permutation([0.95, 0.2]) if height > 6 else [0.8, 0.8]
        return lambda depth, is_right: (
            rng.integers(n_features)
            if depth < height and (depth == 0 or rng.random() < chances[int(is_right)])
            else None
        )

    n_outputs = int(rng.choice([1, 1, 3, 5]))
    defaults = {
        "n_outputs": n_outputs,
        "width": int(rng.choice([1, n_outputs])),
        "categorical": [0] * rng.integers(2),
        "float32_input": bool(rng.integers(2)),
        "truncates_negatives": bool(rng.integers(2)),
        **({"missing_value": 7.0} if rng.random() < 0.3 else {}),
    }
    shapes = [random_shape() for _ in range(n_trees)]
    return build_forest(rng, shapes, n_features, **(defaults | settings))


def chain_forest(seed, depth, n_features):
    """One path that peels off a leaf at each level. Rows above 1 follow it to the end."""
    rng = np.random.default_rng(seed)

    def shape(level, is_right):
        return level % n_features if level < depth and (is_right or level == 0) else None

    forest = build_forest(rng, [shape], n_features, odd=False)
    return changed(forest, threshold=rng.random(len(forest.left)))


def complete_forest(seed, n_trees, depth, n_features, **settings):
    rng = np.random.default_rng(seed)
    shapes = [lambda level, _: rng.integers(n_features) if level < depth else None] * n_trees
    return build_forest(rng, shapes, n_features, odd=False, **settings)


def changed(forest, **changes):
    return replace(forest, **changes)


def with_pure_leaves(forest):
    """Each leaf has one class, as in a fully grown tree."""
    return changed(forest, value=np.eye(forest.leaf_width)[forest.value.argmax(axis=1)])


def hard_rows(forest, seed, count):
    """Values on the thresholds and one step away in either precision, codes, and oddities."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(count, forest.n_features))
    for feature in forest.used_features:
        splits = (forest.feature == feature) & (forest.left != LEAF)
        on = forest.threshold[splits]
        with np.errstate(over="ignore"):
            narrow = on.astype(np.float32)
            near = [np.nextafter(x, far) for x in (on, narrow) for far in (-np.inf, np.inf)]
        halfway = (narrow.astype(float) + np.nan_to_num(near[3])) / 2
        pool = np.concatenate([on, narrow, halfway, *near])
        if forest.is_categorical[splits].any():
            pool = rng.integers(0, forest.categories.max(initial=0) + 3, 99) + rng.choice(
                [0, 0.6], 99
            )
        rows[:, feature] = np.where(
            rng.random(count) < 0.7, rng.choice(pool, count), rows[:, feature]
        )
    return np.where(rng.random(rows.shape) < 0.15, rng.choice(ODD_VALUES, rows.shape), rows)


def tables_of(program):
    return next((method for method in program.methods if method.name == "tables"), None)


def walk_of(program):
    return next((method for method in program.methods if method.name != "tables"), None)


def effects_of(forest, rows):
    ensemble = Ensemble.of(Member(forest, InputRules()))
    return Effects.of(ensemble, np.arange(forest.n_outputs), "response", as_table(rows), None)


class Run:
    """Results have the outputs on their second axis."""

    def __init__(
        self,
        forest,
        device,
        background=None,
        outputs=None,
        banzhaf=False,
        probability=False,
        tuning=AUTO,
        **others,
    ):
        presence = 0.5 if banzhaf else None
        model = Ensemble.of(Member(forest, InputRules()))
        outputs = np.arange(forest.n_outputs) if outputs is None else np.array(outputs)
        summary = None if background is None else model.used_values(as_table(background))
        request = Request(outputs, summary, presence, probability, **others)
        self.solver, self.device = make_solver(model, request, tuning), device
        self._shape, self._columns = (forest.n_features, len(outputs)), {}

    def columns(self, pairs=()):
        n_features, n_outputs = self._shape
        columns = Columns(np.arange(n_features), n_features, n_outputs, pairs)
        return self._columns.setdefault(pairs, columns)

    def values(self, rows, pairs=(), n_threads=1, most_rows=None, advance=None, **more):
        table, columns = as_table(rows), self.columns(pairs)
        result = Dense(table, columns.count)
        with (runtime := Runtime(self.device, n_threads, most_rows, advance=advance)).preparing():
            self.solver.explain(table, columns, result, start(runtime), **more)
        return result.values.reshape(len(rows), self._shape[1], -1)

    def values_and_errors(self, rows, **runtime):
        errors = np.zeros((len(rows), *self._shape[::-1]))
        return self.values(rows, by_row=ByRow(errors=errors), **runtime), errors

    def matrix(self, rows, **options):
        values = self.values(rows, "matrix", **options)
        return values.reshape(*values.shape[:2], self._shape[0], self._shape[0])

    def expected(self):
        return self.solver.expected_value(self.columns())

    def plan(self, pairs=()):
        return self.solver.plan(self.columns(pairs))

    def programs(self, pairs=()):
        return list(self.solver.planners[0].programs(self.columns(pairs)))
