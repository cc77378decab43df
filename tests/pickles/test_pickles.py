"""Pickles from every released format load, whole."""

import copy
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from skshap_gpu import ShapTransformer
from skshap_gpu._explain._state import FORMAT

pytest.importorskip("pandas")
from make_pickles import columns_for, fitted_transformers, results

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
PICKLES = sorted(Path(__file__).parent.glob("format_*/*.pkl"))


def test_every_format_has_pickles():
    assert {path.parent.name for path in PICKLES} == {f"format_{n + 1}" for n in range(FORMAT)}


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_pickle_gives_its_values(path, device):
    shap = pickle.loads(path.read_bytes()).set_params(device=device)
    recorded = json.loads(path.with_suffix(".json").read_text())
    assert shap.get_feature_names_out().tolist() == recorded["names"]
    assert shap.get_params(deep=False).keys() == ShapTransformer().get_params().keys()
    assert type(shap.estimator_) is type(shap.estimator) or hasattr(shap.estimator_, "predict")
    for name, values in results(shap).items():
        scale = np.abs(recorded[name]).max()
        np.testing.assert_allclose(values, recorded[name], atol=1e-5 * scale, rtol=0)


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_pickle_keeps_the_estimator_contract(path):
    shap = pickle.loads(path.read_bytes())
    assert repr(shap).startswith("ShapTransformer(")
    assert shap.set_params(**shap.get_params()) is shap
    assert repr(clone(shap).get_params(deep=False)["outputs"]) == repr(shap.outputs)


@pytest.mark.parametrize("name", ShapTransformer().get_params())
def test_a_parameter_that_a_pickle_lacks_is_set_as_things_were(name):
    state, loaded = ShapTransformer().__getstate__(), ShapTransformer.__new__(ShapTransformer)
    del state[name]
    loaded.__setstate__(state)
    before = {"link_method": "rescale", "verbose": False}
    expected = ShapTransformer(**{name: before[name]} if name in before else {})
    assert loaded.get_params() == expected.get_params()


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy])
def test_a_copy_leaves_the_importances_for_later(make_copy):
    shap = fitted_transformers()["booster"]
    copied = make_copy(shap).set_params(n_jobs=1)
    assert shap._explainer.importances.known is None
    assert shap.n_jobs is None
    assert results(copied) == results(shap)


def test_a_pickle_names_no_private_class_and_keeps_the_bits(device):
    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith(("skshap_gpu.", "cupy"))
            return super().find_class(module, name)

    for shap in fitted_transformers().values():
        rows = columns_for(shap.set_params(device=device))
        values = shap.transform(rows)
        loaded = Reader(io.BytesIO(pickle.dumps(shap))).load()
        np.testing.assert_array_equal(loaded.transform(rows), values)


def test_a_newer_format_asks_for_an_upgrade():
    state = ShapTransformer().__getstate__() | {"_format": FORMAT + 1}
    with pytest.raises(ValueError, match=rf"format {FORMAT + 1}.*Upgrade"):
        ShapTransformer.__new__(ShapTransformer).__setstate__(state)


def test_a_pipeline_of_format_1_is_parted_from_its_estimator():
    shap = pickle.loads((Path(__file__).parent / "format_1" / "pipeline.pkl").read_bytes())
    rows = columns_for(shap)
    before = shap.transform(rows)
    shap.estimator_[0].fit(rows[:2])
    np.testing.assert_array_equal(shap.transform(rows), before)
    with pytest.raises(ValueError, match="order"):
        shap.transform(rows.iloc[:, ::-1])


def test_no_flipped_bit_in_an_array_goes_unnoticed():
    def arrays_in(value):
        if isinstance(value, np.ndarray) and value.size and value.dtype != object:
            yield value
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                yield from arrays_in(item)

    state = copy.deepcopy(fitted_transformers()["probability"].__getstate__())
    arrays, rng = list(arrays_in(state)), np.random.default_rng(0)
    assert len(arrays) > 15
    for array in arrays:
        cells = array.ravel("K").view(np.uint8)
        cells[place := rng.integers(len(cells))] ^= 1
        with pytest.raises(ValueError, match=r"damaged.*checksum"):
            ShapTransformer.__new__(ShapTransformer).__setstate__(state)
        cells[place] ^= 1
    ShapTransformer.__new__(ShapTransformer).__setstate__(state)
