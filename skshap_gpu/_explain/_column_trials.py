"""Finds what a model makes of a numeric column, by passing values through its pipeline's steps."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Floats, Indices
from skshap_gpu._explain._grids import Numbers
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._background import Background
from skshap_gpu._layout._splits import Encoding
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._foreign_calls import silenced

_MOST_LABELS_TRIED = 2048
_NUDGE = 1e-6  # times the least distance between values; a scaler does not round this away
_ROUNDING = 1e-6  # as a share of a feature's largest value

_MOST_SEEDS = 1024  # values from the column to start with, and as many evenly spaced ones
_MOST_VALUES_TRIED = 2**21
_FARTHEST = 1e30  # which leaves a scaler room below the largest float32
# Beyond X's range, values are tried on a ladder whose rungs grow ever farther apart.
_RUNGS_TO_DOUBLE = 4
_FIRST_RUNG = 1 / 64  # as a share of X's range
_MOST_TURNS = 4  # after which a feature is taken to repeat itself, as a sine does


def takes_for_labels(ensemble: Ensemble, variable: Numbers) -> bool:
    """Returns whether some step of the pipeline treats the numbers as labels, as an encoder does.

    Such a step fails on a value that is very close to one of X's, or gives quite different features
    for that value.
    """
    numbers = variable.numbers()
    distinct, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    if not len(distinct) or (counts.max() == 1 and (distinct % 1).any()):
        return False
    values = distinct[np.sort(np.argsort(-counts, kind="stable")[:_MOST_LABELS_TRIED])]
    rows = np.flatnonzero(np.isin(numbers, values))
    rows = rows[np.unique(numbers[rows], return_index=True)[1]]
    at = ensemble.used_values(variable.axis_of_rows(rows).points)
    values = _as_floats(values)
    nudge = np.maximum(abs(np.spacing(values)), _NUDGE * np.diff(values).min(initial=1))
    nudge = nudge.astype(values.dtype)
    # Beyond the ends, a step such as a square root may fail for a reason of its own.
    for tried in [slice(None), slice(1, -1)]:
        if not len(values[tried]):
            return False
        sides = [(values - nudge)[tried], (values + nudge)[tried]]
        if (beside := _features_at(ensemble, variable, np.concatenate(sides))) is not None:
            return _stand_apart(at[tried], *np.split(beside, 2))
    return True


def _stand_apart(at: Floats, below: Floats, above: Floats) -> bool:
    """Returns whether the features jump at X's values, given the features just below and above.

    They jump if at most values they lie outside the range of the two sides, or if they are constant
    everywhere except at the values themselves.
    """
    rounding = _rounding_of(at)
    low, high = np.minimum(below, above) - rounding, np.maximum(below, above) + rounding
    is_apart = (at < low) | (at > high) | (np.isnan(below) & np.isnan(above) & ~np.isnan(at))
    beside = np.nan_to_num([below, above])
    is_flat = (beside <= beside.min(axis=(0, 1)) + rounding).all()
    share = is_apart.any(axis=1).mean()
    return bool(share > 1 / 2 or (is_flat and share > 0))


def _rounding_of(features: Floats) -> Floats:
    return _ROUNDING * np.abs(np.nan_to_num(features, posinf=0, neginf=0)).max(axis=0)


def _features_at(ensemble: Ensemble, variable: Numbers, values: NDArray[Any]) -> Floats | None:
    """Returns the features that the trees use, or None if the model takes no such values."""
    with silenced():
        try:
            return ensemble.used_values(variable.axis_at(values).points)
        except Exception:  # the user's code and each library have error types of their own
            return None


class StepSearch:
    """Finds the grid for grid_resolution=None: one value of a column in each interval over which
    all of the model's splits give the same answers."""

    def __init__(
        self, ensemble: Ensemble, variable: Numbers, encoding: Encoding, is_varied: Flags
    ) -> None:
        """``is_varied`` marks the key columns that come from the variable."""
        self._ensemble, self._variable = ensemble, variable
        self._encoding, self._is_varied = encoding, is_varied
        self._positions = encoding.columns["position"][is_varied]

    def run(self, checks_mixing: bool) -> NDArray[Any]:
        """Returns the values in order. Each is one of X's values, if its interval has any.

        Pass ``checks_mixing`` if the pipeline is known to keep columns apart only on X's rows.
        """
        seeds = seeds_of(self._variable)
        others = self._spread_out(seeds) if self._ensemble.has_steps else self._near_splits(seeds)
        values = np.concatenate([seeds, *others], dtype=seeds.dtype)
        if checks_mixing:
            self._check_mixing(values)
        keys, features = self._read(values)
        rounding = _rounding_of(features[: len(seeds)])
        # Each interval is bisected until no key skips a rank in it, and no feature turns back.
        while True:
            in_order, order = np.unique(values, return_index=True)
            low, high, changes = in_order[:-1], in_order[1:], np.diff(keys[order], axis=0)
            is_open = (abs(changes).sum(axis=1) > 1) | _beside_turns(features[order], rounding)
            low, high = low[is_open], high[is_open]
            middle = _halfway(low, high)
            is_new: Flags = middle > low  # mypy takes minutes to infer this inside an index
            new = middle[is_new]
            if not len(new):
                # A pipeline may give distant values the same keys, so only neighbours are merged.
                starts = np.flatnonzero(np.append(True, changes.any(axis=1)))
                return values[np.minimum.reduceat(order, starts)]
            if len(values := np.append(values, new)) > _MOST_VALUES_TRIED:
                raise ValueError(
                    f"grid_resolution=None cannot find the model's steps, because {self._variable} "
                    "has too many after the pipeline. Pass a number of points, or custom_values."
                )
            new_keys, new_features = self._read(new)
            keys, features = np.vstack([keys, new_keys]), np.vstack([features, new_features])

    def _read(self, values: NDArray[Any]) -> tuple[Indices, Floats]:
        """Returns the varied keys and features, each with a row for each value."""
        keys, used = self._read_all(self._variable.axis_at(values).points)
        return keys[:, self._is_varied].astype(np.int64), used[:, self._positions]

    def _read_all(self, rows: Table) -> tuple[NDArray[np.uint32], Floats]:
        with silenced():
            used = self._ensemble.used_values(rows)
        return Background(used, 1).keys(self._encoding).T[: rows.n_rows], used

    def _check_mixing(self, values: NDArray[Any]) -> None:
        """Raises unless each value, in some row of X, sets the varied keys and no others."""
        table, axis = self._variable.table, self._variable.axis_at(values)
        rows = table.take(np.random.default_rng(0).integers(table.n_rows, size=len(values)))
        both = axis.put_into(rows, np.arange(len(values)))
        of_values, of_rows, of_both = (
            self._read_all(each)[0] for each in (axis.points, rows, both)
        )
        if (of_both != np.where(self._is_varied, of_values, of_rows)).any():
            raise ValueError(
                "grid_resolution=None cannot find the model's steps, because the pipeline mixes "
                "other columns with this one. Pass a number of points, or custom_values."
            )

    def _near_splits(self, seeds: NDArray[Any]) -> list[NDArray[Any]]:
        """Returns the values at and beside each threshold, for a model without a pipeline."""
        found = []
        for column in self._encoding.columns[self._is_varied]:
            on = self._encoding.thresholds[column["first_threshold"] :][: column["n_thresholds"]]
            on = on[abs(on) < np.finfo(np.float32).max].astype(seeds.dtype)
            found += [on, np.nextafter(on, -np.inf), np.nextafter(on, np.inf)]
        return found

    def _spread_out(self, seeds: NDArray[Any]) -> list[NDArray[Any]]:
        """Returns evenly spaced values over X's range, and ever sparser values beyond both ends."""
        low, high = float(seeds[0]), float(seeds[-1])
        found = [np.linspace(low, high, _MOST_SEEDS)]
        first = (high - low or abs(low) or 1) * _FIRST_RUNG
        distances = np.exp2(np.arange(np.log2(first), np.log2(_FARTHEST), 1 / _RUNGS_TO_DOUBLE))
        for start, sign in ((low, -1), (high, 1)):
            if sign * start < _FARTHEST:
                end = self._last_defined(*np.array([[start], [sign * _FARTHEST]], seeds.dtype))
                rungs = start + sign * distances[distances < abs(float(end[0]) - start)]
                rungs = np.concatenate([[start], rungs, end], dtype=seeds.dtype)
                found.append(rungs[: _before_many_turns(self._read(rungs)[0])])
        return found

    def _last_defined(self, start: NDArray[Any], limit: NDArray[Any]) -> NDArray[Any]:
        """Returns the value nearest to ``limit`` for which the pipeline still gives numbers.

        For a logarithm, that is just above zero. Each value here is an array of one element.
        """
        were_gaps, tried = np.isnan(self._read(start)[1]), limit
        while tried != start:
            used = _features_at(self._ensemble, self._variable, tried)
            if used is not None and (were_gaps | ~np.isnan(used[:, self._positions])).all():
                start = tried
            else:
                limit = tried
            if (tried := _halfway(start, limit)) == limit:
                break
        return start


def seeds_of(variable: Numbers) -> NDArray[Any]:
    """Returns some of the column's values in order, as floats, with the lowest and the highest."""
    numbers = variable.numbers()
    seen = _as_floats(np.unique(numbers[np.isfinite(numbers)]))
    if not len(seen):
        return np.zeros(1, seen.dtype)
    return np.append(seen[:: 1 + len(seen) // _MOST_SEEDS], seen[-1])


def _as_floats(numbers: NDArray[Any]) -> NDArray[Any]:
    return numbers if numbers.dtype.kind == "f" else numbers.astype(np.float64)


def _halfway(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Returns the midpoints in the order of all floats, so that a bisection ends within 64 rounds.

    The midpoint of two adjacent floats is the lower one.
    """
    integers = np.dtype(f"i{first.itemsize}")
    a, b = (np.sign(x).astype(integers) * np.abs(x).view(integers) for x in (first, second))
    middle = (a >> 1) + (b >> 1) + (a & b & 1)
    return np.abs(middle).view(first.dtype) * np.sign(middle).astype(first.dtype)


def _beside_turns(features: Floats, rounding: Floats) -> Flags:
    """Returns, for each two neighbours, whether some feature may peak or dip between them."""
    with np.errstate(invalid="ignore"):  # between infinities
        rises = np.diff(features, axis=0)
        sizes = np.maximum(abs(rises[:-1]), abs(rises[1:]))
        turns = np.sign(rises[:-1]) * np.sign(rises[1:]) < 0
    turns = (turns & (sizes > np.maximum(_ROUNDING * abs(features[1:-1]), rounding))).any(axis=1)
    return (np.append(turns, False) | np.append(False, turns))[: len(rises)]


def _before_many_turns(keys: Indices) -> int:
    """Returns the number of rows before some column of keys has changed direction too often."""
    count = len(keys)
    for rises in np.diff(keys, axis=0).T:
        moves = np.flatnonzero(rises)
        turns = moves[1:][np.diff(np.sign(rises[moves])) != 0]
        count = min([count, *turns[_MOST_TURNS:] + 1])
    return count
