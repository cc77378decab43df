"""Finds the stray cells, such as "?", that make a file's column of numbers load as text."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import filterfalse, islice

from skshap_gpu._basics._warnings import warn

_LEAST_NUMBERS = 10  # fewer make a fair set of labels
_FEW_STRAYS, _LABELS_PER_STRAY = 3, 10


def strays_first(labels: Sequence[Hashable]) -> Hashable:
    """The label to name in an error: one that does not read as a number, if there is any."""
    return next(filterfalse(_reads_as_number, labels), labels[0])


def warn_of_strays(levels: Sequence[Hashable], what: str) -> None:
    """For a text column that is about to be trained on as labels."""
    most = max(_FEW_STRAYS, len(levels) // _LABELS_PER_STRAY)
    strays = list(islice(filterfalse(_reads_as_number, levels), most + 1))
    if 0 < len(strays) <= min(most, len(levels) - _LEAST_NUMBERS):
        warn(
            f"{what} holds numbers as text, beside {strays[0]!r}, so each number is taken for a "
            "label of its own. Convert it to numbers with NaN for such cells or, if they are "
            "labels, give it a categorical dtype that lists them."
        )


def _reads_as_number(label: Hashable) -> bool:
    if not isinstance(label, str | bytes):
        return isinstance(label, int | float)
    try:
        float(label)
    except ValueError:
        return False
    return True
