"""Effect curves, in the shapes of ``sklearn.inspection``."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import Bunch

from skshap_gpu._common import is_integer, is_listing
from skshap_gpu._engines._devices import parse_device
from skshap_gpu._explain._effects import Effects
from skshap_gpu._explain._explainer import Runtime
from skshap_gpu._explain._grids import check_grid_options, custom_axis, numbers_in
from skshap_gpu._explain._h_statistic import find_interactions
from skshap_gpu._explain._prepare import Settings, check_not_empty, read_fitted
from skshap_gpu._explain._state import check_format, without_sessions
from skshap_gpu._explain._targets import as_weights
from skshap_gpu._inputs import to_host
from skshap_gpu._inputs._records import DocumentTable
from skshap_gpu._machine._resources import count_threads
from skshap_gpu._models._given import table_for_fit
from skshap_gpu._models._unwrap import is_trained
from skshap_gpu._models._wrappers._support import check_explainable

EFFECTS_FORMAT = 1

_KINDS = ("average", "individual", "both")
_UNITS = ("auto", "raw", "probability", "response")


class TreeEffects:
    """Exact partial dependence, ICE, accumulated local effects and Friedman's H of a tree model.

    A feature is one of X's columns, by name or by position, also if a ``Pipeline`` encodes it.

    Parameters
    ----------
    model : object
        A fitted model, or the path of a saved one: whatever ``ShapTransformer`` explains.
    X : table of shape (n_samples, n_features)
        The rows to average over. It is not copied, so leave it as it is.
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row in every average.
    model_output : {"auto", "raw", "probability", "response"}, default="auto"
        The units of the curves. "auto" is a classifier's probability, or a regressor's response.
    device : str or list, default="auto"
        "auto", "cpu", "cuda", "cuda:1" and so on, or a list of GPUs to share each call among.
    n_jobs : int, default=None
        Threads. None uses every core that the process may use, up to ``OMP_NUM_THREADS``.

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
        model: Any,
        X: Any,
        *,
        sample_weight: Any = None,
        model_output: Literal["auto", "raw", "probability", "response"] = "auto",
        device: Any = "auto",
        n_jobs: int | None = None,
    ) -> None:
        _check_choice("model_output", model_output, _UNITS)
        parse_device(device)
        check_explainable(model)
        if not is_trained(model):
            raise NotFittedError(f"This {type(model).__name__} is not fitted. Train it first.")
        self.device, self.n_jobs, n_threads = device, n_jobs, count_threads(n_jobs)
        check_not_empty(table := table_for_fit(X, model))
        if isinstance(table, DocumentTable):
            raise TypeError(
                "Documents have no columns to vary. Pass the pipeline's last step, with the matrix "
                "that the others make."
            )
        weights = as_weights(sample_weight, table)
        with table.device():
            fitted = read_fitted(model, table, Settings(n_threads=n_threads))[0]
            natural: Any = "response" if fitted.classes is None else "probability"
            units = natural if model_output == "auto" else model_output
            self._effects = Effects(fitted, table, weights, units, n_threads)
        self._model, self._units, self._labels = fitted.estimator, units, fitted.output_labels
        self._names = list(table.header or range(table.n_columns))

    def partial_dependence(
        self,
        features: Any,
        *,
        kind: Literal["average", "individual", "both"] = "average",
        grid_resolution: int | None = 100,
        percentiles: tuple[float, float] = (0.05, 0.95),
        custom_values: Mapping[Any, Any] | None = None,
    ) -> Bunch:
        """Return what ``sklearn.inspection.partial_dependence`` does with ``method="brute"``.

        Parameters
        ----------
        features : name, position, or a list of one or two
            The columns to vary. A categorical one takes each of its labels, and then any gap.
        kind : {"average", "individual", "both"}, default="average"
            The mean curve, each row's own (ICE), or both.
        grid_resolution : int or None, default=100
            The most points on each axis. None gives one in every step of the model.
        percentiles : pair of floats, default=(0.05, 0.95)
            Where an axis of even steps starts and ends.
        custom_values : dict, default=None
            The points themselves, by feature.

        Returns
        -------
        curves : Bunch
            ``grid_values`` has an array for each feature. ``average`` is (outputs, *axes), and
            ``individual`` is (outputs, n_samples, *axes).
        """
        _check_choice("kind", kind, _KINDS)
        check_grid_options(grid_resolution, percentiles)
        effects, columns = self._effects, self._one_or_two(features)
        if not isinstance(custom_values, Mapping | None):
            raise TypeError("custom_values must be a dict from features to lists of values.")
        given = {self._column(name): own for name, own in (custom_values or {}).items()}
        axes = [
            custom_axis(effects.table, column, given[column])
            if column in given
            else effects.axis(column, grid_resolution, percentiles)
            for column in columns
        ]
        found, shape = Bunch(grid_values=[axis.values for axis in axes]), list(map(len, axes))
        if kind == "average":
            found.average = effects.average(axes, self._runtime()).reshape(-1, *shape)
            return found
        curves = effects.individual(axes, self._runtime())
        found.individual = curves.reshape(*curves.shape[:2], *shape)
        if kind == "both":
            means = curves.mean(axis=1) if effects.weights is None else effects.weights @ curves
            found.average = means.reshape(-1, *shape)
        return found

    def accumulated_local_effects(self, feature: Any, *, bins: int = 20) -> Bunch:
        """Return the curve of a numeric feature that moves each row only within its own bin.

        Unlike partial dependence, it asks the model about no unlikely rows.

        Parameters
        ----------
        feature : name or position
            The column to vary. Rows with a gap in it are left out.
        bins : int, default=20
            The most bins, which hold about equal weight.

        Returns
        -------
        curve : Bunch
            ``grid_values`` lists the array of edges, ``average`` is the centred curve there as
            (outputs, edges), and ``counts`` has the rows in each bin.
        """
        column = self._column(feature)
        edges, curve, counts = self._effects.local_effects(column, bins, self._runtime())
        return Bunch(grid_values=[edges], average=curve, counts=counts)

    def h_statistic(self, features: Any = None) -> Bunch:
        """Return Friedman and Popescu's measures of interaction, in raw units.

        Parameters
        ----------
        features : list, default=None
            The columns to report on. None takes all.

        Returns
        -------
        interactions : Bunch
            ``pairs`` lists those that share a path in some tree, strongest first. ``h_squared`` is
            the share of each pair's variance that is interaction, and ``strength`` that
            interaction's standard deviation. ``overall`` is the share of the model's variance that
            each of ``features`` has with all others. Several outputs add a last axis.
        """
        chosen = np.arange(len(self._names))
        if features is not None:
            listed = features if is_listing(features) else [features]
            chosen = np.array(list(map(self._column, listed)), np.int64)
        found = find_interactions(self._effects, chosen, self._runtime())
        outputs = 0 if len(self._effects.outputs) == 1 else slice(None)
        return Bunch(
            pairs=[(self._names[a], self._names[b]) for a, b in found.pairs.tolist()],
            h_squared=found.h_squared[:, outputs],
            strength=found.strength[:, outputs],
            features=[self._names[column] for column in chosen],
            overall=found.overall[chosen][:, outputs],
        )

    def plot(
        self,
        features: Any,
        *,
        kind: Any = "average",
        target: Any = None,
        grid_resolution: int | None = 100,
        percentiles: tuple[float, float] = (0.05, 0.95),
        custom_values: Mapping[Any, Any] | None = None,
        bins: int = 20,
        subsample: Any = 1000,
        random_state: Any = None,
        **plot_options: Any,
    ) -> Any:
        """Draw a panel for each feature or pair. This needs matplotlib.

        Parameters
        ----------
        features : list
            Of features, and of pairs of features.
        kind : {"average", "individual", "both", "ale"} or a list of them, default="average"
            What each panel shows. Pairs and categories have only an average.
        target : class or position, default=None
            The output to draw, if there are several.
        grid_resolution, percentiles, custom_values, bins
            As for the methods that work the curves out.
        subsample, random_state
            How many of the rows' own curves are drawn, and which.
        **plot_options : dict
            For ``PartialDependenceDisplay.plot``, such as ``ax``, ``n_cols`` and ``centered``.

        Returns
        -------
        display : sklearn.inspection.PartialDependenceDisplay
        """
        from sklearn.inspection import PartialDependenceDisplay  # which is slow to import

        effects, output = self._effects, self._output(target)
        panels = list(map(self._one_or_two, features if is_listing(features) else [features]))
        kinds: list[Any] = [kind] * len(panels) if isinstance(kind, str) else list(kind)
        if len(kinds) != len(panels) or not panels:
            raise ValueError("features must list at least one, and kind be one or one for each.")
        are_labels = [tuple(map(effects.is_categorical, columns)) for columns in panels]
        grid: dict[str, Any] = {"grid_resolution": grid_resolution, "percentiles": percentiles}
        curves = []
        for columns, own_kind, labelled in zip(panels, kinds, are_labels, strict=True):
            _check_panel(own_kind, labelled)
            names = [self._names[column] for column in columns]
            if own_kind == "ale":
                curves.append(self.accumulated_local_effects(names[0], bins=bins))
                continue
            found = self.partial_dependence(
                names, kind=own_kind, custom_values=custom_values, **grid
            )
            if any(labelled):
                found.grid_values = list(map(_as_text, found.grid_values))
            curves.append(found)
        numeric = {c for own in panels for c in own if not effects.is_categorical(c)}
        tenths = np.arange(1, 10) / 10
        display = PartialDependenceDisplay(
            curves,
            features=list(map(tuple, panels)),
            feature_names=list(effects.features.input_names),
            target_idx=output,
            deciles={c: np.nanquantile(numbers_in(effects.table, c), tenths) for c in numeric},
            kind=["average" if own == "ale" else own for own in kinds],
            subsample=subsample,
            random_state=random_state,
            is_categorical=are_labels,
        ).plot(**plot_options)
        for axes, own_kind in zip(display.axes_.ravel(), kinds, strict=False):
            if own_kind == "ale" and axes.get_ylabel():
                axes.set_ylabel("Accumulated local effect")
        return display

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the model and the rows, which are read again."""
        effects = self._effects
        if without_sessions(self._model) is not self._model:
            raise TypeError(
                "This TreeEffects cannot be pickled, as its model cannot. Save the model with its "
                "own library, and make another."
            )
        return {
            "_format": EFFECTS_FORMAT,
            "model": self._model,
            "X": to_host(effects.table.source),
            "sample_weight": effects.weights,
            "model_output": self._units,
            "device": self.device,
            "n_jobs": self.n_jobs,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        check_format(state.pop("_format", None), EFFECTS_FORMAT, "TreeEffects")
        TreeEffects.__init__(self, **state)

    def _runtime(self) -> Runtime:
        return Runtime(self.device, count_threads(self.n_jobs))

    def _column(self, feature: Any) -> int:
        """A label comes before a position, so that results can be passed back in."""
        names, texts = self._names, self._effects.features.input_names
        for known in (names, texts):
            if not isinstance(feature, list | np.ndarray) and feature in known:
                return known.index(feature)
        if is_integer(feature) and 0 <= feature < len(names):
            return int(feature)
        similar = difflib.get_close_matches(str(feature), texts) or texts[:3]
        raise ValueError(
            f"X has no feature {feature!r}. Use a position below {len(names)} or a name, such as "
            f"{', '.join(map(repr, similar))}."
        )

    def _one_or_two(self, features: Any) -> list[int]:
        is_one = not is_listing(features) or (type(features) is tuple and features in self._names)
        columns = list(map(self._column, [features] if is_one else features))
        if not 1 <= len(set(columns)) == len(columns) <= 2:
            raise ValueError(f"features must be one feature, or two that differ; got {features!r}.")
        return columns

    def _output(self, target: Any) -> int:
        if len(self._effects.outputs) == 1:
            return 0
        if target not in (labels := list(self._labels or ())):
            raise ValueError(f"The model has several outputs. Pass one of {labels} as target.")
        return labels.index(target)


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(f'"{choice}"' for choice in choices)
        raise ValueError(f"{name} must be one of {listed}; got {value!r}.")


def _check_panel(kind: str, are_labels: tuple[bool, ...]) -> None:
    _check_choice("kind", kind, (*_KINDS, "ale"))
    if len(set(are_labels)) > 1:
        raise ValueError(
            "A number and a category cannot share a panel. Draw the result of partial_dependence "
            "yourself, with a line for each category."
        )
    if kind != "average" and are_labels != (False,):
        raise ValueError(
            f'kind="{kind}" draws one numeric feature. Pass a list of kinds, with "average" for '
            "pairs and categories."
        )


def _as_text(labels: Any) -> Any:
    return np.array(["(missing)" if x is None or x != x else str(x) for x in labels], object)
