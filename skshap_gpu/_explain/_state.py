"""An ``Explainer`` as it is pickled: plain values and arrays under a format number.

No class of this package appears in it, so they are free to change. Loading checks that the values
fit together. To change the format, raise ``FORMAT``, upgrade older states in ``from_state``, and
add pickles to tests/pickles.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._importances import Importances
from skshap_gpu._explain._origin import Origin
from skshap_gpu._explain._request import BANZHAF
from skshap_gpu._explain._selection import Selection
from skshap_gpu._forest._links import STAGE_KINDS, Link, Normalize
from skshap_gpu._forest._rules import InputRules
from skshap_gpu._forest._trees import Forest
from skshap_gpu._inputs._statistics import Statistics
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Combiner, Ensemble, Member, Term
from skshap_gpu._models._features import Features
from skshap_gpu._models._pipelines._steps import ArrayColumns, pipeline_of
from skshap_gpu._models._readers import library_of
from skshap_gpu._models._unwrap import listed_models, thaw, with_models
from skshap_gpu._models._verify import lacks_labels
from skshap_gpu._planning._request import DEFAULT_TOLERANCE, Request
from skshap_gpu._types import LinkMethod

FORMAT = 5

# The format's keys. An attribute that is renamed must go on being stored under its key here.
_REQUEST = (
    *("outputs", "background", "presence", "is_linked", "weights", "has_offset"),
    *("link_method", "tol", "seed", "players"),
)
_COLUMNS = ("group_of", "n_groups", "n_outputs", "pairs", "include_bias")
_FEATURES = (
    "input_names",
    "names",
    "sources",
    "why_no_sources",
    "input_header",
    "spaces_as_underscores",
)

State = dict[str, Any]

_FOREST = (
    *("n_features", "base", "tree_start", "tree_output", "left", "right", "feature", "threshold"),
    *("missing_left", "zero_is_missing", "is_categorical", "category_start", "categories"),
    *("cover", "value", "float32_input", "missing_value", "truncates_negatives", "has_cover"),
    "players",
)
_RULES = (
    *("feature_names", "spaces_as_underscores", "labels", "closed_columns", "arrays_hold_codes"),
    *("sparse_absent", "integers_as_float32", "accepts_nan", "accepts_inf"),
    *("header", "hash_codes", "stores_labels", "reads_other_spellings", "tested_values"),
    "ignored",
)
# Older pickles lack these keys.
_RULES_DEFAULTS = {
    "stores_labels": False,
    "reads_other_spellings": False,
    "tested_values": {},
    "ignored": frozenset(),
}
_STATISTICS = (
    *("element_kind", "element_column", "element_value", "projections", "key_start", "keys"),
    *("projection_of", "ranks"),
)
_COMBINER = ("coefficients", "intercept")
_ARRAY_COLUMNS = ("n_features_in_", "feature_names_in_", "chosen", "accepts_gaps", "makes_array")


def to_state(explainer: Explainer, runtime: Runtime) -> State:
    selection, request = explainer.selection, explainer.request
    return _ensemble_to_state(explainer.ensemble) | {
        "question": _store(request, _REQUEST),
        "columns": _store(selection.columns, _COLUMNS),
        "expected_value": explainer.expected_value(runtime),
        "features": _store(selection.features, _FEATURES),
        "group_names": selection.group_names,
        "output_labels": selection.output_labels,
        # Worked out now, so that the sample of the user's rows stays out of the pickle.
        "importances": explainer.feature_importances(runtime),
    }


def without_sessions(estimator: Any) -> Any:
    """Returns the estimator with each Spark model replaced by a text that names the model.

    A Spark model is a handle into its session, and cannot be pickled.
    """
    if listed := listed_models(model := thaw(estimator)):
        kept = list(map(without_sessions, listed))
        return estimator if all(map(operator.is_, kept, listed)) else with_models(model, kept)
    if (library := library_of(model)) and library.lives_in_a_session:
        return f"<{type(model).__name__}, left in {library.title}>"
    return estimator


def damaged(owner: str, cause: str) -> ValueError:
    remedies = {"ShapTransformer": "fit the transformer", "ShapSelector": "fit the selector"}
    remedy = remedies.get(owner, "make the explainer")
    return ValueError(f"This {owner} pickle is damaged, so {remedy} again. {cause}")


def check_format(number: Any, newest: int, owner: str) -> None:
    if not isinstance(number, int) or number < 1:
        raise damaged(owner, "It has no format number.")
    if number > newest:
        raise ValueError(
            f"This {owner} was pickled in format {number}, but this release of skshap_gpu reads "
            f"formats up to {newest}. Upgrade skshap_gpu."
        )


def _from_format_1(state: dict[str, Any], feature_names_in: Any) -> dict[str, Any]:
    rules = dict(state["rules"])
    once = {"array", "list"} if rules.pop("integer_arrays_as_float32") else set()
    if state["forest"]["float32_input"]:
        once = {"array", "columns"}  # as all three of the float32 libraries do
    header = None if feature_names_in is None else tuple(feature_names_in)
    rules |= {
        "integers_as_float32": frozenset(once),
        "header": header if state["steps"] is None else None,
        "hash_codes": {},  # CatBoost's were not kept, and its closed columns still refuse safely
    }
    question = state["question"]
    no_stages = {"link_stages": None, "link_ends_in_probability": False}
    return state | {
        "rules": rules,
        "features": state["features"] | {"input_header": header, "spaces_as_underscores": False},
        "forest": state["forest"] | {"players": None} | no_stages,
        "question": question
        | {"is_linked": question["probability"], "weights": None, "has_offset": False},
        "statistics": None,
        "ensemble": None,
        "steps": copy.deepcopy(state["steps"]),  # format 1 shared the steps with estimator_
    }


def _from_format_2(state: State) -> State:
    question = state["question"]
    presence = {False: None, True: BANZHAF}[question["banzhaf"]]
    return state | {
        "question": question | {"presence": presence, "is_exact": False, "players": None}
    }


def _from_format_4(state: State) -> State:
    question = state["question"]
    method = {False: "rescale", True: "exact"}[question["is_exact"]]
    added = {"link_method": method, "tol": DEFAULT_TOLERANCE, "seed": 0}
    ensemble = state["ensemble"] and state["ensemble"] | {"combiner": None, "total_weight": None}
    return state | {"question": question | added, "ensemble": ensemble}


def from_state(
    state: State, owner: str, number: int, origin: Origin, feature_names_in: Any = None
) -> Explainer:
    """``owner`` is the name of the public class, for the message if the state is damaged."""
    try:
        if number == 1:
            state = _from_format_1(state, feature_names_in)
        if number <= 2:
            state = _from_format_2(state)
        if number <= 4:
            state = _from_format_4(state)
        ensemble = _ensemble_from_state(state)
        request = Request(**_fetch(state["question"], _REQUEST))
        selection = Selection(
            Columns(**_fetch(state["columns"], _COLUMNS)),
            Features(**_fetch(state["features"], _FEATURES)),
            state["group_names"],
            state["output_labels"],
        )
        _check_consistent(ensemble, request, selection, state)
        origin = replace(origin, pending={"raw"} if lacks_labels(ensemble) else set())
        importances = Importances(known=state["importances"])
        return Explainer(ensemble, request, selection, origin, importances, state["expected_value"])
    except (AssertionError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise damaged(owner, repr(error)) from error


def _check_consistent(
    ensemble: Ensemble, request: Request, selection: Selection, state: State
) -> None:
    """Raises unless the state fits the ensemble, since some values are indices in native code."""
    features, expected, importances = (
        selection.features,
        state["expected_value"],
        state["importances"],
    )
    n_inputs, labels = len(features.input_names), selection.output_labels
    columns, group_names = selection.columns, selection.group_names
    background, pairs = request.background, columns.pairs
    n_groups, n_outputs = len(group_names), len(set(request.outputs.tolist()))
    listed = np.array(pairs) if isinstance(pairs, tuple) and pairs else np.zeros((0, 2), np.int64)
    flags = columns.include_bias, request.is_linked, request.has_offset
    checks = {
        "outputs": _are_positions(request.outputs, (n_outputs,), ensemble.n_outputs)
        and columns.n_outputs == n_outputs > 0
        and isinstance(columns.n_outputs, int)
        and expected.shape == (n_outputs,),
        "groups": _are_positions(columns.group_of, (ensemble.n_features,), n_groups)
        and columns.n_groups == n_groups
        and isinstance(columns.n_groups, int)
        and (request.players is None or np.array_equal(request.players, columns.group_of)),
        "pairs": (isinstance(pairs, tuple) or pairs == "all")
        and _are_positions(listed, (len(listed), 2), n_groups),
        "background": background is None
        or (
            background.dtype in (np.float32, np.float64)
            and background.shape[1:] == (ensemble.n_used,)
            and len(background) > 0
            and (request.weights is None or request.weights.shape == background.shape[:1])
        ),
        "names": all(map(_are_names, (group_names, features.names, features.input_names)))
        and len(features.names) == ensemble.n_features
        and len(features.input_header or features.input_names) == n_inputs
        and (
            features.sources is None
            or _are_positions(features.sources, (ensemble.n_features,), n_inputs)
        )
        and (
            n_outputs == 1
            if labels is None
            else isinstance(labels, tuple) and len(labels) == n_outputs
        ),
        "importances": importances is None or importances.shape == (n_inputs,),
        "options": all(isinstance(flag, bool) for flag in flags)
        and request.presence in (None, BANZHAF)
        and request.link_method in get_args(LinkMethod)
        and not (ensemble.combiner and request.link_method == "rescale")
        and 0 < request.tol <= 1
        and operator.index(request.seed) in range(2**64)
        and not ((request.is_linked or ensemble.combiner) and background is None),
    }
    for name, holds in checks.items():
        if not holds:
            raise ValueError(f"the {name} do not match the model")


def _store(record: Any, keys: Sequence[str]) -> State:
    return {key: getattr(record, key) for key in keys}


def _fetch(stored: State, keys: Sequence[str]) -> State:
    return {key: stored[key] for key in keys}


def _are_names(names: Any) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) for name in names)


def _are_positions(values: Any, shape: tuple[int, ...], limit: int) -> bool:
    if not isinstance(values, np.ndarray) or values.shape != shape or values.dtype.kind != "i":
        return False
    return bool(((values >= 0) & (values < limit)).all())


def _ensemble_to_state(ensemble: Ensemble) -> State:
    """Stores the first member at the top level, like a plain model, and the rest in "ensemble"."""
    stored_steps: dict[int, Any] = {}
    first, *others = (_member_to_state(member, stored_steps) for member in ensemble.members)
    terms = [
        _link_to_state(term.link)
        | {
            "n_members": len(term.members),
            "outputs": (term.outputs.start, term.outputs.stop),
            "weight": term.weight,
        }
        for term in ensemble.terms
    ]
    combiner = ensemble.combiner
    rest = _store(ensemble, ("places", "why_no_raw_output", "total_weight")) | {
        "others": others,
        "terms": terms,
        "combiner": combiner and _store(combiner, _COMBINER) | _link_to_state(combiner.link),
    }
    return first | {"ensemble": rest}


def _ensemble_from_state(state: State) -> Ensemble:
    loaded_steps: dict[int, Any] = {}
    first, stored = _member_from_state(state, loaded_steps), state["ensemble"]
    if stored is None:
        return Ensemble.of(first)
    members = [first, *(_member_from_state(other, loaded_steps) for other in stored["others"])]
    terms, start = [], 0
    for term in stored["terms"]:
        in_term = tuple(members[start : (start := start + term["n_members"])])
        terms.append(Term(in_term, _link_from_state(term), range(*term["outputs"]), term["weight"]))
    if (combiner := stored["combiner"]) is not None:
        combiner = Combiner(**_fetch(combiner, _COMBINER), link=_link_from_state(combiner))
    why, total_weight = stored.get("why_no_raw_output", ""), stored["total_weight"]
    ensemble = Ensemble(tuple(terms), stored["places"], why, combiner, total_weight)
    fits = (
        isinstance(ensemble.why_no_raw_output, str)
        and isinstance(total_weight, float | None)
        and (combiner is None or _suits(combiner, ensemble))
        and list(ensemble.members) == members
        and all(
            member.forest.n_outputs == ensemble.n_forest_outputs
            and _are_positions(ensemble.places_of(m), (member.n_features,), ensemble.n_features)
            for m, member in enumerate(members)
        )
    )
    if not fits:
        raise ValueError("the members do not match each other")
    return ensemble


def _suits(combiner: Combiner, ensemble: Ensemble) -> bool:
    arrays, (first, *others) = (combiner.coefficients, combiner.intercept), ensemble.terms
    return (
        combiner.intercept.ndim == 1
        and combiner.coefficients.shape == (ensemble.n_forest_outputs, ensemble.n_outputs)
        and all(each.dtype == np.float64 and np.isfinite(each).all() for each in arrays)
        and all(term.link.stages for term in others or [first])
        and first.link.stages is not None
        and (bool(first.link.stages) or first.outputs == range(ensemble.n_outputs))
    )


def _link_to_state(link: Link) -> State:
    stages = link.wrapper_stages and [
        (stage.kind, dict(vars(stage))) for stage in link.wrapper_stages
    ]
    return {
        "link": link.name,
        "link_slope": link.slope,
        "link_stages": stages,
        "link_ends_in_probability": link.ends_in_probability,
    }


def _link_from_state(state: State) -> Link:
    stages = state["link_stages"]
    stages = (
        None if stages is None else tuple(STAGE_KINDS[kind](**fields) for kind, fields in stages)
    )
    if stages and state["link"].endswith("'s normalization"):  # which older pickles did not mark
        stages = (*stages[:-1], Normalize(keeps_zeros=True))
    return Link.from_name(
        state["link"], state["link_slope"], stages, state["link_ends_in_probability"]
    )


def _member_to_state(member: Member, stored_steps: dict[int, Any]) -> State:
    def plain(step: Any) -> Any:
        if not isinstance(step, ArrayColumns):
            return step
        return stored_steps.setdefault(id(step), _store(step, _ARRAY_COLUMNS))

    return {
        "forest": _store(member.forest, _FOREST) | _link_to_state(member.forest.link),
        "rules": _store(member.rules, _RULES),
        "steps": _with_each_step(member.steps, plain),
        "statistics": None if member.statistics is None else _store(member.statistics, _STATISTICS),
    }


def _member_from_state(state: State, loaded_steps: dict[int, Any]) -> Member:
    def live(step: Any) -> Any:
        if not isinstance(step, dict):
            return step
        fields = _fetch({"makes_array": True} | step, _ARRAY_COLUMNS)  # which older pickles lack
        return loaded_steps.setdefault(id(step), ArrayColumns(**fields))

    stored = state["statistics"]
    member = Member(
        Forest(**_fetch(state["forest"], _FOREST), link=_link_from_state(state["forest"])),
        InputRules(**_fetch(_RULES_DEFAULTS | state["rules"], _RULES)),
        _with_each_step(state["steps"], live),
        None if stored is None else Statistics(**_fetch(stored, _STATISTICS)),
    )
    rules, plain = member.rules, InputRules()
    widths = {len(names) for names in (rules.feature_names, rules.header) if names is not None}
    has_types = all(
        isinstance(getattr(rules, key), type(usual))
        for key in _RULES
        if (usual := getattr(plain, key)) is not None
    )
    if not (has_types and widths <= {member.n_features}):
        raise ValueError("the input rules do not match the model")
    if (statistics := member.statistics) is not None:
        columns, derived = statistics.element_column, member.used[-len(statistics) :]
        is_each_used = np.array_equal(derived, member.n_features + np.arange(len(statistics)))
        if not (is_each_used and _are_positions(columns, columns.shape, member.n_features)):
            raise ValueError("the statistics do not match the model")
    return member


def _with_each_step(steps: Any, change: Any) -> Any:
    return (
        None if steps is None else pipeline_of([(name, change(step)) for name, step in steps.steps])
    )
