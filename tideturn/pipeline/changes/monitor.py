"""Turning what the detectors notice in a supervised model's rows into change events."""

from typing import Any

import numpy as np

from tideturn.learners.base import Arrays, Change, Floats, Ints, Shape, resized
from tideturn.learners.detector import new_detectors
from tideturn.pipeline.changes import inputs
from tideturn.pipeline.changes.explaining import inputs_moved, moved_features
from tideturn.pipeline.changes.memory import FEATURES, LATEST, TRUTH, Memory
from tideturn.pipeline.changes.rises import Rise, fit_bump, fit_rise, is_usual_swing
from tideturn.pipeline.changes.watching import (
    CLASSES,
    HISTORY_LENGTH,
    HISTORY_STEP,
    NO_ALARM,
    OVERALL,
    SLICES,
    WATCH,
    watch_rows,
)
from tideturn.pipeline.features.rows import Rows
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.spec import Spec
from tideturn.pipeline.tasks.base import Event

_CONFIRMING_SCORE = 3.0  # How clearly the whole error must have risen for an alarm in a slice to count.
_CONFIRMING_EVIDENCE = 0.35
_BUMP_SCORE, _SHARP_BUMP_SCORE = 1.5, 3.0
_SHORTEST_UNFOLDING, _LONGEST_UNFOLDING = 96, 2000
_SHORTEST_CLASS_DRIFT = 256  # Rows of the class.


class Monitor:
    def __init__(self, spec: Spec, schema: Schema) -> None:
        self._schema, self._regression = schema, spec.task == "regression"
        self._is_on, self._rarity = spec.watch_changes, spec.rows_between_false_alarms
        self._watches = np.zeros(1, WATCH)
        self._watch = self._watches[0]
        self._watch["regression"] = self._regression
        self._fresh_detector = new_detectors(1, self._rarity)
        self._detectors = self._fresh_detector.repeat(CLASSES)
        self._class_rows = np.zeros(0, np.int64)
        self._fields = np.zeros(0, inputs.FIELD)
        self._pairs = np.zeros(1, inputs.FIELD)
        self._memory = Memory(self._watches["rings"][0])
        self._history = np.zeros((HISTORY_LENGTH, 2))
        self._scratch = np.empty(inputs.ROWS_PER_BLOCK)

    def reshape(self, shape: Shape) -> None:
        n_features = len(shape.n_values)
        self._memory.reshape(n_features)
        if n_features > len(self._fields):
            self._fields = resized(self._fields, n_features)
            self._pairs = resized(self._pairs, 1 + n_features)
            self._fields["categorical"] = self._pairs["categorical"][1:] = shape.n_values
        self._watch["input_threshold"] = inputs.threshold_for(self._rarity, n_features)
        if shape.n_classes > (known := len(self._class_rows)):
            self._class_rows = resized(self._class_rows, shape.n_classes)
            self._detectors = resized(self._detectors, CLASSES + shape.n_classes)
            self._detectors[CLASSES + known :] = self._fresh_detector

    def watch(self, rows: Rows, answers: Any, noticed: list[Change] | None) -> list[Event]:
        """Events for rows that have just been scored. `noticed` are the learner's own, if it finds its own."""
        events: list[Event] = []
        if not self._is_on:
            return events
        first = 0
        for change in noticed or ():
            self._watch_span(rows, answers, first, change.position + 1, False, events)
            first = change.position + 1
            events.append((change.position, self._learners_event(change)))
        self._watch_span(rows, answers, first, len(rows.labels), noticed is None, events)
        return events

    @property
    def n_rows(self) -> int:
        return int(self._watch["rows"])

    def evidence(self) -> Floats:
        """Per feature, how near it is to a `sampling` event, which comes at 1."""
        return np.array(self._fields["evidence"])

    def state(self) -> Arrays:
        return self._memory.state() | {
            "watches": self._watches,
            "detectors": self._detectors,
            "class_rows": self._class_rows,
            "fields": self._fields,
            "pairs": self._pairs,
            "history": self._history[: -(-self._watch["rows"] // HISTORY_STEP)],
        }

    def restore(self, arrays: Arrays, shape: Shape) -> None:
        """Called on a new monitor, with the shape at the time of saving. The sensitivity is today's."""
        self.reshape(shape)
        self._watches[:] = arrays["watches"]
        self._detectors, self._class_rows, self._fields = arrays["detectors"], arrays["class_rows"], arrays["fields"]
        self._pairs, self._history = arrays["pairs"], resized(arrays["history"], HISTORY_LENGTH)
        self._memory.restore(arrays)
        self._detectors["threshold"] = self._fresh_detector["threshold"]
        inputs.restart(self._fields, np.array(self._schema.newly_unread, np.int64))  # Their going is no news.

    def _watch_span(self, rows: Rows, answers: Any, first: int, stop: int, alarms: bool, events: list[Event]) -> None:
        while True:
            row = watch_rows(
                self._watches,
                self._detectors,
                self._class_rows,
                self._fields,
                self._pairs,
                self._memory.kept,
                self._history,
                self._scratch,
                rows.features,
                rows.labels,
                rows.targets,
                answers.outputs,
                rows.labels if self._regression else answers.predictions,
                first,
                stop,
            )
            if row < 0:
                return
            first, watch = row + 1, self._watch
            if watch["inputs_due"] and (event := self._sampling_event()):
                events.append((row, event))
            event = self._pair_event(alarms) if watch["inputs_due"] else None
            if not event and alarms and watch["alarm"] != NO_ALARM:
                event = self._concept_event(int(watch["alarm"]))
            if event:
                events.append((row, event))
            if watch["rescaled"]:
                watch["rescaled"] = 0
                self._restart_detectors()

    def _restart_detectors(self) -> None:
        """They keep what they know of how errors come in runs."""
        spreads = self._detectors["spread"][:CLASSES].copy()
        self._detectors[:CLASSES] = self._fresh_detector
        self._detectors["spread"][:CLASSES] = spreads

    def _sampling_event(self) -> dict[str, Any] | None:
        event, now = None, int(self._watch["rows"])
        if self._fields["evidence"].max(initial=0) > inputs.MOVED:
            moved, rows_ago = inputs.take_moved(self._fields)
            inputs.restart(self._pairs, slice(None))
            if now - rows_ago >= self._watch["inputs_unfolding_until"]:
                event = {"kind": "sampling", "rows_ago": rows_ago - 1, "features": self._names(moved)}
            self._watch["inputs_unfolding_until"] = now + inputs.ROWS_PER_BLOCK
        else:  # Those that have just moved wait for a block that is wholly new.
            if not self._fields["started"].all():
                inputs.start(self._fields, self._memory.rows(LATEST)[-inputs.ROWS_PER_BLOCK :, FEATURES:])
            if self._regression and not self._pairs["started"][0]:
                inputs.start(self._pairs[:1], self._memory.rows(LATEST)[-inputs.ROWS_PER_BLOCK :, TRUTH : TRUTH + 1])
            self._pairs["started"] = 1
        return event

    def _pair_event(self, alarms: bool) -> dict[str, Any] | None:
        """The label's tie to a field has changed. It is an event if the error rose then, and no input moved."""
        if self._pairs["evidence"].max() <= inputs.MOVED:
            return None
        _, rows_ago = inputs.take_moved(self._pairs)
        inputs.restart(self._pairs, slice(None))
        history, began = self._newest_history(), int(self._watch["rows"]) - rows_ago
        rise = fit_bump(history, rows_ago, self._regression)
        if not alarms or rise.score < _BUMP_SCORE or is_usual_swing(history, rise, self._regression):
            return None
        if inputs_moved(self._memory.all_rows(), began, self._fields["categorical"]):
            return None
        return self._news(rise._replace(gradual=rise.score < _SHARP_BUMP_SCORE and self._fit(rows_ago).gradual))

    def _concept_event(self, alarm: int) -> dict[str, Any] | None:
        # A model that is rebuilding a part of itself errs more in one slice, though the data are as they were.
        if SLICES <= alarm < CLASSES and self._pairs["evidence"].max() < _CONFIRMING_EVIDENCE:
            return None
        found, now = self._detectors[alarm], int(self._watch["rows"])
        delay, before, after = int(found["delay"]), float(found["before"]), float(found["after"])
        details = {}
        if alarm >= CLASSES:
            rows_ago = delay * now // int(self._class_rows[alarm - CLASSES])
            rise = Rise(rows_ago, before, after, np.inf, delay >= _SHORTEST_CLASS_DRIFT)
            details["class"] = self._schema.classes[alarm - CLASSES]
        else:
            rows_ago = self._in_rows(delay)
            if alarm >= SLICES:
                rows_ago = rows_ago * int(self._detectors["rows"][SLICES:CLASSES].sum()) // int(found["rows"])
            rise = self._fit(rows_ago)
            if alarm == OVERALL and not self._regression:
                gradual = rise.gradual or rows_ago > HISTORY_LENGTH * HISTORY_STEP // 2
                rows_ago = rise.rows_ago if rise.score > _CONFIRMING_SCORE else rows_ago
                rise = Rise(rows_ago, before, after, np.inf, gradual)
        if rise.after <= rise.before or (alarm != OVERALL and rise.score < _CONFIRMING_SCORE):
            return None
        if alarm < CLASSES and is_usual_swing(self._newest_history(), rise, self._regression):
            return None
        event = self._news(rise)
        return event and event | details

    def _news(self, rise: Rise) -> dict[str, Any] | None:
        """The event, unless this is the last one still unfolding."""
        watch, now = self._watch, int(self._watch["rows"])
        is_news = now - rise.rows_ago >= watch["concept_unfolding_until"]
        watch["concept_unfolding_until"] = now + min(max(2 * rise.rows_ago, _SHORTEST_UNFOLDING), _LONGEST_UNFOLDING)
        # Every other detector would find the same rise in its turn.
        self._restart_detectors()
        watch["baseline_began"], watch["scale"], watch["scale_total"], watch["scale_rows"] = now, 0.0, 0.0, 0
        inputs.restart(self._pairs, slice(None))
        return self._explained(rise) if is_news else None

    def _learners_event(self, change: Change) -> dict[str, Any]:
        rows_ago = self._in_rows(change.delay)
        rise = Rise(rows_ago, change.error_before, change.error_after, np.inf, self._fit(rows_ago).gradual)
        self._watch["baseline_began"] = self._watch["rows"]
        return self._explained(rise) | change.details

    def _explained(self, rise: Rise) -> dict[str, Any]:
        now = int(self._watch["rows"])
        rows_ago = min(rise.rows_ago, now)
        moved = moved_features(self._memory.all_rows(), now - rows_ago, self._fields["categorical"], self._regression)
        return {
            "kind": "drift" if rise.gradual else "shift",
            "rows_ago": max(rows_ago - 1, 0),
            "error_before": float(f"{rise.before:.4g}"),
            "error_after": float(f"{rise.after:.4g}"),
            "features": self._names(moved),
        }

    def _fit(self, rows_ago: int) -> Rise:
        baseline = int(self._watch["rows"] - self._watch["baseline_began"]) - rows_ago
        return fit_rise(self._newest_history(), rows_ago, baseline)

    def _newest_history(self) -> Floats:
        newest = (int(self._watch["rows"]) - 1) // HISTORY_STEP
        return self._history.take(np.arange(newest, max(-1, newest - HISTORY_LENGTH), -1) % HISTORY_LENGTH, axis=0)

    def _in_rows(self, labelled_rows: int) -> int:
        return labelled_rows * int(self._watch["rows"]) // max(int(self._watch["labelled"]), 1)

    def _names(self, features: Ints) -> list[str]:
        return [self._schema.features[feature] for feature in features]
