"""Rows that are added to a fold, so that its model can be trained wherever the whole model can.

A fold may lack a rare class, or a label that an encoder insists on having seen. A stand-in pairs
the cells of one row with the target of another. The fold's model then knows that the class or the
label exists, and still learns nothing about which target a held-out row has.
"""

from __future__ import annotations

import numpy as np

from skshap_gpu._common import Flags, Indices
from skshap_gpu._explain._targets import MOST_CLASSES
from skshap_gpu._inputs._table import Table
from skshap_gpu._training._duplicates import cell_keys
from skshap_gpu._training._folds import Split, training_rows
from skshap_gpu._training._train import TrainingSet

# A calibrator or an early stopping rule divides a fold again, and needs this many rows of a class.
_ENOUGH_ROWS = 10


def with_stand_ins(
    training: TrainingSet, split: Split, is_classifier: bool, most_new: float = 0
) -> TrainingSet:
    """Returns a fold's training rows, with at least one of each class.

    A ``most_new`` above zero is for a model that failed on those. Rare classes are then filled up,
    and the fold is shown every value of each column in which at most that share of the held-out
    rows have a value that is new to it.
    """
    (kept, held_out), rng = split, np.random.default_rng(0)
    assert training.target is not None
    shown = held_out[_have_new_values(training.table, split, most_new)] if most_new else kept[:0]
    cells, labels = [kept, shown], [kept, rng.choice(kept, len(shown))]
    for column in training.target.reshape(len(training.target), -1).T:
        _, firsts, codes, counts = np.unique(column, True, True, True)
        # A regressor's target counts too if it has few values, since it must not become constant.
        if not is_classifier and len(counts) > MOST_CLASSES:
            continue
        wanted = np.minimum(counts, _ENOUGH_ROWS if is_classifier and most_new else 1)
        missing = wanted - np.bincount(codes[np.concatenate(labels)], minlength=len(counts))
        for code in np.flatnonzero(missing > 0).tolist():
            members = kept[codes[kept] == code]
            cells.append(
                np.resize(members if len(members) else rng.permutation(kept), missing[code])
            )
            labels.append(cells[-1] if len(members) else np.full(missing[code], firsts[code]))
    return training_rows(training, np.concatenate(cells), np.concatenate(labels))


def _have_new_values(table: Table, split: Split, most_new: float) -> Flags:
    """Returns the first held-out row with each value that the kept rows lack."""
    kept, held_out = split
    is_chosen = np.full(len(held_out), most_new >= 1)
    for column in range(0 if is_chosen.all() else table.n_columns):
        keys = cell_keys(table, column)
        new: Indices = np.flatnonzero(~np.isin(keys[held_out], keys[kept]))
        if len(new) <= most_new * len(held_out):
            is_chosen[new[np.unique(keys[held_out[new]], return_index=True)[1]]] = True
    return is_chosen
