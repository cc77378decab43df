"""Draw shap's beeswarm, bar, waterfall and scatter plots."""

from pathlib import Path

import matplotlib.pyplot as plt
import shap
from example_data import command_line, load

from skshap_gpu import ShapTransformer

parser = command_line(__doc__)
parser.add_argument("--folder", type=Path, default=Path("plots"), help="for the pictures")
arguments = parser.parse_args()
arguments.folder.mkdir(parents=True, exist_ok=True)
X, y = load(arguments.csv)

transformer = ShapTransformer(verbose=True).fit(X, y)
explanation = transformer.explain(X.head(2000))
strongest = X.columns[transformer.feature_importances_.argmax()]


def save(name):
    path = arguments.folder / f"{name}.png"
    plt.savefig(path, dpi=80, bbox_inches="tight")
    plt.close("all")
    print(f"Wrote {path}")


shap.plots.beeswarm(explanation, max_display=6, plot_size=(8, 3), show=False)
save("beeswarm")
shap.plots.bar(explanation, show=False)
save("bar")
shap.plots.waterfall(explanation[0], show=False)
save("waterfall")
shap.plots.scatter(explanation[:, strongest], show=False)
save("scatter")
