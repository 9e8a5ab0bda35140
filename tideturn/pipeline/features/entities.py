"""Features from each entity's own history: which fields are followed, and which columns describe them."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from tideturn.learners.base import Arrays, Floats, Ints
from tideturn.pipeline.features.entity_slots import NO_KEY
from tideturn.pipeline.features.fields import LAG, field_of_column
from tideturn.pipeline.features.histories import HISTORY_COLUMN, Histories, column_names
from tideturn.pipeline.features.rows import Rows
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.input.batch import Batch, name_keys
from tideturn.pipeline.input.names import as_names
from tideturn.pipeline.input.spellings import ALSO_NAMES
from tideturn.pipeline.spec import Spec
from tideturn.pipeline.state import prefixed, unprefixed

MAX_FOLLOWED = 8  # Numbers, and as many categories, so that a wide row does not become many times wider.
_ROWS_TO_MISS_A_FIELD = 100


def entity_keys(spec: Spec, batch: Batch) -> Ints:
    """[row, entity field]. Values are compared as text, as the router compares them."""
    keys = np.empty((len(batch), len(spec.entities)), np.int64)
    missing = {marker.lower() for marker in spec.missing_values if marker not in ALSO_NAMES}
    for column, field in enumerate(spec.entities):
        names = as_names(batch.values_of(field))
        distinct = [name for name in set(names) if name and name.lower() not in missing]
        key_of: dict[str | None, int] = dict(zip(distinct, name_keys(distinct).tolist(), strict=True))
        keys[:, column] = [key_of.get(name, NO_KEY) for name in names]
    return keys


class _Followed(msgspec.Struct):
    numbers: list[str] = []
    categories: list[str] = []
    n_considered: int = 0  # Of the schema's columns.
    n_rows: int = 0  # Also the clock, where there is no `time` field.


class EntityFeatures:
    """For one field of `entities`."""

    def __init__(self, field: str, spec: Spec, schema: Schema, stored: Arrays) -> None:
        """`stored` may hold this field's state among other arrays. `follow` must be called before any row comes."""
        self._field, self._spec, self._schema = field, spec, schema
        self._unit, self._windows = "seconds" if spec.time else "rows", spec.window_lengths
        self._prefix = f"{field!r} by {self._unit}"  # A history that was kept by the other clock is of no use.
        arrays = unprefixed(self._prefix, stored)
        self._histories = Histories(spec.max_entities, list(self._windows.values()), arrays)
        self._followed = msgspec.json.decode(arrays["followed"].data, type=_Followed) if arrays else _Followed()

    def follow(self, values: Mapping[str, Any]) -> None:
        """Take up the schema's new columns, and add those that describe them. `values` are the new row's.

        Fields that the config names come first. A whole number may be an id, so it is followed as a category too.
        """
        spec, schema, followed = self._spec, self._schema, self._followed
        declared, cell = spec.declared_fields, spec.cell_makers().cell
        new = sorted(
            filter(self._may_follow, schema.features[followed.n_considered :]), key=lambda n: n not in declared
        )
        numbers = [name for name in new if name not in schema.categories]
        whole = [n for n in numbers if n not in declared and cell(values.get(field_of_column(n), 0)) % 1 == 0]
        categories = [name for name in new if name in schema.categories] + whole
        quantities = [name for name in sorted(numbers, key=whole.__contains__) if name not in spec.entities]
        followed.numbers = list(dict.fromkeys(followed.numbers + quantities))[:MAX_FOLLOWED]
        followed.categories = list(dict.fromkeys(followed.categories + categories))[:MAX_FOLLOWED]
        self._histories.widen(len(followed.numbers), len(followed.categories))

        names = column_names(self._field, self._unit, list(self._windows), followed.numbers, followed.categories)
        schema.add_numbers(names)
        followed.n_considered, place_of = len(schema.features), {name: n for n, name in enumerate(schema.features)}
        self._columns = np.array([place_of[name] for name in names])
        self._numbers, self._categories = (
            np.array([place_of.get(name, -1) for name in sources], np.int64)
            for sources in (followed.numbers, followed.categories)
        )
        self._has_codes = np.array([name in schema.categories for name in followed.categories], bool)

    def fill(self, rows: Rows, keys: Ints, advance: bool) -> None:
        """For rows that the schema has just encoded, and that have not been scaled."""
        n_rows, features = len(keys), rows.features
        times = rows.times if self._spec.time else self._followed.n_rows + advance * np.arange(n_rows, dtype=float)
        assert times is not None
        values = _columns_of(features, self._categories) + 0.0  # -0.0 becomes 0.0.
        codes = self._schema.category_keys(n_rows)[:, self._categories]
        categories = np.where(np.isnan(values), NO_KEY, np.where(self._has_codes, codes, values.view(np.int64)))
        numbers = _columns_of(features, self._numbers)
        features[:, self._columns] = self._histories.describe(keys, times, numbers, categories, advance)
        self._followed.n_rows += advance * n_rows

    def warnings(self) -> list[str]:
        if self._histories.is_empty and self._followed.n_rows >= _ROWS_TO_MISS_A_FIELD:
            return [f"no record has had a value in {self._field!r}, though it is listed in `entities`"]
        if not self._histories.n_cut_short:
            return []
        return [
            f"the entity {self._field!r} has more recent values than fit, so some were forgotten while their rows were "
            f"still in a window; raise max_entities from {self._spec.max_entities:,}"
        ]

    def state(self) -> Arrays:
        self._followed.n_considered = len(self._schema.features)  # Any that came since `follow` are other entities'.
        followed = np.frombuffer(msgspec.json.encode(self._followed), np.uint8)
        return prefixed(self._prefix, self._histories.state() | {"followed": followed})

    def _may_follow(self, name: str) -> bool:
        """Neither the entity itself, nor what is made from it, from the time, or from earlier rows."""
        field = field_of_column(name)
        is_derived = field.rpartition(":")[0] in (self._field, self._spec.time) or LAG.search(name)
        return self._schema.is_read(name) and not (field == self._field or is_derived or HISTORY_COLUMN.search(name))


def _columns_of(features: Floats, columns: Ints) -> Floats:
    """Column -1 is one that the schema does not have."""
    return np.where(columns < 0, np.nan, features[:, columns])
