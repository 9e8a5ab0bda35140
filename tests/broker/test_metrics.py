import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.broker.site import wait_for
from tests.kit import Driver, command, messy_stream
from tideturn.devkafka.broker import HOST, free_port
from tideturn.pipeline.tasks.class_metrics import MAX_CLASSES_SHOWN


def fetch(port, path):
    try:
        with urllib.request.urlopen(f"http://{HOST}:{port}{path}", timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


def samples(port, name):
    families = text_string_to_metric_families(fetch(port, "/metrics")[1])
    return [sample for family in families for sample in family.samples if sample.name == f"tideturn_{name}"]


def total(port, name):
    return sum(sample.value for sample in samples(port, name))


def test_a_replay_counts_nothing_twice_and_is_not_shown(site):
    site.create_input()
    site.add_pipeline(site.name, checkpoint_interval=3600)
    records, port = messy_stream(1, 6000), free_port()
    expected = Driver(learner="vfdt").send(records)
    assert expected.changes and expected.rejected
    site.send(records[:5000])
    first = site.start(options=["--metrics-port", port])
    wait_for(lambda: total(port, "rows_total") == 5000)
    first.crash()
    site.start(options=["--metrics-port", port])
    assert wait_for(lambda: total(port, "rows_total")) == 5000
    wait_for(lambda: fetch(port, "/readyz") == (200, "ok\n"))
    site.send(records[5000:])
    wait_for(lambda: total(port, "rows_total") == 6000)
    report = expected.pipeline.report()
    assert total(port, "changes_total") == len(expected.changes)
    assert total(port, "correct_rows_total") == pytest.approx(report["accuracy"] * report["labelled"])
    rejected = {sample.labels["reason"]: sample.value for sample in samples(port, "rejected_rows_total")}
    assert {reason: count for reason, count in rejected.items() if count} == report["rejected_by_reason"]
    assert total(port, "latency_seconds_count") == 1000


def test_a_moved_partition_leaves_no_series_and_values_make_few(site):
    site.create_input(2)
    hostile = 'a"b\\c\n{x} ' + "long" * 100
    for partition in (0, 1):
        site.send([{f"f{n}": n, "label": f"{n % 200} {hostile}"} for n in range(600)], partition)
    ports = [free_port()]
    site.start("a", options=["--metrics-port", ports[0]])
    wait_for(lambda: total(ports[0], "rows_total") == 1200)
    assert len(samples(ports[0], "class_rows_total")) == 2 * (MAX_CLASSES_SHOWN + 1)
    assert total(ports[0], "class_rows_total") == 1200 and len(fetch(ports[0], "/metrics")[1].splitlines()) < 1600
    ports.append(free_port())
    site.start("b", options=["--metrics-port", ports[1]])
    wait_for(lambda: [total(port, "rows_total") for port in ports] == [600, 600])
    for port in ports:
        families = text_string_to_metric_families(fetch(port, "/metrics")[1])
        assert len({sample.labels.get("partition") for family in families for sample in family.samples} - {None}) == 1


def test_health_shows_a_pipeline_that_has_stopped(site):
    site.create_input()
    site.add_pipeline(f"{site.name}-b", start_from=str(site.folder / "no such model"))
    port = free_port()
    site.start(options=["--metrics-port", port])
    assert wait_for(lambda: fetch(port, "/readyz")[0]) == 503
    wait_for(lambda: fetch(port, "/healthz") == (503, f"{site.name}-b has stopped; the log says why\n"))


def test_health_shows_an_agent_that_is_stuck(site):
    site.create_input()
    port = free_port()
    site.start(fault=["stuck agent", 1, "SIGKILL"], options=["--metrics-port", port])
    wait_for(lambda: fetch(port, "/readyz")[0] == fetch(port, "/healthz")[0] == 200)
    site.send([{"x": 1, "label": 1}])
    wait_for(lambda: "has taken no input" in fetch(port, "/healthz")[1])
    assert total(port, "lag_records") == 1 and total(port, "healthy") == 0


def test_watch_shows_a_running_pipeline_and_its_classes_as_text(site):
    site.create_input()
    assert "has a worker run" in command("watch", site.config, "--seconds", 0).err
    site.send([{"x": n % 2, "label": ["[bold]", "<script>\x1b[2J"][n % 2]} for n in range(500)])
    site.start()
    site.wait_until_caught_up()
    shown = command("watch", site.config, "--seconds", 1)
    assert shown.status == 0 and "500 rows" in shown.out and "[bold]" in shown.out and r"<script>\x1b[2J" in shown.out
