"""What the `auto` classifier answers once its labels are stale.

The pools' weights were learned on fresh labels and say nothing of stale ones. So the blend is one
candidate among its own learners, and each is judged by its error and by how far it leans on recent labels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tideturn.learners.base import Arrays, Floats, Ints
from tideturn.learners.compiling import kernel
from tideturn.learners.recency import (
    GUESS,
    Recency,
    fade_answer,
    freshness,
    lean,
    new_recency,
    note_gain,
    note_label,
    recency_state,
    resized_recency,
    spans_of,
    squared_error,
    stale_error,
)

_ERROR_MEMORY = 500.0  # In labels.


class Fallback(NamedTuple):
    recency: Recency
    errors: Floats  # [candidate]: running Brier scores. The learners come first, and then the blend.
    spans: Ints  # [learner]
    stale_errors: Floats  # Scratch, [candidate].
    opinions: Floats  # Scratch, [candidate, class].
    answer: Floats  # Scratch, [class].


def new_fallback(memories: Sequence[float]) -> Fallback:
    """For learners that remember about so many labels."""
    n = len(memories) + 1
    return Fallback(new_recency(), np.zeros(n), spans_of(memories), np.zeros(n), np.zeros((n, 0)), np.zeros(0))


def resized_fallback(old: Fallback, n_classes: int) -> Fallback:
    opinions = np.zeros((len(old.errors), n_classes))
    return old._replace(recency=resized_recency(old.recency, n_classes), opinions=opinions, answer=np.zeros(n_classes))


def fallback_state(fallback: Fallback) -> Arrays:
    return recency_state(fallback.recency) | {"fallback_errors": fallback.errors}


@kernel
def fall_back(fallback: Fallback, age: int, opinions: Floats, out: Floats) -> None:
    """Change the blend's answer in `out` if labels of this age are stale. opinions: [expert, class], learners first."""
    n_learners, recency = len(fallback.spans), fallback.recency
    for c in range(len(out)):
        for e in range(n_learners):
            fallback.opinions[e, c] = opinions[e, c]
        fallback.opinions[n_learners, c] = out[c]
    fresh = freshness(recency, age, True)
    if fresh == 1.0:
        return
    for e in range(n_learners):
        fallback.stale_errors[e] = stale_error(recency, fallback.errors[e], fallback.spans[e])
    # The blend leans on whatever foretells a label, rotation included.
    fallback.stale_errors[n_learners] = fallback.errors[n_learners] + 2.0 * lean(recency, 0, GUESS + 1)
    fade_answer(recency, fresh, fallback.stale_errors, fallback.opinions, fallback.answer, out)


@kernel
def learn_fallback(fallback: Fallback, next_label: Floats, label: int, age: int, late: bool) -> None:
    """Judge the candidates of the latest call to `fall_back`, and the guess that was made from the order of labels."""
    rate = 1.0 / min(fallback.recency.header[0]["n_labels"] + 1.0, _ERROR_MEMORY)
    for e in range(len(fallback.errors)):
        fallback.errors[e] += rate * (squared_error(fallback.opinions[e], label, 1.0) - fallback.errors[e])
    note_gain(fallback.recency, GUESS, next_label, label, 1.0)
    note_label(fallback.recency, label, 1.0, age, late)
