"""Give the reasons for a pipeline's decisions, in terms of the columns that it was given."""

from example_data import command_line, load
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder

from skshap_gpu import ShapTransformer

X, y = load(command_line(__doc__).parse_args().csv)
X_train, X_new, y_train, _ = train_test_split(X, y, stratify=y, random_state=0)

# As in a scorecard, each column becomes several indicators: one for each label or band.
bands = make_pipeline(SimpleImputer(), KBinsDiscretizer(6, strategy="uniform"))
indicators = make_column_transformer(
    (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    (bands, make_column_selector(dtype_include="number")),
)
model = make_pipeline(indicators, LGBMClassifier(verbose=-1)).fit(X_train, y_train)

# Each input column is one player, and the values are the Shapley values of the probability itself.
shap = ShapTransformer(
    model,
    background=100,
    model_output="probability",
    feature_groups="input",
    group_method="joint",
    random_state=0,
).fit(X_train)

# The values explain classes_[1], so negative ones are the reasons for classes_[0].
declined = X_new[shap.predict_output(X_new) < 0.5].head(5)
names, values = shap.top_features(declined, k=3, direction="negative")

for (index, row), reasons, sizes in zip(declined.iterrows(), names, values, strict=True):
    print(f"Row {index} is put in class {model.classes_[0]} because of:")
    for name, size in zip(reasons, sizes, strict=True):
        if name is not None:
            print(f"  {name} = {row[name]} ({size:+.3f} in probability)")
