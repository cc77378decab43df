"""Notices that a user's model has changed since its trees were read.

The checks are quick enough to run at every call.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from skshap_gpu._models._ensemble import FittedModel
from skshap_gpu._models._probe_rows import rows_on_splits
from skshap_gpu._models._readers import library_of, supported_library
from skshap_gpu._models._unwrap import is_stack, layers, listed_models, unwrap
from skshap_gpu._models._wrappers._final_estimators import linear_map
from skshap_gpu._models._wrappers._kinds import wrapper_of

# These libraries change a model in place, in memory that Python cannot see.
BOOSTERS = ("xgboost", "lightgbm", "catboost")
_LEAST_PROBE_ROWS, _MOST_PROBE_CELLS = 8, 2**16
_SAMPLED_TREES, _SAMPLED_NODES = 4, 256


class Watch:
    """Remembers the state of a model, to tell later whether the model was trained or edited.

    Training either replaces an object's attributes or changes what its booster predicts.
    """

    def __init__(self, model: Any, reading: FittedModel | None = None) -> None:
        """Without a ``reading``, boosters are not asked to predict."""
        self._probes = [] if reading is None else list(map(_Probe, _boosters(reading)))
        self._objects = list(_objects(model))
        self._rounds = list(map(_count_rounds, self._objects))
        self._attributes, self._contents = self._look()

    def has_changed(self, n_rows: int | None = None) -> bool:
        """Returns whether some booster now has other rounds or other predictions.

        About ``n_rows`` probe rows are predicted, so that a call for a few rows stays quick.
        """
        n_rows = None if n_rows is None else max(n_rows, _LEAST_PROBE_ROWS)
        has_same_rounds = list(map(_count_rounds, self._objects)) == self._rounds
        return not (has_same_rounds and all(probe.holds(n_rows) for probe in self._probes))

    def may_have_changed(self) -> bool:
        """Returns whether some attribute was replaced or written to.

        That proves no change, since repeating the same training or setting ``n_jobs`` does it too.
        """
        attributes, contents = self._look()
        is_same = len(attributes) == len(self._attributes) and contents == self._contents
        return not (is_same and all(map(operator.is_, attributes, self._attributes)))

    def doubt(self) -> None:
        """Makes ``may_have_changed`` true, for a model that may have changed before the watch."""
        self._contents = []

    def _look(self) -> tuple[list[Any], list[Any]]:
        attributes = [
            value for each in self._objects for value in getattr(each, "__dict__", {}).values()
        ]
        lengths = [len(value) for value in attributes if type(value) is list]
        return attributes, [lengths, *map(_contents, self._objects)]


class _Probe:
    """Detects a change in one booster, by repeating its predictions for rows on its splits."""

    def __init__(self, reading: FittedModel) -> None:
        member = reading.as_read
        assert member is not None
        self._model, self._member = reading.estimator, member
        library = supported_library(self._model)
        self._predict_raw: Any = library.predict_raw
        n_rows = max(1, _MOST_PROBE_CELLS // member.n_features)
        codes = next(rows_on_splits(member))[:n_rows, : member.n_features].copy()
        self._rows = library.from_codes(member, codes)
        self._expected = self._predict(None)

    def _predict(self, n_rows: int | None) -> Any:
        rows = self._rows[:n_rows]
        return np.reshape(self._predict_raw(self._model, self._member, rows), (len(rows), -1))

    def holds(self, n_rows: int | None) -> bool:
        try:
            return np.array_equal(self._predict(n_rows), self._expected[:n_rows])
        except Exception:  # a model that was trained again may not even take the same rows
            return False


def _package(model: Any) -> str | None:
    return None if (library := library_of(model)) is None else library.package


def _boosters(reading: FittedModel) -> Iterator[FittedModel]:
    if reading.is_saved:  # so the user has no object to change
        return
    if reading.as_read is not None and _package(reading.estimator) in BOOSTERS:
        yield reading
    for part in reading.parts:
        yield from _boosters(part)


def _objects(estimator: Any) -> Iterator[Any]:
    """Yields everything in a model that can be trained by itself."""
    steps, model = unwrap(estimator)
    yield from layers(estimator)
    for _, step in steps:
        yield from layers(step)
    if (wrapper := wrapper_of(model)) is not None:
        for member in listed_models(model) or wrapper.blend(model).members:
            yield from _objects(member)


def _count_rounds(model: Any) -> int | None:
    booster = getattr(model, "__dict__", {}).get("_Booster", model)
    for method in ("num_boosted_rounds", "current_iteration"):
        if hasattr(type(booster), method):
            return getattr(booster, method)()
    return None


def _contents(model: Any) -> Any:
    """Returns a fingerprint of the data that can be edited without replacing an attribute."""
    if listed := listed_models(model):
        return list(map(id, listed)), list(getattr(model, "weights", ()))
    if is_stack(model):
        return [np.ravel(each).tolist() for each in linear_map(model.final_estimator_)]
    if isinstance(model, dict):
        arrays = (cells for tree in model["trees"] for cells in tree.values())
        options = [item for item in model.items() if item[0] != "trees"]
        return repr(options), hash(tuple(np.asarray(cells).tobytes() for cells in arrays))
    members = getattr(model, "__dict__", {}).get("estimators_", [model])
    members = members.ravel() if isinstance(members, np.ndarray) else members
    trees = [each.tree_ for each in members[:_SAMPLED_TREES] if hasattr(each, "tree_")]
    return [
        nodes[:: 1 + len(nodes) // _SAMPLED_NODES].tobytes()
        for tree in trees
        for nodes in (tree.value, tree.threshold)
    ]
