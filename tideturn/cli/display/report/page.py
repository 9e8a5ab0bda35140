"""From a replay's reports and histories to one page, which needs no network and runs no script."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tideturn.backtesting.history import History, Thinned
from tideturn.cli.display.console import percent, printable
from tideturn.cli.display.report import charts
from tideturn.cli.display.summary import BASELINE, cluster_rows, explain_change, figure, named_scores
from tideturn.pipeline.tasks.classification import Classification
from tideturn.pipeline.tasks.clustering.task import Clustering

_CLASSES_SHOWN = 12


def write_report(
    path: Path,
    source: str,
    reports: Sequence[dict[str, Any]],
    histories: Sequence[History],
    changes: Thinned[dict[str, Any]],
) -> None:
    """All but the scores and their chart is of the first learner."""
    report, history, task = reports[0], histories[0], histories[0].pipeline.task
    scores = [named_scores(each) for each in reports]
    page: dict[str, Any] = {
        "source": source,
        "report": report,
        "learners": list(zip(reports, scores, strict=True)),
        "score_names": [name for name in scores[0] if not name.startswith(BASELINE)],
        "baselines": {name.strip(): text for name, text in scores[0].items() if name.startswith(BASELINE)},
        "changes": [change | {"explanation": explain_change(change)} for change in changes.items],
        "stride": changes.stride,
        "colours": charts.KIND_COLOURS,
        "span": history.points[1].row - history.points[0].row,
    }
    if isinstance(task, Clustering):
        page["shares_chart"] = charts.as_svg(charts.draw_shares, history, changes.items)
        page["clusters"] = cluster_rows(report["clusters"])
        if len(fields := charts.telling_fields(task)) == 2:
            page["rows_chart"] = charts.as_svg(charts.draw_latest_rows, history, task, fields)
    else:
        page["scores_chart"] = charts.as_svg(charts.draw_scores, histories, changes.items)
    if isinstance(task, Classification):
        page["confusion"] = _confusion(task, report["classes"])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": percent, "figure": figure, "count": "{:,}".format, "text": printable}
    path.write_text(environment.get_template("page.html").render(page), encoding="utf-8", errors="replace")


def _confusion(task: Classification, classes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The commonest classes, each with its counts under those, and then under any other answer or none."""
    counts = task.scores.confusion
    shown = np.argsort(-counts[:, 0], kind="stable")[:_CLASSES_SHOWN]
    cells = counts[shown][:, 1 + shown]
    cells = np.column_stack([cells, counts[shown, 0] - cells.sum(axis=1)])
    return [classes[c] | {"cells": row} for c, row in zip(shown, cells.tolist(), strict=True)]
