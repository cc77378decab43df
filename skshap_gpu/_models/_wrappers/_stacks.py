"""Makes the ensemble of a stack, from its members' ensembles and its linear final estimator.

A member whose prediction is a sum of trees has the coefficients multiplied into its leaves. If all
members are like that, the stack is a plain sum of trees, and needs no ``Combiner``.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from skshap_gpu._common import Floats, class_names, is_sklearn
from skshap_gpu._forest._links import IDENTITY, SOFTMAX, Affine, Clip, Link, Stages
from skshap_gpu._forest._trees import mapped
from skshap_gpu._models._ensemble import Combiner, Ensemble, FittedModel, Member, Term
from skshap_gpu._models._readers import LIBRARIES
from skshap_gpu._models._unwrap import unwrap
from skshap_gpu._models._wrappers._final_estimators import read_final_estimator
from skshap_gpu._models._wrappers._sums import joined, moved, through

# A class is chosen by a slope that is as good as a step. The first class wins a tie, which is any
# difference of probabilities that rounding could have caused.
_STEEP, _TIE = 1e30, 1e-11
_PACKAGES = {library.package for library in LIBRARIES}


def stacked(stack: Any, members: list[FittedModel]) -> Ensemble:
    classes = getattr(stack, "classes_", None)
    if isinstance(classes, list):
        raise ValueError(
            f"This {type(stack).__name__} has several labels for each row, which cannot be "
            "explained. Train one stack for each label."
        )
    final = read_final_estimator(stack.final_estimator_, classes is not None)
    parts = list(map(_as_final_estimator_reads, members, stack.stack_method_))
    *firsts, n_inputs = np.cumsum([0, *(factors.shape[1] for _, factors, _ in parts)]).tolist()
    if n_inputs != len(final.coefficients):
        raise ValueError(
            f"The members of this {type(stack).__name__} give {n_inputs} outputs, but its final "
            f"estimator reads {len(final.coefficients)}. Train the stack again."
        )
    plain: list[Member] = []
    linked: list[tuple[list[Term], Floats]] = []
    intercept = final.intercept
    for (part, factors, shift), first in zip(parts, firsts, strict=True):
        own = final.coefficients[first : first + len(shift)]
        coefficients, intercept = factors @ own, intercept + shift @ own
        plain += [
            replace(m, forest=replace(mapped(m.forest, coefficients), link=final.link))
            for term in part.terms
            if not term.link.stages
            for m in term.members
        ]
        if terms := [term for term in part.terms if term.link.stages]:
            linked.append((terms, coefficients))
    if linked:
        return _with_combiner(joined(plain), linked, replace(final, intercept=intercept))
    forest = replace(plain[0].forest, base=plain[0].forest.base + intercept)
    plain[0] = replace(plain[0], forest=forest)
    return Ensemble((Term(joined(plain), final.link, range(len(intercept))),), has_stack=True)


def _with_combiner(
    plain: tuple[Member, ...], linked: list[tuple[list[Term], Floats]], final: Combiner
) -> Ensemble:
    """Puts the members' outputs side by side. Each of ``linked`` has its own coefficients."""
    if plain:
        count = len(final.intercept)
        linked = [([Term(plain, IDENTITY, range(count))], np.eye(count)), *linked]
    coefficients = np.vstack([own for _, own in linked])
    placed, first = [], 0
    for terms, own in linked:
        placed += [moved(term, first, len(coefficients)) for term in terms]
        first += len(own)
    combiner = replace(final, coefficients=coefficients)
    return Ensemble(tuple(placed), combiner=combiner, has_stack=True)


def _as_final_estimator_reads(member: FittedModel, method: str) -> tuple[Ensemble, Floats, Floats]:
    """Returns an ensemble, factors and a shift. The final estimator's columns for the member are
    the ensemble's prediction, times the matrix of factors, plus the shift."""
    ensemble, name = member.ensemble, type(unwrap(member.estimator)[1]).__name__
    each = np.eye(ensemble.n_outputs)
    if method == "decision_function":
        return through(IDENTITY, ensemble), each, np.zeros(len(each))
    is_classifier = member.classes is not None
    if not ensemble.knows_links or (is_classifier and not ensemble.gives_probabilities):
        raise ValueError(
            f"This stack reads the {method} of its {name}, whose link "
            f'"{ensemble.link.name}" cannot be followed. Replace that member, or explain the '
            "members one by one."
        )
    if is_classifier and method == "predict":
        return _chosen_class(member, name)
    if is_classifier and len(member.classes) == 2:  # of which the stack reads only the second
        each = each[:, -1:]
    return ensemble, each, np.zeros(each.shape[1])


def _chosen_class(member: FittedModel, name: str) -> tuple[Ensemble, Floats, Floats]:
    """Returns a classifier's ``predict``, from a link that gives 1 for the likeliest class."""
    ensemble, model = member.ensemble, unwrap(member.estimator)[1]
    has_own_rule = class_names(model)[0].partition(".")[0] not in _PACKAGES or is_sklearn(
        model, "FixedThresholdClassifier", "TunedThresholdClassifierCV"
    )
    if has_own_rule or len(ensemble.terms) > 1:
        raise ValueError(
            f"This stack reads the classes that its {name} predicts, which cannot be followed, as "
            'they come from a mean of links or a rule of its own. Use stack_method="auto".'
        )
    labels, count = np.asarray(member.classes, np.float64), ensemble.n_outputs
    step: Stages
    if count == 1:
        step = Affine(_STEEP, -_STEEP * (0.5 + _TIE)), Clip(0, 1)
        factors, shift = np.diff(labels)[:, None], labels[:1]
    else:
        step = Affine(_STEEP, -_STEEP * _TIE * np.arange(count)), *SOFTMAX
        factors, shift = labels[:, None], np.zeros(1)
    link = Link.other(f"{name}'s choice of a class", (*(ensemble.link.stages or ()), *step))
    return through(link, ensemble), factors, shift
