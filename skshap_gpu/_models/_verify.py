"""Holds what was read from a model to that model's own predictions.

Formats change without notice, links are known only by name, and a subclass may do anything. So
there are three checks: of a library's trees, of a wrapper's blend, and of the links to the user's
own prediction. They share one policy.

- Every value of every row has to agree, within what rounding can explain.
- Rounding is bounded from the leaves that the row reaches, and carried through the links.
- A check that could not run has not passed. It is tried again on the first rows that are explained,
  and the user is warned if it cannot run on those either.
"""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np
from sklearn.utils import check_array

from skshap_gpu._common import Floats, Indices, package_of, warn
from skshap_gpu._forest._links import IDENTITY, PROBABILITY, trace
from skshap_gpu._forest._trees import reached_values
from skshap_gpu._inputs import as_table
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Member, Term, Units
from skshap_gpu._models._features import stated_columns
from skshap_gpu._models._output import OutputTransform
from skshap_gpu._models._pipelines._steps import private_copy
from skshap_gpu._models._probe_rows import made_up_table, rows_on_splits, with_gaps
from skshap_gpu._models._readers import LIBRARIES, library_of, supported_library
from skshap_gpu._models._unwrap import layers, unwrap
from skshap_gpu._models._wrappers._kinds import (
    Blend,
    is_collection,
    is_subclass_of_wrapper,
    wrapper_of,
)
from skshap_gpu._models._wrappers._support import tree_models

_N_ROWS = 128  # of a user's table
_OUTPUT_ROUNDING = 1e-4  # of the largest prediction, for the arithmetic of a wrapper or a link
_N_NUDGES = 8
_FLOAT32_STEP, _FLOAT64_STEP = float(np.finfo(np.float32).eps), 64 * np.finfo(np.float64).eps
_KNOWN_PACKAGES = {"imblearn", *(library.package for library in LIBRARIES)}
_UNITS_OF: dict[str, Units] = {
    "predict_proba": "probability",
    "decision_function": "raw",
    "predict": "response",
}
_LINK_OF_RAW = {"predict": IDENTITY, "predict_proba": PROBABILITY}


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


def _raw_output(member: Member, rows: Floats, features: Indices | None = None) -> Bounded:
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


def _raw_by_term(ensemble: Ensemble, table: Table) -> list[Bounded]:
    values = ensemble.used_values(table)
    by_member = (
        _raw_output(member, values[:, run], member.used)
        for member, run in zip(ensemble.members, ensemble.used_runs, strict=True)
    )
    return [reduce(operator.add, islice(by_member, len(term.members))) for term in ensemble.terms]


def _through_links(ensemble: Ensemble, raw_by_term: list[Bounded]) -> Bounded:
    """Finds how far rounding moves the prediction by moving the raw outputs as far."""
    transform, rng = OutputTransform.of(ensemble), np.random.default_rng(0)
    raw, steps = [], []
    for term, found in zip(ensemble.terms, raw_by_term, strict=True):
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


# ---- A library's trees ----


def check_reading(model: Any, member: Member) -> None:
    """Raises ``ValueError`` unless the member's forest gives the raw output that its library
    does."""
    library = supported_library(model)
    if library.predict_raw is None:
        return
    for rows in rows_on_splits(member):
        with warnings.catch_warnings(action="ignore"):
            theirs = library.predict_raw(model, member, rows[:, : member.n_features])
        theirs = np.asarray(theirs, np.float64).reshape(len(rows), -1)
        _raw_output(member, rows).check(theirs, f"{library.title} model")


# ---- A wrapper's blend ----


def check_blend(model: Any, blend: Blend, ensemble: Ensemble, table: Table | None) -> None:
    """Raises ``ValueError`` unless the wrapper blends its members as ``blend`` says."""
    # Without a raw output it is explained only through its links, which are checked themselves.
    if blend.method is None or ensemble.why_no_raw_output:
        return
    name = type(model).__name__
    if (rows := made_up_table(ensemble)) is None and table is not None:
        rows = table.take(slice(_N_ROWS // 4)).on_host()
    if rows is None:
        if is_subclass_of_wrapper(model):
            raise ValueError(
                f"{name} may predict in a way of its own, which takes rows to check. Pass a few "
                "to fit."
            )
        return
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            predicted = getattr(model, blend.method)(private_copy(rows))
        except Exception as error:
            error.add_note(f"This is {name}'s own {blend.method}, which fit checks its trees with.")
            raise
        if blend.how == "vote" or ensemble.link == _LINK_OF_RAW[blend.method]:
            ours = reduce(operator.add, _raw_by_term(ensemble, rows))
            theirs = by_output(predicted, ensemble.n_outputs)
        else:
            blended, theirs = by_output(_from_members(blend, rows)), by_output(predicted)
            ours = Bounded(blended, np.zeros_like(blended))
    ours.after_arithmetic().check(_without_zero_by_zero(theirs, ensemble), name)


def _without_zero_by_zero(theirs: Floats, ensemble: Ensemble) -> Floats:
    """Older releases of scikit-learn divide 0 by 0 where every class of a one-vs-rest says no."""
    if any(getattr(stage, "keeps_zeros", False) for stage in ensemble.link.stages or ()):
        return np.where(np.isnan(theirs).all(axis=1, keepdims=True), 0, theirs)
    return theirs


def _from_members(blend: Blend, rows: Table) -> Any:
    assert blend.method is not None
    predictions = []
    for place, predictor in enumerate(blend.predictors or blend.members):
        X = private_copy(rows)
        if blend.columns is not None:
            X = check_array(X, "csr", dtype=None, ensure_all_finite=False)[:, blend.columns[place]]
        predictions.append(by_output(getattr(predictor, blend.method)(X)))
    if blend.how == "side by side":
        return blend.finish(np.hstack(predictions))
    return blend.finish(np.average(predictions, axis=0, weights=blend.shares))


def by_output(predicted: Any, n_outputs: int | None = None) -> Floats:
    """Returns (rows, outputs). To come to ``n_outputs``, binary targets lose their first class."""
    targets = predicted if isinstance(predicted, list) else [predicted]
    blocks = [np.asarray(target, np.float64).reshape(len(target), -1) for target in targets]
    if n_outputs is not None and sum(block.shape[1] for block in blocks) > n_outputs:
        blocks = [block[:, 1:] if block.shape[1] == 2 else block for block in blocks]
    return np.hstack(blocks)


# ---- The user's own prediction ----


def check_prediction(model: FittedModel, table: Table | None, units: Units) -> bool:
    """Raises ``ValueError`` unless the values will add up to the model's prediction in these units,
    and warns of any other method of the user's that does not give what the trees do.

    Returns False if some check could not run, and the user has not been told so.
    """
    is_checked = _check_links(model, table, units)
    return _check_overrides(model, table, units) and is_checked and not lacks_labels(model.ensemble)


def lacks_labels(ensemble: Ensemble) -> bool:
    """Returns whether it knows labels only by their hashes, and was read without any to check."""
    rules = [member.rules for member in ensemble.members]
    return any(not each.labels[column] for each in rules for column in each.hash_codes)


def _check_links(model: FittedModel, table: Table | None, units: Units) -> bool:
    """Compares with the outermost object that can predict."""
    estimator = model.estimator
    if model.is_saved or units == "raw":
        return True
    if is_collection(estimator):
        return all([_check_links(part, table, units) for part in model.parts])  # noqa: C419
    method = _method_for(estimator, units)
    is_overridden = any(_has_own(layer, method) for layer in layers(estimator))
    can_predict = _can_predict(model)
    difference = _difference(model, table, method, units, is_overridden) if can_predict else None
    if difference == "":
        return True
    if difference:
        inner, ensemble = unwrap(estimator)[1], model.ensemble
        library = library_of(inner)
        remedy = library.link_remedy(inner, ensemble.link) if library else ""
        raise DisagreementError(
            f"The trees of this {type(estimator).__name__}, through the link "
            f'"{ensemble.link.name}", do not reproduce its {method} (on a test row, they give '
            f"{difference}), so values in those units would be wrong. "
            f"{remedy or _remedy_for_a_subclass(ensemble, method)}"
        )
    if is_overridden:
        warn(
            f"This {type(estimator).__name__} has a {method} of its own, which could not be run to "
            "check that the values add up to it. Pass a few rows that it takes to fit, or compare "
            "the sums yourself."
        )
    inner_checks = [_check_links(part, None, units) for part in model.parts]
    return is_overridden or not can_predict or (bool(inner_checks) and all(inner_checks))


def _check_overrides(model: FittedModel, table: Table | None, units: Units) -> bool:
    """A subclass may change X before its trees see it, which would spoil raw values too."""
    estimator, is_checked = model.estimator, True
    # A pipeline is asked first, as only it can take the user's rows to its model.
    owners = {
        method: type(layer).__name__
        for layer in ([] if is_collection(estimator) else layers(estimator))
        for method in _UNITS_OF
        if _has_own(layer, method) and hasattr(estimator, method)
    }
    if units != "raw":
        owners.pop(_method_for(estimator, units), None)  # which _check_links has seen to
    for method, owner in owners.items():
        is_raw = method == "decision_function"
        difference = None
        if is_raw or _can_predict(model):
            difference = _difference(model, table, method, _UNITS_OF[method], True)
        if difference:
            warn(
                f"This {owner} has a {method} of its own, which does not give what its trees do "
                f"(on a test row, they give {difference}). The values explain the trees, for rows "
                "as they are passed. If the class changes X first, as by filling gaps, pass rows "
                "that have been changed so, or make that a step of a Pipeline."
            )
            return True
        is_checked &= difference is not None
    inner = model
    while inner.parts and wrapper_of(inner.estimator) is None:
        inner = inner.parts[0]
    if not is_checked and inner is not model:
        return _check_overrides(inner, None, "raw")
    rows = table if inner is model else None
    member_units = units if is_collection(estimator) else "raw"
    members = [_check_overrides(part, rows, member_units) for part in inner.parts]
    return is_checked and all(members)


def _method_for(estimator: Any, units: Units) -> str:
    has_shares = units == "probability" and hasattr(estimator, "predict_proba")
    return "predict_proba" if has_shares else "predict"


def _can_predict(model: FittedModel) -> bool:
    return all(term.link.stages is not None for term in model.ensemble.terms) and all(
        supported_library(each).predicts_all_trees(each) for each in tree_models(model.estimator)
    )


def _difference(
    model: FittedModel, table: Table | None, method: str, units: Units, is_overridden: bool
) -> str | None:
    """Describes a value that disagrees. Returns "" if none does, and None if no rows could be run.

    A library's own method is run on one table. A user's is run on all that it takes.
    """
    found = None
    for rows in _tables_to_try(model.ensemble, table, is_overridden):
        if (difference := _difference_on(rows, model, method, units)) is not None:
            found = difference
            if difference or not is_overridden:
                break
    return found


def _tables_to_try(ensemble: Ensemble, table: Table | None, is_overridden: bool) -> Iterator[Table]:
    """The model's library may take fewer kinds of table than we do, so there are several."""
    made_up, given = made_up_table(ensemble), None
    if table is not None and table.n_rows:
        spaced = np.linspace(0, table.n_rows - 1, min(table.n_rows, _N_ROWS)).astype(np.int64)
        given = table.take(spaced).on_host()
    # Where we read labels, a library that is given another kind of frame may read codes.
    has_labels = any(member.rules.labels for member in ensemble.members)
    if is_overridden and has_labels and made_up is not None and not isinstance(given, PandasTable):
        given = None
    tables = [made_up, given] if has_labels else [given, made_up]
    if is_overridden and not has_labels and (columns := stated_columns(ensemble)) is not None:
        numbers = np.random.default_rng(0).normal(size=(_N_ROWS, columns.n_columns))
        numbers = numbers if made_up is None else made_up.source
        if pandas := sys.modules.get("pandas"):
            numbers = pandas.DataFrame(numbers, columns=columns.names and list(columns.names))
        tables.append(as_table(numbers))
    for rows in (rows for rows in tables if rows is not None):
        yield rows
        if is_overridden and (holed := with_gaps(rows)) is not None:
            yield holed


def _difference_on(rows: Table, model: FittedModel, method: str, units: Units) -> str | None:
    estimator, ensemble = model.estimator, model.ensemble
    inner = unwrap(estimator)[1]
    gives_classes = method == "predict" and model.classes is not None
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            raw, X = _raw_by_term(ensemble, rows), private_copy(rows)
            if library := library_of(inner):
                predicted = library.predict(inner, estimator, method, X, units)
            else:
                predicted = getattr(estimator, method)(X)
            if gives_classes:
                is_class = np.reshape(predicted, (-1, 1)) == np.asarray(model.classes)
                predicted = np.where(is_class.any(axis=1), is_class.argmax(axis=1), -1)
            theirs = by_output(predicted, ensemble.n_outputs)
        except Exception:  # the user's code and each library have error types of their own
            return None
        if units == "raw":
            ours = reduce(operator.add, raw).after_arithmetic()
        else:
            ours = _through_links(ensemble, raw)
    if len(theirs) != rows.n_rows:
        return None
    theirs = _without_zero_by_zero(theirs, ensemble)
    is_softmax = ensemble.link.name == "softmax"
    if gives_classes or (method == "predict" and is_softmax and theirs.shape[1] == 1):
        return _difference_in_classes(ours, theirs[:, 0])
    return ours.difference(theirs) or ""


def _difference_in_classes(ours: Bounded, chosen: Floats) -> str:
    """The likeliest class has to be chosen, except that two may be divided at any threshold."""
    low, high = ours.values - ours.rounding, ours.values + ours.rounding
    is_fit: bool | np.bool_
    if low.shape[1] == 1:
        is_fit = low[chosen == 0].max(initial=-np.inf) <= high[chosen == 1].min(initial=np.inf)
    else:
        of_chosen = high[chosen[:, None] == np.arange(low.shape[1])]
        is_fit = len(of_chosen) == len(chosen) and (of_chosen >= low.max(axis=1)).all()
    return "" if is_fit else "another class"


def _has_own(model: Any, method: str) -> bool:
    """Returns whether the method is not that of a library whose ways are known."""
    owner = next((base for base in type(model).__mro__ if method in vars(base)), None)
    is_foreign = owner is not None and package_of(owner) not in _KNOWN_PACKAGES
    return is_foreign or method in getattr(model, "__dict__", ())


def _remedy_for_a_subclass(ensemble: Ensemble, method: str) -> str:
    remedy = 'Explain the sum of its trees, with model_output="raw"'
    if ensemble.why_no_raw_output:
        remedy = "Explain its members one by one"
    if method == "predict":
        remedy += ", or put a transform of the target in a TransformedTargetRegressor"
    return f"Its class, or that of a model inside it, predicts in a way of its own. {remedy}."
