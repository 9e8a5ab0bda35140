"""The worker process: every pipeline of a config, until a signal or a failure."""

import asyncio
import fcntl
import gc
import logging
import signal
from collections.abc import Collection
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import IO

from tideturn.agents.app import PipelineApp
from tideturn.agents.endpoint import serving
from tideturn.agents.session import InputLostError
from tideturn.agents.status import StageStatus
from tideturn.config import PipelineConfig
from tideturn.errors import ConfigError, StateError, TideturnError
from tideturn.pipeline.core import warm_up

log = logging.getLogger(__name__)


async def run_worker(configs: Collection[PipelineConfig], data_dir: Path, endpoint: tuple[str, int] | None) -> None:
    """A pipeline that needs a person stops alone. Any other failure ends the worker, to be restarted."""
    own_dir, lock = _claim_directory(data_dir)
    stages = [StageStatus(stage, is_read=bool(endpoint)) for config in configs for stage in config.stages()]
    with lock, serving(stages, *endpoint) if endpoint else nullcontext():
        apps = [PipelineApp(stage, own_dir) for stage in stages]
        for app in apps:
            await app.prepare()
        for config in configs:
            warm_up(config.options)  # Compiling holds the GIL for longer than a group's timeout.
        gc.freeze()  # The collector need never look at all that has been imported.
        tasks = [asyncio.create_task(_run_pipeline([a for a in apps if a.config.name == c.name])) for c in configs]

        def stop() -> None:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        stop()
        await asyncio.wait(tasks)
        if stopped := [task.result() for task in tasks if not task.cancelled()]:
            raise TideturnError(f"stopped for the reason logged above: {', '.join(stopped)}")


async def _run_pipeline(stages: list[PipelineApp]) -> str:
    name = stages[0].config.name
    try:
        async with asyncio.TaskGroup() as group:
            for stage in stages:
                group.create_task(stage.run())
    except* TideturnError as errors:
        log.error("%s has stopped: %s", name, _with_way_out(errors.exceptions[0], name), extra={"pipeline": name})
    return name


def _with_way_out(error: Exception, name: str) -> str:
    afresh = f"`tideturn reset CONFIG {name}` starts afresh."
    if isinstance(error, InputLostError):
        keeping = f"`tideturn reset CONFIG {name} --keep-model` accepts the loss"
        return f"{error}. Is the retention too short? {keeping}; {afresh}"
    if isinstance(error, StateError):
        return f"its state cannot be read: {error}. {afresh}"
    return f"{error} {afresh}" if isinstance(error, ConfigError) else str(error)


def _claim_directory(data_dir: Path) -> tuple[Path, IO[str]]:
    """The first numbered folder that no other worker holds. RocksDB cannot be shared."""
    numbers = count()
    while True:
        folder = data_dir / str(next(numbers))
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
        else:
            return folder, lock
