"""Loads a saved model with its own library, which the file's suffix tells. Nothing is unpickled."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from skshap_gpu._basics._warnings import warn
from skshap_gpu._models._readers import _ubjson
from skshap_gpu._models._readers._format import require

_PARAMETERS = re.compile(r"\nparameters:\n(\[\w+: .*\]\n|\n)*end of parameters\n")
# By a key that only that library's JSON has.
_OTHER_EXPORTS = {
    "features_info": 'CatBoost\'s JSON export. Save it with save_model("model.cbm") instead.',
    "tree_info": 'LightGBM\'s JSON dump. Save it with save_model("model.txt") instead.',
}


class _OtherLibraryError(ValueError):
    pass


def is_path(estimator: Any) -> bool:
    return isinstance(estimator, str | os.PathLike)


def has_path(estimator: Any) -> bool:
    return any(map(is_path, estimator if isinstance(estimator, list | tuple) else [estimator]))


def load_if_saved(estimator: Any) -> Any:
    """The model for a path, and the models for the paths in a list. Anything else as it is."""
    if is_path(estimator):
        return _load(Path(estimator))
    return list(map(load_if_saved, estimator)) if has_path(estimator) else estimator


def _load(path: Path) -> Any:
    if path.suffix.lower() not in _LOADERS:
        raise ValueError(
            f"The estimator {str(path)!r} is not the path of a model that can be loaded. That ends "
            "in .json or .ubj for XGBoost, .txt for LightGBM, or .cbm for CatBoost. Load any other "
            "file yourself (a pickle only if you trust it), and pass the model."
        )
    library, load = _LOADERS[path.suffix.lower()]
    saved = path.expanduser().read_bytes()
    try:
        require(saved, "a file that is not empty")
        return load(saved)
    except _OtherLibraryError as error:
        raise ValueError(f"{str(path)!r} is {error}") from None
    except ImportError as error:
        raise ImportError(f"Loading {str(path)!r} needs {library}. Install it.") from error
    except Exception as error:  # each library has error types of its own
        cause = str(error).partition("\n")[0][:200]
        raise ValueError(
            f"{str(path)!r} is damaged, or is not a model that {library}'s save_model wrote "
            f"({cause}). Save the model again, or load it yourself and pass it."
        ) from error


def _xgboost(parse: Callable[[bytes], Any], saved: bytes) -> Any:
    import xgboost

    # XGBoost ends the process if a file was cut short, or if a node's parent is out of range.
    document = parse(saved)
    for key, export in _OTHER_EXPORTS.items():
        if key in document:
            raise _OtherLibraryError(export)
    require("learner" in document, "an XGBoost model")
    trained = document["learner"]["gradient_booster"]
    for tree in trained.get("gbtree", trained)["model"].get("trees", ()):
        parents = np.asarray(tree["parents"])
        require(((parents >= 0) & (parents < len(parents)))[1:].all(), "a parent for each node")
    booster = xgboost.Booster(model_file=bytearray(saved))
    best = booster.attr("best_iteration")
    if best is not None and int(best) + 1 < booster.num_boosted_rounds():
        warn(
            f"This XGBoost model stopped early, and its best round is {best}. A file is loaded as "
            "a Booster, which predicts with every round. To stop at the best, load it into an "
            "XGBClassifier or XGBRegressor and pass that."
        )
    return booster


def _lightgbm(saved: bytes) -> Any:
    import lightgbm

    # LightGBM ends the process at a broken list of parameters, or if its trees are not at the byte
    # offsets that tree_sizes gives, as after a change of line endings. It can do without those.
    text = re.sub(r"\ntree_sizes=.*", "", saved.decode().replace("\r\n", "\n"), count=1)
    require(
        "\nend of trees\n" in text and "\0" not in text and _PARAMETERS.search(text), "a whole file"
    )
    return lightgbm.Booster(model_str=text)


def _catboost(saved: bytes) -> Any:
    import catboost

    # The trees follow a mark and their size, and CatBoost would read them past the end.
    if len(saved) < 8 + int.from_bytes(saved[4:8], "little"):
        raise ValueError("it was cut short")
    return catboost.CatBoost().load_model(blob=saved)


_LOADERS: dict[str, tuple[str, Callable[[bytes], Any]]] = {
    ".json": ("XGBoost", partial(_xgboost, json.loads)),
    ".ubj": ("XGBoost", partial(_xgboost, _ubjson.loads)),
    ".txt": ("LightGBM", _lightgbm),
    ".cbm": ("CatBoost", _catboost),
}
