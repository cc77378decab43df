"""Refuses the requests that an ensemble's members cannot serve, each with a cause and a remedy.

A member says what stands in the way, in ``Member.why_splits_mix_columns``. Callers state what they
need, and do not have to know which library's trees can fall short.
"""

from __future__ import annotations

from skshap_gpu._common import Indices
from skshap_gpu._models._ensemble import Ensemble, Member

# Only CatBoost mixes columns in a split, and this setting stops it from doing so.
_ONE_COLUMN_PER_SPLIT = "max_ctr_complexity=1"


class RequestError(ValueError):
    """The model cannot give the values that were asked for, though it may give others."""


def check_pairs(ensemble: Ensemble) -> None:
    _check_splits(ensemble, "Interactions need", "Ask for no interactions, or train it with")


def check_takes_background(ensemble: Ensemble, subject: str) -> None:
    """``subject`` starts the message, and names what needs the background."""
    raw = 'Explain its raw output, with model_output="raw" and no background, or train it with'
    remedy = "Train it with" if ensemble.why_no_raw_output or ensemble.combiner else raw
    _check_splits(ensemble, f"{subject} needs", remedy)


def check_sum_of_trees(ensemble: Ensemble, subject: str) -> None:
    if ensemble.combiner is not None:
        raise RequestError(
            f"{subject} needs a raw output that is a sum of trees, but this stack reads a member's "
            "prediction through a link. Take its members one by one."
        )


def check_selectable(ensemble: Ensemble) -> None:
    check_sum_of_trees(ensemble, "ShapSelector")
    _check_splits(ensemble, "ShapSelector needs", "Set")


def check_joint_groups(member: Member, groups: Indices) -> None:
    """Refuses splits on several groups. ``groups`` has the group of each of the table's columns."""
    for columns in member.shared_credit.values():
        if len(set(groups[list(columns)].tolist())) > 1:
            raise RequestError(
                'group_method="joint" needs each split to test one group, but this CatBoost model '
                "splits on a statistic of columns from several. Put those in one group, use "
                f'group_method="sum", or train it with {_ONE_COLUMN_PER_SPLIT}.'
            )


def _check_splits(ensemble: Ensemble, who_needs: str, remedy: str) -> None:
    if cause := ensemble.why_splits_mix_columns:
        raise RequestError(
            f"{who_needs} each split to test one column, but {cause}. {remedy} "
            f"{_ONE_COLUMN_PER_SPLIT}."
        )
