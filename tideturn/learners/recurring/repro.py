"""RePro (Yang, Wu and Zhu, 2005). docs/learners/repro.md lists our departures from the paper."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Change, Floats, Ints, Names, Settings, Shape
from tideturn.learners.fallback import ForgetfulClassifier
from tideturn.learners.recurring.history import NO_CONCEPT, History, as_records
from tideturn.learners.recurring.trigger import firing, new_trigger, restart
from tideturn.learners.recurring.watching import CLASS_LACKING, FINISHED, TRIGGERED, watch
from tideturn.learners.trees.c45 import NODE, Tree, describe_c45, fit_tree

_GROWTH = 4  # Of the buffer between refits, which so cost at most 4/3 of a fitted row per row seen.
_RING_NUMBERS = 2_000_000
_NUMBERS_PER_CLASS = 4  # Stored trees grow with rows times classes.
_SMOOTHING = 1.0
_TRUSTED_ROWS = 500.0  # A returning concept's old record counts for at most this many.
_TELLING_SHARE = 0.7

Mode = Literal["coalition", "proactive", "historical", "contemporary"]


class ReProSettings(Settings, frozen=True):
    mode: Annotated[Mode, Meta(description="How the stand-in model is chosen at a trigger")] = "coalition"
    stable_size: Annotated[int, Meta(ge=2, le=100_000, description="Rows from which a concept is identified")] = 200
    error_threshold: Annotated[
        float, Meta(ge=0, lt=1, description="Error rate in the window that is a trigger; 0 adapts to the concept's own")
    ] = 0.0
    window: Annotated[int, Meta(ge=1, le=100_000, description="Rows in the window, with an error_threshold")] = 20
    equivalence_threshold: Annotated[float, Meta(ge=-1, le=1, description="Trees more alike are one concept")] = 0.8
    accuracy_threshold: Annotated[float, Meta(ge=0, le=1, description="A stored concept stands in above this")] = 0.8
    probability_threshold: Annotated[float, Meta(ge=0, le=1, description="A successor is expected above this")] = 0.4
    max_concepts: Annotated[int, Meta(ge=2, le=1000, description="Concepts remembered")] = 20
    max_rows: Annotated[int, Meta(ge=2, le=1_000_000, description="Latest rows on which a concept is refitted")] = 4096


@dataclass(slots=True)
class Progress:
    """Rows are numbered from 0, counting labelled ones only."""

    seen: int = 0
    oldest: int = 0  # Earlier rows were lost before the ring last changed its size.
    start: int = 0  # Of the buffer: the latest stable trigger.
    next_review: int = 1
    newcomer_until: int = 0  # Before this row, a recent one is of a class that the tree lacked.
    concept: int = NO_CONCEPT  # The latest stable one.
    model: int = NO_CONCEPT  # The concept that predicts, if any does.
    settled: bool = False  # Whether the buffer's concept has been identified.
    error_before: float = 0.0  # Around the latest stable trigger.
    error_after: float = 0.0


class RePro(ForgetfulClassifier):
    """Remembers past concepts and which follows which. For streams whose concepts come back."""

    settings_type = ReProSettings
    notices_changes = True
    most_features = 2**16

    def __init__(self, settings: ReProSettings) -> None:
        super().__init__(settings, memory=settings.stable_size)
        self.history = History(settings.max_concepts)
        self.trigger = new_trigger(settings.window, settings.error_threshold or None)
        self.progress = Progress()
        self.tree = Tree(np.zeros(1, NODE), np.ones((1, 1)))  # The one that predicts.
        self.ring, self.ring_labels = np.zeros((1, 0)), np.zeros(1, np.int64)
        self._n_values, self._scratch = np.zeros(0, np.int64), np.zeros((2, 0))
        self._changes: list[Change] = []

    def reshape(self, shape: Shape) -> None:
        super().reshape(shape)
        self.shape, n_features = shape, len(shape.n_values)
        self._n_values, self._scratch = np.array(shape.n_values, np.int64), np.empty((2, n_features))
        affordable = _RING_NUMBERS // (1 + n_features + _NUMBERS_PER_CLASS * shape.n_classes)
        capacity = max(self.settings.stable_size, min(self.settings.max_rows, affordable))
        if self.ring.shape != (capacity, n_features):
            rows, labels = self._rows_since(self.progress.seen - capacity)
            self.ring, self.ring_labels = np.empty((capacity, n_features)), np.empty(capacity, np.int64)
            self.progress.oldest = self.progress.seen - len(rows)
            self._refill_ring(rows, labels)

    def _run_fresh(self, rows: Floats, labels: Ints, probabilities: Floats, memos: Floats) -> None:
        self._changes, done, at = [], 0, self.progress
        while done < len(rows):
            arrays = (self.tree.nodes, self.tree.shares, self.ring, self.ring_labels, self._n_values, self._scratch)
            marks = (done, at.seen, at.oldest, at.next_review, at.newcomer_until)
            done, at.seen, at.newcomer_until, reason = watch(self.trigger, *arrays, rows, labels, probabilities, *marks)
            if reason == CLASS_LACKING:
                self._hasten_review()
            elif reason != FINISHED:
                self._react(reason == TRIGGERED, done - 1)

    def changes(self, names: Callable[[], Names]) -> list[Change]:
        return self._changes

    def describe(self, names: Names) -> dict[str, Any]:
        concept, history = self.progress.concept, self.history
        expected = history.likeliest_successor(concept) if len(history) else NO_CONCEPT
        description: dict[str, Any] = {"concept": history.number(concept), "expected_next": history.number(expected)}
        if self.progress.seen and not self.progress.settled:
            description["stand_in"] = describe_c45(self.tree, names)
        return description | history.describe(names)

    def state(self) -> Arrays:
        rows, labels = self._rows_since(0)
        own = {"progress": as_records(Progress, [self.progress]), "rows": rows, "labels": labels}
        return own | self._trigger_arrays() | self.tree._asdict() | self.history.state() | super().state()

    def restore(self, arrays: Arrays) -> None:
        super().restore(arrays)
        self.progress = Progress(*arrays["progress"].item())
        for name, array in self._trigger_arrays().items():
            array[:] = arrays[name]
        self._refill_ring(arrays["rows"], arrays["labels"])
        self.tree = Tree(arrays["nodes"].astype(NODE), arrays["shares"].copy())
        self.history.restore(arrays)

    def _trigger_arrays(self) -> Arrays:
        return {"trigger": self.trigger.header, "outcomes": self.trigger.outcomes, "detector": self.trigger.detector}

    def _rows_since(self, first: int) -> tuple[Floats, Ints]:
        """Those that the ring still has. May be views."""
        seen, capacity = self.progress.seen, len(self.ring)
        first = max(first, self.progress.oldest, seen - capacity)
        begin, end = first % capacity, first % capacity + seen - first
        if end <= capacity:
            return self.ring[begin:end], self.ring_labels[begin:end]
        places = np.arange(begin, end) % capacity
        return self.ring.take(places, axis=0), self.ring_labels.take(places)

    def _refill_ring(self, rows: Floats, labels: Ints) -> None:
        places = np.arange(self.progress.seen - len(rows), self.progress.seen) % len(self.ring)
        self.ring[places, : rows.shape[1]], self.ring_labels[places] = rows, labels
        self.ring[places, rows.shape[1] :] = np.nan

    def _react(self, triggered: bool, position: int) -> None:
        at, stable_size = self.progress, self.settings.stable_size
        # Settling takes `stable_size` rows and empties the window, so any trigger after it is stable.
        stable = triggered and at.settled
        if stable:
            self._leave_concept()
        start, seen = at.start, at.seen
        rows, labels = self._rows_since(start)
        if at.settled:
            self._improve_concept(rows, labels, seen - start)
        elif seen - start >= stable_size:
            self._settle(rows, labels, position)
        else:
            slot = self._choose_stand_in(rows, labels, stable)
            if slot != NO_CONCEPT:
                self._switch_to(slot)
            else:
                self.tree, at.model = self._fit(rows, labels), NO_CONCEPT
                if triggered:
                    restart(self.trigger, 0.0, 0.0)
        at.next_review = start + self._age_at_next_review(seen - start)

    def _hasten_review(self) -> None:
        """A rare new class sets off no trigger. The wait gathers rows of it, and bounds the cost of refits."""
        at = self.progress
        if at.settled:
            wait = min(at.seen - at.start, len(self.ring)) // _GROWTH
            at.next_review = min(at.next_review, at.seen + max(wait, self.settings.stable_size))

    def _age_at_next_review(self, age: int) -> int:
        capacity, grown = len(self.ring), _GROWTH * age
        if age >= capacity:
            return age + _GROWTH * capacity
        # A stored concept stands in until a trigger.
        limit = capacity if self.progress.settled else self.settings.stable_size
        if not self.progress.settled and self.progress.model != NO_CONCEPT:
            return limit
        return grown if 2 * grown <= limit else limit  # A fit just short of the limit would be wasted.

    def _leave_concept(self) -> None:
        at, concept = self.progress, self.history.concepts[self.progress.concept]
        delay, concept.scored_rows, at.error_before, at.error_after = firing(self.trigger)
        at.start, at.settled, concept.error = at.seen - delay, False, at.error_before

    def _choose_stand_in(self, rows: Floats, labels: Ints, stable: bool) -> int:
        """A stored concept, or `NO_CONCEPT` for a tree of these rows alone."""
        settings, history, last = self.settings, self.history, self.progress.concept
        if settings.mode == "contemporary" or last == NO_CONCEPT:
            return NO_CONCEPT
        if settings.mode == "proactive":
            successor = history.likeliest_successor(last)
            return last if successor == NO_CONCEPT else successor
        if settings.mode == "historical":
            return int(np.argmin(history.errors(rows, labels)))
        likely = [slot for slot, chance in history.successors(last).items() if chance > settings.probability_threshold]
        if stable and likely:
            return likely[0] if len(likely) == 1 else min(likely, key=lambda s: history.error(s, rows, labels))
        errors = history.errors(rows, labels, 1 - settings.accuracy_threshold)
        return errors.index(min(errors)) if 1 - min(errors) > settings.accuracy_threshold else NO_CONCEPT

    def _settle(self, rows: Floats, labels: Ints, position: int) -> None:
        """Identify the buffer's concept, and enter it in the history."""
        at, history, previous = self.progress, self.history, self.progress.concept
        slot, returning = at.model, True
        if not self._stand_in_has_held(rows, labels):
            tree = self._fit(rows, labels)
            slot = self._recognise(tree, rows, labels) if len(history) else NO_CONCEPT
            if slot == NO_CONCEPT:
                slot, returning = history.add(), False
                history.train(slot, tree, len(rows))
        history.visit(previous, slot, at.seen)
        at.concept, at.settled = slot, True
        self._switch_to(slot)
        if previous not in (NO_CONCEPT, slot):
            expected = history.number(history.likeliest_successor(slot))
            details = {"concept": history.number(slot), "returning": returning, "expected_next": expected}
            self._changes.append(Change(position, at.seen - at.start, at.error_before, at.error_after, details))

    def _recognise(self, tree: Tree, rows: Floats, labels: Ints) -> int:
        """The stored concept that `tree` is another take on, or `NO_CONCEPT`."""
        history, threshold, last = self.history, self.settings.equivalence_threshold, self.progress.concept
        equivalences = history.equivalences(tree, rows, threshold)
        alike = [slot for slot, equivalence in enumerate(equivalences) if equivalence > threshold]
        if self.settings.error_threshold:
            return max(alike, key=equivalences.__getitem__, default=NO_CONCEPT)
        # The adaptive trigger notices changes too small for equivalence, so the concept just left must prove itself.
        if last in alike and not history.is_usual(last, history.error(last, rows, labels), len(rows)):
            alike.remove(last)
        if alike:
            return max(alike, key=equivalences.__getitem__)
        # A tree of few noisy rows is like no other, not even one of its own concept.
        limit = _telling_error(labels)
        errors = history.errors(rows, labels, limit)
        usual = [s for s, error in enumerate(errors) if error <= limit and history.is_usual(s, error, len(rows))]
        return min(usual, key=errors.__getitem__, default=NO_CONCEPT)

    def _stand_in_has_held(self, rows: Floats, labels: Ints) -> bool:
        """Whether a stored stand-in has done as well on the buffer as it used to, which spares a fit."""
        slot = self.progress.model
        if self.settings.error_threshold or slot in (NO_CONCEPT, self.progress.concept):
            return False
        error = self.history.error(slot, rows, labels)
        return self.history.is_usual(slot, error, len(rows)) and error <= _telling_error(labels)

    def _improve_concept(self, rows: Floats, labels: Ints, age: int) -> None:
        """Refit, unless the concept's tree has learned from more rows, knows these classes and does as it did."""
        history, slot = self.history, self.progress.concept
        outgrown = age > history.concepts[slot].trained_rows
        lacking = self.tree.shares.shape[1] <= labels.max() or not self.tree.shares[0, labels].all()
        if outgrown or lacking or not history.is_usual(slot, history.error(slot, rows, labels), len(rows)):
            self.tree = self._fit(rows, labels)
            history.train(slot, self.tree, len(rows))
            self.progress.newcomer_until = 0

    def _switch_to(self, slot: int) -> None:
        concept = self.history.concepts[slot]
        self.tree, self.progress.model = self.history.trees[slot], slot
        trusted = min(concept.scored_rows, _TRUSTED_ROWS)
        restart(self.trigger, trusted, trusted * concept.error)

    def _fit(self, rows: Floats, labels: Ints) -> Tree:
        return fit_tree(rows, labels, self.shape, smoothing=_SMOOTHING)


def _telling_error(labels: Ints) -> float:
    """An error rate well under the majority class's. A poor concept does as usual on anything."""
    return _TELLING_SHARE * (1 - int(max(np.bincount(labels).tolist())) / len(labels))
