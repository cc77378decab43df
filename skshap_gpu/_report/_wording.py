"""The report's sentences about the model and the method, and its way of writing numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._shown import GAP
from skshap_gpu._explain._solver import Solver
from skshap_gpu._forest._links import LOGISTIC_KINDS, Link, LinkKind
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Units
from skshap_gpu._models._unwrap import is_weighted_sum, thaw, unwrap
from skshap_gpu._planning._request import Request

_MOST_LISTED_CLASSES = 10
_PLAIN_LINKS = (LinkKind.IDENTITY, LinkKind.PROBABILITY)


def has_classes(explainer: Explainer) -> bool:
    """Returns whether the outputs are the classes of one target."""
    return (classes := explainer.origin.classes) is not None and not np.ndim(classes[0])


def name_model(explainer: Explainer) -> str:
    model = unwrap(thaw(explainer.origin.estimator))[1]
    if isinstance(model, list | tuple):
        return f"mean of {counted(len(model), 'model')}"
    if is_weighted_sum(model):
        return f"weighted sum of {counted(len(model.models), 'model')}"
    return "tree model" if isinstance(model, str | dict | None) else type(model).__name__


def describe_model(explainer: Explainer) -> str:
    ensemble, classes = explainer.ensemble, explainer.origin.classes
    trees = counted(sum(member.forest.n_trees for member in ensemble.members), "decision tree")
    steps = ", after a pipeline that prepares the columns" * ensemble.has_steps
    name = name_model(explainer)
    text = (
        f"{name[0].upper()}{name[1:]}, with {trees}{steps}. It takes "
        f"{counted(len(explainer.selection.features.input_names), 'column')}"
    )
    if classes is None:
        return f"{text} and gives {counted(ensemble.n_outputs, 'number')} for each row."
    if np.ndim(classes[0]):  # each of several targets has classes of its own
        return f"{text} and classifies each row for {len(classes)} targets."
    listed = ", ".join(map(str, list(classes)[:_MOST_LISTED_CLASSES]))
    more = " and others" * (len(classes) > _MOST_LISTED_CLASSES)
    return f"{text} and scores {len(classes)} classes: {listed}{more}."


def name_units(explainer: Explainer, units: Units) -> str:
    """Returns a word or two for an axis."""
    names = {_name_units(explainer, units, link) for link in explainer.ensemble.final_links}
    if len(names) == 1:
        return names.pop()
    return "prediction" if units == "response" else "raw score"


def _name_units(explainer: Explainer, units: Units, link: Link) -> str:
    if units == "probability" or link.kind is LinkKind.PROBABILITY:
        return "probability"
    if units == "response" or (link.kind is LinkKind.IDENTITY and explainer.origin.classes is None):
        return "prediction"
    if link.kind in LOGISTIC_KINDS and link.slope == 1:
        return "log-odds"
    return "log prediction" if link.kind is LinkKind.LOG else "raw score"


def describe_units(explainer: Explainer, units: Units) -> str:
    labels, classes = explainer.selection.output_labels, explainer.origin.classes
    link, whose = explainer.ensemble.link, ""
    if labels is not None and len(labels) > 1:
        whose = " of each class" if has_classes(explainer) else " of each output"
    elif classes is not None:
        whose = f" of class {(labels or list(classes))[-1]}"
    elif labels is not None:
        whose = f" of output {labels[0]}"
    each = name_units(explainer, units)
    # A mean of log-odds is not the log-odds of the mean probability, and likewise for logarithms.
    is_by_model = len(explainer.ensemble.final_links) > 1 and each in ("log-odds", "log prediction")
    if is_by_model or explainer.ensemble.total_weight is not None:
        return f"The output is the weighted sum of each model's {each}{whose}."
    source = "trees give" if explainer.ensemble.combiner is None else "final estimator gives"
    raw = f"The output is the model's raw score{whose}, as its {source} it."
    if link.kind is LinkKind.SOFTMAX:
        raw += " A class is likelier the higher its score is above those of the others."
    elif link.kind is LinkKind.ANOMALY_SCORE:
        raw += " A lower score is more anomalous."
    elif link.kind not in _PLAIN_LINKS:
        raw += f" The prediction is made from it by a further step ({link.name})."
    text = {
        "probability": f"The output is the probability{whose}, from 0 to 1. A value of +0.05 adds "
        "five percentage points.",
        "prediction": f"The output is the model's prediction{whose}, in its own units.",
        "log-odds": f"The output is the log-odds{whose}: 0 is an even chance, and a value of "
        "+0.69 doubles the odds.",
        "log prediction": f"The output is the logarithm of the prediction{whose}. A value of +0.69 "
        "doubles the prediction.",
        "raw score": raw,
    }[each]
    return text + " It leaves out each row's offset." * explainer.request.has_offset


def describe_method(solver: Solver, columns: Columns) -> str:
    """Says which kind of values the solver gives, and how it works them out."""
    request = solver.request
    kind, subject = (
        "Banzhaf" if request.presence else "Shapley",
        "loss" if request.loss else "output",
    )
    if request.rescales:
        return f"These are Shapley values of the trees' sum, rescaled to add up to the {subject}."
    if solver.samples(columns):
        return (
            f"These are {kind} values of the {subject}, estimated from random orders of the "
            f"features until a row's standard errors were within {100 * request.tol:g}% of its "
            "largest value."
        )
    return f"These are exact {kind} values of the {subject}, worked out with no sampling."


def describe_groups(explainer: Explainer) -> str:
    if explainer.request.players is not None:
        return "The features of a group count as one, which is known or unknown as a whole."
    is_grouped = explainer.selection.group_names != explainer.selection.features.names
    return "A group's value is the sum of its features' values." * is_grouped


def describe_background(request: Request) -> str:
    if request.background is None:
        return (
            "Each row is compared with the rows that trained the model, through the share of them "
            "that took each branch of each tree (path-dependent values)."
        )
    return (
        f"Each row is compared with a background of {counted(len(request.background), 'row')}, "
        "whose values stand in for the features that are left out (interventional values)."
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_number(value: float, scale: float | None = None, sign: str = "") -> str:
    """Writes a value with the decimals that give ``scale`` three digits, so that lists line up."""
    scale = abs(value if scale is None else scale)
    power = math.floor(math.log10(scale)) if 0 < scale < math.inf else 0
    text = f"{value:{sign}z,.{max(0, 2 - power)}f}" if -6 < power < 12 else f"{value:{sign}.2e}"
    return text.replace("-", "\N{MINUS SIGN}")


def format_label(label: Any) -> str:
    """Writes the label of a row or of a segment, with all its digits."""
    if isinstance(label, tuple):
        return ", ".join(map(format_label, label))
    return GAP if label is None else str(label)


def format_cell(value: Any) -> str:
    """Writes one of X's values, or of y's."""
    if isinstance(value, np.ndarray):
        return ", ".join(map(format_cell, value))
    if value is None or value != value:
        return GAP
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e5 <= abs(float(value)) < 1e15 else f"{value:.6g}"
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.kind}8[s]").item()
    return str(value).removesuffix(" 00:00:00")
