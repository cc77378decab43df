"""``ShapSelector``, which offers feature selection as a scikit-learn selector."""

from __future__ import annotations

from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted

from skshap_gpu._common import Flags, Indices, warn
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._checksum import with_checksums, without_checksums
from skshap_gpu._explain._prepare import Settings
from skshap_gpu._explain._state import check_format
from skshap_gpu._inputs._arrays import NoRows
from skshap_gpu._inputs._arrow import is_arrow
from skshap_gpu._inputs._narwhals import NarwhalsTable
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._records import DocumentTable
from skshap_gpu._inputs._table import Table
from skshap_gpu._machine._resources import count_threads
from skshap_gpu._models._given import table_for_fit
from skshap_gpu._models._unwrap import is_trained, needs_target
from skshap_gpu._sklearn._contract import SELECTOR_RULES, Contract, check_parameters, seed_of
from skshap_gpu._sklearn._fit import (
    all_or_nothing,
    check_columns_of_fit,
    record_columns,
    what_to_train,
)
from skshap_gpu._training._folds import Folds
from skshap_gpu._training._routing import route
from skshap_gpu._training._select import input_columns, score_columns
from skshap_gpu._types import (
    CrossValidation,
    Device,
    FeatureGroups,
    Model,
    Seed,
    TableLike,
    Target,
    Task,
    Values,
    Verbose,
)

_FORMAT = 1
_CHECKED = ("_support", "scores_", "standard_errors_", "pvalues_", "feature_names_in_")


class ShapSelector(SelectorMixin, Contract):
    """Keeps the columns that lower a tree model's loss on held-out rows by more than chance.

    One model is trained for each fold, and the fall in its held-out loss is divided among the
    columns by their SHAP values. A column of noise earns nothing on average, however much the model
    uses it. Columns that are near copies, with a rank correlation of 0.95 or more, are tested as
    one, so they are kept or dropped together.

    Parameters
    ----------
    estimator : object, default=None
        An unfitted classifier or regressor that ``ShapTransformer`` takes. If it is a ``Pipeline``,
        its input columns are selected. None trains a shallow LightGBM model.
    task : {"auto", "classification", "regression"}, default="auto"
        Whether the default model is a classifier or a regressor. "auto" trains a classifier if y
        holds text, booleans, categories, just two values, or up to 20 different whole numbers.
    cv : int, splitter or list of splits, default=5
        An int gives that many folds, which are fitted to the structure of the rows. They are
        shuffled, but keep together the rows that are duplicates, share a label in ``groups``, or
        seem to come from one source, such as a customer. Rows that drift, as a time series does,
        are tested in consecutive blocks. A splitter is used as it is, and need not test every row.
    alpha : float, default=0.05
        The significance level. It bounds the chance that any column of pure noise is kept.
    max_features : int, default=None
        Of the columns that pass, keeps at most this many, by ``scores_``. Near copies of an earlier
        column come last, and a group counts as one.
    feature_groups : dict, default=None
        Lists under each name the columns of X that are tested, and kept or dropped, as one.
    device : str or list, default="auto"
        Where the values are worked out, as for ``ShapTransformer``.
    n_jobs : int, default=None
        The number of CPU threads. None uses every core that the process may use, up to
        ``OMP_NUM_THREADS``.
    verbose : bool or "auto", default="auto"
        Shows a progress bar. "auto" does once a call has run for two seconds, in a terminal or a
        notebook.
    random_state : int, RandomState or None, default=None
        Seeds the folds, and each part of the estimator that has no seed of its own. None is 0.

    Attributes
    ----------
    scores_ : ndarray of shape (n_features,)
        The mean fall in held-out loss that each column earns: a regressor's own loss, log loss for
        a boosted classifier, and the Brier score for a forest. Columns that are tested as one all
        show their joint figures.
    standard_errors_ : ndarray of shape (n_features,)
        The standard errors of ``scores_``. They allow for the overlap of the folds, and for rows
        that are not independent.
    pvalues_ : ndarray of shape (n_features,)
        The p-value of the hypothesis that the column is noise, before Holm's correction for the
        number of columns. It is small if the score is clearly above zero, or if the column explains
        what the others leave unexplained.
    n_features_in_ : int
        The number of input columns.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of the input columns, if X had names.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from skshap_gpu import ShapSelector
    >>> X, y = make_friedman1(500, 10, random_state=0)
    >>> ShapSelector(random_state=0).fit(X, y).get_support(indices=True).tolist()
    [0, 1, 2, 3, 4]
    """

    _fixed_by_fit = (
        "estimator",
        "task",
        "cv",
        "alpha",
        "max_features",
        "feature_groups",
        "random_state",
    )

    def __init__(
        self,
        estimator: Model | None = None,
        *,
        task: Task = "auto",
        cv: CrossValidation = 5,
        alpha: float = 0.05,
        max_features: int | None = None,
        feature_groups: FeatureGroups | None = None,
        device: Device = "auto",
        n_jobs: int | None = None,
        verbose: Verbose = "auto",
        random_state: Seed | None = None,
    ) -> None:
        self.estimator = estimator
        self.task = task
        self.cv = cv
        self.alpha = alpha
        self.max_features = max_features
        self.feature_groups = feature_groups
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: TableLike, y: Target | None = None, **fit_params: Any) -> Self:
        """Train a model for each fold, and test each column on the rows left out of it.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            An array, a list of rows or of dicts, a data frame, a sparse matrix or a GPU array.
        y : array-like of shape (n_samples,)
            The target.
        **fit_params : dict
            As for ``ShapTransformer.fit``. ``sample_weight`` also weighs the held-out loss, and
            rows that share one of the ``groups`` do not count as independent.

        Returns
        -------
        self : ShapSelector
            The fitted selector.
        """
        with all_or_nothing(self):
            check_parameters(self, SELECTOR_RULES)
            table = table_for_fit(X, self.estimator)
            _check_job(self.estimator, table, y)
            record_columns(self, table)
            n_threads, seed = count_threads(self.n_jobs), seed_of(self.random_state) or 0
            settings = Settings(feature_groups=self.feature_groups, seed=seed)
            arguments = route(self, fit_params)
            estimator, rows = what_to_train(self, table, y, arguments, n_threads)
            folds = Folds(estimator, rows, settings, self.cv, arguments.for_splitter)
            with (runtime := Runtime(self.device, n_threads, verbose=self.verbose)).preparing():
                scores = score_columns(folds, runtime)
            self.scores_ = scores.falls[scores.family_of]
            self.standard_errors_ = scores.standard_errors[scores.family_of]
            self.pvalues_ = scores.pvalues[scores.family_of]
            self._header = table.header
            self._support = scores.support(self.alpha, self.max_features)
        return self

    def transform(self, X: TableLike) -> Values:
        """Return the chosen columns as they were given.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            With the columns that ``fit`` saw.

        Returns
        -------
        chosen : table of shape (n_samples, n_chosen)
            Of X's kind and dtypes. A list of rows becomes an array, and a list of dicts a frame.
        """
        chosen, columns = self.get_support(indices=True), NoRows(self.n_features_in_)
        columns.header = self._header
        table = table_for_fit(X, None, columns)
        check_columns_of_fit(self, table, input_columns(columns))
        if not len(chosen):
            warn(
                "No features were selected: either the data is too noisy or the selection test too "
                "strict. Pass more rows, or raise alpha."
            )
        taken = _take_columns(X, table, chosen)
        # For set_output, scikit-learn passes the result to pandas.DataFrame, which rejects Arrow's.
        outputs = getattr(self, "_sklearn_output_config", {})
        wants_pandas = outputs.get("transform", get_config()["transform_output"]) == "pandas"
        return taken.to_pandas() if wants_pandas and is_arrow(taken) else taken

    def _get_support_mask(self) -> Flags:
        check_is_fitted(self)
        self._check_settings_are_fitted()
        return self._support.copy()

    def __getstate__(self) -> dict[str, Any]:
        return with_checksums({**super().__getstate__(), "_format": _FORMAT}, _CHECKED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = self._with_defaults(state)
        check_format(state.pop("_format", None), _FORMAT, "ShapSelector")
        super().__setstate__(without_checksums(state, "ShapSelector"))


# Pickles then name the class by its public path, which will not change.
ShapSelector.__module__ = "skshap_gpu"


def _check_job(estimator: Any, table: Table, y: Any) -> None:
    if is_trained(estimator):
        raise ValueError(
            "ShapSelector trains a model for each fold, but the estimator is already fitted. Pass "
            "an unfitted one, such as sklearn.base.clone(estimator)."
        )
    if not needs_target(estimator):
        raise ValueError(
            "ShapSelector goes by the loss on a target, which an outlier detector does not have. "
            "Pass a classifier or a regressor."
        )
    if y is None:
        raise ValueError("ShapSelector requires y to be passed, but the target y is None.")
    if isinstance(table, DocumentTable):
        raise ValueError(
            "X holds documents, which have no columns to select. Put the vectorizer before the "
            "selector, in a Pipeline."
        )


def _take_columns(X: Any, table: Table, columns: Indices) -> Any:
    if isinstance(table, PandasTable):
        return table.source.iloc[:, columns]
    if isinstance(table, NarwhalsTable):
        if is_arrow(X):  # the table may hold a plainer copy of it
            return X.select(columns.tolist())
        # Dropping keeps the number of rows even if no column is left.
        frame = nw.from_native(X, eager_only=True)
        return frame.drop(np.delete(frame.columns, columns).tolist()).to_native()
    if sparse.issparse(X):
        return table.source[:, columns].asformat(X.format)
    return (X if isinstance(X, np.ma.MaskedArray) else table.source)[:, columns]
