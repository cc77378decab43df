"""From a user's fitted model, and the way in which it is to be explained, to an ``Explainer``."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from skshap_gpu._common import Floats, Indices, is_integer
from skshap_gpu._explain._explainer import Explainer, make_solver
from skshap_gpu._explain._importances import Importances, draw_sample, strongest_pairs
from skshap_gpu._explain._origin import Origin
from skshap_gpu._explain._request import make_request
from skshap_gpu._explain._selection import Selection, chosen_outputs, chosen_pairs, group_features
from skshap_gpu._forest._rules import ColumnsError, check_header, odd_columns
from skshap_gpu._inputs._arrays import NoRows
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._columns import Columns, Pairs
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Units
from skshap_gpu._models._features import describe_features, stated_columns
from skshap_gpu._models._given import columns_of_steps, table_for_fit
from skshap_gpu._models._read import given_offset, read
from skshap_gpu._planning._request import DEFAULT_TOLERANCE, Request, Tuning
from skshap_gpu._types import LinkMethod


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a model is to be explained, in the user's terms.

    ``prepare`` resolves the settings into a ``Request`` and a ``Selection``. They are documented
    with the parameters of ``ShapTransformer`` that have the same names.
    """

    background: Any = None
    background_weights: Floats | None = None  # for each of its rows, with a sum of 1
    attribution: str = "shapley"
    model_output: Units = "raw"
    link_method: LinkMethod = "auto"
    tol: float = DEFAULT_TOLERANCE
    interactions: Any = False
    feature_groups: Any = None
    group_method: str = "sum"
    outputs: Any = None
    include_bias: bool = False
    with_offset: bool = False
    seed: int | None = None


def read_fitted(
    estimator: Any, table: Table | None, settings: Settings, paths: Any = None
) -> tuple[FittedModel, Table]:
    """Returns the model and ``table``. If that is None, an empty table has the model's columns."""
    if table is not None:
        return read(estimator, table, paths), table
    for name in ("background", "interactions"):
        if is_integer(count := getattr(settings, name)) and count:
            raise ValueError(
                f"{name}={count} chooses by the rows of X, and fit was given none. Pass X to "
                f"fit, or list the {'rows' if name == 'background' else 'pairs'} themselves."
            )
    if settings.background is None:
        model = read(estimator, None, paths)
        stated = stated_columns(model.ensemble)
        assert stated is not None  # a model that states no columns cannot be read without X
        return model, stated
    # A background shows the columns and their labels as well as X would.
    background = _as_rows(settings.background, "background", estimator)
    return _read_with_background(estimator, background, paths), NoRows.like(background)


def _read_with_background(estimator: Any, background: Table, paths: Any) -> FittedModel:
    """Reads the model with the background in place of X, and makes any error say so."""
    stated = columns_of_steps(estimator)
    names = None if stated is None else stated.names
    if odd := odd_columns(background.header, names):
        raise ValueError(f"background {odd}. Give it the columns that the pipeline was trained on.")
    if stated is not None and stated.n_columns != background.n_columns:
        raise ValueError(
            f"The background stands in for X. X has {background.n_columns} features, but the "
            f"pipeline is expecting {stated.n_columns}. Give it the columns that it was trained on."
        )
    try:
        return read(estimator, background, paths)
    except ColumnsError as error:
        raise ValueError(f"The background stands in for X. {error}") from None
    except (TypeError, ValueError) as error:
        if names and background.header is None:
            error.add_note("The pipeline was trained on a frame, so pass the background as one.")
        raise


def prepare(model: FittedModel, table: Table, settings: Settings, paths: Any = None) -> Explainer:
    """Returns the explainer of a model under these settings.

    ``table`` has the columns that will be explained, and any rows from which to draw a sample.
    ``paths`` are those that the model was loaded from, if any.
    """
    model = given_offset(model) if settings.with_offset else model
    ensemble, labels = model.ensemble, model.output_labels
    sample = draw_sample(ensemble, table) if table.n_rows else None
    outputs = chosen_outputs(settings.outputs, labels, model.classes)
    if settings.outputs is None and settings.model_output == "raw":
        outputs = outputs[ensemble.has_reference_class :]
    features = describe_features(ensemble, table)
    group_of, names = group_features(settings.feature_groups, features)
    inputs_play = settings.group_method == "joint" and settings.feature_groups == "input"
    if inputs_play and (why := features.why_no_sources):
        raise ValueError(
            f'group_method="joint" cannot let the input columns play, because {why}. To let groups '
            "of the features that the steps make play instead, pass feature_groups as a mapping."
        )
    request = prepare_request(model, table, settings, outputs, group_of)
    origin = Origin.of(model, settings.model_output, paths)
    columns = Columns(group_of, len(names), len(outputs), (), bool(settings.include_bias))

    def strongest(count: int) -> Pairs:
        assert sample is not None
        return strongest_pairs(make_solver(ensemble, request, Tuning()), columns, sample, count)

    columns = replace(columns, pairs=chosen_pairs(settings.interactions, names, strongest))
    labels = labels and tuple(labels[output] for output in outputs)
    selection = Selection(columns, features, names, labels)
    return Explainer(ensemble, request, selection, origin, Importances(sample))


def prepare_request(
    model: FittedModel, table: Table, settings: Settings, outputs: Indices, group_of: Indices
) -> Request:
    ensemble, background, units = model.ensemble, settings.background, settings.model_output
    if is_integer(background):
        if background < table.n_rows:
            rows = check_random_state(settings.seed).choice(table.n_rows, background, False)
            table = table.take(np.sort(rows))
        background = table
    elif background is not None:
        background = table_like(background, "background", table, model.estimator, ensemble)
    request = make_request(
        model, outputs, background, settings.attribution, units, settings.link_method
    )
    request = replace(request, tol=float(settings.tol), seed=(settings.seed or 0) % 2**64)
    is_joint = settings.group_method == "joint" and settings.feature_groups is not None
    players = group_of if is_joint else None
    return replace(request, weights=settings.background_weights, players=players)


def check_not_empty(table: Table) -> None:
    if not (table.n_rows and table.n_columns) and not isinstance(table, NoRows):
        raise ValueError(
            f"Found array with 0 {'feature' if table.n_rows else 'sample'}(s) (shape="
            f"{table.n_rows, table.n_columns}) while a minimum of 1 is required by fit."
        )


def _as_rows(
    given: Any,
    name: str,
    estimator: Any,
    like: Table | None = None,
    ensemble: Ensemble | None = None,
) -> Table:
    try:
        table = table_for_fit(given, estimator, like, ensemble)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be a table like X, and not empty. {error}") from None
    if not table.n_rows:
        raise ValueError(f"{name} is empty. Give it at least one row.")
    return table


def table_like(
    given: Any, name: str, expected: Table, estimator: Any, ensemble: Ensemble | None = None
) -> Table:
    table = _as_rows(given, name, estimator, expected, ensemble)
    if table.n_columns != expected.n_columns:
        difference = f"has {table.n_columns} columns, but X has {expected.n_columns}"
        if odd := odd_columns(table.header, expected.header):
            difference += f": it {odd}"
    elif table.names and expected.names and table.names != expected.names:
        found, wanted = next(
            pair for pair in zip(table.names, expected.names, strict=True) if pair[0] != pair[1]
        )
        difference = f"has the column {found!r} where X has {wanted!r}"
    else:
        check_header(table.header, expected.header, f"X, in {name}")
        return table
    raise ValueError(f"{name} {difference}. Give it the same columns, in the same order.")
