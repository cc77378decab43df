"""Turns an ensemble's raw outputs into its prediction or its loss, and gives the slopes.

Raw outputs are given for each term, as (rows, the term's outputs), in the units of the term's
leaves.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats
from skshap_gpu._forest._links import (
    EXPIT,
    SOFTMAX,
    SOFTPLUS,
    Affine,
    Curve,
    Link,
    Slopes,
    Stages,
    log_chord,
    softplus_chord,
    trace,
)
from skshap_gpu._layout._link_steps import Opcode
from skshap_gpu._models._ensemble import Combiner, Ensemble

Targets = NDArray[Any] | None  # each row's true label, which only a loss needs

_LEAST_PROBABILITY = float(np.finfo(np.float64).eps)  # as in scikit-learn's log_loss
# Where a forest's leaves add up to exactly zero, rounding may leave this much instead.
ROUNDED_ZERO = 1e-13


@dataclass(frozen=True)
class Route:
    """The stages that one term's raw outputs go through, and the outputs that they add to."""

    stages: Stages
    outputs: range


@dataclass(frozen=True)
class Points:
    """The values of some rows before and after each stage of each route, and their prediction."""

    by_route: list[list[Floats]]
    prediction: Floats

    def __getitem__(self, rows: Any) -> Points:
        return Points(
            [[at[rows] for at in route] for route in self.by_route], self.prediction[rows]
        )


@dataclass(frozen=True)
class OutputTransform:
    """Turns the terms' raw outputs into the prediction, and optionally into a loss."""

    routes: tuple[Route, ...]
    n_outputs: int
    loss: Loss | None = None
    # Takes the sum of the routes to the prediction. Slopes cannot be carried through a combiner.
    combiner: Combiner | None = None

    @classmethod
    def of(cls, ensemble: Ensemble, loss: str | None = None) -> OutputTransform:
        routes = []
        for term in ensemble.terms:
            stages = term.link.stages
            assert stages is not None
            if term.weight != 1:
                stages = (Affine(1 / term.weight), *stages, Affine(term.weight))
            routes.append(Route(stages, term.outputs))
        units = cls(tuple(routes), ensemble.n_outputs, combiner=ensemble.combiner)
        if loss == "log":
            return units._with_log_loss()
        return units if loss is None else replace(units, loss=SquaredError())

    @classmethod
    def raw(cls, ensemble: Ensemble) -> OutputTransform:
        """Returns the transform that stops before the final links."""
        if ensemble.combiner is not None:
            return cls.of(ensemble).with_final_stages(())
        return cls(tuple(Route((), term.outputs) for term in ensemble.terms), ensemble.n_outputs)

    @property
    def final_stages(self) -> Stages | None:
        """The stages that give the prediction, or None if it is a sum of several routes."""
        if self.combiner is not None:
            return self.combiner.link.stages
        return self.routes[0].stages if len(self.routes) == 1 else None

    def with_final_stages(self, stages: Stages) -> OutputTransform:
        if self.combiner is None:
            return replace(self, routes=(replace(self.routes[0], stages=stages),))
        link = Link.other(self.combiner.link.name, stages)
        return replace(self, combiner=replace(self.combiner, link=link))

    def _with_log_loss(self) -> OutputTransform:
        """Returns the transform with the log loss at its end.

        Where possible, the loss takes logits or log probabilities in place of the last stage's
        output, since a probability near 0 or 1 loses digits.
        """
        stages = self.final_stages or ()
        loss: Loss
        if self.n_outputs == 1 and stages[-1:] == (EXPIT,):
            loss = OfLogit()
        elif stages[-2:] == SOFTMAX:
            loss = OfLogProbabilities()
        else:
            return replace(self, loss=OfProbabilities())
        return replace(self.with_final_stages(stages[:-1]), loss=loss)

    @property
    def is_separable(self) -> bool:
        """Whether each raw output's slope depends on no other raw output."""
        if self.loss is not None and (len(self.routes), self.n_outputs) != (1, 1):
            return False
        return all(isinstance(stage, Curve) for route in self.routes for stage in route.stages)

    def alone(self, route: int, output: int) -> OutputTransform:
        """Returns the part of a separable transform that belongs to one raw output.

        ``output`` is a position among the outputs of that route.
        """
        curves = [s.of_output(output) for s in self.routes[route].stages if isinstance(s, Curve)]
        return OutputTransform((Route(tuple(curves), range(1)),), 1, self.loss)

    def points(self, raw: Sequence[Floats]) -> Points:
        traces = [
            trace(route.stages, values) for route, values in zip(self.routes, raw, strict=True)
        ]
        combiner = self.combiner
        width = self.n_outputs if combiner is None else len(combiner.coefficients)
        total = np.zeros((len(raw[0]), width))
        for route, values in zip(self.routes, traces, strict=True):
            total[:, route.outputs.start : route.outputs.stop] += values[-1]
        if combiner is None:
            return Points(traces, total)
        assert combiner.link.stages is not None
        # A matrix product would round a row differently in batches of different sizes.
        with np.errstate(all="ignore"):
            parts = map(np.outer, total.T, combiner.coefficients)
            return Points(traces, trace(combiner.link.stages, sum(parts, combiner.intercept))[-1])

    def slopes(
        self, explained: Points, others: Points, labels: Targets, route: int = 0
    ) -> list[Slopes]:
        """Returns the slopes from the prediction back to one route's raw outputs.

        The result is a chain of ``Slopes``, each of which mixes the outputs at most once. Their
        arrays broadcast to (other rows, explained rows, outputs). The slope of a loss is the sum of
        the slopes that start from each output.
        """
        assert self.combiner is None
        explained, others = explained[None], others[:, None]
        a, b, fed = explained.by_route[route], others.by_route[route], self.routes[route].outputs
        steps = [Slopes(np.ones(1))]
        with np.errstate(all="ignore"):
            if self.loss is not None:
                assert labels is not None
                of_loss = self.loss.slopes(explained.prediction, others.prediction, labels)
                steps = [Slopes(of_loss[..., fed.start : fed.stop])]
            for i, stage in reversed(list(enumerate(self.routes[route].stages))):
                of_stage = stage.between(a[i], b[i], a[i + 1], b[i + 1])
                mixes_again = of_stage.by_input is not None and steps[-1].by_input is not None
                steps.append(of_stage if mixes_again else steps.pop().after(of_stage))
        return steps

    def chords(self, explained: Points, others: Points, labels: Targets) -> Floats:
        """Returns the slopes of a transform of one raw output, as (other rows, explained rows)."""
        (step,) = self.slopes(explained, others, labels)
        shape = len(others.prediction), len(explained.prediction), 1
        return np.broadcast_to(step.diagonal, shape)[..., 0]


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


def check_mixtures(values: Any) -> None:
    """Raises unless the values of a game are finite. They may be on a GPU."""
    if not np.isfinite(values).all():
        raise ValueError(
            "The model's prediction for some row of X, or for a mixture of it and a background "
            "row, is infinite or undefined. Leave out the rows for which predict is not finite, or "
            'use model_output="raw".'
        )


class Loss(ABC):
    """A loss of the prediction against each row's label, with its slopes between two predictions.

    The methods take ``explained`` as (1, rows, outputs) and ``others`` as (background rows, 1,
    outputs).
    """

    # Native code computes the loss from one output, times a scale and plus a shift, as ``pick``
    # says. It then applies these steps, each with its two numbers.
    steps: ClassVar[tuple[tuple[Opcode, float, float], ...]] = ()

    @abstractmethod
    def pick(self, labels: NDArray[Any], n_outputs: int) -> tuple[Any, Any, Any]:
        """Returns the output, scale and shift that ``steps`` start from, for all rows or by row."""

    def scale(self, of_prediction: Floats) -> Floats:
        """Returns the rough size of the loss, given the rough size of the prediction."""
        return np.ones(1)

    @abstractmethod
    def __call__(self, x: Floats, labels: NDArray[Any]) -> Floats:
        """Returns each row's loss, from (rows, outputs)."""

    @abstractmethod
    def slopes(self, explained: Floats, others: Floats, labels: NDArray[Any]) -> Floats:
        """Returns the slopes, as an array that broadcasts to (background rows, rows, outputs)."""

    @abstractmethod
    def base(self, others: Floats, weights: Floats, labels: NDArray[Any]) -> Floats:
        """Returns the background's mean loss under each label.

        Here ``others`` has the shape (background rows, outputs).
        """

    @abstractmethod
    def typical_labels(self, others: Floats) -> NDArray[Any]:
        """Returns a few labels whose slopes combine linearly into the slopes of any label."""


class SquaredError(Loss):
    """The squared difference between a regressor's one output and the label."""

    steps = ((Opcode.SQUARE, 0, 0),)

    def pick(self, labels: NDArray[Any], n_outputs: int) -> tuple[Any, Any, Any]:
        return 0, 1, -labels

    def scale(self, of_prediction: Floats) -> Floats:
        return of_prediction**2

    def __call__(self, x: Floats, labels: NDArray[Any]) -> Floats:
        return (x[:, 0] - labels) ** 2

    def slopes(self, explained: Floats, others: Floats, labels: NDArray[Any]) -> Floats:
        return (explained - labels[:, None]) + (others - labels[:, None])

    def base(self, others: Floats, weights: Floats, labels: NDArray[Any]) -> Floats:
        mean = weights @ others[:, 0]
        return weights @ (others[:, 0] - mean) ** 2 + (labels - mean) ** 2

    def typical_labels(self, others: Floats) -> NDArray[Any]:
        return np.quantile(others, [0, 0.5, 1])


class LogLoss(Loss):
    """Minus the log of the true class's probability. Each label is the position of a class."""

    @abstractmethod
    def by_class(self, x: Floats) -> Floats:
        """Returns each row's loss for every possible class, from (rows, outputs)."""

    def __call__(self, x: Floats, labels: NDArray[Any]) -> Floats:
        return self.by_class(x)[np.arange(len(x)), labels]

    def base(self, others: Floats, weights: Floats, labels: NDArray[Any]) -> Floats:
        return (weights @ self.by_class(others))[labels]

    def typical_labels(self, others: Floats) -> NDArray[Any]:
        return np.arange(max(2, others.shape[-1]))


class OfLogit(LogLoss):
    """The log loss of a binary model's logit, exact even where the probability rounds to 0 or 1."""

    steps = ((Opcode.SOFTPLUS, 0, 0),)

    def pick(self, labels: NDArray[Any], n_outputs: int) -> tuple[Any, Any, Any]:
        return 0, 1 - 2 * labels, 0

    def by_class(self, x: Floats) -> Floats:
        return SOFTPLUS(x * [1, -1])

    def slopes(self, explained: Floats, others: Floats, labels: NDArray[Any]) -> Floats:
        # Handling one label at a time avoids evaluating the costly functions of the background
        # again for each row.
        slopes = np.empty((len(others), len(labels), 1))
        for sign, rows in ((1, labels == 0), (-1, labels != 0)):
            slopes[:, rows] = sign * softplus_chord(sign * explained[:, rows], sign * others)
        return slopes


class OfLogProbabilities(LogLoss):
    """The log loss of a model whose outputs are the logarithms of the classes' probabilities."""

    def pick(self, labels: NDArray[Any], n_outputs: int) -> tuple[Any, Any, Any]:
        return labels, -1, 0

    def by_class(self, x: Floats) -> Floats:
        return -x

    def slopes(self, explained: Floats, others: Floats, labels: NDArray[Any]) -> Floats:
        return -np.eye(explained.shape[-1])[labels][None]


class OfProbabilities(LogLoss):
    """The log loss of probabilities, which are kept above zero as scikit-learn's log_loss does."""

    steps = (
        (Opcode.SNAP, _LEAST_PROBABILITY, ROUNDED_ZERO),
        (Opcode.LOG, 0, 0),
        (Opcode.AFFINE, -1, 0),
    )

    def pick(self, labels: NDArray[Any], n_outputs: int) -> tuple[Any, Any, Any]:
        return (0, 2 * labels - 1, 1 - labels) if n_outputs == 1 else (labels, 1, 0)

    def by_class(self, x: Floats) -> Floats:
        return -np.log(_clipped(_each_class(x)))

    def slopes(self, explained: Floats, others: Floats, labels: NDArray[Any]) -> Floats:
        a = _each_class(explained)[:, np.arange(len(labels)), labels, None]
        b = _each_class(others[:, 0]).take(labels, axis=1)[..., None]
        is_flat = (a < ROUNDED_ZERO) & (b < ROUNDED_ZERO)
        a, b = _clipped(a), _clipped(b)
        slopes = np.where(is_flat, 0, -log_chord(a, b))
        by_class = (
            np.array([[-1.0], [1.0]]) if explained.shape[-1] == 1 else np.eye(explained.shape[-1])
        )
        return slopes * by_class[labels]


def _each_class(shares: Floats) -> Floats:
    return np.concatenate([1 - shares, shares], axis=-1) if shares.shape[-1] == 1 else shares


def _clipped(shares: Floats) -> Floats:
    return np.where(shares < ROUNDED_ZERO, _LEAST_PROBABILITY, shares)
