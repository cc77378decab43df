"""Trains a copy of the user's estimator, or reads one that is already trained."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import process_routing

from skshap_gpu._explainer import Model
from skshap_gpu._inputs import Data, as_data
from skshap_gpu._pipelines._steps import run_steps
from skshap_gpu._pipelines._wrappers import thaw, unwrap
from skshap_gpu._readers import check_columns, check_supported, library_of, read_model
from skshap_gpu._rules import Labels
from skshap_gpu._training._early_stopping import early_stopping_settings
from skshap_gpu._training._targets import class_codes, find_classes
from skshap_gpu._training._training_table import TrainingTable

_RAW_VALIDATION_SETS = ("eval_set", "eval_X")
_ROWS_FOR_COLUMNS = 1024  # of a fitted pipeline's input, to see which columns it makes


@dataclass(frozen=True)
class Lesson:
    """What a model is trained on."""

    data: Data
    target: NDArray[Any] | None
    fit_params: dict[str, Any] = field(default_factory=dict)
    validation: tuple[Data, NDArray[Any]] | None = None


@dataclass(frozen=True)
class Trained:
    estimator: Any
    model: Model
    classes: Any  # None unless it is a classifier
    output_labels: Labels | None  # None for a single output


def read(estimator: Any, data: Data) -> Trained:
    """Leaves ``estimator`` as it is, and copies whatever will be needed of it later."""
    steps, model = unwrap(estimator)
    check_supported(model)
    pipeline = Pipeline(copy.deepcopy(steps)) if steps else None
    if pipeline is not None:
        data = _pipeline_output(pipeline, model, data)
    check_columns(model, data.n_columns, data.names)
    reading = read_model(model, data)
    classes = getattr(model, "classes_", None) if _is_classifier(model) else None
    labels = reading.output_labels
    if labels is None and (n_outputs := reading.forest.n_outputs) > 1:
        by_class = classes is not None and np.ndim(classes[0]) == 0 and len(classes) == n_outputs
        labels = tuple(np.asarray(classes).tolist() if by_class else range(n_outputs))
    return Trained(thaw(estimator), Model(reading.forest, reading.rules, pipeline), classes, labels)


def _pipeline_output(pipeline: Pipeline, model: Any, data: Data) -> Data:
    """Of the first rows, or of all if the reader may have to learn labels from them."""
    top = as_data(run_steps(pipeline, data.take(slice(_ROWS_FOR_COLUMNS)).on_host().source))
    reads_levels = library_of(model) == "catboost" and model.get_cat_feature_indices()
    if data.n_rows > _ROWS_FOR_COLUMNS and (top.label_columns or reads_levels):
        return as_data(run_steps(pipeline, data.on_host().source))
    return top


def _is_classifier(model: Any) -> bool:
    return hasattr(model, "predict_proba")  # older wrappers lack scikit-learn's tags


def train(estimator: Any, lesson: Lesson, seed: int | None) -> Trained:
    check_supported(unwrap(estimator)[1])
    estimator = clone(estimator)
    steps, model = unwrap(estimator)
    if seed is not None and model.get_params().get("random_state", seed) is None:
        model.set_params(random_state=seed)
    lesson = replace(lesson, data=lesson.data.on_host())

    classes = None
    if lesson.target is not None and lesson.target.ndim == 1 and _is_classifier(model):
        classes = find_classes(lesson.target)
        if _needs_class_codes(model, classes, lesson):
            _refuse_raw_validation(lesson, "the coding of the classes")
            lesson = _with_class_codes(lesson, classes)
            _code_class_weights(model, classes)
    if steps:
        _refuse_raw_validation(lesson, "the pipeline's earlier steps")

    trained = _fit(estimator, lesson)
    if classes is None:
        return trained
    labels = trained.output_labels and tuple(classes.tolist())
    return replace(trained, classes=classes, output_labels=labels)


def _needs_class_codes(model: Any, classes: NDArray[Any], lesson: Lesson) -> bool:
    """Labels are kept where the library takes them, as parameters may refer to them."""
    library = library_of(model)
    # LightGBM 4.7 codes the classes of y, but not those of eval_y.
    if library == "xgboost" or (library == "lightgbm" and lesson.validation):
        return not np.array_equal(classes, np.arange(len(classes)))
    return classes.dtype.kind == "f" and bool((classes % 1).any())


def _with_class_codes(lesson: Lesson, classes: NDArray[Any]) -> Lesson:
    assert lesson.target is not None
    validation = lesson.validation
    validation = validation and (validation[0], class_codes(validation[1], classes))
    return replace(lesson, target=class_codes(lesson.target, classes), validation=validation)


def _code_class_weights(model: Any, classes: NDArray[Any]) -> None:
    if isinstance(weights := model.get_params().get("class_weight"), dict):
        coded = {code: weights.get(label, 1) for code, label in enumerate(classes.tolist())}
        model.set_params(class_weight=coded)


def _refuse_raw_validation(lesson: Lesson, skipped: str) -> None:
    for name in lesson.fit_params:
        if name.rpartition("__")[2] in _RAW_VALIDATION_SETS:
            raise ValueError(f"{name} would skip {skipped}. Pass X_val and y_val instead.")


def _fit(estimator: Any, lesson: Lesson) -> Trained:
    if isinstance(estimator, Pipeline) and type(estimator).fit is Pipeline.fit:
        return _fit_pipeline(estimator, lesson)
    steps, model = unwrap(estimator)
    if steps or isinstance(estimator, Pipeline):  # it fits its steps in a way of its own
        if lesson.validation:
            raise ValueError(
                f"X_val cannot pass through the steps of this {type(estimator).__name__}. Leave "
                "it out, or use scikit-learn's own Pipeline as the estimator."
            )
        estimator.fit(lesson.data.source, lesson.target, **lesson.fit_params)
        return read(estimator, lesson.data)

    table = TrainingTable(model, lesson.data, lesson.fit_params)
    if not table.is_unchanged:
        _refuse_raw_validation(lesson, "the coding of the table's columns")
    params, fit_params = table.settings(lesson.data.n_columns)
    if lesson.validation:
        X_val, y_val = table.convert(lesson.validation[0].on_host()), lesson.validation[1]
        more_params, more = early_stopping_settings(model, X_val, y_val, lesson.fit_params)
        params, fit_params = params | more_params, fit_params | more
    model.set_params(**params)
    X = table.convert(lesson.data)
    estimator.fit(X, lesson.target, **(fit_params | lesson.fit_params))
    trained = read(estimator, as_data(X))
    rules = table.restore_labels(trained.model.rules)
    return replace(trained, model=replace(trained.model, rules=rules))


def _fit_pipeline(pipeline: Pipeline, lesson: Lesson) -> Trained:
    """Fits the earlier steps apart, so that a validation set can go through them too."""
    head = pipeline[:-1]
    head_params, last_params = _divide_params(pipeline, lesson.fit_params)
    lesson = replace(lesson, fit_params=last_params)
    if head.steps:
        X = head.fit_transform(lesson.data.source, lesson.target, **head_params)
        pipeline.steps[:-1] = head.steps  # a pipeline with `memory` fits clones of its steps
        validation = lesson.validation
        if validation:
            validation = as_data(run_steps(head, validation[0].on_host().source)), validation[1]
        lesson = replace(lesson, data=as_data(X), validation=validation)
    trained = _fit(pipeline.steps[-1][1], lesson)
    steps = unwrap(pipeline)[0]
    model = replace(trained.model, steps=Pipeline(steps) if steps else None)
    return replace(trained, estimator=pipeline, model=model)


def _divide_params(
    pipeline: Pipeline, params: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those for the earlier steps, and those for the last."""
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
