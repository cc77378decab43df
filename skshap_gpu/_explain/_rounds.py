"""The statistics of sampled values: how many draws each round takes, and what the draws show.

A draw is one row of the background with new orders of the players. The background is drawn without
replacement until all of it has been used, and from then on in whole passes.
"""

from __future__ import annotations

import math

import numpy as np

from skshap_gpu._common import Floats, Indices, round_up
from skshap_gpu._machine._native import constant
from skshap_gpu._planning._request import DEFAULT_TOLERANCE

# The most draws for a row at the default tolerance, for a background that is used whole and for one
# that is sampled. A smaller tolerance raises the limit in proportion, up to the last of these.
_MOST_DRAWS, _MOST_SAMPLED_DRAWS, _MOST_DRAWS_EVER = 2**15, 2**17, 2**19
# The first round has to be large enough for its standard errors to be trusted. That takes more
# draws if they are only a sample of the background.
_LEAST_DRAWS, _LEAST_SAMPLE = 32, 512
_GROWTH = 1.4
_INFLUENCE_OF_A_COPY = 4  # at most, where the mean row has 2. This adds at most half as many rows.
# Sums in float32 cannot show a variance that is a smaller share of the mean square than this.
_LOST_IN_ROUNDING = 1e-5

_VALUES, _VARIANCES, _SQUARES, _PRODUCTS = (
    constant(f"k{name}Sum") for name in ("Value", "Variance", "Square", "Product")
)


def is_sampled(n_background: int) -> bool:
    """Returns whether the first round leaves out some of a background of this many rows."""
    return n_background > _LEAST_SAMPLE


def plan_rounds(n_background: int, tol: float) -> list[int]:
    """Returns how many draws a row has had at the end of each round."""
    if is_sampled(n_background):
        ends, most = [_LEAST_SAMPLE], _MOST_SAMPLED_DRAWS
    else:
        ends, most = [round_up(_LEAST_DRAWS, n_background)], _MOST_DRAWS
    limit = min(most * max(1, DEFAULT_TOLERANCE / tol), _MOST_DRAWS_EVER)
    while (wanted := math.ceil(_GROWTH * ends[-1])) <= limit:
        # The background adds no error once it is whole, which is worth a slightly longer round.
        ends.append(round_up(wanted, n_background) if n_background <= _GROWTH * wanted else wanted)
    return ends


def count_sums(n_background: int) -> int:
    """Returns how many of the sums of csrc/methods/chains/records.h the estimates need."""
    return 1 + (_PRODUCTS if is_sampled(n_background) else _VARIANCES)


def count_copies(weights: Floats, outputs: Floats) -> Indices:
    """Returns into how many equal copies to divide each row of a background that is sampled.

    A row with a large weight or an extreme output can matter more than thousands of others. If the
    draws missed it, the standard errors could not show that. Some of its copies will be drawn.
    """
    distances = np.abs(outputs - np.median(outputs, axis=0)).sum(axis=1)
    influences = weights * (1 + distances / (weights @ distances or 1))
    return np.ceil(influences * (len(weights) / _INFLUENCE_OF_A_COPY)).astype(np.int64).clip(1)


def estimate(
    sums: Floats, n_draws: int, n_background: int, totals: Floats | None
) -> tuple[Floats, Floats]:
    """Returns the values and their standard errors, each as (rows, results, groups).

    ``sums`` has the shape (rows, sums, results, groups). ``totals`` has what each result's values
    add up to against the whole background, or is None if they need not add up.
    """
    values, from_orders = sums[:, _VALUES] / n_draws, sums[:, _VARIANCES] / n_draws
    if n_draws >= n_background:
        return values, np.sqrt(from_orders / n_draws)
    spread, unexplained = sums[:, _SQUARES] / n_draws - values**2, np.zeros(1)
    if totals is not None:
        values, spread, unexplained = _fit_totals(
            values, spread, sums[:, _PRODUCTS] / n_draws, totals
        )
    # This is the variance of sampling in two stages. The spread of the draws includes the noise of
    # their orders, which is all that remains as the share that has been drawn nears one.
    share = n_draws / n_background
    variance = (1 - share) * spread.clip(0) / (n_draws - 1) + share * from_orders / n_draws
    return values, np.sqrt(variance + unexplained)


def _fit_totals(
    values: Floats, spread: Floats, products: Floats, totals: Floats
) -> tuple[Floats, Floats, Floats]:
    """Makes the values of a sample of the background add up as those of all of it do.

    Each value takes the part of the shortfall that its regression on the draws' totals predicts.
    Those parts add up to the whole, and they also remove what the totals explain of the spread.

    Returns the values, the spread that is left, and the square of any shortfall that the draws
    cannot explain, as when a rare background row with an extreme output has not been drawn.
    """
    drawn = values.sum(axis=2, keepdims=True)
    shortfall, covariances = totals[..., None] - drawn, products - values * drawn
    variance = covariances.sum(axis=2, keepdims=True)
    # Where the totals hardly vary, the shortfall goes by the sizes of the values instead.
    sizes = np.abs(values) + ~values.any(axis=2, keepdims=True)
    ridge = shortfall**2 + _LOST_IN_ROUNDING * drawn**2 + np.finfo(np.float32).tiny
    by_size = ridge * sizes / sizes.sum(axis=2, keepdims=True)
    parts = (covariances + by_size) / (variance + ridge)
    spread = spread - parts * (2 * covariances - parts * variance)
    return values + parts * shortfall, spread, (shortfall * ridge / (variance + ridge)) ** 2
