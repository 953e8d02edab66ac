"""Noticing a server that has died or hung. Each function runs until it has, and then says why.

A deadline is spent in two tries, so that one stop of the manager itself condemns nobody.
"""

import asyncio
from collections.abc import Callable

from arealite.errors import ServerError
from arealite.generation.control import Control

_PING_SECONDS = 1.0
_HEALTH_SECONDS = 5.0


async def until_silent(control: Control, url: str, seconds: float, observe: Callable[[int], None]) -> str:
    """Its HTTP front end is gone or frozen. Meanwhile, `observe` is told the tokens that it has in use."""
    misses = 0
    while True:
        try:
            async with asyncio.timeout(seconds / 2):
                observe(await control.tokens_in_use(url))
            misses = 0
        except (ServerError, TimeoutError) as error:
            if (misses := misses + 1) == 2:
                return f"failed: {error}." if str(error) else f"answered nothing for health.timeout={seconds:g} s."
        await asyncio.sleep(_PING_SECONDS)


async def until_stalled(control: Control, url: str, seconds: float, is_paused: Callable[[], bool]) -> str:
    """It answers, but its model has stopped. SGLang fails this probe during a pause, which has its own deadline."""
    clock, stalled, interval = asyncio.get_running_loop().time, 0.0, min(_HEALTH_SECONDS, seconds / 4)
    while stalled < seconds:
        await asyncio.sleep(interval)
        started = clock()
        try:
            if not is_paused():
                async with asyncio.timeout(seconds / 2):
                    await control.get(url, "health")
            stalled = 0
        except (ServerError, TimeoutError):
            stalled += interval + min(clock() - started, seconds / 2)
    return f"sampled nothing for health.stall_timeout={seconds:g} s."
