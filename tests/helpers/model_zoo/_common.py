"""The register of cases, and the data that they are trained on."""

import warnings
from functools import cache
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from threadpoolctl import threadpool_limits

CASES = {}

TOWNS = ["Oslo", "Bern", "Lima", "Kyiv", "Doha", "Apia", "Riga"]
ACCENTED = ["Århus", "Köln", "Lima", "東京", "Łódź", "Apia", "Nîmes"]


def case(build):
    @cache
    def built():
        with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
            model, X, margin = build()
        return model, X, np.array(margin, float).reshape(X.shape[0], -1)

    CASES[build.__name__] = built
    return build


def version_of(library):
    return tuple(int(part) for part in import_module(library).__version__.split(".")[:2])


def needs(library, *oldest):
    pytest.importorskip(library)
    if version_of(library) < oldest:
        pytest.skip(f"needs {library} {'.'.join(map(str, oldest))}")


# Data


def numbers(n_rows=160, seed=0):
    X = np.random.default_rng(seed).uniform(-2, 2, (n_rows, 4))
    return X, 2 * X[:, 0] - X[:, 1] * X[:, 2] + np.abs(X[:, 3])


def thirds(y):
    return np.argsort(np.argsort(y)) * 3 // len(y)


def with_cells(X, *values):
    """A copy of X in which every third cell holds the next of these values."""
    X = X.copy()
    X.flat[::3] = np.resize(values, X.flat[::3].shape)
    return X


def towns(labels=TOWNS, gaps=True):
    """A frame whose third column is categorical, with levels that are not sorted."""
    X, y = numbers(280)
    codes = np.random.default_rng(1).integers(-1 if gaps else 0, len(labels), len(y))
    frame = pd.DataFrame({"age": X[:, 0], "pay": X[:, 1], "rent": X[:, 3]})
    frame.insert(2, "town", pd.Categorical.from_codes(codes, labels))
    return frame, y + 4 * np.sin(2.0 * codes)


def with_new_town(frame):
    town = frame["town"].astype(object).mask(np.arange(len(frame)) % 5 == 0, "Atlantis")
    return frame.assign(town=town.astype("category"))


def coded(n_codes=40):
    """An array whose second column holds codes, and rows with codes that are not valid."""
    X, y = numbers(400)
    X[:, 1] = np.arange(len(y)) % n_codes
    odd = X[:80].copy()
    odd[:40, 1] = np.resize([-3, -0.5, 0.5, 33.9, n_codes, 2**24, 3e9, np.nan], 40)
    return X, y + 5 * np.cos(X[:, 1] ** 2), odd


def on_thresholds(X, splits):
    """Rows on each (feature, threshold), and next to it in float32 and in float64."""
    rows = []
    for position, (feature, threshold) in enumerate(list(splits)[:24]):
        points = [np.float64(threshold), np.float32(threshold)]
        points += [np.nextafter(p, type(p)(end)) for p in points for end in (-np.inf, np.inf)]
        rows.append(np.tile(X[position], (len(points), 1)))
        rows[-1][:, feature] = points
    return np.vstack(rows)


def mostly_zero():
    X, y = numbers()
    train = sparse.csr_matrix(np.where(np.abs(X) < 1, 0, X))
    rows = train.copy()
    rows.data[::3] = 0
    return train, y, rows
