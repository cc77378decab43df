"""Trains several copies of an estimator at once, each on a share of the threads.

A library divides a small table among many threads poorly, so folds finish sooner side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import ThreadpoolController

from skshap_gpu._common import is_integer, package_of
from skshap_gpu._training._estimators import fresh_copy
from skshap_gpu._training._fit_params import bare_name, named
from skshap_gpu._training._train import Reading, TrainingSet

# A larger table keeps all the threads busy by itself, and several copies would strain the memory.
_MOST_CELLS = 2**24
_SAFE_ON_THREADS = ("lightgbm", "sklearn", "xgboost")
_OTHER_THREAD_COUNTS = ("nthread", "nthreads", "num_thread", "num_threads")


def train_each(
    estimator: Any,
    training: TrainingSet,
    jobs: Sequence[Callable[[Any], Reading]],
    n_threads: int,
) -> Iterator[Reading]:
    """Calls each job with the estimator to train, on some of ``training``'s rows.

    The models are read only once all have been trained. LightGBM keeps one thread count for the
    whole process, and checking one model would change the count under another one's training.
    """
    n_workers = min(len(jobs), n_threads)
    if n_workers == 1 or not _suits_threads(estimator, training):
        return (job(estimator) for job in jobs)
    estimator = fresh_copy(estimator)
    counts = {name: value for name, value in _parameters(estimator) if name.endswith("n_jobs")}
    share = min([n_threads // n_workers, *(n for n in counts.values() if is_integer(n) and n > 0)])
    estimator.set_params(**dict.fromkeys(counts, share))

    # Finding the libraries that use OpenMP is slow, so it is done only for a model without n_jobs.
    openmp = None if counts else ThreadpoolController().select(user_api="openmp")

    def run(job: Callable[[Any], Reading]) -> Reading:
        with nullcontext() if openmp is None else openmp.limit(limits=share):
            return job(estimator)

    return iter(Parallel(n_workers, backend="threading")(delayed(run)(job) for job in jobs))


def _parameters(estimator: Any) -> Iterator[tuple[str, Any]]:
    return iter(estimator.get_params(deep=True).items())


def _suits_threads(estimator: Any, training: TrainingSet) -> bool:
    """Other libraries, callbacks and GPUs may not bear being used from several threads."""
    if training.table.n_rows * training.table.n_columns > _MOST_CELLS:
        return False
    if package_of(type(estimator)) not in _SAFE_ON_THREADS or named(
        training.fit_params, "callbacks"
    ):
        return False
    for path, value in _parameters(estimator):
        name = bare_name(path)
        if hasattr(value, "fit") and package_of(type(value)) not in _SAFE_ON_THREADS:
            return False
        if (
            name in ("callbacks", "param_grid", "param_distributions", *_OTHER_THREAD_COUNTS)
            and value
        ):
            return False
        if name in ("device", "device_type") and value not in (None, "cpu"):
            return False
    return True
