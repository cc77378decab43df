"""A ``TreeExplainer`` as it is pickled: plain values and a transformer, under a format number.

To change the format, raise ``FORMAT``, upgrade older states in ``from_state``, and add a pickle
to tests/pickles.
"""

from __future__ import annotations

from typing import Any

from skshap_gpu._shap._transformers import Transformers
from skshap_gpu._sklearn._pickles import without_spark

FORMAT = 1

# The format's keys. An attribute that is renamed must go on being stored under its key here.
_TRANSFORMERS = ("model", "background", "weights", "model_output", "usual")


def to_state(attributes: dict[str, Any]) -> dict[str, Any]:
    stored = {name: getattr(attributes["_transformers"], name) for name in _TRANSFORMERS}
    stored["model"] = without_spark(stored["model"])
    state = attributes | {"_format": FORMAT, "_transformers": stored}
    if callable(state["expected_value"]):  # a method, whose private name stays out
        state["expected_value"] = None
    return state


def from_state(state: dict[str, Any]) -> dict[str, Any]:
    attributes = dict(state)
    number, stored = attributes.pop("_format", None), attributes.get("_transformers")
    if isinstance(number, int) and number > FORMAT:
        raise ValueError(
            f"This TreeExplainer was pickled in format {number}, but this release of skshap_gpu "
            f"reads formats up to {FORMAT}. Upgrade skshap_gpu."
        )
    if number != FORMAT or not isinstance(stored, dict) or stored.keys() != set(_TRANSFORMERS):
        raise ValueError("This TreeExplainer pickle is damaged, so make the explainer again.")
    return attributes | {"_transformers": Transformers(**stored)}
