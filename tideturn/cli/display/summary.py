"""Reports as tables for the terminal."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich import box
from rich.table import Table

from tideturn.cli.display.console import out, percent, printable

_ROWS_SHOWN, _FIELDS_SHOWN = 20, 8
_GROUP_COUNTS = ("groups", "served_by_own")
BASELINE = "  always"


def figure(value: Any) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


PREDICTOR_NAMES = {
    "model": "the model",
    "majority": "always the majority",
    "last_label": "always the last label",
    "mean": "always the mean",
    "last_value": "always the last value",
}
_SCORES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "accuracy": ("accuracy", percent),
    "majority_accuracy": (f"  {PREDICTOR_NAMES['majority']}", percent),
    "last_label_accuracy": (f"  {PREDICTOR_NAMES['last_label']}", percent),
    "balanced_accuracy": ("balanced accuracy", percent),
    "kappa": ("kappa", figure),
    "log_loss": ("log-loss", figure),
    "mae": ("MAE", figure),
    "mean_mae": (f"  {PREDICTOR_NAMES['mean']}", figure),
    "last_value_mae": (f"  {PREDICTOR_NAMES['last_value']}", figure),
    "rmse": ("RMSE", figure),
    "r2": ("R²", figure),
    "sse": ("SSE", figure),
    "separation": ("separation", figure),
    "noise": ("noise", percent),
    "purity": ("purity", percent),
    "entropy": ("entropy", figure),
    "adjusted_rand": ("adjusted Rand", figure),
}


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]], *, n_left: int = 1) -> Table:
    """The first `n_left` columns hold words and the rest hold figures."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, heading in enumerate(headings):
        result.add_column(heading, justify="left" if position < n_left else "right", overflow="fold")
    for row in rows:
        result.add_row(*map(printable, row))
    return result


def describe_change(change: dict[str, Any]) -> str:
    return f"{change['kind']} at row {change['row']:,}: {explain_change(change)}"


def explain_change(change: dict[str, Any]) -> str:
    if change["kind"] == "clusters":
        text = f"cluster {change['cluster']} {change['event']}"
        text += "".join(f" {link} {change[link]}" for link in ("from", "into") if link in change)
    elif "error_before" in change:
        text = f"error {change['error_before']:.3g} -> {change['error_after']:.3g}"
    else:
        text = "inputs"
    if "class" in change:
        text += f" on class {change['class']}"
    if change.get("features"):
        text += f" ({', '.join(change['features'][:3])})"
    if "concept" in change:
        text += f", {'back to' if change['returning'] else 'new'} concept {change['concept']}"
    if change.get("where"):
        text += ", where " + ", ".join(f"{cell['field']} is {cell['value']}" for cell in change["where"][:3])
    return printable(text + (f", in group {change['group']}" if change.get("group") else ""))


def print_report(report: dict[str, Any], changes: Sequence[dict[str, Any]]) -> None:
    learner = report["learner"] + " (frozen)" * report["frozen"]
    out.print(
        f"{learner}: {report['rows']:,} rows, {report['rejected']:,} rejected, "
        f"{report['changes']:,} changes, {report['state_bytes']:,} bytes of state"
    )
    if report["task"] == "clustering":
        out.print(clusters_table(report["clusters"]))
        over = f"over a horizon of {report['horizon']:,} rows; " if report.get("horizon") else ""
        scores = ", ".join(f"{name} {text}" for name, text in named_scores(report).items())
        out.print(f"{over}on the last {report['scored_rows']:,} rows: {scores}")
    else:
        overall, recent = named_scores(report), named_scores(report | report["recent"])
        headings = ["", "all rows", f"last {report['recent']['labelled']:,}"]
        out.print(table(headings, ([name, overall[name], recent[name]] for name in overall)))
    if commonest := sorted(report.get("classes", []), key=lambda scores: -scores["rows"])[:_ROWS_SHOWN]:
        classes = [
            [c["label"], f"{c['rows']:,}", percent(c["precision"]), percent(c["recall"]), figure(c["pr_auc"])]
            for c in commonest
        ]
        out.print(table(["class", "rows", "precision", "recall", "PR AUC"], classes))
    for counts in filter(None, [{key: report[key] for key in _GROUP_COUNTS if key in report}, report.get("labels")]):
        out.print(", ".join(f"{key.replace('_', ' ')} {figure(value)}" for key, value in counts.items()))
    for change in changes:
        out.print(describe_change(change))
    if report["changes"] > len(changes):
        out.print(f"... and {report['changes'] - len(changes):,} more; --changes FILE writes them all")


def clusters_table(clusters: Sequence[dict[str, Any]], n_shown: int = _ROWS_SHOWN) -> Table:
    return table([f"{len(clusters)} clusters", "centre", "weight"], cluster_rows(clusters, n_shown), n_left=2)


def cluster_rows(clusters: Sequence[dict[str, Any]], n_shown: int = _ROWS_SHOWN) -> list[list[Any]]:
    def place(cluster: dict[str, Any]) -> str:
        names = cluster.get("dimensions", list(cluster["center"]))
        values = [f"{name}={figure(cluster['center'][name])}" for name in names[:_FIELDS_SHOWN]]
        return ", ".join(values + ["..."] * (len(names) > _FIELDS_SHOWN))

    heaviest = sorted(clusters, key=lambda cluster: -cluster["weight"])[:n_shown]
    return [[cluster.get("id", ""), place(cluster), f"{cluster['weight']:,.1f}"] for cluster in heaviest]


def print_comparison(reports: Sequence[dict[str, Any]]) -> None:
    """A row for each learner, then one for each baseline, which they share."""
    first = named_scores(reports[0])
    own = [name for name in first if not name.startswith(BASELINE)]
    rows = [[r["learner"], *map(named_scores(r).get, own), r["changes"], f"{r['state_bytes']:,}"] for r in reports]
    rows += [[name.strip(), first[name]] for name in first if name not in own]
    out.print(f"{reports[0]['rows']:,} rows, {reports[0]['rejected']:,} rejected")
    out.print(table(["learner", *own, "changes", "state bytes"], rows))


def named_scores(report: dict[str, Any]) -> dict[str, str]:
    return {name: show(report[key]) for key, (name, show) in _SCORES.items() if key in report}


def print_learners() -> None:
    from msgspec import inspect

    from tideturn.learners.registry import DEFAULT_LEARNERS, LEARNERS, learner_type

    for task, learners in LEARNERS.items():
        for name in learners:
            kind = learner_type(task, name)
            out.print(f"{name} ({task}{', the default' * (name == DEFAULT_LEARNERS[task])})", style="bold")
            out.print((kind.__doc__ or "").splitlines()[0])
            fields: Any = inspect.type_info(kind.settings_type)
            settings = [[f.name, f.default, f.type.extra_json_schema["description"]] for f in fields.fields]
            out.print(table(["setting", "default", "meaning"], settings, n_left=3))
