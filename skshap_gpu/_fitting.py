"""The steps of ``fit``, from a transformer's parameters and data to its fitted state."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from skshap_gpu._columns import Columns
from skshap_gpu._engines._engine import Effort, Engine
from skshap_gpu._engines._threads import count_threads
from skshap_gpu._explainer import Explainer, home_of
from skshap_gpu._fitted import Fitted, choose_pairs, draw_sample, pose_question
from skshap_gpu._forest import Indices
from skshap_gpu._inputs import Data, as_data
from skshap_gpu._memory import allocate_result
from skshap_gpu._pipelines._wrappers import is_trained, needs_target
from skshap_gpu._selection import chosen_outputs, describe_features, group_features, is_integer
from skshap_gpu._training._default_model import default_model, resolve_task
from skshap_gpu._training._folds import make_folds, match_groups
from skshap_gpu._training._routing import route
from skshap_gpu._training._targets import as_target
from skshap_gpu._training._train import Lesson, Trained, read, train


class Fitting:
    """One call of ``fit``. ``settings`` is the transformer, and is only read."""

    def __init__(
        self,
        settings: Any,
        data: Data,
        y: Any,
        fit_params: dict[str, Any],
        default_model_params: dict[str, Any],
    ) -> None:
        self._settings, self._data = settings, data
        self._n_threads = count_threads(settings.n_jobs)
        self._seed = None
        if settings.random_state is not None:
            seed = settings.random_state
            self._seed = int(seed if is_integer(seed) else check_random_state(seed).randint(2**31))
        model_params, self._split_params, validation = route(settings, fit_params)

        self._estimator = estimator = settings.estimator
        if is_trained(estimator):
            if settings.cv is not None:
                raise ValueError(
                    "cv trains a model for each fold, but the estimator is already fitted. Pass "
                    "an unfitted estimator, or set cv=None."
                )
            self.trained = read(estimator, data)
        else:
            target = as_target(y, data.n_rows) if needs_target(estimator) else None
            if estimator is None:
                assert target is not None
                task = resolve_task(settings.task, y, target)
                self._estimator = default_model(task, data.n_rows, self._n_threads)
                self._estimator.set_params(**default_model_params)
            self._lesson = Lesson(data, target, model_params, self._validation_set(**validation))
            self.trained = train(self._estimator, self._lesson, self._seed)
        self.fitted = self._prepare(self.trained)

    def _validation_set(self, X_val: Any = None, y_val: Any = None) -> Any:
        if X_val is None:
            return None
        data = self._like_fit_data(X_val, "X_val")
        return data, as_target(y_val, data.n_rows, "y_val")

    def _like_fit_data(self, table: Any, name: str) -> Data:
        try:
            data, expected = as_data(table), self._data
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name} must be a table like X, and not empty. {error}") from None
        if not data.n_rows:
            raise ValueError(f"{name} is empty. Give it at least one row.")
        if data.n_columns != expected.n_columns:
            difference = f"has {data.n_columns} columns, but X has {expected.n_columns}"
        elif data.names and expected.names and data.names != expected.names:
            found, wanted = next(
                pair for pair in zip(data.names, expected.names, strict=True) if pair[0] != pair[1]
            )
            difference = f"has the column {found!r} where X has {wanted!r}"
        else:
            return data
        raise ValueError(f"{name} {difference}. Give it the same columns, in the same order.")

    def _explainer(self, trained: Trained, data: Data, outputs: Indices) -> Explainer:
        settings, background = self._settings, self._settings.background
        if is_integer(background):
            if background < data.n_rows:
                rows = check_random_state(self._seed).choice(data.n_rows, background, False)
                data = data.take(np.sort(rows))
            background = data
        elif background is not None:
            background = self._like_fit_data(background, "background")
        question = pose_question(
            trained.model, outputs, background, settings.attribution, settings.model_output
        )
        return Explainer(trained.model, question)

    def _prepare(self, trained: Trained) -> Fitted:
        settings, model, labels = self._settings, trained.model, trained.output_labels
        sample = draw_sample(model, self._data)
        outputs = chosen_outputs(settings.outputs, labels, trained.classes)
        explainer = self._explainer(trained, self._data, outputs)
        features = describe_features(model, self._data)
        group_of, names = group_features(settings.feature_groups, features)
        columns = Columns(group_of, len(names), len(outputs), (), bool(settings.include_bias))
        pairs = choose_pairs(
            settings.interactions, explainer, columns, names, sample, self._n_threads
        )
        columns = replace(columns, pairs=pairs)
        return Fitted(
            explainer=explainer,
            columns=columns,
            expected_value=explainer.plan.expected_value(columns, self._n_threads),
            features=features,
            group_names=names,
            output_labels=labels and tuple(labels[output] for output in outputs),
            sample=sample,
        )

    def out_of_fold_values(self, engine: Engine, effort: Effort) -> Any:
        """``transform``'s columns, each row's from the model of the fold that left it out."""
        data, columns = self._data, self.fitted.columns
        target = self._lesson.target
        stratify = self.trained.classes is not None and target is not None and target.ndim == 1
        folds = make_folds(
            self._settings.cv, self._lesson, self._split_params, stratify, self._seed
        )
        with home_of(data):
            values = allocate_result(data.n_rows, columns.count, data.output_dtype, data.xp)
            for lesson, rows in folds:
                if stratify:
                    self._check_classes(lesson)
                fold = self._fit_fold(lesson)
                values[rows] = fold.values(data.take(rows), fold.columns, engine, effort)
        return values

    def _check_classes(self, lesson: Lesson) -> None:
        assert lesson.target is not None
        if len(absent := np.setdiff1d(self.trained.classes, lesson.target)):
            raise ValueError(
                f"A fold's training rows lack the class {absent.tolist()[0]!r}. Use a stratified "
                "splitter, or merge or drop the rarest classes."
            )

    def _fit_fold(self, lesson: Lesson) -> Fitted:
        whole, trained = self.fitted, train(self._estimator, lesson, self._seed)
        explainer = self._explainer(trained, lesson.data, whole.explainer.question.outputs)
        features = describe_features(trained.model, lesson.data, whole.features.input_names)
        if isinstance(self._settings.feature_groups, str):
            group_of = group_features("input", features)[0]
        else:
            group_of = match_groups(features, whole.features, whole.columns.group_of)
        columns = replace(whole.columns, group_of=group_of)
        expected = explainer.plan.expected_value(columns, self._n_threads)
        return Fitted(
            explainer, columns, expected, features, whole.group_names, whole.output_labels
        )
