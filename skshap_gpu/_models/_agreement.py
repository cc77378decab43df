"""What it means for a model's prediction to agree with the trees that were read from it.

Every value of every row has to agree, within what rounding can explain. Rounding is bounded from
the leaves that the row reaches, and carried through the links.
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

_OUTPUT_ROUNDING = 1e-4  # of the largest prediction, for the arithmetic of a wrapper or a link
_N_NUDGES = 8
_FLOAT32_STEP, _FLOAT64_STEP = float(np.finfo(np.float32).eps), 64 * np.finfo(np.float64).eps
_MOST_PAIRED_CELLS = 2**22


class DisagreementError(ValueError):
    """A model predicts something other than what was read from it."""


@dataclass(frozen=True)
class Bounded:
    """Our values, and how far from each the model's own may be."""

    values: Floats
    rounding: Floats

    def __add__(self, other: Bounded) -> Bounded:
        return Bounded(self.values + other.values, self.rounding + other.rounding)

    def after_arithmetic(self) -> Bounded:
        largest = np.abs(self.values[np.isfinite(self.values)]).max(initial=0)
        return Bounded(self.values, self.rounding + _OUTPUT_ROUNDING * largest)

    def difference(self, theirs: Floats) -> str | None:
        """Describes the first value that does not agree, if there is one."""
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
    """Each addition may be off by one step of the sum of the leaves' sizes."""
    forest, raw, sizes = member.forest, [], []
    for leaves in reached_values(forest, rows, features):
        raw.append(forest.total(leaves))
        sizes.append(forest.total(np.abs(leaves)) - forest.base)
    # An intercept that went through a link has an absolute error, however small it is itself.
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


def through_links(ensemble: Ensemble, by_term: list[Bounded]) -> Bounded:
    """Finds how far rounding moves the prediction by moving the raw outputs as far."""
    transform, rng = OutputTransform.of(ensemble), np.random.default_rng(0)
    raw, steps = [], []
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
    """A calibrator may be given float32 probabilities, which near 1 keep few of a logit's
    digits."""
    member = term.members[0]
    stages = member.forest.link.stages
    if not (term.link.ends_in_probability and member.sums_in_float32 and stages):
        return 0.0
    complement = 1 - trace(stages, raw / term.weight)[-1]
    return term.weight * _FLOAT32_STEP / np.maximum(np.abs(complement), _FLOAT32_STEP / 2)


# ---- What the model predicts ----


def by_output(predicted: Any, n_outputs: int | None = None) -> Floats:
    """Returns (rows, outputs). To come to ``n_outputs``, binary targets lose their first class."""
    targets = predicted if isinstance(predicted, list) else [predicted]
    blocks = [np.asarray(target, np.float64).reshape(len(target), -1) for target in targets]
    if n_outputs is not None and sum(block.shape[1] for block in blocks) > n_outputs:
        blocks = [block[:, 1:] if block.shape[1] == 2 else block for block in blocks]
    return np.hstack(blocks)


def without_zero_by_zero(theirs: Floats, ensemble: Ensemble) -> Floats:
    """Older releases of scikit-learn divide 0 by 0 where every class of a one-vs-rest says no."""
    if any(getattr(stage, "keeps_zeros", False) for stage in ensemble.link.stages or ()):
        return np.where(np.isnan(theirs).all(axis=1, keepdims=True), 0, theirs)
    return theirs


def method_for(estimator: Any, units: Units) -> str:
    has_shares = units == "probability" and hasattr(estimator, "predict_proba")
    return "predict_proba" if has_shares else "predict"


def follows_links(model: FittedModel) -> bool:
    """Returns whether the model's prediction can be worked out from the trees."""
    return all(term.link.stages is not None for term in model.ensemble.terms) and all(
        supported_library(each).predicts_all_trees(each) for each in tree_models(model.estimator)
    )


def difference_on(rows: Table, model: FittedModel, method: str, units: Units) -> str | None:
    """Describes a value of the method's that disagrees with the trees. Returns "" if none does, and
    None if the method cannot be run on these rows, or the trees say nothing of its answer."""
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
            ours = reduce(operator.add, raw).after_arithmetic()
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
    """With one score, each decision has to take one range of it, whatever its label is."""
    labels, which = np.unique(decisions.astype(str), return_inverse=True)
    starts, ends = np.full(len(labels), np.inf), np.full(len(labels), -np.inf)
    np.minimum.at(starts, which, high)
    np.maximum.at(ends, which, low)
    order = np.argsort(starts + ends)
    return bool((ends[order[:-1]] <= starts[order[1:]]).all())


def _keep_to_stronger_class(is_chosen: NDArray[Any], low: Floats, high: Floats) -> bool:
    """If one row gets a class, so must any other that scores higher for it and lower for all the
    rest. Two rows that each get their likeliest class never break that rule."""
    is_likeliest = (is_chosen & (high >= low.max(axis=1, keepdims=True))).any(axis=1)
    if is_likeliest.all():
        return True
    most = int((_MOST_PAIRED_CELLS / low.shape[1]) ** 0.5)
    rows = np.r_[np.flatnonzero(~is_likeliest)[:most], np.flatnonzero(is_likeliest)[:most]]
    is_chosen, low, high = is_chosen[rows], low[rows], high[rows]
    for k, has_it in enumerate(is_chosen.T):
        is_stronger = high[~has_it] < low[has_it, None]
        is_stronger[..., k] = low[~has_it, k] > high[has_it, k, None]
        if is_stronger.all(axis=2).any():
            return False
    return True
