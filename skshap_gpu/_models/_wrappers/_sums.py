"""The arithmetic of ensembles: sums, outputs side by side, and steps and links around them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skshap_gpu._common import Floats
from skshap_gpu._forest._links import IDENTITY, PROBABILITY, Link, LinkKind
from skshap_gpu._forest._trees import (
    added,
    among_outputs,
    conventions,
    mapped,
    scaled,
)
from skshap_gpu._models._ensemble import Ensemble, Member, Term
from skshap_gpu._models._pipelines._steps import pipeline_of

# With these links, the mean of the predictions equals the prediction of the mean raw output.
LINEAR_LINKS = (IDENTITY, PROBABILITY)
_LINKS_BY_OUTPUT = (*LINEAR_LINKS, Link(LinkKind.LOG))


def after_steps(steps: list[tuple[str, Any]], ensemble: Ensemble) -> Ensemble:
    def extended(member: Member) -> Member:
        later = [] if member.steps is None else member.steps.steps
        return replace(member, steps=pipeline_of([*steps, *later]))

    return ensemble.with_each(extended) if steps else ensemble


def through(link: Link, ensemble: Ensemble) -> Ensemble:
    """Returns the ensemble as one term, with ``link`` from its raw output to its prediction.

    The links that the forests themselves record are left unchanged.
    """
    if ensemble.combiner is not None:
        return replace(ensemble, combiner=replace(ensemble.combiner, link=link))
    return replace(ensemble, terms=(Term(ensemble.members, link, range(ensemble.n_outputs)),))


def weighted_sum(parts: Sequence[Ensemble], weights: Sequence[float], pools: bool) -> Ensemble:
    """Returns the ensemble that adds up the ``parts``, each times its weight.

    With ``pools``, parts that have the same library link are added first, and the sum goes through
    that link. Otherwise each part goes through its link before the parts are added.
    """
    terms = [
        replace(
            term,
            members=tuple(replace(m, forest=scaled(m.forest, weight)) for m in term.members),
            weight=term.weight * weight,
        )
        for part, weight in zip(parts, weights, strict=True)
        for term in part.terms
    ]
    link = terms[0].link
    # A link that a wrapper added cannot be shared, since two such links compare equal even if their
    # fitted parameters differ.
    is_shared = len(terms) == len(parts) and all(
        term.link == link and (link in LINEAR_LINKS or (pools and _has_library_link(term)))
        for term in terms
    )
    return _ensemble(parts, terms, link if is_shared else None)


def side_by_side(parts: Sequence[Ensemble]) -> Ensemble:
    *firsts, n_outputs = np.cumsum([0, *(part.n_outputs for part in parts)]).tolist()
    terms = [
        moved(term, first, n_outputs)
        for part, first in zip(parts, firsts, strict=True)
        for term in part.terms
    ]
    link = terms[0].link
    if len(terms) == len(parts) > 1 and all(term.link == link for term in terms):
        if link in _LINKS_BY_OUTPUT:
            return _ensemble(parts, terms, link)
        if link.kind is LinkKind.LOGISTIC:
            return _ensemble(parts, terms, Link(LinkKind.LOGISTIC_PER_TARGET, link.slope))
    return _ensemble(parts, terms, None)


def moved(term: Term, first: int, n_outputs: int) -> Term:
    """Returns the term for an ensemble of ``n_outputs``, in which its own start at ``first``."""
    members = (replace(m, forest=among_outputs(m.forest, first, n_outputs)) for m in term.members)
    outputs = range(first + term.outputs.start, first + term.outputs.stop)
    return replace(term, members=tuple(members), outputs=outputs)


def with_outputs(ensemble: Ensemble, factors: Floats, offset: Floats) -> Ensemble:
    """Returns the ensemble with its outputs times the matrix ``factors``, plus ``offset``."""

    def changed(member: Member) -> Member:
        forest, is_first = mapped(member.forest, factors), member is ensemble.members[0]
        return replace(member, forest=replace(forest, base=forest.base + offset * is_first))

    return through(ensemble.link, ensemble.with_each(changed))


def _has_library_link(term: Term) -> bool:
    return all(member.forest.link == term.link for member in term.members)


def _ensemble(parts: Sequence[Ensemble], terms: list[Term], shared: Link | None) -> Ensemble:
    if shared is not None:
        members = joined([member for term in terms for member in term.members])
        terms = [Term(members, shared, range(members[0].forest.n_outputs))]
    why = next(filter(None, (part.why_no_raw_output for part in parts)), "")
    has_stack = any(part.has_stack for part in parts)
    return Ensemble(tuple(terms), why_no_raw_output=why, has_stack=has_stack)


def joined(members: list[Member]) -> tuple[Member, ...]:
    """Joins members that read a table alike into one forest, which runs much faster than many."""
    alike: dict[Hashable, list[list[Member]]] = {}
    groups: list[list[Member]] = []
    for member in members:
        steps = () if member.steps is None else tuple(id(step) for _, step in member.steps.steps)
        similar = alike.setdefault((steps, member.statistics, conventions(member.forest)), [])
        if group := next((group for group in similar if group[0].rules == member.rules), None):
            group.append(member)
        else:
            groups.append([member])
            similar.append(groups[-1])
    return tuple(replace(group[0], forest=added([m.forest for m in group])) for group in groups)
