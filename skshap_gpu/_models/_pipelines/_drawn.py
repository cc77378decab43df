"""The step that bagging and AdaBoost take before their members, written out as one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array

from skshap_gpu._forest import Indices
from skshap_gpu._forest._headers import check_header, check_width


@dataclass(frozen=True, eq=False)
class ArrayColumns:
    """Makes the table an array, in which categories are their labels, and picks columns."""

    n_features_in_: int
    feature_names_in_: NDArray[Any] | None = None
    chosen: Indices | None = None  # None for all
    accepts_gaps: bool = True

    def transform(self, X: Any) -> Any:
        array = check_array(
            X, accept_sparse="csr", dtype=None, ensure_all_finite=not self.accepts_gaps
        )
        names, expected = getattr(X, "column_names", getattr(X, "columns", None)), self.names
        check_width(array.shape[1], self.n_features_in_)
        given = None if names is None else tuple(names)
        check_header(given, expected, "the table that the model was trained on")
        return array if self.chosen is None else array[:, self.chosen]

    @property
    def names(self) -> tuple[str, ...] | None:
        return None if self.feature_names_in_ is None else tuple(self.feature_names_in_)

    def get_feature_names_out(self, input_features: Any) -> NDArray[Any]:
        names = np.asarray(input_features, object)
        return names if self.chosen is None else names[self.chosen]
