"""The report's charts, as inline SVG. Text stays text, which Matplotlib escapes."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from tideturn.backtesting.history import History, Point
from tideturn.cli.display.console import printable
from tideturn.cli.display.summary import PREDICTOR_NAMES
from tideturn.learners.clustering.base import NOISE
from tideturn.pipeline.tasks.clustering.task import Clustering

KIND_COLOURS = {"shift": "#d1495b", "drift": "#e08a00", "sampling": "#7b61c4", "clusters": "#7b61c4"}
_COLOURS = ("#1868b7", "#00a389", "#c2569c", "#8a6d1d", "#4fb3e8", "#6aa832", "#e07b53", "#58508d", "#b5b82e", "#a33")
_GREY = "#b4bac2"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tideturn",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8b939e",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
}
_POINTS_DRAWN, _NUMBERS_ACROSS = 800, 50


def as_svg(draw: Callable[..., None], *arguments: Any) -> str:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        figure, text = Figure(figsize=(10, 3.4), layout="constrained"), io.StringIO()
        axes = figure.subplots()
        draw(axes, *arguments)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower center", ncols=6)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def draw_scores(axes: Any, histories: Sequence[History], changes: Sequence[dict[str, Any]]) -> None:
    """Each learner's score in each span of rows, over the baselines'."""
    points, curves = histories[0].points, []
    for name, dashes in zip(list(points[-1].totals.sums)[1:], ("-", ":"), strict=False):
        curves.append(_curve(points, name))
        axes.plot(*curves[-1], dashes, color="#8b939e", linewidth=1, label=PREDICTOR_NAMES[name])
    for position, history in reversed(list(enumerate(histories))):
        curves.append(_curve(history.points, "model"))
        axes.plot(*curves[-1], color=_colour(position), linewidth=1.6, label=history.pipeline.spec.learner)
    if histories[0].pipeline.spec.task == "classification":
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set_ylim(max(-0.01, axes.get_ylim()[0]), min(1.01, axes.get_ylim()[1]))
    elif len(errors := np.concatenate([values for _, values in curves])):
        # The first rows' errors can dwarf all others.
        axes.set_ylim(0, min(errors.max(), 2 * np.quantile(errors, 0.95)) * 1.05 or 1)
    _along_rows(axes, points, changes)


def draw_shares(axes: Any, history: History, changes: Sequence[dict[str, Any]]) -> None:
    """Each cluster's share of the weight."""
    points, colours = history.points, _cluster_colours(history)
    bands = [[point.shares.get(cluster, 0.0) for point in points] for cluster in colours]
    rest = [sum(share for cluster, share in point.shares.items() if cluster not in colours) for point in points]
    labels = [*(f"cluster {cluster}" for cluster in colours), "others" if any(rest) else "_"]
    style = {"colors": [*colours.values(), _GREY], "step": "post", "alpha": 0.85}
    axes.stackplot([point.row for point in points], *bands, rest, labels=labels, **style)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_ylim(0, 1)
    _along_rows(axes, points, changes)


def draw_latest_rows(axes: Any, history: History, task: Clustering, fields: Sequence[int]) -> None:
    (features, placed), colours = task.placed(_POINTS_DRAWN), _cluster_colours(history)
    for cluster in np.unique(placed.ids).tolist():
        rows = features[placed.ids == cluster][:, fields]
        label = "noise" if cluster == NOISE else f"cluster {cluster}" if cluster in colours else "_"
        axes.plot(*rows.T, ".", color=colours.get(cluster, _GREY), markersize=4, alpha=0.7, label=label)
    axes.set_xlabel(printable(task.schema.features[fields[0]])[:60])
    axes.set_ylabel(printable(task.schema.features[fields[1]])[:40])


def telling_fields(task: Clustering) -> list[int]:
    """The two numeric fields that tell the latest rows' clusters apart best, or fewer if there are not two."""
    features, placed = task.placed(_POINTS_DRAWN)
    groups, merits = np.unique(placed.ids, return_inverse=True)[1], {}
    for field, column in enumerate(features.T):
        known = column == column
        if not task.shape.n_values[field] and known.any() and (spread := column[known].std()):
            sums = np.bincount(groups[known], (column[known] - column[known].mean()) / spread)
            merits[field] = (sums**2 / np.maximum(np.bincount(groups[known]), 1)).sum()
    return sorted(sorted(merits, key=lambda field: -merits[field])[:2])


def _colour(position: int) -> str:
    return _COLOURS[position % len(_COLOURS)]


def _cluster_colours(history: History) -> dict[int, str]:
    """For the clusters that are there at the end, and then those that weighed most."""
    weights: Any = Counter()
    for point in history.points:
        weights.update(point.shares)
    ranked = sorted(weights, key=lambda cluster: (cluster not in history.points[-1].shares, -weights[cluster]))
    return dict(zip(sorted(ranked[: len(_COLOURS)]), _COLOURS, strict=False))


def _curve(points: Sequence[Point], predictor: str) -> tuple[Any, Any]:
    rows, scored, sums = np.array([(p.row, p.totals.scored, p.totals.sums.get(predictor, 0)) for p in points], float).T
    known = np.diff(scored) > 0
    return ((rows[1:] + rows[:-1]) / 2)[known], np.diff(sums)[known] / np.diff(scored)[known]


def _along_rows(axes: Any, points: Sequence[Point], changes: Sequence[dict[str, Any]]) -> None:
    first, last = points[0].row, points[-1].row
    axes.set_xlim(first, last)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("row")
    numbered_at = -np.inf
    for number, change in enumerate(changes, 1):
        row, colour = change["row"], KIND_COLOURS[change["kind"]]
        axes.axvline(row, color=colour, linewidth=0.9, alpha=0.7, zorder=1.5)
        if row - numbered_at > (last - first) / _NUMBERS_ACROSS:
            style = {"color": colour, "ha": "center", "fontweight": "bold"}
            axes.text(row, 1.02, str(number), transform=axes.get_xaxis_transform(), **style)
            numbered_at = row
