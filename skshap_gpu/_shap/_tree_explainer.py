"""shap's ``TreeExplainer`` interface."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from skshap_gpu._basics._warnings import warn
from skshap_gpu._explain._explanation import import_shap
from skshap_gpu._inputs import Table
from skshap_gpu._models._given import table_for_fit
from skshap_gpu._shap import _options, _pickles
from skshap_gpu._shap._answers import Answers
from skshap_gpu._shap._rows import Rows, as_rows
from skshap_gpu._shap._setup import check_background_would_help, set_up
from skshap_gpu._sklearn._inside import Inside


class TreeExplainer:
    """Exact SHAP values of a tree model, with the interface of ``shap.TreeExplainer``.

    Parameters
    ----------
    model : object
        A fitted model, or the path of a saved one: whatever ``ShapTransformer`` explains.
    data : table, masker or summary, default=None
        The background. A table is used whole. ``shap.maskers.Independent`` gives the rows that it
        kept, and ``shap.kmeans`` its weighted centres.
    model_output : {"raw", "probability", "predict_proba", "log_loss", "predict"}, default="raw"
        What the values add up to. "predict_proba" is "probability" with both classes of a binary
        model. Those two and "log_loss", which is a regressor's squared error, need ``data``.
        "predict" is a regressor's prediction, and needs ``data`` if the model has a link.
    feature_perturbation : {"auto", "interventional", "tree_path_dependent"}, default="auto"
        "auto" is "interventional" if there is ``data``.
    feature_names : list, default=None
        For an ``Explanation`` of rows that have no names of their own.
    approximate, link, linearize_link : default=None
        Accepted as shap accepts them. They change nothing, and warn.
    device : str or list, default="auto"
        "auto", "cpu", "cuda", "cuda:1" and so on, or a list of GPUs to share each call among.
    n_jobs : int, default=None
        Threads. None uses every core that the process may use, up to ``OMP_NUM_THREADS``.

    Attributes
    ----------
    expected_value : float, ndarray or callable
        The mean output, of the trees that the last call used. For "log_loss", a function from a
        label to the background's mean loss under that label.
    data : ndarray, sparse matrix or None
        The background's rows.
    feature_perturbation : str
        "interventional" or "tree_path_dependent".
    model_output : str
        As given.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.ensemble import RandomForestRegressor
    >>> from skshap_gpu import TreeExplainer
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = RandomForestRegressor(10, max_depth=4).fit(X, y)
    >>> explainer = TreeExplainer(model)
    >>> values = explainer.shap_values(X)
    >>> values.shape
    (442, 10)
    >>> bool(abs(values.sum(axis=1) + explainer.expected_value - model.predict(X)).max() < 1e-3)
    True
    """

    def __init__(
        self,
        model: Any,
        data: Any = None,
        model_output: str = "raw",
        feature_perturbation: str = "auto",
        feature_names: Any = None,
        approximate: bool | None = None,
        link: Any = None,
        linearize_link: Any = None,
        *,
        device: Any = "auto",
        n_jobs: int | None = None,
    ) -> None:
        try:
            self.feature_perturbation = _options.settle_perturbation(
                feature_perturbation, model_output, data is not None
            )
        except _options.NoBackgroundError:
            check_background_would_help(model, model_output)
            raise
        _options.warn_of_approximate(approximate)
        _options.warn_of_link(link, linearize_link)
        self.model_output, self.device, self.n_jobs = model_output, device, n_jobs
        self.feature_names = _options.settle_names(feature_names)
        data = data if self.feature_perturbation == "interventional" else None
        self._transformers = set_up(model, data, model_output, device=device, n_jobs=n_jobs)
        self._tree_limit: int | None = None
        self.expected_value: Any = None
        if (usual := self._transformers.usual) is not None:
            self._follow(Answers.of(usual, model_output), None)

    @property
    def data(self) -> Any:
        background = self._transformers.background
        if isinstance(background, list | tuple):
            return np.asarray(background)
        return background.to_numpy() if hasattr(background, "to_numpy") else background

    def __call__(
        self,
        X: Any,
        y: Any = None,
        interactions: bool = False,
        check_additivity: bool = True,
        approximate: bool = False,
    ) -> Any:
        """Return the values with their rows and base values, for shap's plots.

        Parameters
        ----------
        X, y, check_additivity, approximate
            As for ``shap_values``.
        interactions : bool, default=False
            Gives each row's matrix, as ``shap_interaction_values`` does.

        Returns
        -------
        explanation : shap.Explanation
            Always on the host. This is the only method that needs shap installed.
        """
        start = time.perf_counter()
        import_shap("Calling a TreeExplainer")
        _options.warn_of_approximate(approximate)
        answers, rows, table = self._prepare(X, None)
        values, base = answers.values(rows, y, interactions)
        explanation = answers.explanation(rows, table, values, base, self.feature_names)
        explanation.compute_time = time.perf_counter() - start
        return explanation

    def shap_values(
        self,
        X: Any,
        y: Any = None,
        tree_limit: int | None = None,
        approximate: bool = False,
        check_additivity: bool = True,
        from_call: bool = False,
    ) -> Any:
        """Return one value for each row, feature and output.

        Parameters
        ----------
        X : table of shape (n_samples, n_features), or one row
            Whatever ``ShapTransformer`` takes, a ``DMatrix``, or a ``Pool`` of numbers.
        y : array-like of shape (n_samples,), default=None
            The labels, which only ``model_output="log_loss"`` uses.
        tree_limit : int, default=None
            Explains the first trees, in whole rounds. For LightGBM it counts rounds. None stops at
            the model's best round, and -1 takes every tree that it stores.
        approximate : bool, default=False
            True warns, as the values are exact either way.
        check_additivity, from_call : bool
            These change nothing. The trees are always checked against the model's own predictions,
            once, when they are read.

        Returns
        -------
        values : array of shape (n_samples, n_features) or (n_samples, n_features, n_outputs)
            Without the first axis for a single row. Sparse for sparse rows and a LightGBM model
            with one output. A CuPy array for a GPU array.
        """
        _options.warn_of_approximate(approximate)
        answers, rows, _ = self._prepare(X, tree_limit)
        values, _ = answers.values(rows, y, interactions=False)
        return values[0] if rows.is_single else values

    def shap_interaction_values(self, X: Any, y: Any = None, tree_limit: int | None = None) -> Any:
        """Return each row's symmetric matrix of interactions, whose rows sum to its values.

        Parameters
        ----------
        X, y, tree_limit
            As for ``shap_values``.

        Returns
        -------
        values : array of shape (n_samples, n_features, n_features)
            With a last axis for the outputs, if there are several.
        """
        answers, rows, _ = self._prepare(X, tree_limit)
        values, _ = answers.values(rows, y, interactions=True)
        return values[0] if rows.is_single else values

    def __getstate__(self) -> dict[str, Any]:
        return _pickles.to_state(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_pickles.from_state(state))
        if self.model_output == "log_loss":
            self.expected_value = self._expected_loss

    def _prepare(self, X: Any, tree_limit: Any) -> tuple[Answers, Rows, Table]:
        transformers, tree_limit = self._transformers, _options.settle_tree_limit(tree_limit)
        rows = as_rows(X, transformers.takes_documents())
        if rows.has_offset:
            warn(
                f"The offset in this {type(X).__name__} changes no value, and expected_value is "
                "the model's without one. ShapTransformer(model, with_offset=True) gives the "
                "expected value that goes with an offset."
            )
        transformer, table = transformers.for_rows(
            rows, tree_limit, device=self.device, n_jobs=self.n_jobs
        )
        answers = Answers.of(transformer, self.model_output)
        if self.expected_value is None or tree_limit != self._tree_limit:
            self._follow(answers, tree_limit)
        return answers, rows, table

    def _follow(self, answers: Answers, tree_limit: int | None) -> None:
        """As in shap, ``expected_value`` is the one that the latest values add up from."""
        _options.check_names(self.feature_names, answers.n_features)
        is_loss = self.model_output == "log_loss"
        self.expected_value = self._expected_loss if is_loss else answers.expected_value()
        self._tree_limit = tree_limit

    def _expected_loss(self, y: Any) -> Any:
        """The background's mean loss under a label, or under each of several."""
        transformers = self._transformers
        assert transformers.usual is not None  # as there is a background
        background = table_for_fit(
            transformers.background, transformers.model, None, Inside(transformers.usual).ensemble
        )
        # The base does not depend on the row, so any will do.
        X = background.take(np.zeros(np.size(y), np.int64)).source
        answers, rows, _ = self._prepare(X, self._tree_limit)
        base = answers.values(rows, np.ravel(y), interactions=False)[1]
        return base if np.ndim(y) else base[0]
