"""The learners inside a blend, for any task. They never hear from the blend, so each runs a block of rows at a time."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tideturn.learners.base import NO_MEMOS, Arrays, Floats, Shape, SupervisedLearner
from tideturn.learners.compiling import entry_kernel

_BLOCK = 256


@entry_kernel
def _gather(opinions: Floats, transposed: bool, said: Floats, first: int) -> None:
    for i in range(len(opinions)):
        for a in range(opinions.shape[1]):
            for b in range(opinions.shape[2]):
                said[i, first + (b if transposed else a), a if transposed else b] = opinions[i, a, b]


class Member:
    """A learner that is one expert. Subclasses hear each of a learner's parts as an expert of its own."""

    transposed = False  # If so, experts come last in what `consult` gives.

    def __init__(self, name: str, learner: SupervisedLearner) -> None:
        self.name, self.learner = name, learner
        self.experts = [name]
        self.memo_width = learner.memo_width  # It must not grow with the shape.

    def make_room(self, width: int) -> None:
        self._outputs = np.zeros((_BLOCK, width))

    def consult(self, rows: Floats, truths: Any, memos: Floats) -> Floats:
        """Run a block of rows. Gives [row, expert, class or 1] in C order, which the next call overwrites."""
        outputs = self._outputs[: len(rows)]
        if len(memos):
            self.learner.run_late(rows, truths, outputs, memos)
        else:
            self.learner.run(rows, truths, outputs)
        return outputs.reshape(len(rows), 1, -1)


class Memories(Member):
    """Each memory of a k-NN."""

    learner: Any

    def __init__(self, name: str, learner: Any) -> None:
        super().__init__(name, learner)
        self.experts = learner.expert_names

    def make_room(self, width: int) -> None:
        super().make_room(width)
        self._opinions = np.zeros((_BLOCK, len(self.experts), width))

    def consult(self, rows: Floats, truths: Any, memos: Floats) -> Floats:
        opinions = self._opinions[: len(rows)]
        self.learner.run_experts(rows, truths, self._outputs[: len(rows)], opinions, memos)
        return opinions


class Rates(Member):
    """Each rate of a linear model. Its own blend of them goes unheard, so it needs no memo."""

    learner: Any
    transposed = True

    def __init__(self, name: str, learner: Any, rates: Sequence[str]) -> None:
        super().__init__(name, learner)
        self.experts, self.memo_width = [f"{name}, {rate}" for rate in rates], 0

    def make_room(self, width: int) -> None:
        super().make_room(width)
        self._flat = np.zeros((_BLOCK, width * len(self.experts)))
        self._opinions = self._flat.reshape(_BLOCK, width, len(self.experts))

    def consult(self, rows: Floats, truths: Any, memos: Floats) -> Floats:
        n_rows = len(rows)
        self.learner.run_experts(rows, truths, self._outputs[:n_rows], self._flat[:n_rows], NO_MEMOS)
        return self._opinions[:n_rows]


class Panel:
    """The members' memos come first in a row's memo; the blend's own part starts at `memo_width`."""

    def __init__(self, *members: Member) -> None:
        self.members = members
        self.experts = [expert for member in members for expert in member.experts]
        self.memo_width = sum(member.memo_width for member in members)
        experts, memos = _spans([len(m.experts) for m in members]), _spans([m.memo_width for m in members])
        self._places = list(zip(members, experts, memos, strict=True))

    def reshape(self, shape: Shape, width: int) -> None:
        """`width` is that of an output: the number of classes, or 1."""
        for member in self.members:
            member.learner.reshape(shape)
            member.make_room(width)
        self._said = np.zeros((_BLOCK, len(self.experts), width))

    def consult(self, rows: Floats, truths: Any, memos: Floats) -> Iterator[tuple[slice, Floats]]:
        """Run the members, yielding each block of rows with what they said: [row, expert, class or 1]."""
        for first in range(0, len(rows), _BLOCK):
            block = slice(first, first + _BLOCK)
            some_rows, some_truths = rows[block], truths[block]
            said = self._said[: len(some_rows)]
            for member, experts, memo in self._places:
                own_memos = memos[block, memo].copy() if len(memos) else NO_MEMOS
                _gather(member.consult(some_rows, some_truths, own_memos), member.transposed, said, experts.start)
                if len(memos):
                    memos[block, memo] = own_memos
            yield block, said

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

    def run(self, rows: Floats, truths: Any, outputs: Floats, /) -> None:
        self.run_late(rows, truths, outputs, NO_MEMOS)

    def state(self) -> Arrays:
        return self.panel.state() | self._own_arrays()

    def restore(self, arrays: Arrays) -> None:
        self.panel.restore(arrays)
        for name, array in self._own_arrays().items():
            array[:] = arrays[name]


def _spans(lengths: Sequence[int]) -> list[slice]:
    return [slice(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]
