"""The fitted state as it is pickled: plain values and arrays under a format number.

No class of this package appears in it, so they are free to change. To change the format, raise
``FORMAT``, upgrade older states in ``from_state``, and add pickles to tests/pickles.
"""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import numpy as np

from skshap_gpu._columns import Columns
from skshap_gpu._explainer import Explainer, Model
from skshap_gpu._fitted import Fitted
from skshap_gpu._forest import Forest
from skshap_gpu._plan import Question
from skshap_gpu._rules import InputRules
from skshap_gpu._selection import Features

FORMAT = 1


def _plain(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def to_state(fitted: Fitted, n_threads: int) -> dict[str, Any]:
    model = fitted.explainer.model
    return {
        "forest": _plain(model.forest),
        "rules": _plain(model.rules),
        "steps": model.steps,
        "question": _plain(fitted.explainer.question),
        "columns": _plain(fitted.columns),
        "expected_value": fitted.expected_value,
        "features": _plain(fitted.features),
        "group_names": fitted.group_names,
        "output_labels": fitted.output_labels,
        # Worked out now, so that the sample of the user's rows stays out of the pickle.
        "importances": fitted.importances(n_threads),
    }


def check_format(number: Any) -> None:
    if not isinstance(number, int) or number < 1:
        raise ValueError("This ShapTransformer pickle is damaged: it has no format number.")
    if number > FORMAT:
        raise ValueError(
            f"This ShapTransformer was pickled in format {number}, but this release of skshap_gpu "
            f"reads formats up to {FORMAT}. Upgrade skshap_gpu."
        )


def from_state(state: dict[str, Any]) -> Fitted:
    try:
        model = Model(Forest(**state["forest"]), InputRules(**state["rules"]), state["steps"])
        fitted = Fitted(
            explainer=Explainer(model, Question(**state["question"])),
            columns=Columns(**state["columns"]),
            expected_value=state["expected_value"],
            features=Features(**state["features"]),
            group_names=state["group_names"],
            output_labels=state["output_labels"],
            known_importances=state["importances"],
        )
        _check_consistent(fitted)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"This ShapTransformer pickle is damaged, so fit the transformer again. {error!r}"
        ) from error
    return fitted


def _are_positions(values: Any, shape: tuple[int, ...], limit: int) -> bool:
    if not isinstance(values, np.ndarray) or values.shape != shape or values.dtype.kind != "i":
        return False
    return bool(((values >= 0) & (values < limit)).all())


def _check_consistent(fitted: Fitted) -> None:
    """The forest checks itself. These are the other values that end up as native indices."""
    model, question, columns = fitted.explainer.model, fitted.explainer.question, fitted.columns
    forest, background, pairs = model.forest, question.background, columns.pairs
    n_groups, n_outputs = len(fitted.group_names), len(set(question.outputs.tolist()))
    listed = np.array(pairs) if isinstance(pairs, tuple) and pairs else np.zeros((0, 2), np.int64)
    checks = {
        "outputs": _are_positions(question.outputs, (n_outputs,), forest.n_outputs)
        and columns.n_outputs == n_outputs > 0
        and isinstance(columns.n_outputs, int)
        and fitted.expected_value.shape == (n_outputs,),
        "groups": _are_positions(columns.group_of, (forest.n_features,), n_groups)
        and columns.n_groups == n_groups
        and isinstance(columns.n_groups, int),
        "pairs": (isinstance(pairs, tuple) or pairs == "all")
        and _are_positions(listed, (len(listed), 2), n_groups),
        "background": background is None
        or (
            background.dtype in (np.float32, np.float64)
            and background.shape[1:] == model.used.shape
            and len(background) > 0
        ),
        "options": all(
            isinstance(flag, bool)
            for flag in (columns.include_bias, question.banzhaf, question.probability)
        )
        and (not question.probability or (background is not None and forest.n_outputs == 1)),
    }
    for name, holds in checks.items():
        if not holds:
            raise ValueError(f"the {name} do not match the model")
