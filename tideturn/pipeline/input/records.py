"""Dicts to batches."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np

from tideturn.errors import BadRecordError, quoted
from tideturn.learners.base import Floats, Ints
from tideturn.pipeline.input.batch import SAME_COLUMNS, Batch, name_keys
from tideturn.pipeline.input.cells import NESTED_TYPES, NestedValue
from tideturn.pipeline.input.derived import derive
from tideturn.pipeline.spec import Spec

MAX_DEPTH = 16
MAX_NAME_LENGTH = 1000
_MAX_REMEMBERED_NAMES = 200_000

TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep"


@dataclass(slots=True, eq=False)
class Layout:
    """How to read the records that have certain keys."""

    names: list[str]
    values: Callable[[Any], Sequence[Any]]
    columns: Ints
    keys: dict[str, Any]  # By name, those that are not text, such as the positions in an array.


class RecordReader:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._makers, self._times = spec.cell_makers(), spec.time_reader()
        self._layouts: dict[tuple[Any, ...], Layout] = {}
        self._n_remembered_names = 0
        self._derives_fields = spec.derives_fields
        self._nothing = self.layout_for(())
        self._nested_roles = spec.nested_names

    def read(self, records: list[Any], labels: Sequence[Any] | None = None) -> Batch:
        """The records as a batch; the list is changed. Without `labels`, each record holds its own."""
        makers, known_layouts, target = self._makers, self._layouts, self._spec.target
        cells: list[float] = []
        label_cells: list[float] = []
        layouts: list[Layout] = []
        unreadable: dict[int, BadRecordError] = {}
        times = self._derive_fields(records, unreadable) if self._derives_fields else None
        flatten = bool(self._nested_roles)
        row = 0
        while row < len(records):
            record = records[row]
            try:
                if flatten or type(record) is not dict:
                    record = records[row] = self._flattened(record)
                keys = tuple(record)
                layout = known_layouts.get(keys) or self.layout_for(keys)
                label = record.get(target) if labels is None else labels[row]
                label_cell = makers.label_cell(label)
                cells += [v if type(v) is float else makers[type(v)](v) for v in layout.values(record)]
            except (NestedValue, OverflowError, BadRecordError) as error:
                if isinstance(error, NestedValue) and not flatten:
                    flatten = True  # Where one record is nested, its neighbours are too.
                    continue
                unreadable.setdefault(row, _explained(error))
                records[row], layout, label_cell = {}, self._nothing, math.nan
            layouts.append(layout)
            label_cells.append(label_cell)
            row += 1
        if layouts and layouts.count(layouts[0]) == row:
            columns, starts = layouts[0].columns, SAME_COLUMNS
        else:
            columns = np.concatenate([SAME_COLUMNS, *(layout.columns for layout in layouts)])
            starts = np.array([0, *accumulate(len(layout.names) for layout in layouts)], np.int64)
        return Batch(
            np.array(cells),
            columns,
            starts,
            np.array(label_cells),
            unreadable,
            lambda row: dict(zip(layouts[row].names, layouts[row].values(records[row]), strict=True)),
            (lambda row: records[row].get(target)) if labels is None else labels.__getitem__,
            lambda name: [each.get(layout.keys.get(name, name)) for each, layout in zip(records, layouts, strict=True)],
            times,
        )

    def _derive_fields(self, records: list[Any], unreadable: dict[int, BadRecordError]) -> Floats | None:
        """Replace each record with a flat copy that has them. Returns the times."""
        for row, record in enumerate(records):
            try:
                records[row] = self._flattened(record)
            except BadRecordError as error:
                records[row], unreadable[row] = {}, _explained(error)
        times, columns = derive(
            self._spec, lambda name: [record.get(name) for record in records], self._times, unreadable
        )
        for name, values in columns.items():
            for record, value in zip(records, values, strict=True):
                record[name] = value
        return times

    def layout_for(self, keys: tuple[Any, ...]) -> Layout:
        kept = [key for key in keys if self._spec.is_feature(str(key))]
        names = list(map(str, kept))
        for name in names:
            _check_name(name)
        values = itemgetter(*kept) if len(kept) > 1 else lambda record: [record[key] for key in kept]
        self._n_remembered_names += len(keys) + sum(len(str(key)) for key in keys) // 32
        if self._n_remembered_names > _MAX_REMEMBERED_NAMES:
            self._layouts.clear()
            self._n_remembered_names = 0
        other_keys = {str(key): key for key in keys if not isinstance(key, str)}
        layout = self._layouts[keys] = Layout(names, values, name_keys(names), other_keys)
        return layout

    def _flattened(self, record: Any) -> dict[str, Any]:
        if isinstance(record, BadRecordError):
            raise record
        if not hasattr(record, "items"):
            raise BadRecordError("not_an_object", f"the record is {quoted(record)}, not an object")
        flat: dict[str, Any] = {}
        self._flatten(record.items(), "", 1, flat)
        return flat

    def _flatten(self, items: Any, prefix: str, depth: int, flat: dict[str, Any]) -> None:
        if depth > MAX_DEPTH:
            raise BadRecordError("too_deep", TOO_DEEP)
        _check_name(prefix)
        for key, value in items:
            name = f"{prefix}{key}"
            if not isinstance(value, NESTED_TYPES) or value is np.ma.masked:
                if name in flat:
                    raise BadRecordError("duplicate_field", f"two fields flatten to the name {quoted(name)}")
                flat[name] = value
            elif name in self._spec.roles or (name == self._spec.weight and not self._spec.is_feature(name)):
                flat[name] = value  # Whole, to be refused as a label, time or weight, or echoed as an id.
            elif self._spec.is_feature(name) or any(role.startswith(name) for role in self._nested_roles):
                inner = value.items() if isinstance(value, Mapping) else enumerate(value)
                self._flatten(inner, f"{name}.", depth + 1, flat)


def field_of(record: dict[str, Any], name: str | None) -> Any:
    """The value under a name that may be dotted."""
    if name is None or name in record:
        return record.get(name)  # type: ignore[arg-type]
    head, _, rest = name.partition(".")
    return field_of(record[head], rest) if rest and type(record.get(head)) is dict else None


def _check_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH:
        raise BadRecordError("too_large", f"the field name {quoted(name)} is over {MAX_NAME_LENGTH} characters")


def _explained(error: Exception) -> BadRecordError:
    if isinstance(error, BadRecordError):
        return error.with_traceback(None)
    return BadRecordError("out_of_range", "an integer is too large to be a number")
