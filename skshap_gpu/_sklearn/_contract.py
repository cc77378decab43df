"""What scikit-learn and Python expect of an estimator: parameters, clones, copies and pickles."""

from __future__ import annotations

import copy
import inspect
from typing import Any, Self

from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.frozen import FrozenEstimator

from skshap_gpu._forest import Floats
from skshap_gpu._machine._threads import count_threads
from skshap_gpu._models._files import is_path
from skshap_gpu._models._pipelines._unwrap import is_trained, needs_target
from skshap_gpu._models._wrappers._kinds import is_collection
from skshap_gpu._sklearn._fit import Fitted
from skshap_gpu._sklearn._parameters import RUNTIME_RULES, check_parameters
from skshap_gpu._sklearn._pickles import FORMAT, check_format, from_state, to_state, without_spark
from skshap_gpu._sklearn._training._copies import fresh_copy
from skshap_gpu._sklearn._training._routing import make_router

_NESTED = "estimator__"


class TransformerContract(TransformerMixin, BaseEstimator):
    """For a transformer that never changes a fitted model, and has a default one to tune."""

    estimator: Any
    cv: Any
    n_jobs: int | None
    _fitted: Fitted
    # What TreeExplainer may set, which are no parameters: a weight for each row of the background,
    # and whether the model is an object of the user's, whose own prediction links must reproduce.
    _background_weights: Floats | None = None
    _checks_predictions: bool = True

    def _count_threads(self) -> int:
        check_parameters(self, RUNTIME_RULES)
        return count_threads(self.n_jobs)

    def _default_model_params(self) -> dict[str, Any]:
        return getattr(self, "_nested_params", {}) if self.estimator is None else {}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters, and with ``deep`` those of the estimator too."""
        deep = deep and not is_collection(self.estimator)  # a CVBooster claims to have some
        nested = self._default_model_params() if deep else {}
        return super().get_params(deep) | {_NESTED + name: nested[name] for name in nested}

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``estimator__`` ones also reach the default LightGBM model."""
        estimator = params.get("estimator", self.estimator)
        nested = [name for name in params if name.startswith(_NESTED)]
        if nested and is_trained(estimator):
            _refuse_changes(estimator, {name: params.pop(name) for name in nested})
        elif nested and estimator is None:
            given = {name.removeprefix(_NESTED): params.pop(name) for name in nested}
            self._nested_params = self._default_model_params() | given
        return super().set_params(**params)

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

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.target_tags.required = needs_target(self.estimator)
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __copy__(self) -> Self:
        # By default a copy goes through __getstate__, which works out the importances.
        copied = object.__new__(type(self))
        copied.__dict__.update(vars(self))
        return copied

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = object.__new__(type(self))
        copied.__dict__.update(copy.deepcopy(vars(self), memo))
        return copied

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_format": FORMAT}
        if "_fitted" in state:
            state["_fitted"] = to_state(self._fitted, self._count_threads())
        for name in state.keys() & {"estimator", "estimator_"}:
            state[name] = without_spark(state[name])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle lacks the parameters that were added after it was made.
        for base in type(self).__mro__[: type(self).__mro__.index(TransformerContract)]:
            parameters = inspect.signature(vars(base).get("__init__", lambda: None)).parameters
            defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
            state = defaults | state
        check_format(number := state.pop("_format", None))
        if "_fitted" in state:
            state["_fitted"] = from_state(state["_fitted"], number, state.get("feature_names_in_"))
        super().__setstate__(state)


def _cloned_estimator(estimator: Any) -> Any:
    if not is_trained(estimator):
        return fresh_copy(estimator)
    if isinstance(estimator, FrozenEstimator | list | tuple) or is_path(estimator):
        return estimator
    return FrozenEstimator(estimator)


def _refuse_changes(fitted: Any, params: dict[str, Any]) -> None:
    """Values that it already has pass, so that ``set_params(**get_params())`` works."""
    current = fitted.get_params() if hasattr(type(fitted), "get_params") else {}
    for name, value in params.items():
        old = current.get(name.removeprefix(_NESTED), object())
        if old is not value and repr(old) != repr(value):
            raise ValueError(
                f"The estimator is already fitted and is never changed, so {name} cannot be set. "
                "Pass an unfitted estimator to tune it."
            )
