"""Tells apart the kinds of value that users give as options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np


def is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_listing(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)
