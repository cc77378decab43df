"""Finds the text labels that a fitted pipeline's encoders learnt.

With them, a pipeline that this package trains is held to the same rules as a bare model: numbers
must not be taken for labels, and " yes" is read as the one label "Yes" that it can mean.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sklearn.frozen import FrozenEstimator

from skshap_gpu._common import is_sklearn
from skshap_gpu._forest._rules import InputRules
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._labels import (
    labels_meant,
    refuse_numbers_as_text,
    why_numbers_became_text,
)
from skshap_gpu._inputs._replace import with_labels_replaced
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._pipelines._provenance import (
    is_encoder,
    is_identity,
    selected_positions,
    trace_sources,
)
from skshap_gpu._models._pipelines._steps import first_step, is_skipped, names_in

# For each of a step's inputs, the user's column whose labels it holds unchanged, or None. A column
# is given by its name, or by its position if the pipeline was trained without names. The list is
# empty if nothing is known of any input.
Columns = list[Hashable]

# With any of these options, an encoder of feature-engine records only some of a column's labels.
_KEEP_SOME_LABELS = ("top_categories", "drop_last", "drop_last_binary", "tol", "keywords")


@dataclass(frozen=True)
class _Learnt:
    """The text that an encoder learnt for one of its inputs."""

    name: Hashable  # of that input, as the encoder knows it
    column: Hashable  # the user's column, if that reaches the encoder unchanged, or else None
    labels: list[str]
    is_complete: bool  # whether those are all the labels that the input had in training


def refuse_numbers_as_labels(heads: Iterable[Any], table: Table) -> None:
    """Raises ``ValueError`` if training on the table made an encoder take numbers for labels.

    A column that an earlier step converts or drops never reaches an encoder as text, and passes.
    """
    if not isinstance(table, FrameTable):
        return
    header = list(table.header or ())
    for learnt in _learnt_by(heads):
        if learnt.column is not None:
            columns = [_place_of(learnt.column, table)]
        elif why_numbers_became_text(learnt.labels):
            # An earlier step may have made that text, so the table has to hold most of it.
            named = [header.index(learnt.name)] if learnt.name in header else None
            labels = set(learnt.labels)
            columns = [
                column
                for column in named or range(table.n_columns)
                if 2 * len(labels.intersection(_text_of(table, column))) > len(labels)
            ]
        else:
            continue
        for column in columns:
            if column is not None and table.kinds[column] != "category":
                refuse_numbers_as_text(sorted(_text_of(table, column)), table.describe(column))


class Respeller:
    """Writes labels as they were in training, in the columns that reach an encoder unchanged."""

    def __init__(self, heads: list[Any]) -> None:
        labels: dict[Hashable, dict[str, None]] = {}
        for learnt in _learnt_by(heads):
            if learnt.column is not None and learnt.is_complete and learnt.labels:
                labels.setdefault(learnt.column, {}).update(dict.fromkeys(learnt.labels))
        self._columns = list(labels)
        self._rules = InputRules(
            labels=dict(enumerate(map(tuple, labels.values()))), reads_other_spellings=True
        )

    def respelt(self, table: Table) -> Table:
        for index, known in enumerate(self._columns):
            if not isinstance(table, FrameTable) or (column := _place_of(known, table)) is None:
                continue
            codes = self._rules.codes[index]
            unseen: list[Hashable] = [text for text in _text_of(table, column) if text not in codes]
            if meant := labels_meant(unseen, self._rules, index, table.describe(column)):
                table = with_labels_replaced(table, column, meant)
        return table


def _place_of(column: Hashable, table: Table) -> int | None:
    if isinstance(column, int):
        return column if column < table.n_columns else None
    return table.names.index(column) if table.names and column in table.names else None


def _text_of(table: FrameTable, column: int) -> list[str]:
    if table.kinds[column] in ("category", "text", "objects"):
        with suppress(TypeError):  # a user's own step may take cells that are lists
            return _text(table.coded_labels(column).present())
    return []


def _text(labels: Iterable[Any]) -> list[str]:
    return [str(label) for label in labels if isinstance(label, str)]


def _learnt_by(heads: Iterable[Any]) -> list[_Learnt]:
    found: list[_Learnt] = []
    for head in filter(None, heads):
        first = first_step(head.steps)
        _follow(head, [*(names_in(first) or range(getattr(first, "n_features_in_", 0)))], found)
    return found


def _follow(step: Any, columns: Columns, found: list[_Learnt]) -> Columns:
    """Adds what a step and its inner steps learnt to ``found``. Returns its outputs' columns."""
    if is_skipped(step) or is_identity(step):
        return columns
    if isinstance(step, FrozenEstimator):  # The user trained it, so it predicts as it is.
        return []
    if is_sklearn(step, "Pipeline"):
        for _, inner in step.steps:
            columns = _follow(inner, columns, found)
        return columns
    if is_sklearn(step, "FeatureUnion"):
        for _, inner in step.transformer_list:
            _follow(inner, columns, found)
        return []
    columns = columns or [None] * getattr(step, "n_features_in_", 0)
    if is_sklearn(step, "ColumnTransformer"):
        return _follow_branches(step, columns, found)
    by_name = dict(zip(names_in(step) or range(len(columns)), columns, strict=False))
    for name, labels, is_complete in _labels_of(step, list(by_name)):
        column = by_name.pop(name, None)
        if labels is not None:
            found.append(_Learnt(name, column, _text(labels), is_complete))
    return _passed_on(step, columns, by_name)


def _follow_branches(step: Any, columns: Columns, found: list[_Learnt]) -> Columns:
    outputs: Columns = []
    for name, inner, chosen in step.transformers_:
        if width := (run := step.output_indices_[name]).stop - run.start:
            given = [columns[place] for place in selected_positions(chosen, step, len(columns))]
            outputs += _follow(inner, given, found) or [None] * width
    return outputs


def _passed_on(step: Any, columns: Columns, not_encoded: dict[Any, Hashable]) -> Columns:
    """Imputers leave labels as they are, and so do encoders in the columns that they skip."""
    module = type(step).__module__
    if module.startswith("sklearn.") and is_sklearn(step, "SimpleImputer"):
        if isinstance(step.missing_values, str):
            return []
        sources = trace_sources(step, [f"x{place}" for place in range(len(columns))])[1]
        return [columns[source] for source in sources]
    if is_encoder(step) or module.startswith("feature_engine.imputation."):
        return [not_encoded.get(name) for name in step.get_feature_names_out()]
    return []


def _labels_of(step: Any, names: list[Any]) -> Iterator[tuple[Hashable, Any, bool]]:
    """Yields each encoded input's name and labels, and whether those are all that training had.

    The labels are None if the user listed them, since that list says how they are to be read. They
    are empty if the encoder does not show them.
    """
    package = type(step).__module__.partition(".")[0]
    if is_sklearn(step, "OneHotEncoder", "OrdinalEncoder", "TargetEncoder"):
        are_listed = not isinstance(step.categories, str)
        for name, labels in zip(names, step.categories_, strict=False):
            yield name, None if are_listed else labels, package == "sklearn"
    elif package == "skrub" and hasattr(step, "kind_to_columns_"):
        # skrub makes some text a gap, so its encoders have not seen every label.
        for kind in ("low_cardinality", "high_cardinality"):
            for name in step.kind_to_columns_[kind]:
                if step.input_to_outputs_[name]:
                    yield name, (), False
    elif is_encoder(step) and package == "feature_engine":
        is_cut = any(getattr(step, option, None) for option in _KEEP_SOME_LABELS)
        for name in step.variables_:
            yield name, getattr(step, "encoder_dict_", {}).get(name, ()), not is_cut
    elif is_encoder(step):
        for name in step.cols:
            yield name, _labels_in_category_encoder(step, name), True


def _labels_in_category_encoder(step: Any, name: Hashable) -> Any:
    """Most of category_encoders' encoders number the labels with an inner ``OrdinalEncoder``."""
    if getattr(step, "mapping_supplied", False):
        return None
    mapping = getattr(getattr(step, "ordinal_encoder", step), "mapping", None)
    if isinstance(mapping, list):
        mapping = {each["col"]: each.get("mapping") for each in mapping}
    return getattr((mapping or {}).get(name), "index", ())
