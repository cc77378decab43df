"""What becomes of a label that a column's rules do not list."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from numbers import Number

from skshap_gpu._basics._warnings import warn
from skshap_gpu._forest import InputRules
from skshap_gpu._forest._spellings import spelling
from skshap_gpu._inputs._label_hash import label_hash
from skshap_gpu._inputs._strays import strays_first

_MOST_RESPELT = 32  # of a batch's new labels, as a column of identifiers has little else


def unseen_codes(
    unseen: list[Hashable], rules: InputRules, index: int, what: str, is_float32: bool = False
) -> dict[Hashable, int]:
    """The codes of those that the model knows by their hashes. The rest are new to it."""
    found: dict[Hashable, int] = {}
    if (hash_codes := rules.hash_codes.get(index)) is not None:
        if not hash_codes:  # no split tests this column
            return found
        for label in unseen:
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


def _kind(label: Hashable) -> type:
    return next((kind for kind in (str, bytes, Number) if isinstance(label, kind)), object)


def _check_kinds(new: list[Hashable], rules: InputRules, index: int, what: str) -> None:
    # Text for numbers, say, would make every row of the column missing.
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
    """With their hashes. A model that keeps no labels can only be asked about likely ones."""
    if not isinstance(label, str):
        return ()
    bare = label.strip()
    usual = {bare, bare.lower(), bare.upper(), bare.capitalize(), bare.title()} - {label}
    return tuple((text, label_hash(text)) for text in sorted(usual))


def _check_new(
    new: list[Hashable], rules: InputRules, index: int, what: str, is_float32: bool
) -> None:
    known = rules.by_spelling[index]
    if hash_codes := rules.hash_codes.get(index):
        guesses = (guess for label in new[:_MOST_RESPELT] for guess in _respellings(label))
        if guessed := {spelling(text): text for text, hashed in guesses if hashed in hash_codes}:
            known = guessed | known
    for label in new:
        # Large identifiers that are close together are not each other's roundings.
        is_whole = isinstance(label, int) or (isinstance(label, float) and label.is_integer())
        if (is_float32 or not is_whole) and (key := spelling(label)) in known:
            difference = "case, spaces or Unicode form" if isinstance(label, str) else "float width"
            problem = (
                f"{what} holds {label!r}, which differs from the label {known[key]!r} only in "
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
