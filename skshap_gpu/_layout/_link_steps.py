"""Turns a link's stages into the steps that csrc/model/link.h takes."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from skshap_gpu._common import Floats
from skshap_gpu._forest._links import (
    EXP,
    EXPIT,
    LOG,
    LOGIT,
    SIGNED_SQUARE,
    SOFTMAX,
    SOFTPLUS,
    Affine,
    Clip,
    Inverse,
    LogSoftmax,
    Named,
    Normalize,
    Polyline,
    Stages,
    trace,
)
from skshap_gpu._machine._native import constant, record

_FIRST_CORNERS, _MOST_CORNERS = 2**11 + 1, 2**20
# A polyline may be off by as much as a small shift of its input would cause. That shift is this
# share of the sum of the usual inputs' spread and the input's distance from their median.
_POLYLINE_ERROR = 1e-7


class Opcode(IntEnum):
    """What a step of a link does in native code. csrc/model/records.h defines each operation."""

    AFFINE = constant("kAffine")
    CLIP = constant("kClip")
    SNAP = constant("kSnap")
    POLYLINE = constant("kPolyline")
    EXP = constant("kExp")
    EXPIT = constant("kExpit")
    LOG = constant("kLog")
    LOGIT = constant("kLogit")
    SOFTPLUS = constant("kSoftplus")
    SQUARE = constant("kSquare")
    SIGNED_SQUARE = constant("kSignedSquare")
    ADD = constant("kAdd")
    LOG_SOFTMAX = constant("kLogSoftmax")
    SOFTMAX = constant("kSoftmax")
    NORMALIZE = constant("kNormalize")
    PICK = constant("kPick")


_OPCODE_OF_CURVE = {
    EXP: Opcode.EXP,
    EXPIT: Opcode.EXPIT,
    LOG: Opcode.LOG,
    LOGIT: Opcode.LOGIT,
    SOFTPLUS: Opcode.SOFTPLUS,
    SIGNED_SQUARE: Opcode.SIGNED_SQUARE,
}


class LinkSteps:
    """Collects the steps of a link, and the corners of its polylines, for native code.

    Native code keeps each raw output in a register, and each step changes one or more registers.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[Any, ...]] = []
        self._corners: list[Floats] = [np.zeros((0, 2))]

    def add(
        self,
        opcode: Opcode,
        target: int,
        a: float = 0,
        b: float = 0,
        count: int = 1,
        other: int = 0,
    ) -> None:
        """Appends a step on the register ``target``. See ``LinkStep`` in csrc/model/records.h."""
        self._steps.append((opcode, target, count, other, a, b))

    def add_linear_map(self, matrix: Floats, shift: Floats) -> list[int]:
        """Appends the steps that give ``matrix @ registers + shift``, and returns its registers.

        Every register costs the methods time, so the map works in place. A triangular matrix can,
        and any matrix that is no taller than it is wide is the product of two, with rows reordered.
        """
        homes, lower, upper = scipy.linalg.lu(matrix, p_indices=True)
        for target, row in enumerate(upper):
            self._add_row(target, row, 0)
        for target in reversed(range(len(lower))):
            self._add_row(target, lower[target], shift[homes == target].item())
        return homes.tolist()

    def _add_row(self, target: int, factors: Floats, shift: float) -> None:
        if (factors[target], shift) != (1, 0):
            self.add(Opcode.AFFINE, target, factors[target], shift)
        for other in np.flatnonzero(factors).tolist():
            if other != target:
                self.add(Opcode.ADD, target, factors[other], other=other)

    def add_stages(
        self, stages: Stages, registers: Sequence[int], usual: Floats, reach: Floats
    ) -> None:
        """Appends the steps that apply ``stages`` to neighbouring ``registers``, in any order.

        ``usual`` has typical inputs, as (rows, registers), and ``reach`` has the lowest and the
        highest possible input. Both serve to tabulate a stage that native code cannot call.
        """
        first = min(registers)
        for place, stage in enumerate(stages):
            if isinstance(stage, LogSoftmax):
                # One step for both stages of a softmax saves half of the exponentials.
                is_softmax = stages[place : place + 2] == SOFTMAX
                opcode = Opcode.SOFTMAX if is_softmax else Opcode.LOG_SOFTMAX
                self.add(opcode, first, count=len(registers))
            elif place and stages[place - 1 : place + 1] == SOFTMAX:
                continue
            elif isinstance(stage, Normalize):
                if_all_zero = (not stage.keeps_zeros) / len(registers)
                self.add(Opcode.NORMALIZE, first, if_all_zero, count=len(registers))
            elif isinstance(stage, Inverse):
                # Only rising curves of one output come before this stage, so bounds stay bounds.
                inputs = (trace(stages[:place], x)[-1][:, 0] for x in (usual, reach))
                self._add_polyline(first, *_tabulated(stage, *inputs))
            else:
                for output, register in enumerate(registers):
                    self._add_curve(stage, output, register)

    def _add_curve(self, curve: object, output: int, register: int) -> None:
        if isinstance(curve, Affine):
            affine = curve.of_output(output)
            self.add(Opcode.AFFINE, register, affine.scale, affine.shift)
        elif isinstance(curve, Clip):
            self.add(Opcode.CLIP, register, curve.low, curve.high)
        elif isinstance(curve, Polyline):
            self._add_polyline(register, *curve.corners[output])
        else:
            assert isinstance(curve, Named)
            self.add(_OPCODE_OF_CURVE[curve], register)

    def _add_polyline(self, register: int, xs: Floats, ys: Floats) -> None:
        self.add(Opcode.POLYLINE, register, count=len(xs), other=sum(map(len, self._corners)))
        self._corners.append(np.column_stack([xs, ys]))

    def steps(self) -> NDArray[Any]:
        return np.array(self._steps, record("LinkStep"))

    def corners(self) -> NDArray[Any]:
        return np.concatenate(self._corners).ravel().view(record("Corner"))


def _tabulated(curve: Inverse, usual: Floats, reach: Floats) -> tuple[Floats, Floats]:
    """Returns the corners of a polyline that follows a user's function, for native code.

    Each segment is halved until the function agrees with the segment at its midpoint. A corner is
    NaN where the function is undefined.
    """
    low, high = np.nan_to_num(np.sort(reach), posinf=1e300, neginf=-1e300)
    centre, spread = np.median(usual), np.std(usual) or min(1.0, high - low)
    margin = 1e-9 * (abs(low) + abs(high)) or 1.0  # rounding can take a sum just past its bounds
    even = np.linspace(-1, 1, _FIRST_CORNERS)
    near = (centre + 8 * spread * even).clip(low, high)
    xs = np.union1d((low + high) / 2 + ((high - low) / 2 + margin) * even, near)
    ys = _values(curve, xs)
    is_open = np.ones(len(xs) - 1, bool)
    with np.errstate(all="ignore"):
        while len(at := np.flatnonzero(is_open)):
            if len(xs) > _MOST_CORNERS:
                raise ValueError(
                    "The inverse of the target's transform is too rough to follow exactly. Let it "
                    'compute in float64, or use model_output="raw".'
                )
            middle, width = (xs[at] + xs[at + 1]) / 2, xs[at + 1] - xs[at]
            found, before, after = _values(curve, middle), ys[at], ys[at + 1]
            shift = _POLYLINE_ERROR * (spread + abs(middle - centre))
            allowed = shift * abs(after - before) / width + 1e-15 * abs(found)
            is_undefined = np.isnan(found) & np.isnan(before) & np.isnan(after)
            is_done = is_undefined | (abs(found - (before + after) / 2) <= allowed)
            is_open[at] = ~is_done & (width > shift + 1e-15 * abs(middle))
            xs, ys = np.insert(xs, at + 1, middle), np.insert(ys, at + 1, found)
            is_open = np.insert(is_open, at + 1, is_open[at])
    return xs, ys


def _values(curve: Inverse, xs: Floats) -> Floats:
    """Returns the curve's values, with NaN where the curve raises or is not finite."""
    try:
        with np.errstate(all="ignore"):
            ys = curve(xs[:, None])[:, 0]
    except ValueError:
        if len(xs) == 1:
            return np.full(1, np.nan)
        return np.concatenate([_values(curve, half) for half in np.array_split(xs, 2)])
    return np.where(np.isfinite(ys), ys, np.nan)
