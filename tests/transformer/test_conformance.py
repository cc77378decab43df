"""What scikit-learn asks of any transformer."""

import pytest
from sklearn.utils import estimator_checks
from transformer_helpers import quick, run_without

from skshap_gpu import ShapTransformer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.slow
def test_check_estimator():
    results = estimator_checks.check_estimator(ShapTransformer(), on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_set_output_transform_polars",
    ],
)
def test_feature_names_and_set_output(check):
    if "polars" in check:
        pytest.importorskip("polars")
    getattr(estimator_checks, check)("ShapTransformer", quick())


@pytest.mark.slow
def test_importing_the_package_imports_no_optional_library():
    # scikit-learn itself imports pandas, if that is installed.
    imported = run_without(("pandas",), "import sys, skshap_gpu; print(*sys.modules)").split()
    assert "skshap_gpu" in imported
    assert not {"catboost", "cupy", "lightgbm", "polars", "shap", "tqdm", "xgboost"} & set(imported)
