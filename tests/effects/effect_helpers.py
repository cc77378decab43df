"""What the tests of effects share."""

from itertools import product

import numpy as np
import pandas as pd
from sklearn.preprocessing import FunctionTransformer


def one_to_one(function):
    return FunctionTransformer(function, feature_names_out="one-to-one")


def curves(predict, rows, names, grid_values):
    """(outputs, rows, *axes)"""

    def column(name, value):
        dtype = None if rows[name].dtype.kind in "if" else rows[name].dtype
        return pd.Series([value] * len(rows), rows.index, dtype)

    points = (dict(zip(names, point, strict=True)) for point in product(*grid_values))
    varied = [rows.assign(**{name: column(name, at[name]) for name in names}) for at in points]
    found = np.reshape(predict(pd.concat(varied)), (*map(len, grid_values), len(rows), -1))
    return np.moveaxis(found, (-1, -2), (0, 1))
