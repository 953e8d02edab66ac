"""Pushing the staged weights to servers: prepare, pause, load, verify, continue. Every wait has a deadline."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

import torch

from arealite.errors import ServerError
from arealite.generation.connection import Access, Connection, Refused
from arealite.generation.control import Control
from arealite.messages import Pushed, Server
from arealite.models.lora import adapter_shapes, peft_config
from arealite.runtime.addresses import AddressBook
from arealite.runtime.job import Job
from arealite.runtime.tasks import all_of
from arealite.weights.adapter import AdapterTransport
from arealite.weights.broadcast import BroadcastTransport
from arealite.weights.checksums import Checksums
from arealite.weights.delta import DeltaTransport
from arealite.weights.files import DiskTransport, MemoryTransport
from arealite.weights.snapshot import Schema, Weights
from arealite.weights.transport import Transport


class Sender:
    def __init__(self, job: Job, key: str) -> None:
        self._job, self._seconds = job, job.config.flush_request_timeout
        self._control = Control(Access.of(job.config.actor.sglang, key))
        self._receivers = Connection(Access(key, key))
        self._transport = self._make_transport()
        self.version: int | None = None
        self._verified: set[Server] = set()
        self._hashing = asyncio.Lock()
        self._longest_pause, self._moved_before = 0.0, 0

    async def close(self) -> None:
        await self._control.close()
        await self._receivers.close()

    def stage(self, version: int, weights: Weights) -> None:
        """Never during a push."""
        self._longest_pause, self._moved_before = 0.0, self._transport.moved
        self._transport.stage(version, weights)
        self._checksums = Checksums(self._transport.snapshot, self._job.model)
        self.version = version

    @property
    def metrics(self) -> dict[str, float | None]:
        """What the staged version has cost so far."""
        if not self._longest_pause:
            return {"update_bytes": None, "update_paused_seconds": None}
        moved = self._transport.moved - self._moved_before
        return {"update_bytes": moved, "update_paused_seconds": self._longest_pause}

    async def push(self, servers: Sequence[Server]) -> Pushed:
        assert self.version is not None
        outcome = Pushed(self.version, [])
        await all_of(self._serve(party, outcome) for party in self._transport.parties(servers))
        return outcome

    async def _serve(self, party: Sequence[Server], outcome: Pushed) -> None:
        try:
            await self._transport.prepare(party)
            async with asyncio.timeout(self._seconds):
                await self._update(party, outcome)
        except (ServerError, TimeoutError) as error:
            if len(party) > 1:  # one fails them all, so try each alone
                await all_of(self._serve([server], outcome) for server in party)
                return
            why = str(error) or f"{party[0].url} took over flush_request_timeout={self._seconds:g} s"
            outcome.failures.append((party[0], f"did not load version {outcome.version} of the weights: {why}."))
            if isinstance(error, Refused) and self._job.config.actor.sglang.urls:  # its owner still has use for it
                with contextlib.suppress(ServerError, TimeoutError):
                    await asyncio.wait_for(self._control.unpause(party[0].url), self._seconds)

    async def _update(self, party: Sequence[Server], outcome: Pushed) -> None:
        started, urls = time.perf_counter(), [server.url for server in party]
        fitted, is_adapter = self._job.fitted, isinstance(self._transport, AdapterTransport)
        if not is_adapter:
            await all_of(self._control.pause(url, keeps_routes=bool(fitted.router_replay)) for url in urls)
        if fitted.layout.colocated:
            await all_of(map(self._control.regain_memory, urls))
        await self._transport.load(party, outcome.version)
        if not is_adapter:
            await all_of(self._verify(one, outcome) for one in party if self._should_verify(one, outcome.version))
            if not outcome.mismatch:  # nothing is ever sampled from weights that are known to be wrong
                await all_of(map(self._control.unpause, urls))
        self._longest_pause = max(self._longest_pause, time.perf_counter() - started)

    async def _verify(self, server: Server, outcome: Pushed) -> None:
        ranks = await self._control.checksums(server.url)
        async with self._hashing:  # the first server's turn computes our side for all
            names = await asyncio.to_thread(self._checksums.differences, ranks)
        self._verified.add(server)
        if names:
            outcome.mismatch = (
                f"{server.url} reported success but does not hold version {outcome.version} of the weights. "
                f"{len(names)} of its tensors differ from the trainer's or are missing, such as {names[0]}."
            )

    def _should_verify(self, server: Server, version: int) -> bool:
        """Early updates may change so little that a skipped tensor would not show, hence the powers of two."""
        every = self._job.config.weight_sync.verify_freq_steps
        return every is not None and (server not in self._verified or version % every == 0 or version.bit_count() == 1)

    def _make_transport(self) -> Transport:
        job, fitted = self._job, self._job.fitted
        if (lora := job.config.actor.lora).rank:
            schema, config = (
                Schema(adapter_shapes(job.model, lora.rank), fitted.server_dtype),
                peft_config(job.model, lora, job.model.path),
            )
            return AdapterTransport(self._control, job.directory.weights, schema, config, fitted.transport == "disk")
        common = (self._control, job.directory.weights, Schema(job.model.shapes, fitted.server_dtype))
        if fitted.transport == "broadcast":
            return BroadcastTransport(
                *common,
                device=torch.device(fitted.device),
                server_ranks=fitted.layout.server_ranks,
                bucket_bytes=job.config.weight_sync.bucket_mb * (1 << 20),
                seconds=self._seconds,
            )
        if fitted.transport == "delta":
            return DeltaTransport(
                *common,
                pretrained=job.model.path,
                receivers=self._receivers,
                book=AddressBook(job.directory.addresses),
                node_of=lambda server: job.node_of(server.index),
                seconds=self._seconds,
            )
        return DiskTransport(*common) if fitted.transport == "disk" else MemoryTransport(*common)
