import os
import signal
from unittest import mock

import numpy as np
import pytest
import sklearn
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

pytest.importorskip("dask.dataframe")
pytest.importorskip("distributed")

import cloudpickle
import cluster_cases as cases
import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import pandas as pd
from cluster_cases import assert_same_bits

from skshap_gpu import ShapTransformer, _workers
from skshap_gpu._planning import _planner
from skshap_gpu.dask import transform

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        mock.patch.dict(os.environ),  # Dask sets OMP_NUM_THREADS and others in this process too
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            # The scheduler serves HTTP even with no dashboard.
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path_factory.mktemp("dask")),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_the_cluster_is_other_processes_on_loopback(client):
    pids = set(client.run(os.getpid).values())
    assert len(pids - {os.getpid()}) == 2
    assert cases.listening_hosts([*pids, os.getpid()]) == {"127.0.0.1"}


@pytest.mark.parametrize("name", cases.CASES)
def test_frames_equal_one_process(client, name):
    t, X = cases.case(name)
    X = X.set_axis(pd.Index(3 * np.arange(len(X)), name="id"))
    frame = dd.from_pandas(X, npartitions=5)
    lazy = transform(t, frame)
    values = lazy.compute()
    assert_same_bits(values, t.transform(X))
    assert lazy.divisions == frame.divisions
    assert list(lazy.columns) == list(t.get_feature_names_out())
    pd.testing.assert_index_equal(values.index, X.index)
    pd.testing.assert_frame_equal(lazy._meta, values.iloc[:0])


@pytest.mark.parametrize("name", cases.CASES)
def test_empty_partitions_have_the_declared_columns(client, name):
    t, X = cases.case(name)
    pieces = [X[:0], X[:50], X[:0], X[50:], X[:0]]
    lazy = transform(t, dd.from_delayed([dask.delayed(piece) for piece in pieces], meta=X[:0]))
    parts = dask.compute(*lazy.to_delayed())
    assert [len(part) for part in parts] == [len(piece) for piece in pieces]
    assert all(part.dtypes.equals(lazy.dtypes) for part in parts)
    assert_same_bits(pd.concat(parts), t.transform(X))


def test_partitions_may_differ_in_categories_and_integer_types(client):
    t, X = cases.case("labels")
    X = X.sort_values("colour", ascending=False)

    def as_read_from_text(rows):
        count = rows["count"].astype("float64" if rows["count"].hasnans else "int64")
        return rows.assign(count=count, colour=rows.colour.cat.remove_unused_categories())

    frame = dd.from_pandas(X, npartitions=24, sort=False).map_partitions(as_read_from_text)
    assert_same_bits(transform(t, frame).compute(), t.transform(X))


def test_a_result_can_be_sliced_and_joined_to_its_input(client):
    t, X = cases.case("float32")
    frame = dd.from_pandas(X, npartitions=4)
    lazy, expected = transform(t, frame), t.transform(X)
    assert_same_bits(lazy.partitions[2].compute(), expected[120:180])
    assert_same_bits(lazy[lazy.columns[1]].compute(), expected[:, 1])
    assert_same_bits(lazy.assign(a=frame.a).compute(), np.column_stack([expected, X.a]))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
@pytest.mark.parametrize("chunks", [(-1, -1), (70, 3), ((0, 100, 0, 140), (1, 3))])
def test_arrays_equal_one_process(client, dtype, chunks):
    X, y = cases.numbers()
    X = (3 * X.fillna(0) if dtype == "int16" else X).to_numpy().astype(dtype)
    t = cases.regressor(X, np.digitize(y, [-1, 1]), interactions=True)
    array = da.from_array(X, chunks)
    lazy, expected = transform(t, array), t.transform(X)
    assert (lazy.dtype, lazy.chunks) == (expected.dtype, (array.chunks[0], expected.shape[1:]))
    assert_same_bits(lazy.compute(), expected)


def test_arrays_of_unknown_length(client):
    X, y = cases.numbers()
    X = X.to_numpy()
    t, array = cases.regressor(X, y), da.from_array(X, (50, 3))
    lazy = transform(t, array[array[:, 0] > 0])
    assert np.isnan(lazy.shape[0])
    assert_same_bits(lazy.compute(), t.transform(X[X[:, 0] > 0]))


def test_sparse_chunks_give_dense_values(client):
    X, y = cases.numbers()
    X = X.fillna(0).to_numpy()
    t = cases.regressor(X, y)
    lazy = transform(t, da.from_array(X, (50, -1)).map_blocks(sparse.csr_matrix))
    assert type(lazy._meta) is np.ndarray
    assert_same_bits(lazy.compute(), t.transform(X))


def test_a_partition_of_another_type_still_gives_the_declared_one():
    t, X = cases.case("float32")
    lying = dd.from_pandas(X, npartitions=2).map_partitions(lambda r: r.astype(float), meta=X[:0])
    assert set(transform(t, lying).compute(scheduler="sync").dtypes) == {np.dtype("float32")}


def test_nothing_is_read_until_compute():
    t, X = cases.case("classes")
    reads = []

    def read(start):
        reads.append(start)
        return X[start : start + 120]

    with dask.config.set(scheduler="sync"):
        lazy = transform(t, dd.from_map(read, [0, 120], meta=X[:0]))
        assert not reads
        lazy.compute()
    assert sorted(reads) == [0, 120]


def test_the_transformer_is_neither_changed_nor_followed():
    X, y = cases.numbers()
    t = cases.regressor(X, y, n_jobs=2).set_output(transform="pandas")
    params, estimator, expected = t.get_params(), t.estimator_, t.transform(X)
    frame = dd.from_pandas(X, npartitions=3)
    lazy = transform(t, frame)
    assert (t.get_params(), t.estimator_) == (params, estimator)
    pd.testing.assert_frame_equal(t.transform(X), expected)

    refitted = transform(t.fit(X, -y), frame)
    before, after = dask.compute(lazy, refitted, scheduler="sync")
    assert_same_bits(before, expected)
    assert_same_bits(after, t.transform(X))


def test_steps_that_rely_on_a_global_output_setting(client):
    X, y = cases.numbers()
    by_name = make_column_transformer(("passthrough", ["a", "b"]))
    model = make_pipeline(SimpleImputer(), by_name, DecisionTreeRegressor(max_depth=3))
    with sklearn.config_context(transform_output="pandas"):
        t = ShapTransformer(model, device="cpu").fit(X, y)
        lazy, expected = transform(t, dd.from_pandas(X, npartitions=2)), t.transform(X)
    assert_same_bits(lazy.compute(), expected)


@pytest.mark.parametrize("kind", ["array", "frame"])
def test_the_graph_holds_the_model_once(kind):
    X, y = cases.numbers()
    X = X.set_axis(range(4), axis=1)
    t = cases.regressor(X, y)
    rows = da.from_array(X.to_numpy(), (20, 4)) if kind == "array" else dd.from_pandas(X, 12)
    (lazy,) = dask.optimize(transform(t, rows))
    payload = _workers.Snapshot(t, cloudpickle.dumps).payload
    # Pickled one by one, as the scheduler sends them.
    tasks = [cloudpickle.dumps(task) for task in dict(lazy.__dask_graph__()).values()]
    assert len(tasks) > 12
    assert sum(payload in task for task in tasks) == 1


def test_each_worker_loads_one_copy_and_each_task_uses_one_thread(client, tmp_path):
    X, y = cases.numbers()
    t = cases.regressor(X, y, cases.spy(tmp_path), n_jobs=-1)
    parts = transform(t, dd.from_pandas(X, npartitions=12)).to_delayed()
    for worker, half in zip(client.nthreads(), (parts[:6], parts[6:]), strict=True):
        client.compute(half, workers=[worker], sync=True)
    calls = cases.calls(tmp_path)
    assert len(calls) == 12
    assert set(calls.pid) == set(client.run(os.getpid).values())
    assert set(calls.groupby("pid")["copy"].nunique()) == {1}
    assert set(calls.n_jobs) == {1}


def test_threads_and_jobs_share_one_layout(monkeypatch):
    X, y = cases.numbers()
    t = cases.regressor(X, y + 1)
    layouts, lay_out = [], _planner.lay_out_part
    monkeypatch.setattr(_planner, "lay_out_part", lambda *a: layouts.append(a) or lay_out(*a))
    for n_partitions in (12, 5):
        transform(t, dd.from_pandas(X, n_partitions)).compute(scheduler="threads", num_workers=4)
    assert len(layouts) == 1


def test_a_worker_asks_for_its_own_gpu_not_the_clients(client):
    class Stub(ShapTransformer):
        def transform(self, X):
            return np.full(X.shape, self.device == ["cuda:0"], float)

    X, y = cases.numbers()
    t = cases.regressor(X, y, Stub).set_params(device="cuda:3")
    lazy = transform(t, dd.from_pandas(X, npartitions=2))

    def set_visible(value):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if value is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = value

    client.run(set_visible, "1,0")
    try:
        assert lazy.compute().to_numpy().all()
    finally:
        client.run(set_visible, os.environ.get("CUDA_VISIBLE_DEVICES"))
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="1,0"):
        assert not lazy.compute(scheduler="sync").to_numpy().any()


def test_the_recipe_in_the_docs(client, tmp_path):
    cases.run_recipe("Dask", tmp_path)


def test_a_job_survives_the_loss_of_a_worker(client):
    t, X = cases.case("labels")

    def read(start):
        if start >= 120:
            distributed.Event("worker is lost").wait()
        return X[start : start + 30]

    lazy = transform(t, dd.from_map(read, range(0, len(X), 30), meta=X[:0]))
    parts = lazy.to_delayed()
    first = client.compute(parts[:4])
    distributed.wait(first)
    rest = client.compute(parts[4:])
    # It holds a finished partition, so it holds or held the model as well.
    victim = client.who_has(first[:1])[first[0].key][0]
    pid = client.run(os.getpid, workers=[victim])[victim]
    os.kill(pid, signal.SIGTERM)
    distributed.Event("worker is lost").set()

    assert_same_bits(pd.concat(client.gather(first + rest)), t.transform(X))
    client.wait_for_workers(2)
    assert pid not in client.run(os.getpid, on_error="ignore").values()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda X: X[["a", "b", "c"]], ValueError, "lacks columns that fit saw: 'd'"),
        (lambda X: X.assign(e=1), ValueError, "did not see: 'e'.*feature_names_in_"),
        (lambda X: X[list("badc")], ValueError, "another column order.*feature_names_in_"),
        (lambda X: X.values[:, :3], ValueError, "3 columns.*fitted on 4"),
        (lambda X: X.a.values, ValueError, "must be 2D"),
        (lambda X: X.values.T, ValueError, "compute_chunk_sizes"),
        (lambda X: X.a, TypeError, "to_frame"),
        (lambda X: X._meta, TypeError, "got a pandas DataFrame.*own transform"),
    ],
)
def test_wrong_input_fails_at_once(change, error, message):
    t, X = cases.case("classes")
    with pytest.raises(error, match=message):
        transform(t, change(dd.from_pandas(X, npartitions=2)))


def test_a_wrong_transformer_fails_at_once():
    X, y = cases.numbers()
    t, frame = cases.regressor(X, y), dd.from_pandas(X, npartitions=2)
    with pytest.raises(NotFittedError, match="Call fit on a sample"):
        transform(ShapTransformer(), frame)
    with pytest.raises(TypeError, match="fitted ShapTransformer; got LGBMRegressor"):
        transform(t.estimator_, frame)
    with pytest.raises(ValueError, match="device must be"):
        transform(t.set_params(device="gpu"), frame)
    with pytest.raises(ValueError, match="n_jobs must be"):
        transform(t.set_params(device="cpu", n_jobs="all"), frame)
