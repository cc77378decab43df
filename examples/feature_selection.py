"""Add columns of noise to a table, and keep only those that lower the held-out loss."""

import numpy as np
import pandas as pd
from example_data import command_line, load

from skshap_gpu import ShapSelector

X, y = load(command_line(__doc__).parse_args().csv)
rng = np.random.default_rng(0)
X = X.assign(**{f"noise {i}": rng.normal(size=len(X)) for i in range(3)})

selector = ShapSelector(random_state=0).fit(X, y)
figures = {"score": selector.scores_, "error": selector.standard_errors_, "p": selector.pvalues_}
print(pd.DataFrame(figures, X.columns).sort_values("score", ascending=False).round(4))
print("Kept:", ", ".join(selector.get_feature_names_out()))
