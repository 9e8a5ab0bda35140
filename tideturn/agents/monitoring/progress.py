"""Keeping the counts that go into a partition's commit record."""

import time

import msgspec
from msgspec.structs import replace

from tideturn.pipeline.tasks.base import short_name
from tideturn.topics import LastChange, Progress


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
