"""The real worker, which signals itself at a chosen point: `faulty_worker.py POINT NTH SIGNAL ARGUMENTS...`."""

import asyncio
import os
import signal
import sys

from aiokafka import AIOKafkaProducer

from tideturn.agents.kafka.transactions import Transactions
from tideturn.agents.monitoring import status
from tideturn.agents.partition import Partition
from tideturn.agents.processors.model import ModelProcessor
from tideturn.agents.state.checkpoints import Checkpoints
from tideturn.cli.main import main

POINTS = {
    "inside a transaction": (AIOKafkaProducer, "commit_transaction", "before"),
    "during a commit": (AIOKafkaProducer, "commit_transaction", "during"),
    "after a commit": (Transactions, "commit", "after"),
    "between a segment's write and its send": (Checkpoints, "_send", "before"),
    "before a checkpoint's commit": (Checkpoints, "write", "after"),
    "before old segments are deleted": (Checkpoints, "confirm", "before"),
}


def break_first_pipeline(point):
    """On a record that says "boom", once. The pipeline whose name ends in -b is spared."""
    deliver, process, struck = Partition.deliver, ModelProcessor.process, []

    def is_due(config, records):
        return not config.name.endswith("-b") and not struck and any(b"boom" in record.value for record in records)

    async def crashing(self, fetch):
        if is_due(self._config, fetch.records):
            struck.append(None)
            raise RuntimeError("the agent has broken")
        await deliver(self, fetch)

    async def buggy(self, records, *rest):
        if is_due(self._config, records):
            raise ZeroDivisionError("a bug")
        return await process(self, records, *rest)

    Partition.deliver, ModelProcessor.process = (deliver, buggy) if point == "a bug" else (crashing, process)


def arm(point, nth, number):
    if point == "stuck agent":
        status.STUCK_SECONDS, Partition.deliver = 12, lambda *_: asyncio.Event().wait()
        return
    if point in ("a bug", "faust crashes"):
        break_first_pipeline(point)
        return
    owner, name, when = POINTS[point]
    original, calls = getattr(owner, name), []

    def strike():
        print("struck", flush=True)
        os.kill(os.getpid(), number)

    async def faulty(*arguments, **options):
        calls.append(None)
        due = len(calls) == nth
        if due and when == "before":
            strike()
        if due and when == "during":
            asyncio.get_running_loop().call_later(0.001, strike)
        result = await original(*arguments, **options)
        if due and when == "after":
            strike()
        return result

    setattr(owner, name, faulty)


if __name__ == "__main__":
    arm(sys.argv.pop(1), int(sys.argv.pop(1)), getattr(signal, sys.argv.pop(1)))
    main()
