"""Write one page about a model, for a reviewer to open in a browser."""

from example_data import command_line, load
from sklearn.model_selection import train_test_split

from skshap_gpu import ShapReport, ShapTransformer

parser = command_line(__doc__)
parser.add_argument("--by", help="a column whose values divide the rows into segments")
parser.add_argument("--features", type=int, default=3, help="how many to show")
parser.add_argument("--page", default="report.html", help="the file to write")
arguments = parser.parse_args()
X, y = load(arguments.csv)

# Errors are judged on rows that the model has not seen.
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)
transformer = ShapTransformer().fit(X_train, y_train)

report = ShapReport(transformer, X_test, y_test, by=arguments.by, max_features=arguments.features)
report.save(arguments.page)
print(f"Wrote {arguments.page}")
