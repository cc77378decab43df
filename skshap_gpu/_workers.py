"""A transformer's way to the worker processes of Dask and Spark, and its life there."""

from __future__ import annotations

import copy
import hashlib
import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import sklearn
from sklearn.utils.validation import check_is_fitted

from skshap_gpu._common import warn
from skshap_gpu._engines._devices import find_gpus, parse_device
from skshap_gpu._explain._importances import Importances
from skshap_gpu._machine._resources import count_threads
from skshap_gpu._sklearn._contract import runtime_of
from skshap_gpu._sklearn._transformer import ShapTransformer

# Workers outlive jobs, and each model that they keep holds its layout, on the GPU too.
MOST_KEPT_MODELS = 4
_MOST_LISTED_NAMES = 5

_kept: OrderedDict[str, WorkerModel] = OrderedDict()
_kept_lock = threading.Lock()


def check_transformer(t: Any) -> None:
    if not isinstance(t, ShapTransformer):
        raise TypeError(
            f"The first argument must be a fitted ShapTransformer; got {type(t).__name__}. For a "
            "model or a Pipeline, pass ShapTransformer(model).fit(sample)."
        )
    check_is_fitted(
        t, msg="This %(name)s is not fitted. Call fit on a sample of the rows, in memory, first."
    )
    t._check_settings_are_fitted()
    runtime_of(t)  # which checks its parameters
    parse_device(t.device)


def input_names(t: ShapTransformer) -> list[str] | None:
    names = getattr(t, "feature_names_in_", None)
    return None if names is None else [str(name) for name in names]


def listing(names: Sequence[Any]) -> str:
    """Returns some of ``names``, for an error message."""
    shown = ", ".join(map(repr, names[:_MOST_LISTED_NAMES]))
    n_more = len(names) - _MOST_LISTED_NAMES
    return f"{shown} and {n_more} more" if n_more > 0 else shown


class Snapshot:
    """A transformer as it is now, in bytes that nothing done to the original can reach.

    ``dumps`` is the engine's own cloudpickle, which can send a Pipeline's lambdas.
    """

    def __init__(self, t: ShapTransformer, dumps: Callable[[Any], bytes]) -> None:
        # transform needs none of these, and without them a worker needs no XGBoost or CatBoost.
        lean = copy.copy(t).set_params(
            estimator=None, background=None, cv=None, verbose=False, sparse_output=False
        )
        lean._fitted_with = {}
        del lean.estimator_
        mean = t._explainer.expected_value(runtime_of(t))
        lean._explainer = replace(t._explainer, importances=Importances(), known_mean=mean)
        # A Pipeline fitted under a global transform_output may work only under the same one.
        self.payload = dumps((lean, sklearn.get_config()["transform_output"]))
        self.token = hashlib.sha256(self.payload).hexdigest()[:32]

    def output_dtype(self, no_rows: Any) -> Any:
        """Returns what ``transform`` gives for a table like ``no_rows``, which lays nothing out."""
        t = pickle.loads(self.payload)[0].set_output(transform="default")
        return t.set_params(device="cpu").transform(no_rows).dtype  # the client may have no GPU


class WorkerModel:
    """A process's one copy of a snapshot, whose layout all of its tasks share."""

    def __init__(self, payload: bytes) -> None:
        t, self._steps_output = pickle.loads(payload)
        self._transformer = t.set_output(transform="default")
        self._device, self._n_jobs = t.device, t.n_jobs
        self.column_names: list[str] = t.get_feature_names_out().tolist()

    def transform(self, rows: Any, dtype: Any, most_threads: int, own_gpus: Sequence[int]) -> Any:
        """Returns the values as an array of the ``dtype`` that was declared for every partition."""
        # Tasks that overlap in one process have the same allowance, so they set the same values.
        self._transformer.set_params(
            device=self._choose_device(own_gpus),
            n_jobs=min(most_threads, count_threads(self._n_jobs)),
        )
        ensemble = self._transformer._explainer.ensemble
        # Dask writes a gap in text as pd.NA, and Spark as None or NaN, whatever the user's data
        # had.
        if hasattr(rows, "iloc") and (ensemble.has_steps or ensemble.trained_gaps.learnt_none):
            rows = ensemble.trained_gaps.restored(rows)
        with sklearn.config_context(transform_output=self._steps_output):
            return self._transformer.transform(rows).astype(dtype, copy=False)

    def _choose_device(self, own_gpus: Sequence[int]) -> Any:
        if not own_gpus or self._device == "cpu":
            return self._device
        if self._device == "auto":
            gpus = find_gpus()
            if not gpus.count:
                return "auto"  # naming the GPU would turn the fall-back to the CPU into an error
            if problem := next(filter(None, map(gpus.unsupported.get, own_gpus)), ""):
                warn(f"Running on the CPU: {problem}", RuntimeWarning)
                return "cpu"  # the other cards are other tasks'
        return [f"cuda:{number}" for number in own_gpus]


def load(token: str, payload: bytes) -> WorkerModel:
    """Returns this process's copy of a snapshot. The least recently used ones are let go."""
    with _kept_lock:
        if token not in _kept:
            _kept[token] = WorkerModel(payload)
            if len(_kept) > MOST_KEPT_MODELS:
                _kept.popitem(last=False)
        _kept.move_to_end(token)
        return _kept[token]
