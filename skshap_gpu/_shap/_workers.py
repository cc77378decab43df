"""Takes the acceleration to joblib's worker processes, each of which has a shap of its own."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import joblib


def with_acceleration(tasks: Callable[[], Any]) -> Callable[[], Any]:
    """Returns the batch of tasks, such that it accelerates shap if and when a worker imports it."""

    # A local function is pickled by value, so a worker whose tasks never import shap does not have
    # to import this package either.
    def run(tasks: Callable[[], Any]) -> Any:
        def accelerate() -> None:
            from skshap_gpu._shap._accelerate import accelerate_shap

            stack.enter_context(accelerate_shap())

        class ShapFinder:
            """Has shap's own loader import it, and then accelerates it."""

            def find_spec(self, name: str, *_: Any) -> Any:
                # This package's own import of shap is too early to ask for what it is defining.
                if name != "shap" or "skshap_gpu._shap._accelerated" in sys.modules:
                    return None
                others = (each for each in sys.meta_path if each is not self)
                specs = (each.find_spec(name, None) for each in others)
                spec: Any = next(filter(None, specs), None)
                if spec is not None:
                    load = spec.loader.exec_module

                    def load_and_accelerate(module: Any) -> None:
                        load(module)
                        accelerate()

                    spec.loader.exec_module = load_and_accelerate
                return spec

        with ExitStack() as stack:
            if "shap" in sys.modules:
                accelerate()
            else:
                sys.meta_path.insert(0, finder := ShapFinder())
                stack.callback(sys.meta_path.remove, finder)
            return tasks()

    return partial(joblib.wrap_non_picklable_objects(run, keep_wrapper=False), tasks)
