"""Seeded fuzzing: a damaged model gives a ``ValueError`` or a valid forest, in little memory."""

import copy
import json
import random
import re
import tracemalloc
from itertools import chain

import numpy as np
import pytest
from model_zoo import CASES, cat_model
from reader_helpers import Table

from skshap_gpu._forest._trees import predict_raw
from skshap_gpu._models._readers import _catboost, _lightgbm, _ubjson, _xgboost

pytestmark = pytest.mark.filterwarnings("error")

ROUNDS = 150
ODD_NUMBERS = [0, 1, -1, -2, 3, 63, 2**31 - 1, -(2**31), 2**40, 2**63, 0.5, 1e308, np.inf, np.nan]
ODD_VALUES = [*ODD_NUMBERS, *map(str, ODD_NUMBERS), None, True, "", "x", [], {}, [[1]], [-1, 9]]


def survives(convert, damaged_copies):
    n_refused = 0
    tracemalloc.start()
    try:
        for damaged in damaged_copies:
            try:
                forest = convert(damaged).forest
            except ValueError:
                n_refused += 1
            else:
                features = forest.used_features
                predict_raw(forest, np.ones((1, len(features))), features)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert n_refused
    assert peak < 50e6


def damaged_bytes(data, seed=0, keeps_length=False):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        at = rng.randrange(len(data))
        noise = rng.choice([rng.randbytes(1), b"\x7f\xff\xff\xff", b"\xff" * 8, b"[", b"{", b"#"])
        moved = [] if keeps_length else [b"", data[at + 1 :], noise + data[at:]]
        yield data[:at] + rng.choice([*moved, *[noise + data[at + len(noise) :]] * 3])


def damaged_text(text):
    rng = random.Random(0)
    trees_end, footer = text.index("end of trees"), text.rindex("pandas_categorical")
    words = [w for w in re.finditer(r"[^\s=:,\[\]]+", text) if not trees_end < w.start() < footer]
    for _ in range(ROUNDS):
        word = rng.choice(words)
        rest = text[word.end() :] if rng.random() < 0.95 else ""
        yield text[: word.start()] + str(rng.choice(ODD_VALUES)) + rest


def places(container, path=()):
    for key in container if isinstance(container, dict) else range(min(len(container), 3)):
        yield (*path, key)
        if isinstance(container[key], dict | list | np.ndarray):
            yield from places(container[key], (*path, key))


def as_lists(item):
    """With lists for tuples, so that their parts can be damaged too."""
    if isinstance(item, dict):
        return {key: as_lists(value) for key, value in item.items()}
    return list(item) if isinstance(item, tuple) else item


def damaged_documents(document):
    rng = random.Random(0)
    paths = list(places(document))
    for _ in range(ROUNDS):
        damaged = container = copy.deepcopy(document)
        *parents, key = rng.choice(paths)
        for parent in parents:
            container = container[parent]
        if isinstance(container, np.ndarray):
            container[key] = np.array(rng.choice(ODD_NUMBERS[:9])).astype(container.dtype)
        elif rng.random() < 0.2:
            del container[key]
        else:
            container[key] = rng.choice(ODD_VALUES)
        yield damaged


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xgb_labels", "xgb_dart", "xgb_vector_leaves"])
def test_xgboost_documents(name):
    model, X, _ = CASES[name]()
    table = Table(X)
    document = _xgboost.parse(bytes(model.get_booster().save_raw("ubj")))
    document = as_lists(document)
    survives(lambda d: _xgboost.convert(d, table).with_rounds(2), damaged_documents(document))


def test_xgboost_bytes():
    model, X, _ = CASES["xgb_labels"]()
    table = Table(X)
    saved = bytes(model.get_booster().save_raw("ubj"))
    survives(lambda data: _xgboost.convert(_xgboost.parse(data), table), damaged_bytes(saved))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lgb_ordered_labels", "lgb_codes", "lgb_single_leaf"])
def test_lightgbm_text(name):
    model, X, _ = CASES[name]()
    table = Table(X)
    text = model.booster_.model_to_string(num_iteration=2)
    survives(lambda damaged: _lightgbm.convert(damaged, table), damaged_text(text))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cat_integer_labels", "cat_leafwise_labels"])
@pytest.mark.parametrize("has_statistics", [False, True])
def test_catboost_bytes(name, has_statistics):
    model, X, _ = CASES[name]()
    if has_statistics:
        model = cat_model(iterations=4).fit(X, np.arange(len(X)), model.get_cat_feature_indices())
    table, saved = Table(X), _catboost.save(model)
    copies = chain.from_iterable(damaged_bytes(saved, seed, keeps_length=True) for seed in range(4))
    survives(lambda damaged: _catboost.convert(damaged, table), chain(copies, damaged_bytes(saved)))


def test_ubjson_reads_what_json_does():
    booster = CASES["xgb_labels"]()[0].get_booster()

    def in_float32(text):
        return json.loads(text, parse_float=np.float32)

    document = _ubjson.loads(bytes(booster.save_raw("ubj")))
    as_json = json.dumps(document, default=lambda array: array.tolist())
    assert in_float32(as_json) == in_float32(booster.save_raw("json"))


def test_ubjson_tables_have_their_objects_fields_end_to_end():
    saved = bytes(CASES["xgb_labels"]()[0].get_booster().save_raw("ubj"))
    listed, table = (
        _ubjson.loads(saved, key)["learner"]["gradient_booster"]["model"]["trees"]
        for key in (None, "trees")
    )
    assert table["id"] == [tree["id"] for tree in listed]
    assert table["tree_param"]["num_nodes"] == [tree["tree_param"]["num_nodes"] for tree in listed]
    for key in ("split_conditions", "categories"):
        assert table[key].lengths.tolist() == [len(tree[key]) for tree in listed]
        joined = table[key].join(len(listed))
        np.testing.assert_array_equal(joined, np.hstack([tree[key] for tree in listed]))


def test_ubjson_of_every_kind():
    data = b"{i\x01a[ZTFU\xffi\xffI\x01\x00D?\xf8\0\0\0\0\0\0Si\x02\xc3\xa9]i\x01b[#i\x01{}}"
    assert _ubjson.loads(data) == {"a": [None, True, False, 255, -1, 256, 1.5, "é"], "b": [{}]}
    for end in range(len(data)):
        with pytest.raises(ValueError, match="UBJSON"):
            _ubjson.loads(data[:end])


@pytest.mark.parametrize(
    "data",
    [
        b"[" * 100_000,
        b"[#L\x7f" + b"\xff" * 7,
        b"[$Z#L\x7f" + b"\xff" * 7,
        b"[$d#i\xff\0\0\0\0",
        b"[$d#i\x02\0\0\0\0",
        b"{i\x01a[$d#L" + b"\0" * 7 + b"\x03\0\0\0\0}",
        b"{i\x01a[$d#L" + b"\xff" * 8 + b"}",
        b"[$di\x00",
        b"Si\xfe",
        b"ZZ",
    ],
    ids=lambda data: repr(data[:8]),
)
def test_ubjson_that_lies_about_its_size(data):
    with pytest.raises(ValueError, match=r"UBJSON|buffer"):
        _ubjson.loads(data)
