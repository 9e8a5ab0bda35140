"""The part of a pipeline that differs between classification and other tasks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tideturn.errors import ConfigError, unknown_name
from tideturn.learners.base import Arrays, Learner, Shape
from tideturn.learners.registry import create_learner
from tideturn.pipeline.features.schema import Rows, Schema
from tideturn.pipeline.spec import Spec
from tideturn.pipeline.tasks.label_age import LabelAge

Event = tuple[int, dict[str, Any]]  # A row's position, and the fields of a change event or, with no `kind`, clusters.


class Totals(NamedTuple):
    """Sums since the first row, which add up over partitions and subtract over spans."""

    scored: int = 0
    # For "model", then each baseline: right answers, or for regression absolute errors.
    sums: dict[str, float] = {}  # noqa: RUF012


class Answers(ABC):
    """What a task says about consecutive rows."""

    held: Sequence[bytes] = ()  # With late labels: for each row, what `Pipeline.teach` needs.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def messages(self, ids: Iterable[Any], partition: int, offsets: Iterable[int]) -> Iterable[Any]:
        """Each row's prediction message, ready for the JSON encoder."""

    @abstractmethod
    def columns(self) -> dict[str, Any]:
        """The same as arrays or `Coded`, `prediction` first."""


class Task(ABC):
    def __init__(self, spec: Spec, schema: Schema, partition: int) -> None:
        self.spec = spec
        self.schema = schema
        self.shape = Shape()
        self.label_age = LabelAge()
        self.one_answer: Any = None  # Room for one row's answer, which `predict` and `learn` may write `into`.
        self.learner: Learner = create_learner(spec.task, spec.learner, spec.settings)
        self.learner.names = lambda: schema.names

    @property
    def is_all_kernels(self) -> bool:
        """Whether a plain row is left to kernels alone, so that their calls can be taped."""
        return True

    def reshape(self, shape: Shape) -> None:
        name, learner = self.spec.learner, self.learner
        if len(shape.n_values) > learner.most_features:
            raise ConfigError(f"{name} takes {learner.most_features:,} features at most: lower max_features.")
        if max(shape.n_values, default=0) > learner.most_values:
            raise ConfigError(f"{name} takes under {learner.most_values:,} values of a field: lower max_categories.")
        self.shape = shape
        self.learner.reshape(shape)

    def replace_class(self, code: int) -> None:  # noqa: B027
        """The schema has given a stale class's code to a new one."""

    @abstractmethod
    def predict(self, rows: Rows, into: Any = None) -> Answers:
        """Answer unlabelled rows and change nothing."""

    @abstractmethod
    def learn(self, rows: Rows, into: Any = None, answered: Any = None) -> tuple[Answers, list[Event]]:
        """Answer, score and learn each row in turn. Rows that were `answered` earlier are scored on that."""

    def judge(self, rows: Rows, into: Any = None, answered: Any = None) -> tuple[Answers, list[Event]]:
        """`learn` for a frozen model, which answers and is scored but learns nothing."""
        return self.predict(rows, into) if answered is None else answered, []

    @abstractmethod
    def report(self) -> dict[str, Any]:
        """Scores so far."""

    def totals(self) -> Totals:
        return Totals()

    def describe(self) -> dict[str, Any]:
        return self.learner.describe(self.schema.names)

    def target_problem(self) -> str | None:
        if self.labelled or self.spec.task == "clustering":
            return None
        target = self.spec.target or "y"
        hint = unknown_name("field", target, self.schema.features)
        return f"no record has had the target {target!r}, so nothing is being learned ({hint})"

    def warnings(self) -> list[str]:
        return []

    @property
    def labelled(self) -> int:
        """Rows that have been scored against a target."""
        return 0

    @abstractmethod
    def state(self) -> Arrays:
        """The task's own state, without the learner's."""

    @abstractmethod
    def restore(self, arrays: Arrays) -> None: ...
