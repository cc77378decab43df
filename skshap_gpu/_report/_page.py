"""Puts a study's parts and pictures into the template."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from skshap_gpu._common import Floats
from skshap_gpu._explain._grids import Labels, Variable
from skshap_gpu._report import _figures, _parts, _wording
from skshap_gpu._report._curves import Curves
from skshap_gpu._report._study import Refusal, Study, attempt, largest
from skshap_gpu._sklearn._effect_plots import shorten

_DRAWN_OUTPUTS, _LISTED_OUTPUTS = 8, 100
_FEATURES_BY_OUTPUT = 6  # in the beeswarm of each of several outputs
_DRAWN_PAIRS = 3
_LONGEST_NAME = 160
_SURROGATES = re.compile("[\ud800-\udfff]")  # which a name can hold, and UTF-8 cannot


def write_page(study: Study, title: str | None) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("skshap_gpu._report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["counted"] = _wording.counted
    environment.filters["short"] = lambda text: shorten(text, _LONGEST_NAME)
    environment.tests["refusal"] = lambda part: isinstance(part, Refusal)
    with _figures.drawing(), study.runtime.preparing():
        contents = _Contents(study).gather()
    title = title or f"SHAP report: {_wording.name_model(study.explainer)}"
    page = environment.get_template("page.html.jinja").render(contents, title=title)
    return _SURROGATES.sub("\N{REPLACEMENT CHARACTER}", page)


class _Contents:
    """Gathers what the template shows, with the pictures drawn."""

    def __init__(self, study: Study) -> None:
        self.study, self.curves = study, Curves(study)
        self.units = _wording.name_units(study.explainer, study.units)
        self.swarms = {0: study.leading}  # the features in each output's beeswarm
        if study.n_outputs > 1:
            outputs = np.sort(largest(study.sizes.sum(axis=1), _DRAWN_OUTPUTS)).tolist()
            count = min(_FEATURES_BY_OUTPUT, len(study.leading))
            self.swarms = {output: largest(study.sizes[output], count) for output in outputs}
        self._drawn = np.unique(np.concatenate([study.leading, *self.swarms.values()]))
        self._values, self.totals = study.sample_values(self._drawn)

    def gather(self) -> dict[str, Any]:
        study, explainer = self.study, self.study.explainer
        outputs, scores = study.leading_outputs()
        pairs = attempt(_parts.find_pairs, study)
        method = _wording.describe_method(explainer.solver, explainer.selection.by_group)
        return {
            "study": study,
            "units": self.units,
            "most_labels": _figures.MOST_LABELS,
            "noun": "class" if study.has_classes else "output",
            "about": {
                "Model": _wording.describe_model(explainer),
                "Units": _wording.describe_units(explainer, study.units),
                "Method": f"{method} {_wording.describe_groups(explainer)}",
                "Background": _wording.describe_background(explainer.request),
                "Adding up": self._describe_sums(),
            },
            "importance": _parts.make_bars(
                self._names(study.leading), study.importances[study.leading]
            ),
            "leading_share": study.importances[study.leading].sum()
            / (study.importances.sum() or 1),
            "n_unused": len(study.names) - study.n_used,
            "swarms": [(study.output_name(output), self._swarm(output)) for output in self.swarms],
            "by_output": list(map(self._output_row, range(study.n_outputs)[:_LISTED_OUTPUTS])),
            "features": list(map(self._feature, study.leading.tolist())),
            "pairs": pairs if isinstance(pairs, Refusal) else self._pairs(pairs),
            "rows": _parts.example_rows(study, outputs, scores),
            "segments": study.segments and _parts.compare_segments(study, scores),
            "errors": None if study.target is None else attempt(_parts.find_errors, study),
        }

    def _names(self, features: Any) -> list[str]:
        return [self.study.names[feature] for feature in features]

    def _values_of(self, features: Any, output: int) -> Floats:
        return self._values[:, output, self._drawn.searchsorted(features)]

    def _describe_sums(self) -> str:
        study, write = self.study, _wording.format_number
        outputs = study.explainer.predict(study.sample, study.runtime)
        miss = np.abs(self.totals + study.base - outputs).max()
        base = f" of {write(study.base[0])}" if study.n_outputs == 1 else ""
        claim = f"A row's values add up to its output, from a base{base}: the mean output."
        if study.explainer.request.presence:
            claim = f"Banzhaf values, plus the base{base}, are not meant to add up to the output."
        return (
            f"{claim} On {_wording.counted(study.sample.n_rows, 'sampled row')} the largest "
            f"difference is {miss:.2g}, for outputs from {write(outputs.min())} to "
            f"{write(outputs.max())}."
        )

    def _swarm(self, output: int) -> str:
        features = self.swarms[output]
        columns = list(map(self._colours, features.tolist()))
        values = self._values_of(features, output)
        return _figures.beeswarm(self._names(features), values, columns, self.units)

    def _colours(self, feature: int) -> Floats:
        """Returns a number for each sampled row, or NaN where the feature has no order."""
        variable = self.curves.variable(feature)
        if isinstance(variable, Refusal) or type(variable) is Labels:
            return np.full(self.study.sample.n_rows, np.nan)
        numbers = variable.numbers().astype(np.float64)
        return np.where(np.isinf(numbers), np.nan, numbers)

    def _output_row(self, output: int) -> tuple[str, str, list[str]]:
        study = self.study
        base = _wording.format_number(study.base[output], np.abs(study.base).max())
        return study.output_name(output), base, self._names(largest(study.sizes[output], 3))

    def _feature(self, feature: int) -> dict[str, Any]:
        """With several outputs, a feature is shown for the one that it moves most."""
        study, name = self.study, self.study.names[feature]
        output = int(study.sizes[:, feature].argmax())
        variable, curve = self.curves.variable(feature), attempt(self.curves.curve, feature, output)
        found: dict[str, Any] = {"name": name, "output": study.output_name(output)}
        found |= {"dependence": variable, "effect": curve, "direction": "", "column": name}
        if not isinstance(variable, Refusal):
            values = self._values_of(feature, output)
            found["dependence"] = _figures.dependence(
                variable, name, values, f"SHAP value ({self.units})"
            )
        if not isinstance(curve, Refusal):
            if study.shown.input_of(feature) is None:
                found["column"] = study.explainer.selection.features.input_names[
                    curve.variable.column
                ]
            title = f"Output ({self.units})"
            found["effect"] = _figures.effect(
                curve.variable, found["column"], curve.points, curve.by_row, title
            )
            found["direction"] = curve.direction
        return found

    def _pairs(self, pairs: _parts.Pairs) -> dict[str, Any]:
        labels = [self._names(pair) for pair in pairs.features]
        bars = _parts.make_bars(
            [a for a, _ in labels], pairs.sizes, [f"with {b}" for _, b in labels]
        )
        pictures = []
        for at, (first, second) in enumerate(pairs.features[:_DRAWN_PAIRS]):
            along, colours = (self._on_rows(feature, pairs) for feature in (first, second))
            if along is not None and colours is not None:
                output = int(np.abs(pairs.values[..., at]).mean(axis=0).argmax())
                values, title = pairs.values[:, output, at], f"Interaction ({self.units})"
                picture = _figures.dependence(along, labels[at][0], values, title, colours)
                pictures.append((*labels[at], self.study.output_name(output), picture))
        return {
            "bars": bars,
            "pictures": pictures,
            "n_rows": len(pairs.rows),
            "n_compared": pairs.n_compared,
        }

    def _on_rows(self, feature: int, pairs: _parts.Pairs) -> Variable | None:
        if isinstance(variable := self.curves.variable(feature), Refusal):
            return None
        return replace(variable, table=variable.table.take(pairs.rows))
