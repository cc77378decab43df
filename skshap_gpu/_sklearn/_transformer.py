"""``ShapTransformer``, which translates scikit-learn's calls into those of the core."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from skshap_gpu._explain._explanation import explain_for_plots
from skshap_gpu._explain._long_frames import reasons_frame, summary_frame
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Units
from skshap_gpu._models._features import names_for_inputs
from skshap_gpu._models._given import table_for_fit
from skshap_gpu._sklearn._contract import FIT_RULES, TransformerContract, check_flag, runtime_of
from skshap_gpu._sklearn._fit import all_or_nothing, check_columns_of_fit, fit
from skshap_gpu._training._cross_fit import cross_fit
from skshap_gpu._types import (
    Array,
    Attribution,
    ColumnKey,
    ColumnKeys,
    CrossValidation,
    Device,
    Direction,
    Explanation,
    FeatureGroups,
    GroupMethod,
    Integer,
    Label,
    LinkMethod,
    Model,
    PairsWanted,
    Seed,
    TableLike,
    Target,
    Task,
    Values,
    VectorLike,
    Verbose,
    Weights,
)


class ShapTransformer(TransformerContract):
    """Exact SHAP values of a tree model, as features.

    A SHAP value is one feature's contribution to one row's prediction. A row's values plus
    ``expected_value_`` add up to the model's output for that row. By default that is the raw
    output, which is the sum of the trees: log-odds for a boosted binary classifier, and the
    prediction itself for most regressors. A model has one output for each target or, with more than
    two classes, for each class.

    When ``fit_transform`` trains the model, it returns out-of-fold values, so that the labels do
    not leak into a pipeline's next step. Those come from the folds' models, and do not add up to
    ``predict_output``. For values that do, call ``fit(X, y).transform(X)``.

    Parameters
    ----------
    estimator : object, default=None
        A tree model of XGBoost, LightGBM, CatBoost, scikit-learn or Spark MLlib, alone or inside
        pipelines, searches and scikit-learn's wrappers. An unfitted one is cloned and trained. A
        fitted one is explained as it is, and stays fitted under ``clone``. A list stands for the
        mean of its fitted models, and a path for a saved one (.json, .ubj, .txt, .cbm, .onnx). None
        trains a shallow LightGBM model.
    task : {"auto", "classification", "regression"}, default="auto"
        Whether the default model is a classifier or a regressor. "auto" trains a classifier if y
        holds text, booleans, categories, just two values, or up to 20 different whole numbers.
    cv : "auto", None, int, splitter or list of splits, default="auto"
        The cross-validation folds for the out-of-fold values of ``fit_transform``. "auto" uses 5,
        unless the model is fitted already or the folds show that a row's own label makes no
        difference. None never uses folds. Duplicates of a row stay in one fold, and so do rows with
        the same label in ``groups``.
    background : table or int, default=None
        The reference rows that each row is compared with. To leave a feature out, its value is
        taken from each of them in turn ("interventional" SHAP). A table is used whole, and an int
        draws that many rows from the X given to ``fit``. None leaves a feature out by following
        both branches of its splits, weighted by the training data that took each ("path-dependent"
        SHAP).
    attribution : {"shapley", "banzhaf"}, default="shapley"
        How a feature's effect is averaged over the subsets of the other features. "shapley" gives
        SHAP values. "banzhaf" weighs every subset equally, and its values do not add up to the
        output.
    model_output : {"raw", "probability", "response"}, default="raw"
        What the values add up to: the sum of the trees, a classifier's ``predict_proba``, or a
        regressor's ``predict``. The last two need a ``background``, except for a regressor whose
        ``predict`` is the sum of its trees.
    link_method : {"auto", "exact", "sample", "rescale"}, default="auto"
        How the values of a probability, a response or a loss are computed, where that is a
        nonlinear function of the raw output. Such a function, like the logistic one, is called a
        *link*.

        - "exact" gives their true Shapley values, for up to 20 features or joint groups.
        - "sample" estimates the same values to within ``tol``, for any number of features.
        - "auto" is "exact" where that costs no more, and otherwise "sample".
        - "rescale" stretches the raw values until they add up, as shap does. That is quicker, but
          gives other values.
    tol : float, default=0.01
        The precision of sampled values. Sampling goes on until a row's largest standard error is at
        most this fraction of its largest value. Halving it takes up to four times as long.
    interactions : bool, list of pairs or int, default=False
        Adds columns of interaction values: True for every pair of features, a list for those pairs
        (by name or position), and an int for that many of the strongest. A feature's own column
        keeps what is left of its value, so the total does not change.
    feature_groups : "input" or dict, default=None
        Gives a group of features one column between them. A dict maps each group's name to its
        features. "input" groups the features that a ``Pipeline`` makes from each of its input
        columns, such as the one-hot columns of a category.
    group_method : {"sum", "joint"}, default="sum"
        "sum" adds up the values of a group's features. "joint" treats the group as a single
        feature, whose members are always included or left out together.
    outputs : list, default=None
        The classes, or the positions of the outputs, to explain. None explains all.
    include_bias : bool, default=False
        Adds a last column to each output's block, which holds ``expected_value_``. The block then
        adds up to the output.
    with_offset : bool, default=False
        Set this if you give the model an offset for each row (``base_margin``, ``init_score`` or
        ``baseline``). The values plus ``expected_value_`` plus that offset are then its raw output.
        This drops XGBoost's intercept, which an offset replaces. It is implied when ``fit`` trains
        with an offset.
    sparse_output : bool, default=False
        Makes ``transform`` return a sparse CSR matrix, which stores only the columns that can be
        nonzero for this model.
    device : str or list, default="auto"
        "auto", "cpu", "cuda", "cuda:1" and so on, or a list of GPUs to share each call among.
        "auto" takes whichever device will answer sooner.
    n_jobs : int, default=None
        The number of CPU threads. None uses every core that the process may use, up to
        ``OMP_NUM_THREADS``.
    batch_size : int or "auto", default="auto"
        The most rows in a batch, which bounds working memory. It never changes a value.
    verbose : bool or "auto", default="auto"
        Shows a progress bar. "auto" does once a call has run for two seconds, in a terminal or a
        notebook.
    random_state : int, RandomState or None, default=None
        Seeds the folds, the drawn background, sampled values, and each part of a trained estimator
        that has no seed of its own. With None, the folds and the sampling have a fixed seed.

    Attributes
    ----------
    estimator_ : object
        The model that is explained.
    expected_value_ : ndarray of shape (n_outputs,)
        The model's mean output, over its training rows or over the background.
    feature_importances_ : ndarray of shape (n_features,)
        The mean absolute SHAP value of each input column, on a sample of the X given to ``fit``. It
        measures what the model uses, noise included. To select features, use ``ShapSelector``.
    cross_fitted_ : bool
        Whether the last fit was a ``fit_transform`` that returned out-of-fold values.
    classes_ : ndarray
        The classes, for a classifier. A binary one has one output, for ``classes_[1]``.
    n_outputs_ : int
        The number of outputs that are explained.
    n_features_in_ : int
        The number of input columns.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of the input columns, if X had names.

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

    estimator_: Any
    expected_value_: NDArray[np.float64]
    cross_fitted_: bool
    classes_: NDArray[Any]
    n_outputs_: int

    def __init__(
        self,
        estimator: Model | None = None,
        *,
        task: Task = "auto",
        cv: CrossValidation | None = "auto",
        background: TableLike | Integer | None = None,
        attribution: Attribution = "shapley",
        model_output: Units = "raw",
        link_method: LinkMethod = "auto",
        tol: float = 0.01,
        interactions: PairsWanted = False,
        feature_groups: FeatureGroups | None = None,
        group_method: GroupMethod = "sum",
        outputs: VectorLike | Label | None = None,
        include_bias: bool = False,
        with_offset: bool = False,
        sparse_output: bool = False,
        device: Device = "auto",
        n_jobs: int | None = None,
        batch_size: int | Literal["auto"] = "auto",
        verbose: Verbose = "auto",
        random_state: Seed | None = None,
    ) -> None:
        self.estimator = estimator
        self.task = task
        self.cv = cv
        self.background = background
        self.attribution = attribution
        self.model_output = model_output
        self.link_method = link_method
        self.tol = tol
        self.interactions = interactions
        self.feature_groups = feature_groups
        self.group_method = group_method
        self.outputs = outputs
        self.include_bias = include_bias
        self.with_offset = with_offset
        self.sparse_output = sparse_output
        self.device = device
        self.n_jobs = n_jobs
        self.batch_size = batch_size
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: TableLike | None = None, y: Target | None = None, **fit_params: Any) -> Self:
        """Train the model if it needs that, and prepare to explain it.

        Parameters
        ----------
        X : table of shape (n_samples, n_features), default=None
            An array, a list of rows or of dicts, a data frame, a sparse matrix, a GPU array, or
            documents for a ``Pipeline``. A fitted model needs none, except for
            ``feature_importances_`` and for a number as ``background`` or ``interactions``.
        y : array-like, default=None
            The target. A fitted model needs none.
        **fit_params : dict
            Passed to the model's ``fit``, except for ``X_val`` and ``y_val``, which make it stop
            early, and ``groups``, which goes to ``cv`` and to a search.

        Returns
        -------
        self : ShapTransformer
            The fitted transformer.
        """
        with all_or_nothing(self):
            fit(self, None if X is None else table_for_fit(X, self.estimator), y, fit_params)
        return self

    def fit_transform(self, X: TableLike, y: Target | None = None, **fit_params: Any) -> Values:
        """Fit, and return the SHAP values of the same rows.

        If the model is trained here, each row's values come from a copy that was trained without
        that row, as ``cv`` says. They do not add up to ``predict_output``, as the values from
        ``fit(X, y).transform(X)`` do.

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
        with all_or_nothing(self):
            table = table_for_fit(X, self.estimator)
            folds = fit(self, table, y, fit_params)
            if folds is not None:
                with (runtime := runtime_of(self)).preparing():
                    values = cross_fit(folds, self._explainer, runtime, self.sparse_output)
                if values is not None:
                    self.cross_fitted_ = True
                    return values
        return self._transform(table)

    def transform(self, X: TableLike) -> Values:
        """Return each row's SHAP values, in one block of columns for each output.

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
        return self._transform(self._check_input(X))

    def shap_values(
        self, X: TableLike, out: Array | None = None, *, return_std: bool = False
    ) -> Values:
        """Return a SHAP value for each feature or group, in the shape that shap gives.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.
        out : array, default=None
            A float32 array, memory map or GPU array to fill and return. It must have the result's
            shape and be on X's device. It may be float64 if the result would be.
        return_std : bool, default=False
            Returns the standard errors too.

        Returns
        -------
        values : array of shape (n_samples, n_features) or (n_samples, n_features, n_outputs)
            The last axis is there only if there are several outputs.
        std : array of the same shape
            Only with ``return_std``. It is zero unless the values are sampled.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> ShapTransformer().fit(X, y).shap_values(X).shape
        (150, 4, 3)
        """
        check_flag("return_std", return_std)
        table = self._check_input(X)
        answer = self._explainer.values_and_errors if return_std else self._explainer.values
        return answer(table, runtime_of(self), out=out)

    def shap_interaction_values(self, X: TableLike, out: Array | None = None) -> Values:
        """Return each row's symmetric matrix of interactions, whose rows sum to its values.

        The result has n_features squared values for each row and output. The ``interactions``
        parameter gives chosen pairs in far less memory.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.
        out : array, default=None
            As for ``shap_values``. Reusing one saves the time that new memory takes to map.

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
        table = self._check_input(X)
        return self._explainer.values(table, runtime_of(self), interactions=True, out=out)

    def explain(self, X: TableLike, interactions: bool = False) -> Explanation:
        """Return the SHAP values with the features' values and names, for shap's plots.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.
        interactions : bool, default=False
            Gives each row's matrix of interactions, as ``shap_interaction_values`` does.

        Returns
        -------
        explanation : shap.Explanation
            Shaped like ``shap_values(X)``, and never on a GPU. A column of text has codes in
            ``data``, and its labels in ``display_data``. Numeric classes that differ from their
            positions are named like "class 3".

        Examples
        --------
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> ShapTransformer().fit(X, y).explain(X)[:, "bmi"].shape
        (442,)
        """
        table = self._check_input(X)
        return explain_for_plots(self._explainer, table, runtime_of(self), interactions)

    def top_features(
        self,
        X: TableLike,
        k: int = 4,
        direction: Direction = "abs",
        exclude: ColumnKeys = (),
        *,
        as_frame: bool = False,
    ) -> Values:
        """Return the features that contribute most to each row's prediction, largest first.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.
        k : int, default=4
            How many for each row. Memory grows with ``k``, not with the number of features.
        direction : {"abs", "positive", "negative"}, default="abs"
            Rank by size, or only the values that raise or that lower the output.
        exclude : list, default=()
            Features or groups, by name or position, that are never chosen.
        as_frame : bool, default=False
            Returns one data frame instead, of X's library or else of pandas. It has a row for each
            chosen feature of each row, under X's index. Its columns are ``rank`` from 1,
            ``feature``, ``feature_value``, ``shap_value``, and ``output`` if there are several. A
            library that has no index gets the row's position in a column ``row``.

        Returns
        -------
        names : ndarray of shape (n_samples, k) or (n_samples, k, n_outputs)
            The features' names, or None where a row has fewer than ``k`` such values.
        values : ndarray of the same shape
            Their SHAP values, or NaN where a row has fewer.

        Examples
        --------
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> names, values = ShapTransformer().fit(X, y).top_features(X, k=2)
        >>> names.shape, bool((abs(values[:, 0]) >= abs(values[:, 1])).all())
        ((442, 2), True)
        """
        check_flag("as_frame", as_frame)
        table = self._check_input(X)
        if as_frame:
            return reasons_frame(self._explainer, table, runtime_of(self), k, direction, exclude)
        return self._explainer.top(table, runtime_of(self), k, direction, exclude)

    def summarize(
        self,
        X: TableLike,
        by: VectorLike | ColumnKey | None = None,
        sample_weight: Weights | None = None,
        *,
        as_frame: bool = False,
    ) -> Values:
        """Return the mean, the mean absolute value and the spread of ``transform``'s columns.

        The values are summed batch by batch in float64, so they need not all fit in memory.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.
        by : array-like of shape (n_samples,), name or list of names, default=None
            A label for each row, by position, or columns of X. The rows with each label, or each
            tuple of labels, are summarized apart.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row, by position.
        as_frame : bool, default=False
            Returns a data frame instead, of X's library or else of pandas, with a row for each
            ``segment``, ``feature`` and ``output``. It has ``segment`` only with ``by``, and
            ``output`` only if there are several.

        Returns
        -------
        summary : Bunch
            ``mean``, ``mean_abs``, ``std`` (with no correction for degrees of freedom), ``count``
            and ``feature_names``. With ``by``, the first four gain a first axis, whose sorted
            labels are in ``segments``. Rows whose label is missing form the last segment, None.

        Examples
        --------
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> summary = ShapTransformer().fit(X, y).summarize(X, by=X["sex"] > 0)
        >>> summary.segments.tolist(), summary.count.tolist(), summary.mean_abs.shape
        ([False, True], [235, 207], (2, 10))
        """
        check_flag("as_frame", as_frame)
        table = self._check_input(X)
        summary = self._explainer.summary(table, runtime_of(self), by, sample_weight)
        return summary_frame(summary, self._explainer.selection, table) if as_frame else summary

    def predict_output(self, X: TableLike, model_output: Units | None = None) -> Values:
        """Return the model's output, which the values add up to. This needs no background.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.
        model_output : {"raw", "probability", "response"}, default=None
            As in the constructor. None takes the transformer's own ``model_output``.

        Returns
        -------
        outputs : float64 array of shape (n_samples,) or (n_samples, n_outputs)
            The last axis is there only if there are several outputs.

        Examples
        --------
        >>> from sklearn.datasets import load_breast_cancer
        >>> X, y = load_breast_cancer(return_X_y=True)
        >>> shares = ShapTransformer().fit(X, y).predict_output(X, "probability")
        >>> bool(((shares > 0.5) == y).mean() > 0.99)
        True
        """
        if model_output is not None:
            FIT_RULES["model_output"]("model_output", model_output)
        table = self._check_input(X)
        outputs = self._explainer.predict(table, runtime_of(self), model_output)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def loss_values(
        self, X: TableLike, y: Target, *, return_std: bool = False
    ) -> tuple[Values, ...]:
        """Return each feature's contribution to each row's loss. This needs a background.

        The loss is log loss for a classifier, and the squared error of ``predict`` for a regressor,
        whatever ``model_output`` and ``outputs`` are.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.
        y : array-like of shape (n_samples,)
            The true labels, as the model knows them.
        return_std : bool, default=False
            Returns the standard errors too.

        Returns
        -------
        values : array of shape (n_samples, n_features)
            For each feature or group. A positive value makes the loss larger.
        base : array of shape (n_samples,)
            The background's mean loss under that row's label. With the values, it sums to the loss.
        std : array of shape (n_samples, n_features)
            Only with ``return_std``. It is zero unless the values are sampled.

        Examples
        --------
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True)
        >>> transformer = ShapTransformer(task="regression", background=50).fit(X, y)
        >>> values, base = transformer.loss_values(X, y)
        >>> errors = (transformer.estimator_.predict(X) - y) ** 2
        >>> bool(abs(values.sum(axis=1) + base - errors).max() < 0.1)
        True
        """
        check_flag("return_std", return_std)
        table = self._check_input(X)
        return self._explainer.losses(table, y, runtime_of(self), with_errors=return_std)

    def get_feature_names_out(
        self, input_features: Iterable[Any] | None = None
    ) -> NDArray[np.object_]:
        """Return the names of ``transform``'s columns.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The input columns' names. They must equal ``feature_names_in_`` if that is set.

        Returns
        -------
        names : ndarray of str objects
            One for each column.
        """
        self._check_is_ready()
        selection = self._explainer.selection
        if input_features is None:
            return selection.column_names.copy()
        given = [str(name) for name in input_features]
        if list(getattr(self, "feature_names_in_", given)) != given:
            raise ValueError("input_features is not equal to feature_names_in_.")
        if len(given) != self.n_features_in_:
            raise ValueError(
                "input_features should have length equal to number of features "
                f"({self.n_features_in_}), got {len(given)}."
            )
        ensemble = self._explainer.ensemble
        names = names_for_inputs(selection.group_names, selection.features, ensemble, given)
        return replace(selection, group_names=names).column_names

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        """The mean absolute SHAP value of each input column.

        It is computed when it is first read, on a sample of the X given to ``fit``. It measures
        what the model uses, noise included. To select features, use ``ShapSelector``.
        """
        self._check_is_ready()
        features = self._explainer.selection.features
        importances = self._explainer.feature_importances(runtime_of(self))
        if importances is None and features.sources is not None:
            raise AttributeError(
                "feature_importances_ is a mean over rows, and fit was given none. Pass X to fit."
            )
        if importances is None:
            raise AttributeError(
                "feature_importances_ is by input column, but this pipeline cannot be followed: "
                f"{features.why_no_sources}. Average abs(shap_values(X)) instead."
            )
        return importances.copy()

    def _check_is_ready(self) -> None:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check takes longer than a row
            check_is_fitted(self)
        self._check_settings_are_fitted()

    def _check_input(self, X: Any) -> Table:
        self._check_is_ready()
        table = self._explainer.as_table(X)
        check_columns_of_fit(self, table, self._explainer.selection.features)
        return table

    def _transform(self, table: Table) -> Any:
        answer = self._explainer.sparse if self.sparse_output else self._explainer.dense
        return answer(table, runtime_of(self))
