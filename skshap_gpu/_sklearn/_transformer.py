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

    The values explain the model's raw output, before any link. For each output, a row's values
    plus ``expected_value_`` add up to that output.

    The exception is ``fit_transform`` when it trains the model. It then returns out-of-fold values,
    so that the labels do not leak into a pipeline's next step. Those values do not add up to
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
        The kind of default model. "auto" classifies text, booleans, categories, two values, and
        up to 20 whole numbers.
    cv : "auto", None, int, splitter or list of splits, default="auto"
        The folds with which ``fit_transform`` keeps each row's label out of its values. "auto"
        uses 5, unless the model is fitted already or they show that a row's own label makes no
        difference. None never uses folds. Copies of a row share a fold, and so do ``groups``.
    background : table or int, default=None
        None gives path-dependent values. A table gives interventional values against all of its
        rows. An int draws that many rows from the X given to ``fit``.
    attribution : {"shapley", "banzhaf"}, default="shapley"
        Banzhaf values weigh every coalition alike, and do not add up to the output.
    model_output : {"raw", "probability", "response"}, default="raw"
        The units: the sum of the trees, a classifier's ``predict_proba``, or a regressor's
        ``predict``. The last two need a background, unless a regressor has no link.
    link_method : {"auto", "exact", "sample", "rescale"}, default="auto"
        How values get through a link. The first three give the Shapley values of the probability,
        response or loss itself. "exact" takes up to 20 features or joint groups. "sample" takes any
        number, to within ``tol``. "auto" is exact where that costs no more. "rescale" stretches raw
        values until they add up, as shap does, which is quicker but gives other values.
    tol : float, default=0.01
        Sampling adds permutations until a row's largest standard error is at most this share of its
        largest value. Halving it takes up to four times as long.
    interactions : bool, list of pairs or int, default=False
        Adds a column for every pair of features, for the listed pairs (by name or position), or
        for that many of the strongest. A feature's own column keeps what its pairs do not take.
    feature_groups : "input" or dict, default=None
        Gives features one column: those listed under each name, or with "input" those that a
        ``Pipeline`` makes from each of its input columns.
    group_method : {"sum", "joint"}, default="sum"
        "sum" adds up a group's values. "joint" makes the group one player, which is known or
        unknown as a whole.
    outputs : list, default=None
        The classes, or the positions of the outputs, to explain. None explains all.
    include_bias : bool, default=False
        Ends each output's block of columns with the expected value.
    with_offset : bool, default=False
        The model takes an offset, and values plus ``expected_value_`` plus that offset are its raw
        output. This drops XGBoost's intercept, which an offset replaces. It is implied when
        ``fit`` trains with one.
    sparse_output : bool, default=False
        Makes ``transform`` return CSR, which stores only the columns that the model can credit.
    device : str or list, default="auto"
        "auto", "cpu", "cuda", "cuda:1" and so on, or a list of GPUs to share each call among.
        "auto" takes whichever device will answer sooner.
    n_jobs : int, default=None
        Threads. None uses every core that the process may use, up to ``OMP_NUM_THREADS``.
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
    expected_value_ : ndarray of shape (n_outputs_,)
        The model's mean output, over its training rows or over the background.
    feature_importances_ : ndarray of shape (n_features_in_,)
        The mean absolute value for each input column, on a sample of the X given to ``fit``.
        It measures what the model uses, noise included. To select features, use ``ShapSelector``.
    cross_fitted_ : bool
        Whether the last fit was a ``fit_transform`` that returned out-of-fold values.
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
        """
        with all_or_nothing(self):
            fit(self, None if X is None else table_for_fit(X, self.estimator), y, fit_params)
        return self

    def fit_transform(self, X: TableLike, y: Target | None = None, **fit_params: Any) -> Values:
        """Fit, and return the values of the same rows.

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
        return self._transform(self._check_input(X))

    def shap_values(
        self, X: TableLike, out: Array | None = None, *, return_std: bool = False
    ) -> Values:
        """Return one value for each feature, or each group of features, shaped as shap does.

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
        values : array of shape (n_samples, n_features) or (n_samples, n_features, n_outputs_)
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
        """Return the values with the rows' original values and labels, for shap's plots.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.
        interactions : bool, default=False
            Gives each row's matrix of interactions, as ``shap_interaction_values`` does.

        Returns
        -------
        explanation : shap.Explanation
            Shaped like ``shap_values(X)``, and always on the host. A column of text has codes in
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
        """Return the names and values of each row's largest values, largest first.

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
            Gives a frame of X's library, or of pandas, with a row for each reason under X's index:
            ``rank`` from 1, ``feature``, ``feature_value``, ``shap_value``, and ``output`` if there
            are several. A library that has no index gets each position in a column ``row``.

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

        The values are added up in float64 where they are made, and are never held whole.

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
            Gives a frame of X's library, or of pandas, with a row for each ``segment``, ``feature``
            and ``output``. The first is there only with ``by``, and the last if there are several.

        Returns
        -------
        summary : Bunch
            ``mean``, ``mean_abs``, ``std`` (with no correction for degrees of freedom), ``count``
            and ``feature_names``. With ``by``, the first four gain a first axis for the sorted
            ``segments``, of which gaps form the last, as None.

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
        """Return what the values add up to. This needs no background.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            As for ``transform``.
        model_output : {"raw", "probability", "response"}, default=None
            The units. None takes those of the values.

        Returns
        -------
        outputs : float64 array of shape (n_samples,) or (n_samples, n_outputs_)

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
        """Return each feature's part in each row's loss. This needs a background.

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
        """The mean absolute value for each input column, worked out when first read."""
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
