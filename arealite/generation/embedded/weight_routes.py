"""SGLang's HTTP routes for loading, checking and giving up the weights."""

import asyncio
import math
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from aiohttp import web
from safetensors import SafetensorError

from arealite.generation import protocol
from arealite.generation.embedded.engine import Engine
from arealite.models.files import WeightFiles
from arealite.runtime.web import json_reply, to_the_end
from arealite.weights.collective import Collective

_PATIENCE_SECONDS = 1800  # as SGLang's. The trainer sets the real deadline, and then closes the group


class WeightRoutes:
    def __init__(self, engine: Engine, host: str) -> None:
        self._engine, self._runner, self._host = engine, engine.runner, host
        self._groups: dict[str, Collective] = {}
        self._in_session = False

    def table(self) -> list[web.RouteDef]:
        handlers = (
            self.update_weights_from_disk,
            self.init_weights_update_group,
            self.destroy_weights_update_group,
            self.begin_weight_update,
            self.update_weights_from_distributed,
            self.end_weight_update,
            self.load_lora_adapter,
            self.unload_lora_adapter,
            self.update_weight_version,
            self.weights_checker,
            self.release_memory_occupation,
            self.resume_memory_occupation,
        )
        return [web.post(f"/{handler.__name__}", to_the_end(handler)) for handler in handlers]

    async def update_weights_from_disk(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=protocol.UpdateRequest)

        def load() -> None:
            files = WeightFiles(Path(body.model_path))
            self._runner.load(files.shapes, files.read)

        if not body.flush_cache:
            raise ValueError("flush_cache=false is not supported: an update always flushes the cache.")
        return await self._update(load, body.weight_version)

    async def init_weights_update_group(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=protocol.JoinRequest)
        try:
            self._groups[body.group_name] = await asyncio.to_thread(
                Collective, body, self._host, self._runner.device, _PATIENCE_SECONDS
            )
        except RuntimeError as error:
            raise ValueError(f"The group could not be joined: {error}") from None
        return _success()

    async def destroy_weights_update_group(self, request: web.Request) -> web.Response:
        name = msgspec.json.decode(await request.read(), type=protocol.LeaveRequest).group_name
        self._group(name).close()
        del self._groups[name]
        return _success()

    async def begin_weight_update(self, request: web.Request) -> web.Response:
        return self._set_session(True)

    async def end_weight_update(self, request: web.Request) -> web.Response:
        return self._set_session(False)

    async def update_weights_from_distributed(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=protocol.BucketRequest)
        group, dtypes = self._group(body.group_name), [getattr(torch, name) for name in body.dtypes]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(body.shapes, dtypes, strict=True)]
        shapes = dict(zip(body.names, body.shapes, strict=True))
        if not self._in_session:
            raise ValueError("Call begin_weight_update first.")

        def load() -> None:
            bucket = torch.empty(sum(sizes), dtype=torch.uint8, device=self._runner.device)
            group.broadcast(bucket)
            parts = dict(zip(body.names, map(torch.Tensor.view, bucket.split(sizes), dtypes), strict=True))
            self._runner.load(shapes, lambda name: parts[name].view(shapes[name]))

        return await self._update(load, body.weight_version)

    async def load_lora_adapter(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=protocol.AdapterRequest)
        try:
            await asyncio.to_thread(self._engine.adapters.load, body.lora_name, Path(body.lora_path))
        except (OSError, KeyError, SafetensorError) as error:
            raise ValueError(f"{body.lora_path} has no adapter: {error!r}") from None
        return _success()

    async def unload_lora_adapter(self, request: web.Request) -> web.Response:
        self._engine.adapters.unload(msgspec.json.decode(await request.read(), type=protocol.AdapterRequest).lora_name)
        return _success()

    async def update_weight_version(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=protocol.LabelRequest)
        self._engine.version = body.new_version
        if body.abort_all_requests:
            await self._engine.abort("")
        return _success()

    async def weights_checker(self, request: web.Request) -> web.Response:
        msgspec.json.decode(await request.read(), type=protocol.ChecksumRequest)
        checksums = await self._engine.between_passes(self._runner.checksums)
        return json_reply(protocol.ChecksumReply([protocol.RankChecksums(checksums)]))

    async def release_memory_occupation(self, request: web.Request) -> web.Response:
        if not self._engine.paused:
            raise ValueError("Pause generation first.")
        tags = msgspec.json.decode(await request.read(), type=protocol.MemoryRequest).tags
        await self._engine.between_passes(lambda: self._runner.release(with_weights=not tags or "weights" in tags))
        return json_reply(None)

    async def resume_memory_occupation(self, request: web.Request) -> web.Response:
        await self._engine.between_passes(self._runner.regain)
        return json_reply(None)

    async def _update(self, load: Callable[[], None], version: str | None) -> web.Response:
        try:
            await self._engine.update(load, version)
        except (OSError, SafetensorError, RuntimeError) as error:
            raise ValueError(str(error)) from None
        return _success()

    def _group(self, name: str) -> Collective:
        if name not in self._groups:
            raise ValueError(f"There is no group {name}.")
        return self._groups[name]

    def _set_session(self, wanted: bool) -> web.Response:
        if self._in_session == wanted:
            raise ValueError("An update is already open." if wanted else "No update is open.")
        self._in_session = wanted
        return _success()


def _success() -> web.Response:
    return json_reply({"success": True})
