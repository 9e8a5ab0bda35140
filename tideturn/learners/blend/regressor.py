"""The default regressor. docs/learners/auto-regression.md describes the method."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Floats, Ints, Names, RegressionLearner, Settings, Shape
from tideturn.learners.blend.curves import Curves
from tideturn.learners.blend.experts import Blend, Member, Memories, Panel
from tideturn.learners.blend.stacking import ORDER_EXPERTS, expert_weights, new_stack, stack_rows, stack_state
from tideturn.learners.boosting.learners import MEGABYTES, N_TREES, TwoStages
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

    def make_room(self, n_rows: int, width: int) -> None:
        super().make_room(n_rows, width)
        self._experts, self.shifts = np.zeros((n_rows, N_EXPERTS)), np.zeros(n_rows)

    def consult(self, rows: Floats, truths: Floats, memos: Floats) -> None:
        self.learner.run_experts(rows, truths, self._outputs, self._experts, memos)
        _note_shifts(self._outputs, self._experts, self.learner.steady_expert, self.shifts)


class _Stage(Member):
    """A learner of what the stage before it gets wrong. Its opinion is that stage's plus its own."""

    def __init__(self, name: str, learner: RegressionLearner, before: Member) -> None:
        super().__init__(name, learner)
        self._before, self.scales = before, new_scales(1)

    def make_room(self, n_rows: int, width: int) -> None:
        super().make_room(n_rows, width)
        self._errors = np.zeros(n_rows)

    def consult(self, rows: Floats, truths: Floats, memos: Floats) -> None:
        _screen(self.scales, truths, self._before.opinions, self._errors)
        super().consult(rows, self._errors, memos)
        _add(self._before.opinions, self.opinions)


class BlendRegressor(Blend, RegressionLearner):
    """A blend of a linear fit, curves, k-NN and the latest targets."""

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

    def _run_block(self, rows: Floats, truths: Floats, ages: Ints, outputs: Floats, memos: Floats) -> None:
        said, start = self.panel.consult(rows, truths, memos), self.panel.memo_width
        n_stages, shifts = 1 + len(self._corrections), self._linear.shifts
        stack_rows(self.stack, said, self._corrected, n_stages, shifts, ages, truths, outputs, memos, start)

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


class AutoRegressor(TwoStages, RegressionLearner):
    """A blend of a linear fit, curves, k-NN, the latest targets, hashed ids and boosted trees. Needs no tuning."""

    settings_type, for_groups = AutoRegressorSettings, BlendRegressor

    def __init__(self, settings: AutoRegressorSettings) -> None:
        super().__init__(settings, BlendRegressor(settings), N_TREES, MEGABYTES)
