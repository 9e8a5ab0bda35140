"""From the options of `evaluate` and `cluster` to a printed report."""

from pathlib import Path
from typing import Any

import msgspec

from tideturn.cli.display.console import announce_compiling
from tideturn.cli.display.summary import print_comparison, print_report
from tideturn.cli.evaluate import horizon_query, open_pipelines, replay
from tideturn.cli.results import Outputs, Results
from tideturn.config import load_pipeline_config, typed_value
from tideturn.errors import ConfigError
from tideturn.formats.files import RowFile, as_sent
from tideturn.learners.registry import validated
from tideturn.pipeline.spec import Spec
from tideturn.stages.messages import Routing


def pipeline_options(
    given: dict[str, Any], settings: list[str], config: Path | None, name: str | None
) -> tuple[dict[str, Any], Routing]:
    """The config's keys, overridden by those on the command line."""
    if name and not config:
        raise ConfigError("--pipeline needs --config")
    options: dict[str, Any] = {}
    if config:
        pipeline = load_pipeline_config(config, name)
        options = pipeline.options | msgspec.structs.asdict(pipeline.routing) | {"labels": None}
        options["start_from"] = pipeline.running.start_from
    options |= {key: value for key, value in given.items() if value}
    for setting in settings:
        key, equals, value = map(str.strip, setting.partition("="))
        if not equals:
            raise ConfigError(f"--set takes KEY=VALUE, not {setting!r}")
        if key in (*Spec.__struct_fields__, *Routing.__struct_fields__):
            options[key] = as_sent(value) if key in ("default_label", "label_value") else typed_value(key, value)
        else:
            options["settings"] = options.get("settings", {}) | {key: value}
    routing = validated({key: options.pop(key) for key in Routing.__struct_fields__ if key in options}, Routing, "key")
    return options | ({"late_labels": routing.joins} if routing.joins or config else {}), routing


def replay_and_print(
    files: list[RowFile],
    options: dict[str, Any],
    routing: Routing,
    learners: list[str],
    horizon: str | None,
    load: Path | None,
    outputs: Outputs,
    as_json: bool,
) -> None:
    """`files` are the rows and, perhaps, their late labels."""
    trained = options.pop("start_from", None)
    load = load or (trained and Path(trained))
    is_staged = routing.joins or options.get("group_by")
    if len(learners) > 1 and (outputs.predictions or outputs.changes or outputs.save or load or is_staged):
        raise ConfigError("--predictions, --changes, --save, --load, late labels and groups take a single --learner")
    if options.get("group_by") and (outputs.save or load):
        raise ConfigError("a model file holds one model, so --save and --load cannot go with `group_by`")
    if horizon and options.get("task") == "regression":
        options["horizon"], horizon = horizon, None
    announce_compiling()
    pipelines = open_pipelines(options, learners, load)
    query, spec = horizon_query(pipelines[0], horizon), pipelines[0].spec
    if spec.target is None and spec.task != "clustering":
        raise ConfigError("name the column that holds the label with --target")
    time_format, declared = files[0].survey(spec, list(pipelines[0].schema.features))
    shown: dict[str, Any] = {"time_format": time_format} if time_format else {}
    if is_staged and not load:  # The stages pass rows on as JSON, which declares no types.
        shown["categorical"] = spec.categorical | (declared - spec.numeric - spec.features.keys())
    if shown:
        pipelines = open_pipelines(options | shown, learners, load)
    with Results(outputs) as results:
        if is_staged:
            from tideturn.cli.backtest import Backtest

            reports, histories = Backtest(pipelines[0], routing, results).run(*files)
        else:
            reports, histories = replay(pipelines, files[0], results, query)
    if outputs.report:
        from tideturn.cli.display.report.page import write_report

        write_report(outputs.report, files[0].name, reports, histories, results.changes)
    if as_json:
        print(msgspec.json.encode(reports[0] if len(reports) == 1 else {"learners": reports}).decode())
    elif len(reports) == 1:
        print_report(reports[0], results.first_changes)
    else:
        print_comparison(reports)
