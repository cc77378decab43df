"""Spark MLlib's decision trees, random forests and boosted trees, classic or over Spark Connect."""

from __future__ import annotations

import json
import os
import tempfile
from itertools import chain
from typing import Any

import numpy as np

from skshap_gpu._common import nearest_class, spread
from skshap_gpu._forest._links import IDENTITY, PROBABILITY, logistic
from skshap_gpu._forest._rules import InputRules, Labels
from skshap_gpu._forest._trees import LEAF
from skshap_gpu._models._ensemble import Member
from skshap_gpu._models._readers._library import LabelSource, Library, parsing, require
from skshap_gpu._models._readers._nodes import Nodes, build_forest, flatten

MODEL_CLASSES = tuple(
    f"{family}{task}Model"
    for family in ("DecisionTree", "RandomForest", "GBT")
    for task in ("Classification", "Regression")
)

Record = dict[str, Any]


def is_fitted(model: Any) -> bool:
    return True


def columns(model: Any) -> tuple[int, list[str]]:
    return model.numFeatures, []


def read(model: Any, table: LabelSource) -> Member:
    kind = nearest_class(model, "pyspark", MODEL_CLASSES)
    assert kind is not None
    is_boosted, is_classifier = kind.startswith("GBT"), "Classification" in kind
    has_shares = is_classifier and not is_boosted
    trees = export(model, is_ensemble=not kind.startswith("DecisionTree"))
    weights = model.treeWeights if is_boosted else [1 / len(trees)] * len(trees)
    with parsing("Spark"):
        nodes = _nodes(trees, weights, has_shares)
        width = nodes.value.shape[1]
        forest = build_forest(
            nodes,
            n_features=model.numFeatures,
            base=np.zeros(width),
            tree_output=np.zeros(len(trees), np.int64),
            link=PROBABILITY if has_shares else logistic(slope=2) if is_classifier else IDENTITY,
        )
        return Member(forest, InputRules(labels=_labels(trees)))


def predict_raw(model: Any, member: Member, X: Any) -> Any:
    from pyspark.ml.linalg import Vectors

    vectors, link = map(Vectors.dense, np.asarray(X, np.float64)), member.forest.link
    if link == IDENTITY:
        return list(map(model.predict, vectors))
    predict = model.predictProbability if link == PROBABILITY else model.predictRaw
    return [predict(vector).toArray()[-member.forest.n_outputs :] for vector in vectors]


def _labels(trees: list[list[Record]]) -> dict[int, Labels]:
    """Returns each categorical column's codes as its labels.

    Spark matches a category exactly. As a label, 1.5 is unknown, where as a code it would count as
    1.
    """
    splits = (node["split"] for nodes in trees for node in nodes)
    counts = {s["featureIndex"]: s["numCategories"] for s in splits if s["numCategories"] >= 0}
    return {column: tuple(range(count)) for column, count in sorted(counts.items())}


def _nodes(trees: list[list[Record]], weights: list[float], has_shares: bool) -> Nodes:
    nodes, sizes = list(chain.from_iterable(trees)), np.array(list(map(len, trees)))
    require(np.array_equal([node["id"] for node in nodes], spread(sizes)[1]), "numbered nodes")
    # A node's statistics are the weight of each class or, in a regression tree, the total weight
    # followed by sums of the target.
    totals = np.array([node["impurityStats"] for node in nodes], np.float64)
    if has_shares:
        cover = totals.sum(axis=1)
        value = (totals / np.where(cover == 0, 1, cover)[:, None])[:, int(totals.shape[1] == 2) :]
    else:
        cover, value = totals[:, 0], np.array([[node["prediction"]] for node in nodes], np.float64)

    splits = [node["split"] for node in nodes]
    listed = [np.array(split["leftCategoriesOrThreshold"], np.float64) for split in splits]
    n_categories = np.array([split["numCategories"] for split in splits])
    is_categorical = n_categories >= 0
    # Spark tests for the smaller of the two sets of categories, so an unknown value goes to the
    # side of the larger set.
    keeps_right = is_categorical & (np.array(list(map(len, listed))) > n_categories // 2)
    sets = [
        np.setdiff1d(np.arange(n_categories[n]), listed[n]) if keeps_right[n] else listed[n]
        for n in np.flatnonzero(is_categorical)
    ]
    left = np.array([node["leftChild"] for node in nodes])
    return Nodes(
        tree_sizes=sizes,
        left=np.where(left < 0, LEAF, left),
        right=np.array([node["rightChild"] for node in nodes]),
        feature=np.array([split["featureIndex"] for split in splits]),
        threshold=np.array([numbers[0] if len(numbers) else 0.0 for numbers in listed]),
        missing_left=keeps_right,
        cover=cover,
        value=value * np.repeat(weights, sizes)[:, None],
        value_columns=range(value.shape[1]),
        is_categorical=is_categorical,
        member_node=np.repeat(np.flatnonzero(is_categorical), np.array([*map(len, sets)], int)),
        member_code=flatten(sets, int),
    ).mirrored(keeps_right)


SPARK = Library(
    package="pyspark",
    title="Spark",
    classes=MODEL_CLASSES,
    is_fitted=is_fitted,
    columns=columns,
    read=read,
    predict_raw=predict_raw,
    lives_in_a_session=True,
    # Spark's models cannot predict on a local table
    predicts_all_trees=lambda model: False,
)


def export(model: Any, is_ensemble: bool) -> list[list[Record]]:
    """Returns each tree's nodes, in the order of their ids."""
    from pyspark.sql.utils import is_remote

    trees = _saved(model, is_ensemble) if is_remote() else _from_the_driver(model, is_ensemble)
    return [sorted(nodes, key=lambda node: node["id"]) for nodes in trees]


def _from_the_driver(model: Any, is_ensemble: bool) -> list[list[Record]]:
    """Fetches each tree from the JVM as JSON, since a call for each field of each node is slow."""
    from pyspark.sql import SparkSession

    jvm: Any = SparkSession.active().sparkContext._jvm
    jackson = jvm.com.fasterxml.jackson
    mapper = jackson.databind.ObjectMapper()
    # Jackson must read fields only. By default it would also call getSplit, which fails at a leaf.
    accessor = jackson.annotation.PropertyAccessor
    visibility = getattr(jackson.annotation, "JsonAutoDetect$Visibility")
    mapper.setVisibility(accessor.GETTER, visibility.NONE)
    mapper.setVisibility(accessor.FIELD, visibility.ANY)
    records = getattr(jvm.org.apache.spark.ml.tree, "DecisionTreeModelReadWrite$NodeData$")
    build = getattr(records, "MODULE$").build
    as_list = jvm.scala.collection.JavaConverters.seqAsJavaList
    return [
        json.loads(mapper.writeValueAsString(as_list(build(tree.rootNode(), 0)._1())))
        for tree in (model._java_obj.trees() if is_ensemble else [model._java_obj])
    ]


def _saved(model: Any, is_ensemble: bool) -> list[list[Record]]:
    """Returns the nodes from a saved copy of the model, the only way that Spark Connect offers."""
    from pyspark.sql import SparkSession

    # MLlib's own setting for a folder that the client and the whole cluster share.
    with tempfile.TemporaryDirectory(dir=os.environ.get("SPARKML_TEMP_DFS_PATH")) as folder:
        try:
            model.save(f"{folder}/model")
            rows = SparkSession.active().read.parquet(f"{folder}/model/data").collect()
        except Exception as error:
            error.add_note(
                "Under Spark Connect, a model is read by saving it to a temporary folder. Set "
                "SPARKML_TEMP_DFS_PATH to one that this process and the cluster can write to."
            )
            raise
    trees: dict[int, list[Record]] = {}
    for row in rows:
        number, node = (row.treeID, row.nodeData) if is_ensemble else (0, row)
        trees.setdefault(number, []).append(node.asDict(recursive=True))
    return [trees[number] for number in sorted(trees)]
