"""The sign of life that a process gives its supervisor."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import Coroutine
from typing import Any

from arealite.runtime.identity import own_name
from arealite.runtime.lives import Lives

_SECONDS = 0.5
_loops: list[asyncio.AbstractEventLoop] = []


def start_pulse(lives: Lives) -> None:
    def beat() -> None:
        for count in itertools.count():
            for loop in _loops:
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
            with contextlib.suppress(OSError):  # a beat lost to a shared disk's hiccup is no death
                lives.beat(own_name(), count)
            time.sleep(_SECONDS)

    threading.Thread(target=beat, daemon=True).start()


def run_with_pulse(work: Coroutine[Any, Any, None]) -> None:
    """Run a process's event loop. The pulse stops whenever the loop is blocked."""

    async def main() -> None:
        _loops.append(asyncio.get_running_loop())
        try:
            await work
        finally:
            _loops.clear()

    asyncio.run(main())
