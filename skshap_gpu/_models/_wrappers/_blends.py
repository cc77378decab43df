"""Brings a wrapper's members to the same columns and outputs, and blends their ensembles."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skshap_gpu._common import Floats
from skshap_gpu._forest._links import IDENTITY, PROBABILITY, Link, LinkKind
from skshap_gpu._forest._rules import check_header
from skshap_gpu._forest._trees import added, among_features, among_outputs, conventions, scaled
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Member, Term
from skshap_gpu._models._pipelines._steps import ArrayColumns, Steps, pipeline_of
from skshap_gpu._models._unwrap import unwrap
from skshap_gpu._models._wrappers._kinds import Blend, Wrapper

# With these links, the mean of the predictions equals the prediction of the mean raw output.
LINEAR_LINKS = (IDENTITY, PROBABILITY)
_LINKS_BY_OUTPUT = (*LINEAR_LINKS, Link(LinkKind.LOG))


def drawing_steps(model: Any, wrapper: Wrapper, blend: Blend) -> tuple[Steps, list[Steps]]:
    """Returns what a wrapper does to a table: the shared steps, and then each member's steps."""
    if not wrapper.makes_array:
        return [], [[] for _ in blend.members]
    count, names = model.n_features_in_, getattr(model, "feature_names_in_", None)
    shared = [("array", ArrayColumns(count, names, accepts_gaps=blend.how != "vote"))]
    if blend.columns is None:
        return shared, [[] for _ in blend.members]
    return shared, [[("drawn", ArrayColumns(count, None, np.array(c)))] for c in blend.columns]


def blended(
    model: Any, blend: Blend, members: list[FittedModel], steps: list[Steps]
) -> FittedModel:
    name = type(model).__name__
    parts = [
        _on_drawn_columns(m.ensemble, drawing) for m, drawing in zip(members, steps, strict=True)
    ]
    _check_inputs(parts, name)
    if blend.how == "vote":
        parts = [
            _votes(p, unwrap(m.estimator)[1], model.classes_)
            for p, m in zip(parts, members, strict=True)
        ]
    elif blend.columns is not None and hasattr(model, "classes_"):
        parts = [_for_classes(p, m.classes, model) for p, m in zip(parts, members, strict=True)]
    elif blend.how != "side by side":
        _check_classes(members, name)
    if blend.member_link is not None:
        parts = [through(blend.member_link(place, part), part) for place, part in enumerate(parts)]

    if blend.how == "side by side":
        whole = FittedModel(model, side_by_side(parts), None, blend.output_labels)
    else:
        known = next((member.classes for member in members if member.classes is not None), None)
        whole = FittedModel(model, _mean(parts, blend, name), known, members[0].output_labels)
    if len(whole.output_labels or ()) not in (0, whole.ensemble.n_outputs):
        whole = replace(whole, output_labels=tuple(range(whole.ensemble.n_outputs)))
    if blend.link is None:
        return whole
    return replace(whole, ensemble=through(blend.link(whole.ensemble), whole.ensemble))


def _mean(parts: list[Ensemble], blend: Blend, name: str) -> Ensemble:
    if len(counts := {part.n_outputs for part in parts}) > 1:
        raise ValueError(
            f"The members of this {name} have {' and '.join(map(str, sorted(counts)))} outputs, so "
            "they have no mean. Train each on the same targets, with rows of every class."
        )
    kept = [(part, share) for part, share in zip(parts, blend.shares, strict=True) if share]
    whole = weighted_sum([p for p, _ in kept], [share for _, share in kept], blend.how == "pool")
    links = {(term.link, member.forest.link) for term in whole.terms for member in term.members}
    is_soft_vote = (blend.how, blend.method, blend.member_link) == ("mean", "predict_proba", None)
    if is_soft_vote and whole.link != PROBABILITY:
        why = "averages the probabilities of members whose trees add up to something else"
    elif len(links) > 1 and len(kept) > 1:
        why = "has members whose trees are in different units"
    else:
        return whole
    listed = ", ".join(sorted({repr(link.name) for link, _ in links}))
    return replace(whole, why_no_raw_output=f"This {name} {why} (their links are {listed})")


def _on_drawn_columns(ensemble: Ensemble, steps: Steps) -> Ensemble:
    """Returns a bagged member's ensemble, adapted to read its drawn columns from the whole table.

    Where possible the features are renumbered instead of adding a step, so that the members can
    later be joined into one forest.
    """
    if not steps or ensemble.has_steps or any(m.rules.labels for m in ensemble.members):
        return after_steps(steps, ensemble)
    ((_, step),) = steps

    def renumbered(member: Member) -> Member:
        forest = among_features(member.forest, step.chosen, step.n_features_in_)
        return replace(member, forest=forest, rules=replace(member.rules, feature_names=None))

    return ensemble.with_each(renumbered)


def _votes(ensemble: Ensemble, tree: Any, classes: Any) -> Ensemble:
    """Returns an AdaBoost tree with votes in its leaves.

    A leaf gives 1 to its winning class, and takes 1 from the other classes in equal parts.
    """
    (member,), count = ensemble.members, len(classes)
    winner = classes.searchsorted(tree.classes_[tree.tree_.value[:, 0].argmax(axis=1)])
    votes = np.where(winner[:, None] == np.arange(count), 1, -1 / max(count - 1, 1))
    value = np.diff(votes) if count == 2 else votes
    forest = replace(member.forest, value=value, base=np.zeros(value.shape[1]), link=IDENTITY)
    return Ensemble.of(replace(member, forest=forest))


def _for_classes(ensemble: Ensemble, classes: Any, bagging: Any) -> Ensemble:
    """Returns a bagged member's ensemble with an output for each class of the whole bagging.

    A member knows the classes by their positions, and may not have seen all of them.
    """
    if len(classes) == (n_classes := len(bagging.classes_)):
        return ensemble
    if ensemble.link != PROBABILITY:
        absent = np.delete(bagging.classes_, np.asarray(classes, np.int64)).tolist()[0]
        raise ValueError(
            f"A member of this {type(bagging).__name__} never met the class {absent!r}, so the "
            "members' outputs do not match and have no mean. Train each on rows of every class, "
            "with a larger max_samples or with the rarest classes merged."
        )
    factors, offset = np.eye(n_classes)[np.asarray(classes, np.int64)], np.zeros(n_classes)
    if len(classes) == 2:  # a binary member has an output for its second class only
        factors, offset = np.diff(factors, axis=0), factors[0]
    first = int(n_classes == 2)
    return with_outputs(ensemble, factors[:, first:], offset[first:])


def _check_inputs(parts: list[Ensemble], name: str) -> None:
    """Raises ``ValueError`` unless the members take the same columns.

    Checking a table would show a mismatch too, but there may be no table, or one without names.
    """
    direct = [member for part in parts for member in part.members if member.steps is None]
    if len(counts := {member.n_features for member in direct}) > 1:
        raise ValueError(
            f"The members of this {name} take {' and '.join(map(str, sorted(counts)))} columns. "
            "Train each on the same ones, or give each a Pipeline that selects its own."
        )
    headers = [
        tuple(column.replace(" ", "_") for column in member.rules.feature_names)
        for member in direct
        if member.rules.feature_names
    ]
    for header in headers[1:]:
        check_header(header, headers[0], f"the first member of this {name}")


def _check_classes(members: list[FittedModel], name: str) -> None:
    known = [
        np.hstack(list(member.classes)).tolist() for member in members if member.classes is not None
    ]
    if odd := next((classes for classes in known if classes != known[0]), None):
        raise ValueError(
            f"The members of this {name} have different classes, {known[0]} and {odd}, so they "
            "have no mean. Train each on rows of every class."
        )


def after_steps(steps: list[tuple[str, Any]], ensemble: Ensemble) -> Ensemble:
    def extended(member: Member) -> Member:
        later = [] if member.steps is None else member.steps.steps
        return replace(member, steps=pipeline_of([*steps, *later]))

    return ensemble.with_each(extended) if steps else ensemble


def through(link: Link, ensemble: Ensemble) -> Ensemble:
    """Returns the ensemble as one term, with ``link`` from its raw output to its prediction.

    The links that the forests themselves record are left unchanged.
    """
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
        replace(
            term,
            members=tuple(
                replace(m, forest=among_outputs(m.forest, first, n_outputs)) for m in term.members
            ),
            outputs=range(first + term.outputs.start, first + term.outputs.stop),
        )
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


def with_outputs(ensemble: Ensemble, factors: Floats, offset: Floats) -> Ensemble:
    """Returns the ensemble with its outputs multiplied by the matrix ``factors``, plus ``offset``.

    Each leaf must hold every output.
    """

    def mapped(member: Member) -> Member:
        forest, is_first = member.forest, member is ensemble.members[0]
        base = forest.base @ factors + offset * is_first
        return replace(member, forest=replace(forest, base=base, value=forest.value @ factors))

    return through(ensemble.link, ensemble.with_each(mapped))


def _has_library_link(term: Term) -> bool:
    return all(member.forest.link == term.link for member in term.members)


def _ensemble(parts: Sequence[Ensemble], terms: list[Term], shared: Link | None) -> Ensemble:
    if shared is not None:
        members = _joined([member for term in terms for member in term.members])
        terms = [Term(members, shared, range(members[0].forest.n_outputs))]
    why = next(filter(None, (part.why_no_raw_output for part in parts)), "")
    return Ensemble(tuple(terms), why_no_raw_output=why)


def _joined(members: list[Member]) -> tuple[Member, ...]:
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
