"""The learners inside a blend, for any task. They never hear from the blend, so each runs a block of rows at a time."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tideturn.learners.base import NO_MEMOS, Arrays, Floats, Ints, Shape, SupervisedLearner

_BLOCK = 256


class Member:
    """A learner that is one expert. Subclasses hear each of a learner's parts as an expert of its own."""

    opinions: Floats  # [row, expert, class or 1], of the latest block.

    def __init__(self, name: str, learner: SupervisedLearner) -> None:
        self.name, self.learner = name, learner
        self.experts = [name]
        self.memo_width = learner.memo_width  # It must not grow with the shape.

    def make_room(self, n_rows: int, width: int) -> None:
        """Allocate for blocks of exactly this many rows."""
        self._outputs = np.zeros((n_rows, width))
        self.opinions = self._outputs.reshape(n_rows, 1, width)

    def consult(self, rows: Floats, truths: Any, memos: Floats) -> None:
        """Run a block of rows, and fill `opinions`."""
        if len(memos):
            self.learner.run_late(rows, truths, self._outputs, memos)
        else:
            self.learner.run(rows, truths, self._outputs)


class Memories(Member):
    """Each memory of a k-NN."""

    learner: Any

    def __init__(self, name: str, learner: Any) -> None:
        super().__init__(name, learner)
        self.experts = learner.expert_names

    def make_room(self, n_rows: int, width: int) -> None:
        super().make_room(n_rows, width)
        self.opinions = np.zeros((n_rows, len(self.experts), width))

    def consult(self, rows: Floats, truths: Any, memos: Floats) -> None:
        self.learner.run_experts(rows, truths, self._outputs, self.opinions, memos)


class Rates(Member):
    """Each rate of a linear model. Its own blend of them goes unheard, so it needs no memo."""

    learner: Any

    def __init__(self, name: str, learner: Any, rates: Sequence[str]) -> None:
        super().__init__(name, learner)
        self.experts, self.memo_width = [f"{name}, {rate}" for rate in rates], 0

    def make_room(self, n_rows: int, width: int) -> None:
        super().make_room(n_rows, width)
        self._flat = np.zeros((n_rows, width * len(self.experts)))
        self.opinions = self._flat.reshape(n_rows, width, len(self.experts)).swapaxes(1, 2)

    def consult(self, rows: Floats, truths: Any, memos: Floats) -> None:
        self.learner.run_experts(rows, truths, self._outputs, self._flat, NO_MEMOS)


class Panel:
    """The members' memos come first in a row's memo; the blend's own part starts at `memo_width`."""

    def __init__(self, *members: Member) -> None:
        self.members = members
        self.experts = [expert for member in members for expert in member.experts]
        self.memo_width = sum(member.memo_width for member in members)
        self._expert_spans = _spans([len(member.experts) for member in members])
        self._memo_spans = _spans([member.memo_width for member in members])

    def reshape(self, shape: Shape, width: int) -> None:
        """`width` is that of an output: the number of classes, or 1."""
        for member in self.members:
            member.learner.reshape(shape)
        self._make_room(0, width)

    def consult(self, rows: Floats, truths: Any, memos: Floats) -> Floats:
        """Run the members on a block of rows. Gives [row, expert, class or 1], which the next call overwrites."""
        if len(rows) != len(self._said):
            self._make_room(len(rows), self._said.shape[2])
        if len(memos):
            for member, span in zip(self.members, self._memo_spans, strict=True):
                own_memos = memos[:, span].copy()
                member.consult(rows, truths, own_memos)
                memos[:, span] = own_memos
        else:
            for member in self.members:
                member.consult(rows, truths, NO_MEMOS)
        for place, opinions in self._places:
            place[...] = opinions
        return self._said

    def _make_room(self, n_rows: int, width: int) -> None:
        """The arrays fit the block exactly, since slicing larger ones would take as long as a single row's work."""
        for member in self.members:
            member.make_room(n_rows, width)
        self._said = np.zeros((n_rows, len(self.experts), width))
        spans = zip(self.members, self._expert_spans, strict=True)
        self._places = [(self._said[:, span], member.opinions) for member, span in spans]

    def state(self) -> Arrays:
        return {f"{m.name}.{name}": array for m in self.members for name, array in m.learner.state().items()}

    def restore(self, arrays: Arrays) -> None:
        for member in self.members:
            prefix = f"{member.name}."
            member.learner.restore(
                {k.removeprefix(prefix): array for k, array in arrays.items() if k.startswith(prefix)}
            )


class Blend(SupervisedLearner):
    panel: Panel

    @abstractmethod
    def _own_arrays(self) -> Arrays:
        """The state that is not the panel's."""

    @abstractmethod
    def _run_block(self, rows: Floats, truths: Any, ages: Ints, outputs: Floats, memos: Floats) -> None:
        """Consult the panel on at most `_BLOCK` rows, and blend what it says."""

    def run(self, rows: Floats, truths: Any, outputs: Floats, /) -> None:
        self.run_late(rows, truths, outputs, NO_MEMOS)

    def run_late(self, rows: Floats, truths: Any, outputs: Floats, memos: Floats) -> None:
        if len(rows) <= _BLOCK:
            self._run_block(rows, truths, self.label_ages, outputs, memos)
            return
        for first in range(0, len(rows), _BLOCK):
            block = slice(first, first + _BLOCK)
            self._run_block(rows[block], truths[block], self.label_ages[block], outputs[block], memos[block])

    def state(self) -> Arrays:
        return self.panel.state() | self._own_arrays()

    def restore(self, arrays: Arrays) -> None:
        self.panel.restore(arrays)
        for name, array in self._own_arrays().items():
            array[:] = arrays[name]


def _spans(lengths: Sequence[int]) -> list[slice]:
    return [slice(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]
