"""The benchmarks' data sets and models."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

# Name: (file, columns, classes). Without the files, tables of the same shape are generated.
REAL_DATA = {
    "adult": ("adult.csv.xz", 14, 2),
    "housing": ("cal_housing.csv.xz", 8, 0),
    "covtype": ("covtype_sample.csv.xz", 54, 7),
    "letter": ("letter.csv.xz", 16, 26),
    "basehock": ("basehock.csv.xz", 4862, 2),
}


@dataclass(frozen=True)
class Case:
    data: str
    rounds: int
    depth: int
    rows: int
    interaction_rows: int = 0
    kind: str = "xgboost"


SUITE = {
    "adult-6": Case("adult", 100, 6, 1_048_576, 131_072),
    "housing-8": Case("housing", 100, 8, 131_072, 131_072),
    "covtype-8": Case("covtype", 100, 8, 10_240, 10_240),
    "adult-16": Case("adult", 200, 16, 10_240, 10_240),
    "housing-16": Case("housing", 200, 16, 10_240),
    "dense50-6": Case("generated50", 100, 6, 1_048_576, 32_768),
    "wide1000-8": Case("generated1000", 100, 8, 10_240),
    "adult-6-long": Case("adult", 1000, 6, 1_048_576),
    "housing-8-long": Case("housing", 500, 8, 524_288),
}
OTHERS = {
    "letter-6": Case("letter", 50, 6, 32_768),
    "adult-2": Case("adult", 3000, 2, 262_144),
    "basehock-6": Case("basehock", 300, 6, 8_192),
    "adult-lightgbm": Case("adult", 100, 0, 65_536, kind="lightgbm"),
    "adult-catboost": Case("adult", 300, 6, 100_000, kind="catboost"),
    "adult-catboost-text": Case("adult", 1000, 6, 100_000, kind="catboost on text"),
}
# scikit-learn's default forests, whose trees are fully grown.
FORESTS = {
    f"{data}-forest": Case(data, 100, 0, 2000, kind="forest")
    for data in ("housing", "adult", "letter")
}
# Boosters as people train them, for small first calls.
EVERYDAY = {
    "adult-5": Case("adult", 300, 5, 10_000),
    "housing-16-short": Case("housing", 100, 16, 10_000),
    "covtype-10": Case("covtype", 40, 10, 10_000),
    "letter-8": Case("letter", 20, 8, 10_000),
}
CASES = SUITE | OTHERS | FORESTS | EVERYDAY
CASES["wide1000-6"] = Case("generated1000", 100, 6, 100)
CASES["housing-forest-20"] = Case("housing", 20, 0, 2000, kind="forest")
CASES["adult-forest-20"] = Case("adult", 20, 0, 2000, kind="forest")
CASES["letter-forest-20"] = Case("letter", 20, 0, 2000, kind="forest")
CASES["covtype-6"] = Case("covtype", 100, 6, 4096)
CASES["adult-6-binary"] = Case("adult", 100, 6, 100_000, kind="logistic")
CASES["housing-6-binary"] = Case("housing", 100, 6, 100_000, kind="logistic")
CASES["letter-6-binary"] = Case("letter", 100, 6, 100_000, kind="logistic")
CASES["covtype-6-binary"] = Case("covtype", 100, 6, 100_000, kind="logistic")
CASES["dense200-6-binary"] = Case("generated200", 100, 6, 100_000, kind="logistic")
CASES["wide1000-6-binary"] = Case("generated1000", 100, 6, 100_000, kind="logistic")
CASES["dense20-6-binary"] = Case("generated20", 100, 6, 100_000, kind="logistic")


def generate(n_rows: int, n_columns: int, n_classes: int = 0) -> tuple[pd.DataFrame, np.ndarray]:
    X = np.random.default_rng(0).standard_normal((n_rows, n_columns), np.float32)
    y = (np.sin(X) + X * np.roll(X, -1, axis=1)) @ (1 / np.sqrt(np.arange(1, n_columns + 1)))
    if n_classes:
        y = pd.qcut(y, n_classes, labels=False)
    return pd.DataFrame(X).add_prefix("x"), y


@dataclass(frozen=True)
class Models:
    """Trains each case's model once, on the files in ``folder`` or on generated data."""

    folder: Path | None
    kept_in: Path | None = None
    device: str = "cpu"

    @cache  # noqa: B019 - one instance lives for the whole run
    def table(self, name: str) -> tuple[Any, np.ndarray]:
        if name not in REAL_DATA:
            return generate(50_000, int(name.removeprefix("generated")))
        file, n_columns, n_classes = REAL_DATA[name]
        if self.folder is None:
            X, y = generate(2_000 if name == "basehock" else 20_000, n_columns, n_classes)
            return X.where(X > 2.2, 0) if name == "basehock" else X, y
        table = pd.read_csv(self.folder / file)
        text = table.select_dtypes(exclude="number").columns
        table = table.astype(dict.fromkeys(text, "category"))
        return table.drop(columns="target"), table["target"].to_numpy()

    @cache  # noqa: B019
    def features(self, name: str) -> Any:
        case = CASES[name]
        X = self.table(case.data)[0]
        if case.data == "basehock":
            return sparse.csr_matrix(X.to_numpy(np.float32))
        if case.kind == "lightgbm":
            return X
        if case.kind == "catboost on text":
            text = X.select_dtypes("category")
            return X.assign(**{name: text[name].astype(object).fillna("?") for name in text})
        coded = {c: X[c].cat.codes.where(X[c].notna()) for c in X.select_dtypes("category")}
        return np.ascontiguousarray(X.assign(**coded).to_numpy(np.float32))

    def rows(self, name: str, count: int, seed: int = 0) -> Any:
        X = self.features(name)
        chosen = np.random.default_rng(seed).integers(X.shape[0], size=count)
        return X.iloc[chosen] if isinstance(X, pd.DataFrame) else X[chosen]

    @cache  # noqa: B019
    def model(self, name: str) -> Any:
        if self.kept_in is None:
            return self._train(name)
        path = self.kept_in / f"{name}-{'real' if self.folder else 'generated'}.pkl"
        if not path.exists():
            self.kept_in.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(self._train(name)))
        return pickle.loads(path.read_bytes())

    def _train(self, name: str) -> Any:
        case = CASES[name]
        X, y = self.features(name), self.table(case.data)[1]
        n_classes = REAL_DATA.get(case.data, ("", 0, 0))[2]
        if case.kind == "lightgbm":
            import lightgbm

            return lightgbm.LGBMClassifier(verbose=-1, random_state=0).fit(X, y).booster_
        if case.kind.startswith("catboost"):
            import catboost

            quiet = {"verbose": 0, "allow_writing_files": False}
            text = [] if isinstance(X, np.ndarray) else list(X.select_dtypes(exclude="number"))
            model = catboost.CatBoostClassifier(case.rounds, depth=case.depth, **quiet)
            return model.fit(X, y, cat_features=text)
        if case.kind == "forest":
            from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

            kind = RandomForestClassifier if n_classes else RandomForestRegressor
            return kind(case.rounds, n_jobs=-1, random_state=0).fit(X, y)
        import xgboost

        params = {"max_depth": case.depth, "eta": 0.01 if case.depth == 16 else 0.05}
        if case.kind == "logistic":
            params["objective"], y = "binary:logistic", y > np.median(y)
        elif n_classes > 2:
            params |= {"objective": "multi:softprob", "num_class": n_classes}
        if case.data == "generated1000":  # the only one that trains much faster on a GPU
            params["device"] = self.device
        return xgboost.train(params, xgboost.DMatrix(X, y), case.rounds)
