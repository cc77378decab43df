import sys
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

pytest.importorskip("pyspark")
pytest.importorskip("pandas")
pytest.importorskip("pyarrow")

import cluster_cases as cases
import pandas as pd
import pyarrow as pa
from cluster_cases import assert_same_bits
from pyspark import cloudpickle
from pyspark.sql import SparkSession, functions
from spark_helpers import collect, loopback_settings, require_java

import skshap_gpu.spark
from skshap_gpu import ShapTransformer
from skshap_gpu._workers import Snapshot
from skshap_gpu.spark import transform

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    require_java()
    settings = loopback_settings(tmp_path_factory.mktemp("warehouse")) | {
        "spark.task.cpus": "2",
        "spark.sql.session.timeZone": "Asia/Tokyo",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as session:
            yield session


@pytest.fixture
def to_spark(spark, tmp_path_factory):
    """Through Parquet, which keeps types and nulls. Adds a column of row numbers, "id"."""

    def convert(X):
        path = str(tmp_path_factory.mktemp("table") / "rows.parquet")
        X.assign(id=np.arange(len(X))).to_parquet(path, index=False, coerce_timestamps="us")
        return spark.read.parquet(path)

    return convert


def test_the_session_is_on_loopback(spark):
    jvm = spark.sparkContext._jvm.ProcessHandle.current().pid()
    assert cases.listening_hosts([jvm]) == {"127.0.0.1"}


@pytest.mark.parametrize("name", cases.CASES)
def test_values_equal_one_process(to_spark, name):
    t, X = cases.case(name)
    result = transform(t, to_spark(X), keep="id")
    assert result.columns == ["id", *t.get_feature_names_out()]
    assert_same_bits(collect(result), t.transform(X))


def test_empty_partitions_and_empty_frames(to_spark):
    t, X = cases.case("labels")
    df = to_spark(X).repartition(5, functions.col("id") % 2)
    assert df.select(functions.spark_partition_id()).distinct().count() < 5
    assert_same_bits(collect(transform(t, df, keep="id")), t.transform(X))
    assert transform(t, df.where("id < 0")).collect() == []


def test_batches_of_nothing_but_nulls(to_spark):
    t, X = cases.case("labels")
    X = X.copy()
    X.iloc[:64] = None
    assert_same_bits(collect(transform(t, to_spark(X), keep="id")), t.transform(X))


def test_small_integers_give_doubles_with_and_without_nulls(to_spark):
    X, y = cases.mixed()
    X = X[["size", "count"]]
    t = cases.regressor(X, y)
    result = transform(t, to_spark(X), keep="id")
    assert result.dtypes[1:] == [("shap_size", "double"), ("shap_count", "double")]
    assert_same_bits(collect(result), t.transform(X))


def test_decimals_are_numbers(to_spark):
    X, y = cases.numbers()
    X = X[["a", "d"]].round(2)
    t = cases.regressor(X, y)
    df = to_spark(X.assign(a=[Decimal(f"{value:.2f}") for value in X.a]))
    assert_same_bits(collect(transform(t, df, keep="id")), t.transform(X))


def test_a_pipeline_sees_times_in_the_sessions_zone(to_spark):
    times = pd.date_range("2020-01-01", periods=96, freq="h", tz="Asia/Tokyo")
    local = pd.DataFrame({"time": times.tz_localize(None)})
    hours = FunctionTransformer(lambda X: (X - pd.Timestamp(0)) // pd.Timedelta(hours=1) % 24)
    t = ShapTransformer(make_pipeline(hours, LGBMRegressor(**cases.SMALL)), device="cpu")
    t.fit(local, times.hour.to_numpy(float))
    result = transform(t, to_spark(pd.DataFrame({"time": times})), keep="id")
    assert_same_bits(collect(result), t.transform(local))


def test_odd_names_stay_plain(to_spark):
    X, y = cases.numbers()
    df = to_spark(X.assign(e=X.a * X.d, f=-X.a))
    names = ["a.b", "`c`", "d e", "*", "x", "X"]
    X = X.assign(e=X.a * X.d, f=-X.a).set_axis(names, axis=1)
    t = cases.regressor(X, y, interactions=True)
    result = transform(t, df.toDF(*names, "row.`id` *"), keep=["row.`id` *", "a.b"])
    assert result.columns == ["row.`id` *", "a.b", *t.get_feature_names_out()]
    assert_same_bits(collect(result), np.column_stack([X["a.b"], t.transform(X)]))


def test_features_are_found_by_name_and_kept_columns_are_untouched(to_spark):
    t, X = cases.case("classes")
    df = to_spark(X[list("dcba")].assign(unused="text")).selectExpr(
        "*",
        "if(id % 2 = 0, null, id + 9007199254740993) as big",
        "named_struct('tags', array(string(id), null)) as nested",
        "timestamp_seconds(id) as time",
    )
    keep = ["id", "big", "nested", "time", "b"]
    result = transform(t, df, keep=keep)
    assert result.dtypes[:5] == df.select(keep).dtypes
    assert result.select(keep).collect() == df.select(keep).collect()
    assert_same_bits(collect(result.drop(*keep[1:])), t.transform(X))
    assert transform(t, df).columns == list(t.get_feature_names_out())


def test_without_names_the_features_are_the_columns_not_kept(to_spark):
    X, y = cases.numbers()
    t, df = cases.regressor(X.to_numpy(), y), to_spark(X).select("a", "b", "id", "c", "d")
    assert_same_bits(collect(transform(t, df, keep="id")), t.transform(X.to_numpy()))
    with pytest.raises(ValueError, match=r"5 columns besides those in keep.*fitted on 4"):
        transform(t, df)


def test_columns_that_fit_knew_by_numbers(to_spark):
    X, y = cases.numbers()
    numbered = X.set_axis([2, 0, 3, 1], axis=1)
    t, df = cases.regressor(numbered, y), to_spark(X).select("id", "a", "b", "c", "d")
    assert_same_bits(collect(transform(t, df, keep="id")), t.transform(numbered))
    with pytest.raises(ValueError, match="another order"):
        transform(t, df.toDF("id", "0", "1", "2", "3"), keep="id")


def test_it_is_lazy_and_each_process_loads_one_copy(to_spark, tmp_path):
    X, y = cases.numbers()
    t = cases.regressor(X, y, cases.spy(tmp_path), n_jobs=8)
    result = transform(t, to_spark(X).repartition(8))
    assert cases.calls(tmp_path).empty
    assert len(result.collect()) == len(X)
    calls = cases.calls(tmp_path)
    assert len(calls) == 8 > calls.pid.nunique()
    assert set(calls.groupby("pid")["copy"].nunique()) == {1}
    assert set(calls.n_jobs) == {2}


def test_the_transformer_is_neither_changed_nor_followed(to_spark):
    X, y = cases.numbers()
    t = cases.regressor(X, y).set_output(transform="pandas")
    params, expected = t.get_params(), t.transform(X)
    result = transform(t, to_spark(X), keep="id")
    assert t.get_params() == params
    pd.testing.assert_frame_equal(t.transform(X), expected)
    t.fit(X, -y)
    assert_same_bits(collect(result), expected)


def test_the_recipe_in_the_docs(spark, tmp_path):
    cases.run_recipe("Spark", tmp_path)


@pytest.mark.parametrize(
    ("change", "keep", "error", "message"),
    [
        (lambda df: df.drop("d"), (), ValueError, "lacks columns that fit saw: 'd'"),
        (lambda df: df.toDF(*"Abcde"), (), ValueError, "that fit saw: 'a'.*in case too"),
        (lambda df: df.toDF(*"abcda"), (), ValueError, "several columns named 'a'"),
        (lambda df: df, ["key"], ValueError, "lacks columns in keep: 'key'"),
        (lambda df: df, ["id", "id"], ValueError, "keep repeats 'id'"),
        (lambda df: df, [0], TypeError, "keep must be"),
        (lambda df: df.toDF(*"abcd", "shap_bias"), "shap_bias", ValueError, "Rename them"),
        (lambda df: pd.DataFrame(), (), TypeError, "got a pandas DataFrame.*own transform"),
    ],
)
def test_wrong_input_fails_at_once(spark, change, keep, error, message):
    df = spark.range(1).selectExpr(*(f"1.0 as {name}" for name in "abcd"), "id")
    with pytest.raises(error, match=message):
        transform(cases.case("float32")[0], change(df), keep=keep)


def test_an_unfitted_transformer_fails_at_once(spark):
    with pytest.raises(NotFittedError, match="Call fit on a sample"):
        transform(ShapTransformer(), spark.range(1))


def run_task(monkeypatch, addresses, visible):
    """Runs a task as if Spark had given it these GPUs, and returns the device that it chose."""

    class Stub(ShapTransformer):
        def transform(self, X):
            raise LookupError(self.device)

    X, y = cases.numbers()
    snapshot = Snapshot(cases.regressor(X, y, Stub).set_params(device="cuda"), cloudpickle.dumps)
    resources = {"gpu": SimpleNamespace(addresses=addresses)} if addresses else {}
    context = SimpleNamespace(cpus=lambda: 1, resources=lambda: resources)
    monkeypatch.setattr(skshap_gpu.spark.TaskContext, "get", lambda: context)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    payload = SimpleNamespace(value=snapshot.payload)
    task = skshap_gpu.spark._Task(snapshot.token, payload, list(X), [], [], "float64", None)
    with pytest.raises(LookupError) as stopped:
        next(task.shap_values([pa.RecordBatch.from_pandas(X)]))
    return stopped.value.args[0]


@pytest.mark.parametrize(
    ("addresses", "visible", "device"),
    [
        ([], "", "cuda"),
        (["2"], "", ["cuda:2"]),
        (["1", "3"], "", ["cuda:1", "cuda:3"]),
        (["0"], "1,2", ["cuda:0"]),
        (["1"], "1, 2", ["cuda:1"]),
        (["3"], "3", ["cuda:0"]),
        (["GPU-b"], "GPU-a,GPU-b", ["cuda:1"]),
    ],
)
def test_a_task_asks_for_the_gpus_that_spark_gave_it(monkeypatch, addresses, visible, device):
    assert run_task(monkeypatch, addresses, visible) == device


@pytest.mark.parametrize(("address", "visible"), [("GPU-b", ""), ("2", "1,2")])
def test_a_gpu_address_that_cuda_cannot_use(monkeypatch, address, visible):
    with pytest.raises(RuntimeError, match="discovery script"):
        run_task(monkeypatch, [address], visible)
