"""Shapley values from nothing but a model's own predictions."""

from itertools import chain, compress, product
from math import comb

import numpy as np
import pandas as pd


def shapley(predict, rows, background, groups=None, banzhaf=False):
    """Of two frames, as (rows, features or groups of their names, outputs)."""
    groups = groups or [[name] for name in rows]
    n, size, width = len(rows), len(background), len(groups)
    own = rows.iloc[np.repeat(range(n), size)].reset_index(drop=True)
    other = background.iloc[np.tile(range(size), n)].reset_index(drop=True)
    coalitions = np.array(list(product([False, True], repeat=width)))
    unknown = (chain(*compress(groups, ~c)) for c in coalitions)
    mixed = [own.assign(**{name: other[name] for name in names}) for names in unknown]
    outputs = np.asarray(predict(pd.concat(mixed, ignore_index=True)), float)
    worths = outputs.reshape(len(coalitions), n, size, -1).mean(axis=2)
    weights = [
        [(1 if known else -1) / (width * comb(width - 1, c.sum() - known)) for known in c]
        for c in coalitions
    ]
    if banzhaf:
        weights = np.where(coalitions, 2, -2) / len(coalitions)
    return np.einsum("cf,cro->rfo", weights, worths)
