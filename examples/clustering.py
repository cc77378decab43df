"""Cluster rows by why the model scores them as it does, without leaking their labels."""

from example_data import command_line, load
from sklearn.cluster import KMeans

from skshap_gpu import ShapTransformer

X, y = load(command_line(__doc__).parse_args().csv)

# fit_transform takes each row's values from a model that has not seen its label.
shap = ShapTransformer().set_output(transform="pandas")
values = shap.fit_transform(X, y)
clusters = KMeans(4, random_state=0).fit_predict(values)

positive = shap.classes_[1]
for cluster, members in values.groupby(clusters):
    share, means = (y[members.index] == positive).mean(), members.mean()
    drivers = ", ".join(f"{name} {means[name]:+.1f}" for name in means.abs().nlargest(2).index)
    print(f"Cluster {cluster}: {len(members)} rows, {share:.0%} in class {positive}; {drivers}")
