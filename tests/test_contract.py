"""What a run relies on in a generation server. Each test runs against the embedded server and the real SGLang."""

import asyncio
import contextlib
import copy
import os
import shutil
import uuid

import psutil
import pytest
import tiny
import torch
from runs import COIN, check_trained_once_within_bound, finish, launch, records, tiny_run
from safetensors.torch import load_file, save_file
from servers import KEY, LONG, PROMPT, Http, assert_plain, open_session, started

from arealite.generation.client import GenerationClient, Terms
from arealite.generation.connection import Access
from arealite.generation.control import Control
from arealite.generation.protocol import SamplingParams
from arealite.messages import Server
from arealite.weights.sender import Sender

SIZES = {"max_position_embeddings": 1024}
TRANSPORTS = ["memory", "broadcast", "disk", "delta"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two tied models of one shape, with no stored head. Servers start with the first."""
    return [tiny.make_model(tmp_path_factory.mktemp("model"), seed=seed, **SIZES) for seed in (0, 1)]


@pytest.fixture(scope="module")
def models(folders):
    return [tiny.load_model(folder).requires_grad_(False) for folder in folders]


@pytest.fixture(scope="module", params=["embedded", "sglang"])
def run(request, folders, tmp_path_factory):
    settings = [f"allocation_mode={request.param}.d1+d1", "weight_sync.transport=delta", "ppo.gen.max_new_tokens=1000"]
    if request.param == "sglang":
        python = request.getfixturevalue("sglang_python")
        settings += [f"actor.sglang.python={python}", "actor.sglang.extra_args.skip_tokenizer_init=false"]
    with started(folders[0], tmp_path_factory.mktemp("run"), *settings) as running:
        yield running


@contextlib.asynccontextmanager
async def fresh(run):
    """The server with its first weights, as version 0."""
    async with open_session() as session:
        server = Http(run.urls[0], session)
        await server.ok("pause_generation", mode="retract")
        await server.ok("update_weights_from_disk", model_path=run.job.model.path, weight_version="0")
        await server.ok("continue_generation")
        yield server


@contextlib.asynccontextmanager
async def sending(run, transport, bucket_mb=256):
    """Yields a function that pushes weights as the trainer does."""
    job = copy.deepcopy(run.job)
    job.fitted.transport, job.config.weight_sync.bucket_mb = transport, bucket_mb
    job.config.weight_sync.verify_freq_steps = 1
    for folder in job.directory.weights.iterdir():
        if not folder.name.startswith("receiver"):
            shutil.rmtree(folder)
    sender = Sender(job, KEY)

    async def push(version, weights):
        sender.stage(version, ((name, weights[name]) for name in job.model.shapes))
        outcome = await sender.push([Server(0, 0, run.urls[0])])
        assert (outcome.version, outcome.failures, outcome.mismatch) == (version, [], "")

    push.sender = sender
    yield push
    await sender.close()


def spans(reply):
    return [(span["version"], span["start"], span["end"]) for span in reply["meta_info"]["weight_versions"]]


async def test_log_probs_are_after_the_temperature_and_before_top_p_and_top_k(run, models):
    cases = [(PROMPT[: 3 + 9 * (index % 4)], [1.0, 0.5, 1.7][index % 3]) for index in range(12)]
    async with fresh(run) as server:
        replies = await asyncio.gather(*(server.generate(p, temperature=t, top_p=0.8, top_k=50) for p, t in cases))
    for (prompt, temperature), reply in zip(cases, replies, strict=True):
        assert_plain(models[0], prompt, reply, temperature)
        assert reply["meta_info"]["finish_reason"]["type"] == "length" and spans(reply) == [("0", 0, 12)]


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1, "temperature": 0.5}])
async def test_greedy_equals_transformers_and_reports_at_temperature_1(run, models, greedy):
    async with fresh(run) as server:
        reply = await server.generate(**greedy, ignore_eos=False)
    assert PROMPT + reply["output_ids"] == models[0].generate(torch.tensor([PROMPT]), max_new_tokens=12)[0].tolist()
    assert_plain(models[0], PROMPT, reply)


async def test_a_seed_repeats_a_response_and_unseeded_ones_differ(run):
    async with fresh(run) as server:
        replies = await asyncio.gather(*(server.generate(sampling_seed=seed) for seed in (3, 3, 4, None, None)))
    ids = [tuple(reply["output_ids"]) for reply in replies]
    assert ids[0] == ids[1] and len(set(ids)) == 4


async def test_each_of_the_models_end_tokens_stops_a_response_and_stays_in_it(run):
    async with fresh(run) as server:
        params = {"ignore_eos": False, "temperature": 50, "max_new_tokens": 99}
        replies = await asyncio.gather(*(server.generate(sampling_seed=seed, **params) for seed in range(30)))
    stopped = [reply["output_ids"] for reply in replies if reply["meta_info"]["finish_reason"]["type"] == "stop"]
    assert {ids[-1] for ids in stopped} == {tiny.EOS, tiny.END_OF_TURN}
    assert not any({tiny.EOS, tiny.END_OF_TURN} & set(ids[:-1]) for ids in stopped)


async def test_stop_tokens_and_strings_stay_in_the_ids_and_leave_the_text(run):
    decode = tiny.make_tokenizer().decode
    async with fresh(run) as server:
        ids = (await server.generate(sampling_seed=1, max_new_tokens=60))["output_ids"]
        end = next(end for end in range(4, 60) if (text := decode(ids[end - 2 : end])).isascii() and len(text) == 2)
        stop = ["never", decode(ids[end - 2 : end])]
        by_string = await server.generate(sampling_seed=1, max_new_tokens=60, stop=stop)
        last = await server.generate(sampling_seed=1, max_new_tokens=3, stop_token_ids=[ids[2]], ignore_eos=False)
    assert by_string["output_ids"] == ids[:end] and by_string["text"] == decode(ids[: end - 2], True)
    assert last["output_ids"] == ids[:3] and last["text"] == decode(ids[:2])
    assert last["meta_info"]["finish_reason"] == {"type": "stop", "matched": ids[2]}


async def test_bad_requests_are_refused_and_the_whole_context_can_be_used(run):
    async with fresh(run) as server:
        for params in ({"seed": 3}, {"top_k": 0}, {"top_p": 0}, {"max_new_tokens": 25}):
            assert (await server.post("generate", input_ids=[5] * 1000, sampling_params=params))[0] == 400
    async with Control(Access(KEY, KEY)) as connection:
        client, params = (
            GenerationClient(connection, Terms(1024, 7)),
            SamplingParams(max_new_tokens=24, ignore_eos=True),
        )
        assert len((await client.complete(run.urls[0], [5] * 1000, params)).token_ids) == 24


async def test_every_route_that_takes_work_or_weights_needs_the_key(run):
    routes = [
        *("generate", "abort_request", "pause_generation", "continue_generation", "weights_checker"),
        *("update_weights_from_disk", "update_weights_from_distributed", "update_weights_from_tensor"),
        *("init_weights_update_group", "destroy_weights_update_group", "begin_weight_update", "end_weight_update"),
        *("release_memory_occupation", "resume_memory_occupation", "v1/completions", "v1/chat/completions"),
    ]
    async with fresh(run) as server:
        assert {(await server.post(route, key))[0] for route in routes for key in (None, "wrong")} == {401}
        assert (await server.get("ready"))[0] == (await server.get("health"))[0] == 200


async def test_an_abort_returns_the_tokens_so_far(run, models):
    rid = uuid.uuid4().hex
    async with fresh(run) as server:
        task = await server.start_long_request(rid, LONG)
        assert (await server.post("generate", input_ids=[1], sampling_params={}, rid=rid))[0] == 400
        await server.ok("abort_request", rid=rid)
        reply = await task
    assert reply["meta_info"]["finish_reason"]["type"] == "abort" and 0 < len(reply["output_ids"]) < LONG
    assert_plain(models[0], PROMPT, reply)


async def test_a_request_sent_in_a_pause_waits_and_runs_on_the_new_weights(run, folders, models):
    async with fresh(run) as server:
        interrupted = await server.start_long_request(length=LONG)
        await server.ok("pause_generation")
        assert (await interrupted)["meta_info"]["finish_reason"]["type"] == "abort"
        waiting = asyncio.create_task(server.generate())
        await asyncio.sleep(0.1)
        await server.ok("abort_request", abort_all=True)
        assert not waiting.done() and (await server.get("ready"))[0] == 503
        await server.ok("pause_generation", mode="retract")  # as Control.pause does before a cache flush
        await server.ok("update_weights_from_disk", model_path=str(folders[1]), weight_version="7")
        await server.ok("continue_generation")
        reply = await waiting
        assert (await server.get("model_info"))[1]["weight_version"] == "7"
    assert_plain(models[1], PROMPT, reply)
    assert spans(reply) == [("7", 0, 12)]


async def test_an_update_without_a_pause_waits_for_running_requests(run, folders):
    """SGLang replies to a request before it leaves the scheduler's batch, so it may refuse a flush without a pause."""
    options = {"flush_cache": False} if run.job.config.allocation_mode.startswith("sglang") else {}
    async with fresh(run) as server:
        task = await server.start_long_request(length=500)
        await server.ok("update_weights_from_disk", model_path=str(folders[1]), weight_version="1", **options)
        assert spans(await task) == [("0", 0, 500)]
        assert spans(await server.generate()) == [("1", 0, 12)]


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_twenty_updates_under_load_leave_each_token_with_its_own_versions_log_prob(run, models, transport):
    params, weights = SamplingParams(max_new_tokens=200, ignore_eos=True), [model.state_dict() for model in models]
    async with fresh(run), sending(run, transport) as push, Control(Access(KEY, KEY)) as connection:
        client, completions, loaded = GenerationClient(connection, Terms(1024)), [], asyncio.Event()

        async def keep_busy():
            while not loaded.is_set():
                completions.append(await client.complete(run.urls[0], PROMPT, params))

        load = asyncio.gather(*(keep_busy() for _ in range(3)))
        for version in range(1, 21):
            await asyncio.sleep(0.03)
            await push(version, weights[version % 2])
        loaded.set()
        await load
    assert any(len(set(completion.versions)) > 1 for completion in completions)
    for completion in completions:
        assert len(completion.token_ids) == 200 and completion.versions == sorted(completion.versions)
        plain = [tiny.plain_logprobs(model, PROMPT, completion.token_ids).tolist() for model in models]
        expected = [plain[version % 2][index] for index, version in enumerate(completion.versions)]
        assert completion.logprobs == pytest.approx(expected, abs=1e-4)
    if transport == "disk":
        assert {path.name for path in run.job.directory.weights.glob("version-*")} == {"version-19", "version-20"}


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_tied_head_follows_its_embedding_and_no_old_prefix_is_reused(run, models, transport):
    model, prompt = copy.deepcopy(models[0]), PROMPT * 10
    model.model.embed_tokens.weight.copy_(model.model.embed_tokens.weight.flip(0))
    async with fresh(run) as server, sending(run, transport) as push:
        await server.generate(prompt)
        assert (await server.generate(prompt))["meta_info"]["cached_tokens"] == len(prompt) - 1
        await push(1, model.state_dict())
        reply = await server.generate(prompt)
    assert reply["meta_info"]["cached_tokens"] == 0
    assert_plain(model, prompt, reply)


@pytest.mark.parametrize("bucket_mb", [1e-6, 0.02, 256])
async def test_any_bucket_size_gives_the_same_weights(run, models, bucket_mb):
    async with fresh(run) as server, sending(run, "broadcast", bucket_mb) as push:
        await push(1, models[1].state_dict())
        assert_plain(models[1], PROMPT, await server.generate())


async def test_a_tensor_that_an_update_skipped_is_found(run, folders, models, tmp_path):
    weights = load_file(folders[1] / "model.safetensors")
    del weights["model.layers.1.self_attn.k_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    async with fresh(run) as server, sending(run, "memory") as push:
        push.sender.stage(1, ((name, models[1].state_dict()[name]) for name in run.job.model.shapes))
        push.sender._transport.snapshot.folder = tmp_path
        outcome = await push.sender.push([Server(0, 0, run.urls[0])])
        assert (await server.get("ready"))[0] == 503
    assert "1 of its tensors differ" in outcome.mismatch and "model.layers.1.self_attn." in outcome.mismatch


async def test_a_request_survives_the_release_of_memory(run, folders, models):
    async with fresh(run) as server:
        task = await server.start_long_request(length=500)
        await server.ok("pause_generation", mode="retract")
        await server.ok("release_memory_occupation")
        await server.ok("resume_memory_occupation")
        await server.ok("update_weights_from_disk", model_path=run.job.model.path, weight_version="1")
        await server.ok("continue_generation")
        reply = await task
    assert [version for version, _, _ in spans(reply)] == ["0", "1"]
    assert_plain(models[0], PROMPT, reply)


def test_every_process_of_a_server_stays_in_the_group_that_its_guard_kills(run):
    children = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    (server,) = (child for child in children if child.environ().get("AREALITE_PROCESS") == "server-0")
    family = [server, *server.children(recursive=True)]
    (group,) = {os.getpgid(member.pid) for member in family}
    assert "kill -KILL 0" in psutil.Process(group).cmdline()[-1]
    has_scheduler = any("sglang::scheduler" in " ".join(member.cmdline()) for member in family)
    assert has_scheduler == run.job.config.allocation_mode.startswith("sglang")


@pytest.mark.parametrize("run", ["sglang"], indirect=True)
@pytest.mark.parametrize("keeps_routes", [False, True])
@pytest.mark.parametrize("operation", ["update", "release"])
async def test_a_pause_empties_the_batch_of_a_scheduler_that_lags_behind_the_http_server(run, operation, keeps_routes):
    """The suspended scheduler has a request in its batch, which the HTTP server drops as its client disconnects."""
    (scheduler,) = (
        process
        for process in psutil.Process().children(recursive=True)
        if process.status() != psutil.STATUS_ZOMBIE and "sglang::scheduler" in " ".join(process.cmdline())
    )
    async with fresh(run) as server, Control(Access(KEY, KEY)) as control:
        request = await server.start_long_request(length=LONG)
        scheduler.suspend()
        try:
            request.cancel()
            await control.pause(server.url, keeps_routes)
            pending = asyncio.create_task(
                control.load_folder(server.url, run.job.model.path, 1)
                if operation == "update"
                else control.release_memory(server.url, keeps_weights=True, keeps_routes=keeps_routes)
            )
            await asyncio.sleep(0.5)  # so that the scheduler reads the operation before its next step
        finally:
            scheduler.resume()
        await pending
        await control.regain_memory(server.url)
        await control.unpause(server.url)
        assert len((await server.generate())["output_ids"]) == 12


@pytest.mark.parametrize("run", ["sglang"], indirect=True)
def test_a_run_uses_a_running_server_whatever_weights_it_held(run, folders, tmp_path, monkeypatch):
    arguments = tiny_run(folders[1], tmp_path, COIN, f"actor.sglang.urls={run.urls[0]}/", "max_head_offpolicyness=0")
    monkeypatch.setenv("SGLANG_API_KEY", KEY)
    refused = launch(arguments)
    assert refused.returncode == 2 and "SGLANG_ADMIN_API_KEY" in refused.stderr
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", KEY)
    directory = finish(arguments, tmp_path)
    check_trained_once_within_bound(directory, 0, prompts=16, epochs=1)
    assert all(row["logprob_gap"] < 1e-3 for row in records(directory / "metrics.jsonl"))
    assert not any(KEY in path.read_text("latin-1") for path in directory.rglob("*") if path.is_file())
