"""Every public class loads, whole, as each release pickled it."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import skshap_gpu

pytest.importorskip("pandas")
from make_release_pickles import results

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
PICKLES = sorted(Path(__file__).parent.glob("release_*/*.pkl"))
NEED_SHAP = [path for path in PICKLES if path.stem == "accelerated"]


def test_every_public_class_has_a_sample():
    classes = {name for name in skshap_gpu.__all__ if isinstance(getattr(skshap_gpu, name), type)}
    loaded = [pickle.loads(path.read_bytes()) for path in PICKLES if path not in NEED_SHAP]
    assert {type(sample).__name__ for sample in loaded} == classes


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=pytest.mark.slow if path in NEED_SHAP else ()) for path in PICKLES],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_released_pickle_gives_its_results(path):
    if path in NEED_SHAP:
        pytest.importorskip("shap")
    found = results(pickle.loads(path.read_bytes()))
    for name, recorded in json.loads(path.with_suffix(".json").read_text()).items():
        if np.asarray(recorded).dtype.kind == "f":
            scale = np.abs(recorded).max()
            np.testing.assert_allclose(found[name], recorded, atol=1e-5 * scale, rtol=0)
        else:
            assert found[name] == recorded
