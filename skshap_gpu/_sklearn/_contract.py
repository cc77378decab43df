"""What scikit-learn and Python expect of an estimator: checked parameters, clones and pickles."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self, get_args

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_random_state

from skshap_gpu._common import check_choice, is_flag, is_integer, is_listing
from skshap_gpu._engines._devices import parse_device
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._checksum import with_checksums, without_checksums
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._origin import Origin
from skshap_gpu._explain._prepare import Settings
from skshap_gpu._explain._state import FORMAT, check_format, from_state, to_state, without_sessions
from skshap_gpu._machine._resources import count_threads
from skshap_gpu._models._ensemble import Units
from skshap_gpu._models._features import StoredNames
from skshap_gpu._models._unwrap import is_collection, is_path, is_trained, needs_target, paths_in
from skshap_gpu._models._wrappers._support import tree_models
from skshap_gpu._training._estimators import fresh_copy
from skshap_gpu._training._routing import make_router
from skshap_gpu._types import (
    Attribution,
    GroupMethod,
    LinkMethod,
    Task,
)

_Rule = Callable[[str, Any], None]  # takes a parameter's name and value, and raises for a bad value

_NESTED = "estimator__"
# What a transformer did before it had these parameters, where that is not their default.
_AS_IN_FIRST_FORMAT = {"link_method": "rescale", "verbose": False}
_CHECKED = ("_fitted", "background", "classes_", "expected_value_", "feature_names_in_")


def _is_text(value: Any, text: str) -> bool:
    return isinstance(value, str) and value == text


def _one_of(literal: Any) -> _Rule:
    return partial(check_choice, choices=get_args(literal))


def _must_be(allowed: str, is_allowed: Callable[[Any], bool]) -> _Rule:
    def check(name: str, value: Any) -> None:
        if not is_allowed(value):
            raise ValueError(f"{name} must be {allowed}; got {value!r}.")

    return check


def _is_count(value: Any, least: int = 1) -> bool:
    return is_integer(value) and value >= least


def _is_splits(value: Any) -> bool:
    return not isinstance(value, str) and (hasattr(value, "split") or isinstance(value, Iterable))


check_flag = _must_be("True or False", is_flag)

# These parameters take effect at each call, so they can change after fit.
RUNTIME_RULES: dict[str, _Rule] = {
    "batch_size": _must_be(
        '"auto" or a positive integer', lambda v: _is_text(v, "auto") or _is_count(v)
    ),
    "sparse_output": check_flag,
    "verbose": _must_be(
        '"auto", True or False', lambda v: _is_text(v, "auto") or is_flag(v) or _is_count(v, 0)
    ),
}
FIT_RULES: dict[str, _Rule] = {
    "task": _one_of(Task),
    "cv": _must_be(
        '"auto", None, 2 or more folds, a splitter or a list of splits',
        lambda v: v is None or _is_text(v, "auto") or _is_count(v, 2) or _is_splits(v),
    ),
    "background": _must_be(
        "None, a table with at least one row, or a positive number of rows",
        lambda v: v is None or _is_count(v) or is_listing(v) or (hasattr(v, "shape") and v.shape),
    ),
    "attribution": _one_of(Attribution),
    "model_output": _one_of(Units),
    "link_method": _one_of(LinkMethod),
    "tol": _must_be(
        "a number above 0 and at most 1, such as 0.01 for errors of 1% of a row's largest value",
        lambda v: isinstance(v, Real) and not is_flag(v) and 0 < float(v) <= 1,
    ),
    "group_method": _one_of(GroupMethod),
    "interactions": _must_be(
        "True, False, a list of pairs or a number of pairs",
        lambda v: is_flag(v) or _is_count(v, 0) or is_listing(v),
    ),
    "feature_groups": _must_be(
        'None, "input" or a mapping from names to lists of features',
        lambda v: v is None or _is_text(v, "input") or isinstance(v, Mapping),
    ),
    "include_bias": check_flag,
    "with_offset": check_flag,
    "device": _must_be("a device", lambda v: parse_device(v) is not None),
    **RUNTIME_RULES,
}
SELECTOR_RULES: dict[str, _Rule] = {
    "cv": _must_be(
        '"auto", 2 or more folds, a splitter or a list of splits',
        lambda v: _is_text(v, "auto") or _is_count(v, 2) or _is_splits(v),
    ),
    "alpha": _must_be(
        "a number above 0 and at most 1",
        lambda v: isinstance(v, Real) and 0 < float(v) <= 1,
    ),
    "max_features": _must_be("None or a positive integer", lambda v: v is None or _is_count(v)),
    **{name: FIT_RULES[name] for name in ("task", "feature_groups", "device", "verbose")},
}


def check_parameters(transformer: Any, rules: dict[str, _Rule]) -> None:
    for name, check in rules.items():
        check(name, getattr(transformer, name))


def seed_of(state: Any) -> int | None:
    if state is None:
        return None
    return int(state if is_integer(state) else check_random_state(state).randint(2**31))


def settings_of(transformer: Any) -> Settings:
    check_parameters(transformer, FIT_RULES)
    seed = seed_of(transformer.random_state)
    named = {each.name for each in fields(Settings)} & {*FIT_RULES, "outputs"}
    given = {name: getattr(transformer, name) for name in named}
    return Settings(seed=seed, **given)


def runtime_of(transformer: Any) -> Runtime:
    check_parameters(transformer, RUNTIME_RULES)
    most_rows = None if transformer.batch_size == "auto" else int(transformer.batch_size)
    n_threads = count_threads(transformer.n_jobs)
    return Runtime(transformer.device, n_threads, most_rows, transformer.verbose)


class Contract(TransformerMixin, BaseEstimator):
    """The base of the transformer and the selector, which handles parameters and clones.

    A fitted model is never changed, and ``estimator__`` parameters can tune the default model.
    """

    estimator: Any
    cv: Any
    n_jobs: int | None
    n_features_in_: int
    feature_names_in_: NDArray[np.object_]
    # A change to any of these parameters makes the fitted results stale.
    _fixed_by_fit: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed_by_fit and name in vars(self):
            self._note_change(name, getattr(self, name), value)
        super().__setattr__(name, value)

    def _note_change(self, name: str, old: Any, new: Any) -> None:
        """Keeps the value that ``fit`` saw for as long as the parameter differs from it."""
        if "n_features_in_" in vars(self):
            # Copies of this object share the dict, so it is replaced and never changed.
            fitted_with = dict(vars(self).get("_fitted_with", {}))
            if _is_same(fitted_with.setdefault(name, old), new):
                del fitted_with[name]
            self._fitted_with = fitted_with

    def _check_settings_are_fitted(self) -> None:
        if changed := vars(self).get("_fitted_with"):
            raise ValueError(
                f"{', '.join(changed)} changed after fit, so this {type(self).__name__} would "
                "still answer with the old setting. Call fit again, or restore that setting."
            )

    def _default_model_params(self) -> dict[str, Any]:
        return getattr(self, "_nested_params", {}) if self.estimator is None else {}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters, and with ``deep`` those of the estimator too."""
        deep = deep and not is_collection(self.estimator)  # a CVBooster claims every method
        nested = self._default_model_params() if deep else {}
        return super().get_params(deep) | {_NESTED + name: nested[name] for name in nested}

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``estimator__`` ones also reach the default LightGBM model."""
        estimator = params.get("estimator", self.estimator)
        nested = [name for name in params if name.startswith(_NESTED)]
        before = self.get_params() if nested and not is_trained(estimator) else None
        if nested and is_trained(estimator):
            _refuse_changes(estimator, {name: params.pop(name) for name in nested})
        elif nested and estimator is None:
            given = {name.removeprefix(_NESTED): params.pop(name) for name in nested}
            self._nested_params = self._default_model_params() | given
        super().set_params(**params)
        if before is not None:
            after = self.get_params()
            for name in nested:
                self._note_change(name, before.get(name), after.get(name))
        return self

    def get_metadata_routing(self) -> Any:
        """Return the router that takes ``fit``'s extra arguments to the model and to ``cv``."""
        return make_router(type(self).__name__, self.estimator, self.cv)

    def __sklearn_clone__(self) -> Self:
        template = copy.copy(self)
        template.estimator = None
        cloned = BaseEstimator.__sklearn_clone__(template)
        cloned.estimator = _cloned_estimator(self.estimator)
        if nested := self._default_model_params():
            cloned._nested_params = clone(nested, safe=False)
        return cloned

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.target_tags.required = needs_target(self.estimator)
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _with_defaults(self, state: dict[str, Any]) -> dict[str, Any]:
        """Returns the state with defaults for the parameters that are newer than its pickle."""
        for base in type(self).__mro__[: type(self).__mro__.index(Contract)]:
            parameters = inspect.signature(vars(base).get("__init__", lambda: None)).parameters
            defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
            state = defaults | state
        return state


class TransformerContract(Contract):
    """The base of the transformer, which copies its explainer and pickles it as plain values."""

    _explainer: Explainer
    _fixed_by_fit = (
        "estimator",
        "outputs",
        "random_state",
        *(name for name in FIT_RULES if name not in (*RUNTIME_RULES, "device", "cv")),
    )

    def __sklearn_is_fitted__(self) -> bool:
        return "_explainer" in vars(self)

    def __copy__(self) -> Self:
        # By default a copy goes through __getstate__, which works out the importances.
        copied = object.__new__(type(self))
        copied.__dict__.update(vars(self))
        return copied

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = object.__new__(type(self))
        if without_sessions(self.estimator) is not self.estimator:  # Spark models are shared
            memo |= {id(model): model for model in tree_models(self.estimator)}
        copied.__dict__.update(copy.deepcopy(vars(self), memo))
        return copied

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_format": FORMAT}
        if explainer := state.pop("_explainer", None):
            state["_fitted"] = to_state(explainer, runtime_of(self))
        for name in state.keys() & {"estimator", "estimator_"}:
            state[name] = without_sessions(state[name])
        if "feature_names_in_" in state:  # so that no pickle names the class StoredNames
            state["feature_names_in_"] = np.asarray(state["feature_names_in_"])
        return with_checksums(state, _CHECKED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = self._with_defaults(_AS_IN_FIRST_FORMAT | state)
        check_format(number := state.pop("_format", None), FORMAT, "ShapTransformer")
        state = without_checksums(state, "ShapTransformer")
        if "_fitted" in state:
            paths, names = paths_in(state["estimator"]), state.get("feature_names_in_")
            origin = Origin(state.get("estimator_"), paths, state.get("classes_"))
            stored = state.pop("_fitted")
            state["_explainer"] = from_state(stored, "ShapTransformer", number, origin, names)
            mark_stored_names(state)
        super().__setstate__(state)


def mark_stored_names(attributes: dict[str, Any]) -> None:
    """Lets a fitted transformer's names select columns that had spaces where they have "_"."""
    names = attributes.get("feature_names_in_")
    if names is not None and attributes["_explainer"].selection.features.spaces_as_underscores:
        attributes["feature_names_in_"] = names.view(StoredNames)


def _is_same(old: Any, new: Any) -> bool:
    """Compares two settings. A table or a model is the same only if it is the same object."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, dict):
        return _is_same(list(old.items()), list(new.items()))
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return isinstance(old, str | Real) and bool(old == new)


def _cloned_estimator(estimator: Any) -> Any:
    if not is_trained(estimator):
        return fresh_copy(estimator)
    if isinstance(estimator, FrozenEstimator | list | tuple) or is_path(estimator):
        return estimator
    return FrozenEstimator(estimator)


def _refuse_changes(fitted: Any, params: dict[str, Any]) -> None:
    """Raises ``ValueError`` if ``params`` would change the fitted model.

    Values that the model already has are allowed, so that ``set_params(**get_params())`` works.
    """
    current = fitted.get_params() if hasattr(type(fitted), "get_params") else {}
    for name, value in params.items():
        old = current.get(name.removeprefix(_NESTED), object())
        if old is not value and repr(old) != repr(value):
            raise ValueError(
                f"The estimator is already fitted and is never changed, so {name} cannot be set. "
                "Pass an unfitted estimator to tune it."
            )
