"""Compiling ahead of time."""

from typing import Any

from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.input.columns import ColumnReader
from tideturn.pipeline.input.records import RecordReader
from tideturn.pipeline.pace import finished
from tideturn.pipeline.spec import Spec, resolve

_N_ROWS = 3000  # Enough for learners that wait for a first sample.


def warm_up(spec: Spec) -> None:
    """Compile, or load from the cache, the kernels that a pipeline like this one will run."""
    options: dict[str, Any] = {"task": spec.task, "learner": spec.learner, "late_labels": spec.late_labels, "id": "id"}
    if ":" in spec.learner:  # A user's learner may need its own fields. This readies all around it.
        options["learner"] = "kmeans" if spec.task == "clustering" else "linear"
    options |= {"group_by": "category", "max_full_groups": 1} if spec.group_by else {}
    options |= {"features": {"number": "zscore"}} if spec.features else {}
    options |= {"lags": 1} if spec.lags or spec.holds_rows else {}
    pipeline = Pipeline(resolve(options))
    records = [{"number": float(row % 7), "category": "ab"[row % 2]} for row in range(_N_ROWS)]
    labels = [(row + (row > _N_ROWS * 0.8)) % 2 for row in range(_N_ROWS)]  # With a change to explain.
    outcome = pipeline.process(RecordReader(pipeline.spec).read(records, labels))
    if tickets := [ticket for _, answers in outcome.answers for ticket in answers.tickets or ()]:
        finished(pipeline.learn_pending(tickets, ColumnReader(Spec()).read_columns(len(labels), {}, labels)))
