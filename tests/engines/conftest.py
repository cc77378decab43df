import pytest

from skshap_gpu._layout import _parts, _tables


def choose_method(name, monkeypatch):
    """Tables for every leaf that fits, for a few patches' worth of them, or for none. Or, against a
    background, the descent."""
    budget = {"tables": _tables.TABLE_BYTES, "both": 6000, "walk": 0, "descent": 0}[name]
    monkeypatch.setattr(_tables, "TABLE_BYTES", budget)
    monkeypatch.setattr(_parts, "_MOST_WORK_WITH_TABLES", float("inf"))
    monkeypatch.setattr(_parts, "_MOST_BYTES_PER_WORK", float("inf"))
    monkeypatch.setattr(_parts, "_SAMPLE_SPLITS", 2**40)
    monkeypatch.setattr(_parts, "_FEATURES_PER_STEP", 0 if name == "descent" else float("inf"))


@pytest.fixture(params=["tables", "both", "walk"])
def method(request, monkeypatch):
    choose_method(request.param, monkeypatch)
    return request.param


@pytest.fixture(params=["tables", "both", "walk", "descent"])
def background_method(request, monkeypatch):
    choose_method(request.param, monkeypatch)
    return request.param


@pytest.fixture
def only_descent(monkeypatch):
    choose_method("descent", monkeypatch)


@pytest.fixture
def only_walk(monkeypatch):
    choose_method("walk", monkeypatch)


@pytest.fixture
def all_tables(monkeypatch):
    choose_method("tables", monkeypatch)
