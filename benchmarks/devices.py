"""The choices that the defaults make: the device, and the threads."""

from __future__ import annotations

import pickle
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from bench import Bench, Rows
from measure import median_ms, warm_ms

_DEVICES = ("cpu", "cuda", "auto")
_ROWS = {
    "adult-6": (1, 100, 1000, 10**4, 10**5, 10**6, 10**7),
    "housing-forest-20": (1, 100, 10**4, 10**5),
}
_THREADED = {"adult-6": (1000, 10**4, 10**5), "housing-16": (1, 32, 1000)}
_NEW_PROCESSES = 3
_WARM_UP_CALLS = 400  # at most, in which "auto" can load the GPU and time both devices
_NEW_PROCESS = """
import pickle, sys, time
import numpy as np
from skshap_gpu import ShapTransformer
model, X = pickle.load(open(sys.argv[1], "rb"))
X = X[np.arange(int(sys.argv[2])) % len(X)]
start = time.perf_counter()
ShapTransformer(model, device=sys.argv[3], n_jobs=int(sys.argv[4])).fit().transform(X)
print(1e3 * (time.perf_counter() - start))
"""


def _beside_the_better(row: dict[str, float]) -> dict[str, float]:
    return row | {"auto over the better": row["auto ms"] / min(row["cpu ms"], row["cuda ms"])}


def warm_devices(bench: Bench) -> Rows:
    """Each device's later calls, in a process whose GPU is running."""
    for name, sizes in _ROWS.items():
        fitted = {device: bench.ours(name, device=device) for device in _DEVICES}
        for n_rows in sizes:
            X, times = bench.models.rows(name, n_rows), {}
            for device, shap in fitted.items():
                median_ms(call := partial(shap.transform, X), _WARM_UP_CALLS, 0.5)
                times[f"{device} ms"] = warm_ms(call, 25)  # which waits for any compiling
            yield {"case": name, "rows": n_rows} | _beside_the_better(times)


def devices_in_a_new_process(bench: Bench) -> Rows:
    """From a fitted model to values, after the imports. The kernels are in CuPy's cache on disk."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.pkl")
        for name, sizes in _ROWS.items():
            path.write_bytes(pickle.dumps((bench.models.model(name), bench.models.features(name))))
            for n_rows in sizes[0], *sizes[-2:]:
                times = {}
                for device in _DEVICES:
                    arguments = map(str, (path, n_rows, device, bench.threads))
                    run = partial(
                        subprocess.check_output, [sys.executable, "-c", _NEW_PROCESS, *arguments]
                    )
                    times[f"{device} ms"] = statistics.median(
                        float(run()) for _ in range(_NEW_PROCESSES)
                    )
                yield {"case": name, "rows": n_rows} | _beside_the_better(times)


def thread_gains(bench: Bench) -> Rows:
    """Warm calls on the CPU, with one thread and with all."""
    for name, sizes in _THREADED.items():
        shap = bench.ours(name, device="cpu")
        for n_rows in sizes:
            call = partial(shap.transform, bench.models.rows(name, n_rows))
            row = {"case": name, "rows": n_rows}
            for label, n_jobs in ("one thread ms", 1), ("all threads ms", bench.threads):
                shap.set_params(n_jobs=n_jobs)
                row[label] = median_ms(call, 50, 0.5)
            yield row | {"gain": row["one thread ms"] / row["all threads ms"]}
