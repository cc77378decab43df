"""The recipes of docs/more-models.md run, each with only the libraries that it needs."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from lightgbm import Booster

from skshap_gpu import ShapTransformer

PAGE = Path(__file__).parents[2] / "docs" / "more-models.md"


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_section(heading):
    section, names = PAGE.read_text(encoding="utf-8").split(f"## {heading}\n")[1], {}
    for block in re.findall(r"```python\n(.*?)```", section.split("\n## ")[0], re.S):
        exec(block, names)
    return names


def test_why_scores_changed():
    names = run_section("Why scores changed between two models")
    assert len(names["reasons"]) == 30
    assert "s5" in set(names["reasons"]["feature"])  # which only the new model reads


@pytest.mark.slow
def test_a_forecaster():
    pytest.importorskip("mlforecast")
    names = run_section("A forecaster")
    explained, forecaster = names["explained"], names["forecaster"]
    np.testing.assert_allclose(
        explained.filter(like="shap").sum(axis=1), explained["trees"], 0, 1e-4
    )
    with pytest.raises(TypeError, match=r"Pass forecaster\.models_\[name\]"):
        ShapTransformer(forecaster).fit()
    past = forecaster.preprocess(names["series"])[forecaster.ts.features_order_]
    predicted = forecaster.models_["trees"].predict(past)
    np.testing.assert_allclose(names["t"].transform(past).sum(axis=1), predicted, 0, 1e-4)


@pytest.mark.slow
def test_from_files_to_a_file_in_bounded_memory(monkeypatch):
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    names = run_section("From files to a file")
    rows, values = pd.read_parquet("rows.parquet"), pd.read_parquet("values.parquet")
    assert values.pop("id").equals(rows["id"])
    theirs = Booster(model_file="model.txt").predict(names["X"], pred_contrib=True)
    np.testing.assert_allclose(values, theirs[:, :-1], atol=1e-3)

    # Python's tracer does not see Arrow's memory, so that is noted at each batch.
    peaks, held_by_arrow, transform = [], [], ShapTransformer.transform

    def noting(self, batch):
        held_by_arrow.append(pa.total_allocated_bytes())
        return transform(self, batch)

    monkeypatch.setattr(ShapTransformer, "transform", noting)
    for n_rows in (10_000, 100_000):
        many = rows.sample(n_rows, replace=True, random_state=0).assign(id=np.arange(n_rows))
        many.to_parquet("many.parquet", index=False, row_group_size=5_000)
        before = pa.total_allocated_bytes()
        tracemalloc.start()
        try:
            names["explain_file"]("model.txt", "many.parquet", "out.parquet", batch_size=2_500)
            peaks.append(tracemalloc.get_traced_memory()[1] + max(held_by_arrow) - before)
        finally:
            tracemalloc.stop()
    np.testing.assert_array_equal(pd.read_parquet("out.parquet")["id"], many["id"])
    assert peaks[1] < 1.5 * peaks[0]
