"""LightGBM stores the name "a b" as "a_b", and its names still select a table's columns."""

import pickle

import numpy as np
import pandas as pd
import pytest
from transformer_helpers import NO_WARNINGS, assert_close, numbers, small_model, totals

from skshap_gpu import ShapTransformer

CELLS, Y = numbers()
X = pd.DataFrame(CELLS, columns=["a", "b c", "d_e", "f g_h"])
WIDER = X.assign(id=1).iloc[:, ::-1]


@NO_WARNINGS
def test_the_names_select_the_columns_in_either_spelling(tmp_path):
    model = small_model("lightgbm").fit(X, Y)
    model.booster_.save_model(path := tmp_path / "model.txt")
    fitted = ShapTransformer(path).fit()
    saved = pickle.dumps(fitted)
    assert b"StoredNames" not in saved
    for t in (fitted, pickle.loads(saved), ShapTransformer(model).fit()):
        names = t.feature_names_in_
        assert names.tolist() == ["a", "b_c", "d_e", "f_g_h"]
        assert names(WIDER.columns) == list(X)
        for frame in (WIDER, WIDER.rename(columns=lambda name: name.replace(" ", "_"))):
            assert_close(totals(t, frame[names]), model.predict(X))
        with pytest.raises(KeyError, match="f_g_h"):
            WIDER.assign(**{"f_g h": 0})[names]
        with pytest.raises(KeyError, match="b_c"):
            WIDER.drop(columns="b c")[names]


def test_names_that_were_given_or_not_changed_are_exact():
    for name, rows in (("lightgbm", X), ("forest", None)):
        names = ShapTransformer(small_model(name).fit(X, Y)).fit(rows).feature_names_in_
        assert type(names) is np.ndarray
        assert names.tolist() == list(X)
