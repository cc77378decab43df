"""SHAP values of Spark DataFrames."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from skshap_gpu._forest._rules import check_header
from skshap_gpu._models._readers import library_of
from skshap_gpu._models._readers._spark import SPARK
from skshap_gpu._sklearn._transformer import ShapTransformer
from skshap_gpu._workers import Snapshot, check_transformer, input_names, listing, load

try:
    import pandas as pd
    import pyarrow as pa
    from pyspark import TaskContext, cloudpickle
    from pyspark.sql import DataFrame
    from pyspark.sql.types import DoubleType, FloatType, StructField, StructType
except ImportError as error:
    raise ImportError(
        f"skshap_gpu.spark needs PySpark, pandas and PyArrow ({error}). Install them with "
        'the spark extra: pip install ".[spark]" in a clone.'
    ) from error

__all__ = ["transform"]


def transform(t: ShapTransformer, df: DataFrame, /, *, keep: str | Sequence[str] = ()) -> DataFrame:
    """Return the SHAP values of a Spark DataFrame, as a lazy DataFrame.

    The model is broadcast, or under Spark Connect sent with the query, and each Python worker
    prepares it once. A task uses at most ``spark.task.cpus`` threads, and the GPUs that Spark gave
    it unless ``t.device`` is "cpu".

    Parameters
    ----------
    t : ShapTransformer
        A fitted transformer. It is copied, so later changes to it do not affect the result.
    df : pyspark.sql.DataFrame
        The features are the columns named in ``t.feature_names_in_``, and others are ignored. If
        ``fit`` saw no names, they are the columns that are not in ``keep``, in order. They can also
        be one ML vector column: an MLlib model's ``featuresCol``, or else the only one.
    keep : str or list of str, default=()
        Columns to copy into the result, such as ids. Names are taken as they are, with their
        case and without quoting.

    Returns
    -------
    values : pyspark.sql.DataFrame
        The kept columns, then the columns of ``t.transform``: float if every feature is a float
        column, and otherwise double.

    Examples
    --------
    >>> import skshap_gpu
    >>> df = spark.read.parquet("rows.parquet")  # doctest: +SKIP
    >>> values = skshap_gpu.spark.transform(t, df, keep="id")  # doctest: +SKIP
    >>> values.write.parquet("values.parquet")  # doctest: +SKIP
    """
    check_transformer(t)
    _check_frame(df)
    kept, features = _check_keep(keep), input_names(t, df.columns)
    header = t._explainer.selection.features.input_header
    kept_places = _find_columns(df.columns, kept, "in keep")
    if (vector := _find_vector(t, df, kept)) is not None:
        places = [vector]
    elif features is None:
        places = _other_columns(df.columns, kept, t.n_features_in_)
        check_header(tuple(df.columns[place] for place in places), header, "the table given to fit")
    else:
        places = _find_columns(df.columns, features, "that fit saw")
    names = t.get_feature_names_out().tolist()
    if clashes := sorted(set(kept) & set(names)):
        raise ValueError(f"keep lists names of the result: {listing(clashes)}. Rename them in df.")

    fields = df.schema.fields
    is_float32 = all(isinstance(fields[place].dataType, FloatType) for place in places)
    value_type = FloatType() if is_float32 else DoubleType()
    # Spark parses names for dots, backticks and stars, and ignores their case. So columns go by
    # their positions until the last step, which takes names as they are.
    schema = StructType(
        [
            StructField(f"k{i}", field.dataType, field.nullable, field.metadata)
            for i, field in enumerate(fields[place] for place in kept_places)
        ]
        + [StructField(f"v{i}", value_type) for i in range(len(names))]
    )
    needed = list(dict.fromkeys(places + kept_places))
    rows = df.toDF(*(f"c{i}" for i in range(len(fields))))
    if vector is None:
        rows = rows.select([f"c{i}" for i in needed])
    else:
        from pyspark.ml.functions import vector_to_array

        as_array = vector_to_array(rows[f"c{vector}"]).alias("vector")
        rows = rows.select(as_array, *(f"c{i}" for i in kept_places))

    snapshot = Snapshot(t, cloudpickle.dumps)
    task = _Task(
        token=snapshot.token,
        payload=_shipped(df, snapshot.payload),
        features=header or range(t.n_features_in_),
        kept=[f"c{place}" for place in kept_places],
        result_names=schema.names,
        dtype="float32" if is_float32 else "float64",
        time_zone=df.sparkSession.conf.get("spark.sql.session.timeZone"),
        is_vector=vector is not None,
    )
    return rows.mapInArrow(task.shap_values, schema).toDF(*kept, *names)


def _is_connect(df: Any) -> bool:
    return type(df).__module__.startswith("pyspark.sql.connect")


def _shipped(df: DataFrame, payload: bytes) -> Any:
    """Returns an object whose ``value`` on an executor is the payload.

    That object is a broadcast variable, except under Spark Connect, which cannot broadcast.
    """
    if _is_connect(df):
        return SimpleNamespace(value=payload)
    return df.sparkSession.sparkContext.broadcast(payload)


def _check_frame(df: Any) -> None:
    if not isinstance(df, DataFrame) and not (_is_connect(df) and hasattr(type(df), "mapInArrow")):
        kind = f"{type(df).__module__.partition('.')[0]} {type(df).__name__}"
        raise TypeError(
            f"df must be a pyspark.sql.DataFrame; got a {kind}. For a table in memory, call the "
            "transformer's own transform. For pandas on Spark, pass df.to_spark()."
        )


def _check_keep(keep: Any) -> list[str]:
    # A Spark Column claims to be iterable, and raises when it is iterated.
    is_list = isinstance(keep, Sequence | np.ndarray | pd.Index) and not isinstance(keep, str)
    names = list(keep) if is_list else [keep]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"keep must be a column's name or a list of names; got {keep!r}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"keep repeats {listing(repeated)}. List each column once.")
    return [str(name) for name in names]


def _find_columns(columns: list[str], wanted: list[str], role: str) -> list[int]:
    counts, places = Counter(columns), {name: place for place, name in enumerate(columns)}
    if missing := [name for name in wanted if name not in places]:
        raise ValueError(
            f"df lacks columns {role}: {listing(missing)}. Add or rename them: names must match "
            "exactly, in case too and without quoting."
        )
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise ValueError(f"df has several columns named {listing(repeated)}. Keep one of each.")
    return [places[name] for name in wanted]


def _find_vector(t: ShapTransformer, df: DataFrame, kept: list[str]) -> int | None:
    """Returns the position of the ML vector column that holds the features, or None if each feature
    has a separate column."""
    fields, names = df.schema.fields, input_names(t, df.columns)
    vectors = [field.name for field in fields if type(field.dataType).__name__ == "VectorUDT"]
    if library_of(t.estimator_) is SPARK and t.estimator_.getFeaturesCol() in vectors:
        vectors = [t.estimator_.getFeaturesCol()]
    elif names is not None and set(names) <= set(df.columns):
        vectors = []
    else:
        vectors = [name for name in vectors if name not in kept]
    if not vectors:
        return None
    if len(vectors) > 1:
        raise ValueError(
            f"df has several vector columns: {listing(vectors)}. Drop those that are not the "
            "features, or list them in keep."
        )
    (place,) = _find_columns(df.columns, vectors, "of vectors")
    described = fields[place].metadata.get("ml_attr", {})
    _check_vector_size(described.get("num_attrs", t.n_features_in_), t.n_features_in_)
    slots = [slot for listed in described.get("attrs", {}).values() for slot in listed]
    found = {slot["name"]: slot["idx"] for slot in slots if "name" in slot}
    for position, name in enumerate(names or ()):
        if found.get(name, position) != position:
            raise ValueError(
                f"The vector column has {name!r} at position {found[name]}, but fit saw it at "
                f"{position}. Assemble the vector in the order of t.feature_names_in_."
            )
    return place


def _check_vector_size(size: int, n_features: int) -> None:
    if size != n_features:
        raise ValueError(
            f"The vector column has {size} features, but the transformer was fitted on "
            f"{n_features}. Assemble it from the columns that the model was trained on."
        )


def _other_columns(columns: list[str], kept: list[str], n_features: int) -> list[int]:
    places = [place for place, name in enumerate(columns) if name not in kept]
    if len(places) != n_features:
        raise ValueError(
            f"df has {len(places)} columns besides those in keep, but the transformer was fitted "
            f"on {n_features}, without names. Select those in fit's order, one for each feature, "
            "and list any others in keep."
        )
    return places


@dataclass(frozen=True)
class _Task:
    """What an executor needs to turn batches that start with the features into results."""

    token: str
    payload: Any  # from _shipped
    features: Sequence[Hashable]
    kept: list[str]
    result_names: list[str]
    dtype: str
    time_zone: str | None
    is_vector: bool = False  # the first column holds every feature

    def shap_values(self, batches: Iterable[Any]) -> Iterator[Any]:
        model, context = load(self.token, self.payload.value), TaskContext.get()
        assert context is not None
        gpus = context.resources().get("gpu")
        assigned_gpus = [_cuda_number(address) for address in gpus.addresses] if gpus else []
        for batch in batches:
            values = model.transform(
                self._as_pandas(batch), self.dtype, context.cpus(), assigned_gpus
            )
            columns = [
                *map(batch.column, self.kept),
                *map(pa.array, np.ascontiguousarray(values.T)),
            ]
            yield pa.RecordBatch.from_arrays(columns, self.result_names)

    def _as_pandas(self, batch: Any) -> Any:
        """Returns the features as ``toPandas`` gives them, because a Pipeline was fitted on such a
        frame."""
        if self.is_vector:
            vectors, width = batch.column(0), len(self.features)
            for size in vectors.value_lengths().unique().to_pylist():
                _check_vector_size(size, width)
            cells = vectors.flatten().to_numpy().reshape(-1, width)
            return pd.DataFrame(cells, columns=pd.Index(list(self.features)))
        rows = batch.select(range(len(self.features))).to_pandas()
        for name in rows.select_dtypes("datetimetz"):
            rows[name] = rows[name].dt.tz_convert(self.time_zone).dt.tz_localize(None)
        rows.columns = pd.Index(list(self.features))
        return rows


def _cuda_number(address: str) -> int:
    """Returns the CUDA device number of a GPU address that Spark gave to a task.

    A numeric address is a position in CUDA_VISIBLE_DEVICES, as in Spark's TorchDistributor.
    """
    address, listed = address.strip(), os.environ.get("CUDA_VISIBLE_DEVICES", "")
    visible = [name.strip() for name in listed.split(",") if name.strip()]
    if address.isdecimal() and (not visible or int(address) < len(visible)):
        return int(address)
    # With several GPUs, reading a numeric address as a name could give two tasks the same GPU.
    if address in visible and (len(visible) == 1 or not address.isdecimal()):
        return visible.index(address)
    raise RuntimeError(
        f"Spark gave this task the GPU {address!r}, which is not a position in "
        f"CUDA_VISIBLE_DEVICES ({listed!r}). Make the discovery script number the visible GPUs "
        "from 0, or leave that variable unset."
    )
