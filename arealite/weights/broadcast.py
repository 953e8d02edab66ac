"""Weights by collective broadcast, in buckets: NCCL between GPUs, and gloo between CPU processes.

The trainer's rank 0 and a party of servers form a group of their own, which lasts while the party stays the same.
"""

import asyncio
import contextlib
import functools
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, TypeVar, cast
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from msgspec.structs import replace

from arealite.errors import ServerError
from arealite.generation.connection import Refused
from arealite.generation.control import Control
from arealite.generation.protocol import BucketRequest, JoinRequest, LeaveRequest
from arealite.messages import Server
from arealite.runtime.tasks import all_of
from arealite.weights.collective import Collective
from arealite.weights.snapshot import Schema, Snapshot, Weights
from arealite.weights.transport import Transport

Result = TypeVar("Result")


def cut_buckets(spans: dict[str, slice], most_bytes: float) -> Iterator[list[str]]:
    """Runs of whole tensors. One that is larger than a bucket goes alone."""
    bucket: list[str] = []
    for name, span in spans.items():
        if bucket and span.stop - spans[bucket[0]].start > most_bytes:
            yield bucket
            bucket = []
        bucket.append(name)
    yield bucket


def _address_towards(url: str) -> str:
    """Our address on the way to a server. Connecting a datagram socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(url).hostname, 1))
        return str(probe.getsockname()[0])


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """So that a broadcast does not queue behind the trainer's next step."""
    return torch.cuda.Stream(priority=-1)


class _Group:
    """Rank 0's end. Closing it fails whatever still waits for it, here and in the servers."""

    def __init__(self, party: Sequence[Server], ranks: int, device: torch.device, seconds: float) -> None:
        self._device, self._seconds, self._thread = device, seconds, ThreadPoolExecutor(1)
        self._collective: Collective | None = None
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((_address_towards(party[0].url), 0), backlog=4096)
        host, port = listener.getsockname()
        self._store: dist.Store | None = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        backend: Literal["gloo", "nccl"] = "gloo" if device.type == "cpu" else "nccl"
        self.place = JoinRequest(host, port, 0, 1 + len(party) * ranks, f"weights-{secrets.token_hex(8)}", backend)

    async def join(self) -> None:
        host = self.place.master_address
        self._collective = await self._run(lambda: Collective(self.place, host, self._device, self._seconds))

    async def send(self, bucket: torch.Tensor) -> None:
        collective = cast(Collective, self._collective)

        def broadcast() -> None:
            with torch.cuda.StreamContext(_side_stream()) if self._device.type == "cuda" else contextlib.nullcontext():
                collective.broadcast(bucket.to(self._device))

        await self._run(broadcast)

    def close(self) -> None:
        doomed = [self._collective] if self._collective else []
        self._store = self._collective = None
        if doomed and self._device.type == "cuda":
            threading.Thread(target=doomed[0].close, daemon=True).start()
        self._thread.submit(doomed.clear)  # freeing a gloo group waits for its last broadcast
        self._thread.shutdown(wait=False)

    async def _run(self, work: Callable[[], Result]) -> Result:
        def without_traceback() -> Result | str:  # which would keep the group, and its connections, alive
            try:
                return work()
            except torch.OutOfMemoryError:  # no fault of the servers
                raise
            except RuntimeError as error:
                return str(error)

        outcome = await asyncio.get_running_loop().run_in_executor(self._thread, without_traceback)
        if isinstance(outcome, str):
            raise ServerError(f"the broadcast failed: {outcome:.300}")
        return outcome


class BroadcastTransport(Transport):
    def __init__(
        self,
        control: Control,
        folder: Path,
        schema: Schema,
        *,
        device: torch.device,
        server_ranks: int,
        bucket_bytes: float,
        seconds: float,
    ) -> None:
        self._control, self._device, self._ranks, self._seconds = control, device, server_ranks, seconds
        self.snapshot = Snapshot.in_memory(folder / "staged", schema)
        self._spans = schema.spans
        self._buckets = list(cut_buckets(self._spans, bucket_bytes))
        self._groups: dict[frozenset[Server], _Group] = {}
        self._memberships: dict[Server, str] = {}

    def stage(self, version: int, weights: Weights) -> None:
        self.snapshot.write(weights)

    def parties(self, servers: Sequence[Server]) -> list[list[Server]]:
        return [list(servers)]

    async def load(self, party: Sequence[Server], version: int) -> None:
        key = frozenset(party)
        try:
            if key not in self._groups:
                await self._form(party)
            await self._tell(party, "begin_weight_update")
            for names in self._buckets:
                await self._send(party, self._groups[key], names, version)
            await self._tell(party, "end_weight_update")
        except BaseException:
            if group := self._groups.pop(key, None):
                group.close()
            raise

    async def _form(self, party: Sequence[Server]) -> None:
        for overlapping in [key for key in self._groups if not key.isdisjoint(party)]:
            self._groups.pop(overlapping).close()
        await all_of(map(self._tidy, party))
        group = self._groups[frozenset(party)] = _Group(party, self._ranks, self._device, self._seconds)
        self._memberships |= dict.fromkeys(party, group.place.group_name)
        places = (replace(group.place, rank_offset=1 + number * self._ranks) for number in range(len(party)))
        calls = (
            self._control.command(server.url, "init_weights_update_group", place)
            for server, place in zip(party, places, strict=True)
        )
        await all_of([group.join(), *calls])

    async def _tidy(self, server: Server) -> None:
        """Undo what a broken broadcast, or an earlier party, may have left."""
        with contextlib.suppress(Refused):
            await self._control.command(server.url, "end_weight_update")
        if name := self._memberships.pop(server, None):
            with contextlib.suppress(Refused):
                await self._control.command(server.url, "destroy_weights_update_group", LeaveRequest(name))

    async def _send(self, party: Sequence[Server], group: _Group, names: list[str], version: int) -> None:
        schema, is_last = self.snapshot.schema, names is self._buckets[-1]
        request = BucketRequest(
            names,
            [cast(Any, schema.dtype)] * len(names),
            [schema.shapes[name] for name in names],
            group.place.group_name,
            "flattened_bucket",
            weight_version=self._control.access.version_name(version) if is_last else None,
            flush_cache=is_last,
        )
        bucket = torch.from_numpy(self.snapshot.data[self._spans[names[0]].start : self._spans[names[-1]].stop])
        await all_of([self._tell(party, "update_weights_from_distributed", request), group.send(bucket)])
        self.moved += len(bucket)

    async def _tell(self, party: Sequence[Server], route: str, body: object = None) -> None:
        await all_of(self._control.command(server.url, route, body) for server in party)
