"""Find the pairs of features that act together, on data where the answer is known."""

import numpy as np
from sklearn.datasets import make_friedman1

from skshap_gpu import ShapTransformer

# y = 10 sin(pi x0 x1) + 20 (x2 - 0.5)^2 + 10 x3 + 5 x4, so only x0 and x1 interact.
X, y = make_friedman1(n_samples=2000, n_features=6, random_state=0)

shap = ShapTransformer(interactions=3).fit(X, y)
values = shap.transform(X)
print("Mean absolute value of each column:")
for name, size in zip(shap.get_feature_names_out(), np.abs(values).mean(axis=0), strict=True):
    print(f"  {name}  {size:.2f}")

matrix = shap.shap_interaction_values(X[:1])[0]
print(f"In the first row, the pair's column holds {values[0, 6]:.3f},")
print(f"which is its two entries in the full matrix: {matrix[0, 1]:.3f} and {matrix[1, 0]:.3f}.")
