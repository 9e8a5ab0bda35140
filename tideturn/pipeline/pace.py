"""Cutting work into steps that are short enough for others to get their turn."""

from collections.abc import Generator
from typing import TypeVar, cast

Result = TypeVar("Result")


class Pace:
    """How many items to take next, judged by how long the last ones took. No result may depend on it."""

    def __init__(self, seconds: float, first: int) -> None:
        self._seconds, self.size = seconds, first

    def note(self, n_items: int, seconds: float) -> None:
        if seconds > self._seconds:
            self.size = max(1, int(n_items * self._seconds / seconds))
        elif n_items >= self.size and 2 * seconds < self._seconds:
            self.size *= 2


def finished(steps: Generator[None, None, Result]) -> Result:
    """The result of running all the steps at once."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return cast(Result, stop.value)
