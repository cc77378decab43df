"""Puts effect curves into the form that scikit-learn's ``PartialDependenceDisplay`` draws."""

from __future__ import annotations

import datetime
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Bunch

from skshap_gpu._common import Floats
from skshap_gpu._explain._grids import Booleans, Dates, Labels, Variable

_TENTHS = np.arange(1, 10) / 10
_DURATIONS = (datetime.timedelta, np.timedelta64)


@dataclass(frozen=True)
class Panel:
    """One plot of one or two features, which converts their curves and labels its axes."""

    variables: list[Variable]
    kind: str

    def __post_init__(self) -> None:
        if self.has_categories and not all(isinstance(each, Labels) for each in self.variables):
            raise ValueError(
                "A number and a category cannot share a panel. Draw the result of "
                "partial_dependence yourself, with a line for each category."
            )
        if self.kind != "average" and (self.has_categories or len(self.variables) > 1):
            raise ValueError(
                f'kind="{self.kind}" draws one numeric feature. Pass a list of kinds, with '
                '"average" for pairs and categories.'
            )

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(variable.column for variable in self.variables)

    @property
    def has_categories(self) -> bool:
        """A boolean is drawn as a category where it can be, and otherwise as 0 and 1."""
        kinds = set(map(type, self.variables))
        return Labels in kinds or (kinds == {Booleans} and self.kind == "average")

    def drawable(self, curves: Bunch) -> Bunch:
        """Returns the curves on axes of text or of finite numbers."""
        if self.has_categories:
            texts = list(map(_as_text, self.variables, curves.grid_values))
            return Bunch(**curves | {"grid_values": texts})
        found = Bunch(**curves | {"grid_values": []})
        for axis, variable in enumerate(self.variables):
            numbers = _as_numbers(variable, curves.grid_values[axis])
            found.grid_values.append(numbers[is_finite := np.isfinite(numbers)])
            for part in found.keys() & {"average", "individual"}:
                found[part] = found[part].compress(is_finite, axis - len(self.variables))
        return found

    def deciles(self) -> dict[int, Floats]:
        found = {}
        for variable in () if self.has_categories else self.variables:
            numbers = variable.numbers()
            numbers = numbers[np.isfinite(numbers) & (not isinstance(variable, Booleans))]
            tenths = np.quantile(numbers, _TENTHS) if len(numbers) else numbers
            if isinstance(variable, Dates) and len(numbers):
                tenths = _as_numbers(variable, variable.axis_at(tenths).values)
            found[variable.column] = tenths
        return found

    def label(self, axes: Any, curves: Bunch) -> None:
        """Adds to a drawn panel the labels and ticks for ALE, booleans and dates."""
        if self.kind == "ale" and axes.get_ylabel():
            axes.set_ylabel("Accumulated local effect")
        on_axes = zip((axes.xaxis, axes.yaxis), self.variables, curves.grid_values, strict=False)
        for axis, variable, values in on_axes:
            if isinstance(variable, Booleans) and not self.has_categories:
                axis.set_ticks([0, 1], ["False", "True"])
            elif isinstance(variable, Dates) and _are_durations(values):
                axis.set_label_text(f"{axis.get_label_text()} (days)")
            elif isinstance(variable, Dates):
                _show_dates(axis)


def _as_text(variable: Variable, labels: NDArray[Any]) -> NDArray[Any]:
    def text(label: Any) -> str:
        if label is None or label != label:
            return "(missing)"
        return str(bool(label) if isinstance(variable, Booleans) else label)

    return np.array(list(map(text, labels)), object)


def _are_durations(values: NDArray[Any]) -> bool:
    return any(isinstance(value, _DURATIONS) for value in values)


def _as_numbers(variable: Variable, values: NDArray[Any]) -> Floats:
    """Dates and durations are counted in days, as matplotlib does."""
    if not isinstance(variable, Dates):
        return values.astype(np.float64)

    def days(value: Any) -> float:
        if value is None or value != value:
            return np.nan
        if isinstance(value, _DURATIONS):
            return float(np.timedelta64(value) / np.timedelta64(1, "D"))
        date = getattr(value, "start_time", value)  # a period is drawn at its start
        return float(_matplotlib_dates().date2num(date))

    return np.array(list(map(days, values)))


def _show_dates(axis: Any) -> None:
    dates = _matplotlib_dates()
    axis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
    axis.set_major_formatter(dates.ConciseDateFormatter(locator))


def _matplotlib_dates() -> Any:
    from matplotlib import dates  # which only plots need

    return dates
