"""A first stage and the second one as a learner. `boost` has a linear model for its first, and `auto` a blend."""

from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta

from tideturn.learners.base import (
    NO_MEMOS,
    Arrays,
    ClassLearner,
    Floats,
    Names,
    RegressionLearner,
    Settings,
    Shape,
    SupervisedLearner,
)
from tideturn.learners.boosting.stage import SecondStage
from tideturn.learners.linear.classifier import LinearClassifier
from tideturn.learners.linear.model import LinearSettings
from tideturn.learners.linear.regressor import LinearRegressor, LinearRegressorSettings
from tideturn.learners.linear.softmax import SoftmaxClassifier

N_TREES = 64
MEGABYTES, FIRST_SHARE = 64.0, 5 / 8  # The default memory cap, and what the first stage gets of any cap.
_PREFIX = "second."


class TwoStages(SupervisedLearner):
    """A row's memo has the two stages' memos interleaved, so that both can grow at the end."""

    leans_on_recent_labels = reads_terms = takes_weights = True

    def __init__(self, settings: Settings, first: SupervisedLearner, n_trees: int, max_megabytes: float) -> None:
        super().__init__(settings)
        max_bytes = 1e6 * (1 - FIRST_SHARE) * max_megabytes
        self.first, self.second = first, SecondStage(isinstance(self, RegressionLearner), n_trees, max_bytes)
        self.reshape(self.shape)

    @property
    def memo_width(self) -> int:
        return 2 * max(self.first.memo_width, self.second.memo_width)

    def reshape(self, shape: Shape) -> None:
        self.shape = shape
        self.first.reshape(shape)
        self.second.reshape(shape)

    def run(self, rows: Floats, truths: Any, outputs: Floats, /) -> None:
        self.run_late(rows, truths, outputs, NO_MEMOS)

    def run_late(self, rows: Floats, truths: Any, outputs: Floats, memos: Floats) -> None:
        first, own = self.first, NO_MEMOS
        first.label_ages = self.label_ages
        if len(memos):
            own, firsts = memos[:, ::2].copy(), memos[:, 1::2][:, : first.memo_width].copy()
            # A row that was stored in format 1 has only the first stage's memo, and none of the second's marks.
            if len(lone := np.flatnonzero(~self.second.has_marks(own))):
                own[lone], firsts[lone] = 0, memos[lone, : first.memo_width]
            first.run_late(rows, truths, outputs, firsts)
        else:
            first.run(rows, truths, outputs)
        numbers = truths if truths.dtype.kind == "f" else truths.astype(np.float64)
        self.second.run(rows, self.row_terms, numbers, self.row_weights, self.label_ages, outputs, own)
        if len(memos):
            memos[:, ::2], memos[:, 1::2][:, : first.memo_width] = own, firsts

    def describe(self, names: Names) -> dict[str, Any]:
        return self.first.describe(names) | self.second.describe(names)

    def state(self) -> Arrays:
        return self.first.state() | {_PREFIX + name: array for name, array in self.second.state().items()}

    def restore(self, arrays: Arrays) -> None:
        """What was stored in format 1 has no second stage, which then starts from nothing."""
        self.first.restore({name: array for name, array in arrays.items() if not name.startswith(_PREFIX)})
        if own := {name.removeprefix(_PREFIX): array for name, array in arrays.items() if name.startswith(_PREFIX)}:
            self.second.restore(own)


class BoostSettings(Settings, frozen=True):
    trees: Annotated[int, Meta(ge=1, le=2000, description="Boosted trees")] = 2 * N_TREES
    max_megabytes: Annotated[float, Meta(gt=0, le=4096, description="Memory cap")] = MEGABYTES


def _linear_megabytes(settings: BoostSettings) -> float:
    """A classifier's fallback takes up to an eighth as much again."""
    return 8 / 9 * FIRST_SHARE * settings.max_megabytes


class _GroupClassifier(SoftmaxClassifier):
    """A group's own model is the first stage alone, since a second one takes megabytes however few its rows."""

    settings_type: ClassVar[Any] = BoostSettings

    def __init__(self, settings: BoostSettings) -> None:
        super().__init__(LinearSettings(max_megabytes=_linear_megabytes(settings)))


class _LinearStage(LinearRegressor):
    settings_type: ClassVar[Any] = BoostSettings

    def __init__(self, settings: BoostSettings) -> None:
        super().__init__(LinearRegressorSettings(max_megabytes=_linear_megabytes(settings)))


class BoostClassifier(TwoStages, ClassLearner):
    """Gradient-boosted trees over the fields, hashed ids and words, and running statistics of the target."""

    settings_type, for_groups = BoostSettings, _GroupClassifier

    def __init__(self, settings: BoostSettings) -> None:
        linear = LinearClassifier(LinearSettings(max_megabytes=_linear_megabytes(settings)))
        super().__init__(settings, linear, settings.trees, settings.max_megabytes)


class BoostRegressor(TwoStages, RegressionLearner):
    """Gradient-boosted trees over the fields, hashed ids and words, and running statistics of the target."""

    settings_type, for_groups = BoostSettings, _LinearStage

    def __init__(self, settings: BoostSettings) -> None:
        super().__init__(settings, _LinearStage(settings), settings.trees, settings.max_megabytes)
