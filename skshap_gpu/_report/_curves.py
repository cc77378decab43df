"""What happens to the output as one column changes, and whether it only rises or only falls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats
from skshap_gpu._explain._effects import Effects
from skshap_gpu._explain._grids import Axis, Booleans, Labels, Variable, kind_of_variable
from skshap_gpu._inputs import as_table
from skshap_gpu._report._figures import common_points, has_categories
from skshap_gpu._report._study import Refusal, Study, attempt, evenly
from skshap_gpu._report._wording import format_number
from skshap_gpu._sklearn._effects import table_to_vary

_POINTS = 25  # at quantiles, and as many again at even steps
_MOST_STEPS = 2000
_ROUNDING = 1e-5  # of the curves' range, which float32 arithmetic may be off by


@dataclass(frozen=True)
class Curve:
    """Each sampled row's output at some points of one column, with the verdict on its direction."""

    variable: Variable
    points: NDArray[Any]  # on the scale of the variable's numbers
    by_row: Floats
    direction: str


class Curves:
    """Works out curves on a study's sample, for one output at a time."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._by_output: dict[int, Effects] = {}

    def variable(self, feature: int) -> Variable | Refusal:
        """Returns the feature's own values, which a pipeline may have made."""
        shown = self._study.shown
        if (column := shown.input_of(feature)) is not None:
            found = attempt(lambda: _checked(self._effects(0).variable(column)))
            if not isinstance(found, Refusal):
                return found
        if (values := shown.values(feature)) is None:
            return Refusal("This is a group of several columns, so it has no one value.")
        table = as_table(values[:, None])
        table.header = (self._study.names[feature],)
        return attempt(lambda: _checked(kind_of_variable(table, 0)(table, 0)))

    def curve(self, feature: int, output: int) -> Curve:
        """Returns the curve of the column of X that the feature is, or is made from."""
        effects, shown = self._effects(output), self._study.shown
        if (column := shown.input_of(feature)) is None and (
            column := shown.source_of(feature)
        ) is None:
            raise ValueError("It does not come from a single column of X, which could be varied.")
        variable = effects.variable(column)
        points = common_points(variable) if has_categories(variable) else _spread_points(variable)
        by_row = self._by_row(effects, variable.axis_at(points))
        direction = self._direction(effects, variable, by_row[:, points == points])
        return Curve(variable, points, by_row, direction)

    def _effects(self, output: int) -> Effects:
        if output not in self._by_output:
            study, explainer = self._study, self._study.explainer
            table = table_to_vary(explainer.ensemble, study.sample)
            outputs = explainer.request.outputs[[output]]
            self._by_output[output] = Effects.of(
                explainer.ensemble, outputs, study.units, table, None
            )
        return self._by_output[output]

    def _by_row(self, effects: Effects, axis: Axis) -> Floats:
        return effects.individual([axis], self._study.runtime)[0]

    def _direction(self, effects: Effects, variable: Variable, drawn: Floats) -> str:
        """A step between the drawn points may go the other way, so every step is tried too."""
        if type(variable) is Labels:
            return "Its values are categories, so no direction is tested."
        rises, falls = _moves(drawn)
        where = "between False and True"
        if not (rises and falls) and not isinstance(variable, Booleans):
            where = f"at {drawn.shape[1]} points, though not between them"
            axis = attempt(effects.axis, variable.column, None, None)
            if not isinstance(axis, Refusal):
                steps = axis.values[axis.values == axis.values]
                where = "at every step of the model"
                if len(steps) > _MOST_STEPS:
                    where = f"at {_MOST_STEPS:,} of the model's {len(steps):,} steps"
                finer = self._by_row(
                    effects, variable.axis_at(steps[evenly(len(steps), _MOST_STEPS)])
                )
                rises, falls = np.logical_or((rises, falls), _moves(finer))
        if not (rises and falls):
            verb = "only rises" if rises else "only falls" if falls else "stays the same"
            return f"The output {verb} as the feature grows. Every sampled row was tried {where}."
        first, last = (format_number(end, np.ptp(drawn)) for end in drawn.mean(axis=0)[[0, -1]])
        return (
            "The output both rises and falls as the feature grows, at least for some rows. The "
            f"mean curve starts at {first} and ends at {last}."
        )


def _checked(variable: Variable) -> Variable:
    """Raises if the variable's values have no order, as a mix of text and numbers has none."""
    variable.numbers()
    return variable


def _spread_points(variable: Variable) -> NDArray[Any]:
    """Returns values that occur, both where rows are dense and all along the range."""
    numbers = np.sort(variable.numbers())
    if not len(numbers := numbers[np.isfinite(numbers)]):
        raise ValueError(f"{variable} has only missing values in the sampled rows.")
    if len(distinct := np.unique(numbers)) <= 2 * _POINTS:
        return distinct
    even = distinct[:-1].searchsorted(np.linspace(distinct[0], distinct[-1], _POINTS))
    return np.union1d(distinct[even], numbers[evenly(len(numbers), _POINTS)])


def _moves(by_row: Floats) -> tuple[bool, bool]:
    """Returns whether some row's curve ever rises, and whether one ever falls."""
    if by_row.shape[1] < 2:
        return False, False
    steps, noise = np.diff(by_row), _ROUNDING * np.ptp(by_row)
    return bool(steps.max() > noise), bool(steps.min() < -noise)
