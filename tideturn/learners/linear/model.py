"""What the linear classifier and regressor share: settings, storage, and the weighing of their experts."""

from abc import abstractmethod
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from tideturn.learners.arithmetic import exp_of_negative, normalise
from tideturn.learners.base import NO_MEMOS, Arrays, Floats, Records, Settings, Shape, SupervisedLearner
from tideturn.learners.compiling import inline_kernel
from tideturn.learners.linear.descent import HEADER, N_RATES, count_planes, new_scratch, new_tables
from tideturn.learners.linear.inputs import count_slots, moved_slots, new_terms
from tideturn.learners.scaling import new_scales, resized_scales

LOSS, SHARE = range(2)  # Rows of the [line, expert] standings.
# The flags take 8 bytes like all else, so that a model fits in a line of floats.
WIDE_HEADER = np.dtype([(name, "i8" if kind == "|b1" else kind) for name, kind, *_ in HEADER.descr])
_HEADER_WIDTH = WIDE_HEADER.itemsize // 8


class LinearSettings(Settings, frozen=True):
    l1: Annotated[float, Meta(ge=0, le=1e12, description="Adds l1 * |coefficient| to the mean loss")] = 0.0
    l2: Annotated[float, Meta(ge=0, le=1e12, description="Adds l2 * coefficient^2 / 2 to the mean loss")] = 0.0
    batch_size: Annotated[int, Meta(ge=1, le=10**6, description="Rows averaged into one gradient step")] = 1
    max_megabytes: Annotated[float, Meta(gt=0, le=4096, description="Memory cap for categories' weights")] = 32.0


@inline_kernel
def share_out(standings: Floats, sharpness: float) -> None:
    """Give each expert a share that falls exponentially with its recent loss."""
    least = np.inf
    for expert in range(standings.shape[1]):
        least = min(least, standings[LOSS, expert])
    for expert in range(standings.shape[1]):
        standings[SHARE, expert] = exp_of_negative((least - standings[LOSS, expert]) * sharpness)
    normalise(standings[SHARE])


@inline_kernel
def note_experts(said: Floats, row: int, labelled: bool, experts: Floats, memos: Floats) -> None:
    if len(experts):
        for k in range(len(said)):
            experts[row, k] = said[k]
    if len(memos) and not labelled:
        for k in range(len(said)):
            memos[row, k] = said[k]


@inline_kernel
def take(line: Floats, like: Floats) -> tuple[Floats, Floats]:
    """The start of a line, viewed in the shape of `like`, and the rest of the line."""
    return line[: like.size].reshape(like.shape), line[like.size :]


@inline_kernel
def take_model(
    line: Floats, scales: Floats, tables: Floats, standings: Floats
) -> tuple[Records, Floats, Floats, Floats, Floats]:
    """Views of the arrays of `LinearModel.state` in a line, and the rest of the line. The others give the shapes."""
    own_scales, rest = take(line[_HEADER_WIDTH:], scales)
    own_tables, rest = take(rest, tables)
    own_standings, rest = take(rest, standings)
    return line[:_HEADER_WIDTH].view(WIDE_HEADER), own_scales, own_tables, own_standings, rest


class LinearModel(SupervisedLearner):
    has_fixed_size = True

    def __init__(self, settings: LinearSettings, n_experts: int, centred: bool) -> None:
        super().__init__(settings)
        deferred = settings.batch_size > 1 or settings.l1 > 0 or settings.l2 > 0
        self.header = np.array([(0, settings.batch_size, settings.l1, settings.l2, centred, deferred)], WIDE_HEADER)
        self.terms, self.scales = new_terms(self.shape, 1), new_scales()
        self.tables, self.scratch = new_tables(self.header, 1, 1, 0), new_scratch(1, 0)
        self.standings = np.zeros((2, n_experts))
        self.standings[SHARE] = 1 / n_experts

    @abstractmethod
    def run_experts(self, rows: Floats, truths: Any, outputs: Floats, experts: Floats, memos: Floats) -> None:
        """`run_late`, which also fills `experts`, [row, memo_width]. Either of the last two may be `NO_MEMOS`."""

    def run(self, rows: Floats, truths: Any, outputs: Floats) -> None:
        self.run_experts(rows, truths, outputs, NO_MEMOS, NO_MEMOS)

    def run_late(self, rows: Floats, truths: Any, outputs: Floats, memos: Floats) -> None:
        self.run_experts(rows, truths, outputs, NO_MEMOS, memos)

    def state(self) -> Arrays:
        return {"header": self.header, "scales": self.scales, "tables": self.tables, "standings": self.standings}

    def restore(self, arrays: Arrays) -> None:
        for name, array in self.state().items():
            array[...] = arrays[name]

    def _lay_out(self, shape: Shape, n_outputs: int) -> None:
        slot_bytes = 8 * count_planes(self.header) * N_RATES * max(n_outputs, 1)
        terms = new_terms(shape, int(self.settings.max_megabytes * 1e6 / slot_bytes))
        tables = new_tables(self.header, len(terms), count_slots(terms), n_outputs)
        before, after = moved_slots(self.terms, terms)
        tables[:, after, : self.tables.shape[2]] = self.tables[:, before]
        self.shape, self.terms, self.tables, self.scratch = shape, terms, tables, new_scratch(len(terms), n_outputs)
        self.scales = resized_scales(self.scales, len(shape.n_values))
