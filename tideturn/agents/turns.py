"""Sharing the event loop: heartbeats, health checks, signals and other partitions all wait while a step runs."""

import asyncio
import time
from collections.abc import Generator
from typing import TypeVar, cast

Result = TypeVar("Result")

_TURN_SECONDS = 0.03
SHORT_TURN_SECONDS = 0.003  # For work that no prediction waits for, such as a joiner's checkpoint.
# A pause of no length would let each other task take one step only, and a commit takes dozens.
_PAUSE_SECONDS = 0.001
_paused_at = 0.0


async def give_way(turn_seconds: float = _TURN_SECONDS) -> None:
    """Pause, if no one has for a turn."""
    global _paused_at
    if time.monotonic() - _paused_at > turn_seconds:
        await asyncio.sleep(_PAUSE_SECONDS)
        _paused_at = time.monotonic()


async def in_turns(steps: Generator[None, None, Result], turn_seconds: float = _TURN_SECONDS) -> Result:
    try:
        while True:
            began = time.monotonic()
            while time.monotonic() - began < turn_seconds:
                next(steps)
            await asyncio.sleep(_PAUSE_SECONDS)
    except StopIteration as stop:
        return cast(Result, stop.value)
