"""One dict at a time, with as little Python as there can be between the caller and the kernels."""

import functools
from collections.abc import Callable
from typing import Any

from tideturn.learners.tape import Tape, record
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.dict_reading import IGNORED, UNKNOWN, DictReader
from tideturn.pipeline.input.batch import SAME_COLUMNS, Batch, name_keys
from tideturn.pipeline.input.records import RecordReader

_ROWS_BEFORE_RECORDING = 3  # A recording costs as much as several rows, so it waits for calm.
_MAX_KEYS = 200_000
_NO_TAPE = -1


def _no_tape(x: Any, y: Any) -> int:
    return _NO_TAPE


class RowRunner:
    """Call `predict` or `learn`. If that returns 0, the row is done and `answer` holds; if not, call `go_on`.

    The caller counts a row that `learn` has done in `Pipeline.rows`. Each call saved here is a tenth of the time.
    """

    def __init__(self, pipeline: Pipeline, check_query: Callable[[Any], None]) -> None:
        """`check_query` is given each dict to predict that has keys which are new to the runner."""
        self._check_query = check_query
        self._pipeline, self._records = pipeline, RecordReader(pipeline.spec)
        self._makers = pipeline.spec.cell_makers()
        self._derives_fields = pipeline.spec.derives_fields
        self.changes: list[dict[str, Any]] = []
        self._lay_out()
        self.forget()

    def forget(self) -> None:
        """To be called when the pipeline is run in any other way."""
        self._tapes: dict[bool, Tape | None] = {False: None, True: None}  # By whether it learns.
        self._n_calm_rows = 0
        self.predict: Callable[[Any, Any], int] = _no_tape
        self.learn: Callable[[Any, Any], int] = _no_tape

    def go_on(self, x: Any, y: Any, learning: bool, stop: int) -> Any:
        """The answer. A bad row raises."""
        tape, run = self._tapes[learning], functools.partial(self._run_plain, x, y, learning)
        if tape or self._n_calm_rows < _ROWS_BEFORE_RECORDING or not self._pipeline.task.is_all_kernels:
            n_calm_rows = 0 if tape else self._n_calm_rows + 1
            self.forget()
            result, self._n_calm_rows = tape.finish(stop, run) if tape else run(), n_calm_rows
        else:
            result, tape = record(run)
            if result and tape:
                self._tapes[learning], self.answer = tape, result[0]
                setattr(self, "learn" if learning else "predict", tape.play)
            else:
                self.forget()
        answer, events = result or self._run_in_full(x, y, learning)
        if learning:
            self.changes = [fields for _, fields in events]
        return answer

    def _run_plain(self, x: Any, y: Any, learning: bool) -> Any:
        is_read = not self._derives_fields and self._reader.read(x, y)
        return self._pipeline.process_one(self._batch, learning) if is_read else None

    def _run_in_full(self, x: Any, y: Any, learning: bool) -> Any:
        pipeline = self._pipeline
        self.forget()
        outcome = pipeline.process(self._records.read([x], [y]), learning=learning, strict=True)
        if outcome.rejected:
            raise outcome.rejected[0][1]
        if not learning:
            self._check_query(x)
        if len(self._batch.cells) < len(pipeline.schema.features) or len(self._places) > _MAX_KEYS:
            self._lay_out()
        self._note(x, y)
        return outcome.answers[0][1], outcome.changes

    def _lay_out(self) -> None:
        features = self._pipeline.schema.features
        self._by_name = {name: place for place, name in enumerate(features)}
        self._places: dict[Any, int] = {}
        self._reader = DictReader(self._places, self._makers, len(features))
        cells = self._reader.cells
        self._batch = Batch(cells[:-1], name_keys(features), SAME_COLUMNS, cells[-1:], {}, lambda _: {}, lambda _: None)

    def _note(self, x: Any, y: Any) -> None:
        """Give the reader all that it needs for another row like this one."""
        for key, value in x.items():
            if key not in self._places:
                is_feature = self._pipeline.spec.is_feature(name := str(key))
                self._places[key] = self._by_name.get(name, UNKNOWN if is_feature else IGNORED)
            self._makers[type(value)]
        self._makers[type(y)]
