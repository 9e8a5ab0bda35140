"""The default regressor. docs/learners/auto-regression.md describes the method."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Floats, Names, RegressionLearner, Settings, Shape
from tideturn.learners.blend.curves import Curves
from tideturn.learners.blend.experts import Blend, Member, Memories, Panel
from tideturn.learners.blend.stacking import ORDER_EXPERTS, expert_weights, new_stack, stack_rows, stack_state
from tideturn.learners.compiling import entry_kernel
from tideturn.learners.linear.regressor import N_EXPERTS, LinearRegressor, LinearRegressorSettings
from tideturn.learners.neighbours.base import KNNSettings
from tideturn.learners.neighbours.regressor import KNNRegressor
from tideturn.learners.scaling import CLIP, COUNT, deviation, new_scales, observe

_ROWS_TO_KNOW_THE_SCALE = 4


class AutoRegressorSettings(Settings, frozen=True):
    window: Annotated[int, Meta(ge=1, le=16384, description="Labelled rows that the k-NN remembers")] = 2048


@entry_kernel
def _screen(scales: Floats, targets: Floats, base: Floats, errors: Floats) -> None:
    """The errors of `base`, but none that comes of a wild value, which would spoil every later stage."""
    for i in range(len(targets)):
        errors[i] = targets[i] - base[i, 0, 0]
        observe(scales, 0, targets[i])
        if scales[COUNT, 0] < _ROWS_TO_KNOW_THE_SCALE or abs(errors[i]) > CLIP * deviation(scales, 0):
            errors[i] = np.nan


@entry_kernel
def _add(base: Floats, opinions: Floats) -> None:
    for i in range(len(opinions)):
        opinions[i, 0, 0] += base[i, 0, 0]


@entry_kernel
def _note_shifts(answers: Floats, experts: Floats, steady: int, shifts: Floats) -> None:
    for i in range(len(answers)):
        shifts[i] = experts[i, steady] - answers[i, 0]


class _Linear(Member):
    """The first stage. `shifts` has, for each row of the latest block, the way from its answer to a steady one."""

    learner: LinearRegressor

    def make_room(self, width: int) -> None:
        super().make_room(width)
        self._experts, self.shifts = np.zeros((len(self._outputs), N_EXPERTS)), np.zeros(len(self._outputs))

    def consult(self, rows: Floats, truths: Floats, memos: Floats) -> Floats:
        outputs = self._outputs[: len(rows)]
        self.learner.run_experts(rows, truths, outputs, self._experts, memos)
        _note_shifts(outputs, self._experts, self.learner.steady_expert, self.shifts)
        self.latest: Floats = outputs.reshape(len(rows), 1, 1)
        return self.latest


class _Stage(Member):
    """A learner of what the stage before it gets wrong. Its opinion is that stage's plus its own."""

    def __init__(self, name: str, learner: RegressionLearner, before: "_Linear | _Stage") -> None:
        super().__init__(name, learner)
        self._before, self.scales = before, new_scales(1)

    def consult(self, rows: Floats, truths: Floats, memos: Floats) -> Floats:
        base, errors = self._before.latest, np.empty(len(rows))
        _screen(self.scales, truths, base, errors)
        self.latest: Floats = super().consult(rows, errors, memos)
        _add(base, self.latest)
        return self.latest


class AutoRegressor(Blend, RegressionLearner):
    """A blend of a linear fit, curves, k-NN and the latest targets. Needs no tuning."""

    settings_type = AutoRegressorSettings
    leans_on_recent_labels = True

    def __init__(self, settings: AutoRegressorSettings) -> None:
        super().__init__(settings)
        self._linear = linear = _Linear("linear", LinearRegressor(LinearRegressorSettings()))
        curves = _Stage("curves", Curves(), linear)
        neighbours = KNNSettings(window=settings.window)
        self._corrections = curves, _Stage("curves + knn", KNNRegressor(neighbours), curves)
        self.panel = Panel(linear, *self._corrections, Memories("knn", KNNRegressor(neighbours)))
        self.experts = [*self.panel.experts, *ORDER_EXPERTS]
        self.stack = new_stack(len(self.experts))
        self._corrected = self.experts.index(curves.name)
        self.reshape(self.shape)

    @property
    def memo_width(self) -> int:
        return self.panel.memo_width + 1 + len(self.experts)

    def reshape(self, shape: Shape) -> None:
        self.shape = shape
        self.panel.reshape(shape, 1)

    def run_late(self, rows: Floats, truths: Floats, outputs: Floats, memos: Floats) -> None:
        start, stages = self.panel.memo_width, (self._corrected, 1 + len(self._corrections), self._linear.shifts)
        for block, said in self.panel.consult(rows, truths, memos):
            ages = self.label_ages[block]
            stack_rows(self.stack, said, *stages, ages, truths[block], outputs[block], memos[block], start)

    def describe(self, names: Names) -> dict[str, Any]:
        judged = self.stack.scales[COUNT, 0] > 1
        weights = np.round(expert_weights(self.stack), 3).tolist()
        return {
            "experts": [
                {"expert": expert, "weight": weight, "recent_mae": error if judged else None}
                for expert, weight, error in zip(self.experts, weights, self.stack.errors.tolist(), strict=True)
            ]
        }

    def _own_arrays(self) -> Arrays:
        screens = {f"screen.{stage.name}": stage.scales for stage in self._corrections}
        return screens | stack_state(self.stack)
