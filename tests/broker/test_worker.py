import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import NewPartitions
from river import datasets

import tideturn
from tests.broker.site import wait_for
from tests.kit import Driver, command, encoded, json_lines, messy_stream
from tideturn.devkafka import broker as local_kafka

RECORDS = messy_stream(8, 6000)


def test_real_data_on_a_topic_gives_what_evaluate_gives_on_the_file(site):
    records = [row | {"label": label} for row, label in datasets.ImageSegments()]
    pd.DataFrame(records).to_csv(site.folder / "in.csv", index=False)
    files = ["--predictions", site.folder / "p", "--changes", site.folder / "c"]
    assert command("evaluate", site.folder / "in.csv", "--config", site.config, *files).status == 0
    assert command("feed", site.folder / "in.csv", "--topic", site.name, "--broker", site.broker).status == 0
    assert site.values(site.name) == records
    site.sent[0] = records
    site.start()
    site.wait_until_caught_up()
    assert site.values(site.topics.predictions) == json_lines(site.folder / "p")
    assert site.values(site.topics.changes) == json_lines(site.folder / "c")


def test_outputs_carry_the_key_and_a_rejected_record_is_whole(site):
    site.create_input(2, **{"max.message.bytes": "5000000"})
    producer = Producer(site.client | {"message.max.bytes": 5_000_000})
    huge = json.dumps({"x": "y" * 2_000_000}).encode()
    for key, value in [
        (b"a", b'{"x": 1, "label": 1}'),
        (b"b", b"\xffbad"),
        (b"c", None),
        (b"d", huge),
        (b"e", b"{}"),
    ]:
        producer.produce(site.name, value, key, partition=1)
    producer.flush()
    worker = site.start()
    wait_for(lambda: site.last_commit(1)["replay_from"] == 5)  # A quiet stream gets its checkpoint too.
    assert [message.key() for message in site.read(site.topics.predictions, 1)] == [b"a", b"e"]
    rejected = site.read(site.topics.rejected, 1)
    assert [(m.key(), m.value()) for m in rejected] == [(b"b", b"\xffbad"), (b"c", None), (b"d", huge)]
    headers = dict(rejected[0].headers())
    assert b"JSON" in headers.pop("reason")
    assert headers == {
        "code": b"invalid_json",
        "topic": site.name.encode(),
        "partition": b"1",
        "offset": b"1",
    }
    assert not [c for c in psutil.Process(worker.pid).net_connections() if c.status == "LISTEN"]


def test_inspect_shows_and_exports_the_live_model_as_of_its_last_commit(site):
    assert "no model" in command("inspect", site.config, site.name).err
    site.create_input()
    site.add_pipeline(site.name, checkpoint_interval=600)
    site.send(RECORDS)
    site.start()
    site.wait_until_caught_up()
    shown = command("inspect", site.config, site.name, "--json", "--save", site.folder / "model").out
    expected = Driver(learner="vfdt").send(RECORDS).pipeline.describe()
    assert json.loads(shown) == {"partitions": [{"partition": 0} | expected]}
    assert tideturn.load(site.folder / "model").describe() == expected


def test_clusters_are_published_and_a_horizon_is_answered_over_all_partitions(site):
    site.create_input(2)
    site.add_pipeline(site.name, task="clustering", learner="clustream")
    rng = np.random.default_rng(0)
    for partition, places in enumerate([[0, 10], [10, 20]]):
        for y in (0, 9):
            site.send(
                [
                    {"x": rng.normal(rng.choice(places), 0.3), "y": rng.normal(y + rng.choice([0, 0.5]), 0.01)}
                    for _ in range(5000)
                ],
                partition,
            )
    site.start()
    site.assert_unbroken()
    assert {message.key() for message in site.read(site.topics.clusters, 1)} == {b"1"}
    described = json.loads(command("inspect", site.config, site.name, "--horizon", 2000, "--json").out)
    for part in (described, *described["partitions"]):
        assert part["clusters"] and all(cluster["center"]["y"] > 8 for cluster in part["clusters"])
    assert {round(cluster["center"]["x"], -1) for cluster in described["clusters"]} == {0, 10, 20}


def test_a_clean_stop_checkpoints_at_the_watermark(site):
    site.create_input()
    site.add_pipeline(site.name, checkpoint_interval=600)
    site.send(RECORDS)
    worker = site.start()
    site.assert_unbroken()
    assert site.last_commit()["replay_from"] == 0
    worker.stop()
    assert site.last_commit()["replay_from"] == len(RECORDS)
    assert "Traceback" not in worker.log


def test_aborted_input_is_not_learned_and_gaps_replay(site):
    site.create_input()
    site.add_pipeline(site.name, checkpoint_interval=600)
    producer, worker = (
        Producer(site.client | {"transactional.id": site.name, "compression.type": "gzip"}),
        site.start(),
    )
    producer.init_transactions()
    for turn in range(12):
        records = RECORDS[turn * 300 : (turn + 1) * 300]
        producer.begin_transaction()
        for message in encoded(records):
            producer.produce(site.name, message)
        producer.flush()
        if turn % 3 == 2:
            producer.abort_transaction()
        else:
            producer.commit_transaction()
            site.sent.setdefault(0, []).extend(records)
        if turn == 6:
            site.wait_until_caught_up()
            worker.crash()
            site.start()
    site.assert_unbroken()


@pytest.mark.parametrize("clean_stop", [True, False], ids=["unread", "needed for replay"])
def test_input_lost_to_retention_stops_the_pipeline_until_it_is_accepted(site, clean_stop):
    site.create_input()
    site.add_pipeline(site.name, checkpoint_interval=600)
    site.send(RECORDS[:1000])
    worker = site.start()
    site.wait_until_caught_up()
    worker.stop() if clean_stop else worker.crash()
    site.send(RECORDS[1000:2000])
    cut = 1500 if clean_stop else 500
    for deletion in site.admin.delete_records([TopicPartition(site.name, 0, cut)]).values():
        deletion.result()
    stopped = site.start()
    assert stopped.wait(90) == 2
    assert f"to {cut - 1} of {site.name} were deleted" in stopped.log and "--keep-model" in stopped.log
    assert command("reset", site.config, site.name, "--keep-model").status == 0
    site.start()
    site.wait_until_caught_up()
    later = [p for p in site.values(site.topics.predictions) if p["offset"] >= 1000]
    assert later[0]["offset"] == max(cut, 1000)
    assert (later[0]["prediction"] is not None) == clean_stop


def test_a_damaged_checkpoint_stops_the_pipeline(site):
    site.create_input()
    site.send(RECORDS[:1000])
    worker = site.start()
    site.wait_until_caught_up()
    worker.stop()
    site.producer.produce(site.topics.changelog, b"damaged", site.last_commit()["checkpoint"][0], partition=0)
    site.producer.flush()
    site.send(RECORDS[1000:2000])
    worker = site.start()
    site.assert_unbroken()  # The changelog still has the good copy.
    worker.stop()
    shutil.rmtree(site.folder / "disk")
    commit = site.last_commit() | {"checkpoint": ["0/lost/0000"]}
    site.producer.produce(site.topics.commits, json.dumps(commit), b"commit", partition=0)
    site.producer.flush()
    stopped = site.start()
    assert stopped.wait(90) == 2
    assert "state cannot be read" in stopped.log and "tideturn reset" in stopped.log


def test_a_replay_is_checked_against_what_was_published(site):
    site.create_input()
    site.add_pipeline(site.name, checkpoint_interval=600)
    site.send(RECORDS[:1000])
    worker = site.start()
    site.wait_until_caught_up()
    worker.crash()
    commit = site.last_commit()
    for forged, message in [
        ({"rows": 1001}, "compacted or replaced"),
        ({"digest": "0"}, "other predictions"),
    ]:
        site.producer.produce(site.topics.commits, json.dumps(commit | forged), b"commit", partition=0)
        site.producer.flush()
        site.start().wait_for_log(message)
    site.send(RECORDS[1000:1100])
    site.wait_until_caught_up()


def test_a_conflicting_config_stops_only_its_own_pipeline_and_an_absent_target_is_named(site):
    site.create_input()
    site.send(RECORDS[:500])
    worker = site.start()
    site.wait_until_caught_up()
    worker.stop()
    site.add_pipeline(site.name, learner="sea")
    site.add_pipeline(f"{site.name}-b", target="lable")
    worker = site.start()
    worker.wait_for_log("learner is set to")
    worker.wait_for_log("no record has had the target 'lable'")
    assert worker.poll() is None


def test_added_partitions_get_models_and_disturb_none(site):
    site.create_input()
    site.send(RECORDS[:1000])
    site.start()
    site.wait_until_caught_up()
    site.admin.create_partitions([NewPartitions(site.name, 2)])[site.name].result()
    site.producer = Producer(site.client)
    site.send(RECORDS[1000:2000], 1)
    site.send(RECORDS[2000:3000], 0)
    site.assert_unbroken()


def test_a_missing_topic_and_an_unreachable_broker_are_named(site):
    missing = site.start()
    assert missing.wait(60) == 2
    assert "does not exist" in missing.log and site.name in missing.log
    assert site.name not in site.admin.list_topics().topics
    site.broker = f"{local_kafka.HOST}:{local_kafka.free_port()}"
    site.add_pipeline(site.name)
    unreachable = site.start()
    assert unreachable.wait(60) == 2
    assert unreachable.log.startswith(f"Error: cannot reach a Kafka broker at {site.broker}")


def test_the_demo_ends_with_a_summary_and_leaves_no_topic(site):
    arguments = ["demo", "--broker", site.broker, "--rows", "8000", "--rate", "20000"]
    shown = subprocess.check_output([sys.executable, "-m", "tideturn", *arguments], text=True)
    assert "8,000 predictions for 8,000 rows" in shown and "shift at row 2,0" in shown
    assert not [topic for topic in site.admin.list_topics().topics if "demo-" in topic]


def test_the_broker_is_on_loopback_and_dies_with_its_command(tmp_path):
    arguments = ["broker", "--port", str(local_kafka.free_port()), "--dir", tmp_path / "é folder"]
    with subprocess.Popen([sys.executable, "-m", "tideturn", *arguments], stdout=subprocess.PIPE) as parent:
        try:
            assert b"is ready" in parent.stdout.readline()
            children = psutil.Process(parent.pid).children(recursive=True)
            listening = {c.laddr.ip for child in children for c in child.net_connections() if c.status == "LISTEN"}
        finally:
            parent.kill()
    assert listening == {"127.0.0.1"}
    wait_for(lambda: all(map(has_ended, children)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failed_download_names_the_other_ways(tmp_path, monkeypatch):
    def offline(_):
        raise ConnectionError("no route")

    monkeypatch.setattr(local_kafka.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(local_kafka, "_resolve", offline)
    finished = command("broker", "--port", local_kafka.free_port(), "--dir", tmp_path / "kafka")
    assert finished.status == 2
    assert "--broker" in finished.err and "tideturn evaluate" in finished.err
    assert not list((tmp_path / "cache").iterdir())
