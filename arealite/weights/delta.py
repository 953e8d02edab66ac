"""Weights as patches, for slow links. A receiver on each servers' node rebuilds them while generation goes on."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import torch

from arealite.errors import ServerError
from arealite.generation.connection import Connection, Refused, Unreachable
from arealite.generation.control import Control
from arealite.messages import Server
from arealite.runtime.addresses import AddressBook, receiver_name
from arealite.runtime.tasks import all_of
from arealite.weights.patch import Bits, make_patch, pieces
from arealite.weights.snapshot import Schema, Snapshot, Weights
from arealite.weights.transport import Transport

_RETRY_SECONDS = 0.5


class DeltaTransport(Transport):
    def __init__(
        self,
        control: Control,
        folder: Path,
        schema: Schema,
        *,
        pretrained: str,
        receivers: Connection,
        book: AddressBook,
        node_of: Callable[[Server], int],
        seconds: float,
    ) -> None:
        self._control, self._receivers, self._book, self._node_of = control, receivers, book, node_of
        self._seconds = seconds
        self._width = getattr(torch, schema.dtype).itemsize
        self.snapshot, self._before = (Snapshot.in_memory(folder / name, schema) for name in ("even", "odd"))
        self.snapshot.write_pretrained(pretrained)  # as each receiver starts
        self._patches: dict[int, asyncio.Future[bytes]] = {}
        self._folders: dict[int, str] = {}

    def stage(self, version: int, weights: Weights) -> None:
        self.snapshot, self._before, self._patches = self._before, self.snapshot, {}
        self.snapshot.write(weights)

    def parties(self, servers: Sequence[Server]) -> list[list[Server]]:
        by_node = defaultdict(list)
        for server in servers:
            by_node[self._node_of(server)].append(server)
        return list(by_node.values())

    async def prepare(self, party: Sequence[Server]) -> None:
        node = self._node_of(party[0])
        async with asyncio.timeout(self._seconds) as deadline:
            while receiver := await self._book.find(receiver_name(node)):
                try:
                    self._folders[node] = await self._upload(receiver, deadline)
                    return
                except Unreachable:  # it is being restarted
                    await asyncio.sleep(_RETRY_SECONDS)
        raise ServerError(f"{receiver_name(node)} is gone")

    async def load(self, party: Sequence[Server], version: int) -> None:
        folder = self._folders[self._node_of(party[0])]
        await all_of(self._control.load_folder(server.url, folder, version) for server in party)

    async def _upload(self, receiver: str, deadline: asyncio.Timeout) -> str:
        """Returns the folder in which the receiver has the weights. Each piece renews the deadline."""
        pairs = list(zip(pieces(self._before.data, self._width), pieces(self.snapshot.data, self._width), strict=True))

        def patch(number: int) -> asyncio.Future[bytes]:  # made once for all nodes
            if number not in self._patches:
                self._patches[number] = asyncio.create_task(_encode(*pairs[number]))
            return self._patches[number]

        for number, (_, new) in enumerate(pairs):
            data = await asyncio.shield(patch(number))
            patch(min(number + 1, len(pairs) - 1))  # the next is made while this one travels
            try:
                await self._send(receiver, number, data)
            except Refused:  # it missed a version
                await self._send(receiver, number, await _encode(None, new))
            deadline.reschedule(asyncio.get_running_loop().time() + self._seconds)
        return (await self._receivers.get(receiver, "folder")).decode()

    async def _send(self, receiver: str, number: int, data: bytes) -> None:
        self.moved += len(data)
        await self._receivers.put(receiver, f"pieces/{number}", data)


async def _encode(old: Bits | None, new: Bits) -> bytes:
    return msgspec.msgpack.encode(await asyncio.to_thread(make_patch, old, new))
