"""Puts effect curves into the form that scikit-learn's ``PartialDependenceDisplay`` draws."""

from __future__ import annotations

import datetime
import math
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Bunch

from skshap_gpu._common import Floats
from skshap_gpu._explain._grids import Booleans, Dates, Labels, Variable
from skshap_gpu._explain._shown import GAP

_TENTHS = np.arange(1, 10) / 10
_DURATIONS = (datetime.timedelta, np.timedelta64)

# Sizes, in inches.
_PANEL = np.array([3.2, 2.6])  # without its labels
_MARGINS = np.array([1.0, 0.9])
_LABEL, _CELL, _LETTER = 0.18, 0.5, 0.09
_LONGEST_SIDE = 12.0

_LETTERS_IN_A_LINE = 28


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
            return Bunch(**curves | {"grid_values": [np.array(each, object) for each in texts]})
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

    def size(self, curves: Bunch) -> Floats:
        """Returns the width and the height that the panel needs, with its labels."""
        size, margins = _PANEL.copy(), _MARGINS.copy()
        if self.has_categories:
            step = _LABEL if len(self.variables) == 1 else _CELL
            for side, texts in enumerate(self._texts_by_side(curves)):
                size[side] = np.clip(step * len(texts), size[side], _LONGEST_SIDE)
                margins[1 - side] += _LETTER * max(map(len, texts))
            margins[0] += len(self.variables) - 1  # for the colour bar
        return size + margins

    def _texts_by_side(self, curves: Bunch) -> list[list[str]]:
        """Returns the categories across, and then those down. A pair's first feature goes down."""
        return list(map(_as_text, self.variables, curves.grid_values))[::-1]

    def label(self, axes: Any, curves: Bunch) -> None:
        """Adds to a drawn panel the ticks for categories, booleans and dates."""
        if self.has_categories:
            for axis, texts in zip(
                (axes.xaxis, axes.yaxis), self._texts_by_side(curves), strict=False
            ):
                step = math.ceil(len(texts) * _LABEL / _LONGEST_SIDE)
                axis.set_ticks(range(0, len(texts), step), texts[::step])
            if max(map(len, curves.grid_values)) * _CELL > _LONGEST_SIDE:
                for number in axes.texts:  # the cells are too small for their numbers
                    number.set_visible(False)
            axes.set_aspect("auto")
            return
        axes.locator_params(axis="x", nbins=5)
        on_axes = zip((axes.xaxis, axes.yaxis), self.variables, curves.grid_values, strict=False)
        for axis, variable, values in on_axes:
            if isinstance(variable, Booleans):
                axis.set_ticks([0, 1], ["False", "True"])
            elif isinstance(variable, Dates) and _are_durations(values):
                axis.set_label_text(f"{axis.get_label_text()} (days)")
            elif isinstance(variable, Dates):
                _show_dates(axis)


def draw_panels(
    display: Any,
    panels: list[Panel],
    curves: list[Bunch],
    output_name: str | None,
    options: dict[str, Any],
) -> Any:
    """Draws the display, on a new figure that fits the panels unless ``options`` has an ``ax``."""
    from matplotlib import pyplot, ticker  # which only plots need

    if options.get("ax") is None:
        widths, heights = _grid_sizes(
            list(map(Panel.size, panels, curves)), options.get("n_cols", 3)
        )
        _, frame = pyplot.subplots(figsize=(widths.sum(), heights.sum()), layout="constrained")
        display.plot(**options | {"ax": frame})
        grid = frame.figure.axes[1].get_gridspec()
        grid.set_width_ratios(widths)
        grid.set_height_ratios(heights)
    else:
        display.plot(**options)
    limits = _limits(display, panels, options.get("centered", False))
    for panel, axes, curve in zip(panels, display.axes_.ravel(), curves, strict=False):
        panel.label(axes, curve)
        if len(panel.variables) > 1:
            continue
        if (
            panel.kind != "both"
            and (legend := axes.get_legend())
            and legend.texts[0].get_text() == "average"
        ):
            legend.remove()  # scikit-learn repeats that of an earlier panel
        # scikit-learn has one scale for all panels, and numbers it only at the start of a row.
        axes.yaxis.set_major_formatter(ticker.ScalarFormatter())
        if options.get("pdp_lim") is None:
            axes.set_ylim(axes.yaxis.get_major_locator().nonsingular(*limits[panel.kind == "ale"]))
        if axes.get_ylabel() in ("", "Partial dependence"):
            title = "Accumulated local effect" if panel.kind == "ale" else "Partial dependence"
            axes.set_ylabel(f"{title}\nfor {as_label(output_name)}" if output_name else title)
    return display


def as_label(text: str, n_lines: int = 1, width: int = _LETTERS_IN_A_LINE) -> str:
    """Returns text that matplotlib draws as it is, cut to fit in so many lines of this width."""
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    if any(unicodedata.east_asian_width(letter) in "WF" for letter in text):
        width = width * 3 // 5
    text = shorten(text, width * n_lines)
    if len(lines := textwrap.wrap(text, width)) > n_lines:
        lines = [text[start : start + width] for start in range(0, len(text), width)]
    return "\n".join(lines).replace("$", r"\$")


def shorten(text: str, most: int) -> str:
    """Cuts out the middle, since long names often differ only at their ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def name_for_axis(name: str) -> str:
    return as_label(name, n_lines=2)


def _grid_sizes(sizes: Sequence[Floats], n_columns: int) -> tuple[Floats, Floats]:
    """Returns the widths of the columns and the heights of the rows, for panels of these sizes."""
    n_columns = min(n_columns, len(sizes))
    blanks = [np.zeros(2)] * (-len(sizes) % n_columns)
    grid = np.reshape([*sizes, *blanks], (-1, n_columns, 2))
    return grid[..., 0].max(axis=0), grid[..., 1].max(axis=1)


def _limits(display: Any, panels: list[Panel], is_centred: bool) -> dict[bool, tuple[float, float]]:
    """Returns the range of the panels of one feature, by whether they show ALE."""
    ends: dict[bool, list[float]] = {}
    for panel, curves in zip(panels, display.pd_results, strict=True):
        if len(panel.variables) == 1:
            drawn = curves.get("individual", curves.get("average"))[display.target_idx]
            drawn = drawn - drawn[..., :1] if is_centred else drawn
            ends.setdefault(panel.kind == "ale", []).extend([drawn.min(), drawn.max()])
    return {
        is_ale: (min(found) - 0.05 * np.ptp(found), max(found) + 0.05 * np.ptp(found))
        for is_ale, found in ends.items()
    }


def _as_text(variable: Variable, labels: NDArray[Any]) -> list[str]:
    def text(label: Any) -> str:
        if label is None or label != label:
            return GAP
        return as_label(str(bool(label) if isinstance(variable, Booleans) else label))

    # Labels that are alike as text would share a bar, so blanks tell them apart.
    texts: list[str] = []
    copies: Counter[str] = Counter()
    for each in map(text, labels):
        texts.append(each + " " * copies[each])
        copies[each] += 1
    return texts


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
