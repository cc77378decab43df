"""Tune a tree model whose SHAP values feed a linear model."""

from example_data import command_line, load
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline

from skshap_gpu import ShapTransformer

X, y = load(command_line(__doc__).parse_args().csv)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)

# The linear model learns from out-of-fold values, which are like those that new rows will get.
pipeline = Pipeline([("shap", ShapTransformer()), ("linear", LogisticRegression())])
grid = {"shap__estimator__max_depth": [2, 4]}
search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=3, n_jobs=2).fit(X_train, y_train)

print(f"Best parameters: {search.best_params_}")
print(f"Test log loss: {-search.score(X_test, y_test):.3f}")
