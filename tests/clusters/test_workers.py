import pickle
import subprocess
import sys

import pytest

pytest.importorskip("pandas")

import cluster_cases as cases

import skshap_gpu
from skshap_gpu import ShapTransformer, _workers
from skshap_gpu._engines._devices import Gpus


class Settings(ShapTransformer):
    def transform(self, X):
        raise LookupError(self.device, self.n_jobs)


def settings_on_worker(most_threads=1, assigned_gpus=(), **params):
    X, y = cases.numbers()
    t = cases.regressor(X, y, Settings).set_params(**params)
    model = _workers.WorkerModel(_workers.Snapshot(t, pickle.dumps).payload)
    with pytest.raises(LookupError) as stopped:
        model.transform(X, "float64", most_threads, assigned_gpus)
    return stopped.value.args


@pytest.mark.parametrize(
    ("device", "assigned_gpus", "n_usable", "chosen"),
    [
        ("cpu", [1], 2, "cpu"),
        ("auto", [1], 2, ["cuda:1"]),
        ("auto", [1], 0, "auto"),
        ("auto", [], 2, "auto"),
        ("cuda", [1], 0, ["cuda:1"]),
        (["cuda:2", "cuda:3"], [0], 1, ["cuda:0"]),
        ("cuda:1", [], 2, "cuda:1"),
    ],
)
def test_the_device_on_a_worker(monkeypatch, device, assigned_gpus, n_usable, chosen):
    monkeypatch.setattr(_workers, "find_gpus", lambda: Gpus(n_usable))
    assert settings_on_worker(assigned_gpus=assigned_gpus, device=device)[0] == chosen


@pytest.mark.parametrize(("n_jobs", "most", "used"), [(8, 3, 3), (2, 3, 2), (-1, 1, 1)])
def test_threads_stay_within_both_limits(n_jobs, most, used):
    assert settings_on_worker(most, n_jobs=n_jobs)[1] == used


def test_the_least_recently_used_model_is_let_go():
    payload = _workers.Snapshot(cases.case("float32")[0], pickle.dumps).payload
    busy, idle = _workers.load("busy", payload), _workers.load("idle", payload)
    for number in range(_workers.MOST_KEPT_MODELS):
        _workers.load(str(number), payload)
        assert _workers.load("busy", payload) is busy
    assert len(_workers._kept) == _workers.MOST_KEPT_MODELS
    assert _workers.load("idle", payload) is not idle


def test_a_snapshot_leaves_the_models_library_behind():
    t = cases.case("classes")[0]
    assert b"lightgbm.sklearn" in pickle.dumps(t)
    assert b"lightgbm.sklearn" not in _workers.Snapshot(t, pickle.dumps).payload


@pytest.mark.slow
def test_the_engines_are_imported_only_when_used():
    code = """
import sys, skshap_gpu
assert not {"skshap_gpu.dask", "skshap_gpu.spark", "pyspark"} & set(sys.modules)
for name, engine in [("dask", "dask.array"), ("spark", "pyspark")]:
    sys.modules[engine] = None
    try:
        getattr(skshap_gpu, name)
    except ImportError as error:
        print(error)
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert 'pip install ".[dask]"' in run.stdout
    assert 'pip install ".[spark]"' in run.stdout


@pytest.mark.parametrize(("name", "engine"), [("dask", "dask.dataframe"), ("spark", "pyspark")])
def test_the_modules_are_attributes_of_the_package(monkeypatch, name, engine):
    pytest.importorskip(engine)
    monkeypatch.delitem(vars(skshap_gpu), name, raising=False)
    assert getattr(skshap_gpu, name).__all__ == ["transform"]
    assert not hasattr(skshap_gpu, "ray")


def test_a_worker_whose_own_card_is_unsupported_leaves_the_others_alone(monkeypatch):
    monkeypatch.setattr(_workers, "find_gpus", lambda: Gpus(2, unsupported={1: "Too old."}))
    with pytest.warns(RuntimeWarning, match="CPU: Too old"):
        assert settings_on_worker(assigned_gpus=[1], device="auto")[0] == "cpu"
