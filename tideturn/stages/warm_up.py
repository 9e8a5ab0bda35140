"""Compiling ahead of time."""

from typing import Any

from tideturn.formats.decoder import Decoded, Records
from tideturn.learners.registry import learner_type
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.input.records import RecordReader
from tideturn.pipeline.pace import finished
from tideturn.pipeline.spec import Spec, resolve
from tideturn.pipeline.store import Store
from tideturn.stages.joiner import Joiner
from tideturn.stages.messages import Routing
from tideturn.stages.model import ModelStage

_N_ROWS = 3000  # Enough for learners that wait for a first sample.


def warm_up(spec: Spec) -> None:
    """Compile, or load from the cache, the kernels that a pipeline like this one will run."""
    options: dict[str, Any] = {"task": spec.task, "learner": spec.learner, "late_labels": spec.late_labels, "id": "id"}
    options["target"] = "label"
    if ":" in spec.learner:  # A user's learner may need its own fields. This readies all around it.
        options["learner"] = "kmeans" if spec.task == "clustering" else "linear"
    options |= {"group_by": "category", "max_full_groups": 1} if spec.group_by else {}
    options |= {"features": {"number": "zscore"}} if spec.features else {}
    options |= {"lags": 1} if spec.lags or spec.holds_rows else {}
    options |= {"time": "at", "calendar": False, "lags": [1, "5s"]} if spec.is_dated else {}
    options |= {"entities": ["category"]} if spec.entities else {}
    options |= {"weight": "number", "numeric": ["number"]} if spec.weight else {}
    # Any field may turn out to be text, whether or not the config says so.
    has_text = getattr(learner_type(spec.task, options["learner"]), "reads_terms", False)
    options |= {"text": ["category"]} if has_text else {}
    stage, joiner = ModelStage(Pipeline(resolve(options))), Joiner(Store(), Routing())
    # The labels change near the end, so that there is a change to explain.
    rows = [
        {"id": n, "number": float(n % 7), "category": "ab"[n % 2], "label": (n + (n > _N_ROWS * 0.8)) % 2}
        for n in range(_N_ROWS)
    ]
    rows = [row | {"at": 1.7e9 + n} for n, row in enumerate(rows)] if spec.is_dated else rows
    batch = RecordReader(stage.pipeline.spec).read(rows)
    for notes in finished(stage.process(Decoded(batch, Records(0, list(range(_N_ROWS)))))).notes:
        for _, lessons in joiner.join(notes, 0.0):
            finished(stage.learn(lessons))
