"""Links: the functions that turn a model's raw output into its prediction.

A link is a sequence of stages, and each stage maps arrays of the shape (..., outputs). A stage also
gives its slopes between two points. The slopes are exact for that pair of points: multiplied by the
difference of the inputs, they give the difference of the outputs. So the slopes of successive
stages multiply, as derivatives do in the chain rule.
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

# A difference that is this much smaller than the two values keeps only about six digits.
_LOST_IN_ROUNDING = 2.0**-32


class Slopes(NamedTuple):
    """A stage's slopes between two points: a matrix with a diagonal and a product for the rest.

    The slope of output t with respect to input k is ``diagonal[k]`` if t equals k, and otherwise
    ``by_output[t] * by_input[k]``. Those two factors are None if each output depends on its own
    input alone. All three arrays broadcast against each other.
    """

    diagonal: Floats
    by_output: Floats | None = None
    by_input: Floats | None = None

    def after(self, first: Slopes) -> Slopes:
        """Returns the slopes of ``first`` and then ``self``, of which only one may mix outputs."""
        diagonal = self.diagonal * first.diagonal
        if self.by_input is not None:
            return Slopes(diagonal, self.by_output, self.by_input * first.diagonal)
        by_output = None if first.by_output is None else self.diagonal * first.by_output
        return Slopes(diagonal, by_output, first.by_input)


class Stage(ABC):
    """One step of a link: a function of the outputs, with its slopes between two points."""

    kind: ClassVar[str]  # the name of the stage's class in a pickle

    @abstractmethod
    def __call__(self, x: Floats) -> Floats: ...

    @abstractmethod
    def between(self, a: Floats, b: Floats, at_a: Floats, at_b: Floats) -> Slopes:
        """Returns the slopes between the inputs ``a`` and ``b``, which broadcast.

        ``at_a`` and ``at_b`` are the stage's outputs for those inputs.
        """


class Curve(Stage):
    """A stage that transforms each output separately from the others."""

    @abstractmethod
    def chord(self, a: Floats, b: Floats, at_a: Floats, at_b: Floats) -> Floats:
        """Returns the slope between two points, or the derivative where they are equal."""

    def of_output(self, output: int) -> Curve:
        """Returns the curve to apply to an array that holds only the given output."""
        return self

    def between(self, a: Floats, b: Floats, at_a: Floats, at_b: Floats) -> Slopes:
        return Slopes(self.chord(a, b, at_a, at_b))


class MeasuredCurve(Curve):
    """A curve with no formula for its chords, which are computed from differences of its values."""

    @abstractmethod
    def short_chord(self, a: Floats, b: Floats) -> Floats:
        """Returns the chord between points whose values are too close to be subtracted."""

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
    """The curve ``scale * x + shift``."""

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
    """A standard function, such as exp or logit, whose chord has an exact formula."""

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
    # SciPy imports this slow submodule only on first use
    return scipy.special.expit(x)


# Subtracting two values of a curve loses digits if the values are large or close together. The
# formulas below subtract only the curve's inputs, and are insensitive to errors in that difference.


def _divided_by_x(function: Callable[[Floats], Floats], x: Floats) -> Floats:
    """Returns function(x) / x, and 1 at zero, for a function such as expm1 that is x near zero."""
    return np.divide(function(x), x, out=np.ones_like(x), where=x != 0)


def _exp_chord(a: Floats, b: Floats) -> Floats:
    return np.maximum(np.exp(a), np.exp(b)) * _divided_by_x(np.expm1, -np.abs(a - b))


def _expit_chord(a: Floats, b: Floats) -> Floats:
    at_ends = np.maximum(_expit(a), _expit(b)) * np.maximum(_expit(-a), _expit(-b))
    return at_ends * _divided_by_x(np.expm1, -np.abs(a - b))


def log_chord(a: Floats, b: Floats) -> Floats:
    low = np.minimum(a, b)
    return _divided_by_x(np.log1p, np.abs(a - b) / low) / low


def softplus_chord(a: Floats, b: Floats) -> Floats:
    gap, slope = np.abs(a - b), np.minimum(_expit(a), _expit(b))
    near = np.minimum(gap, 1)
    rise = _divided_by_x(np.expm1, near) * slope
    from_values = (np.logaddexp(0, a) - np.logaddexp(0, b)) / (a - b)
    return np.where(gap > 1, from_values, rise * _divided_by_x(np.log1p, rise * near))


def _signed_square_chord(a: Floats, b: Floats) -> Floats:
    size = np.abs(a) + np.abs(b)
    return np.where(a * b >= 0, size, (a * a + b * b) / size)


# The function and the chord of each named curve. Pickles hold these names.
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
    """The curve that limits values to the range from ``low`` to ``high``."""

    kind = "clip"
    low: float
    high: float

    def __call__(self, x: Floats) -> Floats:
        return np.clip(x, self.low, self.high)

    def short_chord(self, a: Floats, b: Floats) -> Floats:
        return np.where(a == b, (self.low < a) & (a < self.high), (self(a) - self(b)) / (a - b))


@dataclass(frozen=True, eq=False)
class Polyline(MeasuredCurve):
    """A curve that is straight between its corners and flat beyond them, as isotonic ones are."""

    kind = "polyline"
    corners: tuple[tuple[Floats, Floats], ...]  # the corners' x and y, for each output

    def __call__(self, x: Floats) -> Floats:
        return np.stack(
            [np.interp(x[..., k], *corners) for k, corners in enumerate(self.corners)], -1
        )

    def short_chord(self, a: Floats, b: Floats) -> Floats:
        # At a corner the flatter side is taken, so that rounding cannot select a very steep slope.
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
    """The ``inverse_transform`` of a fitted transformer of one target, as a curve."""

    kind = "inverse"
    transformer: Any

    def __call__(self, x: Floats) -> Floats:
        column = x.reshape(-1, 1).copy()  # the transformer may write to its input
        return np.asarray(self.transformer.inverse_transform(column), np.float64).reshape(x.shape)

    def short_chord(self, a: Floats, b: Floats) -> Floats:
        """Extrapolates from two wider chords, whose differences do not lose their digits."""
        middle, half = (a + b) / 2, np.abs(a - b) / 2

        def widened(reach: Floats) -> Floats:
            return (self(middle + reach) - self(middle - reach)) / (2 * reach)

        reach, scale = 1e-5 * np.maximum(np.abs(middle), 1e-2), np.maximum(np.abs(middle), 1.0)
        with suppress(ValueError):  # the transformer may refuse inputs that are so far away
            needed = _LOST_IN_ROUNDING * np.abs(self(middle) / widened(scale))
            reach = np.where(needed < scale, np.maximum(reach, needed), reach)
        near, far = widened(reach := np.maximum(reach, half)), widened(2 * reach)
        return np.nan_to_num(near + (near - far) / 3 * (1 - (half / reach) ** 2))


@dataclass(frozen=True)
class LogSoftmax(Stage):
    """The logarithm of the softmax. Followed by ``EXP``, this stage gives the softmax itself."""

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
    """Divides the outputs by their sum.

    Outputs that are all zero get equal shares, or stay zero with ``keeps_zeros``.
    """

    kind = "normalize"
    keeps_zeros: bool = False

    def __call__(self, x: Floats) -> Floats:
        total = x.sum(axis=-1, keepdims=True)
        return np.where(total > 0, x / total, (not self.keeps_zeros) / x.shape[-1])

    def between(self, a: Floats, b: Floats, at_a: Floats, at_b: Floats) -> Slopes:
        # This is the quotient rule, with the sum and the shares each averaged over the two points.
        total = (a.sum(axis=-1, keepdims=True) + b.sum(axis=-1, keepdims=True)) / 2
        scale, shares = np.where(total > 0, 1 / total, 0), (at_a + at_b) / 2
        # ``rest`` is 1 minus each share. If one point's outputs stay zero, the mean shares add up
        # to only a half, and the second term makes up the missing half.
        rest = _sums_of_others(shares) + np.round(2 - 2 * shares.sum(axis=-1, keepdims=True)) / 2
        return Slopes(scale * rest, shares, -scale)


def _sums_of_others(x: Floats) -> Floats:
    """Returns, for each output, the sum of all the other outputs.

    Subtracting each output from the total would lose digits where one output dominates.
    """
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
    """Returns the input ``x``, followed by the output of each stage in turn."""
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
    wrapper_stages: Stages | None = field(default=None, compare=False)
    ends_in_probability: bool = field(default=False, compare=False)
    description: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.slope, int | float) or not math.isfinite(self.slope):
            raise ValueError("The model's link is not valid: its slope is not a finite number.")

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
            return self.wrapper_stages
        return stages if self.slope == 1 else (Affine(self.slope), *stages)

    @property
    def gives_probabilities(self) -> bool:
        return self.kind in _TO_PROBABILITY or self.ends_in_probability


IDENTITY = Link(LinkKind.IDENTITY)
PROBABILITY = Link(LinkKind.PROBABILITY)


def logistic(slope: float = 1.0) -> Link:
    return Link(LinkKind.LOGISTIC, slope)
