"""Keeping the counts that go into a partition's commit record."""

import time
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from tideturn.pipeline.tasks.classification import Classification
from tideturn.stages.messages import as_text
from tideturn.stages.model import Server
from tideturn.topics import LastChange, Progress

_CLASSES_KEPT, _NAME_LENGTH = 6, 60


def short_name(value: Any) -> str:
    """A class or field, spelled the same on every partition."""
    text = as_text(value) or "(blank)"
    return text if len(text) <= _NAME_LENGTH else f"{text[: _NAME_LENGTH - 3]}..."


def with_rejection(progress: Progress, code: str) -> Progress:
    return replace(progress, rejected=progress.rejected | {code: progress.rejected.get(code, 0) + 1})


def with_change(progress: Progress, message: bytes) -> tuple[Progress, list[str]]:
    """Also returns the fields that the event names."""
    event = msgspec.json.decode(message)
    kind, features = event["kind"], list(map(short_name, event.get("features", ())))
    return replace(
        progress,
        changes=progress.changes | {kind: progress.changes.get(kind, 0) + 1},
        concept=event.get("concept", progress.concept + (kind in ("shift", "drift"))),
        last_change=LastChange(kind, "".join(features[:1]), time.time()),
    ), features


def with_scores(progress: Progress, server: Server) -> Progress:
    pipeline, classes = server.pipeline, []
    if isinstance(pipeline.task, Classification):
        counts = pipeline.task.scores.by_class()
        commonest = np.argsort(-counts[:, 0], kind="stable")[:_CLASSES_KEPT].tolist()
        classes = [(short_name(pipeline.schema.classes[c]), *counts[c].tolist()) for c in commonest]
    return replace(progress, rows=pipeline.rows, **server.totals()._asdict(), classes=classes)
