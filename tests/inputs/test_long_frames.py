"""Long frames, whose text and categories go through a memo, against short slices of the same."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from transformer_helpers import quick

from skshap_gpu._inputs import _frames

# Every length that the memo hashes in a way of its own, and texts that differ only in the middle.
LABELS = [
    "",
    "a",
    "ab",
    "abc",
    "abcd",
    "médecin",
    "x" * 8,
    "x" * 12,
    "x" * 13,
    "x" * 16,
    "漁師" * 3,
]
LABELS += [f"{'p' * 9}{middle}{'q' * 19}" for middle in "uv"]
RNG = np.random.default_rng(0)
CODES = RNG.integers(len(LABELS) + 1, size=(2, 20_000))
FRAME = pd.DataFrame(
    {
        "n": RNG.integers(9, size=20_000),
        **{name: np.array([*LABELS, None], object)[c] for name, c in zip("st", CODES, strict=True)},
        "unused": "same",
    }
).astype(dict.fromkeys(["s", "t", "unused"], object))
TEXT = ["s", "t", "unused"]


def as_kind(frame, kind):
    library, _, dtype = kind.partition(" ")
    if library == "pandas":
        if "pyarrow" in dtype:
            pytest.importorskip("pyarrow")
        return frame.astype(dict.fromkeys(TEXT, dtype))
    pa = pytest.importorskip("pyarrow")
    chunks = [frame[:7], frame[7:7], frame[7:9000], frame[9000:]]
    schema = pa.schema({"n": pa.int64(), **dict.fromkeys(TEXT, pa.string())})
    table = pa.concat_tables(
        [pa.Table.from_pandas(c, schema, preserve_index=False) for c in chunks]
    )
    if library == "arrow":
        types = {"string": pa.string(), "large": pa.large_string()}
        text = types.get(dtype, pa.dictionary(pa.int8(), pa.string()))
        return table.cast(pa.schema({"n": pa.int64(), **dict.fromkeys(TEXT, text)}))
    pl = pytest.importorskip("polars")
    levels = sorted({*frame[TEXT].stack().dropna()})
    text = pl.Enum(levels[::-1]) if dtype == "Enum" else getattr(pl, dtype)
    return pl.from_arrow(table, rechunk=False).cast(dict.fromkeys(TEXT, text))


KINDS = [
    *(f"pandas {dtype}" for dtype in ("object", "category", "string[python]", "string[pyarrow]")),
    *(f"arrow {dtype}" for dtype in ("string", "large", "dictionary")),
    *(f"polars {dtype}" for dtype in ("String", "Categorical", "Enum")),
]


@pytest.fixture(scope="module")
def trained():
    return quick().fit(FRAME[:3000], np.sin(CODES[:, :3000]).sum(axis=0) + FRAME["n"][:3000] / 5)


@pytest.mark.parametrize("kind", KINDS)
def test_any_text_gives_the_values_of_short_frames(kind, trained, device):
    frame, shap = FRAME.copy(), trained.set_params(device=device, n_jobs=3, batch_size="auto")
    frame.loc[[5, 15_000], "s"] = "new", "newer"
    expected = np.vstack([shap.transform(frame[at : at + 5000]) for at in range(0, 20_000, 5000)])
    assert_array_equal(shap.transform(as_kind(frame, kind)), expected)
    assert_array_equal(
        shap.set_params(batch_size=999).transform(as_kind(frame, kind)[3:]), expected[3:]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_late_respelled_label_is_still_read(kind, trained, device):
    frame = FRAME.copy()
    frame.loc[19_999, "t"] = "ABC"
    found = trained.set_params(device=device, batch_size="auto").transform(as_kind(frame, kind))
    np.testing.assert_array_equal(found[-1:], trained.transform(frame[-1:].assign(t="abc")))


def test_a_late_number_among_text_is_an_error_even_in_an_unused_column(trained, device):
    frame = FRAME.copy()
    frame.loc[19_999, "unused"] = 7
    with pytest.raises(ValueError, match="'unused' holds 7"):
        trained.set_params(device=device).transform(frame)


def test_a_column_whose_cells_never_repeat(trained, device, monkeypatch):
    monkeypatch.setattr(_frames, "_MOST_LEARNED_CELLS", 100)
    shap = trained.set_params(device=device, batch_size=1000)
    frame = FRAME.assign(s=FRAME["s"].where(FRAME["n"] < 5, FRAME.index.astype(str)))
    assert_array_equal(shap.transform(frame)[-5000:], shap.transform(frame[-5000:]))
