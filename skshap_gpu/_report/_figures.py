"""The report's pictures, as SVG with its text left as text, so that a browser has every script."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Bunch

from skshap_gpu._common import Floats, Indices
from skshap_gpu._explain._explanation import import_shap
from skshap_gpu._explain._grids import Labels, Numbers, Variable
from skshap_gpu._explain._shown import GAP
from skshap_gpu._report._study import evenly, largest
from skshap_gpu._report._wording import format_cell
from skshap_gpu._sklearn._effect_plots import Panel, as_label

MOST_LABELS = 12  # of a categorical feature
_DRAWN_CURVES = 40
_LETTERS = 20  # in a line of a label beside an axis
_WIDTH, _HEIGHT, _ROW = 4.2, 2.5, 0.32  # in inches, which a phone can show at about full size
_BLUE, _GREY = "#1f6fc5", "#8a949e"
_COLOURS = (_BLUE, "#e0245e", "#e69f00", _GREY)
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.formatter.useoffset": False,
}


@contextmanager
def drawing() -> Iterator[None]:
    """Sets the style, and afterwards restores the user's, and the random state that shap uses."""
    from matplotlib import style

    state = np.random.get_state()  # noqa: NPY002
    np.random.seed(0)  # noqa: NPY002
    try:
        with style.context(["default", _STYLE]), warnings.catch_warnings():
            # The browser draws the text, so matplotlib's font needs no such glyph.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            warnings.filterwarnings("ignore", "All-NaN")
            yield
    finally:
        np.random.set_state(state)  # noqa: NPY002


def beeswarm(names: list[str], values: Floats, columns: list[Floats], units: str) -> str:
    """``columns`` has each feature's values. NaN leaves a dot grey."""
    shap, axes = import_shap(), _new_axes(0.9 + 0.34 * len(names), width=4.8)
    labels = [as_label(name, 2, _LETTERS) for name in names]
    shap.plots.beeswarm(
        shap.Explanation(values, data=np.stack(columns, axis=1), feature_names=labels),
        max_display=len(names),
        order=np.arange(len(names)),
        ax=axes,
        plot_size=None,
        s=7,
        show=False,
    )
    for each in axes.figure.axes:
        each.tick_params(labelsize=9)
        each.yaxis.label.set_size(9)
    for dots in axes.collections:
        dots.set_rasterized(True)
    axes.tick_params("y", length=2)
    axes.set(ylim=(-0.6, len(names) - 0.4))
    axes.locator_params(axis="x", nbins=5)
    axes.set_xlabel(f"SHAP value ({units})", size=9)
    return _as_address(axes)


def dependence(
    variable: Variable, name: str, values: Floats, title: str, colours: Variable | None = None
) -> str:
    """Draws each row's value against its feature, in a colour for each range of ``colours``."""
    numbers, rng = variable.numbers().astype(np.float64), np.random.default_rng(0)
    if has_categories(variable):
        axes = _category_axes(variable, points := common_points(variable), title)
        places = _places(variable, points)
        jitter = rng.uniform(-0.28, 0.28, len(values))
        x, y = values, np.where(places < len(points), places + jitter, np.nan)
        axes.axvline(0, color=_GREY, linewidth=0.6)
    else:
        distinct, places = np.unique(numbers, return_inverse=True)
        axes, positions = _number_axes(variable, distinct, name, title)
        x, y = positions[places], values
        axes.axhline(0, color=_GREY, linewidth=0.6)
        if (is_gap := np.isnan(numbers)).any():
            at_edge = {"transform": axes.get_yaxis_transform(), "rasterized": True}
            axes.plot(np.full(is_gap.sum(), 0.012), y[is_gap], "_", color="black", **at_edge)
            axes.update_datalim(np.c_[y[is_gap], y[is_gap]], updatex=False)
            axes.set_xlabel(f"{axes.get_xlabel()}\n(dashes at the left: missing)")
    labels, colour_of = ([], np.zeros(len(x), int)) if colours is None else _colour_groups(colours)
    colour = np.array(_COLOURS)[colour_of]
    axes.scatter(x, y, s=9, c=colour, alpha=0.55, linewidths=0, rasterized=True)
    if labels:
        keys = [axes.plot([], "o", color=colour, markersize=4)[0] for colour in _COLOURS]
        n_columns = (
            2 if max(map(len, labels)) <= _LETTERS * 3 // 4 and "".join(labels).isascii() else 1
        )
        options = {"ncols": n_columns, "frameon": False, "handletextpad": 0}
        axes.figure.legend(keys[: len(labels)], labels, loc="outside lower center", **options)
        axes.figure.set_figheight(axes.figure.get_figheight() + 0.2 * len(labels) / n_columns)
    return _as_address(axes)


def effect(variable: Variable, name: str, points: NDArray[Any], curves: Floats, title: str) -> str:
    """Draws the mean of the rows' curves at these points, over some of the curves themselves."""
    mean, some = curves.mean(axis=0), curves[evenly(len(curves), _DRAWN_CURVES)]
    if has_categories(variable):
        axes = _category_axes(variable, points, title)
        axes.plot(mean, range(len(points)), "o", color=_BLUE)
        axes.grid(axis="y", color="#e3e7eb")
        return _as_address(axes)
    axes, x = _number_axes(variable, points, name, title)
    # The rows' levels differ by far more than one feature moves them, which would flatten the mean.
    some = some - some.mean(axis=1, keepdims=True) + mean.mean()
    axes.plot(x, some.T, color=_GREY, linewidth=0.5, alpha=0.45, rasterized=True)
    axes.plot(x, mean, color=_BLUE, linewidth=2, marker="o" if len(x) < 8 else "", markersize=4)
    return _as_address(axes)


def has_categories(variable: Variable) -> bool:
    return isinstance(variable, Labels)


def common_points(variable: Variable, count: int = MOST_LABELS) -> Floats:
    """Returns the ranks of the commonest categories in their order, with NaN for the gap."""
    ranks, counts = np.unique(variable.numbers(), return_counts=True)
    return ranks[np.sort(largest(counts, count))]


def _new_axes(height: float, width: float = _WIDTH) -> Any:
    from matplotlib.figure import Figure  # pyplot would show the figure in a notebook

    return Figure((width, height), layout="constrained").add_subplot()


def _category_axes(variable: Variable, points: Floats, title: str) -> Any:
    axes = _new_axes(max(_HEIGHT * 0.6, 0.6 + _ROW * len(points)))
    labels = [as_label(text, 2, _LETTERS) for text in _texts(variable, points)]
    axes.set_yticks(range(len(points)), labels, linespacing=1.15)
    axes.set(ylim=(len(points) - 0.5, -0.5), xlabel=title)
    axes.locator_params(axis="x", nbins=4)
    return axes


def _number_axes(
    variable: Variable, points: NDArray[Any], name: str, title: str
) -> tuple[Any, Floats]:
    """Returns the axes, and where the points are on them: NaN for a gap or an infinity."""
    axes, panel = _new_axes(_HEIGHT), Panel([variable], "both")
    is_finite, positions = np.isfinite(points), np.full(len(points), np.nan)
    axes.set(xlabel=as_label(name, 1, 36), ylabel=title)
    if is_finite.any():
        grid = Bunch(grid_values=[_values_at(variable, points[is_finite])])
        positions[is_finite] = panel.drawable(grid).grid_values[0]
        if is_finite.sum() == 2:  # such as a flag of 0 and 1, which has nothing in between
            axes.set_xticks(positions[is_finite])
        panel.label(axes, grid)
    return axes, positions


def _values_at(variable: Variable, points: NDArray[Any]) -> NDArray[Any]:
    """An axis has a whole row for each point, which on a wide table is too slow for a picture."""
    return points if isinstance(variable, Numbers) else variable.axis_at(points).values


def _texts(variable: Variable, points: Floats) -> list[str]:
    return list(map(format_cell, _values_at(variable, points)))


def _places(variable: Variable, points: Floats) -> Indices:
    """Returns each row's place among the points, or the number of points if it is at none."""
    ranks = variable.numbers()
    is_at = (ranks[:, None] == points) | (np.isnan(ranks)[:, None] & np.isnan(points))
    return np.where(is_at.any(axis=1), is_at.argmax(axis=1), len(points))


def _colour_groups(variable: Variable) -> tuple[Sequence[str], Indices]:
    """Divides the rows into the commonest categories, or into two ranges of about equal size."""
    if has_categories(variable):
        points = common_points(variable, len(_COLOURS) - 1)
        labels, groups = [*_texts(variable, points), "(others)"], _places(variable, points)
    else:
        numbers = variable.numbers()
        distinct, counts = np.unique(numbers[numbers == numbers], return_counts=True)
        if not len(distinct):
            return [GAP], np.zeros(len(numbers), np.int64)
        cut = distinct[[np.abs(counts.cumsum() - counts.sum() / 2).argmin()]]
        (text,) = _texts(variable, cut)
        labels = [f"up to {text}", f"above {text}", GAP]
        groups = np.where(numbers == numbers, numbers > cut, 2)
    return [as_label(label, 1, 32) for label in labels[: groups.max() + 1]], groups


def _as_address(axes: Any) -> str:
    """Returns the figure as a data URL."""
    svg = io.BytesIO()
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(svg, format="svg", dpi=150, metadata=blank)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
