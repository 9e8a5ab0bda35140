"""Replaying a file through a pipeline, with no broker."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tideturn.backtesting.history import History
from tideturn.cli.results import Results
from tideturn.errors import ConfigError, unknown_name
from tideturn.formats.files import RowFile
from tideturn.learners.registry import learner_type
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.input.batch import Batch
from tideturn.pipeline.input.times import seconds_in
from tideturn.pipeline.messages import event_lines, prediction_lines
from tideturn.pipeline.spec import FREE_ON_LOADING, resolve
from tideturn.pipeline.state import read_model_file, state_bytes


def open_pipelines(options: dict[str, Any], learners: Sequence[str], load: Path | None) -> list[Pipeline]:
    """A pipeline for each learner. In a comparison, each takes those of the settings that it has."""
    if len(learners) < 2:
        options = options | ({"learner": learners[0]} if learners else {})
        return [
            Pipeline.restore(read_model_file(load), options, FREE_ON_LOADING) if load else Pipeline(resolve(options))
        ]
    settings = options.get("settings", {})
    defaults = [resolve(options | {"learner": name, "settings": {}}) for name in learners]
    keys = [learner_type(spec.task, spec.learner).settings_type.__struct_fields__ for spec in defaults]
    known = dict.fromkeys(key for each in keys for key in each)
    for key in settings.keys() - known.keys():
        raise unknown_name("setting", key, known)
    own = [{key: settings[key] for key in settings if key in each} for each in keys]
    return [
        Pipeline(resolve(options | {"learner": name, "settings": s})) for name, s in zip(learners, own, strict=True)
    ]


def horizon_query(pipeline: Pipeline, horizon: str | None) -> dict[str, Any]:
    """The arguments for `Pipeline.report`, checked before any work is done."""
    if horizon is None:
        return {}
    if pipeline.spec.learner != "clustream":
        raise ConfigError(f"only clustream can answer for a horizon, and this is {pipeline.spec.learner}")
    if not horizon.isdigit() and seconds_in(horizon) and not pipeline.spec.time:
        raise ConfigError("a horizon can be a duration only if the pipeline has a time field (--time)")
    return {"horizon": horizon}


def replay(
    pipelines: Sequence[Pipeline], file: RowFile, results: Results, query: dict[str, Any]
) -> tuple[list[dict[str, Any]], list[History]]:
    """One pass over a file, and each pipeline's report. The results are the first pipeline's."""
    pipeline, *others = pipelines
    histories = [History(each, each.task.totals()) for each in pipelines if results.outputs.report]
    first_row, n_accepted = pipeline.rows, 0
    batches = file.batches(pipeline.spec, list(pipeline.schema.features))
    for batch in _cut_where_due(batches, histories[0]) if histories else batches:
        offsets = range(pipeline.rows, pipeline.rows + len(batch))
        outcome = pipeline.process(batch)
        n_accepted += sum(len(answers) for _, answers in outcome.answers)
        results.add_rejections("Row", [(offsets[row] - first_row, fault) for row, fault in outcome.rejected])
        if results.outputs.predictions:
            results.add_predictions(prediction_lines(batch, outcome, 0, offsets))
        results.add_changes(event_lines(outcome.changes, 0, offsets))
        for other in others:
            other.process(batch)
        for history in histories:
            history.note(history.pipeline.task.totals())
    results.finish(pipeline, n_accepted, pipeline.target_problem())
    return [each.report(**query) | {"state_bytes": state_bytes(each.state())} for each in pipelines], histories


def _cut_where_due(batches: Iterator[Batch], history: History) -> Iterator[Batch]:
    for batch in batches:
        first = 0
        while rows := range(first, min(len(batch), first + history.rows_until_due)):
            yield batch.take(rows)
            first = rows.stop
