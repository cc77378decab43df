"""Keep the columns with the largest SHAP values, at once or one step at a time."""

import numpy as np
from example_data import command_line, load
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

from skshap_gpu import ShapTransformer

X, y = load(command_line(__doc__).parse_args().csv)

at_once = SelectFromModel(ShapTransformer(), max_features=4, threshold=-np.inf).fit(X, y)
print("SelectFromModel keeps:", ", ".join(at_once.get_feature_names_out()))

# RFE itself takes only numbers.
to_numbers = make_column_transformer(
    (OrdinalEncoder(), make_column_selector(dtype_exclude="number")),
    remainder="passthrough",
    verbose_feature_names_out=False,
)
stepwise = make_pipeline(to_numbers, RFE(ShapTransformer(), n_features_to_select=4, step=2))
print("RFE keeps:", ", ".join(stepwise.fit(X, y).get_feature_names_out()))
