"""Turns a column's labels into a model's codes, and reports labels that the model does not know.

In this module, ``index`` is the column's position and ``what`` names the column for a message.
"""

from __future__ import annotations

import datetime
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse, islice
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np

from skshap_gpu._common import Floats, Indices, warn
from skshap_gpu._forest._rules import InputRules, Labels, spelling
from skshap_gpu._inputs._label_hash import label_hash
from skshap_gpu._inputs._table import is_long_integer

_LEAST_NUMBERS = 10  # a column with fewer distinct numbers may well hold labels
_FEW_STRAYS, _LABELS_PER_STRAY = 3, 10
# A number as people and spreadsheets write it: with a currency, a per cent sign, marks between
# thousands, or a decimal comma.
_TYPED_NUMBER = re.compile(
    r"\s*[-+\u2212]?[$€£¥]?\s?-?((\d{1,3}([,.' \xa0\u202f]\d{3})+|\d+)([.,]\d*)?|[.,]\d+)"
    r"([eE][-+]?\d+)?\s?[%$€£¥]?\s*"
)
_TYPED_GAP = re.compile(r"\s*([-?.*_\u2013\u2014]*|n/?a|nan|null|#[\w/]+[!?]?)\s*", re.IGNORECASE)

# Other spellings are tried for at most this many of a batch's new labels, since nearly every label
# is new in a column of identifiers.
_MOST_RESPELT = 32

_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


def strays_first(labels: Sequence[Hashable]) -> Hashable:
    """Returns the label to name in an error, preferring a label that does not read as a number."""
    return next(filterfalse(_reads_as_number, labels), labels[0])


def refuse_numbers_as_text(levels: Sequence[Hashable], what: str) -> None:
    """Raises if a text column that is about to be trained on as labels looks like numbers."""
    if (cause := why_numbers_became_text(levels)) is not None:
        raise ValueError(
            f"{what} holds numbers as text, {cause}, so each number would be taken for a label of "
            "its own. Convert it to numbers with NaN for missing values, as pandas.to_numeric "
            'does with errors="coerce". If they are labels, give it a categorical dtype that lists '
            "them."
        )


def why_numbers_became_text(levels: Sequence[Hashable]) -> str | None:
    """Returns a clause with the evidence that text labels are really numbers, or None.

    A column of whole numbers and nothing else is not suspected, since it may well hold labels such
    as postcodes.
    """
    texts = [level for level in levels if isinstance(level, str)]
    most = max(_FEW_STRAYS, len(texts) // _LABELS_PER_STRAY)
    strays = list(islice(filterfalse(_TYPED_NUMBER.fullmatch, texts), most + 1))
    n_numbers = len(texts) - len(strays)
    if len(strays) > most:
        return None
    if strays:
        are_gaps = n_numbers > 1 and all(map(_TYPED_GAP.fullmatch, strays))
        return f"beside {strays[0]!r}" if are_gaps or n_numbers >= _LEAST_NUMBERS else None
    measured = next((text for text in texts if not text.strip().isdecimal()), None)
    return f"such as {measured!r}" if measured and n_numbers >= _LEAST_NUMBERS else None


def _reads_as_number(label: Hashable) -> bool:
    if not isinstance(label, str | bytes):
        return isinstance(label, int | float)
    try:
        float(label)
    except ValueError:
        return False
    return True


def unseen_codes(
    unseen: list[Hashable], rules: InputRules, index: int, what: str, is_float32: bool = False
) -> dict[Hashable, int]:
    """Returns codes for the ``unseen`` labels that the model knows by hash or by another spelling.

    The other labels are new to the model. Depending on the rules, a new label is an error, gives a
    warning, or counts as missing.
    """
    meant = labels_meant(unseen, rules, index, what, is_float32)
    found = {label: rules.codes[index][known] for label, known in meant.items()}
    if (hash_codes := rules.hash_codes.get(index)) is not None:
        if not hash_codes:  # no split tests this column
            return found
        for label in filterfalse(meant.__contains__, unseen):
            if (hashed := label_hash(label)) is None:
                raise ValueError(
                    f"{what} holds {label!r}, but CatBoost takes only text and integers in a "
                    "categorical column. Pass the labels used in training."
                )
            if hashed in hash_codes:
                found[label] = hash_codes[hashed]
    if new := [label for label in unseen if label not in found]:
        _check_kinds(new, rules, index, what)
        _check_new(new, rules, index, what, is_float32)
    return found


def labels_meant(
    unseen: list[Hashable], rules: InputRules, index: int, what: str, is_float32: bool = False
) -> dict[Hashable, Hashable]:
    """Maps each differently spelled label to the known label that it stands for.

    The result is empty unless the rules allow other spellings.
    """
    meant: dict[Hashable, Hashable] = {}
    for label in unseen if rules.reads_other_spellings else ():
        known = _spelled_alike(label, rules.by_spelling[index], is_float32)
        if len(known) > 1 and isinstance(label, str) and label.strip() in known:
            known = [label.strip()]
        if len(known) > 1:
            raise ValueError(
                f"{what} holds {label!r}, which could be either of the labels {known[0]!r} and "
                f"{known[1]!r}. Write it as it was written in training."
            )
        if known:
            meant[label] = known[0]
    return meant


def _spelled_alike(
    label: Hashable, by_spelling: Mapping[Hashable, Sequence[Hashable]], is_float32: bool
) -> Sequence[Hashable]:
    # Two large whole numbers that are equal in float32 are different identifiers, unless the column
    # itself is float32.
    is_whole = isinstance(label, int) or (isinstance(label, float) and label.is_integer())
    return by_spelling.get(spelling(label), []) if is_float32 or not is_whole else []


def _kind(label: Hashable) -> type:
    return next((kind for kind in (str, bytes, Number) if isinstance(label, kind)), object)


def _check_kinds(new: list[Hashable], rules: InputRules, index: int, what: str) -> None:
    # Labels of the wrong type, such as text for numbers, would make every row count as missing.
    by_type = {type(label): label for label in rules.labels[index] if label is not None}
    kinds = {_kind(label): label for label in by_type.values()}
    if kinds and (odd := [label for label in new if _kind(label) not in kinds]):
        raise ValueError(
            f"{what} holds {strays_first(odd)!r}, but the model knows it by labels such as "
            f"{next(iter(kinds.values()))!r}. Pass the column with the type that it had in "
            "training."
        )


@lru_cache(maxsize=4096)
def _respellings(label: Hashable) -> tuple[tuple[str, int | None], ...]:
    """Returns the likely other spellings of a label, with their hashes.

    A model that stores only hashes cannot list its labels, so spellings have to be guessed.
    """
    if not isinstance(label, str):
        return ()
    bare = label.strip()
    usual = {bare, bare.lower(), bare.upper(), bare.capitalize(), bare.title()} - {label}
    return tuple((text, label_hash(text)) for text in sorted(usual))


def _check_new(
    new: list[Hashable], rules: InputRules, index: int, what: str, is_float32: bool
) -> None:
    known: Mapping[Hashable, Sequence[Hashable]] = rules.by_spelling[index]
    if hash_codes := rules.hash_codes.get(index):
        guesses = (guess for label in new[:_MOST_RESPELT] for guess in _respellings(label))
        if guessed := [text for text, hashed in guesses if hashed in hash_codes]:
            known = {**{spelling(text): [text] for text in guessed}, **known}
    for label in new:
        if alike := _spelled_alike(label, known, is_float32):
            difference = "case, spaces or Unicode form" if isinstance(label, str) else "float width"
            problem = (
                f"{what} holds {label!r}, which differs from the label {alike[0]!r} only in "
                f"{difference}, so the model does not recognise it. If they are the same, write "
                "the column as it was written in training."
            )
            if index in rules.closed_columns:
                raise ValueError(problem)
            warn(problem)
            return
    if index in rules.closed_columns:
        remedy = "set it to missing" if rules.accepts_nan else "replace it"
        if rules.stores_labels:
            raise ValueError(
                f"{what} holds {new[0]!r}, which is not among the labels that the model was "
                f"trained with, so it makes no prediction. Either {remedy}, or train the model "
                "again with that label."
            )
        raise ValueError(
            f"{what} holds {new[0]!r}, which is not among the labels that the model is known to "
            "have seen. If it was in training, fit the transformer again on a table that has it. "
            f"Only if it was not, {remedy} or train the model with it."
        )


@dataclass(frozen=True)
class Coded:
    """A column as positions in a list of labels, with -1 for a gap."""

    codes: Indices
    labels: Sequence[Hashable]

    def present(self) -> list[Hashable]:
        seen = np.zeros(len(self.labels) + 1, bool)
        seen[self.codes] = True
        return [self.labels[code] for code in seen[:-1].nonzero()[0].tolist()]

    def mapped(self, numbers: Mapping[Hashable, float]) -> Floats:
        lookup = [numbers.get(label, np.nan) for label in self.labels]
        return np.array([*lookup, np.nan])[self.codes]

    def decoded(self) -> Any:
        return np.fromiter([*self.labels, None], object)[self.codes]


def is_text(label: Hashable) -> bool:
    return isinstance(label, str | bytes)


def sorted_levels(column: Coded, what: str) -> Labels:
    present: list[Any] = column.present()
    try:
        return tuple(sorted(present))
    except TypeError:
        kinds = " and ".join(sorted({type(label).__name__ for label in present}))
        raise TypeError(
            f"{what} mixes {kinds} values, such as {strays_first(present)!r}. Make it all text, "
            "or all numbers with NaN for missing values."
        ) from None


def as_numbers(column: Coded, what: str) -> Floats:
    """Returns the values of a column that the model reads as numbers."""
    present = column.present()
    if text := list(filter(is_text, present)):
        raise ValueError(
            f"{what} holds text ({strays_first(text)!r}), but the model reads it as numbers. "
            "Convert it to numbers with NaN for missing values, or encode it as it was encoded "
            "for training."
        )
    return column.mapped({label: _as_number(label, what) for label in present})


def _as_number(label: Any, what: str) -> float:
    if isinstance(label, _TIMES):
        raise refuse_dtype(what, "dates or times")
    try:
        return float(label)
    except (TypeError, OverflowError) as error:
        raise TypeError(f"{what} holds a value that is not a number: {error}.") from None


def refuse_dtype(what: str, dtype: object) -> TypeError:
    return TypeError(
        f"{what} holds {dtype}, which a tree cannot split on. Convert it to numbers (a date to "
        "days since some day, say) or to text, or drop it."
    )


def check_gaps(gaps: Any, rules: InputRules, index: int, what: str) -> None:
    if index in rules.hash_codes and gaps.any():
        raise ValueError(
            f"{what} has missing values, for which CatBoost makes no prediction in a categorical "
            "column. Fill them with the label that stood for them in training."
        )


def encode_labels(column: Coded, rules: InputRules, index: int, what: str) -> Floats:
    """Returns the codes of a column that the model knows by its labels."""
    if index in rules.hash_codes:
        check_gaps(column.codes < 0, rules, index, what)
    codes = rules.codes[index]
    unseen = [label for label in column.present() if label not in codes]
    found = unseen_codes(unseen, rules, index, what) if unseen else {}
    return column.mapped(codes | found if found else codes)


def encode_numbers(values: Any, rules: InputRules, index: int, what: str, xp: ModuleType) -> Any:
    """Returns the codes of a numeric column of labels, which may be on a GPU."""
    is_float32 = values.dtype == np.float32
    if not is_long_integer(values.dtype):
        values = values.astype(np.float64)
    gaps = values != values
    check_gaps(gaps, rules, index, what)
    encoded = _look_up(values, rules.codes[index], what, xp)
    if len(unseen := values[xp.isnan(encoded) & ~gaps]) and (
        found := unseen_codes(xp.unique(unseen).tolist(), rules, index, what, is_float32)
    ):
        encoded = xp.fmax(encoded, _look_up(values, found, what, xp))
    return encoded


def _look_up(values: Any, codes: Mapping[Hashable, int], what: str, xp: ModuleType) -> Any:
    """Returns each value's code, or NaN. Integers are compared as integers, however large."""
    labels: list[Any] = [label for label in codes if isinstance(label, int | float | np.number)]
    if values.dtype.kind == "f":
        code_of = {float(label): codes[label] for label in labels}
        if len(code_of) < len(labels):
            raise ValueError(
                f"{what} has labels too large to tell apart as floats. Pass it as integers, or "
                "with a categorical dtype."
            )
    else:
        limits = np.iinfo(values.dtype)
        low, high = limits.min, limits.max
        code_of = {int(x): codes[x] for x in labels if low <= x <= high and x % 1 == 0}
    if not code_of:
        return xp.full(len(values), np.nan)
    ordered = sorted(code_of)
    known = xp.asarray(ordered, values.dtype)
    place = xp.minimum(xp.searchsorted(known, values), len(ordered) - 1)
    known_codes = xp.asarray([code_of[label] for label in ordered], np.float64)
    return xp.where(known[place] == values, known_codes[place], np.nan)
