"""The part of a pipeline that differs between tasks. A new task is a subclass, and a line in `registry.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

from tideturn.errors import ConfigError, unknown_name
from tideturn.learners.base import Arrays, Learner, Shape
from tideturn.learners.registry import create_learner
from tideturn.pipeline.features.rows import Rows
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.groups.cache import GroupCache
from tideturn.pipeline.groups.records import Group
from tideturn.pipeline.input.names import as_name
from tideturn.pipeline.label_age import LabelAge
from tideturn.pipeline.spec import Spec
from tideturn.pipeline.store import Store

Event = tuple[int, dict[str, Any]]  # A row's position, and the fields of a change event or of a `Listing`.
Sample = tuple[str, tuple[str, ...], float]  # A metric's name, its own labels' values, and its value.
Reading = Callable[[], Iterator[Sample]]  # Over copies of the counts, so that any thread may call it later.

_NAME_LENGTH = 60


class Listing(dict[str, Any]):
    """The fields of a message that says how things stand, such as the clusters, rather than what has changed."""


class Context(NamedTuple):
    """What a task is given by its pipeline."""

    spec: Spec
    schema: Schema
    partition: int = 0
    store: Store | None = None
    groups: GroupCache | None = None


class Totals(NamedTuple):
    """Sums since the first row, which add up over partitions and subtract over spans."""

    scored: int = 0
    # For "model", then each baseline: right answers, or for regression absolute errors.
    sums: dict[str, float] = {}  # noqa: RUF012


class Answers(ABC):
    """What a task says about consecutive rows."""

    tickets: list[bytes] | None = None  # With late labels, what each row's label must come back with.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def messages(self, ids: Iterable[Any], partition: int, offsets: Iterable[int], groups: Any) -> Iterable[Any]:
        """Each row's prediction message, ready for the JSON encoder. `groups` is None, or has each row's."""

    @abstractmethod
    def columns(self) -> dict[str, Any]:
        """The same as arrays or `Coded`, `prediction` first."""


class Task(ABC):
    needs_target: ClassVar[bool] = True
    has_listings: ClassVar[bool] = False
    event_kinds: ClassVar[tuple[str, ...]]
    summed_metric: ClassVar[str] = ""  # What the sums of `totals` are called as metrics.
    headline: ClassVar[str] = ""  # The score in `report` that is the mean of the model's sum.

    def __init__(self, context: Context) -> None:
        self.spec, self.schema, self._context = context.spec, context.schema, context
        self.shape = Shape()
        self.label_age = LabelAge()
        self.frozen = False  # If so it still answers and is scored, but learns nothing.
        self.one_answer: Any = None  # Room for one row's answer, which `predict` and `process` may write `into`.
        self.learner: Learner = create_learner(self.spec.task, self.spec.learner, self.spec.settings)
        self.learner.names = lambda: context.schema.names

    def reshape(self, shape: Shape) -> None:
        name, learner = self.spec.learner, self.learner
        if len(shape.n_values) > learner.most_features:
            raise ConfigError(f"{name} takes {learner.most_features:,} features at most: lower max_features.")
        if max(shape.n_values, default=0) > learner.most_values:
            raise ConfigError(f"{name} takes under {learner.most_values:,} values of a field: lower max_categories.")
        self.shape = shape

    def replace_class(self, code: int) -> None:  # noqa: B027
        """The schema has given a class's code to another."""

    def set_frozen(self, frozen: bool) -> None:
        self.frozen = frozen

    def move_to(self, partition: int) -> None:  # noqa: B027
        """A model from a file is to run on this partition."""

    @abstractmethod
    def predict(self, rows: Rows, into: Any = None) -> Answers:
        """Answer a query, and change nothing."""

    @abstractmethod
    def process(self, rows: Rows, into: Any = None, answered: Any = None) -> tuple[Answers, list[Event]]:
        """Answer, score and learn each row in turn. Rows that were `answered` earlier are scored on that."""

    @abstractmethod
    def roll_back(self, earlier: Self) -> None:
        """Take over what an earlier state of this task had learned, and keep today's scores."""

    @abstractmethod
    def adopt(self, keyed: Any, group: Group) -> None:
        """Called on a new task with a group's own schema: take over that group's model from the task that has it."""

    @abstractmethod
    def report(self) -> dict[str, Any]:
        """Scores so far."""

    @abstractmethod
    def reading(self) -> Reading:
        """The task's own metrics. What users' values can add to their number must be limited."""

    def totals(self) -> Totals:
        return Totals()

    def commonest_classes(self) -> list[tuple[str, int, int, int]]:
        """For each: its name, its rows, its predictions, and the right ones among those."""
        return []

    def describe(self) -> dict[str, Any]:
        return self.learner.describe(self.schema.names)

    def target_problem(self) -> str | None:
        if self.labelled or not self.needs_target:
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
    def restore(self, arrays: Arrays, learner_arrays: Arrays, shape: Shape) -> None:
        """Called on a new task, with the schema's shape at the time of saving. A call to `reshape` follows."""


def short_name(value: Any) -> str:
    """A class or field as a metric's label, spelled the same on every partition."""
    text = as_name(value) or "(blank)"
    return text if len(text) <= _NAME_LENGTH else f"{text[: _NAME_LENGTH - 3]}..."
