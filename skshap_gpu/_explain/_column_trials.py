"""Finds what a model makes of a numeric column, by passing values through its pipeline's steps."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Floats, Indices
from skshap_gpu._explain._grids import Numbers
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._background import Background
from skshap_gpu._layout._splits import Encoding
from skshap_gpu._models._ensemble import Ensemble

_MOST_LABELS_TRIED = 2048
_HAIR = 1e-6  # of the least distance between values, which a scaler does not round away
_ROUNDING = 1e-6  # of a feature's largest value

_MOST_SEEDS = 1024  # of a column's own values, and as many again at even distances
_MOST_VALUES_TRIED = 2**21
_FARTHEST = 1e30  # which leaves a scaler room below the largest float32
_RUNGS_TO_DOUBLE, _FIRST_RUNG = 4, 1 / 64  # the latter of the range of X's values
_MOST_TURNS = 4  # after which a feature is taken to repeat itself, as a sine does


def takes_for_labels(ensemble: Ensemble, variable: Numbers) -> bool:
    """Returns whether some step looks the numbers up, as any library's encoder does. It then fails
    on a value that is a hair away from one of X's, or makes something quite different of it."""
    numbers = variable.numbers()
    distinct, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    if not len(distinct) or (counts.max() == 1 and (distinct % 1).any()):
        return False
    values = distinct[np.sort(np.argsort(-counts, kind="stable")[:_MOST_LABELS_TRIED])]
    rows = np.flatnonzero(np.isin(numbers, values))
    rows = rows[np.unique(numbers[rows], return_index=True)[1]]
    at = ensemble.used_values(variable.axis_of_rows(rows).points)
    values = _as_floats(values)
    hair = np.maximum(abs(np.spacing(values)), _HAIR * np.diff(values).min(initial=1))
    hair = hair.astype(values.dtype)
    # Beyond the ends, a step such as a square root may fail for a reason of its own.
    for tried in [slice(None), slice(1, -1)]:
        if not len(values[tried]):
            return False
        sides = [(values - hair)[tried], (values + hair)[tried]]
        if (beside := _features_at(ensemble, variable, np.concatenate(sides))) is not None:
            return _stand_apart(at[tried], *np.split(beside, 2))
    return True


def _stand_apart(at: Floats, below: Floats, above: Floats) -> bool:
    """Returns whether the features at most values lie outside those on either side, or whether
    they vary only at the values themselves."""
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
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            return ensemble.used_values(variable.axis_at(values).points)
        except Exception:  # the user's code and each library have error types of their own
            return None


class StepSearch:
    """Finds a value of a column for each way in which the model's splits can answer."""

    def __init__(
        self, ensemble: Ensemble, variable: Numbers, encoding: Encoding, is_varied: Flags
    ) -> None:
        """``is_varied`` marks the key columns that come from the variable."""
        self._ensemble, self._variable = ensemble, variable
        self._encoding, self._is_varied = encoding, is_varied
        self._positions = encoding.columns["position"][is_varied]

    def run(self, checks_mixing: bool) -> NDArray[Any]:
        """Returns the values in order, each one of X's if possible. ``checks_mixing`` is for steps
        that have been seen to keep the columns apart only on X's own rows."""
        seeds = seeds_of(self._variable)
        others = self._spread_out(seeds) if self._ensemble.has_steps else self._near_splits(seeds)
        values = np.concatenate([seeds, *others], dtype=seeds.dtype)
        if checks_mixing:
            self._check_mixing(values)
        keys, features = self._read(values)
        rounding = _rounding_of(features[: len(seeds)])
        # Neighbours are halved until no key skips a rank between them, and no feature turns back.
        while True:
            in_order, order = np.unique(values, return_index=True)
            low, high, changes = in_order[:-1], in_order[1:], np.diff(keys[order], axis=0)
            is_open = (abs(changes).sum(axis=1) > 1) | _beside_turns(features[order], rounding)
            middle = _halfway(low[is_open], high[is_open])
            if not len(new := middle[middle > low[is_open]]):
                # A pipeline's step may come back to a key, so only neighbours share a step.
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
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            used = self._ensemble.used_values(rows)
        return Background(used, 1).keys(self._encoding).T[: rows.n_rows], used

    def _check_mixing(self, values: NDArray[Any]) -> None:
        """Raises unless each value, in some row of X, sets the varied keys and no others."""
        table, axis = self._variable.table, self._variable.axis_at(values)
        rows = table.take(np.random.default_rng(0).integers(table.n_rows, size=len(values)))
        both = axis.put_into(rows, np.arange(len(values)))
        of_values, of_rows, of_both = (self._read_all(own)[0] for own in (axis.points, rows, both))
        if (of_both != np.where(self._is_varied, of_values, of_rows)).any():
            raise ValueError(
                "grid_resolution=None cannot find the model's steps, because the pipeline mixes "
                "other columns with this one. Pass a number of points, or custom_values."
            )

    def _near_splits(self, seeds: NDArray[Any]) -> list[NDArray[Any]]:
        """Where no step has changed the column, its thresholds say where the model's steps are."""
        found = []
        for own in self._encoding.columns[self._is_varied]:
            on = self._encoding.thresholds[own["first_threshold"] :][: own["n_thresholds"]]
            on = on[abs(on) < np.finfo(np.float32).max].astype(seeds.dtype)
            found += [on, np.nextafter(on, -np.inf), np.nextafter(on, np.inf)]
        return found

    def _spread_out(self, seeds: NDArray[Any]) -> list[NDArray[Any]]:
        """Returns even steps over X's range, and ever longer ones on both sides of it."""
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
        """Returns the value nearest to ``limit`` of which the steps still make numbers, as a
        logarithm does down to zero. Each value is an array of one."""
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
    """Returns the floats that have as many others on either side, so that halving ends within 64
    rounds. Of two neighbours, it is the lower."""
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
    """Returns how many rows there are until some column has turned back too often."""
    count = len(keys)
    for rises in np.diff(keys, axis=0).T:
        moves = np.flatnonzero(rises)
        turns = moves[1:][np.diff(np.sign(rises[moves])) != 0]
        count = min([count, *turns[_MOST_TURNS:] + 1])
    return count
