"""pyod's isolation forest, which wraps an isolation forest of scikit-learn."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from skshap_gpu._models._ensemble import Member
from skshap_gpu._models._readers import _scikit_learn as sklearn
from skshap_gpu._models._readers._library import LabelSource, Library


def read(model: Any, table: LabelSource) -> Member:
    member = sklearn.read(model.detector_, table)
    # pyod refuses NaN and infinity before scikit-learn sees them.
    return replace(member, rules=replace(member.rules, accepts_nan=False, accepts_inf=False))


PYOD = Library(
    package="pyod",
    title="pyod",
    classes=("IForest",),
    is_fitted=lambda model: hasattr(model, "detector_"),
    columns=lambda model: sklearn.columns(model.detector_),
    read=read,
    predict_raw=lambda model, member, rows: sklearn.predict_raw(model.detector_, member, rows),
)
