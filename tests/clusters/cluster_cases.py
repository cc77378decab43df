"""Tables and fitted transformers that the Dask and the Spark tests share."""

import json
import os
import re
import uuid
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import StackingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from skshap_gpu import ShapTransformer, WeightedSum

N_ROWS = 240
SMALL = {"n_estimators": 6, "num_leaves": 8, "min_child_samples": 3, "n_jobs": 1, "verbose": -1}


def numbers(dtype="float64"):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(N_ROWS, 4)).astype(dtype), columns=list("abcd"))
    y = X.a + X.b * X.c + X.d
    X.loc[::7, "b"] = np.nan
    return X, y.to_numpy()


def mixed():
    """Gaps come only in the first rows, so partitions differ in the types that they suggest."""
    rng = np.random.default_rng(1)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=N_ROWS).astype("float32"),
            "count": pd.array(rng.integers(0, 9, N_ROWS), "Int16"),
            "flag": pd.array(rng.random(N_ROWS) < 0.5, "boolean"),
            "colour": pd.Categorical(rng.choice(["red", "green", "blue"], N_ROWS)),
            "town": rng.choice(["Oslo", "Lima", "Pune", "Kyiv"], N_ROWS),
        }
    )
    y = X["size"] + X["count"] / 4 + X.flag + 2 * (X.colour == "red") + 2 * (X.town == "Lima")
    for place in range(X.shape[1]):
        X.iloc[place:40:6, place] = None
    return X, y.to_numpy(float)


def regressor(X, y, kind=ShapTransformer, **params):
    return kind(LGBMRegressor(**SMALL), **{"device": "cpu", **params}).fit(X, y)


def _float32():
    X, y = numbers("float32")
    return regressor(X, y, interactions=True, include_bias=True), X


def _classes():
    X, y = numbers()
    t = ShapTransformer(LGBMClassifier(**SMALL), background=10, device="cpu", random_state=0)
    return t.fit(X, np.array(["low", "mid", "high"])[np.digitize(y, [-1, 1])]), X


def _labels():
    X, y = mixed()
    t = ShapTransformer(device="cpu").set_params(estimator__n_estimators=20, estimator__n_jobs=1)
    return t.fit(X, y), X


def _pipeline():
    X, y = mixed()
    X = X[["size", "count", "town"]].fillna({"town": "none"})
    steps = make_column_transformer(
        (OneHotEncoder(), ["town"]),
        (FunctionTransformer(lambda rows: 2 * rows.astype(float)), ["size", "count"]),
    )
    return ShapTransformer(make_pipeline(steps, LGBMRegressor(**SMALL)), device="cpu").fit(X, y), X


def _gaps(marker):
    """The steps learn the gap as a label of its own, by the marker that it had in training."""
    X, y = mixed()
    towns = X.town.to_numpy(object, na_value=marker)
    X = X[["size"]].assign(town=pd.Series(towns, dtype=object))
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    steps = make_column_transformer((encoder, ["town"]), remainder="passthrough")
    model = make_pipeline(steps, LGBMRegressor(**SMALL)).fit(X, y + 20 * X.town.isna())
    return ShapTransformer(model, device="cpu").fit(X), X


def _calibrated(**options):
    X, y = numbers()
    model = CalibratedClassifierCV(LGBMClassifier(**SMALL), cv=2)
    t = ShapTransformer(model, background=200, model_output="probability", device="cpu", **options)
    return t.fit(X, y > 0), X


def _response():
    X, y = numbers()
    model = TransformedTargetRegressor(
        LGBMRegressor(**SMALL), func=np.arcsinh, inverse_func=np.sinh
    )
    return ShapTransformer(model, background=20, model_output="response", device="cpu").fit(X, y), X


def _exact():
    return _calibrated(link_method="exact", feature_groups={"bc": ["b", "c"]}, group_method="joint")


def _stack():
    X, y = numbers()
    members = [("boosted", LGBMClassifier(**SMALL)), ("tree", DecisionTreeClassifier(max_depth=3))]
    model = StackingClassifier(members, cv=2).fit(X, y > 0)
    return ShapTransformer(model, background=20, device="cpu").fit(X), X


def _weighted_sum():
    X, y = numbers()
    models = [LGBMRegressor(**SMALL).fit(X[list(names)], y) for names in ("abc", "db")]
    return ShapTransformer(WeightedSum(models, [1, -1]), device="cpu").fit(X), X


def _onnx():
    from onnx_helpers import model_of, newer_trees  # which skips the test without onnx

    X = (2 * numbers()[0]).round() / 2
    return ShapTransformer(model_of([newer_trees()]), background=X[:10], device="cpu").fit(X), X


def _stored_names():
    X, y = numbers()
    X = X.set_axis(["a", "b c", "d_e", "f"], axis=1)
    return ShapTransformer(LGBMRegressor(**SMALL).fit(X, y).booster_, device="cpu").fit(), X


CASES = {"calibrated": _calibrated, "exact": _exact, "response": _response}
CASES |= {"None for gaps": lambda: _gaps(None), "NaN for gaps": lambda: _gaps(np.nan)}
CASES |= {"float32": _float32, "classes": _classes, "labels": _labels, "pipeline": _pipeline}
CASES |= {
    "sampled": lambda: _calibrated(link_method="sample", tol=0.2),
    "onnx": _onnx,
    "stored names": _stored_names,
    "stack": _stack,
    "weighted sum": _weighted_sum,
}


@cache
def case(name):
    return CASES[name]()


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def spy(folder):
    """A transformer class that notes each call with rows in ``folder``, from any process."""

    # Defined here so that it is pickled by value: workers cannot import the tests.
    class Spy(ShapTransformer):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.copy_id = uuid.uuid4().hex

        def transform(self, X):
            if len(X):
                call = {"pid": os.getpid(), "copy": self.copy_id}
                call |= {"n_jobs": self.n_jobs, "device": self.device}
                (folder / f"{uuid.uuid4().hex}.json").write_text(json.dumps(call))
            return super().transform(X)

    return Spy


def calls(folder):
    return pd.DataFrame([json.loads(path.read_text()) for path in folder.glob("*.json")])


def listening_hosts(pids):
    sockets = [socket for pid in pids for socket in psutil.Process(pid).net_connections()]
    return {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == psutil.CONN_LISTEN}


def run_recipe(heading, folder):
    """Runs the code under a heading of docs/scale.md on files in ``folder``, and checks it."""
    X, y = mixed()
    table = X.assign(id=np.arange(N_ROWS), target=y)
    (folder / "rows").mkdir()
    for start in range(0, N_ROWS, 80):
        table[start : start + 80].to_parquet(folder / "rows" / f"{start}.parquet", index=False)
    page = (Path(__file__).parents[2] / "docs" / "scale.md").read_text()
    code = re.search(rf"^## {heading}\n.*?```python\n(.*?)```", page, re.S | re.M)[1]
    names = {}
    exec(code.replace('"data/', f'"{folder.as_posix()}/'), names)

    t, written = names["t"], pd.read_parquet(folder / "values").sort_values("id")
    assert written.id.tolist() == list(range(N_ROWS))
    assert_same_bits(written[t.get_feature_names_out()], t.transform(X))
