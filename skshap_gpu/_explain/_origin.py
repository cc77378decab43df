"""The user's own model behind an explainer, and how far its predictions have been checked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import FittedModel, Units
from skshap_gpu._models._read import verify_again


@dataclass(frozen=True, eq=False)
class Origin:
    """Holds the user's model, to check that its predictions agree with the trees read from it."""

    estimator: Any = None  # None if there is no object to ask
    paths: Any = None  # of the files from which the object was loaded
    classes: Any = None
    verified: set[Units] = field(default_factory=set)  # the units that have been checked
    pending: set[Units] = field(default_factory=set)  # the units whose check waits for rows

    @classmethod
    def of(cls, model: FittedModel, units: Units, paths: Any = None) -> Origin:
        """Raises ``ValueError`` unless the model and its trees predict alike in these units.

        If the model was read without the rows that the check needs, the check waits for ``verify``.
        """
        if units not in model.verified and model.verify(units):
            model.verified.add(units)
        return cls(
            model.estimator, paths, model.classes, set(model.verified), {units} - model.verified
        )

    def verify(self, table: Table, units: Units | None = None) -> None:
        """Runs the checks that were waiting for rows, and any that new ``units`` need."""
        for unchecked in (self.pending | {units} if units else self.pending) - self.verified:
            if table.n_rows:
                verify_again(self.estimator, table, unchecked, self.paths)
                self.verified.add(unchecked)
                self.pending.discard(unchecked)
