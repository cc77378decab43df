"""The check that a wrapper predicts as its ``Blend`` says. Each member has had its own."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from sklearn.utils import check_array

from skshap_gpu._forest import IDENTITY, PROBABILITY, Floats
from skshap_gpu._inputs import Table, as_table
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._pipelines._drawn import ArrayColumns
from skshap_gpu._models._pipelines._steps import private_copy
from skshap_gpu._models._readers._agreement import check_agreement
from skshap_gpu._models._readers._probe import ProbeRows
from skshap_gpu._models._wrappers._kinds import Blend, is_subclass_of_wrapper

_N_ROWS = 32
_MOST_CELLS = 2**22
_MOST_DRAWN_MEMBERS = 4
_TOLERANCE = 1e-4  # of the largest output; members may add their trees in float32
_LINK_OF_RAW = {"predict": IDENTITY, "predict_proba": PROBABILITY}


def check_blend(model: Any, blend: Blend, ensemble: Ensemble, table: Table | None) -> None:
    # Without a raw output it is explained only through its links, which have a probe of their own.
    if blend.method is None or ensemble.why_no_raw_output:
        return
    name = type(model).__name__
    if (rows := made_up_rows(ensemble)) is None and table is not None:
        rows = table.take(slice(_N_ROWS)).on_host()
    if rows is None:
        if is_subclass_of_wrapper(model):
            raise ValueError(
                f"{name} may predict in a way of its own, which takes rows to check. Pass a few "
                "to fit."
            )
        return
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            predicted = getattr(model, blend.method)(private_copy(rows))
        except Exception as error:
            error.add_note(f"This is {name}'s own {blend.method}, which fit checks its trees with.")
            raise
        if blend.how == "vote" or ensemble.link == _LINK_OF_RAW[blend.method]:
            ours = ensemble.predict_raw(rows)
            theirs = by_output(predicted, ours.shape[1])
        else:
            ours, theirs = by_output(_from_members(blend, rows)), by_output(predicted)
    sizes = [np.abs(theirs[np.isfinite(theirs)]), np.abs(ensemble.members[0].forest.base)]
    check_agreement(ours, theirs, _TOLERANCE * np.concatenate(sizes).max(), name)


def made_up_rows(ensemble: Ensemble) -> Table | None:
    """Numbers at the splits, if the model takes an array of numbers."""
    for member in ensemble.members:
        steps = [] if member.steps is None else [step for _, step in member.steps.steps]
        if not all(isinstance(step, ArrayColumns) and step.chosen is None for step in steps):
            return None
        if member.rules.labels and not member.rules.arrays_hold_codes:
            return None
    n_features = ensemble.members[0].n_features
    rows = np.zeros((np.clip(_MOST_CELLS // n_features, 2, _N_ROWS), n_features))
    for member in ensemble.members[:_MOST_DRAWN_MEMBERS]:
        probe = ProbeRows(member.forest, member.rules)
        rows[:, probe.features] = np.nan_to_num(probe.draw(len(rows)))
    return as_table(rows)


def _from_members(blend: Blend, rows: Table) -> Any:
    assert blend.method is not None
    predictions = []
    for place, predictor in enumerate(blend.predictors or blend.members):
        X = private_copy(rows)
        if blend.columns is not None:
            X = check_array(X, "csr", dtype=None, ensure_all_finite=False)[:, blend.columns[place]]
        predictions.append(by_output(getattr(predictor, blend.method)(X)))
    if blend.how == "side by side":
        return blend.finish(np.hstack(predictions))
    return blend.finish(np.average(predictions, axis=0, weights=blend.shares))


def by_output(predicted: Any, n_outputs: int | None = None) -> Floats:
    """(rows, outputs). To come to ``n_outputs``, binary targets lose their first class."""
    targets = predicted if isinstance(predicted, list) else [predicted]
    blocks = [np.asarray(target, np.float64).reshape(len(target), -1) for target in targets]
    if n_outputs is not None and sum(block.shape[1] for block in blocks) > n_outputs:
        blocks = [block[:, 1:] if block.shape[1] == 2 else block for block in blocks]
    return np.hstack(blocks)
