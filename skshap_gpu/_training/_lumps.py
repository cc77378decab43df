"""Finds the rows that nearly agree in several columns, as repeated measurements of one thing do."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import scipy

from skshap_gpu._common import Floats, Indices
from skshap_gpu._training._kin import Ranks, components, effective_count

# With fewer columns, or fewer lumps, the lumps may well be the very thing that there is to learn.
_FEWEST_DIMENSIONS, _MOST_DIMENSIONS, _FEWEST_LUMPS = 4, 48, 15
_FEWEST_VALUES, _N_PROBES, _N_NEIGHBOURS, _MOST_PROBED_ROWS = 40, 256, 16, 2**15
_LUMPY = 0.85  # the usual gap between rows, over that which chance would leave
# From this many lumps more to as many fewer, the cost of a merger has to jump by this factor.
_WINDOW, _LEAST_JUMP = 1.2, 1.7
_FEWEST_ROWS_EACH = 1.8  # on average, since any table has some close pairs
_LOOSE_ROWS, _FEWEST_LOOSE_LUMPS = 12, 80
_LEAST_VARIANCE = 0.2  # of a direction, beside the mean; below it, some columns imply another
_LINKS_AT_ONCE = 2**16


def find_lumps(ranks: Ranks, target: Indices, has_classes: bool) -> Iterator[Indices]:
    """Yields the grouping of rows that lie far closer together than chance would put them."""
    rng, n_rows = np.random.default_rng(0), ranks.shape[1]
    n_values = np.array([effective_count(column - column.min()) for column in ranks])
    varied = rng.permutation(np.flatnonzero(n_values >= _FEWEST_VALUES))
    scores = scipy.special.ndtri(ranks[varied[:_MOST_DIMENSIONS]].T / (2 * n_rows) + 0.5)
    probed = rng.permutation(n_rows)[:_MOST_PROBED_ROWS]
    columns = _lumpiest_columns(scores[probed], rng)
    if not len(columns):
        return
    points = _whitened(scores[:, columns])
    ends, costs = _mergers(points)

    def merged(limit: float) -> Indices:
        return components(ends[0, costs < limit], ends[1, costs < limit], n_rows)

    # Parts of the table that have no neighbours in common count as far apart, if they are many.
    are_many = effective_count(merged(np.inf)) >= _FEWEST_LUMPS
    never = np.full(n_rows - len(costs), costs.max() * (2 * _LEAST_JUMP if are_many else 1))
    to_leave = np.r_[never, np.sort(costs)[::-1]]  # by the number of lumps
    # Rows on a curve are close too, but cost steadily more to merge. Whole lumps cost far more.
    counts = np.arange(_FEWEST_LUMPS, int(n_rows / _FEWEST_ROWS_EACH))
    fewer = to_leave[(counts / _WINDOW).astype(np.int64)]
    more = to_leave[(counts * _WINDOW).astype(np.int64)]
    is_cut = (more > 0) & (fewer > _LEAST_JUMP * more)
    if is_cut.any():
        best = np.argmax(fewer[is_cut] / more[is_cut])
        # To merge a few lumps does less harm than to split a few.
        yield merged(fewer[is_cut][best])
        return
    # Where lumps overlap, many small ones still keep most neighbours together.
    count = max(n_rows // _LOOSE_ROWS, _FEWEST_LOOSE_LUMPS)
    if count < n_rows / 2 and _is_local(points[probed], target[probed], has_classes):
        yield merged(to_leave[count])


def _is_local(points: Floats, target: Indices, has_classes: bool) -> bool:
    """Returns whether a row's target is like its nearest neighbour's, but hardly like those of the
    rows around. A real effect of the columns reaches further."""
    places = [0, len(points) // 25]
    near, around = np.vstack(
        [
            np.argpartition(_squared_gaps(points, start), places, axis=1)[:, places]
            for start in range(0, min(len(points), 4 * _N_PROBES), _N_PROBES)
        ]
    ).T

    def difference(others: Indices) -> float:
        steps = target[: len(others)] - target[others]
        return float(np.mean(steps != 0 if has_classes else steps**2.0))

    strangers = np.random.default_rng(0).integers(len(target), size=len(target))
    by_chance = difference(strangers)
    gain, wider_gain = by_chance - difference(near), by_chance - difference(around)
    return gain > max(3 * by_chance / np.sqrt(len(near)), 2.5 * wider_gain)


def _mergers(points: Floats) -> tuple[Indices, Floats]:
    """Returns the two rows that name the lumps of each merger, and its cost, by Ward's method.

    Only lumps with neighbouring rows are merged, and many pairs at once, so that the time grows
    little faster than the table. SciPy's and scikit-learn's take one pair at a time.
    """
    n_rows = len(points)
    nearest = scipy.spatial.KDTree(points).query(points, _N_NEIGHBOURS + 1, eps=2)[1]
    links = np.array([np.arange(n_rows).repeat(nearest.shape[1]), nearest.ravel()])
    sums, sizes, found, found_costs = points.copy(), np.ones(n_rows), [], []
    while (links := links[:, links[0] != links[1]]).size:
        links = np.array(
            np.divmod(np.unique(links.min(axis=0) * n_rows + links.max(axis=0)), n_rows)
        )
        centres = sums / sizes[:, None]
        parts = np.array_split(links, 1 + links.shape[1] // _LINKS_AT_ONCE, axis=1)
        costs = np.concatenate([np.linalg.norm(centres[a] - centres[b], axis=1) for a, b in parts])
        costs /= np.sqrt((1 / sizes[links]).sum(axis=0))
        # Ties are broken by lot, or a run of equal rows would merge one pair at a time.
        order = np.lexsort((np.random.default_rng(0).random(len(costs)), costs))
        links, costs, places = links[:, order], costs[order], np.arange(len(costs))
        cheapest = np.full(n_rows, len(costs))
        np.minimum.at(cheapest, links.ravel(), np.tile(places, 2))
        is_mutual = (cheapest[links] == places).all(axis=0)
        kept, gone = links[:, is_mutual]
        sums[kept] += sums[gone]
        sizes[kept] += sizes[gone]
        found.append([kept, gone])
        found_costs.append(costs[is_mutual])
        renamed = np.arange(n_rows)
        renamed[gone] = kept
        links = renamed[links]
    return np.hstack(found), np.concatenate(found_costs)


def _lumpiest_columns(scores: Floats, rng: np.random.Generator) -> Indices:
    """Returns the columns in which rows are closest beside chance, if there are any."""
    columns, best, least = np.arange(scores.shape[1]), np.empty(0, np.int64), _LUMPY
    while len(columns) >= _FEWEST_DIMENSIONS:
        points = _whitened(scores[:, columns])
        if points.shape[1] < _FEWEST_DIMENSIONS:
            break
        gaps, nearest = _nearest(points)
        gap, by_chance = np.median(gaps), np.median(_nearest(rng.permuted(points, axis=0))[0])
        if 0 < gap < least * by_chance:
            best, least = columns, gap / by_chance
        # The columns in which neighbours differ most are those that vary within a lump.
        differences = ((scores[: len(nearest)] - scores[nearest])[:, columns] ** 2).mean(axis=0)
        columns = columns[np.argsort(differences)[: len(columns) * 5 // 6]]
    return best


def _whitened(scores: Floats) -> Floats:
    """Returns the rows with no correlation left, since that brings independent rows close too."""
    variances, axes = np.linalg.eigh(np.cov(scores.T))
    is_real = variances > _LEAST_VARIANCE * variances.mean()
    return scores @ (axes[:, is_real] / np.sqrt(variances[is_real]))


def _nearest(points: Floats) -> tuple[Floats, Indices]:
    """Returns how far each of the first points is from the nearest other one, and which that is."""
    nearest = _squared_gaps(points, 0).argmin(axis=1)
    differences = points[: len(nearest)] - points[nearest]
    return np.linalg.norm(differences, axis=1), nearest


def _squared_gaps(points: Floats, start: int) -> Floats:
    """Returns them from some points to all others, but for a constant in each row."""
    points = points.astype(np.float32)
    squares = (-2 * points[start : start + _N_PROBES]) @ points.T
    squares += (points**2).sum(axis=1)
    np.fill_diagonal(squares[:, start:], np.inf)
    return squares
