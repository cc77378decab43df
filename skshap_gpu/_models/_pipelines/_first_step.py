"""What a pipeline's first step says of the input that it takes."""

from __future__ import annotations

from typing import Any

from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline

from skshap_gpu._inputs._no_rows import NoRows
from skshap_gpu._models._pipelines._steps import Steps, is_skipped


def first_step(steps: Steps) -> Any:
    """The one that meets the user's X, however deep it lies. None if there is none."""
    for _, step in steps:
        while isinstance(step, FrozenEstimator):
            step = step.estimator
        if isinstance(step, Pipeline | FeatureUnion):
            inner = first_step(step.steps if isinstance(step, Pipeline) else step.transformer_list)
            return step if inner is None else inner
        if not is_skipped(step):
            return step
    return None


def takes_dicts(step: Any) -> bool:
    return isinstance(step, DictVectorizer | FeatureHasher)


def takes_table(step: Any) -> bool:
    """Whether a fitted step is known to take rows and columns, and not documents."""
    return hasattr(step, "n_features_in_")


def columns_of(step: Any) -> NoRows | None:
    """Those that a fitted step takes, if it tells. Documents are one column."""
    if takes_table(step):
        names = getattr(step, "feature_names_in_", None)
        return NoRows(step.n_features_in_, None if names is None else tuple(names))
    is_vectorizer = takes_dicts(step) or isinstance(step, CountVectorizer | HashingVectorizer)
    return NoRows(1, None) if is_vectorizer else None
