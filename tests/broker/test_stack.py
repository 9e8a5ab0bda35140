"""The compose file's own commands and config files, on a real Kafka and a real Prometheus, with no Docker."""

import collections
import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml
from sklearn.metrics import average_precision_score, cohen_kappa_score

from tests.broker.site import Site, wait_for
from tests.stack.tools import COMPOSE, DASHBOARDS, mounted, program, run
from tideturn.devkafka.broker import HOST, free_port
from tideturn.devkafka.children import tethered

# Each worker has a loopback address of its own, as it has a container of its own, so that the port can be the same.
WORKERS = ("127.0.7.1", "127.0.7.2")
LATE = {"INPUT": "orders", "TARGET": "label", "LEARNER": "vfdt", "ID": "id", "LABEL_WAIT": "1h"}


class Stack(contextlib.ExitStack):
    def __init__(self, site):
        super().__init__()
        self.site, self.folder, self.port = site, site.folder, free_port()
        for inside, source in mounted("worker").items():
            shutil.copy(source, self.folder / Path(inside).name)

    def start(self, service, log, **environment):
        described = COMPOSE["services"][service]
        environment = os.environ | described["environment"] | {"TIDETURN_BROKER": self.site.broker} | environment
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        with contextlib.chdir(self.folder):
            return self.enter_context(tethered(described["command"], self.folder / log, environment))

    def start_prometheus(self):
        folder = shutil.copytree(mounted("prometheus")["/etc/prometheus"], self.folder / "prometheus")
        config = yaml.safe_load((folder / "prometheus.yml").read_text())
        (job,) = config["scrape_configs"]
        (found,) = job.pop("dns_sd_configs")  # Only Compose can answer for that name.
        assert found["names"] == ["worker"]
        self.targets = [f"{host}:{found['port']}" for host in WORKERS]
        job |= {"static_configs": [{"targets": self.targets}], "scrape_interval": "1s"}
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        options = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
        command = [program("prometheus"), *options, f"--web.listen-address={HOST}:{self.port}"]
        self.enter_context(tethered(command, self.folder / "prometheus.log"))

    def query(self, text, pipeline=".*"):
        """The finite values, by their labels."""
        for name, value in {
            "$pipeline": pipeline,
            "$partition": ".*",
            "$__rate_interval": "1h",
            "$__interval": "1s",
        }.items():
            text = text.replace(name, value)
        answer = json.loads(get(f"{HOST}:{self.port}/api/v1/query?{urllib.parse.urlencode({'query': text})}") or "{}")
        results = answer.get("data", {}).get("result", ())
        values = {tuple(sorted(result["metric"].values())): float(result["value"][1]) for result in results}
        return {labels: value for labels, value in values.items() if math.isfinite(value)}


def get(address):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}", timeout=30) as response:
        return response.read().decode()


def panel_query(title):
    return next(panel for panel in DASHBOARDS["accuracy"]["panels"] if panel["title"] == title)["targets"][0]["expr"]


def every_query():
    for board in DASHBOARDS.values():
        yield from (target["expr"] for panel in board["panels"] for target in panel.get("targets", ()))
        yield from (annotation["expr"] for annotation in board["annotations"]["list"])
        for variable in board["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            yield f"count by ({label}) ({series})"


@pytest.fixture
def stack(broker, tmp_path):
    with contextlib.closing(Site(broker, tmp_path)) as site, Stack(site) as stack:
        yield stack
        for log in tmp_path.glob("*.log"):
            print(log.name, log.read_text()[-3000:])


@pytest.mark.timeout(900)
def test_every_panel_has_data_and_promql_agrees_with_the_predictions(stack):
    site = stack.site
    stack.start_prometheus()
    assert stack.start("topics", "topics.log").wait() == 0
    site.create_input(1, "orders")
    late = {f"TIDETURN_PIPELINES__LATE__{key}": value for key, value in LATE.items()}
    workers = [stack.start("worker", f"{host}.log", TIDETURN_METRICS_HOST=host, **late) for host in WORKERS]
    wait_for(lambda: all(get(f"{target}/readyz") for target in stack.targets), 600)
    wait_for(lambda: len(stack.query("count by (instance) (tideturn_rows_total{pipeline='shapes'})")) == 2)

    feeder = stack.start("feeder", "feeder.log")
    orders = [{"id": n, "x": n % 7} for n in range(100)] + [{"id": n, "label": n % 2} for n in range(50)]
    # A rate sees a rise only if the counter was sampled before it, at one of the query's steps of 5 s.
    wait_for(lambda: stack.query("tideturn_rejected_rows_total{pipeline='late', stage='model'} offset 6s"))
    site.send([*orders, b"{broken"], topic="orders")
    missing = set(every_query())

    def all_answered():
        missing.difference_update([query for query in missing if stack.query(query)])
        return not missing

    try:
        wait_for(all_answered, 200)
    finally:
        print(*missing, sep="\n")
    feeder.stdin.close()
    feeder.wait()
    for target in stack.targets:
        run("promtool", "check", "metrics", input=get(f"{target}/metrics"))

    truths = {(p, m.offset()): json.loads(m.value())["label"] for p in (0, 1) for m in site.read("shapes", p)}
    rows = 'sum(tideturn_scored_rows_total{pipeline="shapes"})'
    wait_for(lambda: stack.query(rows) == {(): len(truths)})
    said = [message for p in (0, 1) for message in site.values("shapes.predictions", p)]
    labels = [truths[message["partition"], message["offset"]] for message in said]
    predictions = [-1 if message["prediction"] is None else message["prediction"] for message in said]
    accuracy = sum(map(int.__eq__, labels, predictions)) / len(truths)
    exact = f'sum(tideturn_correct_rows_total{{pipeline="shapes"}}) / {rows}'
    assert stack.query(exact) == {(): pytest.approx(accuracy, rel=1e-12)}
    # A rate misses the rows before a series' first sample, and extrapolates.
    chances = [message["probabilities"].get("1", 0) for message in said]
    expected = {
        "Accuracy": {("shapes",): pytest.approx(accuracy, abs=0.002)},
        "Kappa": {("shapes",): pytest.approx(cohen_kappa_score(labels, predictions), abs=0.01)},
    }
    assert {title: stack.query(panel_query(title), "shapes") for title in expected} == expected
    curve = stack.query(panel_query("Area under the precision-recall curve"), "shapes")
    assert curve["1", "shapes"] == pytest.approx(average_precision_score(labels, chances), abs=0.03)
    kinds = collections.Counter(event["kind"] for p in (0, 1) for event in site.values("shapes.changes", p))
    assert stack.query('sum by (kind) (tideturn_changes_total{pipeline="shapes"} > 0)') == {
        (kind,): count for kind, count in kinds.items()
    }

    # The survivor takes over with the same totals, and the dead worker's series go.
    workers[0].kill()
    wait_for(lambda: stack.query("count by (instance) (tideturn_rows_total)") == {(stack.targets[1],): 7})
    assert stack.query(rows) == {(): len(truths)} and stack.query(exact) == {(): pytest.approx(accuracy, rel=1e-12)}
    check = COMPOSE["services"]["worker"]["healthcheck"]["test"]
    for host, status in zip(WORKERS, (1, 0), strict=True):
        command = [sys.executable, check[2], check[3].replace(HOST, host)]
        assert subprocess.run(command, capture_output=True).returncode == status
    lines = [json.loads(line) for line in (stack.folder / f"{WORKERS[1]}.log").read_text().splitlines()]
    assert {"shapes", "points", "x2", "late"} <= {line.get("pipeline") for line in lines}
