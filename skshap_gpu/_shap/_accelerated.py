"""The explainer that shap makes under ``accelerate_shap``.

It keeps shap's conventions where ``TreeExplainer`` has different ones. Whatever ``TreeExplainer``
would refuse or ignore goes to a fallback, which is an unpatched explainer of shap's.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable
from functools import cached_property
from types import MethodType
from typing import Any

import joblib
import numpy as np
import shap
from sklearn.base import BaseEstimator

from skshap_gpu._common import class_names, is_integer, warn
from skshap_gpu._models._readers import library_of
from skshap_gpu._shap._conventions import differs_from_shap, reads_rows_otherwise
from skshap_gpu._shap._tree_explainer import NO_LIMIT_YET, TreeExplainer
from skshap_gpu._shap._watch import BOOSTERS
from skshap_gpu._types import (
    BinaryFile,
    Explanation,
    Label,
    Model,
    Perturbation,
    Serializer,
    ShapRows,
    Target,
    Values,
    VectorLike,
)

_UNPATCHED_INIT = shap.TreeExplainer.__init__

_REFUSALS = (TypeError, ValueError)
_FALLBACK_ATTRIBUTES = ("data_missing", "link", "linearize_link", "masker", "output_names")


class AcceleratedTreeExplainer(TreeExplainer, shap.TreeExplainer):
    """A ``shap.TreeExplainer`` that gets its values from skshap_gpu."""

    def __init__(self, model: Model, *args: Any, **kwargs: Any) -> None:
        if isinstance(model, AcceleratedTreeExplainer):  # as shap.Explainer.load builds it
            self.__dict__.update(model.__dict__)
            return
        refusal = None
        try:
            self.__dict__.clear()  # shap.Explainer may have set attributes already
            if self._start(model, *args, **kwargs):
                return
        except _REFUSALS as error:
            refusal = error
        self.__dict__.clear()
        self.__class__ = shap.TreeExplainer
        _by_shap(lambda: _UNPATCHED_INIT(self, model, *args, **kwargs), refusal)

    def _start(
        self,
        model: Any,
        data: Any = None,
        model_output: Any = "raw",
        feature_perturbation: Perturbation = "auto",
        feature_names: Any = None,
        approximate: Any = None,
        link: Any = None,
        linearize_link: Any = None,
    ) -> bool:
        """Initializes the explainer. Returns False if shap has to answer, because its numbers
        follow another convention for these arguments."""
        if approximate or model_output == "predict":
            return False
        masker = data
        if data is not None:
            if feature_perturbation == "tree_path_dependent":
                return False
            if "pandas.DataFrame" in class_names(data) or np.ndim(data) == 2:
                masker = hasattr(data, "shape") and shap.maskers.Independent(data)
            if type(masker) is not shap.maskers.Independent:
                return False
        if "ngboost.NGBoost" in class_names(model) and model_output == "raw":
            warn("As in shap, this explains NGBoost's first parameter. Set model_output=0.")
            model_output = 0
        if library_of(model) is not None and isinstance(model, BaseEstimator):
            # shap keeps the trees or the booster that a later fit replaces.
            model = copy.copy(model)
        super().__init__(model, masker, model_output, feature_perturbation, feature_names)
        self._keep("_masker", masker)
        if feature_names is not None or "pandas.DataFrame" in class_names(data):
            self.data_feature_names = list(data.columns) if feature_names is None else feature_names
        if (default := self._explainers.default) is None:
            return True
        if self._is_left_to_a_booster():  # shap then has an array until the first call
            self.expected_value = np.atleast_1d(self.expected_value)
        return not differs_from_shap(model, default.ensemble, model_output)

    # ---- shap's attributes, which a script may edit ----

    @cached_property
    def _masker(self) -> Any:
        """The background as a masker, which may share the user's array, as in shap.

        A pickle leaves the masker out, so this property makes it again after loading.
        """
        if (rows := copy.deepcopy(self._explainers.background)) is None:
            return None
        return self._keep("_masker", shap.maskers.Independent(rows, max_samples=len(rows)))

    @cached_property
    def _fallback(self) -> Any:
        """An unpatched explainer of shap's for the same model, made when first needed."""
        explainers = self._explainers
        if not self._is_left_to_a_booster():  # shap reads a booster anew at each call
            explainers.check_unchanged()
        made = object.__new__(shap.TreeExplainer)
        settings = self.model_output, self.feature_perturbation, self.feature_names
        _UNPATCHED_INIT(made, explainers.model, self._masker, *settings)
        if self._library == "xgboost" and explainers.default is not None:
            # shap would have counted the trees before any further training.
            made.model.tree_limit = explainers.default.ensemble.members[0].forest.n_trees
        return self._keep("_fallback", made)

    def _keep(self, name: str, member: Any) -> Any:
        """Sets the attribute, and records its fingerprint so that a script's edits are noticed."""
        setattr(self, name, member)
        if member is not None and self._is_bare():
            self._fingerprints: Any = vars(self).get("_fingerprints", {}) | {
                name: _fingerprint(member)
            }
        return member

    def _hand_over_if_edited(self) -> bool:
        kept = vars(self).get("_fingerprints", {}).items()
        if is_edited := any(_fingerprint(vars(self)[name]) != was for name, was in kept):
            self._hand_over()
        return is_edited

    def _hand_over(self) -> None:
        """Turns this object into a plain ``shap.TreeExplainer``, permanently."""
        fallback = self._fallback
        members = vars(fallback) | {
            key: value for key, value in vars(self).items() if key[0] != "_"
        }
        if callable(self.expected_value):
            members["expected_value"] = MethodType(fallback.expected_value.__func__, self)
        self.__dict__ = members
        self.__class__ = shap.TreeExplainer

    def _before_setting(self, name: str) -> None:
        self._hand_over()

    @property
    def data(self) -> Values:
        return self._masker.data if self._masker is not None and self._is_bare() else super().data

    @property
    def model(self) -> Any:
        """shap's ``TreeEnsemble`` if shap can read the model, and otherwise a ``TreeModel``."""
        try:
            return self._fallback.model
        except Exception:  # shap raises a plain Exception for some models
            return super().model

    def __getattr__(self, name: str) -> Any:
        if name in _FALLBACK_ATTRIBUTES:
            return getattr(self._fallback, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    # ---- Answers ----

    def __call__(self, X: ShapRows, *args: Any, **kwargs: Any) -> Explanation:
        # shap's __call__ uses the two methods below, and names the values after X's columns. That
        # would be wrong for a pipeline, whose steps make other features.
        default = self._explainers.default
        has_steps = default is None or default.ensemble.has_steps
        return (TreeExplainer if has_steps else shap.TreeExplainer).__call__(
            self, X, *args, **kwargs
        )

    def shap_values(
        self,
        X: ShapRows,
        y: Target | Label | None = None,
        tree_limit: int | None = None,
        approximate: bool = False,
        check_additivity: bool = True,
        from_call: bool = False,
    ) -> Values:
        options = {"approximate": approximate, "check_additivity": check_additivity}
        return self._answer("shap_values", X, y, tree_limit, from_call=from_call, **options)

    def shap_interaction_values(
        self, X: ShapRows, y: Target | Label | None = None, tree_limit: int | None = None
    ) -> Values:
        is_catboost = self._library == "catboost"
        values = self._answer("shap_interaction_values", X, y, tree_limit)
        is_by_class = is_catboost and getattr(values, "ndim", 0) == 4
        return list(np.moveaxis(values, -1, 0)) if is_by_class else values

    def _answer(self, method: str, X: Any, y: Any, limit: Any, **options: Any) -> Any:
        if self._hand_over_if_edited():
            return getattr(self, method)(X, y, limit, **options)
        is_pairs = method != "shap_values"
        by_booster = self._is_left_to_a_booster() and not (is_pairs and self._library == "lightgbm")
        sets_base = by_booster and not (is_pairs and self._library == "catboost")
        # Under a tree_limit, shap's C++ code counts trees where this package counts rounds, and
        # still divides a forest's sum by its full number of trees.
        is_whole = limit is None or (is_integer(limit) and limit < 0)
        is_alike = (is_whole or sets_base) and not options.get("approximate")
        # shap keeps a copy of other models' trees, so only a booster's changes matter to it.
        checks_model = by_booster if self._is_bare() else options.get("check_additivity", False)
        refusal = None
        if is_alike and not reads_rows_otherwise(self._explainers.model, X):
            if sets_base:  # so expected_value is set again, even if a script has edited it
                self._tree_limit = NO_LIMIT_YET
            try:
                answers, rows, table = self._prepare(X, limit, checks_model)
                values = answers.values(rows, table, y, is_pairs)[0]
            except _REFUSALS as error:
                refusal = error
            else:
                # After these calls, shap has a list or a number in place of its array.
                if sets_base or (is_pairs and np.size(self.expected_value) > 1):
                    expected = list(np.ravel(self.expected_value))
                    self.expected_value = expected if len(expected) > 1 else expected[0]
                return values[0] if rows.is_single else values
        values = _by_shap(lambda: getattr(self._fallback, method)(X, y, limit, **options), refusal)
        if self.model_output != "log_loss":
            self.expected_value, self._tree_limit = self._fallback.expected_value, NO_LIMIT_YET
        return values

    def _expected_loss(self, y: Any) -> Any:
        if self._hand_over_if_edited():
            return self.expected_value(y)
        refusal = None
        # shap pairs several labels with the background's rows.
        if not (np.ndim(y) and self._is_bare()):
            try:
                return super()._expected_loss(y)
            except _REFUSALS as error:
                refusal = error
        return _by_shap(lambda: self._fallback.expected_value(y), refusal)

    def _is_bare(self) -> bool:
        """Returns whether the model is no pipeline or wrapper. shap reads only such models."""
        return library_of(self._explainers.model) is not None

    def _is_left_to_a_booster(self) -> bool:
        """Returns whether shap would ask the model's library for the values."""
        return self._library in BOOSTERS and self.feature_perturbation == "tree_path_dependent"

    def assert_additivity(self, phi: Values, model_output: VectorLike | float) -> None:
        shap.TreeExplainer.assert_additivity(self, phi, model_output)

    # ---- Pickles ----

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._hand_over_if_edited()
        return object.__reduce_ex__(self, protocol)

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("_fallback", "_masker", "_fingerprints")
        return {key: value for key, value in super().__getstate__().items() if key not in left_out}

    def save(
        self,
        out_file: BinaryFile,
        model_saver: Serializer | None = None,
        masker_saver: Serializer | None = None,
    ) -> None:
        """Write the class and then the explainer.

        ``shap.Explainer.load`` reads a class first, and asks that class for its arguments. So the
        file also loads in a process that is not accelerated.
        """
        if self._hand_over_if_edited():
            self.save(out_file)
            return
        pickle.dump(type(self), out_file)
        super().save(out_file)

    @classmethod
    def load(
        cls,
        in_file: BinaryFile,
        model_loader: Serializer | None = None,
        masker_loader: Serializer | None = None,
        instantiate: bool = True,
    ) -> Any:
        explainer = TreeExplainer.load(in_file)
        return explainer if instantiate else {"model": explainer}


# Pickles name it by this path, which will not change.
AcceleratedTreeExplainer.__module__ = "skshap_gpu"
AcceleratedTreeExplainer.__qualname__ = "_AcceleratedTreeExplainer"


def _fingerprint(member: Any) -> Any:
    """Returns what changes with any edit of a masker's rows, or of an explainer's trees."""
    parts = vars(member.model) if isinstance(member, shap.Explainer) else {"data": member.data}
    return {
        name: joblib.hash(part) if isinstance(part, np.ndarray) or np.isscalar(part) else id(part)
        for name, part in parts.items()
    }


def _by_shap(run: Callable[[], Any], refusal: Exception | None) -> Any:
    """Runs shap's code. If that fails too, its error gets a note of this package's ``refusal``."""
    try:
        return run()
    except Exception as error:
        if refusal is not None:
            error.add_note(f"skshap_gpu left this to shap, because: {refusal}")
        raise
