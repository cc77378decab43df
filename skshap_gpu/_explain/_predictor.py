"""Predicts an ensemble's outputs in float64, or lays the ensemble out together with its link."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._engine import Runtime, on_the_cpu
from skshap_gpu._forest._links import LOGISTIC_KINDS, PROBABILITY, Link, LinkKind, trace
from skshap_gpu._forest._trees import predict_raw
from skshap_gpu._inputs import to_host
from skshap_gpu._inputs._arrays import ArrayRows
from skshap_gpu._inputs._table import EncodedRows, Table
from skshap_gpu._layout._link_steps import LinkSteps, Opcode
from skshap_gpu._layout._whole_model import Addition, JoinedTrees, WholeModel
from skshap_gpu._models._ensemble import Ensemble, Term
from skshap_gpu._models._output import ROUNDED_ZERO, OutputTransform
from skshap_gpu._planning._groundwork import OrderedForest
from skshap_gpu._planning._request import Request

_SLAB_CELLS = 2**20  # of outputs, each of which a link copies several times
# The engines add a leaf and subtract it again, which leaves an error of 1e-16 times that leaf. A
# boosted classifier that has diverged can have a leaf of 1e60, which hardly any row reaches.
_HUGE_LEAF = 1e10
# These links change no faster than their input, or than their input times their own size.
_GENTLE_LINKS = {*LOGISTIC_KINDS, LinkKind.SOFTMAX, LinkKind.LOG, LinkKind.LOG1P, LinkKind.SOFTPLUS}
_GENTLE_RESOLUTION, _FINEST_RESOLUTION = 1e-6, 1e-15
_CENTRE_STEPS = 256  # to a scale
_LEAST_SPREAD = 1e-8  # as a share of the centre, below which it may be only rounding
_LEAST_PROBABILITY_SCALE = 2.0**-32  # so that float32 holds the square of any scaled probability


@dataclass(frozen=True)
class LaidOut:
    """An ensemble with its link, as the cubes, the chains and the curves read it.

    Each result is (prediction - centre) / scale, which float32 can hold without losing digits.
    """

    trees: JoinedTrees
    model: WholeModel
    centres: Floats
    scales: Floats
    registers: Indices  # by output, where the prediction is before any loss


class Predictor:
    """Predicts from the same ordered trees that give the values. Threads may share a Predictor."""

    def __init__(self, ensemble: Ensemble, forests: Sequence[OrderedForest] | None = None) -> None:
        """Pass the members' ``forests`` if they have been ordered for every output already."""
        self.ensemble, request = ensemble, Request(np.arange(ensemble.n_forest_outputs))
        self._forests = forests or [OrderedForest(m.forest, request) for m in ensemble.members]

    def prepare(self) -> None:
        """Lays out what the first rows will need."""
        for forest in self._forests:
            _ = forest.prediction

    def predict(self, table: Table, transform: OutputTransform, runtime: Runtime) -> Floats:
        """Returns every output, as (rows, outputs) on the host."""
        ensemble, quiet = self.ensemble, replace(runtime, advance=None)
        found = np.empty((table.n_rows, ensemble.n_outputs))
        step = min(ensemble.slab_rows(table), 1 + _SLAB_CELLS // ensemble.n_forest_outputs)
        with table.device():
            for rows, slab in table.slabs(step):
                raw = self.raw(encode_for(runtime, ensemble, slab), quiet)
                found[rows] = transform.points(raw).prediction
                runtime.report(slab.n_rows)
        return found

    def raw(self, by_member: Iterable[EncodedRows], runtime: Runtime) -> list[Floats]:
        """Returns each term's raw outputs."""
        members, raw = zip(self._forests, by_member, strict=True), []
        for term in self.ensemble.terms:
            total = sum(_predict(*next(members), runtime) for _ in term.members)
            raw.append(outputs := np.asarray(total)[:, term.outputs.start : term.outputs.stop])
            for exact in _exact_outputs(term):
                outputs[np.abs(outputs - exact) < ROUNDED_ZERO] = exact
        return raw

    def raw_of_used(self, values: Any) -> list[Floats]:
        """Returns each term's raw outputs on the CPU, for rows that ``used_values`` has given."""
        rows = [ArrayRows(values[:, run], np, values.dtype) for run in self.ensemble.used_runs]
        return self.raw(rows, on_the_cpu())

    def why_leaves_are_too_large(self, usual: list[Floats]) -> str:
        """Returns the reason why ``lay_out`` would lose too many digits, or "" if it would not.

        ``usual`` has each term's typical raw outputs, with which the largest leaf is compared.
        """
        for term, raw in zip(self.ensemble.terms, usual, strict=True):
            largest = max(member.forest.largest_leaf for member in term.members)
            size = 1 if term.link.stages else max(1, float(np.median(np.abs(raw))))
            if largest > _HUGE_LEAF * size:
                return f"the model has a leaf of {largest:.1g}, which would swamp its others"
        return ""

    def resolutions(self, usual: list[Floats]) -> Floats:
        """Returns the error that each register of ``lay_out`` may have before its link."""
        found = []
        for term, raw in zip(self.ensemble.terms, usual, strict=True):
            finest = _FINEST_RESOLUTION * (float(np.median(np.abs(raw))) or abs(term.weight))
            gentle = _GENTLE_RESOLUTION * abs(term.weight) / self._steepness(term, raw)
            found += [gentle or finest] * len(term.outputs)
        return np.pad(found, (0, self._n_registers - len(found)))

    def _steepness(self, term: Term, usual: Floats) -> float:
        """Returns how much the links may magnify an error in a term, or infinity if not known."""
        link, combiner = term.link, self.ensemble.combiner
        if combiner is None:
            return _steepness_of(link)
        if not link.stages:
            return _steepness_of(combiner.link)
        largest = np.abs(trace(link.stages, usual / term.weight)[-1]).max(initial=1)
        gain = largest * np.abs(combiner.coefficients[term.outputs]).sum(axis=0).max()
        after = _steepness_of(combiner.link) if combiner.link.stages else 1
        return _steepness_of(link) * max(1, float(gain)) * after

    def lay_out(self, transform: OutputTransform, outputs: Indices, usual: list[Floats]) -> LaidOut:
        """Returns the model whose results are those ``outputs``, or the loss. ``usual`` has each
        term's raw outputs for some rows."""
        link, first = LinkSteps(), 0
        homes = np.full(self.ensemble.n_forest_outputs, -1)
        for term, route, raw in zip(self.ensemble.terms, transform.routes, usual, strict=True):
            registers = range(first, first := first + len(term.outputs))
            for register in registers:
                for exact in _exact_outputs(term):
                    # The cubes and curves add up more terms than a prediction, and so round more.
                    link.add(Opcode.SNAP, register, exact, 100 * ROUNDED_ZERO)
            link.add_stages(route.stages, registers, raw, term.reach[:, term.outputs])
            for output, register in zip(term.outputs, registers, strict=True):
                if homes[output] < 0:
                    homes[output] = register
                else:
                    link.add(Opcode.ADD, homes[output], 1, other=register)
        if transform.combiner is not None:
            homes = self._combine(link, transform, homes, usual)

        prediction = np.nan_to_num(
            transform.points(usual).prediction[:, outputs], posinf=0, neginf=0
        )
        results, low, high = homes[outputs], prediction.min(axis=0), prediction.max(axis=0)
        # An output that comes near zero is not centred, so that its small values keep their digits.
        centres = np.where(high - low < abs(high + low) / 4, (high + low) / 2, 0)
        spreads = np.maximum(high - centres, centres - low)
        # Rows with a single prediction, such as a background of one row, do not show the units.
        is_flat = spreads <= _LEAST_SPREAD * abs(centres)
        if is_flat.any() and not self.ensemble.gives_probabilities:
            spreads = np.where(is_flat, self._effect_of_a_tree(transform, usual)[outputs], spreads)
        scales = np.ldexp(1.0, np.frexp(spreads)[1])
        # NumPy's last digits differ between machines, and must not reach the results this way.
        centres = np.rint(_CENTRE_STEPS * centres / scales) * (scales / _CENTRE_STEPS)
        if self.ensemble.gives_probabilities:
            scales = scales.clip(_LEAST_PROBABILITY_SCALE)
        if transform.loss is not None:
            link.add(Opcode.PICK, results[0])
            for opcode, a, b in transform.loss.steps:
                link.add(opcode, results[0], a, b)
            centres, scales = np.zeros(1), transform.loss.scale(scales)
        for register, centre, scale in zip(results, centres, scales, strict=True):
            link.add(Opcode.AFFINE, register, 1 / scale, -centre / scale)
        trees = self._joined_trees
        return LaidOut(trees, trees.with_link(link, results.tolist()), centres, scales, homes)

    def _effect_of_a_tree(self, transform: OutputTransform, usual: list[Floats]) -> Floats:
        """Returns how far the mean range of a tree's leaves moves each output of a usual row."""
        pairs = []
        for term, raw in zip(self.ensemble.terms, usual, strict=True):
            n_trees = max(1, sum(member.forest.n_trees for member in term.members))
            step = np.ptp(term.reach[:, term.outputs], axis=0) / n_trees
            pairs.append(np.stack([raw[0], raw[0] + step]))
        with np.errstate(all="ignore"):
            return np.nan_to_num(np.ptp(transform.points(pairs).prediction, axis=0), posinf=0)

    def _combine(
        self, link: LinkSteps, transform: OutputTransform, homes: Indices, usual: list[Floats]
    ) -> Indices:
        """Adds the combiner's steps. ``homes`` has the register of each column of the terms' sum,
        or -1 if no term adds to it. Returns the register of each output."""
        combiner, raw = transform.combiner, transform.with_final_stages(())
        assert combiner is not None
        matrix = np.zeros((transform.n_outputs, self._n_registers))
        matrix[:, homes[homes >= 0]] = combiner.coefficients[homes >= 0].T
        registers = link.add_linear_map(matrix, combiner.intercept)
        if stages := combiner.link.stages:
            # Only a link of one output needs the reach, and every term then has one output too.
            ends = [
                trace(route.stages, term.reach[:, term.outputs])[-1]
                @ combiner.coefficients[term.outputs]
                for term, route in zip(self.ensemble.terms, transform.routes, strict=True)
            ]
            reach = np.sort(ends, axis=1).sum(axis=0) + combiner.intercept
            link.add_stages(stages, registers, raw.points(usual).prediction, reach)
        return np.array(registers)

    @property
    def _n_registers(self) -> int:
        """One for each output of each term, and at least one for each of a combiner's outputs."""
        return max(sum(len(term.outputs) for term in self.ensemble.terms), self.ensemble.n_outputs)

    @cached_property
    def _joined_trees(self) -> JoinedTrees:
        ensemble, additions, bases = self.ensemble, list[Addition](), list[float]()
        for term in ensemble.terms:
            register_of = np.arange(ensemble.n_forest_outputs) + len(bases) - term.outputs.start
            members = range(len(additions), len(additions) + len(term.members))
            for m in members:
                splits, first = self._forests[m].splits(), ensemble.used_runs[m].start
                additions.append(Addition(splits, register_of, first, ensemble.places_of(m)))
            bases.extend(np.sum([self._forests[m].centre for m in members], 0)[term.outputs])
        return JoinedTrees(additions, np.pad(bases, (0, self._n_registers - len(bases))))


def encode_for(runtime: Runtime, ensemble: Ensemble, slab: Table) -> Iterator[EncodedRows]:
    """Yields each member's rows, where the engine can read them."""
    stays = slab.xp is not np and ensemble.reads_gpu_memory and runtime.engine.reads_gpu_memory
    return ensemble.encode(slab if stays else slab.on_host(), runtime.most_rows)


def side_by_side(ensemble: Ensemble, by_member: list[EncodedRows], *more: Any) -> EncodedRows:
    """Returns the rows as a whole model reads them, followed by any ``more`` columns."""
    if len(by_member) == 1 and not more:
        return by_member[0]
    members, xp = zip(by_member, ensemble.members, strict=True), by_member[0].xp
    joined = xp.hstack(
        [*(rows.used_values(member.used) for rows, member in members), *map(xp.asarray, more)]
    )
    return ArrayRows(joined, xp, joined.dtype)


def _steepness_of(link: Link) -> float:
    return max(1, abs(link.slope)) if link.kind in _GENTLE_LINKS else math.inf


def _exact_outputs(term: Term) -> tuple[float, ...]:
    """Returns the outputs to snap to, which are a forest's probabilities of 0 and 1.

    A logarithm would magnify a rounding error in those.
    """
    are_shares = all(member.forest.link == PROBABILITY for member in term.members)
    return (0, term.weight) if are_shares else ()


def _predict(ordered: OrderedForest, rows: EncodedRows, runtime: Runtime) -> Floats:
    if (forest := ordered.forest).largest_leaf > _HUGE_LEAF:
        used = forest.used_features
        return predict_raw(forest, to_host(rows.used_values(used)), used)
    program, centre = ordered.prediction, ordered.centre
    if program is None:
        rows.read(0, rows.n_rows)  # Bad input is still an error.
        return np.tile(centre, (rows.n_rows, 1))
    parts = rows.xp.empty((rows.n_rows, program.columns.count))
    runtime.engine.fill(parts, program, rows, runtime)
    parts = (parts if rows.xp is np else parts.get()).reshape(rows.n_rows, len(centre), -1)
    return sum((parts[..., part] for part in range(parts.shape[2])), centre)
