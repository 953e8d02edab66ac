"""A warm pool of reward processes. One that passes its deadline is killed and replaced, so stuck work never lingers."""

import asyncio
import contextlib
import signal
import sys
from asyncio.subprocess import PIPE, Process

import msgspec
import psutil

from arealite.errors import RunError
from arealite.messages import Grade
from arealite.rewards.tasks import Setup, Task

_START_SECONDS = 600
_TRIES = 3  # a process that was killed from outside says nothing about the response
_DIED = Grade(None, "the reward process died")

Reply = list[Grade | None] | Grade
"""A grade for each answer, or how the whole task failed."""


class RewardPool:
    def __init__(self, setup: Setup, size: int) -> None:
        self._setup, self._size, self._decoder = setup, size, msgspec.json.Decoder(Reply)
        self._idle: asyncio.Queue[Process] = asyncio.Queue()

    @staticmethod
    async def start(setup: Setup, size: int) -> "RewardPool":
        pool = RewardPool(setup, size)
        await asyncio.gather(*(pool._add_process() for _ in range(size)))
        return pool

    async def close(self) -> None:
        for _ in range(self._size):
            await _kill(await self._idle.get())

    async def do(self, task: Task, seconds: float) -> Reply:
        for _ in range(_TRIES):
            process = await self._idle.get()
            # Cancelling must not leave a process with a reply that nobody reads.
            if (reply := await asyncio.shield(self._use(process, task, seconds))) is not _DIED:
                break
        return reply

    async def _use(self, process: Process, task: Task, seconds: float) -> Reply:
        reply = await self._ask(process, task, seconds)
        if isinstance(reply, Grade) and (reply.over_limit or reply is _DIED):
            await _kill(process)
            await self._add_process()
        else:
            self._idle.put_nowait(process)
        return reply

    async def _ask(self, process: Process, task: Task, seconds: float) -> Reply:
        assert process.stdin
        process.stdin.write(msgspec.json.encode(task) + b"\n")
        try:
            line = await _read_line(process, seconds)
        except TimeoutError:
            return Grade(None, f"took over {seconds:g} s (reward.timeout)", over_limit=True)
        reply: Reply = self._decoder.decode(line) if line.endswith(b"\n") else _DIED
        return reply

    async def _add_process(self, tries: int = _TRIES) -> None:
        command = [sys.executable, "-P", "-m", "arealite.rewards.process"]
        process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, limit=1 << 24)
        assert process.stdin
        process.stdin.write(msgspec.json.encode(self._setup) + b"\n")
        with contextlib.suppress(TimeoutError):
            if await _read_line(process, _START_SECONDS):
                self._idle.put_nowait(process)
                return
            if await process.wait() == -signal.SIGKILL and tries > 1:
                return await self._add_process(tries - 1)
        raise RunError("A reward process did not start.")


async def _read_line(process: Process, timeout: float) -> bytes:
    """Kills `process` on cancellation, since it would otherwise outlive a stopped command until its task ends."""
    assert process.stdout
    try:
        return await asyncio.wait_for(process.stdout.readline(), timeout)
    except asyncio.CancelledError:
        while process.returncode is None:
            with contextlib.suppress(asyncio.CancelledError):  # the event loop's shutdown cancels every task again
                await _kill(process)
        raise


async def _kill(process: Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in (*parent.children(recursive=True), parent):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    await process.wait()
