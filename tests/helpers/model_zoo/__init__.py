"""Tiny fitted models, each with a trait that a reader could get wrong.

``CASES[name]()`` gives ``(model, X, raw_margin)``: rows as a user would pass them, and the
library's own raw output for them as float64 (rows, outputs). It may call ``pytest.skip``.
"""

from model_zoo._catboost import cat_case, cat_model
from model_zoo._common import (
    ACCENTED,
    CASES,
    TOWNS,
    needs,
    numbers,
    thirds,
    towns,
    version_of,
    with_cells,
)
from model_zoo._lightgbm import lgb_model
from model_zoo._sklearn import skl_forest
from model_zoo._xgboost import xgb_model, xgb_stopped_early

__all__ = [
    "ACCENTED",
    "CASES",
    "TOWNS",
    "cat_case",
    "cat_model",
    "lgb_model",
    "needs",
    "numbers",
    "skl_forest",
    "thirds",
    "towns",
    "version_of",
    "with_cells",
    "xgb_model",
    "xgb_stopped_early",
]
