"""Rows that are added to a fold, so that its model can be trained wherever the whole model can.

A fold may lack a rare class, or a label that an encoder insists on having seen. A stand-in pairs
the cells of one row with the target of another. The fold's model then knows that the class or the
label exists, and still learns nothing about which target a held-out row has.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from skshap_gpu._common import Flags, Indices
from skshap_gpu._explain._targets import MOST_CLASSES
from skshap_gpu._inputs._table import Table
from skshap_gpu._training._duplicates import cell_keys
from skshap_gpu._training._folds import Split, training_rows
from skshap_gpu._training._train import TrainingSet

# A calibrator or an early stopping rule divides a fold again, and needs this many rows of a class.
_ENOUGH_ROWS = 10


@dataclass(frozen=True)
class Attempt:
    """What a fold is given besides its own rows, and one row of each class that it lacks."""

    fills_classes: bool = False  # whether a rare class is filled up with copies
    # The fold is shown every value of each column in which at most this share of the held-out rows
    # have a value that is new to it.
    most_new: float = 0
    # The wrong targets of those stand-ins would flatten the trees, so they go to the steps and the
    # coding of labels alone, unless this is set.
    shows_trees: bool = False
    # Whether copies of kept rows take the held-out rows' places, for a model that counts its rows.
    keeps_size: bool = False


# Most models need only the first. Each of the others is for a model that failed on those before.
ATTEMPTS = (
    Attempt(),
    Attempt(fills_classes=True, most_new=0.25),
    Attempt(fills_classes=True, most_new=1),
    Attempt(fills_classes=True, keeps_size=True),
    Attempt(fills_classes=True, most_new=0.25, shows_trees=True),
)


def with_stand_ins(
    training: TrainingSet, split: Split, is_classifier: bool, attempt: Attempt
) -> TrainingSet:
    """Returns a fold's training rows."""
    (kept, held_out), rng = split, np.random.default_rng(0)
    assert training.target is not None
    shown = held_out[_have_new_values(training.table, split, attempt.most_new)]
    borrowed = rng.choice(kept, len(shown))
    places = kept
    if attempt.keeps_size:
        places = np.arange(training.table.n_rows)
        places[held_out] = np.resize(rng.permutation(kept), len(held_out))
    cells, labels = (
        ([places, shown], [places, borrowed]) if attempt.shows_trees else ([places], [places])
    )
    for column in training.target.reshape(len(training.target), -1).T:
        _, firsts, codes, counts = np.unique(column, True, True, True)
        # A regressor's target counts too if it has few values, since it must not become constant.
        if not is_classifier and len(counts) > MOST_CLASSES:
            continue
        wanted = np.minimum(counts, _ENOUGH_ROWS if is_classifier and attempt.fills_classes else 1)
        missing = wanted - np.bincount(codes[np.concatenate(labels)], minlength=len(counts))
        for code in np.flatnonzero(missing > 0).tolist():
            members = kept[codes[kept] == code]
            cells.append(
                np.resize(members if len(members) else rng.permutation(kept), missing[code])
            )
            labels.append(cells[-1] if len(members) else np.full(missing[code], firsts[code]))
    fold = training_rows(training, np.concatenate(cells), np.concatenate(labels))
    if attempt.shows_trees or not len(shown):
        return fold
    assert fold.positions is not None
    assert fold.target is not None
    wider = training_rows(replace(training, queries=None), np.r_[fold.positions, shown])
    target = np.concatenate([fold.target, training.target[borrowed]])
    return replace(fold, for_steps=replace(wider, target=target))


def _have_new_values(table: Table, split: Split, most_new: float) -> Flags:
    """Returns the first held-out row with each value that the kept rows lack."""
    kept, held_out = split
    is_chosen = np.full(len(held_out), most_new >= 1)
    for column in range(table.n_columns if 0 < most_new < 1 else 0):
        keys = cell_keys(table, column)
        new: Indices = np.flatnonzero(~np.isin(keys[held_out], keys[kept]))
        if len(new) <= math.ceil(most_new * len(held_out)):
            is_chosen[new[np.unique(keys[held_out[new]], return_index=True)[1]]] = True
    return is_chosen
