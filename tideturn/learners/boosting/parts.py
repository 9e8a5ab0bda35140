"""What the second stage is made of, and the steps that both its answering and its learning take."""

from typing import NamedTuple

import numpy as np

from tideturn.learners.base import Floats, Ints, Records
from tideturn.learners.boosting.booster import Booster
from tideturn.learners.boosting.links import (
    HIGHEST,
    LOWEST,
    unwarped,
)
from tideturn.learners.boosting.mixers import Mixers
from tideturn.learners.boosting.table import (
    CORRECTING,
    N_HEADS,
    Table,
)
from tideturn.learners.boosting.views import (
    N_STATISTICS,
    Views,
)
from tideturn.learners.boosting.window import Singles
from tideturn.learners.compiling import inner_kernel
from tideturn.learners.recency import Recency

# Lines of `said`, [line, class or 1]. The heads come first. The second mixer's experts are the two that follow them.
FIRST, BOOSTED, OFFSET, FINAL = range(N_HEADS, N_HEADS + 4)
N_LINES = FINAL + 1
TO_OFFSET, TO_FINAL = range(2)  # The mixers.
# The trees' columns: the statistics, the count of labels, the offset, the heads' and the first stage's gaps from it,
# and then the features.
CLOCK = N_STATISTICS
FIRST_FEATURE = CLOCK + 3 + N_HEADS
SURE = 4.0  # The lead at which one stage answers alone.

HEADER = np.dtype(
    [
        ("is_regression", "i8"),
        ("n_labels", "i8"),
        ("n_warped", "i8"),  # Labels since the warp last changed.
        ("lead", "f8"),  # How much better than the first stage this one has lately done.
        ("loss", "f8"),  # Of the first stage, lately.
        # Recent means in the target's own unit: its size, the first stage's absolute error, and each stage's error.
        *((name, "f8") for name in ("size", "first_error", "first_bias", "final_bias")),
        ("gain", "f8"),  # What the trees have lately taken off the loss.
    ]
)


class Stage(NamedTuple):
    header: Records
    units: Floats  # [line]: each one's typical error. All 0 for classes.
    warp: Floats
    target_scales: Floats
    recency: Recency
    mixers: Mixers
    views: Views
    table: Table
    booster: Booster
    # Scratch.
    said: Floats
    columns: Singles
    ranks: Ints  # [feature]
    gaps: Floats  # [expert, class or 1]
    spare: Floats  # [3, class or 1]
    sums: Floats  # [class or 1, head], flat.
    per_head: Floats  # [MISS to DOUBT, head]


@inner_kernel
def head_scores(stage: Stage, head: int, scores: Floats) -> None:
    for c in range(len(scores)):
        scores[c] = stage.sums[c * N_HEADS + head] + (stage.said[FIRST, c] if head == CORRECTING else 0.0)


@inner_kernel
def final_target(stage: Stage, first: float) -> float:
    """Only the first stage can follow a trend, so only it may lead beyond the targets so far."""
    warp = stage.warp
    return float(min(max(unwarped(warp, stage.said[FINAL, 0]), min(warp[LOWEST], first)), max(warp[HIGHEST], first)))
