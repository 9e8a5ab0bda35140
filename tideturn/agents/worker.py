"""The worker process: every pipeline of a config, until a signal or until none is left."""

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

from aiokafka.errors import KafkaError

from tideturn.agents.app import FaustFailedError, PipelineApp, prepare_stage
from tideturn.agents.kafka.clients import UnreachableError
from tideturn.agents.kafka.internals import check_internals
from tideturn.agents.kafka.topic_ids import TopicLostError, TopicWatch
from tideturn.agents.monitoring.endpoint import serving
from tideturn.agents.monitoring.status import StageStatus
from tideturn.agents.upgrade import upgrade
from tideturn.config import PipelineConfig
from tideturn.errors import ConfigError, CrashError, InputLostError, StateError, TideturnError
from tideturn.stages.warm_up import warm_up

log = logging.getLogger(__name__)

_RESTART_SECONDS = 5.0


async def run_worker(
    configs: Collection[PipelineConfig], data_dir: Path, endpoint: tuple[str, int] | None, roles: Collection[str] = ()
) -> None:
    """Whatever goes wrong in one pipeline, the others go on. With `roles`, only those stages are run."""
    check_internals()
    own_dir, lock = _claim_directory(data_dir)
    pipelines = [_RunningPipeline(config, own_dir, bool(endpoint), roles) for config in configs]
    stages = [stage for pipeline in pipelines for stage in pipeline.stages]
    with lock, serving(stages, *endpoint) if endpoint else nullcontext():
        for pipeline in pipelines:
            await pipeline.prepare()
        if len(pipelines) == 1 and isinstance(failure := pipelines[0].failure, TideturnError):
            raise TideturnError(_with_way_out(failure, pipelines[0].name))
        for pipeline in pipelines:
            if pipeline.failure:
                pipeline.fail(pipeline.failure)
        gc.freeze()  # The collector need never look at all that has been imported.
        tasks = [
            asyncio.create_task(pipeline.run()) for pipeline in pipelines if pipeline.stages and not pipeline.failure
        ]

        def stop() -> None:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        await asyncio.gather(*tasks, return_exceptions=True)
    if failures := {pipeline.name: pipeline.failure for pipeline in pipelines if pipeline.failure}:
        is_for_a_person = all(isinstance(failure, TideturnError) for failure in failures.values())
        raise (TideturnError if is_for_a_person else CrashError)(
            f"stopped for the reason logged above: {', '.join(failures)}"
        )


class _RunningPipeline:
    """All the stages of one pipeline, which stop together."""

    def __init__(self, config: PipelineConfig, data_dir: Path, is_read: bool, roles: Collection[str]) -> None:
        self.name, self._config, self._data_dir = config.name, config, data_dir
        self.stages = [StageStatus(stage, is_read) for stage in config.stages() if stage.role in roles or not roles]
        self.failure: Exception | None = None

    async def prepare(self) -> None:
        """This comes before any pipeline runs, since compiling holds the GIL for longer than a group's timeout."""
        try:
            for stage in self._config.stages():
                await prepare_stage(stage)
            warm_up(self._config.spec)
        except UnreachableError:
            raise  # All pipelines share the cluster.
        except Exception as error:
            self.failure = error

    async def run(self) -> None:
        try:
            await upgrade(self._config)
            await self._run_stages()
        except Exception as error:
            self.fail(error)

    async def _run_stages(self) -> None:
        watch = TopicWatch(self._config)
        tasks = [asyncio.create_task(job) for job in (watch.run(), *(self._run_stage(s, watch) for s in self.stages))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except Exception as error:
            self.fail(error)  # At once, since closing the stages takes a while.
        finally:
            for task in tasks[1:]:
                task.cancel()
            await asyncio.wait(tasks[1:])
            tasks[0].cancel()  # The stages need the watch for as long as they are closing.
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _run_stage(self, stage: StageStatus, watch: TopicWatch) -> None:
        while True:
            try:
                await PipelineApp(stage, self._data_dir, watch).run()
            except (FaustFailedError, KafkaError, UnreachableError, TimeoutError) as error:
                log.error("%s is starting again after %r", stage.config.title, error, extra={"pipeline": self.name})
                await asyncio.sleep(_RESTART_SECONDS)

    def fail(self, error: Exception) -> None:
        self.failure = error
        for stage in self.stages:
            stage.has_stopped = True
        shows_traceback = not isinstance(error, TideturnError) and logging.getLogger("faust").isEnabledFor(logging.INFO)
        message, place = _with_way_out(error, self.name), {"pipeline": self.name}
        log.error("%s has stopped: %s", self.name, message, extra=place, exc_info=error if shows_traceback else None)


def _with_way_out(error: Exception, name: str) -> str:
    afresh = f"`tideturn reset CONFIG {name}` starts afresh."
    if isinstance(error, InputLostError):
        return f"{error} `tideturn reset CONFIG {name} --keep-model` accepts the loss; {afresh}"
    if isinstance(error, TopicLostError):
        return f"{error}. Restart the worker: it makes an output topic anew, and says what to do about any other."
    if isinstance(error, StateError):
        return f"its state cannot be read: {error}. {afresh}"
    if isinstance(error, TideturnError):
        return f"{error} {afresh}" if isinstance(error, ConfigError) else str(error)
    cause = f"{type(error).__name__}: {error}"
    return (
        f"an unexpected error ({cause}). Nothing is lost. Restart the worker to try again, with --verbose for details."
    )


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
