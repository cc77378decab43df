"""The fitted state as it is pickled: plain values and arrays under a format number.

No class of this package appears in it, so they are free to change. To change the format, raise
``FORMAT``, upgrade older states in ``from_state``, and add pickles to tests/pickles.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._importances import Importances
from skshap_gpu._explain._request import Request
from skshap_gpu._explain._selection import Selection
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._features import Features
from skshap_gpu._models._pipelines._unwrap import thaw
from skshap_gpu._models._readers import library_of
from skshap_gpu._models._state import (
    are_positions,
    ensemble_from_state,
    ensemble_to_state,
    fetch,
    store,
)
from skshap_gpu._sklearn._fit import Fitted

FORMAT = 2

# The format's keys. An attribute that is renamed must go on being stored under its key here.
_REQUEST = ("outputs", "background", "banzhaf", "is_linked", "weights", "has_offset")
_COLUMNS = ("group_of", "n_groups", "n_outputs", "pairs", "include_bias")
_FEATURES = (
    "input_names",
    "names",
    "sources",
    "why_no_sources",
    "input_header",
    "spaces_as_underscores",
)


def to_state(fitted: Fitted, n_threads: int) -> dict[str, Any]:
    explainer, selection = fitted.explainer, fitted.selection
    request = explainer.request
    return ensemble_to_state(explainer.ensemble) | {
        "question": store(request, _REQUEST),
        "columns": store(selection.columns, _COLUMNS),
        "expected_value": explainer.expected_value(selection.columns, n_threads),
        "features": store(selection.features, _FEATURES),
        "group_names": selection.group_names,
        "output_labels": selection.output_labels,
        # Worked out now, so that the sample of the user's rows stays out of the pickle.
        "importances": fitted.importances.get(explainer, selection.features, n_threads),
    }


def without_spark(estimator: Any) -> Any:
    """A Spark model lives in its session, so a pickle has only its trees and its name."""
    model = thaw(estimator)
    if isinstance(model, list | tuple) and any(library_of(m) == "pyspark" for m in model):
        return list(map(without_spark, model))
    return (
        f"<{type(model).__name__}, left in Spark>" if library_of(model) == "pyspark" else estimator
    )


def check_format(number: Any) -> None:
    if not isinstance(number, int) or number < 1:
        raise ValueError("This ShapTransformer pickle is damaged: it has no format number.")
    if number > FORMAT:
        raise ValueError(
            f"This ShapTransformer was pickled in format {number}, but this release of skshap_gpu "
            f"reads formats up to {FORMAT}. Upgrade skshap_gpu."
        )


def _from_format_1(state: dict[str, Any], feature_names_in: Any) -> dict[str, Any]:
    rules = dict(state["rules"])
    once = {"array", "list"} if rules.pop("integer_arrays_as_float32") else set()
    if state["forest"]["float32_input"]:
        once = {"array", "columns"}  # as all three of the float32 libraries do
    header = None if feature_names_in is None else tuple(feature_names_in)
    rules |= {
        "integers_as_float32": frozenset(once),
        "header": header if state["steps"] is None else None,
        "hash_codes": {},  # CatBoost's were not kept, and its closed columns still refuse safely
    }
    question = state["question"]
    no_stages = {"link_stages": None, "link_ends_in_probability": False}
    return state | {
        "rules": rules,
        "features": state["features"] | {"input_header": header, "spaces_as_underscores": False},
        "forest": state["forest"] | {"players": None} | no_stages,
        "question": question
        | {"is_linked": question["probability"], "weights": None, "has_offset": False},
        "statistics": None,
        "ensemble": None,
        "steps": copy.deepcopy(state["steps"]),  # they were shared with a trained estimator_
    }


def from_state(state: dict[str, Any], number: int, feature_names_in: Any) -> Fitted:
    try:
        if number == 1:
            state = _from_format_1(state, feature_names_in)
        ensemble = ensemble_from_state(state)
        request = Request(**fetch(state["question"], _REQUEST))
        selection = Selection(
            Columns(**fetch(state["columns"], _COLUMNS)),
            Features(**fetch(state["features"], _FEATURES)),
            state["group_names"],
            state["output_labels"],
        )
        explainer = Explainer(ensemble, request, state["expected_value"])
        fitted = Fitted(explainer, selection, Importances(known=state["importances"]))
        _check_consistent(fitted, state["expected_value"])
    except (AssertionError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"This ShapTransformer pickle is damaged, so fit the transformer again. {error!r}"
        ) from error
    return fitted


def _check_consistent(fitted: Fitted, expected: Any) -> None:
    """The ensemble has been checked. These are the other values that end up as native indices."""
    ensemble, request = fitted.explainer.ensemble, fitted.explainer.request
    columns, group_names = fitted.selection.columns, fitted.selection.group_names
    background, pairs = request.background, columns.pairs
    n_groups, n_outputs = len(group_names), len(set(request.outputs.tolist()))
    listed = np.array(pairs) if isinstance(pairs, tuple) and pairs else np.zeros((0, 2), np.int64)
    flags = columns.include_bias, request.banzhaf, request.is_linked, request.has_offset
    checks = {
        "outputs": are_positions(request.outputs, (n_outputs,), ensemble.n_outputs)
        and columns.n_outputs == n_outputs > 0
        and isinstance(columns.n_outputs, int)
        and expected.shape == (n_outputs,),
        "groups": are_positions(columns.group_of, (ensemble.n_features,), n_groups)
        and columns.n_groups == n_groups
        and isinstance(columns.n_groups, int),
        "pairs": (isinstance(pairs, tuple) or pairs == "all")
        and are_positions(listed, (len(listed), 2), n_groups),
        "background": background is None
        or (
            background.dtype in (np.float32, np.float64)
            and background.shape[1:] == (ensemble.n_used,)
            and len(background) > 0
            and (request.weights is None or request.weights.shape == background.shape[:1])
        ),
        "options": all(isinstance(flag, bool) for flag in flags)
        and not (request.is_linked and background is None),
    }
    for name, holds in checks.items():
        if not holds:
            raise ValueError(f"the {name} do not match the model")
