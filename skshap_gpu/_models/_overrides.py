"""Finds the prediction methods that a user has overridden, and checks each against the trees.

Such a method may do anything to any row, such as cap a few predictions. So the method is run on
every row of the table, and on made-up rows too. It may also change X before the trees see X, so it
matters whichever units are explained.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skshap_gpu._common import package_of
from skshap_gpu._inputs import as_table
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._agreement import DisagreementError, difference_on, method_for
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Units
from skshap_gpu._models._features import stated_columns
from skshap_gpu._models._foreign_calls import silenced
from skshap_gpu._models._pipelines._steps import Steps, pipeline_of, private_copy, run_steps
from skshap_gpu._models._probe_rows import forms_for_library, made_up_table, with_gaps
from skshap_gpu._models._readers import LIBRARIES
from skshap_gpu._models._unwrap import is_collection, layers
from skshap_gpu._models._wrappers._kinds import wrapper_of

_N_MADE_UP_ROWS = 128
_SLAB_CELLS, _LEAST_SLAB_ROWS = 2**22, 1024
_KNOWN_PACKAGES = {"imblearn", *(library.package for library in LIBRARIES)}
_UNITS_OF: dict[str, Units] = {
    "predict_proba": "probability",
    "decision_function": "raw",
    "predict": "response",
}


def check_overrides(model: FittedModel, table: Table | None, units: Units) -> bool:
    """Raises ``ValueError`` unless each overridden method agrees with the trees.

    If there is a table, a method that cannot be run on it is an error too. Returns whether the
    model has any overridden methods.
    """
    overrides = list(_overrides(model, units))
    for override in overrides:
        override.check(table)
    return bool(overrides)


@dataclass(frozen=True)
class _Override:
    """A prediction method that no known library wrote.

    Its ``owner`` is the model's estimator, or a pipeline or a search inside that estimator.
    """

    model: FittedModel
    owner: Any
    method: str
    # The steps that turn the user's table into the table that ``model`` takes.
    steps: Steps = field(default_factory=list)

    def check(self, table: Table | None) -> None:
        ensemble, has_run = self.model.ensemble, False
        for rows in _made_up_tables(ensemble):
            has_run |= self._check_on(rows)
        if table is None:
            return
        for _, slab in table.slabs(max(_LEAST_SLAB_ROWS, _SLAB_CELLS // max(ensemble.n_used, 1))):
            slab = run_steps(pipeline_of(self.steps), slab) if self.steps else slab.on_host()
            for rows in forms_for_library(slab, ensemble):
                if self._check_on(rows):
                    has_run = True
                    if (holed := with_gaps(rows.take(slice(_N_MADE_UP_ROWS)))) is not None:
                        self._check_on(holed)
                    break
        if not has_run:
            raise DisagreementError(
                f"This {type(self.owner).__name__} has a {self.method} of its own, which could not "
                "be run on these rows and compared with its trees, so the values may not explain "
                f"it. Pass rows for which {self.method}(X) works. {self._remedy()}"
            )

    def _check_on(self, rows: Table) -> bool:
        """Returns whether the method could be checked on these rows."""
        difference = difference_on(rows, self.model, self.method, _UNITS_OF[self.method])
        if difference == "" or (is_unchanged := self._is_as_inherited(rows)):
            return True
        if difference is None and is_unchanged is None:
            return False
        found = f" (on a test row, they give {difference})" if difference else ""
        raise DisagreementError(
            f"This {type(self.owner).__name__} has a {self.method} of its own, and its trees do "
            f"not reproduce its {self.method}{found}, so the values would not explain it. Make a "
            "change to X a step of a Pipeline, and put a change to the prediction in a "
            f"TransformedTargetRegressor or a CalibratedClassifierCV. {self._remedy()}"
        )

    def _is_as_inherited(self, rows: Table) -> bool | None:
        """Returns whether the override gives the same result as the library's method.

        That is a separate test because the library's method need not be the trees' sum through a
        known link. Returns None if the two methods cannot be run.
        """
        base = _inherited_from(self.owner, self.method)
        if base is None or self.owner is not self.model.estimator:
            return None
        with silenced():
            try:
                overridden = getattr(self.owner, self.method)(private_copy(rows))
                inherited = getattr(base, self.method)(self.owner, private_copy(rows))
                return np.array_equal(overridden, inherited) or (
                    np.shape(overridden) == np.shape(inherited)
                    and np.allclose(overridden, inherited, 1e-6, 0)
                )
            except Exception:  # The user's code and each library have error types of their own.
                return None

    def _remedy(self) -> str:
        if self.method in vars(self.owner):
            return f"To explain the trees alone, pass a copy without its attribute {self.method}."
        if (base := _inherited_from(self.owner, "predict")) is None:
            return "To explain the trees alone, pass the model that it holds."
        return f"To explain the trees alone, pass a copy with __class__ set to {base.__name__}."


def _overrides(model: FittedModel, units: Units) -> Iterator[_Override]:
    estimator, wrapper = model.estimator, wrapper_of(model.estimator)
    owners = [] if is_collection(estimator) else list(layers(estimator))
    # The model that ends a pipeline is in ``parts``, and is checked with the parts below.
    if model.parts and wrapper is None:
        owners.pop()
    for owner in owners:
        for method in _UNITS_OF:
            # A method that a subclass adds without overriding one is ignored, unless the values are
            # meant to add up to that method's result.
            matters = method in ("predict", method_for(estimator, units))
            is_overridden = _is_overridden(owner, method) and hasattr(estimator, method)
            if is_overridden and (matters or _inherited_from(owner, method)):
                yield _Override(model, owner, method)
    for steps, part in zip(model.steps_to_parts, model.parts, strict=True):
        found = _overrides(part, units)
        yield from (replace(override, steps=[*steps, *override.steps]) for override in found)


def _is_known(kind: type) -> bool:
    return package_of(kind) in _KNOWN_PACKAGES


def _is_overridden(model: Any, method: str) -> bool:
    """Returns whether the model's method comes from outside the libraries that we know."""
    owner = next((base for base in type(model).__mro__ if method in vars(base)), None)
    is_foreign = owner is not None and not _is_known(owner)
    return is_foreign or method in getattr(model, "__dict__", ())


def _inherited_from(model: Any, method: str) -> type | None:
    """Returns the model's nearest base class that is from a known library and has the method."""
    bases = filter(_is_known, type(model).__mro__)
    return next((base for base in bases if hasattr(base, method)), None)


def _made_up_tables(ensemble: Ensemble) -> Iterator[Table]:
    """Yields made-up numbers as an array and as a frame, each with and without gaps.

    An overridden method may accept only some of these forms.
    """
    tables = [made_up := made_up_table(ensemble)]
    has_labels = any(member.rules.labels for member in ensemble.members)
    if not has_labels and (columns := stated_columns(ensemble)) is not None:
        if made_up is not None:
            numbers = made_up.source
        else:
            numbers = np.random.default_rng(0).normal(size=(_N_MADE_UP_ROWS, columns.n_columns))
        if pandas := sys.modules.get("pandas"):
            numbers = pandas.DataFrame(numbers, columns=columns.names and list(columns.names))
        tables.append(as_table(numbers))
    for rows in filter(None, tables):
        yield from filter(None, [rows, with_gaps(rows)])
