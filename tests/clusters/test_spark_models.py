"""MLlib's models and vector columns, in a classic session and over Spark Connect."""

import json
import os
import pickle
import socket
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import psutil
import pytest
from sklearn.base import clone

pytest.importorskip("pyspark")
pytest.importorskip("pandas")
pytest.importorskip("pyarrow")

import cluster_cases as cases
import pandas as pd
from brute_force import shapley
from pyspark.ml import Pipeline, classification, regression
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession
from spark_helpers import collect, loopback_settings, require_java
from transformer_helpers import assert_close, totals

from skshap_gpu import ShapTransformer
from skshap_gpu.spark import transform

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "a": RNG.normal(size=120).clip(0),
        "kind": RNG.integers(5, size=120) * 1.0,
        "b": RNG.random(120),
    }
)
SCORE = X.a * X.b + X.kind.isin([1, 4]) * (1 + X.b) - (X.kind == 2)
# Spark has its own ways with a gap, and with a category that is unknown or not whole.
ODD = pd.DataFrame({"a": [np.nan, 1, 0, 2], "kind": [1.5, 7, np.nan, -1], "b": [0.2, np.nan, 1, 0]})

# Holds a session that serves Spark Connect, until its input is closed.
SERVER = (
    "import json, sys; from pyspark.sql import SparkSession;"
    "spark = SparkSession.builder.master('local[1]').config(map=json.loads(sys.argv[1]));"
    "spark = spark.getOrCreate(); print('ready', flush=True); sys.stdin.read(); spark.stop()"
)


@contextmanager
def connected(settings):
    pytest.importorskip("grpc")
    pytest.importorskip("pyspark", "4.0")  # before that, the server is a separate download
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = settings | {
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
    }
    command = [sys.executable, "-c", SERVER, json.dumps(settings)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert b"ready\n" in server.stdout
        jvms = [child.pid for child in psutil.Process(server.pid).children(recursive=True)]
        assert cases.listening_hosts(jvms) == {"127.0.0.1"}
        with SparkSession.builder.remote(f"sc://127.0.0.1:{port}").getOrCreate() as session:
            yield session


@pytest.fixture(scope="module", params=["classic", "connect"])
def spark(request, tmp_path_factory):
    require_java()
    settings = loopback_settings(tmp_path_factory.mktemp("warehouse"))
    with mock.patch.dict(os.environ, SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable):
        if request.param == "connect":
            opened = connected(settings)
        else:
            opened = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
        with opened as session:
            yield session


def assembled(spark, rows):
    df = spark.createDataFrame(rows.assign(id=np.arange(len(rows))))
    df = df.withMetadata("kind", {"ml_attr": {"type": "nominal", "num_vals": 5}})
    return VectorAssembler(inputCols=list(X), outputCol="x", handleInvalid="keep").transform(df)


@pytest.fixture(scope="module")
def training(spark):
    targets = {"score": SCORE, "two": (SCORE > 1) * 1.0, "three": np.digitize(SCORE, [0, 1]) * 1.0}
    return assembled(spark, X.assign(**targets, weight=1 + X.b)).cache()


def predicted(spark, model, rows, column):
    df = spark.createDataFrame([(Vectors.dense(row),) for row in rows.to_numpy()], ["x"])
    found = np.array([row[0] for row in model.transform(df).select(column).collect()])
    return found[:, 1] if found.shape[1:] == (2,) else found


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize(
    ("kind", "settings", "column"),
    [
        (regression.DecisionTreeRegressor, {"labelCol": "score"}, "prediction"),
        (regression.RandomForestRegressor, {"labelCol": "score", "numTrees": 3}, "prediction"),
        (regression.GBTRegressor, {"labelCol": "score", "maxIter": 3}, "prediction"),
        (classification.DecisionTreeClassifier, {"labelCol": "two"}, "probability"),
        (
            classification.RandomForestClassifier,
            {"labelCol": "three", "numTrees": 3},
            "probability",
        ),
        (classification.GBTClassifier, {"labelCol": "two", "maxIter": 3}, "rawPrediction"),
    ],
)
def test_values_are_those_of_sparks_own_prediction(spark, training, kind, settings, column):
    model = kind(featuresCol="x", weightCol="weight", maxDepth=3, seed=0, **settings).fit(training)
    assert " in {" in model.toDebugString
    rows, background = pd.concat([X[:3], ODD]), X[50:55]
    shap = ShapTransformer(model, background=background, device="cpu").fit()
    expected = shapley(lambda mixed: predicted(spark, model, mixed, column), rows, background)
    assert_close(shap.shap_values(rows), expected)


def test_a_model_and_its_vector_column(spark, training):
    settings = {"featuresCol": "x", "labelCol": "score", "weightCol": "weight"}
    model = regression.DecisionTreeRegressor(**settings).fit(training)
    t = clone(ShapTransformer(model, device="cpu")).fit()
    assert_close(t.expected_value_, np.average(SCORE, weights=1 + X.b))
    assert_close(totals(t, X.to_numpy()), predicted(spark, model, X, "prediction"))
    result = transform(t, training.withColumn("other", training.x), keep="id")
    cases.assert_same_bits(collect(result), t.transform(X.to_numpy()))
    loaded = pickle.loads(pickle.dumps(t))
    cases.assert_same_bits(loaded.transform(X.to_numpy()), t.transform(X.to_numpy()))


def test_the_probability_of_boosted_trees(spark, training):
    model = classification.GBTClassifier(featuresCol="x", labelCol="two", maxIter=2).fit(training)
    t = ShapTransformer(model, background=9, model_output="probability", device="cpu").fit(X)
    assert_close(totals(t, X), predicted(spark, model, X, "probability"))


def test_any_model_reads_plain_columns_or_a_vector(spark, training):
    t = cases.regressor(X, SCORE)
    for df in (training, training.select("id", "x")):
        cases.assert_same_bits(collect(transform(t, df, keep="id")), t.transform(X))
    sparse = spark.createDataFrame([(0, Vectors.sparse(3, {1: 4.0}))], ["id", "x"])
    expected = t.transform(pd.DataFrame([[0.0, 4.0, 0.0]], columns=X.columns))
    cases.assert_same_bits(collect(transform(t, sparse, keep="id")), expected)


def test_vectors_that_are_not_the_features(spark, training):
    t, vectors = cases.regressor(X, SCORE), training.select("x")
    with pytest.raises(ValueError, match="several vector columns: 'x', 'y'"):
        transform(t, vectors.withColumn("y", vectors.x))
    with pytest.raises(ValueError, match="'b' at position 2, but fit saw it at 0"):
        transform(cases.regressor(X[["b", "kind", "a"]], SCORE), vectors)
    with pytest.raises(ValueError, match="vector column has 3 features"):
        transform(cases.regressor(X[["a", "kind"]], SCORE), vectors)
    ragged = spark.createDataFrame([(Vectors.dense([1.0] * n),) for n in (2, 4)], ["x"])
    with pytest.raises(Exception, match=r"vector column has \d features"):
        transform(t, ragged).collect()


def test_what_only_spark_can_run_is_refused(training):
    tree = regression.DecisionTreeRegressor(featuresCol="x", labelCol="score", maxDepth=1)
    with pytest.raises(TypeError, match=r"DecisionTreeRegressor.*not trained"):
        ShapTransformer(tree).fit(X)
    with pytest.raises(TypeError, match=r"PipelineModel.*stages\[-1\]"):
        ShapTransformer(Pipeline(stages=[tree]).fit(training)).fit(X)
