"""Decides whether a model's prediction agrees with the trees that were read from the model.

Every value of every row has to agree, within what rounding can explain. The bound on rounding is
computed from the leaves that the row reaches, and is then carried through the links.
"""

from __future__ import annotations

import operator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._forest._links import IDENTITY, LinkKind, trace
from skshap_gpu._forest._trees import reached_values
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Member, Term, Units
from skshap_gpu._models._foreign_calls import silenced
from skshap_gpu._models._output import OutputTransform
from skshap_gpu._models._pipelines._steps import private_copy
from skshap_gpu._models._readers import library_of, supported_library
from skshap_gpu._models._unwrap import unwrap
from skshap_gpu._models._wrappers._support import tree_models

# The arithmetic of a wrapper or a link may be off by this share of the largest prediction.
_OUTPUT_ROUNDING = 1e-4
_N_NUDGES = 8
_FLOAT32_STEP, _FLOAT64_STEP = float(np.finfo(np.float32).eps), 64 * np.finfo(np.float64).eps
_MOST_PAIRED_CELLS = 2**22


class DisagreementError(ValueError):
    """A model's prediction differs from that of the trees that were read from the model."""


@dataclass(frozen=True)
class Bounded:
    """Values computed from the trees, and how far rounding may put the model's values from each."""

    values: Floats
    rounding: Floats

    def __add__(self, other: Bounded) -> Bounded:
        return Bounded(self.values + other.values, self.rounding + other.rounding)

    def after_arithmetic(self) -> Bounded:
        largest = np.abs(self.values[np.isfinite(self.values)]).max(initial=0)
        return Bounded(self.values, self.rounding + _OUTPUT_ROUNDING * largest)

    def difference(self, theirs: Floats) -> str | None:
        """Describes the first value that disagrees with the model's. None if all agree."""
        ours = self.values
        if ours.shape != theirs.shape:
            return f"{ours.shape[1]} outputs where it gives {theirs.shape[1]}"
        # Before NumPy 2, isclose fails on infinities if the tolerance is an array.
        with np.errstate(invalid="ignore"):
            is_close = (np.abs(ours - theirs) <= self.rounding) & np.isfinite(theirs)
        wrong = ~(is_close | (ours == theirs) | np.isnan(ours) & np.isnan(theirs))
        return (
            f"{ours[wrong][0]:.9g} where it gives {theirs[wrong][0]:.9g}" if wrong.any() else None
        )

    def check(self, theirs: Floats, owner: str) -> None:
        if difference := self.difference(theirs):
            raise DisagreementError(
                f"The trees read from this {owner} do not reproduce its predictions (on a test "
                f"row, they give {difference}), so their SHAP values would be wrong. Either its "
                "class changes how it predicts, or this version of its library works in a new way: "
                "upgrade skshap_gpu, or report this with the output of skshap_gpu.show_versions()."
            )


# ---- What the trees predict ----


def raw_output(member: Member, rows: Floats, features: Indices | None = None) -> Bounded:
    """Returns a member's raw output, with a bound on the rounding of its library's sum.

    Each addition may be off by the float's epsilon times the sum of the leaves' absolute values.
    """
    forest, raw, sizes = member.forest, [], []
    for leaves in reached_values(forest, rows, features):
        raw.append(forest.total(leaves))
        sizes.append(forest.total(np.abs(leaves)) - forest.base)
    # An intercept that was converted through a link has an absolute error, even if the intercept
    # itself is tiny. So the size is at least 1 for such a model.
    size = np.concatenate(sizes) + np.abs(forest.base) + (forest.link != IDENTITY)
    outputs = forest.tree_output[:, None] + np.arange(forest.leaf_width)
    n_additions = 8 + np.bincount(outputs.ravel(), minlength=forest.n_outputs)
    step = _FLOAT32_STEP if member.sums_in_float32 else _FLOAT64_STEP
    return Bounded(np.concatenate(raw), n_additions * size * step)


def raw_by_term(ensemble: Ensemble, table: Table) -> list[Bounded]:
    values = ensemble.used_values(table)
    by_member = (
        raw_output(member, values[:, run], member.used)
        for member, run in zip(ensemble.members, ensemble.used_runs, strict=True)
    )
    return [reduce(operator.add, islice(by_member, len(term.members))) for term in ensemble.terms]


def raw_total(ensemble: Ensemble, by_term: list[Bounded]) -> Bounded:
    """Returns the raw output of the whole ensemble."""
    if ensemble.combiner is None:
        return reduce(operator.add, by_term).after_arithmetic()
    return _through(OutputTransform.raw(ensemble), ensemble, by_term)


def through_links(ensemble: Ensemble, by_term: list[Bounded]) -> Bounded:
    return _through(OutputTransform.of(ensemble), ensemble, by_term)


def _through(transform: OutputTransform, ensemble: Ensemble, by_term: list[Bounded]) -> Bounded:
    """Returns the prediction, with a bound found by nudging the raw outputs by their own bounds."""
    rng, raw, steps = np.random.default_rng(0), [], []
    for term, found in zip(ensemble.terms, by_term, strict=True):
        fed = slice(term.outputs.start, term.outputs.stop)
        raw.append(found.values[:, fed])
        steps.append(found.rounding[:, fed] + _lost_in_probabilities(term, raw[-1]))
    prediction = transform.points(raw).prediction
    moved = np.zeros_like(prediction)
    for _ in range(_N_NUDGES // 2):
        nudges = [step * rng.choice([-1, 1], step.shape) for step in steps]
        for sign in (-1, 1):
            nudged = [start + sign * nudge for start, nudge in zip(raw, nudges, strict=True)]
            with suppress(ValueError):  # a target's transform may refuse what is out of range
                moved = np.fmax(moved, np.abs(transform.points(nudged).prediction - prediction))
    return Bounded(prediction, 2 * np.nan_to_num(moved, posinf=0)).after_arithmetic()


def _lost_in_probabilities(term: Term, raw: Floats) -> Floats | float:
    """Returns the error in a raw output that comes from giving a calibrator float32 probabilities.

    Near 1, such a probability keeps few of the logit's digits.
    """
    member = term.members[0]
    stages = member.forest.link.stages
    if not (term.link.ends_in_probability and member.sums_in_float32 and stages):
        return 0.0
    complement = 1 - trace(stages, raw / term.weight)[-1]
    return abs(term.weight) * _FLOAT32_STEP / np.maximum(np.abs(complement), _FLOAT32_STEP / 2)


# ---- What the model predicts ----


def by_output(predicted: Any, n_outputs: int | None = None) -> Floats:
    """Returns a library's prediction as (rows, outputs).

    If there are more columns than ``n_outputs``, each binary target drops its first class.
    """
    targets = predicted if isinstance(predicted, list) else [predicted]
    blocks = [np.asarray(target, np.float64).reshape(len(target), -1) for target in targets]
    if n_outputs is not None and sum(block.shape[1] for block in blocks) > n_outputs:
        blocks = [block[:, 1:] if block.shape[1] == 2 else block for block in blocks]
    return np.hstack(blocks)


def without_zero_by_zero(theirs: Floats, ensemble: Ensemble) -> Floats:
    """Replaces rows of NaN with zeros in the prediction of a one-vs-rest classifier.

    Older releases of scikit-learn divide 0 by 0 where every class has a probability of zero.
    """
    if any(getattr(stage, "keeps_zeros", False) for stage in ensemble.link.stages or ()):
        return np.where(np.isnan(theirs).all(axis=1, keepdims=True), 0, theirs)
    return theirs


def method_for(estimator: Any, units: Units) -> str:
    has_shares = units == "probability" and hasattr(estimator, "predict_proba")
    return "predict_proba" if has_shares else "predict"


def follows_links(model: FittedModel) -> bool:
    """Returns whether the model's prediction can be worked out from the trees."""
    return model.ensemble.knows_links and all(
        supported_library(each).predicts_all_trees(each) for each in tree_models(model.estimator)
    )


def difference_on(rows: Table, model: FittedModel, method: str, units: Units) -> str | None:
    """Describes a value that the model's ``method`` gives and that disagrees with the trees.

    Returns "" if all values agree. Returns None if the method cannot be run on these rows, or if
    its result cannot be computed from the trees.
    """
    estimator, ensemble = model.estimator, model.ensemble
    inner = unwrap(estimator)[1]
    with silenced():
        try:
            raw, X = raw_by_term(ensemble, rows), private_copy(rows)
            if library := library_of(inner):
                predicted = library.predict(inner, estimator, method, X, units)
            else:
                predicted = getattr(estimator, method)(X)
            if decides := method == "predict" and _are_decisions(np.asarray(predicted), model):
                theirs = np.asarray(predicted).reshape(len(predicted), -1)
            else:
                theirs = by_output(predicted, ensemble.n_outputs)
        except Exception:  # The user's code and each library have error types of their own.
            return None
        if units != "raw" and follows_links(model):
            ours = through_links(ensemble, raw)
        elif units == "raw" or decides:
            ours = raw_total(ensemble, raw)
        else:
            return None
    if len(theirs) != rows.n_rows:
        return f"{rows.n_rows} rows where it gives {len(theirs)}"
    if decides:
        return "" if _follow_scores(theirs, ours, model.classes) else "another class"
    return ours.difference(without_zero_by_zero(theirs, ensemble)) or ""


# ---- Decisions, which may be made at any thresholds ----


def _are_decisions(predicted: NDArray[Any], model: FittedModel) -> bool:
    link = model.ensemble.link
    return (
        model.classes is not None
        or link.kind is LinkKind.ANOMALY_SCORE
        or (link.kind is LinkKind.SOFTMAX and predicted.size == len(predicted))
        or (link.gives_probabilities and predicted.dtype.kind != "f")
    )


def _follow_scores(decisions: NDArray[Any], scores: Bounded, classes: Any) -> bool:
    """Returns whether some thresholds on the scores would give these decisions."""
    low, high = scores.values - scores.rounding, scores.values + scores.rounding
    if decisions.shape == low.shape:
        return all(map(_lie_in_ranges, decisions.T, low.T, high.T))
    if decisions.shape[1] > 1:  # Several targets of several classes are left to predict_proba.
        return True
    classes = np.arange(low.shape[1]) if classes is None else classes
    is_chosen = decisions.astype(object) == np.asarray(classes, object)
    return is_chosen.shape == low.shape and _keep_to_stronger_class(is_chosen, low, high)


def _lie_in_ranges(decisions: NDArray[Any], low: Floats, high: Floats) -> bool:
    """Returns whether each distinct decision belongs to one unbroken range of a single score."""
    labels, which = np.unique(decisions.astype(str), return_inverse=True)
    starts, ends = np.full(len(labels), np.inf), np.full(len(labels), -np.inf)
    np.minimum.at(starts, which, high)
    np.maximum.at(ends, which, low)
    order = np.argsort(starts + ends)
    return bool((ends[order[:-1]] <= starts[order[1:]]).all())


def _keep_to_stronger_class(is_chosen: NDArray[Any], low: Floats, high: Floats) -> bool:
    """Returns whether the chosen classes are consistent with the scores.

    If a row gets a class, then so must every row that scores higher for that class and lower for
    all other classes. Two rows that each get their likeliest class never break this rule.
    """
    is_likeliest = (is_chosen & (high >= low.max(axis=1, keepdims=True))).any(axis=1)
    if is_likeliest.all():
        return True
    most = int((_MOST_PAIRED_CELLS / low.shape[1]) ** 0.5)
    rows = np.r_[np.flatnonzero(~is_likeliest)[:most], np.flatnonzero(is_likeliest)[:most]]
    is_chosen, low, high = is_chosen[rows], low[rows], high[rows]
    for k, has_class in enumerate(is_chosen.T):
        is_stronger = high[~has_class] < low[has_class, None]
        is_stronger[..., k] = low[~has_class, k] > high[has_class, k, None]
        if is_stronger.all(axis=2).any():
            return False
    return True
