"""The explainer that shap makes under ``accelerate_shap``. It keeps shap's conventions where
``TreeExplainer`` has others, and hands to shap whatever that would refuse or ignore."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import shap

from skshap_gpu._common import class_names, is_integer, warn
from skshap_gpu._shap._rows import has_offset
from skshap_gpu._shap._tree_explainer import TreeExplainer

SHAPS_INIT = shap.TreeExplainer.__init__

_REFUSALS = (TypeError, ValueError)
_BOOSTERS = ("xgboost", "lightgbm", "catboost")  # to which shap leaves path-dependent values
# shap explains the outcome of each group, where their predict gives the differences.
_BY_OUTCOME = {"causalml.CausalRandomForestRegressor", "causalml.CausalTreeRegressor"}
_OF_SHAPS_ALONE = ("data_missing", "link", "linearize_link", "masker", "output_names")
_NO_LIMIT_OF_OURS = 0  # so that our next call sets expected_value again


class AcceleratedTreeExplainer(TreeExplainer, shap.TreeExplainer):
    """A ``shap.TreeExplainer`` that gets its values from skshap_gpu."""

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(model, AcceleratedTreeExplainer):  # as shap.Explainer.load builds it
            self.__dict__.update(model.__dict__)
            return
        refusal = None
        try:
            self.__dict__.clear()  # of what shap.Explainer has set
            if self._start(model, *args, **kwargs):
                return
        except _REFUSALS as error:
            refusal = error
        self.__dict__.clear()
        self.__class__ = shap.TreeExplainer
        _by_shap(lambda: SHAPS_INIT(self, model, *args, **kwargs), refusal)

    def _start(
        self,
        model: Any,
        data: Any = None,
        model_output: Any = "raw",
        feature_perturbation: str = "auto",
        feature_names: Any = None,
        approximate: Any = None,
        link: Any = None,
        linearize_link: Any = None,
    ) -> bool:
        """Returns False if shap's numbers would follow another convention than ours."""
        kinds = class_names(model)
        if approximate or model_output == "predict" or _BY_OUTCOME.intersection(kinds):
            return False
        masker = data
        if data is not None:
            if feature_perturbation == "tree_path_dependent":
                return False
            if "pandas.DataFrame" in class_names(data) or np.ndim(data) == 2:
                masker = hasattr(data, "shape") and shap.maskers.Independent(data)
            if type(masker) is not shap.maskers.Independent:
                return False
        if "ngboost.NGBoost" in kinds and model_output == "raw":
            warn("As in shap, this explains NGBoost's first parameter. Set model_output=0.")
            model_output = 0
        super().__init__(model, masker, model_output, feature_perturbation, feature_names)
        if feature_names is not None or "pandas.DataFrame" in class_names(data):
            self.data_feature_names = list(data.columns) if feature_names is None else feature_names
        if (default := self._explainers.default) is None:
            return True
        if self._is_left_to_a_booster():  # until the first call, shap has an array even of one
            self.expected_value = np.atleast_1d(self.expected_value)
        rounds = default.ensemble.members[0].rounds
        sums_rounds = self._library in ("lightgbm", "gpboost") and rounds and rounds.is_mean
        has_two_losses = model_output == "log_loss" and default.ensemble.link.name == "probability"
        return not (sums_rounds or has_two_losses)

    @cached_property
    def _shaps(self) -> Any:
        """shap's own explainer, which is made only once something needs it."""
        explainers, masker = self._explainers, None
        explainers.check_unchanged()
        if (background := explainers.background) is not None:
            masker = shap.maskers.Independent(background, max_samples=len(background))
        made = object.__new__(shap.TreeExplainer)
        settings = self.model_output, self.feature_perturbation, self.feature_names
        SHAPS_INIT(made, explainers.model, masker, *settings)
        return made

    @property
    def model(self) -> Any:
        """shap's own account of the trees, if it can read them."""
        try:
            return self._shaps.model
        except Exception:  # which is what shap raises for some models
            return super().model

    def __getattr__(self, name: str) -> Any:
        if name in _OF_SHAPS_ALONE:
            return getattr(self._shaps, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("model", "data"):  # from which shap would work out its next values
            self.__dict__ = vars(self._shaps) | {"expected_value": self.expected_value}
            self.__class__ = shap.TreeExplainer
        object.__setattr__(self, name, value)

    def __call__(self, X: Any, *args: Any, **kwargs: Any) -> Any:
        # shap's calls the two methods below, and names the values after X's own columns.
        default = self._explainers.default
        has_steps = default is None or default.ensemble.has_steps
        return (TreeExplainer if has_steps else shap.TreeExplainer).__call__(
            self, X, *args, **kwargs
        )

    def shap_values(
        self,
        X: Any,
        y: Any = None,
        tree_limit: int | None = None,
        approximate: bool = False,
        check_additivity: bool = True,
        from_call: bool = False,
    ) -> Any:
        others = approximate, check_additivity, from_call
        return self._answer("shap_values", not approximate, X, y, tree_limit, *others)

    def shap_interaction_values(self, X: Any, y: Any = None, tree_limit: int | None = None) -> Any:
        values = self._answer("shap_interaction_values", True, X, y, tree_limit)
        is_by_class = self._library == "catboost" and getattr(values, "ndim", 0) == 4
        return list(np.moveaxis(values, -1, 0)) if is_by_class else values

    def _answer(self, method: str, is_exact: bool, X: Any, y: Any, limit: Any, *more: Any) -> Any:
        by_booster = self._is_left_to_a_booster() and (
            self._library == "xgboost" or method == "shap_values"
        )
        # shap's own code counts trees where we count rounds, and keeps a forest's divisor.
        is_whole = limit is None or (is_integer(limit) and limit < 0)
        refusal = None
        if is_exact and (is_whole or by_booster) and not has_offset(X):
            try:
                values = getattr(TreeExplainer, method)(self, X, y, limit)
            except _REFUSALS as error:
                refusal = error
            else:
                # After these calls, shap has a list or a number in place of its array.
                is_by_output = method != "shap_values" and np.size(self.expected_value) > 1
                if by_booster or is_by_output:
                    expected = list(np.ravel(self.expected_value))
                    self.expected_value = expected if len(expected) > 1 else expected[0]
                return values
        values = _by_shap(lambda: getattr(self._shaps, method)(X, y, limit, *more), refusal)
        self.expected_value, self._tree_limit = self._shaps.expected_value, _NO_LIMIT_OF_OURS
        return values

    def _is_left_to_a_booster(self) -> bool:
        return self._library in _BOOSTERS and self.feature_perturbation == "tree_path_dependent"

    def assert_additivity(self, phi: Any, model_output: Any) -> None:
        shap.TreeExplainer.assert_additivity(self, phi, model_output)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_shaps", None)
        return state

    def save(self, out_file: Any, model_saver: Any = None, masker_saver: Any = None) -> None:
        """``shap.Explainer.load`` reads a class first, and asks that for its arguments. So the file
        loads in a process that is not accelerated, too."""
        pickle.dump(type(self), out_file)
        super().save(out_file)

    @classmethod
    def load(
        cls,
        in_file: Any,
        model_loader: Any = None,
        masker_loader: Any = None,
        instantiate: bool = True,
    ) -> Any:
        explainer = TreeExplainer.load(in_file)
        return explainer if instantiate else {"model": explainer}


# Pickles name it by this path, which will not change.
AcceleratedTreeExplainer.__module__ = "skshap_gpu"
AcceleratedTreeExplainer.__qualname__ = "_AcceleratedTreeExplainer"


def _by_shap(run: Callable[[], Any], refusal: Exception | None) -> Any:
    try:
        return run()
    except Exception as error:
        if refusal is not None:
            error.add_note(f"skshap_gpu left this to shap, because: {refusal}")
        raise
