"""The delta receiver's process: it keeps the weights in its node's memory, and patches them piece by piece."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import msgspec
import torch
from aiohttp import web

from arealite.runtime.addresses import AddressBook, receiver_name
from arealite.runtime.identity import own_host, own_life, run_key
from arealite.runtime.job import Job
from arealite.runtime.pulse import run_with_pulse
from arealite.runtime.web import serving, to_the_end
from arealite.weights.patch import PIECE_BYTES, Patch, apply_patch, pieces
from arealite.weights.snapshot import Schema, Snapshot


@contextlib.asynccontextmanager
async def receiving(snapshot: Snapshot, key: str, host: str) -> AsyncIterator[str]:
    """Yields the URL."""
    parts = pieces(snapshot.data, getattr(torch, snapshot.schema.dtype).itemsize)
    digests: list[bytes | None] = [None] * len(parts)
    one_at_a_time = asyncio.Lock()

    async def put_piece(request: web.Request) -> web.Response:
        number, patch = int(request.match_info["number"]), msgspec.msgpack.decode(await request.read(), type=Patch)
        if number >= len(parts):
            raise ValueError(f"There are {len(parts)} pieces.")
        async with one_at_a_time:
            if digests[number] != patch.digest:  # a server that rejoins has the same version sent again
                await asyncio.to_thread(apply_patch, parts[number], patch)
                digests[number] = patch.digest
        return web.Response()

    async def get_folder(request: web.Request) -> web.Response:
        return web.Response(text=str(snapshot.folder))

    routes = [web.put(r"/pieces/{number:\d+}", to_the_end(put_piece)), web.get("/folder", get_folder)]
    async with serving(routes, key, host, 2 * PIECE_BYTES) as url:
        yield url


async def _serve(job: Job, node: int) -> None:
    name, life = receiver_name(node), own_life()
    schema = Schema(job.model.shapes, job.fitted.server_dtype)
    snapshot = Snapshot.in_memory(job.directory.weights / f"{name}.{life}", schema)
    await asyncio.to_thread(snapshot.write_pretrained, job.model.path)
    async with receiving(snapshot, run_key(), own_host()) as url:
        AddressBook(job.directory.addresses).publish(name, life, url)
        await asyncio.Future()


def main(job: Job, index: int) -> None:
    run_with_pulse(_serve(job, index))
