"""Classification by the nearest neighbours' votes."""

from typing import Any

from tideturn.learners.base import Arrays, ClassLearner, Floats, Ints, Names, Shape
from tideturn.learners.fallback import ForgetfulClassifier
from tideturn.learners.neighbours.base import KNNSettings, Neighbours


class NeighbourVotes(Neighbours, ClassLearner):
    """The k-NN without a fallback, as a blend uses it."""

    classifying = True


class KNNClassifier(ForgetfulClassifier):
    """Nearest neighbours in short and long memories. For classes of any shape that keep moving."""

    settings_type = KNNSettings

    def __init__(self, settings: KNNSettings) -> None:
        # The votes see to their short memories themselves. The fallback is for runs that fill the whole window.
        super().__init__(settings, memory=settings.window)
        self.votes = NeighbourVotes(settings)

    @property
    def memo_width(self) -> int:
        return self.votes.memo_width

    def reshape(self, shape: Shape) -> None:
        super().reshape(shape)
        self.shape = shape
        self.votes.reshape(shape)

    def _run_fresh(self, rows: Floats, labels: Ints, probabilities: Floats, memos: Floats) -> None:
        self.votes.label_ages = self.label_ages
        self.votes.run_late(rows, labels, probabilities, memos)

    def describe(self, names: Names) -> dict[str, Any]:
        return self.votes.describe(names)

    def state(self) -> Arrays:
        return self.votes.state() | super().state()

    def restore(self, arrays: Arrays) -> None:
        super().restore(arrays)
        self.votes.restore(arrays)
