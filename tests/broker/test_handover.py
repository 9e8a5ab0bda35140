"""A rebalance that gives a worker back a partition which it is still closing. No broker is needed to force it."""

import asyncio
import contextlib
from types import SimpleNamespace

from aiokafka import TopicPartition

from tideturn.agents.app import PipelineApp
from tideturn.agents.monitoring.status import StageStatus
from tideturn.agents.partition import Partition
from tideturn.config import load_config
from tideturn.pipeline.store import DiskStore


def test_a_partition_is_not_opened_while_the_revoked_one_holds_its_store(tmp_path, monkeypatch):
    (path := tmp_path / "config.toml").write_text('[pipelines.p]\ninput = "rows"\ntarget = "label"\n')
    config, may_finish, events = load_config(path)["p"], asyncio.Event(), []

    async def session_with_a_slow_last_commit(partition):
        with contextlib.closing(DiskStore(tmp_path / "store")):  # RocksDB refuses a folder that is already open.
            events.append("opened")
            await partition._wait_for_closing()
            await may_finish.wait()
        events.append("closed")

    async def rebalance():
        status = StageStatus(config, is_read=False)
        app = PipelineApp(status, tmp_path, watch=None)
        assignment = {TopicPartition(topic, 0) for topic in (config.topics.input, config.topics.changelog)}
        app._app.consumer = SimpleNamespace(assignment=lambda: assignment)

        async def supervise_once():
            await app._open_partitions()
            await asyncio.sleep(0.01)
            for partition in app._partitions.values():
                assert not partition.task.done(), partition.task.exception()

        await supervise_once()
        revoking = asyncio.create_task(app._on_revoked())
        await asyncio.sleep(0.01)
        await supervise_once()  # The rebalance has ended, and has assigned the same partition.
        assert events == ["opened"] and not status.partitions
        may_finish.set()
        await revoking
        await supervise_once()
        assert events == ["opened", "closed", "opened"] and len(status.partitions) == 1
        await app._close_partitions()

    monkeypatch.setattr(Partition, "_run_session", session_with_a_slow_last_commit)
    asyncio.run(rebalance())
