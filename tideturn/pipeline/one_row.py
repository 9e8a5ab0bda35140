"""One dict at a time, without the bookkeeping that a batch needs."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tideturn.errors import BadRecordError
from tideturn.pipeline.core import Outcome, Pipeline
from tideturn.pipeline.features.rows import QUERY, Use
from tideturn.pipeline.input.batch import SAME_COLUMNS, Batch
from tideturn.pipeline.input.cells import NestedValue
from tideturn.pipeline.input.records import RecordReader

_MAX_LAYOUTS = 1000
_are_floats = frozenset({float}).issuperset


@dataclass(slots=True)
class _Layout:
    """How dicts with the same keys, in the same order, are read."""

    values: Callable[[Any], Any]
    pack_into: Callable[..., None]  # It fills an array faster than NumPy does from a list.
    batch: Batch  # Of one row, which each dict writes over.


class RowRunner:
    """A flat dict with familiar keys and nothing new in it goes straight to the task. Any other is a batch of one."""

    def __init__(self, pipeline: Pipeline, check_query: Callable[[Any], None]) -> None:
        """`check_query` is given each dict to predict whose keys are new to the runner."""
        spec = pipeline.spec
        self._pipeline, self._check_query, self._records = pipeline, check_query, RecordReader(spec)
        self._makers = spec.cell_makers()
        self._is_plain = not (spec.derives_fields or spec.nested_names or spec.group_by or spec.holds_rows)
        self._is_plain &= not spec.weight
        self._is_plain &= not (spec.entities or pipeline.task.learner.reads_text)
        self._layouts: dict[tuple[Any, ...], _Layout] = {}
        self._latest: Any = None  # The dict that a layout's batch now holds.
        self.changes: list[dict[str, Any]] = []

    def run(self, x: Mapping[Any, Any], y: Any, use: Use, weight: float | None = None) -> Any:
        """The answer, which the next call may write over. A bad row raises."""
        pipeline, layout = self._pipeline, self._layouts.get(tuple(x)) if type(x) is dict else None
        is_read = layout and weight is None and self._read(x, y, layout)
        rows = pipeline.schema.encode_one(layout.batch, use) if layout and is_read else None
        if rows is None:
            return self._run_as_batch(x, y, use, weight)
        task = pipeline.task
        if pipeline.transforms.active:
            rows = pipeline.transforms.apply(rows, use)
        if use is QUERY:
            return task.predict(rows, task.one_answer)
        answers, events = task.process(rows, task.one_answer)
        self.changes = []
        if events:
            pipeline.number_events(outcome := Outcome(changes=events))
            self.changes = [fields for _, fields in outcome.changes]
        pipeline.rows += 1
        return answers

    def _read(self, x: Any, y: Any, layout: _Layout) -> bool:
        makers, batch, cells = self._makers, layout.batch, layout.values(x)
        if not _are_floats(map(type, cells)):
            try:
                cells = [value if type(value) is float else makers[type(value)](value) for value in cells]
            except (NestedValue, OverflowError, BadRecordError):
                return False
        layout.pack_into(batch.cells, 0, *cells)
        self._latest = x
        batch.labels[0] = np.nan if y is None else makers.label_cell(y)
        return True

    def _value_in_latest(self, name: str) -> list[Any]:
        return [next((value for key, value in self._latest.items() if str(key) == name), None)]

    def _run_as_batch(self, x: Any, y: Any, use: Use, weight: float | None) -> Any:
        pipeline, batch = self._pipeline, self._records.read([x], [y])
        if weight is not None:
            batch.weights = np.array([weight], np.float64)
        outcome = pipeline.predict(batch) if use is QUERY else pipeline.process(batch, strict=True)
        if outcome.rejected:
            raise outcome.rejected[0][1]
        if use is QUERY:
            self._check_query(x)
        else:
            self.changes = [fields for _, fields in outcome.changes]
        if self._is_plain and type(x) is dict and (keys := tuple(x)) not in self._layouts:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            layout = self._records.layout_for(keys)
            cells, label = np.empty(len(layout.names)), np.empty(1)
            batch = Batch(cells, layout.columns, SAME_COLUMNS, label, {}, lambda _: {}, lambda _: None)
            batch.values_of = self._value_in_latest
            self._layouts[keys] = _Layout(layout.values, struct.Struct(f"{len(cells)}d").pack_into, batch)
        return outcome.answers[0][1]
