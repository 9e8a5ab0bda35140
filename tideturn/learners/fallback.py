"""What a classifier answers once its labels are stale. docs/learners/auto.md describes the method.

The candidates are the classifier's own answer, any experts inside it, and naive Bayes over class profiles,
which cannot echo a run however long it is. Each is judged by its error and by how far it leans on recent labels.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tideturn.learners.base import NO_MEMOS, UNLABELLED, Arrays, ClassLearner, Floats, Ints, Settings, Shape
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel
from tideturn.learners.recency import (
    GUESS,
    LONG_RUN,
    Recency,
    fade_answer,
    freshness,
    new_recency,
    note_gain,
    note_label,
    recency_state,
    resized_recency,
    spans_of,
    squared_error,
    stale_error,
)
from tideturn.learners.trees.class_profiles import learn_profile, match_profiles
from tideturn.learners.trees.leaves import (
    SLOT_ARRAYS,
    Leaves,
    affordable,
    load_row,
    new_leaves,
    refresh_slots,
    resized_leaves,
)

_PROFILES, _OWN = -2, -1  # The last two candidates. The experts come before them.
_ERROR_MEMORY = 500.0  # In labels.
_SHARE_OF_CAP = 1 / 8


class Fallback(NamedTuple):
    recency: Recency
    profiles: Leaves
    errors: Floats  # [candidate]: running Brier scores.
    spans: Ints  # [candidate]
    stale_errors: Floats  # Scratch, [candidate].
    opinions: Floats  # Scratch, [candidate, class]. The caller of `fall_back` fills in the experts'.
    scratch: Floats  # [class]


def new_fallback(own_memory: float, expert_memories: Sequence[float] = ()) -> Fallback:
    """A memory is about how many labels of one class it takes until little else is predicted."""
    spans = spans_of([*expert_memories, np.inf, own_memory])
    n = len(spans)
    return Fallback(new_recency(), new_leaves(), np.zeros(n), spans, np.zeros(n), np.zeros((n, 0)), np.zeros(0))


def resized_fallback(old: Fallback, shape: Shape, max_bytes: float) -> Fallback:
    """`max_bytes` is the whole classifier's memory cap."""
    profiles = resized_leaves(old.profiles, affordable(shape, _SHARE_OF_CAP * max_bytes), 1)
    refresh_slots(profiles, 1)
    return old._replace(
        recency=resized_recency(old.recency, shape.n_classes),
        profiles=profiles,
        opinions=np.zeros((len(old.errors), shape.n_classes)),
        scratch=np.zeros(shape.n_classes),
    )


def fallback_state(fallback: Fallback) -> Arrays:
    """Views, to be merged into a learner's state. Every name starts with `fallback_`."""
    profiles = {name: getattr(fallback.profiles, name) for name in (*SLOT_ARRAYS, "fences")}
    arrays = recency_state(fallback.recency) | profiles | {"errors": fallback.errors}
    return {f"fallback_{name}": array for name, array in arrays.items()}


def fallback_bytes(fallback: Fallback) -> int:
    return sum(array.nbytes for array in fallback_state(fallback).values())


@inline_kernel
def fall_back(fallback: Fallback, row: Floats, label: int, age: int, late: bool, guess: Floats, out: Floats) -> None:
    """Change the classifier's answer in `out` if labels of this age are stale. Then learn the label, if any.

    guess: [class], what the classifier expects from the order of labels alone; empty if it makes no such guess.
    """
    recency, opinions = fallback.recency, fallback.opinions
    fresh = freshness(recency, age, True)
    if fresh == 1.0 and label == UNLABELLED:
        return
    for c in range(len(out)):
        opinions[_OWN, c] = out[c]
    load_row(fallback.profiles, row)
    match_profiles(fallback.profiles, row, recency.means[LONG_RUN], fallback.scratch, opinions[_PROFILES])
    if fresh < 1.0:
        _fade(fallback, fresh, out)
    if label != UNLABELLED:
        n_learned = int(recency.header[0]["n_labels"]) + 1
        rate = 1.0 / min(n_learned, _ERROR_MEMORY)
        for e in range(len(opinions)):
            fallback.errors[e] += rate * (squared_error(opinions[e], label, 1.0) - fallback.errors[e])
        learn_profile(fallback.profiles, row, label, n_learned)
        if len(guess):
            note_gain(recency, GUESS, guess, label, 1.0)
        note_label(recency, label, 1.0, age, late)


@kernel
def _fade(fallback: Fallback, fresh: float, out: Floats) -> None:
    for e in range(len(fallback.errors)):
        fallback.stale_errors[e] = stale_error(fallback.recency, fallback.errors[e], fallback.spans[e])
    fade_answer(fallback.recency, fresh, fallback.stale_errors, fallback.opinions, fallback.scratch, out)


@entry_kernel
def _fall_back_rows(fallback: Fallback, rows: Floats, labels: Ints, ages: Ints, late: bool, out: Floats) -> None:
    for i in range(len(ages)):
        fall_back(fallback, rows[i], labels[i], ages[i], late, fallback.scratch[:0], out[i])


class ForgetfulClassifier(ClassLearner):
    """One that a run of a single class can take over. A subclass extends `reshape`, `state` and `restore`."""

    leans_on_recent_labels = True

    def __init__(self, settings: Settings, memory: float, max_megabytes: float = 32.0) -> None:
        super().__init__(settings)
        self.fallback, self.max_bytes = new_fallback(memory), max_megabytes * 1e6

    @property
    def own_bytes(self) -> float:
        """What the fallback leaves of the memory cap, at the latest shape."""
        return self.max_bytes - fallback_bytes(self.fallback)

    @abstractmethod
    def _run_fresh(self, rows: Floats, labels: Ints, probabilities: Floats, memos: Floats) -> None:
        """`run`, or with any `memos` `run_late`, before the fallback has its say."""

    def reshape(self, shape: Shape) -> None:
        if self.leans_on_recent_labels:
            self.fallback = resized_fallback(self.fallback, shape, self.max_bytes)

    def run(self, rows: Floats, labels: Ints, probabilities: Floats) -> None:
        self.run_late(rows, labels, probabilities, NO_MEMOS)

    def run_late(self, rows: Floats, truths: Ints, outputs: Floats, memos: Floats) -> None:
        self._run_fresh(rows, truths, outputs, memos)
        if len(self.label_ages):
            _fall_back_rows(self.fallback, rows, truths, self.label_ages, len(memos) > 0, outputs)

    def state(self) -> Arrays:
        return fallback_state(self.fallback) if self.leans_on_recent_labels else {}

    def restore(self, arrays: Arrays) -> None:
        for name, array in ForgetfulClassifier.state(self).items():
            array[:] = arrays[name]
