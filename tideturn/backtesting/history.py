"""A replay's course, in a fixed amount of memory however many rows it has."""

from typing import Generic, NamedTuple, TypeVar

from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.tasks.base import Totals
from tideturn.pipeline.tasks.clustering.task import Clustering

Item = TypeVar("Item")

_MOST_POINTS, _FIRST_STEP = 240, 25


class Thinned(Generic[Item]):
    """Every `stride`th item. The stride doubles whenever there are too many."""

    def __init__(self, most: int) -> None:
        self.items: list[Item] = []
        self.stride, self._most, self._n_seen = 1, most, 0

    def add(self, item: Item) -> None:
        if self._n_seen % self.stride == 0:
            self.items.append(item)
            if len(self.items) > self._most:
                self.items, self.stride = self.items[::2], 2 * self.stride
        self._n_seen += 1


class Point(NamedTuple):
    row: int
    totals: Totals
    shares: dict[int, float]  # By cluster.


class History:
    """Evenly spaced points, from the pipeline's first row in this replay."""

    def __init__(self, pipeline: Pipeline, totals: Totals) -> None:
        self.pipeline, self._step = pipeline, _FIRST_STEP
        self._points = [self._point(totals)]
        self._latest = self._points[0]

    @property
    def rows_until_due(self) -> int:
        return self._points[-1].row + self._step - self.pipeline.rows

    @property
    def points(self) -> list[Point]:
        """A last span of under half a step would be mostly noise, so it joins the one before."""
        is_short = len(self._points) > 1 and self._latest.row - self._points[-1].row < self._step / 2
        return [*self._points[: len(self._points) - is_short], self._latest]

    def note(self, totals: Totals) -> None:
        self._latest = self._point(totals)
        if self.rows_until_due <= 0:
            self._points.append(self._latest)
            if len(self._points) > _MOST_POINTS:
                self._points, self._step = self._points[::2], 2 * self._step

    def _point(self, totals: Totals) -> Point:
        task = self.pipeline.task
        return Point(self.pipeline.rows, totals, task.shares() if isinstance(task, Clustering) else {})
