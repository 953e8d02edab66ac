"""Putting the embedded server together, alone or as a process of a run."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import torch
from tokenizers import Tokenizer

from arealite.generation.embedded.engine import Engine
from arealite.generation.embedded.paged import PagedRunner
from arealite.generation.embedded.request import Decode
from arealite.generation.embedded.routes import Routes
from arealite.generation.embedded.runner import Runner
from arealite.generation.embedded.scheduler import CohortScheduler, Scheduler
from arealite.generation.embedded.weight_routes import WeightRoutes
from arealite.models.spec import ModelSpec
from arealite.runtime.addresses import AddressBook, server_name
from arealite.runtime.cores import CoreShare
from arealite.runtime.identity import own_host, own_life, run_key
from arealite.runtime.job import Job
from arealite.runtime.web import serving

# Long prompts are computed in pieces of this size, which bounds memory and how long a pause waits.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
_MOST_BODY_BYTES = 1 << 24


class Sizes(NamedTuple):
    dtype: str
    device: str
    cache_tokens: int
    most_running: int
    is_packed: bool
    deterministic: bool = False


def make_engine(spec: ModelSpec, sizes: Sizes, decode: Decode, cores: CoreShare) -> Engine:
    model = (spec, getattr(torch, sizes.dtype), torch.device(sizes.device))
    if sizes.is_packed:
        runner: Runner = PagedRunner(*model, sizes.cache_tokens)
    else:
        from arealite.generation.embedded.plain import PlainRunner  # transformers takes seconds to import

        runner = PlainRunner(*model)
    if sizes.device == "cpu":
        cores.follow(runner.layers)
    scheduler = CohortScheduler if sizes.deterministic else Scheduler
    return Engine(runner, scheduler(sizes.cache_tokens, sizes.most_running, _BATCH_TOKENS[sizes.device]), decode, cores)


async def serve(engine: Engine, key: str, host: str, announce: Callable[[str], None], port: int = 0) -> None:
    """Tell `announce` the URL. Returns only by raising."""
    routes = [*Routes(engine).table(), *WeightRoutes(engine, host).table()]
    async with serving(routes, key, host, _MOST_BODY_BYTES, port) as url:
        announce(url)
        await engine.run()


def main(job: Job, index: int) -> None:
    fitted, config, book = job.fitted, job.config, AddressBook(job.directory.addresses)
    assert fitted.kv_cache_tokens
    most = config.actor.embedded.max_running_requests
    sizes = Sizes(
        fitted.server_dtype, fitted.device, fitted.kv_cache_tokens, most, fitted.setup.is_packed, config.deterministic
    )
    engine = make_engine(
        job.model, sizes, Tokenizer.from_file(str(job.directory.tokenizer)).decode, CoreShare.of(job, index)
    )
    asyncio.run(serve(engine, run_key(), own_host(), lambda url: book.publish(server_name(index), own_life(), url)))
