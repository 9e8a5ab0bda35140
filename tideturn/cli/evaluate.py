"""From the options of `evaluate` and `cluster` to a printed report."""

from pathlib import Path
from typing import Any

import msgspec

from tideturn.backtesting.runner import Backtest
from tideturn.cli.display.console import announce_compiling
from tideturn.cli.display.summary import print_comparison, print_report
from tideturn.cli.results import Outputs, Results
from tideturn.config import load_pipeline_config, typed_value
from tideturn.errors import ConfigError
from tideturn.formats.files import RowFile, as_sent
from tideturn.learners.registry import validated
from tideturn.pipeline.input.times import seconds_in
from tideturn.pipeline.spec import Spec
from tideturn.pipeline.state import read_model_file
from tideturn.stages.messages import Routing, check_routing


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
    keys = {key: options.pop(key) for key in Routing.__struct_fields__ if key in options}
    routing = validated(keys, Routing, "key")
    check_routing(routing, () if config else keys)
    return options, routing


def evaluate_and_print(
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
    start_from = options.pop("start_from", None)
    load = load or (start_from and Path(start_from))
    if len(learners) > 1 and (outputs.predictions or outputs.changes or outputs.save or load):
        raise ConfigError("--predictions, --changes, --save and --load take a single --learner")
    trained = read_model_file(load) if load else None
    task = options.get("task") or (trained.metadata["spec"]["task"] if trained else Spec().task)
    if horizon and task != "clustering":
        options["horizon"], horizon = horizon, None
    announce_compiling()
    with Backtest(files[0], options, routing, learners, trained) as backtest, Results(outputs) as results:
        pipeline = backtest.pipelines[0]
        query = horizon_query(pipeline.spec, horizon)
        for output in backtest.run(files[1] if files[1:] else None, bool(outputs.report)):
            if isinstance(output, list):
                results.add_rejections("Label", output, 0)
            else:
                results.add_rejections("Row", output.rejected, backtest.first_row)
                results.add_changes([change.message for change in output.changes])
                if outputs.predictions:
                    results.add_predictions(output.messages(pipeline.spec.id))
        reports = backtest.reports(**query)
        results.finish(pipeline, backtest.warnings())
    if outputs.report:
        from tideturn.cli.display.report.page import write_report

        write_report(outputs.report, files[0].name, reports, backtest.histories, results.changes)
    if as_json:
        print(msgspec.json.encode(reports[0] if len(reports) == 1 else {"learners": reports}).decode())
    elif len(reports) == 1:
        print_report(reports[0], results.first_changes)
    else:
        print_comparison(reports)


def horizon_query(spec: Spec, horizon: str | None) -> dict[str, Any]:
    """The arguments for `Pipeline.report`, checked before any work is done."""
    if horizon is None:
        return {}
    if spec.learner != "clustream":
        raise ConfigError(f"only clustream can answer for a horizon, and this is {spec.learner}")
    if not horizon.isdigit() and seconds_in(horizon) and not spec.time:
        raise ConfigError("a horizon can be a duration only if the pipeline has a time field (--time)")
    return {"horizon": horizon}
