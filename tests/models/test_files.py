"""Saved models, and fit with no rows."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from transformer_helpers import (
    NO_WARNINGS,
    assert_close,
    numbers,
    one_hot,
    people,
    small_model,
    totals,
)

from skshap_gpu import ShapTransformer

CELLS, Y = numbers()
X = pd.DataFrame(CELLS, columns=["a", "b c", "d_e", "f"])
LIBRARIES = {"json": "xgboost", "ubj": "xgboost", "txt": "lightgbm", "cbm": "catboost"}


def saved(suffix, folder, rows=X, y=Y):
    model, path = small_model(LIBRARIES[suffix]).fit(rows, y), folder / f"model.{suffix}"
    getattr(model, "booster_", model).save_model(str(path))
    return model, path


@NO_WARNINGS
@pytest.mark.parametrize("suffix", LIBRARIES)
def test_a_saved_model_with_no_rows(suffix, tmp_path, device):
    model, path = saved(suffix, tmp_path)
    shap = clone(ShapTransformer(str(path), device=device)).fit()
    assert_close(totals(ShapTransformer([path, path]).fit(X), X), model.predict(X))
    path.unlink()
    assert_close(totals(pickle.loads(pickle.dumps(shap)), X), model.predict(X))
    assert shap.n_features_in_ == 4
    assert shap.get_feature_names_out()[2] == "shap_d_e"
    with pytest.raises(ValueError, match="feature names"):
        shap.transform(X.iloc[:, ::-1])


@pytest.mark.parametrize("suffix", LIBRARIES)
def test_a_damaged_file(suffix, tmp_path):
    _, path = saved(suffix, tmp_path)
    whole = path.read_bytes()
    for damaged in (b"", pickle.dumps([1]), *(whole[: len(whole) * k // 9] for k in range(1, 9))):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=rf"model\.{suffix}' is damaged"):
            ShapTransformer(path).fit()


@pytest.mark.parametrize(
    ("suffix", "sound", "damaged"),
    [
        ("txt", b"[top_k: 20]", b"[top_k"),
        ("json", b'"parents":[2147483647,0,', b'"parents":[2147483647,99999999,'),
    ],
)
def test_damage_that_would_crash_the_library(suffix, sound, damaged, tmp_path):
    _, path = saved(suffix, tmp_path)
    path.write_bytes(path.read_bytes().replace(sound, damaged))
    with pytest.raises(ValueError, match="is damaged"):
        ShapTransformer(path).fit()


def test_lightgbms_labels_and_windows_line_endings(tmp_path):
    frame, y = people()
    frame = frame.astype({"job": "category", "town": "category"})
    model, path = saved("txt", tmp_path, frame, y)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert_close(totals(ShapTransformer(path).fit(), frame), model.predict(frame))


def test_a_missing_file_and_an_unknown_one(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.txt"):
        ShapTransformer(tmp_path / "absent.txt").fit()
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(small_model("forest").fit(X, Y)))
    for name in (tmp_path / "model.pkl", "lightgbm"):
        with pytest.raises(ValueError, match=r"\.cbm for CatBoost.*only if you trust it"):
            ShapTransformer(name).fit(X, Y)


@NO_WARNINGS
@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_a_file_that_stopped_early_predicts_as_its_saver_does(suffix, tmp_path):
    path, rows = tmp_path / f"model.{suffix}", X.assign(kind=(np.median(Y) < Y) * 1)
    rows["kind"] = rows["kind"].astype("category").cat.rename_categories(["low", "high"])
    model = small_model("xgboost", early_stopping_rounds=2, enable_categorical=True)
    model.fit(rows, Y, eval_set=[(rows, -Y)], verbose=False).save_model(path)
    transformer = ShapTransformer(path).fit(rows)
    assert_close(totals(transformer, rows), model.predict(rows))
    with pytest.raises(ValueError, match="feature names"):
        ShapTransformer(path).fit(rows.iloc[:, ::-1])

    model.get_booster().save_model(path)
    with pytest.warns(UserWarning, match="A Booster saved the file"):
        transformer = ShapTransformer(path).fit(rows)
    assert_close(totals(transformer, rows), model.get_booster().inplace_predict(rows))


def test_a_file_from_a_newer_xgboost_is_not_called_damaged(tmp_path):
    _, path = saved("json", tmp_path)
    document = json.loads(path.read_text()) | {"version": [99, 1, 0]}
    del document["learner"]["learner_model_param"]
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"newer release, XGBoost 99\.1.*Upgrade XGBoost"):
        ShapTransformer(path).fit()


@NO_WARNINGS
def test_a_pipeline_with_no_rows(device):
    frame, y = people()
    model = make_pipeline(one_hot(0), small_model("histogram"))
    shap, with_rows = (ShapTransformer(model.fit(frame, y), device=device) for _ in range(2))
    np.testing.assert_array_equal(shap.fit().transform(frame), with_rows.fit_transform(frame))
    assert shap.get_feature_names_out().tolist() == with_rows.get_feature_names_out().tolist()
    assert shap.feature_names_in_.tolist() == list(frame)


def test_what_needs_rows_says_so():
    model = small_model("forest").fit(X, Y)
    for option in ("background", "interactions"):
        with pytest.raises(ValueError, match=f"{option}=2 chooses by the rows of X"):
            ShapTransformer(model, **{option: 2}).fit()
    with pytest.raises(AttributeError, match="Pass X to fit"):
        _ = ShapTransformer(model, background=X).fit().feature_importances_
    for unfitted in (None, clone(model)):
        with pytest.raises(ValueError, match="needs X to train"):
            ShapTransformer(unfitted).fit()
    with pytest.raises(ValueError, match="does not record which columns"):
        ShapTransformer(make_pipeline(FunctionTransformer(np.sin), model)).fit()
