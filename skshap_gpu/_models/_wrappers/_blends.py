"""Brings a wrapper's members to the same columns and outputs, and blends their ensembles."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from skshap_gpu._forest._links import IDENTITY, PROBABILITY
from skshap_gpu._forest._rules import check_header, with_underscores
from skshap_gpu._forest._trees import among_features
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Member
from skshap_gpu._models._pipelines._steps import ArrayColumns, Steps
from skshap_gpu._models._unwrap import unwrap
from skshap_gpu._models._wrappers._columns import on_whole_table, steps_to_own_columns
from skshap_gpu._models._wrappers._kinds import Blend, Wrapper
from skshap_gpu._models._wrappers._stacks import stacked
from skshap_gpu._models._wrappers._sums import (
    after_steps,
    side_by_side,
    through,
    weighted_sum,
    with_outputs,
)


def drawing_steps(
    model: Any, wrapper: Wrapper, blend: Blend, table: Table | None
) -> tuple[Steps, list[Steps]]:
    """Returns what a wrapper does to a table: the shared steps, and then each member's steps."""
    if blend.how == "sum":
        return [], steps_to_own_columns(blend.members, table)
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
    _check_nesting(parts, blend, name)
    if blend.how == "stack":
        ensemble = stacked(model, members)
        return FittedModel(model, ensemble, getattr(model, "classes_", None))
    if blend.how == "vote":
        parts = [
            _votes(p, unwrap(m.estimator)[1], model.classes_)
            for p, m in zip(parts, members, strict=True)
        ]
    elif blend.columns is not None and hasattr(model, "classes_"):
        parts = [_for_classes(p, m.classes, model) for p, m in zip(parts, members, strict=True)]
    elif blend.how != "side by side":
        _check_classes(members, name)
    if blend.how == "sum":
        _check_tasks(members, name)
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
            "they cannot be added up. Train each on the same targets, with rows of every class."
        )
    if parts[0].combiner is not None:
        return parts[0]
    kept = [(part, share) for part, share in zip(parts, blend.shares, strict=True) if share]
    whole = weighted_sum([p for p, _ in kept], [share for _, share in kept], blend.how == "pool")
    links = {(term.link, member.forest.link) for term in whole.terms for member in term.members}
    if blend.how == "sum":
        whole = replace(whole, total_weight=_total_weight(parts, blend.shares))
        # A calibrator leaves its classifier's raw output in the same units.
        links = {(own if link.ends_in_probability else link, own) for link, own in links}
    is_soft_vote = (blend.how, blend.method, blend.member_link) == ("mean", "predict_proba", None)
    if is_soft_vote and whole.link != PROBABILITY:
        why = "averages the probabilities of members whose trees add up to something else"
    elif len(links) > 1 and len(kept) > 1:
        why = "has members whose trees are in different units"
    else:
        return whole
    listed = ", ".join(sorted({repr(link.name) for link, _ in links}))
    return replace(whole, why_no_raw_output=f"This {name} {why} (their links are {listed})")


def _total_weight(parts: list[Ensemble], weights: list[float]) -> float | None:
    totals = [part.total_weight for part in parts]
    total = float(np.dot(weights, [1 if each is None else each for each in totals]))
    is_mean = min(weights) >= 0 and set(totals) == {None} and math.isclose(total, 1, rel_tol=1e-6)
    return None if is_mean else total


def _check_tasks(members: list[FittedModel], name: str) -> None:
    has_regressor = any(m.classes is None and m.ensemble.link == IDENTITY for m in members)
    if has_regressor and any(
        m.classes is not None and m.ensemble.gives_probabilities for m in members
    ):
        raise ValueError(
            f"This {name} has both a classifier and a regressor, whose outputs are in different "
            "units. Explain them one by one."
        )


def _on_drawn_columns(ensemble: Ensemble, steps: Steps) -> Ensemble:
    """Returns a member's ensemble, adapted to read its drawn columns from the whole table.

    Where possible the features are renumbered instead of adding a step, so that the members can
    later be joined into one forest.
    """
    if steps and not steps[0][1].makes_array:
        return on_whole_table(ensemble, steps[0][1]) or after_steps(steps, ensemble)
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
        tuple(map(with_underscores, member.rules.feature_names))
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
            "cannot be added up. Train each on rows of every class, with the same labels."
        )


def _check_nesting(parts: list[Ensemble], blend: Blend, name: str) -> None:
    is_alone = len(parts) == 1 and blend.how in ("pool", "mean")
    if not is_alone and any(part.combiner for part in parts):
        raise ValueError(
            f"This {name} holds a stack that reads a member's prediction through a link, as it "
            "does a booster's probability. Such a stack cannot be combined with other models. "
            "Explain that stack on its own."
        )
    if blend.how != "sum" and any(part.total_weight is not None for part in parts):
        raise ValueError(
            f"This {name} holds a WeightedSum whose weights are not those of a mean. Put all the "
            "models in one WeightedSum instead."
        )
