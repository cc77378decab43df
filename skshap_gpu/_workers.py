"""Sends a fitted transformer to the worker processes of Dask and Spark, and runs it there."""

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

# Workers outlive jobs, and each kept model holds its layout in memory, on the GPU too.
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


def input_names(t: ShapTransformer, columns: Sequence[Any]) -> list[str] | None:
    """Returns the names of the transformer's inputs, as a table with these columns spells them."""
    names = getattr(t, "feature_names_in_", None)
    names = names(columns) if callable(names) else names
    return None if names is None else [str(name) for name in names]


def listing(names: Sequence[Any]) -> str:
    """Returns some of ``names``, for an error message."""
    shown = ", ".join(map(repr, names[:_MOST_LISTED_NAMES]))
    n_more = len(names) - _MOST_LISTED_NAMES
    return f"{shown} and {n_more} more" if n_more > 0 else shown


class Snapshot:
    """A pickled copy of a transformer, which later changes to the original do not affect.

    ``dumps`` is the cloudpickle of Dask or of Spark, which can send a Pipeline's lambdas.
    """

    def __init__(self, t: ShapTransformer, dumps: Callable[[Any], bytes]) -> None:
        # transform needs none of these settings, and without the estimator a worker does not need
        # XGBoost or CatBoost to be installed.
        lean = copy.copy(t).set_params(
            estimator=None, background=None, cv=None, verbose=False, sparse_output=False
        )
        lean._fitted_with = {}
        del lean.estimator_
        mean = t._explainer.expected_value(runtime_of(t))
        lean._explainer = replace(t._explainer, importances=Importances(), known_mean=mean)
        # A Pipeline fitted under a global transform_output may need that setting on workers.
        self.payload = dumps((lean, sklearn.get_config()["transform_output"]))
        self.token = hashlib.sha256(self.payload).hexdigest()[:32]

    def output_dtype(self, no_rows: Any) -> Any:
        """Returns the dtype of the values for a table like ``no_rows``, and lays no trees out."""
        t = pickle.loads(self.payload)[0].set_output(transform="default")
        return t.set_params(device="cpu").transform(no_rows).dtype  # the client may have no GPU


class WorkerModel:
    """A process's one copy of a snapshot, whose layout all of its tasks share."""

    def __init__(self, payload: bytes) -> None:
        t, self._steps_output = pickle.loads(payload)
        self._transformer = t.set_output(transform="default")
        self._device, self._n_jobs = t.device, t.n_jobs
        self.column_names: list[str] = t.get_feature_names_out().tolist()

    def transform(
        self, rows: Any, dtype: Any, most_threads: int, assigned_gpus: Sequence[int]
    ) -> Any:
        """Returns the values as an array of the ``dtype`` that was declared for every partition."""
        # Concurrent tasks in a process get the same threads and GPUs, so they set the same values.
        self._transformer.set_params(
            device=self._choose_device(assigned_gpus),
            n_jobs=min(most_threads, count_threads(self._n_jobs)),
        )
        ensemble = self._transformer._explainer.ensemble
        # Dask writes a gap in text as pd.NA, and Spark as None or NaN. The model must get each gap
        # in the form that it was trained on.
        if hasattr(rows, "iloc") and (ensemble.has_steps or ensemble.trained_gaps.learnt_none):
            rows = ensemble.trained_gaps.restored(rows)
        with sklearn.config_context(transform_output=self._steps_output):
            return self._transformer.transform(rows).astype(dtype, copy=False)

    def _choose_device(self, assigned_gpus: Sequence[int]) -> Any:
        if not assigned_gpus or self._device == "cpu":
            return self._device
        if self._device == "auto":
            gpus = find_gpus()
            if not gpus.count:
                return "auto"  # naming the GPU would turn the fall-back to the CPU into an error
            if problem := next(filter(None, map(gpus.unsupported.get, assigned_gpus)), ""):
                warn(f"Running on the CPU: {problem}", RuntimeWarning)
                return "cpu"  # the other GPUs belong to other tasks
        return [f"cuda:{number}" for number in assigned_gpus]


def load(token: str, payload: bytes) -> WorkerModel:
    """Returns this process's copy of a snapshot, and drops the least recently used copy if too many
    are kept."""
    with _kept_lock:
        if token not in _kept:
            _kept[token] = WorkerModel(payload)
            if len(_kept) > MOST_KEPT_MODELS:
                _kept.popitem(last=False)
        _kept.move_to_end(token)
        return _kept[token]
