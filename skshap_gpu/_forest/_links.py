"""Links: what a model does to its raw output to make a prediction.

A link is a list of stages. Each maps arrays of (..., outputs), and has slopes between two points.
Those are exact for that pair: times the difference in a stage's inputs, they give the difference in
its outputs. So they multiply along a link, as derivatives do.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy

from skshap_gpu._common import Floats

_LOST_IN_ROUNDING = 2.0**-32  # a difference this much smaller than the values keeps 6 digits


class Slopes(NamedTuple):
    """The slope of output t to input k is ``own[k]`` if t is k, and otherwise ``by_output[t] *
    by_input[k]``. Those are None if the outputs do not mix. All three broadcast."""

    own: Floats
    by_output: Floats | None = None
    by_input: Floats | None = None

    def after(self, first: Slopes) -> Slopes:
        """Returns the slopes through ``first`` and then these, of which only one may mix."""
        own = self.own * first.own
        if self.by_input is not None:
            return Slopes(own, self.by_output, self.by_input * first.own)
        by_output = None if first.by_output is None else self.own * first.by_output
        return Slopes(own, by_output, first.by_input)


class Stage(ABC):
    kind: ClassVar[str]  # its name in a pickle

    @abstractmethod
    def __call__(self, x: Floats) -> Floats: ...

    @abstractmethod
    def between(self, a: Floats, b: Floats, at_a: Floats, at_b: Floats) -> Slopes:
        """``at_a`` and ``at_b`` are the stage's outputs. The two sides broadcast."""


class Curve(Stage):
    """Treats each output alone."""

    @abstractmethod
    def chord(self, a: Floats, b: Floats, at_a: Floats, at_b: Floats) -> Floats:
        """Returns the slope between two points, or the derivative where they are equal."""

    def of_output(self, output: int) -> Curve:
        """Returns the curve for arrays that hold that output alone."""
        return self

    def between(self, a: Floats, b: Floats, at_a: Floats, at_b: Floats) -> Slopes:
        return Slopes(self.chord(a, b, at_a, at_b))


class MeasuredCurve(Curve):
    """A curve whose chords have no formula, and come from the difference of its values."""

    @abstractmethod
    def short_chord(self, a: Floats, b: Floats) -> Floats:
        """Returns the chord where that difference would be lost in rounding."""

    def chord(self, a: Floats, b: Floats, at_a: Floats, at_b: Floats) -> Floats:
        chord = at_a - at_b
        is_tie = np.abs(chord) <= _LOST_IN_ROUNDING * np.abs(at_a)
        chord /= a - b
        if is_tie.any():
            at = np.unravel_index(np.flatnonzero(is_tie) // chord.shape[-1], chord.shape[:-1])
            ends = (np.broadcast_to(end, chord.shape)[at] for end in (a, b))
            chord[at] = np.where(is_tie[at], self.short_chord(*ends), chord[at])
        return chord


@dataclass(frozen=True, eq=False)
class Affine(Curve):
    kind = "affine"
    scale: Any  # a number, or one for each output
    shift: Any = 0.0

    def __call__(self, x: Floats) -> Floats:
        return self.scale * x + self.shift

    def chord(self, a: Floats, b: Floats, at_a: Floats, at_b: Floats) -> Floats:
        return np.asarray(self.scale, np.float64)

    def of_output(self, output: int) -> Affine:
        return Affine(*(p[output] if np.ndim(p) else p for p in (self.scale, self.shift)))


@dataclass(frozen=True)
class Named(Curve):
    kind = "named"
    name: str

    def __post_init__(self) -> None:
        if self.name not in _FUNCTIONS:
            raise ValueError(f"There is no curve named {self.name!r}.")

    def __call__(self, x: Floats) -> Floats:
        return _FUNCTIONS[self.name][0](x)

    def chord(self, a: Floats, b: Floats, at_a: Floats, at_b: Floats) -> Floats:
        return _FUNCTIONS[self.name][1](a, b)


def _expit(x: Floats) -> Floats:
    return scipy.special.expit(x)  # which SciPy imports only now


# A difference of two values would lose its digits where they are large or close. These formulas for
# a curve's chord subtract only its inputs, and change little if that difference is off.


def _over_its_limit(function: Callable[[Floats], Floats], x: Floats) -> Floats:
    """Returns function(x) / x, for a function such as expm1 that is x near zero."""
    return np.divide(function(x), x, out=np.ones_like(x), where=x != 0)


def _exp_chord(a: Floats, b: Floats) -> Floats:
    return np.maximum(np.exp(a), np.exp(b)) * _over_its_limit(np.expm1, -np.abs(a - b))


def _expit_chord(a: Floats, b: Floats) -> Floats:
    at_ends = np.maximum(_expit(a), _expit(b)) * np.maximum(_expit(-a), _expit(-b))
    return at_ends * _over_its_limit(np.expm1, -np.abs(a - b))


def log_chord(a: Floats, b: Floats) -> Floats:
    low = np.minimum(a, b)
    return _over_its_limit(np.log1p, np.abs(a - b) / low) / low


def softplus_chord(a: Floats, b: Floats) -> Floats:
    gap, slope = np.abs(a - b), np.minimum(_expit(a), _expit(b))
    near = np.minimum(gap, 1)
    rise = _over_its_limit(np.expm1, near) * slope
    from_values = (np.logaddexp(0, a) - np.logaddexp(0, b)) / (a - b)
    return np.where(gap > 1, from_values, rise * _over_its_limit(np.log1p, rise * near))


def _signed_square_chord(a: Floats, b: Floats) -> Floats:
    size = np.abs(a) + np.abs(b)
    return np.where(a * b >= 0, size, (a * a + b * b) / size)


# Each with its chord.
_FUNCTIONS: dict[str, tuple[Callable[[Floats], Floats], Callable[[Floats, Floats], Floats]]] = {
    "exp": (np.exp, _exp_chord),
    "expit": (_expit, _expit_chord),
    "log": (np.log, log_chord),
    "logit": (
        lambda x: scipy.special.logit(x),
        lambda a, b: log_chord(a, b) + log_chord(1 - a, 1 - b),
    ),
    "softplus": (lambda x: np.logaddexp(0, x), softplus_chord),
    "signed square": (lambda x: x * np.abs(x), _signed_square_chord),
}
EXP, EXPIT, LOG, LOGIT, SOFTPLUS, SIGNED_SQUARE = map(Named, _FUNCTIONS)


@dataclass(frozen=True, eq=False)
class Clip(MeasuredCurve):
    kind = "clip"
    low: float
    high: float

    def __call__(self, x: Floats) -> Floats:
        return np.clip(x, self.low, self.high)

    def short_chord(self, a: Floats, b: Floats) -> Floats:
        return np.where(a == b, (self.low < a) & (a < self.high), (self(a) - self(b)) / (a - b))


@dataclass(frozen=True, eq=False)
class Polyline(MeasuredCurve):
    """Straight between its corners, and flat outside them."""

    kind = "polyline"
    corners: tuple[tuple[Floats, Floats], ...]  # by output

    def __call__(self, x: Floats) -> Floats:
        return np.stack(
            [np.interp(x[..., k], *corners) for k, corners in enumerate(self.corners)], -1
        )

    def short_chord(self, a: Floats, b: Floats) -> Floats:
        # At a corner the flatter side counts, so that rounding does not decide on a steep one.
        x, found = (a + b) / 2, []
        for output, (xs, ys) in enumerate(self.corners):
            slopes = np.pad(np.diff(ys) / np.diff(xs), 1)
            sides = [x[..., output] + step * (1 + abs(x[..., output])) for step in (-1e-12, 1e-12)]
            found.append(slopes[xs.searchsorted(sides)].min(axis=0))
        return np.stack(found, -1)

    def of_output(self, output: int) -> Polyline:
        return replace(self, corners=self.corners[output : output + 1])


@dataclass(frozen=True, eq=False)
class Inverse(MeasuredCurve):
    """Of a fitted transformer of one target."""

    kind = "inverse"
    transformer: Any

    def __call__(self, x: Floats) -> Floats:
        column = x.reshape(-1, 1).copy()  # it may write to its input
        return np.asarray(self.transformer.inverse_transform(column), np.float64).reshape(x.shape)

    def short_chord(self, a: Floats, b: Floats) -> Floats:
        """Takes two wider chords, whose differences keep their digits, and extrapolates."""
        middle, half = (a + b) / 2, np.abs(a - b) / 2

        def widened(reach: Floats) -> Floats:
            return (self(middle + reach) - self(middle - reach)) / (2 * reach)

        reach, scale = 1e-5 * np.maximum(np.abs(middle), 1e-2), np.maximum(np.abs(middle), 1.0)
        with suppress(ValueError):  # it need not take what is so far away
            needed = _LOST_IN_ROUNDING * np.abs(self(middle) / widened(scale))
            reach = np.where(needed < scale, np.maximum(reach, needed), reach)
        near, far = widened(reach := np.maximum(reach, half)), widened(2 * reach)
        return np.nan_to_num(near + (near - far) / 3 * (1 - (half / reach) ** 2))


@dataclass(frozen=True)
class LogSoftmax(Stage):
    kind = "log softmax"

    def __call__(self, x: Floats) -> Floats:
        return scipy.special.log_softmax(x, axis=-1)

    def between(self, a: Floats, b: Floats, at_a: Floats, at_b: Floats) -> Slopes:
        # The probabilities' differences sum to zero. So the normalizer's difference is the mean
        # of the inputs' differences, each weighted by the chord of exp.
        shares = _exp_chord(at_a, at_b)
        shares /= shares.sum(axis=-1, keepdims=True)
        return Slopes(_sums_of_others(shares), np.ones(1), -shares)


@dataclass(frozen=True, eq=False)
class Normalize(Stage):
    """Divides by the sum. Outputs that are all zero get equal shares, unless they stay zero."""

    kind = "normalize"
    keeps_zeros: bool = False

    def __call__(self, x: Floats) -> Floats:
        total = x.sum(axis=-1, keepdims=True)
        return np.where(total > 0, x / total, (not self.keeps_zeros) / x.shape[-1])

    def between(self, a: Floats, b: Floats, at_a: Floats, at_b: Floats) -> Slopes:
        # The quotient rule, with the means of the two ends for the sum and for the shares.
        total = (a.sum(axis=-1, keepdims=True) + b.sum(axis=-1, keepdims=True)) / 2
        scale, shares = np.where(total > 0, 1 / total, 0), (at_a + at_b) / 2
        # This is 1 less each share. An end that stays zero has no shares to make up its half.
        rest = _sums_of_others(shares) + np.round(2 - 2 * shares.sum(axis=-1, keepdims=True)) / 2
        return Slopes(scale * rest, shares, -scale)


def _sums_of_others(x: Floats) -> Floats:
    """Adds up all outputs but each. Subtracting one that is far ahead from the total would not."""
    sums = np.zeros_like(x)
    np.cumsum(x[..., :-1], axis=-1, out=sums[..., 1:])
    sums[..., :-1] += np.cumsum(x[..., :0:-1], axis=-1)[..., ::-1]
    return sums


STAGE_KINDS: dict[str, Any] = {
    stage.kind: stage for stage in (Affine, Named, Clip, Polyline, Inverse, LogSoftmax, Normalize)
}
Stages = tuple[Stage, ...]
SOFTMAX: Stages = (LogSoftmax(), EXP)


def trace(stages: Stages, x: Floats) -> list[Floats]:
    """Returns the input, and then what each stage makes of it."""
    points = [x]
    with np.errstate(all="ignore"):
        for stage in stages:
            points.append(stage(points[-1]))
    return points


class LinkKind(Enum):
    """The links that the code tells apart. Each value is the name that messages and pickles use.

    The values are part of the pickle format, so they must not change.
    """

    IDENTITY = "identity"
    PROBABILITY = "probability"  # the raw output is a probability, as in a classification forest
    LOGISTIC = "logistic"
    LOGISTIC_PER_CLASS = "logistic per class"
    LOGISTIC_PER_TARGET = "logistic per target"
    SOFTMAX = "softmax"
    LOG = "log"
    LOG1P = "log1p"
    SOFTPLUS = "softplus"
    SQUARE_ROOT = "square root"

    # These links have no stages, so only the raw output of such a model can be explained.
    ANOMALY_SCORE = "anomaly score"
    EXPECTILE_GAPS = "expectile gaps"
    HINGE = "hinge"
    MEAN_AND_LOG_DEVIATION = "mean and log deviation"

    # Any other link, such as one that a wrapper adds. See ``Link.other``.
    OTHER = "other"


LOGISTIC_KINDS = (LinkKind.LOGISTIC, LinkKind.LOGISTIC_PER_CLASS, LinkKind.LOGISTIC_PER_TARGET)
_KIND_BY_NAME = {kind.value: kind for kind in LinkKind if kind is not LinkKind.OTHER}
_TO_PROBABILITY: dict[LinkKind, Stages] = {
    LinkKind.PROBABILITY: (),
    LinkKind.SOFTMAX: SOFTMAX,
    **dict.fromkeys(LOGISTIC_KINDS, (EXPIT,)),
}
_STAGES: dict[LinkKind, Stages] = {
    **_TO_PROBABILITY,
    LinkKind.IDENTITY: (),
    LinkKind.LOG: (EXP,),
    LinkKind.LOG1P: (EXP, Affine(1.0, -1.0)),
    LinkKind.SOFTPLUS: (SOFTPLUS,),
    LinkKind.SQUARE_ROOT: (SIGNED_SQUARE,),
}


@dataclass(frozen=True)
class Link:
    """The function that turns a model's raw output into its prediction.

    The stages of a library's link follow from its ``kind``. A link that a wrapper adds, such as a
    calibrator, is of the kind ``OTHER`` and carries its stages. Comparing two links ignores those
    stages, so two calibrators with the same description are equal.
    """

    kind: LinkKind
    slope: float = 1.0  # the raw output is multiplied by this before the kind's stages
    # The remaining fields are for the kind OTHER.
    own_stages: Stages | None = field(default=None, compare=False)
    ends_in_probability: bool = field(default=False, compare=False)
    description: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.slope, int | float) or not math.isfinite(self.slope):
            raise ValueError("The model's link is not valid: its slope is not a finite number.")
        if isinstance(name := self.kind, str):  # the reader of pickles passes a name
            vars(self).update(vars(Link.from_name(name, self.slope, *self._stage_fields)))

    @property
    def _stage_fields(self) -> tuple[Stages | None, bool]:
        return self.own_stages, self.ends_in_probability

    @classmethod
    def other(
        cls, description: str, stages: Stages | None = None, ends_in_probability: bool = False
    ) -> Link:
        """Returns a link of no listed kind. Without ``stages``, it can only be named."""
        return cls(LinkKind.OTHER, 1.0, stages, ends_in_probability, description)

    @classmethod
    def from_name(
        cls, name: str, slope: float, stages: Stages | None, ends_in_probability: bool
    ) -> Link:
        """Returns the link that a pickle stores under this ``name``."""
        if (kind := _KIND_BY_NAME.get(name)) is None:
            return cls(LinkKind.OTHER, slope, stages, ends_in_probability, name)
        return cls(kind, slope, stages, ends_in_probability)

    @property
    def name(self) -> str:
        """The link's name in messages and pickles. To tell links apart, compare ``kind``."""
        return self.description if self.kind is LinkKind.OTHER else self.kind.value

    @property
    def stages(self) -> Stages | None:
        """The link's stages, or None if SHAP values cannot be carried through the link."""
        if (stages := _STAGES.get(self.kind)) is None:
            return self.own_stages
        return stages if self.slope == 1 else (Affine(self.slope), *stages)

    @property
    def gives_probabilities(self) -> bool:
        return self.kind in _TO_PROBABILITY or self.ends_in_probability


IDENTITY = Link(LinkKind.IDENTITY)
PROBABILITY = Link(LinkKind.PROBABILITY)


def logistic(slope: float = 1.0) -> Link:
    return Link(LinkKind.LOGISTIC, slope)
