"""Losses: a last stage, after the link, that depends on each row's label."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._forest import Floats
from skshap_gpu._forest._stages import LOG, SOFTPLUS

_LEAST_PROBABILITY = float(np.finfo(np.float64).eps)  # as in scikit-learn's log_loss
ROUNDED_ZERO = 1e-13  # a forest's sum of leaves may leave this much of an exact zero


class Loss(ABC):
    """Its input is ``own`` as (1, rows, outputs) and ``others`` as (background, 1, outputs)."""

    @abstractmethod
    def __call__(self, x: Floats, labels: NDArray[Any]) -> Floats:
        """Each row's loss, from (rows, outputs)."""

    @abstractmethod
    def slopes(self, own: Floats, others: Floats, labels: NDArray[Any]) -> Floats:
        """(background, rows, outputs), or an array that broadcasts to that."""

    @abstractmethod
    def base(self, others: Floats, weights: Floats, labels: NDArray[Any]) -> Floats:
        """For each label, the background's mean loss. Here ``others`` has no axis for rows."""

    @abstractmethod
    def typical_labels(self, others: Floats) -> NDArray[Any]:
        """The slopes for any label are a combination of those for these."""


class SquaredError(Loss):
    def __call__(self, x: Floats, labels: NDArray[Any]) -> Floats:
        return (x[:, 0] - labels) ** 2

    def slopes(self, own: Floats, others: Floats, labels: NDArray[Any]) -> Floats:
        return (own - labels[:, None]) + (others - labels[:, None])

    def base(self, others: Floats, weights: Floats, labels: NDArray[Any]) -> Floats:
        mean = weights @ others[:, 0]
        return weights @ (others[:, 0] - mean) ** 2 + (labels - mean) ** 2

    def typical_labels(self, others: Floats) -> NDArray[Any]:
        return np.quantile(others, [0, 0.5, 1])


class LogLoss(Loss):
    """Labels are the positions of classes."""

    @abstractmethod
    def by_class(self, x: Floats) -> Floats:
        """The loss if the label were each class, from (rows, outputs)."""

    def __call__(self, x: Floats, labels: NDArray[Any]) -> Floats:
        return self.by_class(x)[np.arange(len(x)), labels]

    def base(self, others: Floats, weights: Floats, labels: NDArray[Any]) -> Floats:
        return (weights @ self.by_class(others))[labels]

    def typical_labels(self, others: Floats) -> NDArray[Any]:
        return np.arange(max(2, others.shape[-1]))


class OfLogit(LogLoss):
    """Stays exact where the probability rounds to 0 or 1."""

    def by_class(self, x: Floats) -> Floats:
        return SOFTPLUS(x * [1, -1])

    def slopes(self, own: Floats, others: Floats, labels: NDArray[Any]) -> Floats:
        sign = (1.0 - 2 * labels)[:, None]
        at_others = self.by_class(others[:, 0]).take(labels, axis=1)[..., None]
        return sign * SOFTPLUS.chord(sign * own, sign * others, SOFTPLUS(sign * own), at_others)


class OfLogProbabilities(LogLoss):
    def by_class(self, x: Floats) -> Floats:
        return -x

    def slopes(self, own: Floats, others: Floats, labels: NDArray[Any]) -> Floats:
        return -np.eye(own.shape[-1])[labels][None]


class OfProbabilities(LogLoss):
    def by_class(self, x: Floats) -> Floats:
        return -np.log(_clipped(_each_class(x)))

    def slopes(self, own: Floats, others: Floats, labels: NDArray[Any]) -> Floats:
        a = _each_class(own)[:, np.arange(len(labels)), labels, None]
        b = _each_class(others[:, 0]).take(labels, axis=1)[..., None]
        is_flat = (a < ROUNDED_ZERO) & (b < ROUNDED_ZERO)
        a, b = _clipped(a), _clipped(b)
        slopes = np.where(is_flat, 0, -LOG.chord(a, b, np.log(a), np.log(b)))
        by_class = np.array([[-1.0], [1.0]]) if own.shape[-1] == 1 else np.eye(own.shape[-1])
        return slopes * by_class[labels]


def _each_class(shares: Floats) -> Floats:
    return np.concatenate([1 - shares, shares], axis=-1) if shares.shape[-1] == 1 else shares


def _clipped(shares: Floats) -> Floats:
    return np.where(shares < ROUNDED_ZERO, _LEAST_PROBABILITY, shares)
