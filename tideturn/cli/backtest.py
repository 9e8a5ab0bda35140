"""Replaying files through the stages of a pipeline that has late labels or a model per key."""

import heapq
import tempfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from tideturn.backtesting.history import History
from tideturn.cli.results import Results
from tideturn.errors import ConfigError, TideturnError
from tideturn.formats.decoder import Record
from tideturn.formats.files import RowFile
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.state import state_bytes
from tideturn.pipeline.store import Store
from tideturn.stages.fleet import shared_spec
from tideturn.stages.joiner import Joiner
from tideturn.stages.messages import Arrival, Entry, Parcel, Routing
from tideturn.stages.model import Server, fleet_report
from tideturn.stages.router import Router

_ENTRIES_PER_STEP = 50  # How finely rows and labels interleave.


class Backtest:
    def __init__(self, pipeline: Pipeline, routing: Routing, results: Results) -> None:
        self._pipeline, self._spec, self._routing, self._results = pipeline, pipeline.spec, routing, results
        self._n_unrouted = 0

    def run(self, rows: RowFile, labels: RowFile | None = None) -> tuple[list[dict[str, Any]], list[History]]:
        spec, results, joins = self._spec, self._results, self._routing.joins
        if joins and not spec.time:
            raise ConfigError("a backtest of late labels needs a time in every row and label: name it with --time")
        folder = Path(results.enter_context(tempfile.TemporaryDirectory(prefix="tideturn-")))
        stores = [results.enter_context(closing(Store(folder / name))) for name in ("model", "joiner")]
        pipeline = Pipeline(shared_spec(spec)) if spec.group_by else self._pipeline
        server, joiner, n_accepted = Server(spec, pipeline, stores[0]), Joiner(stores[1]), 0
        histories = [History(pipeline, server.totals())] if results.outputs.report else []
        for parcel in self._joined(joiner, rows, labels) if joins else self._routed(rows, False):
            served = server.serve(parcel)
            n_accepted += len(served.predictions)
            results.add_rejections("Row", [(rejection.offset, rejection.fault) for rejection in served.rejected])
            results.add_predictions(b"\n".join([*served.predictions, b""]))
            results.add_changes(b"\n".join([*(message for *_, message in served.changes), b""]))
            for history in histories:
                history.note(server.totals())
            for store in stores:
                if store.is_full:
                    store.flush()
        problem = pipeline.target_problem()
        if joins and not pipeline.task.labelled:
            problem = f"no label joined its row: {joiner.counts}"
        results.finish(pipeline, n_accepted, problem)
        report = pipeline.report() | {"state_bytes": state_bytes(pipeline.state())}
        report |= {key: report[key] + self._n_unrouted for key in ("rows", "rejected")}
        report |= fleet_report(spec, server.fleet.counts) if server.fleet else {"labels": joiner.counts}
        return [report], histories

    def _routed(self, file: RowFile, from_labels: bool) -> Iterator[Any]:
        router, done = Router(self._spec, self._routing, from_labels, 0, 1, 1), 0
        for messages in file.messages(self._spec if not from_labels else None):
            records = [Record(offset, 0, None, message) for offset, message in enumerate(messages, done)]
            done += len(records)
            routed, rejected = router.route(records, behind=True)
            self._results.add_rejections("Label" if from_labels else "Row", [(r.offset, f) for r, f in rejected])
            self._n_unrouted += len(rejected) * (not from_labels)
            yield from (item for _, item in routed)

    def _entries(self, file: RowFile, from_labels: bool) -> Iterator[Entry]:
        for arrival in self._routed(file, from_labels):
            for entry in arrival.entries:
                if not entry.is_timed:
                    raise TideturnError(
                        f"{'label' if from_labels else 'row'} {entry.offset} has no {self._spec.time!r}"
                    )
                yield entry

    def _joined(self, joiner: Joiner, rows: RowFile, labels: RowFile | None) -> Iterator[Parcel]:
        """Both files, each in order of time, become one source."""
        routing = msgspec.structs.replace(self._routing, labels=None)
        sources = [self._entries(rows, False), *([self._entries(labels, True)] if labels else [])]
        entries = heapq.merge(*sources, key=lambda entry: entry.time)
        while step := list(islice(entries, _ENTRIES_PER_STEP)):
            yield from joiner.join(Arrival(False, 0, 1, False, 0, routing, step)).values()
