"""The live terminal view of a pipeline, drawn from its commit records and events."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.text import Text

from tideturn.cli.display.console import percent, printable
from tideturn.cli.display.summary import PREDICTOR_NAMES, clusters_table, describe_change, figure, table
from tideturn.topics import Progress

_BARS = " ▁▂▃▄▅▆▇█"
_WIDTH, _CHART_WIDTH, _CHART_HEIGHT = 80, 68, 6
# A bar covers at least so many rows and seconds.
_BAR_ROWS, _BAR_SECONDS = 100, 0.2
_RECENT_BARS, _CHANGES_SHOWN, _LINES_SHOWN = 4, 4, 5
_SILENT_SECONDS = 30  # An idle worker still commits every ten.


class _Point(NamedTuple):
    """Sums over all partitions."""

    time: float
    rows: int
    scored: int
    sums: dict[str, float]
    n_changes: int
    n_clusters: int


class LiveView:
    def __init__(self, name: str, task: str) -> None:
        self._name, self._task = name, task
        self._partitions: dict[int, Progress] = {}
        self._clusters: dict[int, list[dict[str, Any]]] = {}
        self._points: deque[_Point] = deque(maxlen=_CHART_WIDTH + 1)
        self._committed_at = 0.0
        self.changes: deque[dict[str, Any]] = deque(maxlen=100)

    @property
    def rows(self) -> int:
        return sum(progress.rows for progress in self._partitions.values())

    def take_commits(self, commits: dict[int, Progress], committed_at: float) -> None:
        self._partitions |= commits
        self._committed_at = max(self._committed_at, committed_at)
        point, last = self._point(), self._points[-1] if self._points else None
        if last and (not last.time or point.rows < last.rows or point.scored < last.scored):  # As after a reset.
            self._points.clear()
        n_new = point.rows - last.rows if last and self._task == "clustering" else last and point.scored - last.scored
        if not self._points or (last and (n_new or 0) >= _BAR_ROWS and point.time - last.time >= _BAR_SECONDS):
            self._points.append(point)

    def take_clusters(self, partition: int, clusters: list[dict[str, Any]]) -> None:
        self._clusters[partition] = clusters

    def __rich__(self) -> Panel:
        parts = [self._headline(), Text(), *self._chart(), *self._tables()]
        shown = list(self.changes)[-_CHANGES_SHOWN:]
        places = [f"[{change['partition']}] " * (len(self._partitions) > 1) for change in shown]
        lines = [f"▲ {place}{describe_change(change)}" for place, change in zip(places, shown, strict=True)]
        parts += [Text(line, "yellow", no_wrap=True, overflow="ellipsis") for line in lines]
        return Panel(Group(*parts), title=Text(f"tideturn: {self._name}", "bold"), border_style="dim", width=_WIDTH)

    def _point(self) -> _Point:
        every = self._partitions.values()
        return _Point(
            self._committed_at,
            self.rows,
            sum(progress.scored for progress in every),
            _added(progress.sums for progress in every),
            sum(sum(progress.changes.values()) for progress in every),
            max(map(len, self._clusters.values()), default=0),
        )

    def _recent_start(self) -> _Point:
        return self._points[max(0, len(self._points) - 1 - _RECENT_BARS)] if self._points else self._point()

    def _headline(self) -> Text:
        now, start, every = self._point(), self._recent_start(), self._partitions.values()
        rate = (now.rows - start.rows) / (now.time - start.time) if now.time > start.time else 0
        counts = {
            "rows": now.rows,
            "rows/s": round(rate),
            "behind": sum(progress.lag for progress in every),
            "rejected": sum(sum(progress.rejected.values()) for progress in every),
            "changes": now.n_changes,
        }
        line = Text("   ").join(Text.assemble((f"{count:,}", "bold"), f" {what}") for what, count in counts.items())
        if not self._committed_at or time.time() - self._committed_at > _SILENT_SECONDS:
            line.append("\nNo worker is committing.", "bold red")
        return line

    def _chart(self) -> list[RenderableType]:
        spans = list(pairwise(self._points))
        if not spans:
            return [Text(f"Waiting for {'rows' if self._task == 'clustering' else 'labelled rows'}...", "dim")]
        if self._task == "clustering":
            title, values, show = "clusters", [float(end.n_clusters) for _, end in spans], "{:.3g}"
        else:
            values = [_score(start, end, "model") or 0.0 for start, end in spans]
            title, show = ("accuracy", "{:.0%}") if self._task == "classification" else ("error", "{:.3g}")
        low, high = (0.0, max(values) or 1.0)
        if self._task == "clustering":
            high = _CHART_HEIGHT * math.ceil(high / _CHART_HEIGHT)
        if self._task == "classification":
            low, high = max(0.0, 1 - 0.3 * (1 + math.floor((1 - min(values)) / 0.3))), 1.0
        heights = [max(1, round((value - low) / (high - low) * 8 * _CHART_HEIGHT)) for value in values]
        lines: list[RenderableType] = [Text(title, "dim")]
        for level in reversed(range(_CHART_HEIGHT)):
            label = show.format(low + (high - low) * (level + 1) / _CHART_HEIGHT)
            bars = "".join(_BARS[min(8, max(0, height - 8 * level))] for height in heights)
            lines.append(Text.assemble((f"{label:>7} ", "dim"), (bars, "cyan"), no_wrap=True))
        marks = "".join("▲" if end.n_changes > start.n_changes else " " for start, end in spans)
        return [*lines, Text(" " * 8 + marks, "yellow")]

    def _tables(self) -> list[RenderableType]:
        if self._task == "clustering":
            return [clusters_table([c for each in self._clusters.values() for c in each], _LINES_SHOWN)]
        now, show = self._point(), percent if self._task == "classification" else figure
        origin, start = _Point(0, 0, 0, {}, 0, 0), self._recent_start()
        scores = [[PREDICTOR_NAMES[k], *(show(_score(s, now, k)) for s in (start, origin))] for k in now.sums]
        heading = "accuracy" if self._task == "classification" else "mean absolute error"
        tables = [table([heading, f"last {now.scored - start.scored:,}", "all rows"], scores)]
        if classes := _classes(self._partitions.values()):
            tables.append(table(["class", "rows", "precision", "recall"], classes))
        for each in tables:
            each.show_edge, each.width = False, _WIDTH - 4
        return [part for each in tables for part in (each, Text())]


def _added(counts: Iterable[dict[str, float]]) -> dict[str, float]:
    total: Any = Counter()
    for each in counts:
        total.update(each)
    return dict(total)


def _score(start: _Point, end: _Point, predictor: str) -> float | None:
    n_rows = end.scored - start.scored
    return (end.sums.get(predictor, 0) - start.sums.get(predictor, 0)) / n_rows if n_rows else None


def _classes(partitions: Iterable[Progress]) -> list[Sequence[str]]:
    counts = [counted for progress in partitions for counted in progress.classes]
    rows, predicted, right = (_added({counted[0]: counted[column]} for counted in counts) for column in (1, 2, 3))  # type: ignore[dict-item]
    return [
        [printable(c), f"{rows[c]:,}", *(percent(right[c] / n if n else None) for n in (predicted[c], rows[c]))]
        for c in sorted(rows, key=lambda c: -rows[c])[:_LINES_SHOWN]
    ]
