"""`tideturn.backtest`: what `tideturn evaluate` does, from Python."""

import functools
import os
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from tideturn.api.estimators import estimator_for
from tideturn.api.model import spec_options
from tideturn.api.tables import as_table
from tideturn.backtesting.runner import Backtest, Source
from tideturn.learners.registry import validated
from tideturn.pipeline.input.batch import Batch
from tideturn.pipeline.input.columns import ColumnReader
from tideturn.pipeline.input.times import FormatSurvey
from tideturn.pipeline.messages import encode_lines
from tideturn.pipeline.spec import Spec
from tideturn.pipeline.state import State, read_model_file
from tideturn.stages.messages import Routing, check_routing

_ROWS_PER_BATCH = 16_384


class BacktestResult(dict[str, Any]):
    """The report that `tideturn evaluate --json` prints, with what the backtest put out as attributes."""

    def __init__(self, report: dict[str, Any], lines: bytes, changes: list[Any], rejected: list[Any], state: State):
        super().__init__(report)
        self._lines, self._state = lines, state
        self.changes: list[dict[str, Any]] = changes
        self.rejected: list[dict[str, Any]] = rejected  # Each has `source`, `offset`, `code` and `reason`.

    @functools.cached_property
    def predictions(self) -> list[dict[str, Any]]:
        """The messages that a worker would have published."""
        return msgspec.json.Decoder().decode_lines(self._lines)

    @functools.cached_property
    def model(self) -> Any:
        """The model as it stood at the end, as a `Classifier`, `Regressor` or `Clusterer`."""
        return estimator_for(self._state, self["learner"])


class _TableSource:
    def __init__(self, data: Any) -> None:
        self._data = data

    def survey(self, spec: Spec, known_fields: Collection[str] = ()) -> str | None:
        table, survey = as_table(self._data, spec.named_fields), FormatSurvey()
        if table.names is not None:
            spec.check_columns(table.names, known_fields)
        if spec.time and not spec.time_format:
            survey.add(table.values(spec.time))
        return survey.conclude()

    def batches(self, spec: Spec, known_fields: Collection[str] = ()) -> Iterator[Batch]:
        table, reader = as_table(self._data, spec.named_fields), ColumnReader(spec)
        for first in range(0, len(table), _ROWS_PER_BATCH):
            yield table.batch(slice(first, min(first + _ROWS_PER_BATCH, len(table))), None, reader)


def backtest(data: Any, labels: Any = None, **config: Any) -> BacktestResult:
    """Run rows through a pipeline as a worker would, and score each prediction before its row is learned.

    `data` and the late `labels` are each a file's path, a data frame, an Arrow table or a list of dicts, in order of
    time. `config` has the pipeline's keys and the learner's settings.

    >>> rows = [{"id": n, "at": 1.7e9 + n, "x": n % 10} for n in range(2000)]
    >>> labels = [{"id": n, "at": 1.7e9 + n + 100, "high": n % 10 > 4} for n in range(2000)]
    >>> result = backtest(rows, labels, target="high", id="id", time="at", learner="vfdt")
    >>> result["labels"]["joined"], result.predictions[-1]["prediction"]
    (2000, True)
    """
    keys = {key: config.pop(key) for key in Routing.__struct_fields__ if key in config}
    routing = validated(keys | ({} if labels is None else {"labels": "table"}), Routing, "key")
    check_routing(routing, keys.keys())
    trained = read_model_file(Path(path)) if (path := config.pop("start_from", None)) else None
    lines, changes, rejected = [], list[Any](), []
    with Backtest(_source(data), spec_options(config), routing, (), trained) as run:
        pipeline = run.pipelines[0]
        for output in run.run(None if labels is None else _source(labels)):
            source, rejections = ("labels", output) if isinstance(output, list) else ("rows", output.rejected)
            for each in rejections:
                rejected.append(
                    {"source": source, "offset": each.offset, "code": each.fault.code, "reason": str(each.fault)}
                )
            if not isinstance(output, list):
                lines.append(encode_lines(output.messages(pipeline.spec.id)))
                changes += (change.message for change in output.changes)
        report = run.reports()[0]
        for warning in run.warnings():
            warnings.warn(warning, UserWarning, stacklevel=2)
        return BacktestResult(report, b"".join(lines), changes, rejected, pipeline.whole_state())


def _source(data: Any) -> Source:
    if not isinstance(data, str | os.PathLike):
        return _TableSource(data)
    from tideturn.formats.files import RowFile

    return RowFile(Path(data))
