"""Whatever happens to workers and disks, a read_committed reader sees the output of an unbroken run."""

import contextlib
import shutil
import signal

import pytest

from tests.broker.faulty_worker import POINTS
from tests.broker.site import Site, wait_for
from tests.kit import Driver, command, messy_stream, records_of
from tideturn.devkafka.broker import HOST, free_port, local_broker
from tideturn.generators import Stream
from tideturn.learners.registry import LEARNERS
from tideturn.pipeline.spec import resolve
from tideturn.stages.warm_up import warm_up

RECORDS = messy_stream(7, 40_000)


def test_kill_9_at_each_point_of_a_transaction_and_a_checkpoint(site):
    site.create_input()
    for turn, point in enumerate(POINTS):
        worker = site.start(fault=[point, 3, "SIGKILL"])
        worker.wait_for_log("running from")
        with site.trickling(RECORDS[turn * 5000 : (turn + 1) * 5000]):
            assert worker.wait(60) == -signal.SIGKILL
    site.start()
    site.assert_unbroken()
    assert len(site.read(site.topics.predictions, isolation="read_uncommitted")) > len(
        site.read(site.topics.predictions)
    )


def test_the_checker_notices_a_repeated_and_a_lost_row(site):
    site.create_input()
    site.send(RECORDS[:100])
    site.start()
    site.assert_unbroken()
    site.sent[0][50] = b"as if the worker had invented this row's prediction"
    with pytest.raises(AssertionError):
        site.assert_unbroken()
    site.sent[0][50] = RECORDS[50]
    site.producer.produce(site.topics.predictions, site.read(site.topics.predictions)[-1].value(), partition=0)
    site.producer.flush()
    with pytest.raises(AssertionError):
        site.assert_unbroken()


@pytest.mark.timeout(1200)
def test_every_learner_survives_kill_9_and_a_lost_disk(site):
    site.create_input()
    for task, names in LEARNERS.items():
        for name in names:
            warm_up(resolve({"task": task, "learner": name}))  # On a new machine, all of them take minutes to compile.
            site.add_pipeline(f"{site.name}-{task}-{name}", 3, task=task, learner=name)
    records = [  # Numbers as labels suit every task.
        r | {"label": {"a": 1, "b": 2}.get(r["label"], 3)} if isinstance(r, dict) and "label" in r else r
        for r in RECORDS
    ]
    site.send(records[:6000])
    worker = site.start()
    for name in site.pipelines:
        site.wait_until_caught_up(name, key="replay_from")
    with site.trickling(records[6000:12_000]):
        wait_for(lambda: site.last_commit()["watermark"] > 7000)
        worker.crash()
    site.start("new disk")
    for name in site.pipelines:
        site.assert_unbroken(name)


def test_histories_and_forecasts_by_time_survive_kill_9_and_a_lost_disk(site):
    records = [r | {"at": 1_700_000_000 + 60 * n} if type(r) is dict else r for n, r in enumerate(RECORDS[:9000])]
    options = {"entities": ["token", "colour"], "max_entities": 200, "lags": ["1h"], "horizon": "10m", "time": "at"}
    site.create_input()
    site.add_pipeline(site.name, scope="partition", **options)
    site.pipelines[site.name][0].pop("scope")  # The run that the output is compared with has no routing.
    site.send(records[:3000])
    worker = site.start()
    site.wait_until_caught_up(key="replay_from")
    with site.trickling(records[3000:]):
        wait_for(lambda: site.last_commit()["watermark"] > 4000)
        worker.crash()
    site.start("new disk")
    site.assert_unbroken()


def test_300000_rows_with_a_kill_midway_are_each_learned_once(site):
    records = records_of(Stream("sea").columns(300_000))
    site.create_input()
    site.add_pipeline(site.name, checkpoint_interval=600)
    for first in range(0, len(records), 50_000):
        site.send(records[first : first + 50_000])
    site.start(fault=["after a commit", 2, "SIGKILL"]).wait(120)
    assert 0 < site.last_commit()["watermark"] < len(records)
    site.start()
    site.assert_unbroken()


def test_a_segment_written_locally_but_never_sent_is_not_relied_on(site):
    site.create_input()
    site.send(RECORDS[:5000])
    site.add_pipeline(site.name, checkpoint_interval=600)
    first = site.start()
    site.wait_until_caught_up()
    first.crash()
    site.send(RECORDS[5000:5100])
    dying = site.start(fault=["between a segment's write and its send", 1, "SIGKILL"])
    site.wait_until_caught_up()
    dying.terminate()  # A clean stop checkpoints, and so meets the fault.
    assert dying.wait(60) == -signal.SIGKILL
    site.add_pipeline(site.name)
    worker = site.start()
    site.wait_until_caught_up(key="replay_from")  # The very same state, checkpointed from the same disk.
    worker.crash()
    shutil.rmtree(site.folder / "disk")
    site.send(RECORDS[5100:8000])
    site.start()
    site.assert_unbroken()


def test_ten_partitions_move_with_their_state_through_a_restart_and_a_second_worker(site):
    site.create_input(10)
    with site.trickling(RECORDS, 10):
        first = site.start()
        wait_for(lambda: site.last_commit(9)["watermark"] > 0)
        first.stop()
        site.start().wait_for_log("with a checkpoint")
        joiner = site.start("other disk")
        joiner.wait_for_log("with a checkpoint")
    site.assert_unbroken()
    assert joiner.log.count("running from") == 5


@pytest.mark.parametrize(
    "point", ["inside a transaction", "before a checkpoint's commit", "before old segments are deleted"]
)
def test_a_worker_frozen_past_its_timeout_and_resumed_does_no_harm(site, point):
    site.create_input()
    frozen = site.start(fault=[point, 3, "SIGSTOP"])
    frozen.wait_for_log("running from")
    with site.trickling(RECORDS[:20_000]):
        frozen.wait_for_log("struck")
        successor = site.start()
        successor.wait_for_log("running from")
        frozen.send_signal(signal.SIGCONT)
    site.assert_unbroken()
    successor.crash()
    site.send(RECORDS[20_000:22_000])
    site.assert_unbroken()  # It has rejoined, and has taken over.
    frozen.crash()
    site.send(RECORDS[22_000:23_000])
    site.start("empty disk")
    site.assert_unbroken()


def test_of_three_workers_on_one_partition_the_idle_ones_take_over(site):
    site.create_input()
    workers = [site.start() for _ in range(3)]
    group = site.topics.group
    wait_for(lambda: len(site.admin.describe_consumer_groups([group])[group].result().members) == 3)
    for turn, worker in enumerate(workers):
        site.send(RECORDS[turn * 1000 : (turn + 1) * 1000])
        site.assert_unbroken()
        worker.stop()


def test_a_stale_disk_does_not_undo_a_reset(site):
    site.create_input()
    site.send(RECORDS[:3000])
    worker = site.start()
    site.assert_unbroken()
    worker.stop()
    assert command("reset", site.config, site.name, "--keep-position").status == 0
    site.send(RECORDS[3000:5000])
    site.start()
    site.wait_until_caught_up()
    fresh = Driver(learner="vfdt").send(RECORDS[3000:5000], range(3000, 5000)).predictions
    assert [p for p in site.values(site.topics.predictions) if p["offset"] >= 3000] == fresh


def test_a_reset_under_a_running_worker_predicts_the_input_again(site):
    site.create_input()
    site.send(RECORDS[:2000])
    site.start()
    site.assert_unbroken()
    once = site.values(site.topics.predictions)
    assert command("reset", site.config, site.name).status == 0
    site.wait_until_caught_up()
    assert site.values(site.topics.predictions) == once * 2


def test_a_second_pipeline_on_the_same_input_disturbs_nothing(site):
    site.create_input(2)
    with site.trickling(RECORDS[:20_000], 2):
        old = site.start()
        wait_for(lambda: site.last_commit(1)["watermark"] > 0)
        site.add_pipeline(f"{site.name}-b", ignore=["x"])
        site.start().wait_for_log("-b[")
        old.stop()
    site.assert_unbroken()
    site.assert_unbroken(f"{site.name}-b")


def test_a_broker_restart_loses_nothing(tmp_path):
    port = free_port()
    with contextlib.ExitStack() as stack:
        with local_broker(port, tmp_path / "kafka") as kafka:
            site = stack.enter_context(contextlib.closing(Site(f"{HOST}:{port}", tmp_path)))
            site.create_input()
            site.start().wait_for_log("running from")
            stack.enter_context(trickle := contextlib.ExitStack())
            trickle.enter_context(site.trickling(RECORDS[:10_000]))
            wait_for(lambda: site.last_commit()["watermark"] > 1000)
            kafka.kill()
        with local_broker(port, tmp_path / "kafka"):
            trickle.close()
            site.assert_unbroken()
