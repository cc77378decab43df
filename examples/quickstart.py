"""SHAP values as the features of a linear model, on a GPU if there is one."""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from skshap_gpu import ShapTransformer

data = load_breast_cancer()
X_train, X_test, y_train, y_test = train_test_split(data.data, data.target, random_state=0)

pipeline = Pipeline([("scale", StandardScaler()), ("shap", ShapTransformer())])
train_values = pipeline.fit_transform(X_train, y_train)
values = pipeline.transform(X_test)
print(f"Explained {values.shape[0]} test rows, with {values.shape[1]} values each.")

shap, scaled = pipeline["shap"], pipeline["scale"].transform(X_test)
log_odds = shap.estimator_.booster_.predict(scaled, raw_score=True)
error = np.abs(values.sum(axis=1) + shap.expected_value_ - log_odds).max()
print(f"They add up to the model's log-odds to within {error:.0e}.")

print("Largest mean absolute values:")
for column in np.argsort(-shap.feature_importances_)[:3]:
    print(f"  {data.feature_names[column]:<22}{shap.feature_importances_[column]:.2f}")

linear = LogisticRegression().fit(train_values, y_train)
print(f"Test accuracy of a logistic regression on them: {linear.score(values, y_test):.3f}")

# The default, device="auto", used the GPU exactly if asking for one succeeds.
try:
    shap.set_params(device="cuda").transform(scaled[:1])
    print("Device: GPU")
except RuntimeError:
    print("Device: CPU (skshap_gpu.show_versions() says why there is no GPU)")
