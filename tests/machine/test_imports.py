"""A job imports only what it needs, and says what it lacks."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from skshap_gpu import ShapTransformer, TreeExplainer

pytestmark = pytest.mark.slow


def packages_after(code, *arguments):
    """The slow ones to import are scikit-learn's and SciPy's public modules."""
    command = [sys.executable, "-c", f"import sys\n{code}\nprint(*sys.modules)", *arguments]
    names = (name.split(".")[:2] for name in subprocess.check_output(command, text=True).split())
    public = [name for name in names if not any(part.startswith("_") for part in name)]
    found = {".".join(name) if name[0] in ("sklearn", "scipy") else name[0] for name in public}
    return found - {"skshap_gpu", "sklearn.frozen", "narwhals", "psutil", *sys.stdlib_module_names}


def test_importing_the_classes():
    ours = packages_after("from skshap_gpu import ShapTransformer, TreeExplainer")
    assert ours <= packages_after("import sklearn.base")


@pytest.mark.parametrize("face", ["transformer", "explainer"])
def test_serving_from_a_pickle(face, tmp_path):
    xgboost = pytest.importorskip("xgboost")
    X = np.random.default_rng(0).normal(size=(100, 3))
    model = xgboost.train({}, xgboost.DMatrix(X, X[:, 0]), 3)
    served = ShapTransformer(model, device="cpu").fit(X)
    if face == "explainer":
        served = TreeExplainer(model, device="cpu")
    load = "import pickle, sklearn.base; served = pickle.load(open(sys.argv[1], 'rb'))"
    (path := tmp_path / "served.pkl").write_bytes(pickle.dumps(served))
    ours = packages_after(f"{load}; served.shap_values([[1.0, 2.0, 3.0]])", path)
    path.write_bytes(pickle.dumps(model))
    assert ours <= packages_after(load, path)


@pytest.mark.parametrize("built", ["csrc", "_machine._host", "_machine._cpu_scalar"])
def test_a_checkout_that_hides_the_installed_package(built):
    code = (
        f"import sys; sys.modules['skshap_gpu.{built}'] = None\n"
        "from sklearn.tree import DecisionTreeRegressor\n"
        "from skshap_gpu import ShapTransformer\n"
        "ShapTransformer(DecisionTreeRegressor(), device='cpu').fit_transform([[0], [1]], [0, 1])"
    )
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "start Python elsewhere" in errors.splitlines()[-1]
