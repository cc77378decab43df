"""How a user of ``TreeEffects`` refers to X's columns: by name, by position or with a mask."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from skshap_gpu._common import is_flag, is_integer, is_listing
from skshap_gpu._explain._names import find_feature, places_by_name, places_named


class FeatureNames:
    """Turns a user's references to columns into positions, and refuses ambiguous references."""

    def __init__(self, header: Sequence[Hashable] | None, texts: Sequence[str]) -> None:
        """``texts`` are the model's names for the columns, which serve where X has none."""
        self._labels = list(header or range(len(texts)))
        self.texts = list(map(str, header) if header else texts)
        self._by_label = places_by_name(self._labels)
        self._places = places_by_name(texts) | places_by_name(self.texts) | self._by_label

    def __len__(self) -> int:
        return len(self._labels)

    def name(self, column: int) -> Hashable:
        """Returns the column's label, or its position if another column has that label too."""
        label = self._labels[column]
        return label if len(self._by_label[label]) == 1 else int(column)

    def column(self, feature: Any, parameter: str = "features") -> int:
        found = places_named(feature, self._places)
        if is_integer(feature) and 0 <= feature < len(self):
            if found and feature not in found:
                raise ValueError(
                    f"{feature} is the position of X's column {self._labels[feature]!r}, and also "
                    f"the label of another. Write the label as text: {self.texts[feature]!r} for "
                    f"the first, or {str(feature)!r} for the second."
                )
        elif len(found) > 1:
            raise ValueError(
                f"X has several columns named {feature!r}. Use one of their positions, {found}."
            )
        return find_feature(feature, self.texts, self._places, parameter)

    def columns(self, features: Any) -> list[int]:
        """Returns the positions for one feature, a list of features, or a mask."""
        if not self._is_several(features):
            return [self.column(features)]
        return self._masked(features) if _is_mask(features) else list(map(self.column, features))

    def one_or_two(self, features: Any) -> list[int]:
        columns = self.columns(features)
        if not 1 <= len(set(columns)) == len(columns) <= 2:
            raise ValueError(f"features must be one feature, or two that differ; got {features!r}.")
        return columns

    def panels(self, features: Any) -> list[list[int]]:
        """Returns each panel's columns. Unlike ``columns``, this takes pairs in a list too."""
        if self._is_several(features) and not _is_mask(features):
            return list(map(self.one_or_two, features))
        return [[column] for column in self.columns(features)]

    def _is_several(self, features: Any) -> bool:
        """Returns whether ``features`` is a list. A tuple may be one name of a MultiIndex."""
        return is_listing(features) and not (type(features) is tuple and features in self._labels)

    def _masked(self, mask: Any) -> list[int]:
        if len(mask) != len(self):
            raise ValueError(
                f"A mask of features needs a flag for each of X's {len(self)} columns, but has "
                f"{len(mask)}. Or list the features' names."
            )
        index = mask.index.tolist() if hasattr(mask, "iloc") else self._labels
        if index != self._labels and set(index) == set(self._labels):
            raise ValueError(
                "The mask's index has X's columns in another order. Pass mask.loc[X.columns]."
            )
        return [column for column, is_chosen in enumerate(mask) if is_chosen]

    def custom_values(self, given: Any, varied: Collection[int]) -> dict[int, Any]:
        """Returns the given values by column.

        The dict may have other features too, provided that it has all the ``varied`` columns, so
        that one dict can serve several calls.
        """
        if not isinstance(given, Mapping | None):
            raise TypeError("custom_values must be a dict from features to lists of values.")
        by_column: dict[int, Any] = {}
        for feature, values in (given or {}).items():
            if (column := self.column(feature, "custom_values")) in by_column:
                raise ValueError(f"custom_values has {self.name(column)!r} twice. Keep one list.")
            by_column[column] = values
        unused, lacking = by_column.keys() - set(varied), set(varied) - by_column.keys()
        if unused and (lacking or not varied):
            raise ValueError(
                f"custom_values has {self.name(min(unused))!r}, for which no partial dependence "
                "was asked. Give values for the features that were, or leave it out."
            )
        return by_column


def _is_mask(features: Any) -> bool:
    return len(features) > 0 and all(map(is_flag, features))
