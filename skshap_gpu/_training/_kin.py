"""Finds the rows that have one source, such as a customer, wherever they are in a table.

Such rows agree in several columns at once. A grouping gives each row a number from zero up, which
it shares with its kin. To join rows that are no kin costs a test little, if many groups remain.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy import sparse

from skshap_gpu._common import Flags, Indices

Ranks = NDArray[np.int32]  # (columns, rows)

_FEWEST_GROUPS = 8
# The number of groups, times the number of further columns that are constant in them. The hours of
# a day with their sine and cosine fall short of it, and 30 customers with three columns do not.
_LEAST_EVIDENCE = 55
# Both are minus the log of a chance: to follow a lead, and to believe that a column is constant.
_LEAST_HINT, _LEAST_SURPRISE = 4, 12
_LEAST_EXCESS = 8  # of the pairs that agree in all keys, over those that chance would give
_CONSTANT = 0.9  # the share of the way from chance to full agreement
_OFTEN = 0.2  # the share of pairs that agree in a column that changes now and then
_MATES = range(1, 9)  # how far apart, in a shuffled group, the rows of a pair are
_MOST_CELLS = 2**17  # of the pairs that are compared at once
_MOST_PAIRS, _MOST_COLUMNS, _MOST_STARTS, _MOST_KEYS = 4096, 128, 6, 24


def renumbered(labels: NDArray[Any]) -> Indices:
    return np.unique(labels, return_inverse=True)[1]


def effective_count(group_of: Indices) -> float:
    """Returns how many groups of one size would put as many pairs of rows together."""
    return len(group_of) ** 2 / max(float((np.bincount(group_of) ** 2.0).sum()), 1)


def joined(first: Indices, second: Indices) -> Indices:
    """Returns the finest grouping that keeps the groups of both whole."""
    return renumbered(components(first, len(first) + second, 2 * len(first))[first])


def components(ends: Indices, other_ends: Indices, count: int) -> Indices:
    links = sparse.coo_matrix((np.ones(len(ends), bool), (ends, other_ends)), (count, count))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1].astype(np.int64)


def _kin_rows(group_of: Indices) -> Indices:
    """Returns the rows that have kin. What a great many rows share, such as a zero, makes none."""
    sizes = np.bincount(group_of)[group_of]
    return np.flatnonzero((sizes > 1) & (sizes <= len(group_of) / _FEWEST_GROUPS))


def _only(group_of: Indices, rows: Indices) -> Indices:
    """Returns the grouping with all other rows alone."""
    labels = len(group_of) + np.arange(len(group_of))
    labels[rows] = group_of[rows]
    return renumbered(labels)


def find_shared_values(ranks: Ranks, are_labels: Flags) -> Iterator[Indices]:
    """Yields groupings by a few key columns, in which other columns turn out to be constant."""
    rng = np.random.default_rng(0)
    n_values = np.array([np.count_nonzero(np.bincount(column - column.min())) for column in ranks])
    tied = np.flatnonzero((n_values > 1) & (n_values < ranks.shape[1]))
    columns = tied[np.argsort(-n_values[tied], kind="stable")[:_MOST_COLUMNS]]
    ranks, are_labels = ranks[columns], are_labels[columns]
    promise, implies = np.zeros(len(columns)), np.zeros((len(columns),) * 2, bool)
    for key, column in enumerate(ranks):
        agreement = _Agreement(ranks, column - column.min(), [key], rng)
        promise[key] = agreement.surprises[agreement.surprises > _LEAST_HINT].sum()
        implies[key] = agreement.is_constant
    for _ in range(_MOST_STARTS):
        if not promise.any():
            break
        key = int(promise.argmax())
        promise[key] = 0
        if (group_of := _narrow_down(ranks, are_labels, implies, key, rng)) is not None:
            promise[_Agreement(ranks, group_of, [], rng).is_constant] = 0
            yield group_of


def _narrow_down(
    ranks: Ranks, are_labels: Flags, implies: Flags, first: int, rng: np.random.Generator
) -> Indices | None:
    """Adds the column that agrees most to the keys, until enough others are constant.

    ``implies`` says which columns are constant for each key alone.
    """
    keys, group_of = [first], renumbered(ranks[first])
    while len(keys) <= _MOST_KEYS:
        rows = _kin_rows(group_of)
        if (count := effective_count(group_of[rows])) >= _FEWEST_GROUPS - 1:
            among_kin = _Agreement(ranks, _only(group_of, rows), keys, rng)
            is_witness = among_kin.is_constant
            if len(keys) > 1:  # what one key settles is no sign of the finer groups
                is_witness &= ~implies[keys].any(axis=0)
            elif are_labels[first]:  # a town's country makes it no customer
                is_witness &= ~are_labels
            # A column that tells all the groups apart counts as one, and a flag as a fraction.
            worth = np.minimum(-np.log(among_kin.chances) / np.log(count), 1)[is_witness].sum()
            if count * worth >= _LEAST_EVIDENCE:
                return _coarsest(ranks, keys, is_witness, rng)
            if len(keys) == 1 and (chained := _chained(ranks, first, count, among_kin)) is not None:
                return chained
        agreement = _Agreement(ranks, group_of, keys, rng)
        surprises = np.where(agreement.shares < 1, agreement.surprises, 0)
        if surprises.max() <= _LEAST_HINT:
            # Columns with few values may all be needed as keys, and leave none as a witness.
            settled = agreement.is_constant & ~implies[keys].any(axis=0)
            settled[keys] = True
            by_chance = np.prod([1 / effective_count(c - c.min()) for c in ranks[settled]])
            share = (np.bincount(group_of)[group_of[rows]] - 1).sum() / len(group_of) ** 2
            if len(keys) > 2 and count >= _LEAST_EVIDENCE / 2 and share > _LEAST_EXCESS * by_chance:
                return _only(group_of, rows)
            break
        keys.append(int(surprises.argmax()))
        group_of = _crossed(group_of, ranks[keys[-1]])
    return None


def _chained(ranks: Ranks, key: int, count: float, among_kin: _Agreement) -> Indices | None:
    """A customer's values may change now and then. The rows are then linked by whichever stayed."""
    often_agree = (among_kin.shares > _OFTEN) & (among_kin.chances < 2 / count)
    often_agree &= among_kin.surprises > _LEAST_SURPRISE
    if count * among_kin.shares[often_agree].sum() < _LEAST_EVIDENCE:
        return None
    by_column = map(renumbered, ranks[[key, *np.flatnonzero(often_agree)]])
    group_of = reduce(joined, (_only(each, _kin_rows(each)) for each in by_column))
    return group_of if effective_count(group_of) >= _FEWEST_GROUPS else None


def _crossed(group_of: Indices, column: NDArray[Any]) -> Indices:
    return renumbered(group_of * 2**32 + column)


def _coarsest(
    ranks: Ranks, keys: list[int], is_witness: Flags, rng: np.random.Generator
) -> Indices:
    """Drops each key that varies within a source, and so only cuts its rows apart."""

    def by(keys: list[int]) -> Indices:
        return reduce(_crossed, ranks[keys], np.zeros(ranks.shape[1], np.int64))

    for key in list(keys):
        if others := [other for other in keys if other != key]:
            group_of = by(others)
            agreement = _Agreement(ranks, _only(group_of, _kin_rows(group_of)), others, rng)
            keys = others if agreement.is_constant[is_witness].all() else keys

    # One customer may have a great many rows, which unlike the rows of a zero agree in everything.
    group_of = by(keys)
    finest = reduce(_crossed, ranks[is_witness], group_of)
    sizes, finest_sizes = np.bincount(group_of)[group_of], np.bincount(finest)[finest]
    is_large = (finest_sizes == sizes) & (sizes < len(sizes) / 2)
    return _only(group_of, np.union1d(_kin_rows(group_of), np.flatnonzero(is_large)))


class _Agreement:
    """How often two rows of one group agree in each column, beside any two of the same rows."""

    def __init__(
        self, ranks: Ranks, group_of: Indices, keys: list[int], rng: np.random.Generator
    ) -> None:
        shuffled = rng.permutation(len(group_of))
        order = shuffled[np.argsort(group_of[shuffled], kind="stable")]
        listed = group_of[order]
        starts = rng.permutation(len(order))[: 4 * _MOST_PAIRS]
        firsts, seconds = starts.repeat(len(_MATES)), np.add.outer(starts, _MATES).ravel()
        are_kin = (seconds < len(order)) & (listed[firsts] == listed.take(seconds, mode="clip"))
        most_pairs = min(_MOST_PAIRS, _MOST_CELLS // len(ranks))
        places = rng.permutation(np.flatnonzero(are_kin))[:most_pairs]
        left, right = ranks[:, order[firsts[places]]], ranks[:, order[seconds[places]]]
        n_pairs = max(len(places), 1)
        self.shares = (left == right).sum(axis=1) / n_pairs
        by_chance = sum((left == np.roll(right, shift, 1)).sum(axis=1) for shift in (1, 2, 3, 4))
        self.chances = (by_chance + 1) / (4 * n_pairs + 2)
        divergences = scipy.special.rel_entr(self.shares, self.chances)
        divergences += scipy.special.rel_entr(1 - self.shares, 1 - self.chances)
        self.surprises = np.where(self.shares > self.chances, n_pairs * divergences, 0)
        self.surprises[keys] = 0

    @property
    def is_constant(self) -> Flags:
        agrees = self.shares - self.chances >= _CONSTANT * (1 - self.chances)
        return agrees & (self.surprises > _LEAST_SURPRISE)
