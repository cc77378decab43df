"""The core explainers behind one ``TreeExplainer``."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from skshap_gpu._common import Floats
from skshap_gpu._engines._engine import Runtime, on_the_cpu
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._origin import Origin
from skshap_gpu._explain._prepare import Settings, check_not_empty, prepare, read_fitted, table_like
from skshap_gpu._explain._state import (
    FORMAT,
    State,
    check_format,
    damaged,
    from_state,
    to_state,
    without_sessions,
)
from skshap_gpu._forest._covers import covered_by
from skshap_gpu._forest._rules import check_header, check_width, odd_columns
from skshap_gpu._forest._trees import LEAF
from skshap_gpu._inputs._arrays import NoRows
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Member, Units
from skshap_gpu._models._features import stated_columns
from skshap_gpu._models._given import (
    may_take_documents,
    states_columns,
    table_for_fit,
    takes_documents,
)
from skshap_gpu._models._read import predicts_as_read, with_tree_limit
from skshap_gpu._models._readers import library_of
from skshap_gpu._models._readers._tree_dicts import without_squared_error
from skshap_gpu._models._refusals import RequestError
from skshap_gpu._models._unwrap import is_trained, load_if_saved, paths_in
from skshap_gpu._models._wrappers._support import check_explainable
from skshap_gpu._shap._answers import check_offset
from skshap_gpu._shap._options import parameter_of, units_for
from skshap_gpu._shap._rows import Rows, as_background, check_bins
from skshap_gpu._shap._watch import Watch
from skshap_gpu._types import LinkMethod

_STORED = ("model", "paths", "background", "weights", "units", "default", "classes")
_COMPARED_ROWS = 128


@dataclass(eq=False)
class Explainers:
    """Holds a model and its background, and finds the core explainer for each call.

    Most calls use the default explainer. A call needs another if it has a ``tree_limit``, or if its
    table supplies category labels that the model does not store. The latest of those is kept too.
    """

    model: Any  # with each path replaced by the model that was loaded from it
    paths: Any  # the paths that were given, as paths_in returns them
    background: Any
    weights: Floats | None
    units: Units
    default: Explainer | None = None  # None until a pipeline that states no columns meets a table
    parameter: int | None = None  # of NGBoost's distribution, if only one is explained
    weighs_branches: bool = (
        False  # whether the background gives the covers of path-dependent values
    )
    link_method: LinkMethod = "rescale"
    _watch: Watch | None = field(default=None, init=False)
    # The model and columns from which the default was made. A pickle leaves them out, because they
    # can be read from the model again.
    _reading: tuple[FittedModel, Table] | None = field(default=None, init=False)
    _latest: tuple[Hashable, Explainer] | None = field(default=None, init=False)

    @classmethod
    def of(
        cls,
        model: Any,
        data: Any,
        model_output: str | int,
        perturbation: str,
        link_method: LinkMethod,
    ) -> Explainers:
        check_explainable(model)
        if not is_trained(model):
            raise NotFittedError(f"This {type(model).__name__} is not fitted. Train it first.")
        loaded = load_if_saved(model)
        units, rows, weights = units_for(loaded, model_output), None, None
        if data is not None:
            rows, weights = as_background(data, may_take_documents(loaded))
        made = cls(loaded, paths_in(model), rows and rows.source, weights, units)
        made.follow(model_output, perturbation, link_method)
        if rows is not None and model_output != "raw":
            check_offset(rows, rows.offset_for, model_output)
        if rows is not None or states_columns(loaded):
            default = made._make_default(None)
            if rows is not None and rows.names:
                _check_rows(default, default.as_table(rows.source), rows)
            if rows is not None:
                check_bins(rows, default.ensemble)
        return made

    def follow(self, model_output: str | int, perturbation: str, link_method: LinkMethod) -> None:
        """Sets the options that are pickled with the ``TreeExplainer`` and not with this object."""
        self.parameter, self.link_method = parameter_of(model_output), link_method
        self.weighs_branches = self.background is not None and perturbation != "interventional"

    def takes_documents(self) -> bool:
        """Returns whether a 1-D X is many rows, and not one."""
        if self.default is None:
            return may_take_documents(self.model)
        return takes_documents(self.default.ensemble, self.default.selection.features)

    def for_rows(self, rows: Rows, limit: int | None) -> tuple[Explainer, Table]:
        """Returns the explainer that answers a call, and the rows as it reads them."""
        default = self.default or self._make_default(rows.source)
        table = default.as_table(rows.source)
        is_new = self._reading is None or table.n_columns != default.ensemble.n_features
        if is_new and self.takes_any_width():
            unnamed = Rows(np.zeros((1, table.n_columns)))
            self._reading, self._latest = self._read_again(default, unnamed), None
            default = self.default = self._prepare(*self._reading, None)
        if rows.names or not default.selection.features.is_like(table):
            _check_rows(default, table, rows)
        key = limit, _unknown_levels(default.ensemble, table)
        if key == (None, None):
            return default, table
        if (latest := self._latest) is None or latest[0] != key:
            if key[1] is not None:
                reading = self._read_again(default, rows)
            elif self._reading is None:
                needs_rows = default.ensemble.has_steps and self.background is None
                reading = self._read_again(default, rows if needs_rows else None)
                self._reading = reading
            else:
                reading = self._reading
            latest = self._latest = key, self._prepare(*reading, limit)
        return latest[1], table

    def check_current(
        self, explainer: Explainer, rows: Rows, table: Table, limit: int | None
    ) -> None:
        """Raises ``ValueError`` if the user's model has changed since ``explainer`` was made."""
        watch = self._watch
        assert self.default is not None  # as there is an explainer
        assert watch is not None
        if watch.has_changed(table.n_rows):
            raise _changed_model()
        if not table.n_rows or not watch.may_have_changed():
            return
        try:
            reading = self._read_again(self.default, rows)
        except (TypeError, ValueError) as error:
            raise _changed_model() from error
        # The same trees may now come after other steps, or before another link.
        some, runtime = table.take(slice(_COMPARED_ROWS)).on_host(), on_the_cpu()
        then, now = explainer, self._prepare(*reading, limit)
        if not np.allclose(then.predict(some, runtime), now.predict(some, runtime), 1e-6, 0):
            raise _changed_model()
        self._watch = Watch(self.model, reading[0])

    def is_in_doubt(self) -> bool:
        watch = self._watch
        return watch is not None and (watch.has_changed() or watch.may_have_changed())

    def doubt(self) -> None:
        """Makes the next ``check_current`` read the model again."""
        if self._watch is not None:
            self._watch.doubt()

    def check_unchanged(self) -> None:
        """Checks as ``check_current`` does, but without rows, before shap reads the model."""
        has_changed = self._watch is not None and self._watch.has_changed()
        if has_changed or (self._reading is not None and not predicts_as_read(self._reading[0])):
            raise _changed_model()

    def takes_any_width(self) -> bool:
        """Returns whether only the rows of a call can tell how many columns there are."""
        library = library_of(self.model)
        if self.background is not None or library is None:
            return False
        return not library.states_width(library.parse(self.model))

    def _settings(self) -> Settings:
        return Settings(
            background=self.background,
            background_weights=self.weights,
            model_output=self.units,
            link_method=self.link_method,
        )

    def _read(self, X: Any) -> tuple[FittedModel, Table]:
        table = None
        if X is not None:
            check_not_empty(table := table_for_fit(X, self.model))
        given = self.model
        if self.units == "probability":
            given = without_squared_error(given)
        model, table = read_fitted(given, table, self._settings(), self.paths)
        return model, table if isinstance(table, NoRows) else NoRows.like(table)

    def _prepare(self, model: FittedModel, columns: Table, limit: int | None) -> Explainer:
        settings, first = self._settings(), int(model.ensemble.has_reference_class)
        n_outputs = model.ensemble.n_outputs - first
        if self.parameter is not None and self.parameter not in range(n_outputs):
            raise ValueError(
                f"model_output={self.parameter} is no parameter of this model's distribution. "
                f'Choose from 0 to {n_outputs - 1}, or "raw" for all.'
            )
        if self.parameter is not None and n_outputs > 1:
            settings = replace(settings, outputs=[first + self.parameter])
        try:
            model = with_tree_limit(model, limit)
            if self.weighs_branches:
                model = self._weighed(model, columns)
                settings = replace(settings, background=None, background_weights=None)
            return prepare(model, columns, settings, self.paths)
        except RequestError as error:
            error.add_note(
                "TreeExplainer's background is data, which takes rows and no count, and its name "
                'for "response" is "predict".'
            )
            raise

    def _weighed(self, model: FittedModel, columns: Table) -> FittedModel:
        """Returns the model with the covers that the background's rows give it."""
        ensemble = model.ensemble
        rows = table_like(self.background, "data", columns, self.model, ensemble)
        values = ensemble.used_values(rows)
        runs = dict(zip(ensemble.members, ensemble.used_runs, strict=True))

        def weighed(member: Member) -> Member:
            forest = covered_by(member.forest, values[:, runs[member]], member.used, self.weights)
            return replace(member, forest=forest)

        return replace(model, ensemble=ensemble.with_each(weighed))

    def _make_default(self, X: Any) -> Explainer:
        self._reading = self._read(X)
        self._watch = Watch(self.model, self._reading[0])
        self.default = self._prepare(*self._reading, None)
        return self.default

    def _read_again(self, default: Explainer, rows: Rows | None) -> tuple[FittedModel, Table]:
        """Reads the model again, and raises if its trees are no longer those of ``default``."""
        model, columns = self._read(rows and rows.source)
        ensembles = default.ensemble, with_tree_limit(model, None).ensemble
        bases = [sum(member.forest.base for member in each.members) for each in ensembles]
        is_same = _tree_hashes(ensembles[0]) == _tree_hashes(ensembles[1])
        if not (is_same and np.allclose(bases[0], bases[1], rtol=1e-6, atol=1e-6)):
            raise _changed_model()
        return model, columns

    # ---- Pickles ----

    def to_state(self, runtime: Runtime) -> State:
        default = self.default
        state = {name: getattr(self, name, None) for name in _STORED}
        state |= {
            "model": without_sessions(self.model),
            "classes": default and default.origin.classes,
        }
        return state | {"default": default and to_state(default, runtime), "format": FORMAT}

    @classmethod
    def from_state(cls, state: Any) -> Explainers:
        if not isinstance(state, dict) or state.keys() != {*_STORED, "format"}:
            raise damaged("TreeExplainer", "It lacks the model.")
        check_format(state["format"], FORMAT, "TreeExplainer")
        made = cls(*(state[name] for name in _STORED[:-2]))
        if state["default"] is not None:
            origin = Origin(made.model, made.paths, state["classes"])
            made.default = from_state(state["default"], "TreeExplainer", state["format"], origin)
            made._watch = Watch(made.model)
        return made

    @classmethod
    def from_format_1(cls, state: Any) -> Explainers:
        """Loads format 1, which stored a whole ``ShapTransformer`` in place of the explainer."""
        names = ("model", "background", "weights", "model_output", "usual")
        if not isinstance(state, dict) or state.keys() != set(names):
            raise damaged("TreeExplainer", "It lacks the model.")
        model, background, weights, units, transformer = (state[name] for name in names)
        paths: Any = None if getattr(transformer, "_checks_predictions", True) else "a file"
        if paths and isinstance(model, list):
            paths = [paths] * len(model)
        made = cls(model, paths, background, weights, units)
        if transformer is not None:
            origin = replace(transformer._explainer.origin, estimator=model, paths=paths)
            made.default = replace(transformer._explainer, origin=origin)
            made._watch = Watch(model)
        return made


def _changed_model() -> ValueError:
    return ValueError(
        "The model has been trained or changed since this TreeExplainer was made, so its values "
        "would not add up to the model's predictions. Make a new TreeExplainer. To keep explaining "
        "a model while it is trained again, give the explainer a copy.deepcopy of it."
    )


def _tree_hashes(ensemble: Ensemble) -> list[int]:
    """Returns a hash of each tree's thresholds and leaves.

    Column positions and category codes are left out, because they depend on the table.
    """
    found = []
    for forest in (member.forest for member in ensemble.members):
        is_numeric = (forest.left != LEAF) & ~forest.is_categorical
        nodes = np.column_stack([np.where(is_numeric, forest.threshold, 0), forest.value])
        found += [hash(nodes[a:b].tobytes()) for a, b in pairwise(forest.tree_start.tolist())]
    return sorted(found)


def _check_rows(explainer: Explainer, table: Table, rows: Rows) -> None:
    """Raises ``ValueError`` unless the rows have the model's columns. Like shap, this gives no
    warning if only one of the two has names."""
    ensemble, features = explainer.ensemble, explainer.selection.features
    header = rows.names or table.header
    for member in ensemble.members:
        if member.steps is None:
            member.rules.check_columns(member.n_features, table.n_columns, header)
    odd = odd_columns(header, features.input_header)
    check_width(table.n_columns, len(features.input_names), odd)
    stated = stated_columns(ensemble) if rows.names and ensemble.has_steps else None
    if stated is not None and stated.n_columns == table.n_columns:
        check_header(rows.names, stated.header, "the table that the model was trained on")
    if not features.is_like(table):
        check_header(table.header, features.input_header, "the model's input")


def _unknown_levels(ensemble: Ensemble, table: Table) -> Hashable:
    """Returns the levels that the table declares, or None if the model needs none of them.

    Some models store a category's codes but not its labels, which only a table can supply.
    """
    for member in ensemble.members:
        if not member.rules.arrays_hold_codes or (member.steps is None and not table.label_columns):
            continue
        columns = set(member.forest.feature[member.forest.is_categorical].tolist())
        if member.steps is None:
            given = set(table.label_columns) - member.rules.ignored
            columns = {c for c in given if c in columns or table.declared_levels(c) is not None}
        if table.n_rows and not member.rules.labels.keys() >= columns:
            return tuple((c, table.declared_levels(c)) for c in table.label_columns)
    return None
