"""Effect curves, in the shapes of ``sklearn.inspection``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import Bunch

from skshap_gpu._common import Indices, check_choice, is_integer
from skshap_gpu._engines._devices import parse_device
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._checksum import with_checksums, without_checksums
from skshap_gpu._explain._effects import Effects, checked_units, outputs_with_curves
from skshap_gpu._explain._grids import check_grid_options
from skshap_gpu._explain._h_statistic import find_interactions
from skshap_gpu._explain._origin import Origin
from skshap_gpu._explain._prepare import Settings, check_not_empty, read_fitted
from skshap_gpu._explain._state import FORMAT, check_format, damaged, from_state, to_state
from skshap_gpu._explain._targets import as_weights
from skshap_gpu._forest._rules import Labels
from skshap_gpu._inputs import as_table, to_host
from skshap_gpu._inputs._records import DocumentTable, RecordTable
from skshap_gpu._inputs._table import Table
from skshap_gpu._machine._resources import count_threads
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Units
from skshap_gpu._models._given import table_for_fit
from skshap_gpu._models._read import given_offset
from skshap_gpu._models._unwrap import is_trained, thaw
from skshap_gpu._models._wrappers._support import check_explainable
from skshap_gpu._sklearn._contract import RUNTIME_RULES, check_flag
from skshap_gpu._sklearn._effect_features import FeatureNames
from skshap_gpu._sklearn._effect_plots import Panel, draw_panels, name_for_axis
from skshap_gpu._sklearn._transformer import ShapTransformer
from skshap_gpu._types import (
    ColumnKey,
    ColumnKeys,
    CurveKind,
    CurveUnits,
    CustomValues,
    Device,
    Label,
    Model,
    PanelKind,
    Seed,
    TableLike,
    Verbose,
    Weights,
)

if TYPE_CHECKING:
    from sklearn.inspection import PartialDependenceDisplay

EFFECTS_FORMAT = 2
_CHECKED_KEYS = ("trees", "X", "sample_weight")

_CHECKED_ROWS = 128  # to compare a transformer's model with its trees in new units


class TreeEffects:
    """Exact partial dependence, ICE, accumulated local effects and Friedman's H of a tree model.

    These show how a prediction changes as a feature varies. ICE (individual conditional
    expectation) is one row's curve, and partial dependence is the mean of those curves. Accumulated
    local effects (ALE) suit correlated features better. Friedman's H measures how strongly features
    interact.

    A feature is one of X's columns, by name or by position, even if a ``Pipeline`` encodes it.

    Parameters
    ----------
    model : object
        A fitted model, or the path of a saved one: whatever ``ShapTransformer`` explains. Or a
        fitted ``ShapTransformer``, with its encoders, its offset and its ``outputs``.
    X : table of shape (n_samples, n_features)
        The rows to average over. They are copied, unless they are in a memory map.
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row in every average.
    model_output : {"auto", "raw", "probability", "response"}, default="auto"
        What the curves show: the sum of the trees, a classifier's ``predict_proba``, or a
        regressor's ``predict``. "auto" takes the second or the third. It falls back to "raw" if the
        way from the trees' sum to the prediction is not supported, as for ``IsolationForest``.
    with_offset : bool, default=False
        Set this if you give the model an offset for each row (``base_margin``, ``init_score`` or
        ``baseline``). The curves are then those of a zero offset. This drops XGBoost's intercept,
        which an offset replaces.
    device : str or list, default="auto"
        "auto", "cpu", "cuda", "cuda:1" and so on, or a list of GPUs to share each call among.
        "auto" takes whichever device will answer sooner.
    n_jobs : int, default=None
        The number of CPU threads. None uses every core that the process may use, up to
        ``OMP_NUM_THREADS``.
    verbose : bool or "auto", default="auto"
        Shows a progress bar. "auto" does once a call has run for two seconds, in a terminal or a
        notebook.

    Attributes
    ----------
    model_output : {"raw", "probability", "response"}
        What the curves show, with "auto" replaced by what it chose.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.ensemble import RandomForestRegressor
    >>> from skshap_gpu import TreeEffects
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> effects = TreeEffects(RandomForestRegressor(10, max_depth=4).fit(X, y), X)
    >>> effects.partial_dependence("bmi", kind="both").individual.shape
    (1, 442, 100)
    """

    def __init__(
        self,
        model: Model,
        X: TableLike,
        *,
        sample_weight: Weights | None = None,
        model_output: CurveUnits = "auto",
        with_offset: bool = False,
        device: Device = "auto",
        n_jobs: int | None = None,
        verbose: Verbose = "auto",
    ) -> None:
        check_choice("model_output", model_output, get_args(CurveUnits))
        check_flag("with_offset", with_offset)
        parse_device(device)
        RUNTIME_RULES["verbose"]("verbose", verbose)
        self.device, self.n_jobs, self.verbose = device, n_jobs, verbose
        is_transformer = isinstance(thaw(model), ShapTransformer)
        read = _read_transformer if is_transformer else _read_model
        with self._runtime().preparing():
            fitted, table, outputs, labels = read(model, X)
        weights = as_weights(sample_weight, table)
        fitted = given_offset(fitted) if with_offset and not fitted.has_offset else fitted
        with table.device(), self._runtime().preparing():
            # Results that depend on the rows are cached, so the rows must not change between calls.
            table = table if isinstance(X, np.memmap) else table.take(np.arange(table.n_rows))
            units = checked_units(fitted, model_output)
            effects = Effects.of(fitted.ensemble, outputs, units, table, weights)
            effects.check_rows()
        self._hold(effects, labels or _last_class(fitted))

    def partial_dependence(
        self,
        features: ColumnKeys,
        *,
        kind: CurveKind = "average",
        grid_resolution: int | None = 100,
        percentiles: tuple[float, float] = (0.05, 0.95),
        custom_values: CustomValues | None = None,
    ) -> Bunch:
        """Return what ``sklearn.inspection.partial_dependence`` does with ``method="brute"``.

        Parameters
        ----------
        features : name, position, a list of one or two, or a mask
            The columns to vary. A categorical one takes each of its labels, and then the missing
            value if X has any.
        kind : {"average", "individual", "both"}, default="average"
            The mean curve, each row's own (ICE), or both.
        grid_resolution : int or None, default=100
            The most points on each axis. None gives a point between every two neighbouring
            thresholds of the model, and beyond the first and the last.
        percentiles : pair of floats, default=(0.05, 0.95)
            The quantiles of a feature at which its evenly spaced grid starts and ends.
        custom_values : dict, default=None
            Maps a feature to the points of its grid. None, NaN and a masked cell stand for a
            missing value.

        Returns
        -------
        curves : Bunch
            ``grid_values`` has an array for each feature. ``average`` has the shape ``(n_outputs,
            *grid_shape)``, and ``individual`` the shape ``(n_outputs, n_samples, *grid_shape)``.
        """
        check_choice("kind", kind, get_args(CurveKind))
        check_grid_options(grid_resolution, percentiles)
        columns = self._names.one_or_two(features)
        given = self._names.custom_values(custom_values, columns)
        with self._running() as runtime:
            return self._dependence(columns, kind, given, grid_resolution, percentiles, runtime)

    def accumulated_local_effects(
        self, feature: ColumnKey, *, bins: int | Literal["auto"] = "auto"
    ) -> Bunch:
        """Return the accumulated local effects (ALE) of a feature whose values have an order.

        The feature is cut into bins, and each row is moved only between the edges of its own bin.
        So the model is not asked about unrealistic rows, as partial dependence asks it when
        features are correlated.

        Parameters
        ----------
        feature : name or position
            The column to vary. Rows in which it is missing are left out.
        bins : int or "auto", default="auto"
            The most bins, each of which holds about the same weight of rows. For a discrete column,
            "auto" puts an edge at each value. For any other it takes 20 to 100 bins, gives only one
            to a value that many rows share, and divides any that are wide.

        Returns
        -------
        curve : Bunch
            ``grid_values`` is a list that holds the array of the bins' edges. ``average`` is the
            centred curve at those edges, of shape ``(n_outputs, n_edges)``. ``counts`` has the
            number of rows in each bin.
        """
        column = self._names.column(feature, "feature")
        with self._running() as runtime:
            return self._local_effects(column, bins, runtime)

    def h_statistic(self, features: ColumnKeys | None = None) -> Bunch:
        """Return Friedman's H, which measures how features interact in the model's raw output.

        Parameters
        ----------
        features : list or mask, default=None
            The columns to report on. None takes all.

        Returns
        -------
        interactions : Bunch
            With these fields. If there are several outputs, the numbers gain a last axis.

            - ``pairs``: the pairs of features that share a path in some tree, strongest first.
            - ``h_squared``: the fraction of each pair's variance that is due to interaction.
            - ``strength``: the standard deviation of each pair's interaction.
            - ``features``: the columns that are reported on.
            - ``overall``: for each of those, the fraction of the model's variance that is due to
              its interactions with all other features.
        """
        chosen = np.arange(len(self._names))
        if features is not None:
            chosen = np.array(self._names.columns(features), np.int64)
        with self._running() as runtime:
            found = find_interactions(self._effects, chosen, runtime)
        outputs = 0 if len(self._effects.outputs) == 1 else slice(None)
        return Bunch(
            pairs=[tuple(map(self._names.name, pair)) for pair in found.pairs.tolist()],
            h_squared=found.h_squared[:, outputs],
            strength=found.strength[:, outputs],
            features=list(map(self._names.name, chosen.tolist())),
            overall=found.overall[chosen][:, outputs],
        )

    def plot(
        self,
        features: ColumnKeys,
        *,
        kind: PanelKind | Sequence[str] = "average",
        target: Label | None = None,
        grid_resolution: int | None = 100,
        percentiles: tuple[float, float] = (0.05, 0.95),
        custom_values: CustomValues | None = None,
        bins: int | Literal["auto"] = "auto",
        subsample: float | None = 1000,
        random_state: Seed | None = None,
        **plot_options: Any,
    ) -> PartialDependenceDisplay:
        """Draw a panel for each feature or pair. This needs matplotlib.

        Without ``ax``, the figure is sized for its panels and their labels. Panels of partial
        dependence share a scale, and those of ALE share another.

        Parameters
        ----------
        features : list
            A feature, or a pair of features, for each panel.
        kind : {"average", "individual", "both", "ale"} or a list of them, default="average"
            What each panel shows. Pairs and categories, other than booleans, have only an average.
        target : class or position, default=None
            The output to draw, if there are several.
        grid_resolution, percentiles, custom_values, bins
            As for ``partial_dependence`` and ``accumulated_local_effects``.
        subsample : int, float or None, default=1000
            How many of the rows' own (ICE) curves are drawn, as a count or a fraction. None draws
            them all.
        random_state : int, RandomState or None, default=None
            Seeds the choice of those curves.
        **plot_options : dict
            For ``PartialDependenceDisplay.plot``, such as ``ax``, ``n_cols`` and ``centered``.

        Returns
        -------
        display : sklearn.inspection.PartialDependenceDisplay
            With the figure in ``figure_``, and its panels in ``axes_``.
        """
        from sklearn.inspection import PartialDependenceDisplay  # which is slow to import

        output, chosen = self._output(target), self._names.panels(features)
        kinds: list[Any] = [kind] * len(chosen) if isinstance(kind, str) else list(kind)
        if len(kinds) != len(chosen) or not chosen:
            raise ValueError("features must list at least one, and kind be one or one for each.")
        panels = []
        for columns, panel_kind in zip(chosen, kinds, strict=True):
            check_choice("kind", panel_kind, get_args(PanelKind))
            panels.append(Panel(list(map(self._effects.variable, columns)), panel_kind))
        check_grid_options(grid_resolution, percentiles)
        on_grids = {c for panel in panels if panel.kind != "ale" for c in panel.columns}
        given = self._names.custom_values(custom_values, on_grids)
        with self._running() as whole:
            runtime, grid = whole.shared_among(len(panels)), (given, grid_resolution, percentiles)
            curves = [
                self._local_effects(panel.columns[0], bins, runtime)
                if panel.kind == "ale"
                else self._dependence(panel.columns, panel.kind, *grid, runtime)
                for panel in panels
            ]
        display = PartialDependenceDisplay(
            list(map(Panel.drawable, panels, curves)),
            features=[panel.columns for panel in panels],
            feature_names=list(map(name_for_axis, self._names.texts)),
            target_idx=output,
            deciles={c: tenths for panel in panels for c, tenths in panel.deciles().items()},
            kind=["average" if each == "ale" else each for each in kinds],
            subsample=subsample,
            random_state=random_state,
            is_categorical=[(panel.has_categories,) * len(panel.columns) for panel in panels],
        )
        labels = self._labels or ()
        output_name = str(labels[output]) if len(labels) > 1 else None
        return draw_panels(display, panels, curves, output_name, plot_options)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the trees and the rows, and not the model, which may have changed."""
        effects = self._effects
        state = {
            "trees_format": FORMAT,
            "trees": to_state(effects.explainer, self._runtime()),
            "output_labels": self._labels,
            "X": to_host(effects.table.source),
            "sample_weight": effects.weights,
            "model_output": self.model_output,
            "device": self.device,
            "n_jobs": self.n_jobs,
            "verbose": self.verbose,
        }
        return with_checksums(state | {"_format": EFFECTS_FORMAT}, _CHECKED_KEYS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"verbose": False} | state  # older pickles showed no progress
        check_format(number := state.pop("_format", None), EFFECTS_FORMAT, "TreeEffects")
        if number == 1:
            self._load_format_1(state)
            return
        state = without_checksums(state, "TreeEffects")
        check_format(state.get("trees_format"), FORMAT, "TreeEffects")
        try:
            explainer = from_state(state["trees"], "TreeEffects", state["trees_format"], Origin())
            self.device, self.n_jobs, self.verbose = (
                state["device"],
                state["n_jobs"],
                state["verbose"],
            )
            units, labels = state["model_output"], state["output_labels"]
            weights = as_weights(state["sample_weight"], table := as_table(state["X"]))
        except KeyError as error:
            raise damaged("TreeEffects", repr(error)) from error
        self._hold(Effects(explainer, units, table, weights), labels)

    def _load_format_1(self, state: dict[str, Any]) -> None:
        """Format 1 stored the model itself, so its trees are read again.

        The release that wrote the pickle has already accepted the model and the rows. Today's
        checks of them are stricter, and must not stop the pickle from loading.
        """
        self.device, self.n_jobs, self.verbose = state["device"], state["n_jobs"], state["verbose"]
        with self._runtime().preparing():
            fitted, table, outputs, labels = _read_model(state["model"], state["X"])
            # That release took XGBoost's unsorted quantiles for the response, and they are raw.
            units: Units = state["model_output"] if fitted.ensemble.knows_links else "raw"
            weights = as_weights(state["sample_weight"], table)
            effects = Effects.of(fitted.ensemble, outputs, units, table, weights)
        self._hold(effects, labels or _last_class(fitted))

    @property
    def model_output(self) -> Units:
        """What the curves show, with "auto" replaced by what it chose."""
        return self._effects.units

    def _hold(self, effects: Effects, labels: Labels | None) -> None:
        """``labels`` names the outputs that have curves, and is None for a regressor's only one."""
        self._effects, self._labels = effects, labels
        self._names = FeatureNames(effects.table.header, effects.features.input_names)

    def _runtime(self) -> Runtime:
        return Runtime(self.device, count_threads(self.n_jobs), verbose=self.verbose)

    @contextmanager
    def _running(self) -> Iterator[Runtime]:
        """Yields the runtime of one call, whose progress is counted in the rows of X."""
        runtime = self._runtime()
        with runtime.with_progress(self._effects.table.n_rows) as shown, runtime.preparing():
            yield shown

    def _dependence(
        self,
        columns: Sequence[int],
        kind: str,
        given: dict[int, Any],
        resolution: int | None,
        percentiles: Any,
        runtime: Runtime,
    ) -> Bunch:
        effects = self._effects
        axes = [
            effects.variable(column).custom_axis(given[column])
            if column in given
            else effects.axis(column, resolution, percentiles)
            for column in columns
        ]
        curves = (effects.average if kind == "average" else effects.individual)(axes, runtime)
        found, shape = Bunch(grid_values=[axis.values for axis in axes]), list(map(len, axes))
        if kind == "average":
            found.average = curves.reshape(-1, *shape)
            return found
        found.individual = curves.reshape(*curves.shape[:2], *shape)
        if kind == "both":
            means = curves.mean(axis=1) if effects.weights is None else effects.weights @ curves
            found.average = means.reshape(-1, *shape)
        return found

    def _local_effects(self, column: int, bins: int | str, runtime: Runtime) -> Bunch:
        edges, curve, counts = self._effects.local_effects(column, bins, runtime)
        return Bunch(grid_values=[edges], average=curve, counts=counts)

    def _output(self, target: Any) -> int:
        """Among numeric classes a number is always a class, and otherwise a position."""
        labels = list(self._labels or [target])
        if target in labels or (target is None and len(labels) == 1):
            return 0 if target is None else labels.index(target)
        has_numbers = any(isinstance(label, int | float) for label in labels)
        if is_integer(target) and 0 <= target < len(labels) and not has_numbers:
            return int(target)
        raise ValueError(
            f"The curves are for {labels}. Pass one of those as target; got {target!r}."
        )


_Reading = tuple[FittedModel, Table, Indices, Labels | None]


def _read_model(model: Any, X: Any) -> _Reading:
    """Returns the model, X, the outputs that get curves, and their labels."""
    check_explainable(model)
    if not is_trained(model):
        raise NotFittedError(f"This {type(model).__name__} is not fitted. Train it first.")
    _check_rows(table := table_for_fit(X, model))
    with table.device():
        fitted = read_fitted(model, table, Settings())[0]
    outputs, labels = outputs_with_curves(fitted), fitted.output_labels
    return fitted, table, outputs, labels and tuple(labels[output] for output in outputs)


def _read_transformer(transformer: Any, X: Any) -> _Reading:
    """Returns what ``_read_model`` does, from the trees and encoders that a transformer holds."""
    table = thaw(transformer)._check_input(X)
    explainer = thaw(transformer)._explainer
    ensemble, request = explainer.ensemble, explainer.request
    table = table_to_vary(ensemble, table)

    def verify(units: Units) -> bool:
        """Checks the model in these units, as the transformer does when it first uses them."""
        explainer.origin.verify(table.take(slice(_CHECKED_ROWS)), units)
        return True

    fitted = FittedModel(
        explainer.origin.estimator,
        ensemble,
        explainer.origin.classes,
        has_offset=request.has_offset,
        verify=verify,
    )
    outputs, labels = request.outputs, explainer.selection.output_labels
    if np.array_equal(outputs, range(ensemble.n_outputs)):
        outputs = outputs_with_curves(fitted)
        labels = labels and tuple(labels[output] for output in outputs)
    return fitted, table, outputs, labels


def table_to_vary(ensemble: Ensemble, table: Table) -> Table:
    """Returns the table in a form whose columns can be replaced, which records are not."""
    _check_rows(table)
    if not isinstance(table, RecordTable):
        return table
    header = table.header or range(table.n_columns)
    return as_table(table.as_frame(ensemble.trained_gaps.none_columns(header, table.source)))


def _last_class(model: FittedModel) -> Labels | None:
    return None if model.classes is None else tuple(np.ravel(model.classes).tolist()[-1:])


def _check_rows(table: Table) -> None:
    check_not_empty(table)
    if isinstance(table, DocumentTable):
        raise TypeError(
            "Documents have no columns to vary. Pass the pipeline's last step, with the matrix "
            "that the others make."
        )
