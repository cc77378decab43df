"""The neutral tree ensemble that every reader produces and every method explains."""

from skshap_gpu._basics._arrays import Flags, Floats, Indices
from skshap_gpu._forest._forest import LEAF, MAX_CATEGORY, ZERO_BAND, Forest
from skshap_gpu._forest._headers import Header
from skshap_gpu._forest._links import IDENTITY, PROBABILITY, Link, logistic
from skshap_gpu._forest._rules import Holder, InputRules, Labels

__all__ = [
    "IDENTITY",
    "LEAF",
    "MAX_CATEGORY",
    "PROBABILITY",
    "ZERO_BAND",
    "Flags",
    "Floats",
    "Forest",
    "Header",
    "Holder",
    "Indices",
    "InputRules",
    "Labels",
    "Link",
    "logistic",
]
