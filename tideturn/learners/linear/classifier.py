"""The `linear` classifier: softmax regression, with a fallback for when labels stop."""

from tideturn.learners.base import Arrays, Floats, Ints, Shape
from tideturn.learners.fallback import ForgetfulClassifier
from tideturn.learners.linear.model import LinearSettings
from tideturn.learners.linear.softmax import SoftmaxClassifier

# About how many labels it takes each rate to echo a run.
RATE_MEMORIES = {"slow": 128, "medium": 8, "fast": 2}


class LinearClassifier(ForgetfulClassifier, SoftmaxClassifier):
    """Softmax regression that sets its own scales and rates. Calibrated, and readable as coefficients."""

    has_fixed_size, for_groups = False, SoftmaxClassifier

    def __init__(self, settings: LinearSettings) -> None:
        # During a run the fast rate errs least, so its memory is that of the whole model.
        super().__init__(settings, RATE_MEMORIES["fast"], settings.max_megabytes)

    def reshape(self, shape: Shape) -> None:
        super().reshape(shape)
        SoftmaxClassifier.reshape(self, shape)

    def _run_fresh(self, rows: Floats, labels: Ints, probabilities: Floats, memos: Floats) -> None:
        SoftmaxClassifier.run_late(self, rows, labels, probabilities, memos)

    def state(self) -> Arrays:
        return super().state() | SoftmaxClassifier.state(self)

    def restore(self, arrays: Arrays) -> None:
        # This fills every array of `state`, and so the fallback's too.
        SoftmaxClassifier.restore(self, arrays)
