"""Trains a copy of the user's estimator."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.utils.metadata_routing import process_routing

from skshap_gpu._common import Indices, is_sklearn
from skshap_gpu._explain._prepare import Settings, table_like
from skshap_gpu._explain._targets import as_target, check_index, class_codes, find_classes
from skshap_gpu._inputs import as_table
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import FittedModel, Member, Units
from skshap_gpu._models._features import aligned
from skshap_gpu._models._pipelines._gaps import naming_numbers_in_text
from skshap_gpu._models._pipelines._learnt_labels import refuse_numbers_as_labels
from skshap_gpu._models._pipelines._steps import (
    fit_steps,
    is_plain_pipeline,
    is_skipped,
    private_copy,
    run_steps,
)
from skshap_gpu._models._read import given_offset, predicts_probabilities, read, verify_again
from skshap_gpu._models._readers import library_of
from skshap_gpu._models._unwrap import is_trained, unwrap
from skshap_gpu._models._wrappers._kinds import wrapper_of
from skshap_gpu._models._wrappers._sums import after_steps
from skshap_gpu._models._wrappers._support import tree_models
from skshap_gpu._training._encoder import (
    TrainingEncoder,
    reading_other_spellings,
    refuse_crashing_columns,
    special_columns,
)
from skshap_gpu._training._estimators import early_stopping_settings, fresh_copy, spread_seed
from skshap_gpu._training._fit_params import (
    find_validation_sets,
    named,
    validation_columns,
    with_validation_sets,
)
from skshap_gpu._training._routing import FitArguments

Reading = Callable[[], FittedModel]  # reads a model that has been trained

# The argument that gives a validation set its offset, by the one that gives X its own.
_VALIDATION_OFFSETS = {"base_margin": "base_margin_eval_set", "init_score": "eval_init_score"}


@dataclass(frozen=True)
class TrainingSet:
    """What a model is trained on."""

    table: Table
    target: NDArray[Any] | None
    fit_params: dict[str, Any] = field(default_factory=dict)
    validation: tuple[Table, NDArray[Any]] | None = None
    queries: Indices | None = None  # each row's, where folds have to keep a ranker's together
    positions: Indices | None = None  # of a fold's rows among all the rows
    # These rows and then some more, for a pipeline's steps and the coding of labels to learn from.
    for_steps: TrainingSet | None = None


def training_set(
    estimator: Any, table: Table, target: NDArray[Any] | None, arguments: FitArguments
) -> TrainingSet:
    validation = None
    if arguments.X_val is not None:
        held_out = table_like(arguments.X_val, "X_val", table, estimator)
        check_index(held_out, arguments.y_val, "y_val")
        validation = held_out, as_target(arguments.y_val, held_out.n_rows, "y_val")
    for name, X_val, column in validation_columns(arguments.for_model, arguments.X_val):
        if hasattr(X_val, "iloc") and X_val.ndim == 2:
            check_index(as_table(X_val), column, name)
    return TrainingSet(table, target, arguments.for_model, validation)


def train(estimator: Any, training: TrainingSet, settings: Settings) -> FittedModel:
    return start_training(estimator, training, settings)()


def start_training(estimator: Any, training: TrainingSet, settings: Settings) -> Reading:
    """Trains a copy of the estimator, and leaves it to the caller when to read the model."""
    estimator = fresh_copy(estimator)
    if settings.seed is not None:
        spread_seed(estimator, settings.seed)
    steps, model = unwrap(estimator)
    # A step may write to y, which is the user's array and is needed again for the folds.
    training = replace(training, table=training.table.on_host(), target=copy.copy(training.target))

    classes = None
    if training.target is not None and training.target.ndim == 1 and predicts_probabilities(model):
        classes = find_classes(training.target)
        if _needs_class_codes(model, classes, training):
            training = _with_class_codes(training, classes)
            _code_class_weights(model, classes)
    if steps and (name := find_validation_sets(training.fit_params)):
        raise ValueError(
            f"{name} would skip the pipeline's earlier steps. Pass X_val and y_val instead."
        )
    is_all_ours = not any(map(is_trained, tree_models(estimator)))  # a member may be frozen
    read_trees = _fit(estimator, training)

    def read_model() -> FittedModel:
        trained = read_trees()
        if is_all_ours and trained.ensemble.has_steps:
            refuse_numbers_as_labels((m.steps for m in trained.ensemble.members), training.table)
            trained = replace(trained, ensemble=trained.ensemble.with_each(reading_other_spellings))
        if classes is None:
            return trained
        labels = trained.output_labels and tuple(classes.tolist())
        return replace(trained, classes=classes, output_labels=labels)

    return read_model


def _needs_class_codes(model: Any, classes: NDArray[Any], training: TrainingSet) -> bool:
    """Labels are kept where the library takes them, as parameters may refer to them."""
    library = library_of(model)
    if library and library.needs_class_codes(training.validation is not None):
        return not np.array_equal(classes, np.arange(len(classes)))
    return classes.dtype.kind == "f" and bool((classes % 1).any())


def _with_class_codes(training: TrainingSet, classes: NDArray[Any]) -> TrainingSet:
    assert training.target is not None
    validation = training.validation
    validation = validation and (validation[0], class_codes(validation[1], classes))
    params = with_validation_sets(
        training.fit_params, change_y=lambda y: class_codes(as_target(y, len(y), "y_val"), classes)
    )
    target = class_codes(training.target, classes)
    for_steps = training.for_steps and _with_class_codes(training.for_steps, classes)
    return replace(
        training, target=target, validation=validation, fit_params=params, for_steps=for_steps
    )


def _code_class_weights(model: Any, classes: NDArray[Any]) -> None:
    if isinstance(weights := model.get_params().get("class_weight"), dict):
        coded = {code: weights.get(label, 1) for code, label in enumerate(classes.tolist())}
        model.set_params(class_weight=coded)


def _fit(estimator: Any, training: TrainingSet) -> Reading:
    if is_sklearn(estimator, "Pipeline") and estimator.fit.__module__ == "sklearn.pipeline":
        return _fit_pipeline(estimator, training)
    steps, model = unwrap(estimator)
    # Any other kind of pipeline fits its steps itself, so it is given the table as it is.
    models = (
        [] if steps or is_sklearn(estimator, "Pipeline") else _encoded_for(model, training.table)
    )
    if training.validation and wrapper_of(model):
        raise ValueError(
            f"{type(model).__name__} cannot stop its members early on a validation set. Leave "
            "out X_val and y_val."
        )
    if not models:
        if training.validation:
            raise ValueError(
                f"X_val cannot pass through the steps of this {type(estimator).__name__}. Leave "
                "it out, or use scikit-learn's own Pipeline as the estimator."
            )
        if not steps:
            _check_uncoded(model, training.table)
        estimator.fit(private_copy(training.table), training.target, **training.fit_params)
        return lambda: _read_as_trained(estimator, training.table, training)

    shown = training.for_steps or training
    encoder = TrainingEncoder(models, shown.table, training.fit_params)
    given_params, header = training.fit_params, training.table.header

    def encoded(X_val: Any) -> Any:
        return encoder.convert(table_like(X_val, "eval_set", training.table, model).on_host())

    if not encoder.is_unchanged:
        given_params = with_validation_sets(given_params, encoded)
    fit_params: dict[str, Any] = {}
    for each in models:
        params, more = encoder.settings(each, training.table.n_columns)
        each.set_params(**params)
        # A wrapper's fit takes no arguments for a single member. LightGBM is then not told of an
        # array's categories, and splits on their codes as on numbers.
        if each is model:
            fit_params |= more
    if training.validation:
        _check_validation_offset(given_params)
        X_val, y_val = encoder.convert(training.validation[0].on_host()), training.validation[1]
        params, more = early_stopping_settings(model, X_val, y_val, given_params)
        model.set_params(**params)
        fit_params |= more
    X = encoder.convert(training.table)
    estimator.fit(X, training.target, **(fit_params | given_params))

    def for_the_users_table(member: Member) -> Member:
        rules = replace(encoder.restore_labels(member.rules), header=header)
        return replace(member, rules=rules)

    def read_model() -> FittedModel:
        trained = _read_as_trained(estimator, as_table(X), training)
        return replace(trained, ensemble=trained.ensemble.with_each(for_the_users_table))

    return read_model


def _encoded_for(model: Any, table: Table) -> list[Any]:
    """Returns the tree models to code the table for. Empty if a wrapper is to get it as it is."""
    if (wrapper := wrapper_of(model)) is None:
        return [model]
    if wrapper.makes_array or not (table.label_columns or special_columns(table)):
        return []
    given = list(wrapper.given(model))
    if any(is_trained(member) or unwrap(member)[1] is not member for member in given):
        return []
    found = [_encoded_for(member, table) for member in given]
    models = [each for listed in found for each in listed]
    # CatBoost reads the columns in cat_features as they are given, so they cannot be coded.
    told = {repr(each.get_params().get("cat_features")) for each in models}
    return models if all(found) and len(told) == 1 else []


def _check_uncoded(model: Any, table: Table) -> None:
    """Checks a table that a wrapper gets as it is, for each member that has no steps before it."""
    if (wrapper := wrapper_of(model)) is None:
        refuse_crashing_columns(model, table)
    elif not wrapper.makes_array:
        for member in wrapper.given(model):
            steps, inner = unwrap(member)
            if not steps:
                _check_uncoded(inner, table)


def _read_as_trained(estimator: Any, table: Table, training: TrainingSet) -> FittedModel:
    trained = read(estimator, table)
    offset = named(training.fit_params, "base_margin", "init_score", "baseline")
    return trained if offset is None else given_offset(trained)


def _check_validation_offset(fit_params: dict[str, Any]) -> None:
    for offset, for_validation in _VALIDATION_OFFSETS.items():
        if offset in fit_params and for_validation not in fit_params:
            raise ValueError(
                f"X has an offset ({offset}) but X_val has none, so training would stop by the "
                f"wrong predictions. Pass {for_validation}=[the offset of X_val]."
            )


def _fit_pipeline(pipeline: Any, training: TrainingSet) -> Reading:
    """Fits the earlier steps apart, so that a validation set can go through them too."""
    head, given = pipeline[:-1], training.table
    shown = training.for_steps or training
    training = replace(training, fit_params=divide_params(pipeline, training.fit_params)[1])
    if head.steps:
        head_params, last_params = divide_params(pipeline, shown.fit_params)
        with naming_numbers_in_text([], shown.table):
            table = fit_steps(head, shown.table, shown.target, head_params)
        if training.for_steps:
            shown = replace(shown, table=table, fit_params=last_params)
            training, table = replace(training, for_steps=shown), table.take(slice(0, given.n_rows))
        pipeline.steps[:-1] = head.steps  # a pipeline with `memory` fits clones of its steps
        validation = training.validation
        if validation:
            with naming_numbers_in_text([head], validation[0]):
                validation = run_steps(head, validation[0]), validation[1]
        training = replace(training, table=table, validation=validation)
    read_last = _fit(pipeline.steps[-1][1], training)
    return lambda: _after_its_steps(read_last(), pipeline, given)


def _after_its_steps(trained: FittedModel, pipeline: Any, given: Table) -> FittedModel:
    """Returns the whole pipeline's model, from that of its last step."""
    steps = [step for step in pipeline.steps[:-1] if not is_skipped(step[1])]
    # The steps are copied, as the user may go on to refit estimator_.
    ensemble = after_steps(copy.deepcopy(steps), replace(trained.ensemble, places=None))

    def verify(units: Units) -> bool:
        is_verified = trained.verify(units)
        return is_verified if is_plain_pipeline(pipeline) else verify_again(pipeline, given, units)

    return replace(trained, estimator=pipeline, ensemble=aligned(ensemble, given), verify=verify)


def divide_params(pipeline: Any, params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the parameters for the earlier steps, and those for the last."""
    last = pipeline.steps[-1][0]
    if params and get_config()["enable_metadata_routing"]:
        wanted = set()
        if len(pipeline) > 1:
            wanted = pipeline[:-1].get_metadata_routing().consumes("fit_transform", params)
        routed = process_routing(pipeline, "fit", **params)
        return {name: params[name] for name in wanted}, dict(routed[last]["fit"])
    for_last = [name for name in params if "__" not in name or name.startswith(f"{last}__")]
    return (
        {name: value for name, value in params.items() if name not in for_last},
        {name.removeprefix(f"{last}__"): params[name] for name in for_last},
    )
