"""The package's version, and the other details that a bug report needs."""

from __future__ import annotations

import platform
from importlib import metadata

from skshap_gpu._engines._devices import find_gpus
from skshap_gpu._machine._native import instruction_set, instruction_sets
from skshap_gpu._machine._resources import count_threads

# The build reads this line without importing the module, so it has to stay a plain string.
__version__ = "0.4.0"

_PACKAGES = (
    *("numpy", "scipy", "scikit-learn", "narwhals", "pandas", "polars"),
    *("lightgbm", "xgboost", "xgboost-cpu", "catboost", "shap"),
    *("cupy", "cupy-cuda12x", "cupy-cuda13x", "dask", "pyspark"),
)


def show_versions() -> None:
    """Print the versions in use, the GPU or why there is none, and the CPU's instruction set.

    Examples
    --------
    >>> import skshap_gpu
    >>> skshap_gpu.show_versions()
    python...
    """
    lines = {
        "python": f"{platform.python_version()} on {platform.platform()}",
        "skshap-gpu": __version__,
    }
    for package in _PACKAGES:
        try:
            lines[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    available = ", ".join(instruction_sets())
    lines["CPU"] = f"{instruction_set()} (of {available}), {count_threads(None)} threads"
    lines["GPU"] = _describe_gpus()
    for name, detail in lines.items():
        print(f"{name:<14}{detail}")


def _describe_gpus() -> str:
    gpus = find_gpus()
    if not gpus.count:
        return f"none: {gpus.problem}"
    from cupy.cuda import runtime

    cards = [runtime.getDeviceProperties(device) for device in range(gpus.count)]
    names = "; ".join(
        f"{card['name'].decode()} (compute capability {card['major']}.{card['minor']}, "
        f"{card['totalGlobalMem'] / 2**30:.0f} GiB)"
        for card in cards
    )
    driver = runtime.driverGetVersion()
    return f"{names}; driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
