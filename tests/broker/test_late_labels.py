import json
import time

import numpy as np
import pytest
from confluent_kafka import OFFSET_END, TopicPartition

from tests.broker.offline import assert_each_label_was_learned_once, wait_until_drained
from tests.broker.site import wait_for
from tests.kit import command
from tideturn.config import load_config

START = 1_700_000_000
VALUES = np.random.default_rng(0).normal(size=12_000).round(4).tolist()
# Ten seconds lie between two rows, so that they span over a day.
ROWS = [{"id": n, "at": START + 10 * n, "x": x} for n, x in enumerate(VALUES)]


def set_up(site, n_inputs=1, n_label_partitions=1, **options):
    site.labels = f"{site.name}-labels"
    site.create_input(n_inputs)
    site.create_input(n_label_partitions, site.labels)
    site.add_pipeline(site.name, **{"id": "id", "time": "at", "calendar": False, "labels": site.labels} | options)


def label_of(row):
    return {"id": row["id"], "at": row["at"] + 600, "label": row["x"] > 0}


def inspected(site, is_settled):
    """The joiners' counts and the number of labels learned, once they are as expected."""

    def look():
        finished = command("inspect", site.config, site.name, "--json")
        described = json.loads(finished.out or "{}")
        counts = described.get("labels", {}) | {"learned": sum(p["labelled"] for p in described.get("partitions", ()))}
        print(counts)
        return "joined" in counts and is_settled(counts) and counts

    return wait_for(look)


def test_labels_reach_their_models_through_a_backlog_a_crash_a_lost_disk_and_retention(site):
    set_up(site, 2, 3, label_wait="30d", label_id="ref")
    # The two partitions have opposite concepts, so a label must reach the model that predicted its row.
    truths = {n: (x > 0) ^ bool(n % 2) for n, x in enumerate(VALUES[:6000])}
    labels = [{"ref": str(n), "at": START, "label": label, "leak": {"deep": [10**400]}} for n, label in truths.items()]
    site.send(labels[:2000:2], 1, site.labels)
    site.send([*labels[1:2000:2], b"broken", {"label": 1}, labels[0]], 2, site.labels)
    for partition in (0, 1):
        site.send(ROWS[partition:4000:2], partition)
    worker = site.start(fault=["before a checkpoint's commit", 12, "SIGKILL"])
    with site.trickling(ROWS[4000:5000:2]):
        wait_for(lambda: worker.poll() or len(site.read(site.topics.predictions)) >= 2500)
        worker.crash()
    worker = site.start("second disk")
    site.send(labels[2000:4000], 0, site.labels)
    assert_each_label_was_learned_once(site, {n: truths[n] for n in range(4000)})
    worker.stop()
    ends = [TopicPartition(site.name, partition, len(site.sent[partition])) for partition in (0, 1)]
    for deletion in site.admin.delete_records(ends).values():
        deletion.result()
    site.start("third disk")
    site.send(labels[4000:5000:2], 0, site.labels)
    counts = inspected(site, lambda counts: counts["learned"] == counts["joined"] == 4500)
    assert (counts["duplicate_labels"], counts["waiting"]) == (1, 0)
    for partition in (0, 1):
        site.send(ROWS[5000 + partition : 6000 : 2], partition)
    last = [p for p in site.wait_for_predictions(5500, 2) if p["id"] >= 5000]
    assert np.mean([p["prediction"] == truths[p["id"]] for p in last]) > 0.9
    assert not any("other predictions" in worker.log for worker in site.workers)


def test_no_wait_ends_while_its_label_is_unread_and_predictions_need_no_joiner(site):
    set_up(site, 2, 4, label_wait="1h", default_label="never")
    models = site.start(options=["--stage", "model"])
    for partition in (0, 1):
        site.send(ROWS[partition::2], partition)
    for partition in range(4):
        site.send(list(map(label_of, ROWS[partition::4])), partition, site.labels)
    site.wait_for_predictions(len(ROWS), 2)
    joiners = site.start("joiners", options=["--stage", "joiner"])
    inspected(site, lambda counts: counts["waiting"] == len(ROWS))
    time.sleep(3)  # Long enough for several sweeps, were the labels' stage not behind.
    site.start("labels", options=["--stage", "labels"])
    counts = inspected(site, lambda counts: counts["joined"] == len(ROWS) and counts["learned"] > len(ROWS) - 400)
    assert counts["defaulted"] == 0 and counts["learned"] <= len(ROWS) - 360
    assert_each_label_was_learned_once(site, {row["id"]: row["x"] > 0 for row in ROWS})
    assert models.poll() is joiners.poll() is None


def test_no_label_is_given_up_while_its_row_is_unread(site):
    set_up(site, 2, 1, label_wait="1h", group_by="shop")
    rows = [row | {"shop": row["id"] % 7} for row in ROWS[:3000]]
    site.send(list(map(label_of, rows)), 0, site.labels)
    # One partition is far ahead of the other, which has a backlog of records that are no rows.
    site.send(rows[1000:], 0)
    site.send([b"{}"] * 40_000 + rows[:1000], 1)
    site.start()
    assert inspected(site, lambda counts: counts["learned"] == 3000)["orphan_labels"] == 0


def test_an_empty_labels_topic_holds_nothing_back_nor_do_wild_times_and_the_wait_can_change(site):
    set_up(site, label_wait="1h", default_label=False)
    wild = [{"id": f"wild{n}", "at": "2100-01-01T00:00:00Z", "x": 0} for n in range(100)]
    site.send([*ROWS[:200], *wild])
    worker = site.start()
    inspected(site, lambda counts: counts["waiting"] == 300)
    time.sleep(2)
    site.send([*map(label_of, ROWS[:200])], topic=site.labels)
    assert inspected(site, lambda counts: counts["joined"] == 200)["defaulted"] == 0
    site.send(ROWS[200:8000])
    inspected(site, lambda counts: counts["learned"] >= 8000 - 362)
    worker.stop()
    site.add_pipeline(site.name, **site.pipelines[site.name][0] | {"label_wait": "10m"})
    site.start().wait_for_log("the new label_wait of the config")
    assert inspected(site, lambda counts: counts["learned"] >= 8000 - 62)["learned"] < 8000 - 40


def test_with_no_time_field_waits_end_while_the_input_is_quiet(site):
    site.create_input()
    site.add_pipeline(site.name, id="id", label_wait="2s", default_label=False)
    site.send([*ROWS[:100], {"id": 5, "label": True}])
    site.start()
    counts = inspected(site, lambda counts: counts["learned"] == 100 and not counts["waiting"])
    assert (counts["joined"], counts["defaulted"]) == (1, 99)


def test_rows_with_no_id_are_pointed_out(site):
    set_up(site, id="order")
    site.send(ROWS[:10])
    site.start().wait_for_log("no row has had an id in the field 'order'")


@pytest.mark.parametrize("added", [{}, {"group_by": "shop"}], ids=["the same", "with group_by"])
def test_a_reset_that_keeps_the_position_repeats_nothing_and_counts_truly(site, added):
    set_up(site)
    rows = [row | {"shop": "s"} for row in ROWS[:1500]]
    site.send(rows[:1000])
    worker = site.start()
    wait_until_drained(site, load_config(site.config)[site.name])
    worker.stop()
    site.add_pipeline(site.name, **site.pipelines[site.name][0] | added)
    if added:
        site.start().wait(60)  # It stops, but its router may have been running for a moment.
    assert command("reset", site.config, site.name, "--keep-position").status == 0
    site.send(rows[1000:])
    site.start()
    site.wait_for_predictions(1500)
    site.send(list(map(label_of, rows)), topic=site.labels)
    counts = inspected(site, lambda counts: counts["orphan_labels"] == 1000 and counts["learned"] == 500)
    assert (counts["joined"], counts["waiting"]) == (500, 0)
    assert [message["id"] for message in site.values(site.topics.predictions)] == list(range(1500))


def test_lessons_that_have_been_learned_may_fall_out_of_the_retention(site):
    set_up(site)
    site.send(ROWS[:100])
    site.send(list(map(label_of, ROWS[:50])), topic=site.labels)
    worker = site.start()
    inspected(site, lambda counts: counts["learned"] == 50)
    time.sleep(3)
    worker.stop()
    for deletion in site.admin.delete_records([TopicPartition(site.topics.lessons, 0, OFFSET_END)]).values():
        deletion.result()
    site.start()
    site.send(list(map(label_of, ROWS[50:100])), topic=site.labels)
    inspected(site, lambda counts: counts["learned"] == 100)
