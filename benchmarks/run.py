"""Times skshap_gpu beside its peers, and prints the tables of docs/benchmarks.md."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import statistics
from pathlib import Path
from typing import Any

import backgrounds
import devices
import effects
import engines
import exact
import first_calls
import jobs
import pipeline
import sampled
import selection
import stacks
from bench import Bench
from suite import REAL_DATA, Models

import skshap_gpu
from skshap_gpu._engines._devices import find_gpus
from skshap_gpu._machine._resources import count_threads

_MODULES = (
    first_calls,
    engines,
    devices,
    backgrounds,
    exact,
    sampled,
    stacks,
    effects,
    jobs,
    pipeline,
    selection,
)
SECTIONS = {
    name.replace("_", "-"): section
    for module in _MODULES
    for name, section in vars(module).items()
    if inspect.isgeneratorfunction(section) and section.__module__ == module.__name__
}


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def print_table(rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, ["---"] * len(columns)]
    for line in lines + [[cell(row.get(name, "")) for name in columns] for row in rows]:
        print("|", " | ".join(line), "|")
    for name in columns:
        if name.endswith("ratio"):
            mean = statistics.geometric_mean(row[name] for row in rows if name in row)
            print(f"Geometric mean of {name}: {mean:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of: {' '.join(SECTIONS)}")
    files = ", ".join(file for file, _, _ in REAL_DATA.values())
    parser.add_argument("--data", type=Path, help=f"a folder that holds {files}")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: the GPU if there is one"
    )
    parser.add_argument("--threads", type=int, default=count_threads(None))
    parser.add_argument("--models", type=Path, help="a folder in which to keep the trained models")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")

    device = arguments.device or ("cuda" if find_gpus().count else "cpu")
    bench = Bench(Models(arguments.data, arguments.models, device), device, arguments.threads)
    skshap_gpu.show_versions()
    print(f"Running on {device} with {arguments.threads} of {os.cpu_count()} threads.")
    if arguments.data is None:
        print("No --data folder was named, so every model is trained on generated data.")
    results = {}
    for name in arguments.sections or ["values", "interactions"]:
        print(f"\n## {name}\n", flush=True)
        results[name] = list(SECTIONS[name](bench))
        print_table(results[name])
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
