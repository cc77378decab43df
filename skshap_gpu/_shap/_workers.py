"""Carries the acceleration to joblib's worker processes, each of which imports shap for itself."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import joblib


def with_acceleration(tasks: Callable[[], Any], context_name: str) -> Callable[[], Any]:
    """Wraps a batch of tasks, so that a worker accelerates shap if and when it imports shap.

    ``context_name`` is the "module:function" of the context manager that accelerates. It travels as
    text, because unpickling the function itself would import shap in every worker.
    """

    # A local function is pickled by value, so a worker whose tasks never import shap does not have
    # to import this package either.
    def run(tasks: Callable[[], Any]) -> Any:
        def accelerate() -> None:
            stack.enter_context(pkgutil.resolve_name(context_name)())

        class ShapFinder:
            """An import hook that lets the usual loader import shap, and then accelerates shap."""

            def find_spec(self, name: str, *_: Any) -> Any:
                # When _accelerated.py is what imports shap, its class does not exist yet, so the
                # patches cannot be applied.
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
