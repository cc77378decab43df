"""The parts of a report that are lists of bars: rows, segments, errors and pairs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from skshap_gpu._common import Floats, Indices
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._shown import ShownColumns
from skshap_gpu._explain._targets import loss_classes
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._refusals import check_pairs, check_takes_background
from skshap_gpu._report._study import Refusal, Study, attempt, evenly, largest
from skshap_gpu._report._wording import (
    counted,
    describe_method,
    format_cell,
    format_label,
    format_number,
    name_units,
)

_REASONS = 6  # for a row or a segment
_PAIRED_FEATURES, _SHOWN_PAIRS = 20, 8
_LOSS_BACKGROUND = 100
# Pairs and losses cost far more than plain values, so larger models get fewer rows for them.
_LEAST_ROWS, _MOST_LOSS_ROWS = 100, 500
_PAIR_ROW_NODES, _LOSS_ROW_NODES = 10**8, 5 * 10**6
_VISIBLE = 0.005  # of a list's largest value, below which a number is written as zero
_ROUNDING = 1e-5  # of the largest importance, below which a pair is taken for float32 noise


class Bar(NamedTuple):
    """One line of a list. Its bar starts at ``left``, and both sizes are percentages."""

    label: str
    detail: str
    number: str
    left: float
    width: float
    is_negative: bool


class Card(NamedTuple):
    """A list of bars, with a heading and the facts that go with it."""

    heading: str
    facts: list[tuple[str, str]]
    bars: list[Bar]


def make_bars(
    labels: Sequence[str], values: Floats, details: Sequence[str] = (), scale: float | None = None
) -> list[Bar]:
    """With a ``scale``, the values have signs, and the bars go left or right from the middle."""
    is_signed, scale = scale is not None, scale or float(np.abs(values).max(initial=0)) or 1.0
    bars = []
    for label, detail, value in zip(labels, details or [""] * len(labels), values, strict=True):
        width = abs(value) / scale * (50 if is_signed else 100)
        left = (50 - width * (value < 0)) * is_signed
        number = format_number(value, scale, "+" * is_signed)
        bars.append(Bar(label, detail, number, round(left, 1), round(width, 1), value < 0))
    return bars


def example_rows(study: Study, outputs: Indices, scores: Floats) -> list[Card]:
    """Explains the rows with the highest, the median and the lowest score."""
    middle = len(scores) // 2
    rows = np.array([scores.argmax(), np.argpartition(scores, middle)[middle], scores.argmin()])
    table, explainer = study.table.take(rows), study.explainer
    values = study.values(table)[range(len(rows)), outputs[rows]]
    shown = ShownColumns(explainer.ensemble, explainer.selection, table)
    units = name_units(explainer, study.units)
    shares = _probabilities(study, table) if units != "probability" else None
    chosen = [largest(np.abs(each), _REASONS) for each in values]
    listed = [np.append(v[c], np.delete(v, c).sum()) for v, c in zip(values, chosen, strict=True)]
    scale, cards = float(np.abs(listed).max()), []
    for at, (heading, row) in enumerate(zip(("Highest", "Typical", "Lowest"), rows, strict=True)):
        output, index = outputs[row], study.table.index
        facts = [("Row", f"at position {row:,}" if index is None else format_label(index[row]))]
        if name := study.output_name(output):
            facts.append(("Explained for", name))
        facts.append(("Base", format_number(study.base[output], scale)))
        facts.append((f"Output ({units})", format_number(scores[row], scale)))
        if shares is not None:
            facts.append(("Probability", f"{shares[at, output]:.2%}"))
        if study.target is not None:
            facts.append(("True value", format_cell(study.target[row])))
        labels = [study.names[feature] for feature in chosen[at]]
        details = [
            shown.placeholder(feature) if cells is None else f"= {format_cell(cells[at])}"
            for feature, cells in zip(chosen[at], map(shown.values, chosen[at]), strict=True)
        ]
        if n_others := len(study.names) - len(labels):
            labels, details = [*labels, counted(n_others, "other feature")], [*details, ""]
        cards.append(
            Card(heading, facts, make_bars(labels, listed[at][: len(labels)], details, scale))
        )
    return cards


def _probabilities(study: Study, table: Table) -> Floats | None:
    """Returns None if there are none, as for a difference of models, or without a row's offset."""
    explainer = study.explainer
    if explainer.request.has_offset or explainer.ensemble.total_weight is not None:
        return None
    found = attempt(explainer.predict, table, study.runtime, "probability")
    return None if isinstance(found, Refusal) else found


def compare_segments(study: Study, scores: Floats) -> list[Card]:
    """Lists the features whose mean values in each segment differ most from those of all rows."""
    assert study.segments is not None
    labels, counts, of_row = study.segments
    shifts = study.segment_means - study.means
    scale, cards = float(np.abs(shifts).max()), []
    mean_scores = np.bincount(np.asarray(of_row), scores) / counts
    for label, count, shift, score in zip(labels, counts, shifts, mean_scores, strict=True):
        facts = [("Rows", f"{count:,} ({count / counts.sum():.1%})")]
        if study.n_outputs == 1:
            facts.append(("Mean output", format_number(score, scale)))
            facts.append(("Against all rows", format_number(score - scores.mean(), scale, "+")))
        outputs, features = np.unravel_index(largest(np.abs(shift).ravel(), _REASONS), shift.shape)
        names = [study.names[feature] for feature in features]
        details = [name and f"for {name}" for name in map(study.output_name, outputs)]
        cards.append(Card(label, facts, make_bars(names, shift[outputs, features], details, scale)))
    return cards


@dataclass(frozen=True)
class Errors:
    """The features' mean parts in the loss of some rows, and in that of the worst of them."""

    loss: str
    n_rows: int
    n_background: int
    method: str
    cards: list[Card]


def find_errors(study: Study) -> Errors:
    assert study.target is not None
    explainer, origin = _with_background(study), study.explainer.origin
    rows = study.sample_rows[_affordable(study, _LOSS_ROW_NODES, _MOST_LOSS_ROWS)]
    values, base = explainer.losses(study.table.take(rows), study.target[rows], study.runtime)
    losses = base + values.sum(axis=1)
    worst = largest(losses, max(1, len(rows) // 10))
    parts = {"All of these rows": slice(None), "The tenth with the largest errors": worst}
    cards = []
    for heading, some in parts.items():
        means = values[some].mean(axis=0)
        # The features that mislead are the point of the list, however small their parts are.
        ranks, count = np.abs(means), len(study.leading)
        ranks[largest(means, min(count // 2, int(np.sum(means > _VISIBLE * ranks.max()))))] = np.inf
        features = largest(ranks, min(count, int(np.count_nonzero(means))))
        features = features[largest(means[features], len(features))]
        scale = float(np.abs(means).max())
        facts = [
            ("Mean loss", format_number(losses[some].mean(), scale)),
            ("Base", format_number(base[some].mean(), scale)),
        ]
        names = [study.names[feature] for feature in features]
        cards.append(Card(heading, facts, make_bars(names, means[features], scale=scale)))
    classes = loss_classes(explainer.ensemble, origin.estimator, origin.classes, False)
    assert explainer.request.background is not None
    return Errors(
        "squared error" if classes is None else "log loss",
        len(rows),
        len(explainer.request.background),
        describe_method(explainer.loss_solver(classes is not None), explainer.selection.of_loss),
        cards,
    )


def _with_background(study: Study) -> Explainer:
    """Losses need a background. Where the transformer has none, some of the sample stands in."""
    explainer = study.explainer
    if explainer.request.background is not None:
        return explainer
    check_takes_background(explainer.ensemble, "The loss needs a background, which")
    rows = study.sample.take(evenly(study.sample.n_rows, _LOSS_BACKGROUND))
    request = replace(explainer.request, background=explainer.ensemble.used_values(rows))
    return replace(explainer, request=request, known_mean=None)


@dataclass(frozen=True)
class Pairs:
    """The strongest interactions, strongest first, on some rows of the sample."""

    features: list[tuple[int, int]]
    sizes: Floats
    values: Floats  # (rows, outputs, pairs)
    rows: Indices  # in the sample
    n_compared: int  # features


def find_pairs(study: Study) -> Pairs:
    explainer = study.explainer
    check_pairs(explainer.ensemble)
    features = largest(study.importances, min(_PAIRED_FEATURES, study.n_used))
    pairs = tuple(combinations(range(len(features)), 2))
    # The other features share one column, so that a wide table takes no more memory.
    place_of = np.full(len(study.names), len(features))
    place_of[features] = range(len(features))
    group_of = place_of[explainer.selection.columns.group_of]
    columns = Columns(group_of, int(group_of.max()) + 1, study.n_outputs, pairs)
    rows = _affordable(study, _PAIR_ROW_NODES, study.sample.n_rows)
    values = explainer.dense(study.sample.take(rows), study.runtime, columns)
    values = values.reshape(len(rows), study.n_outputs, -1)[..., columns.n_groups :]
    sizes = np.abs(values).mean(axis=(0, 1))
    n_found = int(np.sum(sizes > _ROUNDING * study.importances.max()))
    chosen = largest(sizes, min(_SHOWN_PAIRS, n_found))
    named = [(int(features[pairs[at][0]]), int(features[pairs[at][1]])) for at in chosen]
    return Pairs(named, sizes[chosen], values[..., chosen], rows, len(features))


def _affordable(study: Study, row_nodes: int, most: int) -> Indices:
    """Returns the rows of the sample that ``row_nodes``, a count of rows times nodes, allows."""
    n_nodes = sum(len(member.forest.value) for member in study.explainer.ensemble.members)
    count = min(most, max(_LEAST_ROWS, row_nodes // max(1, n_nodes)))
    return evenly(study.sample.n_rows, count)
