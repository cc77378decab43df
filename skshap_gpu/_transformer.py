"""The scikit-learn face of the package."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from skshap_gpu._columns import Columns
from skshap_gpu._engines._devices import choose_engine
from skshap_gpu._engines._engine import Effort, Engine
from skshap_gpu._engines._threads import count_threads
from skshap_gpu._explainer import home_of
from skshap_gpu._explanation import build_explanation, import_shap
from skshap_gpu._fitted import Fitted
from skshap_gpu._fitting import Fitting
from skshap_gpu._inputs import Data, as_data
from skshap_gpu._parameters import FIT_RULES, RUNTIME_RULES, check_parameters
from skshap_gpu._pipelines._wrappers import is_trained, needs_target
from skshap_gpu._progress import progress_bar
from skshap_gpu._ranking import rank_features
from skshap_gpu._rules import InputRules
from skshap_gpu._selection import names_for_inputs
from skshap_gpu._state import FORMAT, check_format, from_state, to_state
from skshap_gpu._training._routing import make_router

_NESTED = "estimator__"


class ShapTransformer(TransformerMixin, BaseEstimator):
    """Exact SHAP values of a tree model, as features.

    The values explain the model's raw output, before any link. For each output, a row's values
    plus ``expected_value_`` add up to that output.

    Parameters
    ----------
    estimator : object, default=None
        A tree model of XGBoost, LightGBM, CatBoost or scikit-learn, or a ``Pipeline`` or a search
        that ends in one. An unfitted one is cloned and trained. A fitted one, a ``Booster`` or a
        ``FrozenEstimator`` is explained as it is, and stays fitted under ``clone``. None trains
        a shallow LightGBM model.
    task : {"auto", "classification", "regression"}, default="auto"
        The kind of default model. "auto" classifies text, booleans, categories, two values, and
        up to 20 whole numbers.
    cv : int, splitter or list of splits, default=None
        Makes ``fit_transform`` return out-of-fold values, which no row's own label has shaped.
        It then differs from ``fit`` followed by ``transform``.
    background : table or int, default=None
        None gives path-dependent values. A table gives interventional values against all of its
        rows. An int draws that many rows from the X given to ``fit``.
    attribution : {"shapley", "banzhaf"}, default="shapley"
        Banzhaf values weigh every coalition alike, and do not add up to the output.
    model_output : {"raw", "probability"}, default="raw"
        "probability" needs a binary classifier and a background, and takes time in proportion
        to the background's rows.
    interactions : bool, list of pairs or int, default=False
        Adds a column for every pair of features, for the listed pairs (by name or position), or
        for that many of the strongest. A feature's own column keeps what its pairs do not take.
    feature_groups : "input" or dict, default=None
        Sums features into one column: those listed under each name, or with "input" those that
        a ``Pipeline`` makes from each of its input columns.
    outputs : list, default=None
        The classes, or the positions of the outputs, to explain. None explains all.
    include_bias : bool, default=False
        Ends each output's block of columns with the expected value.
    device : str or list, default="auto"
        "auto", "cpu", "cuda", "cuda:1" and so on, or a list of GPUs to share each call among.
    n_jobs : int, default=None
        Threads. None uses every core that the process may use, up to ``OMP_NUM_THREADS``.
    batch_size : int or "auto", default="auto"
        The most rows in a batch, which bounds working memory. It never changes the result.
    verbose : bool, default=False
        Shows a progress bar.
    random_state : int, RandomState or None, default=None
        Seeds the folds, the drawn background, and a trained model that has no seed of its own.

    Attributes
    ----------
    estimator_ : object
        The model that is explained.
    expected_value_ : ndarray of shape (n_outputs_,)
        The model's mean output, over its training rows or over the background.
    feature_importances_ : ndarray of shape (n_features_in_,)
        The mean absolute value for each input column, on a sample of the X given to ``fit``.
    classes_ : ndarray
        The classes, for a classifier. A binary one has one output, for ``classes_[1]``.
    n_outputs_ : int
        The number of outputs that are explained.
    n_features_in_ : int
        The number of input columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had names.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from skshap_gpu import ShapTransformer
    >>> X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    >>> shap = ShapTransformer().fit(X, y)
    >>> values = shap.transform(X)
    >>> values.shape
    (569, 30)
    >>> margin = shap.estimator_.predict(X, raw_score=True)
    >>> bool(abs(values.sum(axis=1) + shap.expected_value_ - margin).max() < 1e-4)
    True
    """

    _fitted: Fitted

    def __init__(
        self,
        estimator: Any = None,
        *,
        task: Literal["auto", "classification", "regression"] = "auto",
        cv: Any = None,
        background: Any = None,
        attribution: Literal["shapley", "banzhaf"] = "shapley",
        model_output: Literal["raw", "probability"] = "raw",
        interactions: Any = False,
        feature_groups: Any = None,
        outputs: Any = None,
        include_bias: bool = False,
        device: Any = "auto",
        n_jobs: int | None = None,
        batch_size: int | Literal["auto"] = "auto",
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.task = task
        self.cv = cv
        self.background = background
        self.attribution = attribution
        self.model_output = model_output
        self.interactions = interactions
        self.feature_groups = feature_groups
        self.outputs = outputs
        self.include_bias = include_bias
        self.device = device
        self.n_jobs = n_jobs
        self.batch_size = batch_size
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, **fit_params: Any) -> Self:
        """Train the model if it needs that, and prepare to explain it.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            An array, a list of rows, a data frame, a sparse matrix or a GPU array.
        y : array-like, default=None
            The target. A fitted model needs none.
        **fit_params : dict
            Passed to the model's ``fit``, except for ``X_val`` and ``y_val``, which make it stop
            early, and ``groups``, which goes to ``cv``.

        Returns
        -------
        self : ShapTransformer
        """
        self._fit(as_data(X), y, fit_params)
        return self

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """Fit, and return the values of the same rows.

        Without ``cv``, a trained model has seen these rows' labels, and the values carry some of
        them. With ``cv``, each row's values come from a model that was trained without it.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``fit``.
        y : array-like, default=None
            As for ``fit``.
        **fit_params : dict
            As for ``fit``.

        Returns
        -------
        values : array of shape (n_samples, n_columns)
            As for ``transform``.
        """
        data = as_data(X)
        fitting = self._fit(data, y, fit_params)
        if self.cv is None:
            return self._values(data, self._fitted.columns)
        with self._running(data) as (engine, effort):
            return fitting.out_of_fold_values(engine, effort)

    def transform(self, X: Any) -> Any:
        """Return each row's values, in one block of columns for each output.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            With the columns that ``fit`` saw.

        Returns
        -------
        values : array of shape (n_samples, n_columns)
            float32 for float32 input and otherwise float64; a CuPy array for a GPU array.
            ``get_feature_names_out`` names the columns.
        """
        return self._values(self._check_input(X), self._fitted.columns)

    def shap_values(self, X: Any) -> Any:
        """Return one value for each feature, or each group of features, shaped as shap does.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.

        Returns
        -------
        values : array of shape (n_samples, n_features) or (n_samples, n_features, n_outputs_)

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> ShapTransformer().fit(X, y).shap_values(X).shape
        (150, 4, 3)
        """
        return self._by_feature(self._check_input(X), matrix=False)

    def shap_interaction_values(self, X: Any) -> Any:
        """Return each row's symmetric matrix of interactions, whose rows sum to its values.

        The result has n_features squared values for each row and output. The ``interactions``
        parameter gives chosen pairs in far less memory.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.

        Returns
        -------
        values : array of shape (n_samples, n_features, n_features)
            With a last axis of length ``n_outputs_`` if there are several outputs.

        Examples
        --------
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True)
        >>> ShapTransformer().fit(X, y).shap_interaction_values(X[:5]).shape
        (5, 10, 10)
        """
        return self._by_feature(self._check_input(X), matrix=True)

    def explain(self, X: Any) -> Any:
        """Return the values with the rows' original values and labels, for shap's plots.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.

        Returns
        -------
        explanation : shap.Explanation
            Shaped like ``shap_values(X)``, and always on the host.

        Examples
        --------
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> ShapTransformer().fit(X, y).explain(X)[:, "bmi"].shape
        (442,)
        """
        data = self._check_input(X).on_host()
        import_shap()
        return build_explanation(self._fitted, data, self._by_feature(data, matrix=False))

    def top_features(
        self, X: Any, k: int = 4, direction: Literal["abs", "positive", "negative"] = "abs"
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the names and values of each row's largest values, largest first.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.
        k : int, default=4
            How many for each row. Memory grows with ``k``, not with the number of features.
        direction : {"abs", "positive", "negative"}, default="abs"
            Rank by size, or only the values that raise or that lower the output.

        Returns
        -------
        names : ndarray of shape (n_samples, k) or (n_samples, k, n_outputs_)
            None where a row has fewer than ``k`` such values.
        values : ndarray of the same shape
            NaN where a row has fewer.

        Examples
        --------
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> names, values = ShapTransformer().fit(X, y).top_features(X, k=2)
        >>> names.shape, bool((abs(values[:, 0]) >= abs(values[:, 1])).all())
        ((442, 2), True)
        """
        data, fitted = self._check_input(X), self._fitted
        with self._running(data) as (engine, effort), home_of(data):
            blocks = fitted.explainer.blocks(data, fitted.group_columns(), engine, effort)
            shape = (data.n_rows, self.n_outputs_)
            ranked = rank_features(
                blocks, shape, data.output_dtype, fitted.group_names, k, direction
            )
        return _outputs_last(ranked[0]), _outputs_last(ranked[1])

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Return the names of ``transform``'s columns.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The input columns' names. They must equal ``feature_names_in_`` if that is set.

        Returns
        -------
        names : ndarray of str objects
        """
        check_is_fitted(self)
        fitted, names = self._fitted, self._fitted.group_names
        if input_features is not None:
            given = [str(name) for name in input_features]
            if list(getattr(self, "feature_names_in_", given)) != given:
                raise ValueError("input_features is not equal to feature_names_in_.")
            if len(given) != self.n_features_in_:
                raise ValueError(
                    "input_features should have length equal to number of features "
                    f"({self.n_features_in_}), got {len(given)}."
                )
            names = names_for_inputs(names, fitted.features, fitted.explainer.model, given)
        return np.array(fitted.columns.names(names, fitted.output_labels), object)

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        """The mean absolute value for each input column, worked out when first read."""
        check_is_fitted(self)
        importances = self._fitted.importances(self._count_threads())
        if importances is None:
            raise AttributeError(
                "feature_importances_ is by input column, but this pipeline cannot be followed: "
                f"{self._fitted.features.why_no_sources}. Average abs(shap_values(X)) instead."
            )
        return importances.copy()

    def _fit(self, data: Data, y: Any, fit_params: dict[str, Any]) -> Fitting:
        # A fit that fails must not leave half of the last.
        for name in ("_fitted", "estimator_", "classes_", "n_outputs_", "expected_value_"):
            self.__dict__.pop(name, None)
        check_parameters(self, FIT_RULES)
        if not data.n_rows or not data.n_columns:
            raise ValueError(
                f"Found array with 0 {'feature' if data.n_rows else 'sample'}(s) (shape="
                f"{data.n_rows, data.n_columns}) while a minimum of 1 is required by fit."
            )
        validate_data(self, data.source, skip_check_array=True)
        if data.names:  # scikit-learn does not find them in every kind of frame
            self.feature_names_in_ = np.array(list(map(str, data.names)), object)
        with home_of(data):
            fitting = Fitting(self, data, y, fit_params, self._default_model_params())
        self.estimator_ = fitting.trained.estimator
        if fitting.trained.classes is not None:
            self.classes_ = fitting.trained.classes
        self.n_outputs_ = fitting.fitted.columns.n_outputs
        self.expected_value_ = fitting.fitted.expected_value.copy()
        self._fitted = fitting.fitted
        return fitting

    def _check_input(self, X: Any) -> Data:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        data = as_data(X)
        # scikit-learn's check takes longer than explaining a row, so it runs only if it may object.
        names = getattr(self, "feature_names_in_", None)
        same_names = data.names == (None if names is None else tuple(names))
        if not same_names or data.n_columns != self.n_features_in_:
            validate_data(self, data.source, reset=False, skip_check_array=True)
            expected = InputRules(feature_names=None if names is None else tuple(names))
            expected.check_columns(self.n_features_in_, data.n_columns, data.names)
        return data

    def _count_threads(self) -> int:
        check_parameters(self, RUNTIME_RULES)
        return count_threads(self.n_jobs)

    @contextmanager
    def _running(self, data: Data) -> Iterator[tuple[Engine, Effort]]:
        n_threads, engine = self._count_threads(), choose_engine(self.device)
        most_rows = None if self.batch_size == "auto" else int(self.batch_size)
        if not self.verbose:
            yield engine, Effort(n_threads, most_rows)
            return
        with progress_bar(data.n_rows) as advance:
            yield engine, Effort(n_threads, most_rows, advance)

    def _values(self, data: Data, columns: Columns) -> Any:
        with self._running(data) as (engine, effort):
            return self._fitted.values(data, columns, engine, effort)

    def _by_feature(self, data: Data, matrix: bool) -> Any:
        columns = self._fitted.group_columns(matrix)
        shape = (data.n_rows, columns.n_outputs, *[columns.n_groups] * (1 + matrix))
        return _outputs_last(self._values(data, columns).reshape(shape))

    def _default_model_params(self) -> dict[str, Any]:
        return getattr(self, "_nested_params", {}) if self.estimator is None else {}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters, and with ``deep`` those of the estimator too."""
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
        template = object.__new__(type(self))  # copy.copy would go through __getstate__
        template.__dict__.update(self.__dict__)
        if is_trained(self.estimator) and not isinstance(self.estimator, FrozenEstimator):
            template.estimator = FrozenEstimator(self.estimator)
        cloned = BaseEstimator.__sklearn_clone__(template)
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

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_format": FORMAT}
        if "_fitted" in state:
            state["_fitted"] = to_state(self._fitted, self._count_threads())
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        check_format(state.pop("_format", None))
        if "_fitted" in state:
            state["_fitted"] = from_state(state["_fitted"])
        super().__setstate__(state)


def _refuse_changes(fitted: Any, params: dict[str, Any]) -> None:
    """Values that it already has pass, so that ``set_params(**get_params())`` works."""
    current = fitted.get_params() if hasattr(fitted, "get_params") else {}
    for name, value in params.items():
        old = current.get(name.removeprefix(_NESTED), object())
        if old is not value and repr(old) != repr(value):
            raise ValueError(
                f"The estimator is already fitted and is never changed, so {name} cannot be set. "
                "Pass an unfitted estimator to tune it."
            )


def _outputs_last(values: Any) -> Any:
    """From (rows, outputs, ...) to shap's order, which has no axis for a single output."""
    if values.shape[1] == 1:
        return values[:, 0]
    return values.transpose(0, *range(2, values.ndim), 1)
