"""The values that the transformer's parameters may take, and what they come to for one fit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from sklearn.utils import check_random_state

from skshap_gpu._basics._options import is_flag, is_integer, is_listing
from skshap_gpu._engines._devices import parse_device
from skshap_gpu._machine._threads import count_threads

_Rule = tuple[str, Callable[[Any], bool]]


def _is_text(value: Any, *choices: str) -> bool:
    return isinstance(value, str) and value in choices


def _one_of(*choices: str) -> _Rule:
    return " or ".join(f'"{c}"' for c in choices), lambda value: _is_text(value, *choices)


def _is_count(value: Any, least: int = 1) -> bool:
    return is_integer(value) and value >= least


def _is_splits(value: Any) -> bool:
    return not isinstance(value, str) and (hasattr(value, "split") or isinstance(value, Iterable))


# These take effect at each call, so they can change after fit.
RUNTIME_RULES: dict[str, _Rule] = {
    "n_jobs": ("None or a non-zero integer", lambda v: v is None or (is_integer(v) and v != 0)),
    "batch_size": ('"auto" or a positive integer', lambda v: _is_text(v, "auto") or _is_count(v)),
    "sparse_output": ("True or False", is_flag),
    "verbose": ("True or False", lambda v: is_flag(v) or _is_count(v, 0)),
}
FIT_RULES: dict[str, _Rule] = {
    "task": _one_of("auto", "classification", "regression"),
    "cv": (
        "None, 2 or more folds, a splitter or a list of splits",
        lambda v: v is None or _is_count(v, 2) or _is_splits(v),
    ),
    "background": (
        "None, a table with at least one row, or a positive number of rows",
        lambda v: v is None or _is_count(v) or is_listing(v) or (hasattr(v, "shape") and v.shape),
    ),
    "attribution": _one_of("shapley", "banzhaf"),
    "model_output": _one_of("raw", "probability", "response"),
    "interactions": (
        "True, False, a list of pairs or a number of pairs",
        lambda v: is_flag(v) or _is_count(v, 0) or is_listing(v),
    ),
    "feature_groups": (
        'None, "input" or a mapping from names to lists of features',
        lambda v: v is None or _is_text(v, "input") or isinstance(v, Mapping),
    ),
    "include_bias": ("True or False", is_flag),
    "with_offset": ("True or False", is_flag),
    "device": ("a device", lambda v: parse_device(v) is not None),
    **RUNTIME_RULES,
}


def check_parameters(transformer: Any, rules: dict[str, _Rule]) -> None:
    for name, (allowed, is_allowed) in rules.items():
        if not is_allowed(value := getattr(transformer, name)):
            raise ValueError(f"{name} must be {allowed}; got {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    estimator: Any
    default_model_params: dict[str, Any]
    task: str
    cv: Any
    background: Any
    attribution: str
    background_weights: Any  # None, or one for each row of a table, with a sum of 1
    model_output: Literal["raw", "probability", "response"]
    checks_predictions: bool
    interactions: Any
    feature_groups: Any
    outputs: Any
    include_bias: bool
    with_offset: bool
    n_threads: int
    seed: int | None


def settle(transformer: Any, default_model_params: dict[str, Any]) -> Settings:
    check_parameters(transformer, FIT_RULES)
    seed = transformer.random_state
    if seed is not None:
        seed = int(seed if is_integer(seed) else check_random_state(seed).randint(2**31))
    resolved: dict[str, Any] = {
        "default_model_params": default_model_params,
        "background_weights": transformer._background_weights,
        "checks_predictions": transformer._checks_predictions,
        "n_threads": count_threads(transformer.n_jobs),
        "seed": seed,
    }
    given = (field.name for field in fields(Settings) if field.name not in resolved)
    return Settings(**resolved | {name: getattr(transformer, name) for name in given})
