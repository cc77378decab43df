"""The error for an unsupported object is short, and is about that object."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

from skshap_gpu import ShapTransformer, TreeExplainer

X = np.eye(3)


def subclass_of(module, name):
    """An object of a user's subclass of a class with this name, which stands in for a library's."""
    return type("Mine", (type(name, (), {"__module__": module}),), {})()


@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        (Ridge(), "Use a tree model of XGBoost, LightGBM"),
        (Ridge().fit(X, X[0]), "convert it to ONNX"),
        (X, "it is a table"),
        ({"tree": []}, 'under the key "trees"'),
        (
            SimpleNamespace(inner=DecisionTreeRegressor().fit(X, X[0])),
            "attribute inner is a fitted",
        ),
        (SimpleNamespace(inner=DecisionTreeRegressor()), "Use a tree model"),
        (subclass_of("skforecast.base._forecaster_base", "ForecasterBase"), "forecaster.estimator"),
        (subclass_of("darts.models.forecasting.sklearn_model", "SKLearnModel"), "get_estimator"),
        (subclass_of("darts.models.forecasting.arima", "ARIMA"), "Use a tree model"),
        (subclass_of("sktime.forecasting.compose._reduce", "_Reducer"), "forecaster.estimator_"),
        (subclass_of("autogluon.tabular.predictor.predictor", "TabularPredictor"), "load_model"),
        (subclass_of("flaml.automl.automl", "AutoML"), "automl.model.estimator"),
        (subclass_of("tpot.tpot_estimator.estimator", "TPOTEstimator"), "fitted_pipeline_"),
        (subclass_of("h2o.automl._estimator", "H2OAutoML"), "leader.predict_contributions"),
    ],
)
def test_the_remedy_suits_the_object(model, remedy):
    for explain in (TreeExplainer, lambda given: ShapTransformer(given).fit(X, X[0])):
        with pytest.raises(TypeError, match=f"is not a supported tree model: .*{remedy}") as raised:
            explain(model)
        assert len(str(raised.value)) < 400
