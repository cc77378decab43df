"""shap's ``TreeExplainer`` interface."""

from __future__ import annotations

import pickle
import time
from typing import Any, get_args

import numpy as np
from scipy import sparse

from skshap_gpu._common import check_choice, class_names
from skshap_gpu._engines._devices import parse_device
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._checksum import with_checksums, without_checksums
from skshap_gpu._explain._explanation import import_shap
from skshap_gpu._explain._state import check_format
from skshap_gpu._inputs import to_host
from skshap_gpu._inputs._table import Table
from skshap_gpu._machine._resources import count_threads
from skshap_gpu._models._given import table_for_fit
from skshap_gpu._models._read import preview
from skshap_gpu._models._readers import library_of
from skshap_gpu._models._unwrap import unwrap
from skshap_gpu._models._wrappers._support import check_explainable
from skshap_gpu._shap import _options
from skshap_gpu._shap._answers import Answers, check_offset
from skshap_gpu._shap._explainers import Explainers
from skshap_gpu._shap._model import TreeModel
from skshap_gpu._shap._rows import Rows, as_rows, check_bins
from skshap_gpu._types import (
    BinaryFile,
    Device,
    Explanation,
    Label,
    LinkMethod,
    Model,
    Perturbation,
    Serializer,
    ShapBackground,
    ShapLink,
    ShapOutput,
    ShapRows,
    Target,
    Values,
    VectorLike,
)

# To change the pickle's format, raise this, upgrade older states in __setstate__, and add a pickle
# to tests/pickles. An attribute that is renamed must go on being stored under its old name.
EXPLAINER_FORMAT = 2

# No call has this tree_limit, so storing it as the last one makes the next call set expected_value.
NO_LIMIT_YET = 0
_SETTINGS = ("model", "data", "data_missing", "model_output", "feature_perturbation", "link_method")


class TreeExplainer:
    """Exact SHAP values of a tree model, with the interface of ``shap.TreeExplainer``.

    Parameters
    ----------
    model : object
        A fitted model, or the path of a saved one: whatever ``ShapTransformer`` explains.
    data : table, masker or summary, default=None
        The background: the reference rows that each row is compared with. A table is used whole.
        ``shap.maskers.Independent`` gives the rows that it kept, and ``shap.kmeans`` its weighted
        centres.
    model_output : {"raw", "probability", "predict_proba", "log_loss", "predict"}, default="raw"
        What the values add up to. For NGBoost, a number chooses one parameter of the distribution.

        - "raw" is the sum of the trees, such as log-odds.
        - "probability" is a classifier's probability, and "predict_proba" the same with both
          classes of a binary model. They need ``data``.
        - "log_loss" is the log loss if that is the model's objective, and otherwise the squared
          error. It needs ``data``.
        - "predict" is a regressor's prediction. It needs ``data`` if that is not the sum of the
          trees, as in Poisson regression.
    feature_perturbation : {"auto", "interventional", "tree_path_dependent"}, default="auto"
        How a feature is left out. "interventional" takes its value from each row of ``data``.
        "tree_path_dependent" follows both branches of its splits, weighted by the training rows
        that took each, or by the rows of ``data`` if that is given. "auto" is "interventional" if
        there is ``data``.
    feature_names : list, default=None
        For an ``Explanation`` of rows that have no names of their own.
    approximate : bool, default=None
        True warns, as the values are exact either way.
    link, linearize_link : default=None
        For compatibility with shap. ``link`` can only be the identity.
    link_method : {"rescale", "auto", "exact", "sample"}, default="rescale"
        How the values of a probability or a loss are computed. "rescale" stretches the raw values
        until they add up, which gives shap's numbers. The others give the Shapley values of the
        probability or the loss itself, as in ``ShapTransformer``.
    device : str or list, default="auto"
        "auto", "cpu", "cuda", "cuda:1" and so on, or a list of GPUs to share each call among.
        "auto" takes whichever device will answer sooner.
    n_jobs : int, default=None
        The number of CPU threads. None uses every core that the process may use, up to
        ``OMP_NUM_THREADS``.

    Attributes
    ----------
    expected_value : float, ndarray or callable
        The mean output, of the trees that the last call used. For "log_loss", a function from a
        label to the background's mean loss under that label. After rows whose offsets differ, it
        has one entry for each row.
    data : ndarray, sparse matrix or None
        The background's rows.
    feature_perturbation : str
        "interventional" or "tree_path_dependent".
    model_output : str
        As given.
    model : object
        With shap's ``predict``, ``model_type`` and ``original_model``.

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
        model: Model,
        data: ShapBackground | None = None,
        model_output: ShapOutput | int = "raw",
        feature_perturbation: Perturbation = "auto",
        feature_names: VectorLike | None = None,
        approximate: bool | None = None,
        link: ShapLink | None = None,
        linearize_link: bool | None = None,
        *,
        link_method: LinkMethod = "rescale",
        device: Device = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.feature_perturbation = _options.settle_perturbation(
            model, feature_perturbation, model_output, data is not None
        )
        _options.warn_of_approximate(approximate)
        _options.check_link(link)
        check_choice("link_method", link_method, get_args(LinkMethod))
        self.model_output, self.link_method = model_output, link_method
        self.device, self.n_jobs = device, n_jobs
        self.feature_names = _options.settle_names(feature_names)
        runtime = self._runtime()
        parse_device(device)
        with runtime.preparing():
            self._explainers = Explainers.of(
                model, data, model_output, self.feature_perturbation, link_method
            )
        self._library = _package_of(self._explainers.model)
        self._tree_limit: int | None = None
        self.expected_value: Any = None
        if (default := self._explainers.default) is not None:
            self._follow(Answers(default, model_output, self._library, runtime), None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and "_explainers" in vars(self):
            self._before_setting(name)
        object.__setattr__(self, name, value)

    def _before_setting(self, name: str) -> None:
        raise AttributeError(
            f"A TreeExplainer's values cannot follow a change of {name}. Make a new TreeExplainer."
        )

    @property
    def data(self) -> Values:
        background = self._explainers.background
        if background is None or sparse.issparse(background):
            return None if background is None else background.copy()
        rows = background.to_numpy() if hasattr(background, "to_numpy") else background
        if not isinstance(rows, np.ndarray | list | tuple):
            return rows
        rows = np.asanyarray(rows).view()
        rows.flags.writeable = False  # an edit would have no effect on the values
        return rows

    @property
    def model(self) -> TreeModel:
        return TreeModel(self.model_output, self._explainers.model, self._library, self._answers)

    def __call__(
        self,
        X: ShapRows,
        y: Target | Label | None = None,
        interactions: bool = False,
        check_additivity: bool = True,
        approximate: bool = False,
    ) -> Explanation:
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
            Never on a GPU. This is the only method that needs shap installed.
        """
        start = time.perf_counter()
        import_shap("Calling a TreeExplainer")
        _options.warn_of_approximate(approximate)
        answers, rows, table = self._prepare(X, None, check_additivity)
        values, base = answers.values(rows, table, y, interactions)
        explanation = answers.explanation(rows, table, values, base, self.feature_names)
        explanation.compute_time = time.perf_counter() - start
        return explanation

    def shap_values(
        self,
        X: ShapRows,
        y: Target | Label | None = None,
        tree_limit: int | None = None,
        approximate: bool = False,
        check_additivity: bool = True,
        from_call: bool = False,
    ) -> Values:
        """Return a SHAP value for each row, feature and output.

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
        check_additivity : bool, default=True
            Raises ``ValueError`` if the model has changed since its trees were read and checked
            against its predictions. False saves that time, and explains the trees as they were.
        from_call : bool
            Ignored. It is accepted for compatibility with shap.

        Returns
        -------
        values : array of shape (n_samples, n_features) or (n_samples, n_features, n_outputs)
            Without the first axis for a single row. Sparse for sparse rows and a LightGBM model
            with one output. A CuPy array for a GPU array.
        """
        _options.warn_of_approximate(approximate)
        answers, rows, table = self._prepare(X, tree_limit, check_additivity)
        values, _ = answers.values(rows, table, y, interactions=False)
        return values[0] if rows.is_single else values

    def shap_interaction_values(
        self, X: ShapRows, y: Target | Label | None = None, tree_limit: int | None = None
    ) -> Values:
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
        answers, rows, table = self._prepare(X, tree_limit)
        values, _ = answers.values(rows, table, y, interactions=True)
        return values[0] if rows.is_single else values

    def assert_additivity(self, phi: Values, model_output: VectorLike | float) -> None:
        """Raise ``ValueError`` unless the values and ``expected_value`` add up to the outputs.

        Parameters
        ----------
        phi : array, or list with an array for each output
            As ``shap_values`` returns them.
        model_output : array of shape (n_samples,) or (n_samples, n_outputs)
            As in shap, each may be off by 0.01 and by 1% of itself.
        """
        if callable(self.expected_value):
            raise ValueError(
                "A loss's base depends on each row's label. Compare the sums plus "
                "expected_value(y) with model.predict(X, y)."
            )
        values = np.stack(phi, axis=-1) if isinstance(phi, list) else phi
        default, runtime = self._explainers.default, self._runtime()
        assert default is not None  # since the explainer has given values
        by_output = len(Answers(default, self.model_output, self._library, runtime).by_output()) > 1
        sums = np.ravel(to_host(values.sum(axis=-2 if by_output else -1)) + self.expected_value)
        if (outputs := np.ravel(to_host(model_output))).shape != sums.shape:
            raise ValueError(
                f"The values have {sums.size} sums, but model_output has {outputs.size} numbers. "
                "Pass the outputs for the same rows."
            )
        if (is_off := ~np.isclose(sums, outputs, rtol=1e-2, atol=1e-2)).any():
            raise ValueError(
                f"The values add up to {sums[is_off][0]:.6g} where model_output is "
                f"{outputs[is_off][0]:.6g}. Compare the same rows, in the explainer's units, as "
                "its model.predict gives them."
            )

    @staticmethod
    def supports_model_with_masker(model: Model, masker: ShapBackground | None) -> bool:
        """Return whether it explains this fitted model, with None or an ``Independent`` masker."""
        if masker is not None and "shap.Independent" not in class_names(masker):
            return False
        try:
            check_explainable(model)
            members = preview(model).members
        except (OSError, TypeError, ValueError):
            return False
        if masker is None:
            return all(member.forest.has_cover for member in members)
        return not any(member.why_splits_mix_columns for member in members)

    def save(
        self,
        out_file: BinaryFile,
        model_saver: Serializer | None = None,
        masker_saver: Serializer | None = None,
    ) -> None:
        """Write the explainer to a file, as a pickle.

        Parameters
        ----------
        out_file : file
            Open for writing in binary mode.
        model_saver, masker_saver : default=None
            Ignored. They are accepted for compatibility with shap.
        """
        pickle.dump(self, out_file)

    @classmethod
    def load(
        cls,
        in_file: BinaryFile,
        model_loader: Serializer | None = None,
        masker_loader: Serializer | None = None,
        instantiate: bool = True,
    ) -> Any:
        """Read what ``save`` wrote. That is a pickle, so load only a file that you trust.

        Parameters
        ----------
        in_file : file
            Open for reading in binary mode.
        model_loader, masker_loader : default=None
            Ignored. They are accepted for compatibility with shap.
        instantiate : bool, default=True
            False returns the arguments that would make the explainer, in its place.
        """
        found = pickle.load(in_file)
        if isinstance(found, type) and issubclass(found, TreeExplainer):  # under accelerate_shap
            found = pickle.load(in_file)
        if not isinstance(found, TreeExplainer):
            raise ValueError(
                "This file was not written by the save of skshap_gpu's TreeExplainer. Load one of "
                "shap's with shap.Explainer.load."
            )
        if instantiate:
            return found
        if found._explainers.weights is not None:
            raise ValueError(
                "This explainer's background has weights, which its arguments would lose. Load it "
                "with instantiate=True."
            )
        names = (
            "model_output",
            "feature_perturbation",
            "feature_names",
            "link_method",
            "device",
            "n_jobs",
        )
        given = {"model": found._explainers.model, "data": found._explainers.background}
        return given | {name: getattr(found, name) for name in names}

    def __getstate__(self) -> dict[str, Any]:
        stored = self._explainers.to_state(self._runtime())
        state = vars(self) | {"_format": EXPLAINER_FORMAT, "_explainers": stored}
        if callable(self.expected_value):  # a method, whose private name must not be pickled
            state["expected_value"] = None
        if self._explainers.is_in_doubt():  # the pickled model may no longer match the trees
            state["_is_in_doubt"] = True
        return with_checksums(state, ("_explainers", "expected_value"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"link_method": "rescale"} | state  # which older pickles lack
        check_format(number := state.pop("_format", None), EXPLAINER_FORMAT, "TreeExplainer")
        state = without_checksums(state, "TreeExplainer")
        if number == 1:
            explainers = Explainers.from_format_1(state.pop("_transformers", None))
            state["_library"] = _package_of(explainers.model)
        else:
            explainers = Explainers.from_state(state.get("_explainers"))
        if state.pop("_is_in_doubt", False):
            explainers.doubt()
        vars(self).update(state, _explainers=explainers)
        explainers.follow(self.model_output, self.feature_perturbation, self.link_method)
        if self.model_output == "log_loss":
            self.expected_value = self._expected_loss

    def _runtime(self) -> Runtime:
        return Runtime(self.device, count_threads(self.n_jobs))

    def _prepare(
        self, X: Any, tree_limit: Any, checks_model: bool = False
    ) -> tuple[Answers, Rows, Table]:
        answers, rows, table = self._answers(X, tree_limit, checks_model)
        tree_limit = _options.settle_tree_limit(tree_limit)
        if self.expected_value is None or tree_limit != self._tree_limit:
            self._follow(answers, tree_limit)
        if rows.offset is not None:
            check_offset(rows, self._library, self.model_output)
            bases = answers.bases(rows, table.n_rows)
            self.expected_value = bases[0] if (bases == bases[0]).all() else bases
            self._tree_limit = NO_LIMIT_YET
        return answers, rows, table

    def _answers(
        self, X: Any, tree_limit: Any, checks_model: bool = False
    ) -> tuple[Answers, Rows, Table]:
        runtime, tree_limit = self._runtime(), _options.settle_tree_limit(tree_limit)
        rows = as_rows(X, self._explainers.takes_documents())
        with runtime.preparing():
            explainer, table = self._explainers.for_rows(rows, tree_limit)
            check_bins(rows, explainer.ensemble)
            if checks_model:
                self._explainers.check_current(explainer, rows, table, tree_limit)
        return Answers(explainer, self.model_output, self._library, runtime), rows, table

    def _follow(self, answers: Answers, tree_limit: int | None) -> None:
        """Updates ``expected_value``, which as in shap is the base of the latest call's values."""
        if not self._explainers.takes_any_width():
            _options.check_names(self.feature_names, len(answers.explainer.selection.group_names))
        is_loss = self.model_output == "log_loss"
        self.expected_value = self._expected_loss if is_loss else answers.expected_value()
        self._tree_limit = tree_limit

    def _expected_loss(self, y: Any) -> Any:
        """Returns the background's mean loss under a label, or under each of several."""
        explainers = self._explainers
        assert explainers.default is not None  # as there is a background
        # A loss's base does not depend on the row, so any row will do.
        background = table_for_fit(
            explainers.background, explainers.model, None, explainers.default.ensemble
        )
        X = background.take(np.zeros(np.size(y), np.int64)).source
        answers, rows, table = self._prepare(X, self._tree_limit)
        base = answers.values(rows, table, np.ravel(y), interactions=False)[1]
        return base if np.ndim(y) else base[0]


def _package_of(model: Any) -> str | None:
    library = library_of(unwrap(model)[1])
    return None if library is None else library.package
