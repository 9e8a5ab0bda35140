"""Showing a model as a person would read it."""

from pathlib import Path
from typing import Any

from rich.padding import Padding
from rich.tree import Tree

from tideturn.cli.display.console import out, printable, run_with_kafka
from tideturn.cli.display.summary import clusters_table, print_report, table
from tideturn.cli.evaluate import horizon_query
from tideturn.config import load_pipeline_config
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.groups.export import pipeline_of_group, scores_of_group
from tideturn.pipeline.state import read_model_file
from tideturn.pipeline.tasks.clustering.merging import merged_clusters

_ROWS_SHOWN = 40


def open_models(
    source: Path, name: str | None, partition: int | None, group: str | None, with_groups: bool
) -> tuple[dict[int | None, Pipeline], dict[str, Any]]:
    """A config's live models by partition, or a file's one model under None; and counts for the whole pipeline."""
    if name is None and source.suffix != ".toml":
        model = Pipeline.restore(read_model_file(source), {})
        if group is None:
            return {None: model}, {}
        return {None: pipeline_of_group(model, group)}, {"group": group, "group_scores": scores_of_group(model, group)}
    from tideturn.agents.admin.read_models import read_models

    models, counts = run_with_kafka(read_models(load_pipeline_config(source, name), partition, group, with_groups))
    return dict(models.items()), counts


def describe_models(models: dict[int | None, Pipeline], horizon: str | None) -> dict[str, Any]:
    first = next(iter(models.values()))
    query = horizon_query(first.spec, horizon)
    if None in models:
        return first.describe(**query)
    described: dict[str, Any] = {
        "partitions": [{"partition": p} | model.describe(**query) for p, model in models.items()]
    }
    if first.spec.task == "clustering":
        alone = described["partitions"][0]["clusters"]
        described["clusters"] = merged_clusters(list(models.values()), horizon) if len(models) > 1 else alone
    return described


def print_models(described: dict[str, Any], depth: int) -> None:
    for description in described.get("partitions", [described]):
        if "partition" in description:
            out.rule(f"partition {description['partition']}")
        print_report(description, [])
        for key in ("settings", "fields", "model"):
            _print(key, description[key], 0, depth)
        for warning in description["warnings"]:
            out.print(f"Warning: {printable(warning)}")
    for key in filter(described.__contains__, ("group", "group_scores", "labels", "fleets")):
        _print(key, described[key], 0, depth)
    if len(described.get("partitions", ())) > 1 and "clusters" in described:
        out.rule("all partitions")
        out.print(clusters_table(described["clusters"]))


def _print(title: str, value: Any, level: int, depth: int) -> None:
    def show(renderable: Any, indent: int = level) -> None:
        out.print(Padding.indent(renderable, 2 * indent))

    title = printable(title).replace("_", " ")
    if _is_plain(value):
        show(f"{title}: {_plain(value)}")
        return
    show(f"{title}:")
    if isinstance(value, dict) and "test" in value:
        show(_tree(value, depth), level + 1)
    elif isinstance(value, dict):
        for key, inner in value.items():
            _print(key, inner, level + 1, depth)
    else:
        rows = value[:_ROWS_SHOWN]
        if all(isinstance(row, dict) for row in rows):
            keys = dict.fromkeys(key for row in rows for key in row)
            columns = [key for key in keys if all(_is_plain(row.get(key)) for row in rows)]
            show(table(columns, ([_plain(row.get(key)) for key in columns] for row in rows), n_left=len(columns)))
            for row in rows:
                for key in (key for key in row if key not in columns):
                    owner = f" of {columns[0]} {_plain(row.get(columns[0]))}" if columns else ""
                    _print(f"{key}{owner}", row[key], level + 1, depth)
        else:
            for position, row in enumerate(rows):
                _print(str(position), row, level + 1, depth)
        if len(value) > len(rows):
            show(f"... and {len(value) - len(rows):,} more; --json has them all", level + 1)


def _is_plain(value: Any) -> bool:
    """Whether it fits on a line."""
    if isinstance(value, dict):
        return "test" not in value and not any(isinstance(inner, dict | list) for inner in value.values())
    return not isinstance(value, list) or not any(isinstance(inner, dict | list) for inner in value)


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{printable(key)}={_plain(inner)}" for key, inner in value.items()) or "-"
    if isinstance(value, list):
        return ", ".join(map(_plain, value)) or "-"
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else printable(value)


def _tree(node: dict[str, Any], depth: int) -> Tree:
    text, children = printable(node["test"]), node.get("children", [])
    if "label" in node:
        text += f" -> {printable(node['label'])} ({node['share']:.0%} of {node['rows']:,.0f})"
    tree = Tree(text + (" ..." if children and not depth else ""))
    tree.children = [_tree(child, depth - 1) for child in children] if depth else []
    return tree
