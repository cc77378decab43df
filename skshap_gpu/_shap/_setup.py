"""From ``TreeExplainer``'s arguments to a fitted transformer."""

from __future__ import annotations

from typing import Any

from sklearn.exceptions import NotFittedError

from skshap_gpu._explain._request import check_takes_background
from skshap_gpu._models._files import has_path, is_path, load_if_saved
from skshap_gpu._models._given import may_take_documents, states_columns
from skshap_gpu._models._pipelines._unwrap import is_trained, unwrap
from skshap_gpu._models._read import predicts_probabilities, preview
from skshap_gpu._models._wrappers._kinds import is_collection, wrapper_of
from skshap_gpu._models._wrappers._support import check_explainable
from skshap_gpu._shap._background import as_background
from skshap_gpu._shap._first_trees import to_best_round
from skshap_gpu._shap._options import TRANSFORMER_OUTPUTS
from skshap_gpu._shap._transformers import Transformers, check_rows
from skshap_gpu._sklearn._inside import Inside


def set_up(model: Any, data: Any, model_output: str, **run_options: Any) -> Transformers:
    check_explainable(model)
    if not is_trained(model):
        raise NotFittedError(f"This {type(model).__name__} is not fitted. Train it first.")
    whole = load_if_saved(model)
    if model_output == "predict" and predicts_probabilities(unwrap(whole)[1]):
        raise ValueError(
            'model_output="predict" needs a regressor, as a class is no sum. Use "predict_proba" '
            'or "raw".'
        )
    transformers = Transformers(whole, None, None, _transformer_output(whole, model_output))
    rows = None
    if data is not None:
        rows, transformers.weights = as_background(data, may_take_documents(whole))
        transformers.background = rows.source
    if data is not None or states_columns(whole):
        is_saved = all(map(is_path, model if isinstance(model, list | tuple) else [model]))
        usual = transformers.fit(_as_explained(model, whole), None, not is_saved, **run_options)
        if rows is not None and rows.names:
            check_rows(usual, Inside(usual).table(rows.source), rows)
        transformers.usual = usual
    return transformers


def check_background_would_help(model: Any, model_output: str) -> None:
    """So that nobody is sent for a background that the model then refuses."""
    check_explainable(model)
    if is_trained(model):
        subject = f'model_output="{model_output}" needs a background, which'
        check_takes_background(preview(model), subject)


def _as_explained(given: Any, loaded: Any) -> Any:
    """A file keeps every round, as its loader has warned."""
    if not has_path(given):
        return to_best_round(given)
    return loaded if is_path(given) else list(map(_as_explained, given, loaded))


def _transformer_output(model: Any, model_output: str) -> str:
    inner = unwrap(model)[1]
    if model_output == "log_loss" and wrapper_of(inner) and not is_collection(inner):
        # A mean of predictions has a loss, but may have no raw output.
        return "probability" if predicts_probabilities(inner) else "response"
    return TRANSFORMER_OUTPUTS[model_output]
