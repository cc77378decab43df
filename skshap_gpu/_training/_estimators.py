"""The estimator to train: an unfitted copy or the default model, its seeds and its early
stopping."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.metadata_routing import get_routing_for_object, process_routing
from sklearn.utils.validation import has_fit_parameter

from skshap_gpu._common import Indices, is_sklearn, warn
from skshap_gpu._explain._targets import MOST_CLASSES
from skshap_gpu._models._readers import library_of
from skshap_gpu._models._readers._library import ModelSettings
from skshap_gpu._models._unwrap import find_search, is_stack, is_trained
from skshap_gpu._training._fit_params import Params, bare_name

_SEED_NAMES = ("random_state", "random_seed", "seed")

PATIENCE = 10  # rounds, for a model that does not set its own
_PATIENCE_NAMES = (
    "early_stopping",
    "early_stopping_round",
    "early_stopping_rounds",
    "n_iter_no_change",
)


def resolve_task(task: str, y: Any, target: NDArray[Any]) -> str:
    """``y`` is the target as it was given, and ``target`` the same as an array."""
    if target.ndim != 1:
        raise ValueError(
            f"The default model takes one target, but y has shape {target.shape}. Pass an "
            "estimator that takes several, such as XGBRegressor or RandomForestRegressor."
        )
    if task != "auto":
        return task
    if target.dtype.kind not in "iuf" or str(getattr(y, "dtype", "")).startswith(
        ("categ", "dictionary")
    ):
        return "classification"
    values = np.unique(target)
    if len(values) == 2 or (len(values) <= MOST_CLASSES and (values % 1 == 0).all()):
        return "classification"
    if target.dtype.kind != "f":
        warn(
            f"y holds {len(values)} distinct integers, so it is treated as a regression target. "
            'Set task="regression" to confirm that, or task="classification" if they are classes.'
        )
    return "regression"


def default_model(task: str, n_rows: int, n_threads: int) -> Any:
    import lightgbm

    kind = lightgbm.LGBMClassifier if task == "classification" else lightgbm.LGBMRegressor
    return kind(
        max_depth=6,
        num_leaves=24,
        # LightGBM's own minimums leave a small table without a single split.
        min_child_samples=int(np.clip(n_rows // 20, 1, 20)),
        min_data_in_bin=1 if n_rows < 400 else 3,
        min_data_per_group=int(np.clip(n_rows // 20, 1, 100)),
        cat_smooth=float(np.clip(n_rows // 40, 1, 10)),
        # Without these, LightGBM times two methods and takes the faster, which changes the sums.
        deterministic=True,
        force_col_wise=True,
        n_jobs=n_threads,
        verbose=-1,
    )


def fresh_copy(estimator: Any) -> Any:
    """Clones an unfitted estimator, even of a library whose models ``clone`` refuses."""
    if (library := library_of(estimator)) and library.clone:
        return library.clone(estimator)
    if is_stack(estimator) and isinstance(estimator.cv, str):
        # With cv="prefit", only the final estimator is trained, and ``clone`` would lose the rest.
        kept = [(n, FrozenEstimator(m) if is_trained(m) else m) for n, m in estimator.estimators]
        estimator = copy.copy(estimator)
        estimator.estimators = kept
    if not is_sklearn(estimator, "Pipeline") or not estimator.steps:
        return clone(estimator, safe=False)
    *head, (name, last) = estimator.steps
    shell = copy.copy(estimator)
    shell.steps = [*head, (name, "passthrough")]
    pipeline = clone(shell)
    pipeline.steps[-1] = name, fresh_copy(last)
    return pipeline


def with_search_settled(estimator: Any, trained: Any, params: Params) -> tuple[Any, Params]:
    """Returns the estimator with its search replaced by the model that ``trained`` chose, and the
    arguments of ``fit`` for that model. Searching again in each fold could choose another kind."""
    if (search := find_search(estimator)) is None:
        return estimator, params
    is_routed = bool(params) and get_config()["enable_metadata_routing"]
    if search is not estimator:
        settled = copy.copy(estimator)
        name, last = estimator.steps[-1]
        settled.steps = [
            *estimator.steps[:-1],
            (name, with_search_settled(last, trained[-1], {})[0]),
        ]
        if is_routed:
            wanted = get_routing_for_object(settled).consumes("fit", params)
            return settled, {name: params[name] for name in wanted}
    else:
        chosen = {name: fresh_copy(value) for name, value in trained.best_params_.items()}
        settled = fresh_copy(search.estimator).set_params(**chosen)
        if is_routed:
            return settled, dict(process_routing(search, "fit", **params)["estimator"]["fit"])
    return settled, {name: value for name, value in params.items() if bare_name(name) != "groups"}


def with_splits_cut(estimator: Any, rows: Indices, n_rows: int) -> Any:
    """Returns the estimator for some ``rows`` of ``n_rows``. Any fixed splits inside it, as of a
    calibrator or a selector, refer to positions among all the rows."""
    from sklearn.model_selection import PredefinedSplit, check_cv  # which is slow to import

    def places(chosen: Any) -> Indices:
        return np.flatnonzero(np.isin(rows, np.arange(n_rows)[np.asarray(chosen)]))

    changes = {}
    for name, cv in estimator.get_params(deep=True).items():
        if bare_name(name) == "cv" and isinstance(cv, PredefinedSplit | list | tuple | np.ndarray):
            splits = [(places(kept), places(test)) for kept, test in check_cv(cv).split()]
            changes[name] = [split for split in splits if all(map(len, split))]
    return fresh_copy(estimator).set_params(**changes) if changes else estimator


def spread_seed(part: Any, seed: int) -> None:
    """Gives the seed to each model, step, search, grid value and splitter that has none."""
    if isinstance(part, FrozenEstimator | type | str):  # a clone shares these with its original
        return
    if isinstance(part, Mapping | list | tuple):
        for item in part.values() if isinstance(part, Mapping) else part:
            spread_seed(item, seed)
    elif hasattr(part, "get_params"):
        params = part.get_params(deep=False)
        library = library_of(part)
        takes_seed = "random_state" in params or (library and library.always_takes_a_seed)
        if takes_seed and all(params.get(name) is None for name in _SEED_NAMES):
            part.set_params(random_state=seed)
        spread_seed(params, seed)
    elif is_unseeded_splitter(part):
        part.random_state = seed


def is_unseeded_splitter(cv: Any) -> bool:
    shuffles = hasattr(cv, "split") and getattr(cv, "shuffle", True)
    return bool(shuffles) and getattr(cv, "random_state", 0) is None


def early_stopping_settings(
    model: Any, X_val: Any, y_val: Any, fit_params: dict[str, Any]
) -> ModelSettings:
    """Returns the parameters of the model and of its fit that make it stop early."""
    library, params = library_of(model), model.get_params()
    callbacks = [*(params.get("callbacks") or ()), *(fit_params.get("callbacks") or ())]
    has_own_rule = any(map(params.get, _PATIENCE_NAMES)) or any(
        "EarlyStopping" in base.__name__ for callback in callbacks for base in type(callback).mro()
    )
    if library and library.early_stopping:
        return library.early_stopping(model, X_val, y_val, None if has_own_rule else PATIENCE)
    if has_fit_parameter(model, "X_val"):
        return {"early_stopping": True}, {"X_val": X_val, "y_val": y_val}
    raise ValueError(
        f"{type(model).__name__} cannot stop early on a validation set. Leave out X_val and y_val."
    )
