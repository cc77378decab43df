"""Decides who receives each of ``fit``'s extra arguments, with metadata routing on or off."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sklearn import get_config
from sklearn.utils.metadata_routing import (
    MetadataRequest,
    MetadataRouter,
    MethodMapping,
    process_routing,
)

from skshap_gpu._common import is_integer
from skshap_gpu._inputs import to_host
from skshap_gpu._models._unwrap import find_search, is_trained

_VALIDATION = ("X_val", "y_val")


@dataclass(frozen=True)
class FitArguments:
    """The arguments of the transformer's ``fit``, sorted by where they go."""

    for_model: dict[str, Any]
    for_splitter: dict[str, Any]
    X_val: Any = None
    y_val: Any = None


def _own_requests(estimator: Any, cv: Any) -> list[str]:
    """Returns what the transformer takes for itself, or for a model or splitter that it makes."""
    if is_trained(estimator):
        return []
    makes_folds = is_integer(cv) or isinstance(cv, str)
    return [*_VALIDATION, *["sample_weight"] * (estimator is None), *["groups"] * makes_folds]


def make_router(owner: str, estimator: Any, cv: Any) -> MetadataRouter:
    def from_fitting(callee: str) -> MethodMapping:
        return (
            MethodMapping()
            .add(caller="fit", callee=callee)
            .add(caller="fit_transform", callee=callee)
        )

    request = MetadataRequest(owner=owner)
    for name in _own_requests(estimator, cv):
        request.fit.add_request(param=name, alias=True)
    router = MetadataRouter(owner=owner).add_self_request(request)
    if estimator is not None and not is_trained(estimator):
        router.add(estimator=estimator, method_mapping=from_fitting("fit"))
    if hasattr(cv, "split") and not isinstance(cv, str):
        router.add(splitter=cv, method_mapping=from_fitting("split"))
    return router


def route(transformer: Any, params: dict[str, Any]) -> FitArguments:
    params = {name: to_host(value) for name, value in params.items() if value is not None}
    if params and is_trained(transformer.estimator):
        raise ValueError(
            f"The estimator is already fitted and is never trained again, so {', '.join(params)} "
            "would have no effect. Leave that out, or pass an unfitted estimator."
        )
    validation = {name: params.pop(name) for name in _VALIDATION if name in params}
    if len(validation) == 1:
        raise ValueError("X_val and y_val go together. Pass both, or neither.")
    if params and get_config()["enable_metadata_routing"]:
        routed = process_routing(transformer, "fit", **params)
        requested = _own_requests(transformer.estimator, transformer.cv)
        for_model = dict(routed["estimator"]["fit"]) if "estimator" in routed else {}
        for_splitter = dict(routed["splitter"]["split"]) if "splitter" in routed else {}
        for name in params.keys() & requested:
            (for_splitter if name == "groups" else for_model)[name] = params[name]
        return FitArguments(for_model, for_splitter, **validation)
    for_splitter = {}
    if "groups" in params:
        search = find_search(transformer.estimator)
        if transformer.cv is not None:
            for_splitter["groups"] = params["groups"]
            # A search that is given no splitter of its own has no use for the groups.
            if not hasattr(getattr(search, "cv", None), "split"):
                del params["groups"]
        elif search is None:
            raise ValueError("groups is for cv, which is None. Set cv, or leave groups out.")
    return FitArguments(params, for_splitter, **validation)
