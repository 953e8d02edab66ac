"""Talking to a generation server over HTTP, and starting one as a run would."""

import asyncio
import contextlib
from dataclasses import dataclass

import aiohttp
import pytest
import tiny
from runs import COIN, config_of, tiny_run, wait_until

from arealite.runtime.job import Job
from experiments.ppo_math import ROLES
from launcher.launch import prepared
from launcher.supervisor import Supervisor

KEY = "a-key-for-tests"
PROMPT = list(range(10, 40))
LONG = 900


def open_session():
    """SGLang closes a connection after 5 idle seconds, so aiohttp's default of 15 could reuse one as it closes."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(keepalive_timeout=3))


class Http:
    def __init__(self, url, session):
        self.url, self.session = url, session

    async def post(self, route, key=KEY, **body):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        async with self.session.post(f"{self.url}/{route}", json=body, headers=headers) as reply:
            return reply.status, await reply.json(content_type=None)

    async def ok(self, route, **body):
        status, reply = await self.post(route, **body)
        assert status == 200, reply
        return reply

    async def get(self, route):
        async with self.session.get(f"{self.url}/{route}", headers={"Authorization": f"Bearer {KEY}"}) as reply:
            return reply.status, await reply.json(content_type=None)

    async def generate(self, prompt=PROMPT, rid=None, **params):
        params = {"max_new_tokens": 12, "ignore_eos": True, **params}
        return await self.ok("generate", input_ids=prompt, sampling_params=params, return_logprob=True, rid=rid)

    async def tokens_in_use(self):
        return (await self.get("v1/loads"))[1]["loads"][0]["num_total_tokens"]

    async def start_long_request(self, rid=None, length=220):
        """Returns once it has some tokens. It must be the only one."""
        while await self.tokens_in_use():
            await asyncio.sleep(0.005)
        task = asyncio.create_task(self.generate(rid=rid, max_new_tokens=length))
        while await self.tokens_in_use() < len(PROMPT) + 3:
            assert not task.done()
        return task


def assert_plain(model, prompt, reply, temperature=1.0):
    logprobs, ids, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
    assert list(ids) == reply["output_ids"]
    assert logprobs == pytest.approx(tiny.plain_logprobs(model, prompt, list(ids), temperature).tolist(), abs=1e-4)


@dataclass
class Started:
    job: Job
    urls: list[str]


@contextlib.contextmanager
def started(model, folder, *overrides):
    """The servers and receivers of a run, and nothing else of it."""
    config = config_of(tiny_run(model, folder, COIN, *overrides))
    with prepared(config, ROLES) as (job, plan), Supervisor(job.directory, KEY) as supervisor:
        processes = [process for process in plan if process.name.startswith(("server", "receiver"))]
        supervisor.start(processes)
        addresses = [job.directory.addresses / process.name for process in processes]
        wait_until(lambda: all(path.exists() for path in addresses), 300)
        yield Started(job, [path.read_text() for path in addresses if path.name.startswith("server")])
