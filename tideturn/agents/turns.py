"""Sharing the event loop: heartbeats, health checks, signals and other partitions all wait while a step runs."""

import asyncio
import time
from collections.abc import Generator
from typing import TypeVar, cast

Result = TypeVar("Result")

_TURN_SECONDS = 0.03
# A pause of no length would let each other task take one step only, and a commit takes dozens.
_PAUSE_SECONDS = 0.001
_paused_at = 0.0


async def give_way() -> None:
    """Pause, if no one has for a while."""
    global _paused_at
    if time.monotonic() - _paused_at > _TURN_SECONDS:
        await asyncio.sleep(_PAUSE_SECONDS)
        _paused_at = time.monotonic()


async def in_turns(steps: Generator[None, None, Result]) -> Result:
    try:
        while True:
            began = time.monotonic()
            while time.monotonic() - began < _TURN_SECONDS:
                next(steps)
            await asyncio.sleep(_PAUSE_SECONDS)
    except StopIteration as stop:
        return cast(Result, stop.value)
