"""The real manager's CPU time and memory, in a process of its own, with 512 servers and 32,768 sequences in flight."""

import argparse
import asyncio
import contextlib
import dataclasses
import os
import resource
import secrets
import sys
import tempfile
import time
from collections.abc import AsyncIterator

import psutil

from arealite.data.table import write_records
from arealite.runtime.identity import HOST_VARIABLE, KEY_VARIABLE, LOOPBACK, import_path
from arealite.runtime.job import Job
from arealite.runtime.tasks import Tasks, first_of
from benchmarks.simulation.cluster import ROWS, Choice, Cluster
from benchmarks.simulation.peers import Peers
from benchmarks.simulation.scenario import MODEL, Scenario

SERVERS, TRAINERS, SEQUENCES = 512, 128, 32768
SCENARIO = Scenario(nodes=(SERVERS + TRAINERS) // Scenario.gpus_per_node)
GROUPS = SEQUENCES // SCENARIO.responses
_CHOICE = Choice(f"sglang.d{SERVERS}+d{TRAINERS}", GROUPS)
_ENDLESS, _FAST_STEPS, _SMALL_BATCH, _READINGS = 10**9, 10, 2, 10
# ZMQ gives each worker's queues two blocks of 256 messages, whose pages count once a message has passed through them.
_WARM_UP_GROUPS, _AT_ONCE = 640 * TRAINERS, 32
_MANAGER = """
import pathlib, sys
from arealite.manager.service import main
from arealite.runtime.directory import RunDirectory
from arealite.runtime.job import load_job
main(load_job(RunDirectory(pathlib.Path(sys.argv[1]))), 0)
"""


@contextlib.asynccontextmanager
async def managed(cluster: Cluster, tasks: Tasks) -> AsyncIterator[tuple[Peers, psutil.Process]]:
    """A manager that has filled its servers."""
    with tempfile.TemporaryDirectory() as folder:
        job, key = Job(cluster.config, {"actor": MODEL}, cluster.fitted, folder), secrets.token_hex(16)
        job.directory.live.mkdir(parents=True)
        job.save()
        write_records(job.directory.rows(1), ({"prompt": str(row)} for row in range(ROWS)))
        variables = os.environ | import_path() | {KEY_VARIABLE: key, HOST_VARIABLE: LOOPBACK}
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", _MANAGER, folder, env=variables)

        async def watch() -> None:
            raise RuntimeError(f"the manager ended with status {await process.wait()}")

        watcher, peers = tasks.start(watch()), Peers(job, key, tasks)
        try:
            await peers.start()
            await peers.until_full()
            yield peers, psutil.Process(process.pid)
            assert len(peers.servers_used) == peers.servers_updated == cluster.fitted.layout.servers
        finally:
            watcher.cancel()
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
            await peers.close()


async def _time_steps(peers: Peers, manager: psutil.Process, steps: int, step_seconds: float, at_once: int) -> str:
    def counters() -> tuple[float, ...]:
        return time.monotonic(), sum(manager.cpu_times()[:2]), peers.messages, peers.probes

    before, version = counters(), peers.version
    for ended in range(at_once, steps * SCENARIO.prompts + 1, at_once):
        await asyncio.sleep(before[0] + step_seconds * ended / SCENARIO.prompts - time.monotonic())
        await peers.finish(at_once)
    await peers.until_version(version + steps)
    seconds, cpu, messages, probes = (now - then for now, then in zip(counters(), before, strict=True))
    return (
        f"{seconds / steps:.2f} s and {cpu / steps:.2f} CPU s a step, {cpu / seconds:.0%} of a core; "
        f"{messages / seconds:,.0f} messages and {probes / seconds:,.0f} HTTP probes a second"
    )


async def _cpu(tasks: Tasks) -> None:
    cluster = Cluster(SCENARIO, _CHOICE, SCENARIO.staleness, _ENDLESS)
    forecast = cluster.fitted.forecast.step_seconds
    print(f"{SERVERS} servers, {cluster.fitted.rollout_workers} workers, {SEQUENCES:,} sequences in flight")
    async with managed(cluster, tasks) as (peers, manager):
        print(f"At the planner's {forecast:.1f} s a step:", await _time_steps(peers, manager, 1, forecast, 1))
        print("As fast as it goes:", await _time_steps(peers, manager, _FAST_STEPS, 0, 32), flush=True)


async def _memory(tasks: Tasks, steps: int) -> None:
    """Steps are small, so that there is time for them, and the bound is as wide as keeps the servers full."""
    small = dataclasses.replace(SCENARIO, prompts=_SMALL_BATCH)
    async with managed(Cluster(small, _CHOICE, GROUPS // _SMALL_BATCH, _ENDLESS), tasks) as (peers, manager):
        print(f"RSS at the start: {manager.memory_info().rss / 1e6:.1f} MB")
        for _ in range(0, _WARM_UP_GROUPS, _SMALL_BATCH * _AT_ONCE):
            await peers.finish(_SMALL_BATCH * _AT_ONCE)
        await peers.until_version(warm := _WARM_UP_GROUPS // _SMALL_BATCH)
        print(f"After {_WARM_UP_GROUPS:,} groups, with {_SMALL_BATCH} a step:")
        for step in range(1, steps + 1):
            await peers.finish(_SMALL_BATCH)
            await peers.until_version(warm + step)
            if step == 1 or step % max(1, steps // _READINGS) == 0:
                print(f"  step {step:>6,}: {manager.memory_info().rss / 1e6:.1f} MB", flush=True)


async def _measure(steps: int) -> None:
    tasks = Tasks()
    await first_of(_cpu(tasks), tasks.until_failure())
    await first_of(_memory(tasks, steps), tasks.until_failure())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="over which memory is watched")
    steps, (_, most_files) = parser.parse_args().steps, resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(_measure(steps))


if __name__ == "__main__":
    main()
