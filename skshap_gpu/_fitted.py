"""Everything that ``fit`` works out, and how it gets there from the parameters."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._columns import Columns
from skshap_gpu._engines._cpu import CpuEngine
from skshap_gpu._engines._engine import Effort, Engine
from skshap_gpu._explainer import Explainer, Model, home_of
from skshap_gpu._forest import Floats, Indices
from skshap_gpu._inputs import Data
from skshap_gpu._parameters import is_flag
from skshap_gpu._plan import Question
from skshap_gpu._rules import Labels
from skshap_gpu._selection import (
    Features,
    Pairs,
    is_integer,
    listed_pairs,
    strongest_pairs,
)

# Importances and the strongest pairs come from a sample. It runs on the CPU, so that they are
# the same on every machine, and is cut short where it would take more than a second or two.
_SAMPLE_ROWS = 2048
_SAMPLE_CELLS = 2**22
_SAMPLE_WORK = 2e9  # row-splits


@dataclass(eq=False)
class Fitted:
    explainer: Explainer
    columns: Columns  # of transform
    expected_value: Floats
    features: Features
    group_names: list[str]
    output_labels: Labels | None  # of the chosen outputs; None if the model has only one
    # Importances are worked out when first wanted, and then the sample is let go.
    sample: NDArray[Any] | None = None
    known_importances: Floats | None = None
    _other_columns: dict[bool, Columns] = field(default_factory=dict)

    def group_columns(self, matrix: bool = False) -> Columns:
        """One column for each group, or the whole matrix of their interactions."""
        if not (matrix or self.columns.has_pairs or self.columns.include_bias):
            return self.columns
        if matrix not in self._other_columns:
            columns = replace(self.columns, pairs="matrix" if matrix else (), include_bias=False)
            self._other_columns.setdefault(matrix, columns)
        return self._other_columns[matrix]

    def values(self, data: Data, columns: Columns, engine: Engine, effort: Effort) -> Any:
        with home_of(data):
            values = self.explainer.explain(data, columns, engine, effort)
            if columns.include_bias:
                values[:, columns.bias_columns] = data.xp.asarray(self.expected_value)
        return values

    def importances(self, n_threads: int) -> Floats | None:
        """By input column, or None if the model's features cannot be traced to those."""
        sample, sources = self.sample, self.features.sources
        if sample is not None and sources is not None:
            used = self.explainer.model.used
            inputs, group_of = np.unique(sources[used]), np.zeros(len(sources), np.int64)
            group_of[used] = inputs.searchsorted(sources[used])
            columns = Columns(group_of, len(inputs), self.columns.n_outputs)
            importances = np.zeros(len(self.features.input_names))
            importances[inputs] = _mean_sizes(self.explainer, sample, columns, n_threads)
            self.known_importances = importances
        self.sample = None
        return self.known_importances


def draw_sample(model: Model, data: Data) -> NDArray[Any]:
    """The used features of some rows, in random order. The same rows every time."""
    size = min(data.n_rows, _SAMPLE_ROWS, max(64, _SAMPLE_CELLS // max(1, len(model.used))))
    return model.used_values(data.take(np.random.default_rng(0).choice(data.n_rows, size, False)))


def _mean_sizes(
    explainer: Explainer, sample: NDArray[Any], columns: Columns, n_threads: int
) -> Floats:
    return explainer.mean_sizes(sample, columns, CpuEngine(), Effort(n_threads), _SAMPLE_WORK)


def pose_question(
    model: Model, outputs: Indices, background: Data | None, attribution: str, model_output: str
) -> Question:
    forest, probability = model.forest, model_output == "probability"
    if background is None and not forest.has_cover:
        raise ValueError(
            "This model does not record how many rows reached each node, which path-dependent "
            "values need. Pass a background, or train it with XGBoost 3.2 or later."
        )
    if probability:
        _check_probability(model, background, attribution)
    return Question(
        outputs=outputs,
        background=None if background is None else _background_values(model, background),
        banzhaf=attribution == "banzhaf",
        probability=probability and forest.link == "logistic",
    )


def _background_values(model: Model, background: Data) -> NDArray[Any]:
    try:
        return model.used_values(background)
    except (TypeError, ValueError) as error:
        error.add_note("This was found in the background.")
        raise


def _check_probability(model: Model, background: Data | None, attribution: str) -> None:
    link = model.forest.link
    if link not in ("logistic", "probability"):
        raise ValueError(
            f'model_output="probability" needs a binary classifier with a logistic link, but this '
            f'model\'s link is "{link}". Use model_output="raw".'
        )
    if background is None:
        raise ValueError(
            'model_output="probability" needs a background. Pass a table, or a number of rows '
            "such as background=100."
        )
    if attribution == "banzhaf" and link == "logistic":
        raise ValueError(
            'model_output="probability" rescales values that add up, and Banzhaf values do not. '
            'Use attribution="shapley" or model_output="raw".'
        )


def choose_pairs(
    interactions: Any,
    explainer: Explainer,
    columns: Columns,
    group_names: list[str],
    sample: NDArray[Any],
    n_threads: int,
) -> Literal["all"] | Pairs:
    if is_flag(interactions) or (is_integer(interactions) and interactions == 0):
        return "all" if interactions else ()
    if not is_integer(interactions):
        return listed_pairs(interactions, group_names)
    # An explainer of its own, so that the layout for all the candidates is not kept.
    trial = Explainer(explainer.model, explainer.question)

    def strengths(pairs: Pairs) -> Floats:
        candidates = replace(columns, pairs=pairs, include_bias=False)
        return _mean_sizes(trial, sample, candidates, n_threads)[columns.n_groups :]

    meeting = columns.group_of[trial.plan.meeting_pairs()]
    return strongest_pairs(int(interactions), meeting, columns.n_groups, strengths)
