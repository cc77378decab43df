"""What a reader is, and what all readers share: their errors, and names and labels as plain
values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, package_of
from skshap_gpu._forest._links import Link
from skshap_gpu._forest._rules import Header, Labels
from skshap_gpu._inputs._records import plain_label
from skshap_gpu._models._ensemble import Member, Units

Names = tuple[str, ...] | None
Version = tuple[int, ...]


UNSEEN_LABEL = "<a label that no model was trained on>"


ModelSettings = tuple[dict[str, Any], dict[str, Any]]


def plain_labels(labels: Iterable[Any]) -> Labels:
    return tuple(map(plain_label, labels))


def given_names(names: Sequence[str], *generated_prefixes: str) -> Names:
    """Returns the names, unless they are only the numbering that stands in for names."""
    for prefix in generated_prefixes:
        if all(name == f"{prefix}{position}" for position, name in enumerate(names)):
            return None
    return tuple(map(str, names)) or None


def column_title(column: int, names: Names) -> str:
    return f"column {names[column]!r}" if names and column < len(names) else f"column {column}"


def levels_as_trained(table: LabelSource, column: int, highest_code: int, names: Names) -> Labels:
    """Returns the labels of a column for which the model knows only codes, up to
    ``highest_code``."""
    levels = table.declared_levels(column)
    if levels is not None and highest_code < len(levels):
        return plain_labels(levels)
    found = (
        "the column does not declare an order of levels"
        if levels is None
        else f"it knows code {highest_code}, while the column has only {len(levels)} levels"
    )
    raise RefusedModelError(
        f"The model stores no labels for {column_title(column, names)}, only codes, and {found}. "
        "Give the column the categorical dtype that it had in training, with the same levels in "
        "the same order, or pass the codes."
    )


def labelled_rows(rows: Floats, labels: Mapping[int, Labels], missing: object) -> NDArray[Any]:
    """Returns rows with the labels in place of their codes, for a library that takes no codes."""
    if not labels:
        return rows
    cells = rows.astype(object)
    for column, known in labels.items():
        cells[:, column] = [missing if np.isnan(c) else known[int(c)] for c in rows[:, column]]
    return cells


def inherited(model: Any, method: str, *packages: str) -> Callable[..., Any]:
    """Returns the method as the model's library wrote it. A subclass's own is checked apart."""
    bases = (base for base in type(model).__mro__ if package_of(base) in packages)
    return partial(getattr(next(base for base in bases if method in vars(base)), method), model)


class LabelSource(Protocol):
    """The table passed to ``fit``, for the labels that some model formats leave out."""

    @property
    def label_columns(self) -> Sequence[int]:
        """Positions of the columns that hold text or have a categorical dtype."""

    def declared_levels(self, column: int) -> Labels | None:
        """Returns the levels of a categorical dtype, in its own order; None for any other
        column."""

    def levels(self, column: int) -> Labels:
        """Returns the declared levels, or else the column's distinct values, sorted, without
        gaps."""


@dataclass(frozen=True, kw_only=True)
class Library:
    """All that is particular to one library's models. Each reader ends with one of these."""

    package: str  # that defines its classes
    title: str  # for messages
    classes: tuple[str, ...]
    is_fitted: Callable[[Any], bool]
    columns: Callable[[Any], tuple[int, list[str]]]  # their number, and the names that it stores
    read: Callable[[Any, LabelSource], Member]
    # The library's raw output for the member's trees, from a table that it takes. None for a format
    # that has no code to predict with.
    predict_raw: Callable[[Any, Member, Any], Any] | None
    # Makes such a table of float64 rows that have codes for labels.
    from_codes: Callable[[Member, Floats], Any] = lambda member, rows: rows

    takes: Callable[[Any], bool] = lambda model: True  # if its class alone does not tell
    states_width: bool = True  # if not, a table may have more columns than it counts
    # By the suffix of a file, what loads its bytes.
    loaders: Mapping[str, Callable[[bytes], Any]] = field(default_factory=dict)
    renames_spaces: bool = False  # it stores the name "a b" as "a_b"
    lives_in_a_session: bool = False  # so that its models cannot be pickled
    # A table may have this column although the trees were not trained on it.
    ignored_column: Callable[[Any, Header], int | None] = lambda model, header: None
    offset: Literal["is added", "replaces the intercept"] | None = None  # None if it takes none

    # For checking a link. The first takes the model, the outermost object, its method and X.
    predict: Callable[[Any, Any, str, Any, Units], Any] = lambda _, outer, method, X, units: (
        getattr(outer, method)(X)
    )
    predicts_all_trees: Callable[[Any], bool] = lambda model: True
    # What to tell a user whose model does not predict as its link says, if that is to be expected.
    link_remedy: Callable[[Any, Link], str] = lambda model, link: ""

    # For training.
    illegal_in_names: re.Pattern[str] | None = None
    splits_on_categories: bool = False  # of a frame, without being told to
    clone: Callable[[Any], Any] | None = None  # if scikit-learn's fails on its models
    always_takes_a_seed: bool = False  # although get_params may not list one
    needs_class_codes: Callable[[bool], bool] = lambda has_validation_set: False
    # These return parameters for the model and for its fit. The first takes the model, X_val, y_val
    # and a patience to set. The second takes the categorical columns, the number of columns, their
    # names, and whether the table is a pandas frame.
    early_stopping: Callable[[Any, Any, Any, int | None], ModelSettings] | None = None
    declare_categories: Callable[[list[int], int, Names, bool], ModelSettings] | None = None


class RefusedModelError(ValueError):
    """A sound model that cannot be explained exactly, or not with the table at hand."""


def require(condition: object, expectation: str) -> None:
    if not condition:
        raise ValueError(f"expected {expectation}")


@dataclass(frozen=True)
class Release:
    """The version of a library, or of its format, that a model states, and the newest that the
    library's reader was written for."""

    stated: Version
    newest_known: Version

    @property
    def is_newer(self) -> bool:
        return self.stated > self.newest_known

    def why_unreadable(self, library: str) -> str:
        stated, known = map(dotted, (self.stated, self.newest_known))
        if self.is_newer:
            return (
                f"It comes from a newer release, {library} {stated}, and this version of "
                f"skshap_gpu knows those up to {known}. Upgrade skshap_gpu, or train the model "
                f"with {library} {known}."
            )
        return (
            f"It is damaged, since skshap_gpu can read what {library} {stated} writes. Load it "
            "from a sound copy, or train it again."
        )


def major_and_minor(version: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


@contextmanager
def parsing(library: str, release: Release | None = None) -> Iterator[None]:
    """Turns a missing field, or one of the wrong type or size, into a ``ValueError``.

    With the model's ``release``, the error can tell a newer format from damage.
    """
    try:
        # Whatever overflows is not finite, and the forest's own checks then reject it.
        with np.errstate(all="ignore"):
            yield
    except RefusedModelError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"It is damaged, or comes from a newer release of {library} than skshap_gpu knows."
        raise ValueError(
            f"Cannot read this {library} model ({type(error).__name__}: {error}). "
            f"{cause if release is None else release.why_unreadable(library)}"
        ) from error


class ForeignFileError(ValueError):
    """A sound file that cannot be loaded, because another library or a newer release wrote it."""
