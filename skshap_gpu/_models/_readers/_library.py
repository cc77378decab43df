"""The interface of a reader, and what all readers share: errors, names and labels."""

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
    """Returns the names, or None if they are only a library's placeholders, such as "f0", "f1"."""
    for prefix in generated_prefixes:
        if all(name == f"{prefix}{position}" for position, name in enumerate(names)):
            return None
    return tuple(map(str, names)) or None


def column_title(column: int, names: Names) -> str:
    return f"column {names[column]!r}" if names and column < len(names) else f"column {column}"


def levels_as_trained(table: LabelSource, column: int, highest_code: int, names: Names) -> Labels:
    """Returns a column's labels from the table, for a model that stores only their codes.

    The column must declare an order of levels, with a level for every code up to ``highest_code``.
    """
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
    """Returns the model's method as its library wrote it, bypassing any override in a subclass.

    Overrides are checked separately, in ``_overrides.py``.
    """
    bases = (base for base in type(model).__mro__ if package_of(base) in packages)
    return partial(getattr(next(base for base in bases if method in vars(base)), method), model)


class LabelSource(Protocol):
    """The table passed to ``fit``, for the labels that some model formats leave out."""

    @property
    def label_columns(self) -> Sequence[int]:
        """Positions of the columns that hold text or have a categorical dtype."""

    def declared_levels(self, column: int) -> Labels | None:
        """Returns the levels of a categorical dtype in their order, or None for other columns."""

    def levels(self, column: int) -> Labels:
        """Returns the declared levels, or else the column's sorted distinct values without gaps."""


@dataclass(frozen=True, kw_only=True)
class Library:
    """Everything that is particular to one library's models. Each reader defines a ``Library``."""

    package: str  # the package that defines the models' classes
    title: str  # the library's name in messages
    classes: tuple[str, ...]
    is_fitted: Callable[[Any], bool]
    # Returns what ``columns``, ``read``, ``run``, ``states_width`` and ``class_labels`` take in
    # place of the model, for a format in which they would each repeat the same work.
    parse: Callable[[Any], Any] = lambda model: model
    # Returns the number of a model's columns, and the names that the model stores for them.
    columns: Callable[[Any], tuple[int, list[str]]]
    read: Callable[[Any, LabelSource], Member]
    # Returns the library's own raw output for the member's trees, given a table that the library
    # accepts. This is None for a format that has no code to predict with.
    predict_raw: Callable[[Any, Member, Any], Any] | None
    # Makes a table for ``predict_raw`` from float64 rows that have codes in place of labels.
    from_codes: Callable[[Member, Floats], Any] = lambda member, rows: rows
    # For a format that a separate runtime executes. Given float64 rows, returns that runtime's raw
    # output if the flag is set, and otherwise its prediction. None means that it has no answer.
    run: Callable[[Any, Floats, bool], Floats | None] | None = None

    # Returns whether the reader takes a model, where the model's class alone does not decide that.
    takes: Callable[[Any], bool] = lambda model: True
    # Whether a model records its number of columns. If it does not, ``columns`` gives a lower
    # bound.
    states_width: Callable[[Any], bool] = lambda model: True
    # Returns a classifier's classes, where the model has no ``classes_`` to give them.
    class_labels: Callable[[Any], Any] = lambda model: None
    # For each file suffix, the function that loads a model from the file's bytes.
    loaders: Mapping[str, Callable[[bytes], Any]] = field(default_factory=dict)
    renames_spaces: bool = False  # whether the library stores the name "a b" as "a_b"
    # Whether the models are handles to objects outside Python, and so cannot be pickled.
    lives_in_a_session: bool = False
    # Returns the position of a column that a table may have although the trees do not see it.
    ignored_column: Callable[[Any, Header], int | None] = lambda model, header: None
    # How the library applies an offset to the raw output, or None if it takes no offset.
    offset: Literal["is added", "replaces the intercept"] | None = None

    # The next fields serve the check of a link. ``predict`` takes the tree model, the outermost
    # object, the name of that object's method, X and the units.
    predict: Callable[[Any, Any, str, Any, Units], Any] = lambda _, outer, method, X, units: (
        getattr(outer, method)(X)
    )
    predicts_all_trees: Callable[[Any], bool] = lambda model: True
    # Returns advice for a user whose model is known not to predict through its link, or "".
    link_remedy: Callable[[Any, Link], str] = lambda model, link: ""

    # The remaining fields serve training.
    illegal_in_names: re.Pattern[str] | None = None
    # Whether the library splits on a frame's categorical columns without being told to.
    splits_on_categories: bool = False
    clone: Callable[[Any], Any] | None = None  # for models on which scikit-learn's clone fails
    always_takes_a_seed: bool = False  # whether a model takes a seed that get_params may not list
    needs_class_codes: Callable[[bool], bool] = lambda has_validation_set: False
    # These two return parameters for the model and parameters for its fit. ``early_stopping`` takes
    # the model, X_val, y_val and a patience to set. ``declare_categories`` takes the categorical
    # columns, the number of columns, their names, and whether the table is a pandas frame.
    early_stopping: Callable[[Any, Any, Any, int | None], ModelSettings] | None = None
    declare_categories: Callable[[list[int], int, Names, bool], ModelSettings] | None = None


class RefusedModelError(ValueError):
    """The model is undamaged, but cannot be explained exactly, or not with the given table."""


def require(condition: object, expectation: str) -> None:
    if not condition:
        raise ValueError(f"expected {expectation}")


@dataclass(frozen=True)
class Release:
    """The version that a model states for its library or format, and the newest that we know."""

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
    """An undamaged file cannot be loaded, because another library or a newer release wrote it."""
