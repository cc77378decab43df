"""Brings a wrapper's members to the same columns and outputs, and blends them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skshap_gpu._forest import IDENTITY, PROBABILITY, Labels
from skshap_gpu._forest._arithmetic import among_features
from skshap_gpu._forest._headers import check_header
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._link_probe import Predictor
from skshap_gpu._models._model import Model
from skshap_gpu._models._pipelines._drawn import ArrayColumns
from skshap_gpu._models._pipelines._steps import Steps
from skshap_gpu._models._readers import library_of
from skshap_gpu._models._wrappers._blends import (
    after_steps,
    side_by_side,
    through,
    weighted_sum,
    with_outputs,
)
from skshap_gpu._models._wrappers._kinds import Blend, Wrapper
from skshap_gpu._models._wrappers._links import Inner
from skshap_gpu._models._wrappers._support import tree_models


@dataclass(frozen=True)
class Component:
    """What was read from one of a wrapper's members, or from the wrapper."""

    model: Any  # the user's object, without the pipelines around it
    ensemble: Ensemble
    classes: Any
    output_labels: Labels | None  # as a reader gives them
    predictors: tuple[Predictor, ...] = ()  # the outermost objects in it


def drawing_steps(model: Any, wrapper: Wrapper, blend: Blend) -> tuple[Steps, list[Steps]]:
    """What the wrapper does to a table: for all its members, and then for each."""
    if not wrapper.makes_array:
        return [], [[] for _ in blend.members]
    count, names = model.n_features_in_, getattr(model, "feature_names_in_", None)
    shared = [("array", ArrayColumns(count, names, accepts_gaps=blend.how != "vote"))]
    if blend.columns is None:
        return shared, [[] for _ in blend.members]
    return shared, [[("drawn", ArrayColumns(count, None, np.array(c)))] for c in blend.columns]


def blended(model: Any, blend: Blend, members: list[Component], steps: list[Steps]) -> Component:
    name = type(model).__name__
    parts = [_on_drawn_columns(m.ensemble, own) for m, own in zip(members, steps, strict=True)]
    _check_inputs(parts, name)
    if blend.how == "vote":
        parts = [_votes(p, m.model, model.classes_) for p, m in zip(parts, members, strict=True)]
    elif blend.columns is not None and hasattr(model, "classes_"):
        parts = [_for_classes(p, m.classes, model) for p, m in zip(parts, members, strict=True)]
    elif blend.how != "side by side":
        _check_classes(members, name)
    if blend.member_link is not None:
        for place, (part, member) in enumerate(zip(parts, members, strict=True)):
            is_xgboost = set(map(library_of, tree_models(member.model))) == {"xgboost"}
            parts[place] = through(blend.member_link(Inner(place, part, is_xgboost)), part)

    if blend.how == "side by side":
        whole = Component(model, side_by_side(parts), None, blend.output_labels)
    else:
        known = next((member.classes for member in members if member.classes is not None), None)
        whole = Component(model, _mean(parts, blend, name), known, members[0].output_labels)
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
    """Where it can, this renumbers the features, so that the members can become one forest."""
    if not steps or ensemble.has_steps or any(m.rules.labels for m in ensemble.members):
        return after_steps(steps, ensemble)
    ((_, step),) = steps

    def renumbered(member: Model) -> Model:
        forest = among_features(member.forest, step.chosen, step.n_features_in_)
        return replace(member, forest=forest, rules=replace(member.rules, feature_names=None))

    return ensemble.with_each(renumbered)


def _votes(ensemble: Ensemble, tree: Any, classes: Any) -> Ensemble:
    """A tree gives 1 to its class, and takes as much from the others in equal parts."""
    (member,), count = ensemble.members, len(classes)
    winner = classes.searchsorted(tree.classes_[tree.tree_.value[:, 0].argmax(axis=1)])
    votes = np.where(winner[:, None] == np.arange(count), 1, -1 / max(count - 1, 1))
    value = np.diff(votes) if count == 2 else votes
    forest = replace(member.forest, value=value, base=np.zeros(value.shape[1]), link=IDENTITY)
    return Ensemble.of(replace(member, forest=forest))


def _for_classes(ensemble: Ensemble, own: Any, bagging: Any) -> Ensemble:
    """A bagged member knows classes by their positions, and may not have met them all."""
    if len(own) == (n_classes := len(bagging.classes_)):
        return ensemble
    if ensemble.link != PROBABILITY:
        absent = np.delete(bagging.classes_, np.asarray(own, np.int64)).tolist()[0]
        raise ValueError(
            f"A member of this {type(bagging).__name__} never met the class {absent!r}, so the "
            "members' outputs do not match and have no mean. Train each on rows of every class, "
            "with a larger max_samples or with the rarest classes merged."
        )
    factors, offset = np.eye(n_classes)[np.asarray(own, np.int64)], np.zeros(n_classes)
    if len(own) == 2:  # only the second has an output
        factors, offset = np.diff(factors, axis=0), factors[0]
    first = int(n_classes == 2)
    return with_outputs(ensemble, factors[:, first:], offset[first:])


def _check_inputs(parts: list[Ensemble], name: str) -> None:
    """A table checks this too, but only if there is one, and if it has names."""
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


def _check_classes(members: list[Component], name: str) -> None:
    known = [
        np.hstack(list(member.classes)).tolist() for member in members if member.classes is not None
    ]
    if odd := next((classes for classes in known if classes != known[0]), None):
        raise ValueError(
            f"The members of this {name} have different classes, {known[0]} and {odd}, so they "
            "have no mean. Train each on rows of every class."
        )
