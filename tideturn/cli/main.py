"""The commands and their options. Each imports what it needs, so that `--help` answers at once."""

import atexit
import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tideturn.errors import ConfigError, TideturnError, unknown_name

app = typer.Typer(
    help="Online learning on Apache Kafka.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

File = Annotated[
    Path, Argument(help="CSV, ARFF, JSON Lines, Parquet or a workbook, perhaps compressed; - is standard input")
]
ConfigFile = Annotated[Path, Argument(help="The TOML config")]
Encoding = Annotated[str | None, Option(help="The file's encoding, if not UTF-8")]
Decimal = Annotated[str | None, Option(help="The file's decimal mark, if its numbers leave that open")]
Horizon = Annotated[
    str | None,
    Option(help="Rows, or a duration such as 6h. For a forecast: how far ahead. For clustream: how far back"),
]


@app.command()
def demo(
    broker: Annotated[str | None, Option(help="Use this Kafka instead of starting one")] = None,
    rows: Annotated[int, Option(min=100, max=10**8)] = 60_000,
    rate: Annotated[float, Option(min=1, help="Rows a second")] = 4000,
) -> None:
    """Run Kafka, a worker and a drifting stream, and watch it learn."""
    from tideturn.cli.demo import run_demo
    from tideturn.config import load_broker

    run_demo(load_broker(None, broker) if broker else None, rows, rate)


@app.command()
def broker(
    port: Annotated[int, Option(min=1, max=65535)] = 9092,
    folder: Annotated[Path, Option("--dir", help="Where topics are kept")] = Path("tideturn-data/kafka"),
) -> None:
    """Run a single-node Apache Kafka on loopback until interrupted."""
    from tideturn.devkafka.broker import HOST, KAFKA_VERSION, local_broker
    from tideturn.devkafka.children import last_lines

    try:
        with local_broker(port, folder) as kafka:
            print(f"Apache Kafka {KAFKA_VERSION} is ready at {HOST}:{port}. Ctrl-C stops it.", flush=True)
            kafka.wait()
    except KeyboardInterrupt:
        return
    raise TideturnError(f"Kafka has stopped. The end of its log:\n{last_lines(folder / 'kafka.log')}")


@app.command()
def worker(
    config: ConfigFile,
    data_dir: Annotated[Path, Option(help="Local copies of the models")] = Path("tideturn-data/worker"),
    metrics_port: Annotated[
        int | None, Option(min=1, max=65535, envvar="TIDETURN_METRICS_PORT", help="Serve /metrics, /healthz, /readyz")
    ] = None,
    metrics_host: Annotated[str, Option(envvar="TIDETURN_METRICS_HOST", help="Where to serve them")] = "127.0.0.1",
    json_logs: Annotated[bool, Option("--json-logs", help="Log a JSON object on each line")] = False,
    stages: Annotated[
        list[str] | None, Option("--stage", help="Run only this stage: router, labels, joiner or model. Repeatable")
    ] = None,
    verbose: Annotated[bool, Option("--verbose", help="Log what Faust and aiokafka say too")] = False,
) -> None:
    """Run the config's pipelines. Start more workers to scale."""
    import logging

    from tideturn.cli.display.console import announce_compiling, run_with_kafka
    from tideturn.cli.logs import start_logging
    from tideturn.config import load_config

    log = logging.getLogger("tideturn")
    start_logging(verbose=verbose, as_json=json_logs)
    try:
        pipelines = load_config(config)
        roles = {role for pipeline in pipelines.values() for role in pipeline.topology.stages}
        for stage in set(stages or ()) - roles:
            raise unknown_name("stage", stage, sorted(roles))

        from tideturn.agents.worker import run_worker

        announce_compiling(log.info)
        endpoint = (metrics_host, metrics_port) if metrics_port else None
        run_with_kafka(run_worker(pipelines.values(), data_dir, endpoint, stages or ()))
    except Exception as error:
        if not json_logs:
            raise
        is_ours = isinstance(error, TideturnError | OSError)
        log.critical("%s", error, exc_info=not is_ours)
        raise typer.Exit(getattr(error, "exit_status", 2) if is_ours else 1) from None


@app.command("compile")
def compile_learners(config: Annotated[Path | None, Argument(help="Only this config's learners")] = None) -> None:
    """Compile the learners now, as when building an image, so that no later run waits for it."""
    from tideturn.config import load_config
    from tideturn.learners.registry import LEARNERS
    from tideturn.pipeline.spec import resolve
    from tideturn.stages.warm_up import warm_up

    every = (resolve({"task": task, "learner": name}) for task, names in LEARNERS.items() for name in names)
    for spec in [pipeline.spec for pipeline in load_config(config).values()] if config else every:
        print(f"{spec.learner} ({spec.task})", flush=True)
        warm_up(spec)


@app.command()
def watch(
    config: ConfigFile,
    pipeline: Annotated[str | None, Argument(help="Which pipeline of the config")] = None,
    seconds: Annotated[float | None, Option(min=0, help="End after this long; by default, at Ctrl-C")] = None,
) -> None:
    """Follow a running pipeline's scores and changes live."""
    from tideturn.cli.watch import run_watch
    from tideturn.config import load_pipeline_config

    run_watch(load_pipeline_config(config, pipeline), seconds)


@app.command()
def feed(
    file: File,
    topic: Annotated[str, Option()],
    broker: Annotated[str | None, Option(help="By default the config's, or else 127.0.0.1:9092")] = None,
    config: Annotated[Path | None, Option(help="Take the broker and [security] from a worker's config")] = None,
    rate: Annotated[float | None, Option(min=0.001, help="Rows a second; by default, flat out")] = None,
    partitions: Annotated[int, Option(min=1, help="For a topic that does not exist yet")] = 1,
    encoding: Encoding = None,
    decimal: Decimal = None,
) -> None:
    """Send a file's rows to a topic, one JSON message each."""
    from tideturn.cli.display.console import run_with_kafka
    from tideturn.cli.feed import feed
    from tideturn.cli.reading import open_rows
    from tideturn.config import load_broker

    sent = run_with_kafka(
        feed(open_rows(file, encoding, decimal).messages(), load_broker(config, broker), topic, partitions, rate)
    )
    print(f"Sent {sent:,} row{'s' * (sent != 1)} to {topic}.")


@app.command("cluster", help="Replay a file through a clustering pipeline. A target only scores.")
@app.command(help="Replay a file through the pipeline that a worker runs, with no broker.")
def evaluate(
    context: typer.Context,
    file: File,
    target: Annotated[str | None, Option(help="The column that holds the label")] = None,
    learners: Annotated[list[str] | None, Option("--learner", help="Repeat to compare several")] = None,
    task: Annotated[str | None, Option(help="classification, regression or clustering")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A learner setting or pipeline key")
    ] = None,
    ignore: Annotated[list[str] | None, Option(help="A column that is no feature")] = None,
    categorical: Annotated[list[str] | None, Option(help="A column of numbers that are really names")] = None,
    numeric: Annotated[list[str] | None, Option(help="A column of numbers, whatever it begins with")] = None,
    id_column: Annotated[str | None, Option("--id", help="A column to copy into the predictions")] = None,
    time: Annotated[str | None, Option(help="The column that holds each row's time")] = None,
    labels: Annotated[Path | None, Option(help="A file of late labels, in order of time")] = None,
    label_delay: Annotated[int, Option(min=0, help="Learn each label this many rows late")] = 0,
    horizon: Horizon = None,
    config: Annotated[Path | None, Option(help="Take the options above from a worker's config")] = None,
    pipeline: Annotated[str | None, Option(help="Which pipeline of the config")] = None,
    predictions: Annotated[Path | None, Option(help="Write the predictions here, as JSON Lines")] = None,
    changes: Annotated[Path | None, Option(help="Write the change events here, as JSON Lines")] = None,
    save: Annotated[Path | None, Option(help="Write the model here")] = None,
    report: Annotated[Path | None, Option(help="Write a report here, as one HTML file")] = None,
    load: Annotated[Path | None, Option(help="Go on from this model")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON")] = False,
    encoding: Encoding = None,
    decimal: Decimal = None,
) -> None:
    from tideturn.cli.evaluate import evaluate_and_print, pipeline_options
    from tideturn.cli.reading import open_rows
    from tideturn.cli.results import Outputs

    given: dict[str, object] = {
        "target": target,
        "task": task,
        "ignore": ignore,
        "categorical": categorical,
        "numeric": numeric,
    }
    given |= {"id": id_column, "time": time, "labels": labels and "file", "decimal": decimal}
    options, routing = pipeline_options(given | {"label_delay": label_delay}, settings or [], config, pipeline)
    if context.info_name == "cluster" and options.setdefault("task", "clustering") != "clustering":
        raise ConfigError(f"the task is {options['task']}, so use `tideturn evaluate`")
    outputs = Outputs(predictions, changes, save, report)
    outputs.check([file, labels, config], load)
    files = [open_rows(path, encoding, decimal) for path in (file, labels) if path]
    evaluate_and_print(files, options, routing, learners or [], horizon, load, outputs, as_json)


@app.command()
def generate(
    name: Annotated[str, Argument(help="stagger, sea, hyperplane, blobs, rings or subspaces")],
    rows: Annotated[int, Option(min=1)],
    seed: Annotated[int, Option(min=0)] = 1,
    noise: Annotated[float | None, Option(min=0, max=1, help="The share of flipped labels, or of stray points")] = None,
    period: Annotated[int | None, Option(min=1, help="Rows per concept")] = None,
    schedule: Annotated[list[int] | None, Option("--concept", help="Repeat to set the order of concepts")] = None,
    features: Annotated[int | None, Option(min=1, max=2000, help="For hyperplane, blobs and subspaces")] = None,
    drifting: Annotated[int, Option(min=0, help="How many of its weights move")] = 4,
    step: Annotated[float, Option(help="How far they move in a period")] = 0.001,
    with_concept: Annotated[bool, Option("--with-concept", help="Add the true concept as a column")] = False,
) -> None:
    """Write a benchmark stream to standard output, as CSV."""
    import pyarrow as pa
    import pyarrow.csv

    from tideturn.generators import Stream

    stream = Stream(name.lower(), seed, noise, period, schedule, features, drifting, step)
    for position, columns in enumerate(stream.chunks(rows)):
        if not with_concept:
            del columns["concept"]
        if position == 0:
            sys.stdout.buffer.write(f"{','.join(columns)}\n".encode())
        style = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        pyarrow.csv.write_csv(pa.table(columns), sys.stdout.buffer, style)


@app.command()
def inspect(
    source: Annotated[Path, Argument(metavar="CONFIG|MODEL", help="A worker's config, or a saved model")],
    pipeline: Annotated[str | None, Argument(help="Which pipeline of the config")] = None,
    partition: Annotated[int | None, Option(min=0, help="Only this partition's model")] = None,
    horizon: Horizon = None,
    group: Annotated[str | None, Option(help="With group_by: this group's model, not the shared one")] = None,
    depth: Annotated[int, Option(min=0, help="Levels of a tree to show")] = 4,
    save: Annotated[Path | None, Option(help="Write the live model here, for tideturn.load")] = None,
    as_json: Annotated[bool, Option("--json", help="Print all of it as JSON")] = False,
) -> None:
    """Show a live or saved model: its scores, its fields and what it has learned."""
    import msgspec

    from tideturn.cli.inspecting import describe_models, open_models, print_models
    from tideturn.pipeline.state import write_model_file

    models, extras = open_models(source, pipeline, partition, group, bool(save))
    if save:
        if len(models) > 1:
            raise ConfigError("each partition has its own model: choose one with --partition")
        write_model_file(next(iter(models.values())).whole_state(), save)
    described = describe_models(models, horizon) | extras
    if as_json:
        print(msgspec.json.encode(described).decode())
    else:
        print_models(described, depth)


@app.command()
def reset(
    config: ConfigFile,
    pipeline: str,
    keep_position: Annotated[bool, Option("--keep-position", help="Do not read the input again")] = False,
    keep_model: Annotated[bool, Option("--keep-model", help="Only pass over input that has been lost")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask")] = False,
) -> None:
    """Discard a pipeline's models and start again from the earliest input."""
    from tideturn.agents.admin.commands import reset_pipeline
    from tideturn.cli.display.console import run_with_kafka
    from tideturn.config import load_pipeline_config

    chosen = load_pipeline_config(config, pipeline)
    rewind = not (keep_position or keep_model)
    model = "its last checkpoint" if keep_model else "a new model"
    plan = f"{model}, " + ("and predicts its whole input again" if rewind else "at the first record not yet predicted")
    if not yes and sys.stdin.isatty():
        typer.confirm(f"{pipeline} then starts from {plan}. Go on?", abort=True)
    n_partitions = run_with_kafka(reset_pipeline(chosen, keep_model=keep_model, rewind=rewind))
    print(f"Reset {n_partitions} partition(s). {pipeline} starts from {plan}.")


@app.command("unfreeze", help="Let a frozen pipeline learn again.")
@app.command(help="Stop a pipeline's learning. It goes on predicting and being scored.")
def freeze(context: typer.Context, config: ConfigFile, pipeline: str) -> None:
    from tideturn.agents.admin.commands import set_frozen
    from tideturn.cli.display.console import run_with_kafka
    from tideturn.config import load_pipeline_config

    frozen = context.info_name == "freeze"
    run_with_kafka(set_frozen(load_pipeline_config(config, pipeline), frozen))
    print(f"{pipeline} {'learns nothing' if frozen else 'learns again'} from its next record on.")


@app.command()
def rollback(
    config: ConfigFile,
    pipeline: str,
    before: Annotated[str, Option(help="Go to the latest kept checkpoint before this time, or this long ago")],
) -> None:
    """Take a pipeline's learners back to an earlier checkpoint. The output is not rewound."""
    from tideturn.agents.admin.commands import roll_back
    from tideturn.cli.display.console import run_with_kafka
    from tideturn.config import load_pipeline_config

    for line in run_with_kafka(roll_back(load_pipeline_config(config, pipeline), before)):
        print(line)


@app.command()
def learners() -> None:
    """List the learners and their settings."""
    from tideturn.cli.display.summary import print_learners

    print_learners()


def main() -> None:
    # Idle BLAS threads spin, and results must not depend on how many there are.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and rows make many containers and few cycles. By default the collector would take a fifth of the time.
    gc.set_threshold(100_000, 10, 10)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that clean-up runs.
    try:
        app(prog_name="tideturn")
    except (TideturnError, OSError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        print(f"Error: {cause}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 2))
