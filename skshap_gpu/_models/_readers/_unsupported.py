"""The error for an object that no reader takes, with the remedy that suits that object."""

from __future__ import annotations

import inspect
from typing import Any

from skshap_gpu._common import class_names, package_of

_HOLDS = "it only holds the model."
_FORECASTS = "a forecaster only holds the model, which reads lags and other features."
# Each key is a class, or a package for all of its classes. The first match along an object's bases
# counts, and a class before a package.
_WAYS_IN = {
    "mlforecast.MLForecast": (
        f"{_FORECASTS} Pass forecaster.models_[name], and explain the rows "
        "forecaster.preprocess(df)[forecaster.ts.features_order_]."
    ),
    "mlforecast.AutoMLForecast": (
        f"{_HOLDS} Take the forecaster from auto.models_[name], and pass its models_[name]."
    ),
    "skforecast": (
        f"{_FORECASTS} If that is a tree model, pass forecaster.estimator, or "
        "forecaster.estimators_[step] for a direct forecaster, and explain the rows of "
        "create_train_X_y or create_predict_X."
    ),
    "darts.SKLearnModel": (
        f"{_FORECASTS} Pass forecaster.get_estimator(horizon=0, target_dim=0), whose columns are "
        "forecaster.lagged_feature_names."
    ),
    **dict.fromkeys(
        ("sktime._Reducer", "sktime._ReducerMixin"),
        f"{_FORECASTS} Pass forecaster.estimator_, or one of forecaster.estimators_ if it has a "
        "model for each step.",
    ),
    "autogluon.TabularPredictor": (
        f"{_HOLDS} For a name in predictor.model_names() that is one tree model, take "
        "inner = predictor._trainer.load_model(name). Pass inner.model, and explain the rows of "
        "inner.preprocess(predictor.transform_features(X))."
    ),
    "flaml.AutoML": (
        f"{_HOLDS} Pass automl.model.estimator, and explain the rows of "
        "automl.model.preprocess(automl.preprocess(X))."
    ),
    "flaml.BaseEstimator": f"{_HOLDS} Pass its attribute estimator.",
    "pycaret._PyCaretExperiment": (
        f"{_HOLDS} Pass the model that compare_models or create_model returns, and explain the "
        'rows of get_config("X_train_transformed").'
    ),
    **dict.fromkeys(
        ("tpot.TPOTEstimator", "tpot.TPOTEstimatorSteadyState", "tpot.TPOTBase"),
        f"{_HOLDS} Pass its fitted_pipeline_.",
    ),
    "h2o.H2OAutoML": (
        "its models live in the H2O cluster, where skshap_gpu cannot read them. Call "
        "automl.leader.predict_contributions(frame) for H2O's own values."
    ),
    "h2o.ModelBase": (
        "it lives in the H2O cluster, where skshap_gpu cannot read it. If it is made of trees, "
        "call its predict_contributions(frame) for H2O's own values."
    ),
    "onnxruntime.InferenceSession": (
        "a session does not show its trees. Pass the path of the .onnx file, or the onnx model."
    ),
    "builtins.bytes": "pass the path of a saved model, and not the file's contents.",
    "builtins.dict": 'a dict must hold its trees under the key "trees", as in shap.',
    **dict.fromkeys(
        ("numpy.ndarray", "pandas.DataFrame", "polars.DataFrame", "pyarrow.Table"),
        "it is a table. Pass the model here, and the rows afterwards.",
    ),
}
_TREES_ONLY = (
    "exact tree SHAP values need a sum of trees that skshap_gpu can read. Use a tree model of "
    "XGBoost, LightGBM, CatBoost or scikit-learn, or another one listed in docs/models.md. If it "
    'is made of trees, convert it to ONNX, or write them as shap\'s {"trees": [...]}.'
)


def unsupported(model: Any, readable_parts: list[str]) -> TypeError:
    """``readable_parts`` names the attributes of the model that a reader would take."""
    if isinstance(model, type):
        return TypeError(f"Pass a model, such as {model.__name__}(), and not its class.")
    if inspect.isroutine(model):
        return TypeError(
            "Pass the model itself, and not a function such as its predict: the values come from "
            "its trees. Choose their units with model_output."
        )
    kind = type(model)
    keys = (*class_names(model), *map(package_of, kind.__mro__))
    reason = next(filter(None, map(_WAYS_IN.get, keys)), None)
    if reason is None and readable_parts:
        reason = (
            "skshap_gpu does not know how it predicts. Its attribute "
            f"{readable_parts[0]} is a fitted tree model, which you can explain on the rows that "
            "it receives."
        )
    return TypeError(
        f"{kind.__module__}.{kind.__name__} is not a supported tree model: {reason or _TREES_ONLY}"
    )
