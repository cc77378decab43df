"""Takes a user's table through a model's earlier steps, its input rules and an engine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._columns import Columns
from skshap_gpu._engines._engine import Effort, Engine
from skshap_gpu._forest import Floats, Forest, Indices
from skshap_gpu._inputs import Data, as_data
from skshap_gpu._inputs._arrays import ArrayTable
from skshap_gpu._memory import allocate_result
from skshap_gpu._pipelines._steps import run_steps
from skshap_gpu._plan import Plan, Question
from skshap_gpu._rules import InputRules
from skshap_gpu._table import Table

# Whatever has to be converted or held between steps is handled this many values at a time.
_SLAB_CELLS = 2**22
_LEAST_PIPELINE_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Model:
    """All that is needed to get from a user's table to a prediction."""

    forest: Forest
    rules: InputRules
    steps: Any = None  # the fitted Pipeline that comes before the trees, if any

    @cached_property
    def used(self) -> Indices:
        return self.forest.used_features

    def features(self, data: Data) -> Data:
        """The table as it reaches the trees."""
        if self.steps is not None:
            data = as_data(run_steps(self.steps, data.on_host().source))
        self.rules.check_columns(self.forest.n_features, data.n_columns, data.names)
        return data

    def table(self, data: Data) -> Table:
        return self.features(data).table(self.rules, self.used)

    def slab_rows(self, data: Data) -> int:
        """How many rows to give ``table`` at once."""
        if self.steps is not None:
            width = max(data.n_columns, self.forest.n_features)
            return max(_LEAST_PIPELINE_ROWS, _SLAB_CELLS // width)
        converted = data.converted_columns(self.rules)
        return max(1, _SLAB_CELLS // converted if converted else data.n_rows)

    def used_values(self, data: Data) -> NDArray[Any]:
        """A copy of the used features' values, on the host."""
        data = data.on_host()
        slabs = _slabs(data, self.slab_rows(data))
        return np.concatenate([_used_block(self.table(slab), self.used) for _, slab in slabs])


class Explainer:
    """Answers one question about one model."""

    def __init__(self, model: Model, question: Question) -> None:
        self.model, self.question = model, question
        self.plan = Plan(model.forest, question)

    def explain(self, data: Data, columns: Columns, engine: Engine, effort: Effort) -> Any:
        """The values as (rows, columns), on the device that holds ``data``. A bias is left at 0."""
        if data.xp is not np and (self.model.steps is not None or not engine.reads_gpu_memory):
            return data.xp.asarray(self.explain(data.on_host(), columns, engine, effort))
        output = allocate_result(data.n_rows, columns.count, data.output_dtype, data.xp)
        if not data.n_rows:
            return output
        n_parts, step = self.plan.n_parts(columns), self.model.slab_rows(data)
        if n_parts > 1 or self.question.probability:
            step = min(step, max(1, 4 * _SLAB_CELLS // max(columns.count, len(self.model.used))))
            effort = effort.shared_among(max(n_parts, 1))
        for part, program in enumerate(self.plan.programs(columns, effort.n_threads)):
            for rows, slab in _slabs(data, step):
                table = self._with_logits(self.model.table(slab), engine, effort)
                if part == 0:
                    engine.explain(program, table, output[rows], effort)
                else:
                    addition = data.xp.empty_like(output[rows])
                    engine.explain(program, table, addition, effort)
                    output[rows] += addition
        if not n_parts:  # no tree has a split, but bad input is still an error
            self.model.used_values(data)
            output[...] = 0
        return output

    def blocks(
        self, data: Data, columns: Columns, engine: Engine, effort: Effort
    ) -> Iterator[tuple[slice, Any]]:
        """The same, a bounded number of rows at a time."""
        for rows, slab in _slabs(data, max(1, _SLAB_CELLS // columns.count)):
            yield rows, self.explain(slab, columns, engine, effort)

    def mean_sizes(
        self, sample: NDArray[Any], columns: Columns, engine: Engine, effort: Effort, budget: float
    ) -> Floats:
        """Each column's mean absolute value, over as many of the rows of used values in
        ``sample`` as ``budget`` row-splits allow, averaged over the outputs."""
        programs = self.plan.programs(columns, effort.n_threads)
        if (first := next(programs, None)) is None:
            return np.zeros(columns.block_width)
        sample = sample[: max(32, int(budget / (first.work * self.plan.n_parts(columns))))]
        step, total = max(1, 4 * _SLAB_CELLS // columns.count), np.zeros(columns.count)
        for start in range(0, len(sample), step):
            table: Table = ArrayTable(sample[start : start + step], np, sample.dtype)
            table = self._with_logits(table, engine, effort)
            values, addition = np.zeros((2, table.n_rows, columns.count))
            for program in self.plan.programs(columns, effort.n_threads):
                engine.explain(program, table, addition, effort)
                values += addition
            total += np.abs(values).sum(axis=0)
        return total.reshape(columns.n_outputs, -1).mean(axis=0) / len(sample)

    @cached_property
    def _raw_output(self) -> tuple[Plan, Columns, float]:
        """The model's own output is the sum of any additive explanation of it."""
        plan = Plan(self.model.forest, Question(self.question.outputs))
        columns = Columns(np.zeros(self.model.forest.n_features, np.int64), 1, 1)
        return plan, columns, float(plan.expected_value(columns, 1)[0])

    def _with_logits(self, table: Table, engine: Engine, effort: Effort) -> Table:
        """For probabilities, the used features followed by each row's logit."""
        if not self.question.probability:
            return table
        plan, columns, expected = self._raw_output
        xp, raw = table.xp, table.xp.empty((table.n_rows, 1))
        (program,) = plan.programs(columns, effort.n_threads)
        engine.explain(program, table, raw, replace(effort, advance=None))
        logits = ((raw + expected) * self.model.forest.link_slope).astype(table.dtype)
        return ArrayTable(xp.hstack([_used_block(table, self.model.used), logits]), xp, table.dtype)


def home_of(data: Data) -> AbstractContextManager[Any]:
    """Makes the GPU that holds ``data`` the current one."""
    return nullcontext() if data.xp is np else data.source.device


def _slabs(data: Data, step: int) -> Iterator[tuple[slice, Data]]:
    for start in range(0, data.n_rows, step):
        rows = slice(start, start + step)
        yield rows, data if step >= data.n_rows else data.take(rows)


def _used_block(table: Table, used: Indices) -> Any:
    block = table.read(0, table.n_rows)
    return block if table.only_used_features else block[:, used]
