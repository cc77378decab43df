"""The types in the public signatures.

Frames, GPU arrays and models come from optional libraries, so a type describes them by their
attributes and imports none of them. A type admits every documented argument. Where it also admits
a wrong one, the check at run time gives the error.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence, Sized
from typing import IO, Any, Literal, Protocol, TypeAlias

import numpy as np


class SupportsShape(Protocol):
    """An array, a frame or a sparse matrix of any library, on the host or on a GPU."""

    @property
    def shape(self) -> Any: ...


class SupportsArray(Protocol):
    """An object that NumPy can convert to an array."""

    def __array__(self) -> Any: ...


class SupportsCudaArray(Protocol):
    """A GPU array that is shared through the CUDA array interface."""

    @property
    def __cuda_array_interface__(self) -> Any: ...


class SupportsDLPack(Protocol):
    """An array that is shared through DLPack."""

    def __dlpack_device__(self) -> Any: ...


class BoosterMatrix(Protocol):
    """XGBoost's ``DMatrix`` or CatBoost's ``Pool``."""

    def num_row(self) -> Any: ...


class BackgroundSummary(Protocol):
    """The weighted centres that ``shap.kmeans`` returns."""

    @property
    def weights(self) -> Any: ...


class Splitter(Protocol):
    """One of scikit-learn's cross-validators, or an object that works like one."""

    def split(self, *args: Any, **kwargs: Any) -> Any: ...


# ---- Data ----

# A whole number of Python or of NumPy.
Integer: TypeAlias = int | np.integer[Any]
# An array of any library, on the host or on a GPU.
Array: TypeAlias = SupportsShape | SupportsCudaArray | SupportsDLPack
# Rows: an array, a frame, a sparse matrix, or a list of rows, of dicts or of documents.
TableLike: TypeAlias = Array | SupportsArray | Sized
# A list, an array or a series.
VectorLike: TypeAlias = Array | SupportsArray | Sized
# The target: a number or a class for each row, or a table of several targets.
Target: TypeAlias = VectorLike
# One weight for each row, none of them negative.
Weights: TypeAlias = VectorLike
# One class or target value, or the position of an output.
Label: TypeAlias = str | float | np.generic
# A column's name or position. A frame can have any hashable value for a name.
ColumnKey: TypeAlias = Hashable
# One column, a list of columns, or where the method says so a mask.
ColumnKeys: TypeAlias = ColumnKey | VectorLike
# What shap takes as X: a table, a single row, a DMatrix or a Pool.
ShapRows: TypeAlias = TableLike | BoosterMatrix
# What shap takes as data: rows, a masker (which is callable), or the result of shap.kmeans.
ShapBackground: TypeAlias = ShapRows | Callable[..., Any] | BackgroundSummary

# ---- Settings ----

# A tree model, a pipeline, a list of models, a dict of trees or a path. They share no interface.
Model: TypeAlias = object
# "auto", "cpu", "cuda", "cuda:1" and so on, a GPU's number, or a list of GPUs.
Device: TypeAlias = str | int | Sequence[str | int]
# A number of folds, a splitter, or the (train, test) positions of each fold.
CrossValidation: TypeAlias = Literal["auto"] | Integer | Splitter | Iterable[Any]
# All pairs or none, the number of strongest pairs, or a list of pairs of features.
PairsWanted: TypeAlias = bool | Integer | Collection[Any]
# Each group's name with a list of its features, or "input" to group by a pipeline's input columns.
FeatureGroups: TypeAlias = Literal["input"] | Mapping[Any, Any]
# For each feature, the values at which its curve is worked out.
CustomValues: TypeAlias = Mapping[Any, Any]
# A seed, or NumPy's generator of the kind that scikit-learn takes.
Seed: TypeAlias = Integer | np.random.RandomState
# A file that is open in binary mode.
BinaryFile: TypeAlias = IO[bytes] | io.BufferedIOBase
# shap's way to save or load a model or a masker, which a TreeExplainer does not need.
Serializer: TypeAlias = str | Callable[..., Any]
# shap's link function, or its name. Only the identity is accepted.
ShapLink: TypeAlias = Literal["identity"] | Callable[..., Any]

# ---- Choices ----

# The kind of default model.
Task: TypeAlias = Literal["auto", "classification", "regression"]
# How coalitions are weighted.
Attribution: TypeAlias = Literal["shapley", "banzhaf"]
# How values get through a link.
LinkMethod: TypeAlias = Literal["auto", "exact", "sample", "rescale"]
Verbose: TypeAlias = bool | Literal["auto"]
# Whether a group adds up its features' values, or is one player.
GroupMethod: TypeAlias = Literal["sum", "joint"]
# Which values rank first.
Direction: TypeAlias = Literal["abs", "positive", "negative"]
# The units of an effect's curves.
CurveUnits: TypeAlias = Literal["auto", "raw", "probability", "response"]
# The mean curve, each row's curve, or both.
CurveKind: TypeAlias = Literal["average", "individual", "both"]
# What a panel of a plot shows: partial dependence, or accumulated local effects.
PanelKind: TypeAlias = Literal[CurveKind, "ale"]
# What the values add up to, in shap's words.
ShapOutput: TypeAlias = Literal["raw", "predict", "probability", "predict_proba", "log_loss"]
# Whether values are interventional or path-dependent, in shap's words.
Perturbation: TypeAlias = Literal["auto", "interventional", "tree_path_dependent"]

# ---- Results ----

# An array, a sparse matrix or a frame, as X and the settings decide. With a union of those, every
# caller would have to narrow the result before using it.
Values: TypeAlias = Any
# A shap.Explanation, which cannot be imported here because shap is optional.
Explanation: TypeAlias = Any
