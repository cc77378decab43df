"""Finds the tree model inside frozen estimators, searches, pipelines and saved files."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sklearn.base import OutlierMixin
from sklearn.frozen import FrozenEstimator

from skshap_gpu._common import class_names, is_sklearn
from skshap_gpu._models._pipelines._steps import is_skipped
from skshap_gpu._models._readers import LIBRARIES, is_fitted
from skshap_gpu._models._readers._library import ForeignFileError, require

WEIGHTED_SUM = "skshap_gpu.WeightedSum"
_COLLECTIONS = frozenset({"builtins.list", "builtins.tuple", "lightgbm.CVBooster", WEIGHTED_SUM})


def is_collection(estimator: Any) -> bool:
    """Returns whether the estimator only holds fitted models, and is never trained itself."""
    return not _COLLECTIONS.isdisjoint(class_names(estimator))


def is_weighted_sum(estimator: Any) -> bool:
    return WEIGHTED_SUM in class_names(estimator)


def is_stack(estimator: Any) -> bool:
    return is_sklearn(estimator, "StackingClassifier", "StackingRegressor")


def listed_models(estimator: Any) -> Sequence[Any]:
    """Returns the models of a list or of a ``WeightedSum``, and nothing for any other object."""
    models = estimator.models if is_weighted_sum(estimator) else estimator
    return models if isinstance(models, list | tuple) else ()


def with_models(estimator: Any, models: list[Any]) -> Any:
    """Returns a list or a ``WeightedSum`` like ``estimator``, with other models in it."""
    if not is_weighted_sum(estimator):
        return models
    changed = copy.copy(estimator)
    changed.models = models
    return changed


def is_path(estimator: Any) -> bool:
    return isinstance(estimator, str | os.PathLike)


def has_path(estimator: Any) -> bool:
    return is_path(estimator) or any(map(has_path, listed_models(estimator)))


def load_if_saved(estimator: Any) -> Any:
    """Loads the model at a path, or at each path in a list. Anything else is returned unchanged."""
    if is_path(estimator):
        return _load(Path(estimator))
    if not has_path(estimator):
        return estimator
    return with_models(estimator, list(map(load_if_saved, listed_models(estimator))))


def _load(path: Path) -> Any:
    suffix = path.suffix.lower()
    library = next((library for library in LIBRARIES if suffix in library.loaders), None)
    if library is None:
        raise ValueError(
            f"The estimator {str(path)!r} is not the path of a model that can be loaded. That ends "
            "in .json or .ubj for XGBoost, .txt for LightGBM, .cbm for CatBoost, or .onnx. Load "
            "any other file yourself (a pickle only if you trust it), and pass the model."
        )
    saved = path.expanduser().read_bytes()
    try:
        require(saved, "a file that is not empty")
        return library.loaders[suffix](saved)
    except ForeignFileError as error:
        raise ValueError(f"{str(path)!r} is {error}") from None
    except ImportError as error:
        raise ImportError(f"Loading {str(path)!r} needs {library.title}. Install it.") from error
    except Exception as error:  # each library has error types of its own
        cause = str(error).partition("\n")[0][:200]
        raise ValueError(
            f"{str(path)!r} is damaged, or is not a model that {library.title} saved "
            f"({cause}). Save the model again, or load it yourself and pass it."
        ) from error


def _is_search(estimator: Any) -> bool:
    has_parts = all(hasattr(estimator, name) for name in ("estimator", "refit", "error_score"))
    return has_parts and not is_collection(estimator)  # a CVBooster claims every attribute


def thaw(estimator: Any) -> Any:
    return thaw(estimator.estimator) if isinstance(estimator, FrozenEstimator) else estimator


def unwrap(estimator: Any) -> tuple[list[tuple[str, Any]], Any]:
    """Returns the steps that a table goes through first, and the model that comes after them."""
    estimator = thaw(estimator)
    if is_sklearn(estimator, "Pipeline") and estimator.steps:
        name, last = estimator.steps[-1]
        steps, model = unwrap(last)
        head = [step for step in estimator.steps[:-1] if not is_skipped(step[1])]
        return [*head, *((f"{name}_{n}", step) for n, step in steps)], model
    if _is_search(estimator):
        if not estimator.refit:
            raise ValueError(
                f"This {type(estimator).__name__} keeps no model to explain. Set refit=True."
            )
        return unwrap(getattr(estimator, "best_estimator_", estimator.estimator))
    return [], estimator


def layers(estimator: Any) -> Iterator[Any]:
    """Yields each pipeline and search that ``unwrap`` passes through, and then the model."""
    yield (estimator := thaw(estimator))
    if is_sklearn(estimator, "Pipeline") and estimator.steps:
        yield from layers(estimator.steps[-1][1])
    elif _is_search(estimator):
        yield from layers(getattr(estimator, "best_estimator_", estimator.estimator))


def find_search(estimator: Any) -> Any:
    """Returns the search that an unfitted ``estimator`` is or ends in, if any."""
    if is_sklearn(estimator, "Pipeline") and estimator.steps:
        return find_search(estimator.steps[-1][1])
    return estimator if _is_search(estimator) else None


def is_trained(estimator: Any) -> bool:
    """Returns whether ``estimator`` is to be explained as it is, and never trained."""
    if isinstance(estimator, FrozenEstimator) or is_path(estimator) or is_collection(estimator):
        return True
    # This wrapper can predict without a fit of its own if the model inside it is trained.
    if "sklearn.FixedThresholdClassifier" in class_names(estimator):
        return hasattr(estimator, "estimator_") or is_trained(estimator.estimator)
    if is_sklearn(estimator, "Pipeline") and estimator.steps:
        return is_trained(estimator.steps[-1][1])
    if _is_search(estimator):
        return hasattr(estimator, "cv_results_")
    return estimator is not None and is_fitted(estimator)


def needs_target(estimator: Any) -> bool:
    if is_trained(estimator):
        return False
    model = unwrap(estimator)[1]
    return not (isinstance(model, OutlierMixin) or "pyod.IForest" in class_names(model))


def paths_in(estimator: Any) -> Any:
    """Returns the estimator if it is a path, or None if it holds no path.

    For a list that holds paths, returns a list with each member's path or None.
    """
    if is_path(estimator) or not has_path(estimator):
        return estimator if is_path(estimator) else None
    return list(map(paths_in, listed_models(estimator)))
