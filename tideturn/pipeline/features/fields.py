"""How fields, their columns and their values are named, and the shape that they add up to.

A field that holds both numbers and text has a column for each. The one that came first has the field's own name.
"""

import math
import re
from typing import Any

import numpy as np

from tideturn.learners.base import Names, Shape
from tideturn.pipeline.input.cells import LARGEST_EXACT, as_json_value

RETIRED, LAG = re.compile(r" \(retired, column \d+\)$"), re.compile(r":lag\d[\d.]*[smhdw]?$")
_SECOND_COLUMN = re.compile(r" \(as (text|number)\)\Z")
_SHOWN_LENGTH = 100  # Of a category. Its identity is the hash of the whole text.


def column_name(field: str, is_categorical: bool, is_second: bool) -> str:
    """A field whose own name looks like a second column's gets the ending too, or it would be taken for one."""
    if not is_second and field_of_column(field) == field:
        return field
    return f"{field} (as {'text' if is_categorical else 'number'})"


def field_of_column(name: str) -> str:
    return _SECOND_COLUMN.sub("", name) if name.endswith(")") else name


def describe_fields(names: Names) -> list[dict[str, Any]]:
    return [
        {"name": name} | ({"type": "categorical", "values": len(values) - 1} if values else {"type": "numeric"})
        for name, values in zip(names.features, names.categories, strict=True)
    ]


def room_for(n_categories: int) -> int:
    """A bound on their codes. It doubles, so that learners are seldom reshaped."""
    return max(4, 1 << n_categories.bit_length())


def stored_shape(words: dict[str, Any]) -> Shape:
    """That of the schema whose `state` these words are."""
    return shape_of(words["features"], dict(words["categories"]), words["classes"])


def shape_of(features: list[str], categories: dict[str, list[str]], classes: list[Any]) -> Shape:
    bounds = {name: room_for(len(values)) for name, values in with_lagged_classes(categories, classes).items()}
    return Shape(tuple(bounds.get(name, 0) for name in features), len(classes))


def with_lagged_classes(categories: dict[str, list[str]], classes: list[Any]) -> dict[str, list[Any]]:
    """A lag of the label has the classes for its categories, even once it is no longer filled."""
    return categories | {name: classes for name, values in categories.items() if not values and LAG.search(name)}


def with_lags_of(target: str, words: dict[str, Any], stored_target: str) -> dict[str, Any]:
    """A model from a file may have known its target by another name, and a lag is named after the target."""

    def renamed(name: str) -> str:
        return target + lag[0] if (lag := LAG.search(name)) and name[: lag.start()] == stored_target else name

    categories = [(renamed(name), values) for name, values in words["categories"]]
    return words | {"features": list(map(renamed, words["features"])), "categories": categories}


def category_name(value: Any, cell: float) -> str:
    """The same however the value came: 7, 7.0 and "7" are one category."""
    return category_text(float(cell) if abs(cell) < LARGEST_EXACT else value)[:_SHOWN_LENGTH]


def category_text(value: Any) -> str:
    value = storable(value)
    return f"{value + 0.0:.17g}" if type(value) is float and value.is_integer() else str(value).strip()


def storable(value: Any) -> Any:
    """The value as JSON can hold it."""
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        value = value.item()
    if type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return value
    value = value if isinstance(value, str | float) else as_json_value(value)
    return value if type(value) is int else str(value).encode(errors="replace").decode()
