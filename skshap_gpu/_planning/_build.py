"""Builds one part of a plan, by calling the layout of each of its methods."""

from __future__ import annotations

from collections.abc import Callable

from skshap_gpu._layout._background_walk import lay_out_background_walk
from skshap_gpu._layout._leaf_walk import lay_out_leaf_walk
from skshap_gpu._layout._path_walk import lay_out_path_walk
from skshap_gpu._layout._program import Part
from skshap_gpu._planning._groundwork import Groundwork
from skshap_gpu._planning._plan import MethodName, Plan, Step
from skshap_gpu._planning._request import Request


def lay_out_part(ground: Groundwork, request: Request, plan: Plan, index: int) -> Part:
    has_tables = MethodName.TABLES in plan.methods
    first, *others = (
        _BUILDERS[step.method](ground, request, step, has_tables) for step in plan.parts[index]
    )
    if not others:
        return first
    return Part(sum((other.methods for other in others), first.methods), first.scales)


def _tables(ground: Groundwork, request: Request, step: Step, has_tables: bool) -> Part:
    if request.background is None:
        return Part((ground.patches.fill(None)[0],), ground.splits.scales)
    background = request.weighted_background()
    tables, totals = ground.patches.fill(background)
    scales = ground.splits.scales * background.weight
    # Tables that hold every leaf have counted the background at each, and so know its mean.
    return Part((tables,), scales, None if len(ground.untabled) else totals * scales)


def _path_walk(ground: Groundwork, request: Request, step: Step, has_tables: bool) -> Part:
    walked = ground.walked(has_tables, step.outputs_per_walk)
    return Part(
        (lay_out_path_walk(walked, step.trees, ground.columns, ground.presence),), walked.scales
    )


def _leaf_walk(ground: Groundwork, request: Request, step: Step, has_tables: bool) -> Part:
    walked = ground.walked(has_tables)
    return Part((lay_out_leaf_walk(walked, ground.presence),), walked.scales)


def _background_walk(ground: Groundwork, request: Request, step: Step, has_tables: bool) -> Part:
    walked, background, rows = (
        ground.walked(has_tables),
        request.weighted_background(),
        step.background_rows,
    )
    walk = lay_out_background_walk(
        walked.take(step.trees),
        walked.leaf_counts[step.trees.start : step.trees.stop],
        ground.columns,
        background.take(slice(rows.start, rows.stop)),
        presence=ground.presence,
        most_table_features=step.leaf_table_features,
    )
    return Part((walk,), walked.scales * background.weight)


def _descent(ground: Groundwork, request: Request, step: Step, has_tables: bool) -> Part:
    return ground.descent(step.trees, request.n_targets).against(request.weighted_background())


# The cubes are not here, as they take a whole ensemble with its link: see _explain/_exact.py.
_BUILDERS: dict[MethodName, Callable[[Groundwork, Request, Step, bool], Part]] = {
    MethodName.TABLES: _tables,
    MethodName.PATH_WALK: _path_walk,
    MethodName.LEAF_WALK: _leaf_walk,
    MethodName.BACKGROUND_WALK: _background_walk,
    MethodName.DESCENT: _descent,
}
