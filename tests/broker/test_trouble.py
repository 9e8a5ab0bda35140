"""Trouble in one pipeline shows, with its cause, and a second pipeline in the same worker goes on."""

import asyncio
import contextlib
import http.server
import signal
import threading

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import ConfigResource

from tests.broker.site import wait_for
from tests.broker.test_metrics import fetch, samples
from tests.kit import command, encoded, messy_stream
from tideturn.agents.kafka.admin import ensure_topics
from tideturn.agents.kafka.clients import open_admin
from tideturn.devkafka.broker import free_port
from tideturn.security import Broker

RECORDS = [record for record in messy_stream(8, 5000) if isinstance(record, dict) and record.get("x") != "oops"]


class Pair:
    """The site's pipeline, and a bystander on a topic of its own."""

    def __init__(self, site):
        self.site, self.other, self.port, self._n_sent = site, f"{site.name}-b", free_port(), 0
        site.create_input(1, self.other)
        site.add_pipeline(self.other, input=self.other)

    def start(self, **options):
        self.worker = self.site.start(options=["--metrics-port", self.port], **options)
        return self.worker

    def start_and_learn(self, **options):
        self.site.send(RECORDS[:1000])
        self.start(**options)
        self.site.wait_until_caught_up()

    def assert_shown(self, cause):
        self.worker.wait_for_log(cause)
        wait_for(lambda: fetch(self.port, "/healthz")[0] == 503)
        self.assert_other_goes_on()
        healthy = {(each.labels["pipeline"], each.value) for each in samples(self.port, "healthy")}
        assert {(self.site.name, 0), (self.other, 1)} <= healthy and (self.other, 0) not in healthy
        assert "Traceback" not in self.worker.log

    def assert_other_goes_on(self):
        self.site.send(RECORDS[:10], topic=self.other)
        self._n_sent += 10
        wait_for(lambda: len(self.site.read(f"{self.other}.predictions")) == self._n_sent)


@pytest.fixture
def pair(site):
    return Pair(site)


def delete(site, topic):
    site.admin.delete_topics([topic])[topic].result()
    wait_for(lambda: topic not in site.admin.list_topics().topics)


@pytest.mark.parametrize("worker_is", ["stopped", "paused", "running"])
def test_an_input_that_is_made_again_stops_the_pipeline_until_that_is_accepted(site, pair, worker_is):
    site.create_input()
    pair.start_and_learn()
    if worker_is != "running":
        pair.worker.stop() if worker_is == "stopped" else pair.worker.send_signal(signal.SIGSTOP)
    site.admin.delete_topics([site.name])[site.name].result()
    with contextlib.suppress(KafkaException):  # The broker may have made it anew for a client that asked.
        site.create_input()
    site.producer = type(site.producer)(site.client)
    site.send(RECORDS[1000:4000])
    if worker_is != "running":
        pair.start() if worker_is == "stopped" else pair.worker.send_signal(signal.SIGCONT)
    pair.assert_shown("made again")
    pair.worker.crash()
    assert len(site.read(site.topics.predictions)) == 1000
    assert command("reset", site.config, site.name, "--keep-model").status == 0
    pair.start()
    later = site.wait_for_predictions(4000)[1000:]
    assert [message["offset"] for message in later] == list(range(3000))


def test_input_that_was_compacted_before_use_stops_the_pipeline_until_that_is_accepted(site, pair):
    settings = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    site.create_input(**settings)

    def send(records):
        for number, message in enumerate(encoded(records)):
            site.producer.produce(site.name, message, b"%d" % (number % 50), partition=0)
        site.producer.flush()

    send(RECORDS[:40])
    worker = pair.start()
    site.wait_for_predictions(40)
    worker.stop()
    send(RECORDS[:4000])
    wait_for(lambda: send(RECORDS[:1]) or len(site.read(site.name)) < 2000)
    pair.start()
    pair.assert_shown("compacted before use")
    pair.worker.crash()
    assert command("reset", site.config, site.name, "--keep-model").status == 0
    pair.start().wait_for_log("only the records that remain")
    site.wait_for_predictions(89)


def test_deleted_commits_stop_the_pipeline_now_and_after_a_restart(site, pair):
    site.create_input()
    pair.start_and_learn()
    pair.worker.send_signal(signal.SIGSTOP)
    delete(site, site.topics.commits)
    pair.worker.send_signal(signal.SIGCONT)
    pair.assert_shown(f"the topic {site.topics.commits} was deleted")
    pair.worker.crash()
    if site.topics.commits in site.admin.list_topics().topics:  # The broker may have made one for a client that asked.
        delete(site, site.topics.commits)
    pair.start()
    pair.assert_shown("Was that topic deleted?")
    assert len(site.read(site.topics.predictions)) == 1000


def test_a_deleted_output_stops_the_pipeline_and_a_restart_makes_it_anew(site, pair):
    site.create_input()
    pair.start_and_learn()
    delete(site, site.topics.predictions)
    pair.assert_shown(f"the topic {site.topics.predictions} was deleted")
    pair.worker.crash()
    site.send(RECORDS[1000:1100])
    pair.start()
    assert [message["offset"] for message in site.wait_for_predictions(100)] == list(range(1000, 1100))


def test_a_deleted_changelog_is_filled_again_from_the_disk(site):
    site.create_input()
    site.send(RECORDS[:1000])
    worker = site.start()
    site.wait_until_caught_up()
    worker.stop()
    before = site.last_commit()["checkpoint"]
    delete(site, site.topics.changelog)
    worker = site.start()
    wait_for(lambda: site.last_commit()["checkpoint"] != before)
    worker.crash()
    site.send(RECORDS[1000:1100])
    site.start("another disk")
    site.assert_unbroken()


def test_a_deleted_store_is_not_taken_for_an_empty_one(site):
    site.create_input()
    site.add_pipeline(site.name, group_by="colour")
    site.send([record for record in RECORDS[:300] if "colour" in record])
    worker = site.start()
    site.wait_for_predictions(len(site.sent[0]))
    worker.stop()
    delete(site, site.topics.store)
    site.start().wait_for_log(f"{site.topics.store} was deleted")


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(401)

    def log_message(self, *_):
        pass


def test_a_partition_that_keeps_failing_is_unhealthy(site, pair):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as registry:
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        site.create_input()
        site.add_pipeline(site.name, format="avro", schema_registry=f"http://127.0.0.1:{registry.server_port}")
        site.send([b"\0\0\0\0\1row"])
        pair.start()
        pair.assert_shown("401")
        for _ in range(3):  # It stays so from one attempt to the next.
            n_attempts = pair.worker.log.count("going back")
            wait_for(lambda: pair.worker.log.count("going back") > n_attempts)  # noqa: B023
            assert "has been failing" in fetch(pair.port, "/healthz")[1]
        registry.shutdown()


def test_only_tideturns_own_variables_count(site, monkeypatch):
    elsewhere = f"127.0.0.1:{free_port()}"
    foreign = {"APP_VERSION": "1.4.2", "WEB_PORT": f"tcp://{elsewhere}", "BROKER_URL": f"kafka://{elsewhere}"}
    for name, value in (foreign | {"PRODUCER_ACKS": "0", "APP_WEB_ENABLED": "1"}).items():
        monkeypatch.setenv(name, value)
    site.create_input()
    site.send(RECORDS[:500])
    site.start()
    site.assert_unbroken()


def test_a_bug_stops_only_its_own_pipeline_and_loses_nothing(site, pair):
    site.create_input()
    pair.start_and_learn(fault=["a bug", 1, "SIGKILL"])
    site.send([{"colour": "boom"}])
    pair.assert_shown("an unexpected error (ZeroDivisionError: a bug)")
    pair.worker.terminate()
    assert pair.worker.wait(60) == 1
    pair.start()
    site.assert_unbroken()


def test_a_crash_of_faust_is_mended_in_place(site, pair):
    site.create_input()
    pair.start_and_learn(fault=["faust crashes", 1, "SIGKILL"])
    site.send([{"colour": "boom"}, *RECORDS[1000:1100]])
    pair.worker.wait_for_log("is starting again")
    pair.assert_other_goes_on()
    site.assert_unbroken()
    wait_for(lambda: fetch(pair.port, "/readyz")[0] == 200)


def test_a_missing_input_stops_only_its_own_pipeline(pair):
    pair.start()
    pair.assert_shown("does not exist")


@pytest.mark.parametrize("options", [{}, {"scope": "global"}], ids=["plain", "routed"])
def test_a_name_that_is_taken_is_refused_and_its_owner_is_not_disturbed(site, options):
    site.create_input()
    site.send(RECORDS[:500])
    owner = site.start()
    site.wait_until_caught_up()
    site.create_input(3, other := f"{site.name}-other")
    first, _ = site.pipelines[site.name]
    site.add_pipeline(site.name, input=other, **options)
    second = site.start("second disk")
    assert second.wait(90) == 2
    assert "clashes" in second.log and repr(other) in second.log and "reset" not in second.log
    assert len(site.admin.list_topics().topics[site.topics.commits].partitions) == 1
    site.add_pipeline(site.name, **first)
    site.send(RECORDS[500:600])
    site.assert_unbroken()
    assert owner.log.count("running from") == 1


def test_a_topic_is_made_without_a_setting_that_the_cluster_refuses(site):
    async def create():
        async with open_admin(Broker(site.broker)) as admin:
            await ensure_topics(admin, {site.name: {"cleanup.policy": "compact", "segment.bytes": "1"}}, 1, 1)

    asyncio.run(create())
    (described,) = site.admin.describe_configs([ConfigResource("topic", site.name)]).values()
    assert described.result()["cleanup.policy"].value == "compact"
