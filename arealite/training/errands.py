"""Writing checkpoints beside training: a thread puts borrowed tensors on the disk."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from arealite.training.lending import Lender, Weights


class Errands:
    """They are done in order: on a thread after `start`, or else by `finish`."""

    def __init__(self, room: float = 0) -> None:
        """`room` is the bytes that copies may take."""
        self._room, self._waiting = room, deque[Callable[[], object]]()
        self._done: Future[None] | None = None

    def put_off(
        self, work: Callable[[Weights], object], lender: Lender, weights: Weights, dtype: str, values: int
    ) -> bool:
        """Put off `work` on the weights as they are now, which hold that many `values`. False if a copy has no room."""
        kind = getattr(torch, dtype)
        if (size := values * kind.itemsize) > self._room:
            return False
        self._room -= size
        borrowed = lender.lend(weights, kind)
        self.add(lambda: work(borrowed))
        return True

    def add(self, work: Callable[[], object]) -> None:
        self._waiting.append(work)

    def start(self) -> None:
        if self._waiting and not self._done:
            thread = ThreadPoolExecutor(1)
            self._done = thread.submit(self._drain_and_tell)
            thread.shutdown(wait=False)

    def check(self) -> None:
        """Raises what the thread has raised."""
        if self._done and self._done.done():
            self.finish()

    def finish(self) -> None:
        if self._done:
            self._done.result()
        self._drain()

    def linger(self, seconds: float) -> None:
        wait([self._done] if self._done else [], seconds)

    def _drain_and_tell(self) -> None:
        started = time.perf_counter()
        self._drain()
        logging.getLogger(__name__).info("Wrote a checkpoint in %.3f s", time.perf_counter() - started)

    def _drain(self) -> None:
        while self._waiting:
            self._waiting.popleft()()
