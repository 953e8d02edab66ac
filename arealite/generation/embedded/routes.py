"""SGLang's HTTP routes for generating, pausing and asking after the server."""

import uuid

import msgspec
from aiohttp import web

from arealite.generation.embedded.engine import Engine
from arealite.generation.protocol import AbortRequest, GenerateRequest, Load, LoadsReply, PauseRequest
from arealite.runtime.web import json_reply, to_the_end


class Routes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._in_flight: set[str] = set()

    def table(self) -> list[web.RouteDef]:
        commands = (self.abort_request, self.pause_generation, self.continue_generation)
        return [
            web.post("/generate", self.generate),
            *(web.post(f"/{handler.__name__}", to_the_end(handler)) for handler in commands),
            web.get("/ready", self.ready),
            web.get("/health", to_the_end(self.health)),
            web.get("/model_info", self.model_info),
            web.get("/v1/loads", self.loads),
        ]

    async def generate(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=GenerateRequest)
        if body.stream:
            raise ValueError("Streaming is not supported.")
        rid = body.rid or uuid.uuid4().hex
        if rid in self._in_flight:
            raise ValueError(f"The request {rid} is still in flight.")
        self._in_flight.add(rid)
        try:
            reply = await self._engine.generate(rid, body)
        finally:
            self._in_flight.remove(rid)
        if not body.return_logprob:
            reply.meta_info.output_token_logprobs = []
        return json_reply(reply)

    async def abort_request(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=AbortRequest)
        if body.abort_all or body.rid:
            await self._engine.abort("" if body.abort_all else body.rid)
        return web.Response()

    async def pause_generation(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=PauseRequest)
        await self._engine.pause(abort=body.mode == "abort")
        return json_reply({"status": "ok"})

    async def continue_generation(self, request: web.Request) -> web.Response:
        self._engine.resume()
        return json_reply({"status": "ok"})

    async def ready(self, request: web.Request) -> web.Response:
        return web.Response(status=503 if self._engine.paused else 200)

    async def health(self, request: web.Request) -> web.Response:
        """Answers once the running pass, if there is one, has ended."""
        await self._engine.between_passes(lambda: None)
        return web.Response()

    async def model_info(self, request: web.Request) -> web.Response:
        return json_reply({"model_path": self._engine.spec.path, "weight_version": self._engine.version})

    async def loads(self, request: web.Request) -> web.Response:
        return json_reply(LoadsReply([Load(self._engine.tokens_in_use)]))
