"""Every task by name."""

import pkgutil

from tideturn.pipeline.spec import Spec
from tideturn.pipeline.tasks.base import Task

# For each, its class, and that for a pipeline with `group_by`. They are text, so that a run imports only its own.
_TASKS = {
    "classification": ("tasks.classification:Classification",) * 2,
    "regression": ("tasks.regression:Regression",) * 2,
    "clustering": ("tasks.clustering.task:Clustering", "groups.clustering:KeyedClustering"),
}


def task_type(spec: Spec) -> type[Task]:
    found: type[Task] = pkgutil.resolve_name(f"tideturn.pipeline.{_TASKS[spec.task][bool(spec.group_by)]}")
    return found
