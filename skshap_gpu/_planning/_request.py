"""What is asked of a model, and how freely the plan may choose a way to answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._layout._background import Background
from skshap_gpu._layout._program import Presence
from skshap_gpu._types import LinkMethod

DEFAULT_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class Request:
    """Which values are wanted. A request is made of a whole ensemble, or of one of its forests."""

    outputs: Indices
    background: NDArray[Any] | None = None  # as the ensemble's used_values gives it
    presence: Presence = None
    is_linked: bool = False  # whether values are carried through the links, or left raw
    weights: Floats | None = None  # of the background's rows; None gives each an equal share
    has_offset: bool = False
    loss: Literal["log", "squared"] | None = None  # after the links; it is then the only output
    link_method: LinkMethod = "rescale"
    # Sampling stops at a largest standard error of ``tol`` times a row's largest value.
    tol: float = DEFAULT_TOLERANCE
    seed: int = 0
    # By feature, a number that is the same for features that play as one. In the request for a
    # forest, that number is the feature that gets the credit of them all.
    players: Indices | None = None
    # If this is not 0, the background has no weights. Each explained row brings weights of its own
    # instead, which mix the forest's outputs into this many targets.
    n_targets: int = 0

    @property
    def rescales(self) -> bool:
        """Whether raw values are stretched to add up to a link's output."""
        return self.is_linked and self.link_method == "rescale"

    def weighted_background(self) -> Background:
        assert self.background is not None
        if self.n_targets:
            return Background(self.background, 1.0, n_targets=self.n_targets)
        return Background.weighted(self.background, self.weights)


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The choices and budgets behind a plan. They change speed, memory and rounding, and nothing
    else. Users always get the defaults, and tests and benchmarks ask for one method with others."""

    # "auto" goes by cost. "tables" takes as many as their budget allows, and walks the other
    # leaves. "descent" needs a background, "leaves" needs none, and both otherwise mean "walk".
    method: Literal["auto", "tables", "walk", "leaves", "descent"] = "auto"
    # How rescaled values weigh the background: by each pair of rows, or by stand-ins, which are the
    # few outputs in a link's skeleton. See _explain/_skeleton.py.
    rescaling: Literal["auto", "stand-ins", "pairs"] = "auto"

    table_bytes: int = 2**28
    # The background walk gives a leaf a table of its own if its path has at most this many
    # features. That makes the leaf's cost independent of the background, but doubles with each.
    leaf_table_features: int = 10
    leaf_table_bytes: int = 2**28
    summary_bytes: int = 2**29  # besides tables; a background that needs more takes the descent
    table_share: float = 1  # of those three budgets, if several layouts have to divide them
    stand_in_budgets: int = 3  # how many whole budgets a link's stand-ins may take together
    n_passes: int = 1  # how many summaries it takes to do the work of one descent

    part_bytes: int = 2**28  # a larger layout is cut into parts
    most_tree_bytes: int = 2**33  # which keeps every index within 32 bits
    most_slots: int = 2**19  # raw outputs times features times targets, in one pass of a descent

    most_control_splits: int = 2**17  # a larger model takes too long to lay out a control variate
    # These two are for the cubes and the chains.
    game_part_work: float = 2e8  # for one row, during which Ctrl-C goes unheard
    game_chunk_work: float = 1e5  # the least that is worth a set of sums of its own
