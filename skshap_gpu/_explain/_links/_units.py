"""The way from an ensemble's raw outputs to the units that are explained, and its slopes.

Raw outputs are given for each term, as (rows, the term's outputs), in the units of its leaves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._explain._links._losses import (
    Loss,
    OfLogit,
    OfLogProbabilities,
    OfProbabilities,
    SquaredError,
)
from skshap_gpu._forest import Floats
from skshap_gpu._forest._stages import EXPIT, SOFTMAX, Affine, Curve, Stages, trace
from skshap_gpu._models._ensemble import Ensemble

Targets = NDArray[Any] | None  # by row, for a loss


@dataclass(frozen=True)
class Route:
    """One term's part of the way."""

    stages: Stages
    outputs: range


@dataclass(frozen=True)
class Points:
    """Some rows, as they are before and after each stage of each route."""

    by_route: list[list[Floats]]
    prediction: Floats

    def __getitem__(self, rows: Any) -> Points:
        return Points([[at[rows] for at in own] for own in self.by_route], self.prediction[rows])


@dataclass(frozen=True)
class Units:
    routes: tuple[Route, ...]
    n_outputs: int
    loss: Loss | None = None

    @classmethod
    def of(cls, ensemble: Ensemble, loss: str | None) -> Units:
        routes = []
        for term in ensemble.terms:
            stages = term.link.stages
            assert stages is not None
            if term.weight != 1:
                stages = (Affine(1 / term.weight), *stages, Affine(term.weight))
            routes.append(Route(stages, term.outputs))
        units = cls(tuple(routes), ensemble.n_outputs)
        if loss == "log":
            return units._with_log_loss()
        return units if loss is None else replace(units, loss=SquaredError())

    def _with_log_loss(self) -> Units:
        """Where it can, the loss takes over before a probability is rounded."""
        (first, *others), stages = self.routes, self.routes[0].stages
        loss: Loss
        if not others and self.n_outputs == 1 and stages[-1:] == (EXPIT,):
            loss = OfLogit()
        elif not others and stages[-2:] == SOFTMAX:
            loss = OfLogProbabilities()
        else:
            return replace(self, loss=OfProbabilities())
        return Units((replace(first, stages=stages[:-1]),), self.n_outputs, loss)

    @property
    def is_separable(self) -> bool:
        """Whether each raw output's slope depends on no other raw output."""
        if self.loss is not None and (len(self.routes), self.n_outputs) != (1, 1):
            return False
        return all(isinstance(stage, Curve) for route in self.routes for stage in route.stages)

    def alone(self, route: int, output: int) -> Units:
        """Of separable units, the part for one raw output. ``output`` counts within the route."""
        curves = [s.of_output(output) for s in self.routes[route].stages if isinstance(s, Curve)]
        return Units((Route(tuple(curves), range(1)),), 1, self.loss)

    def points(self, raw: Sequence[Floats]) -> Points:
        traces = [trace(route.stages, own) for route, own in zip(self.routes, raw, strict=True)]
        prediction = np.zeros((len(raw[0]), self.n_outputs))
        for route, own in zip(self.routes, traces, strict=True):
            prediction[:, route.outputs.start : route.outputs.stop] += own[-1]
        return Points(traces, prediction)

    def slopes(self, own: Points, others: Points, labels: Targets) -> Callable[[int, int], Floats]:
        """Given an output, or 0 for a loss, and a route, the function that this returns gives the
        slopes with respect to that route's raw outputs, as (other rows, own rows, raw outputs)."""
        own, others = own[None], others[:, None]
        with np.errstate(all="ignore"):
            pull_backs = [
                [s.between(a[i], b[i], a[i + 1], b[i + 1]) for i, s in enumerate(route.stages)]
                for route, a, b in zip(self.routes, own.by_route, others.by_route, strict=True)
            ]
            at_end = np.eye(self.n_outputs)[:, None, None]
            if self.loss is not None:
                assert labels is not None
                at_end = self.loss.slopes(own.prediction, others.prediction, labels)[None]

        def pulled_back(output: int, route: int) -> Floats:
            fed = self.routes[route].outputs
            slopes = at_end[output][..., fed.start : fed.stop]
            with np.errstate(all="ignore"):
                for pull_back in reversed(pull_backs[route]):
                    slopes = pull_back(slopes)
            return np.broadcast_to(
                slopes, (len(others.prediction), own.prediction.shape[1], len(fed))
            )

        return pulled_back


def finite(points: Points, rows: str) -> Points:
    check_finite(points.prediction, rows)
    return points


def check_finite(values: Floats, rows: str) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            f"The model's prediction for some {rows} is infinite or undefined, so values cannot "
            "add up to it. Leave out the rows for which predict is not finite, or use "
            'model_output="raw".'
        )
