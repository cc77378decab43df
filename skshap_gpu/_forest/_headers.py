"""Compares tables' widths, and their column labels, which in pandas need not be text."""

from __future__ import annotations

from collections.abc import Hashable

Header = tuple[Hashable, ...]


def is_all_text(header: Header) -> bool:
    return all(isinstance(label, str) for label in header)


def _is_numbering(header: Header) -> bool:
    """Whether these are the labels that a frame gets when it is given none."""
    return header == tuple(range(len(header)))


def text_names(header: Header | None) -> tuple[str, ...] | None:
    """The labels as names, if at least one is a name already."""
    if header is None or not any(isinstance(label, str) for label in header):
        return None
    return tuple(map(str, header))


def spelled_like(header: Header, stored: Header, underscores: bool = False) -> list[str]:
    """The labels as text, written as they are by the library that keeps the names ``stored``."""
    # XGBoost joins the levels of a MultiIndex, where the others print the tuple.
    joined = [" ".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in header]
    texts = list(map(str, header)) if set(stored).isdisjoint(joined) else joined
    return [text.replace(" ", "_") for text in texts] if underscores else texts


def odd_columns(given: Header | None, expected: Header | None, underscores: bool = False) -> str:
    """Such as "has the extra column 'target'". Empty unless the headers have names in common."""
    if not given or not expected:
        return ""
    seen, wanted = spelled_like(given, expected, underscores), list(map(str, expected))
    both = set(seen).intersection(wanted)
    extra = [label for label, name in zip(given, seen, strict=True) if name not in both]
    absent = [label for label, name in zip(expected, wanted, strict=True) if name not in both]
    return " and ".join(
        f"{verb} column {labels[0]!r}" + f" ({len(labels)} in all)" * (len(labels) > 1)
        for verb, labels in (("has the extra", extra), ("lacks the", absent))
        if labels and both
    )


def check_width(width: int, n_features: int, difference: str = "") -> None:
    if width != n_features:
        raise ValueError(
            f"X has {width} features, but the model is expecting {n_features} features as "
            f"input{difference and ': X '}{difference}. Pass the columns that it was trained on."
        )


def check_header(
    given: Header | None, expected: Header | None, owner: str, underscores: bool = False
) -> None:
    """Raises if two headers of one width show that their tables have different columns."""
    if given is None or expected is None or given == expected:
        return
    seen, wanted = spelled_like(given, expected, underscores), list(map(str, expected))
    reordered = sorted(seen) == sorted(wanted)
    if not reordered and (_is_numbering(given) or _is_numbering(expected)):
        return
    # Numbers in place of names, or names in place of numbers, say nothing either way.
    if is_all_text(given) != is_all_text(expected) and set(seen).isdisjoint(wanted):
        return
    for place, (name, wanted_name) in enumerate(zip(seen, wanted, strict=True)):
        if wanted_name not in (name, name or str(place)):  # CatBoost numbers a blank name
            raise ValueError(
                f"The feature names are {'in another order than' if reordered else 'not'} those "
                f"of {owner}: column {place} is {given[place]!r}, in place of "
                f"{expected[place]!r}. Select those columns, in that order."
            )
