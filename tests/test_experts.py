"""Router replay: what each server reports for a mixture of experts, and what each trainer then does."""

import asyncio
import dataclasses

import aiohttp
import numpy as np
import pytest
import tiny
import torch
from reference_ppo import Trainer, make_config
from servers import KEY, PROMPT, Http, started

from arealite.config.model import MicroBatchConfig
from arealite.generation.client import GenerationClient, Terms
from arealite.generation.connection import Access
from arealite.generation.control import Control
from arealite.generation.protocol import SamplingParams
from arealite.messages import Attempt, Grade, Group, Response, Server
from arealite.models.files import WeightFiles
from arealite.training import replay
from arealite.training.batch import make_batch
from arealite.training.fsdp import model as fsdp_model
from arealite.training.megatron import layers as megatron_layers
from arealite.training.packing import Split, micro_batches
from arealite.weights.sender import Sender

LENGTH = 400


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    sizes = {"max_position_embeddings": 1024, "tie_word_embeddings": False}
    return [tiny.make_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", seed, **sizes) for seed in (0, 1)]


def own_routes(folder, tokens):
    """By transformers alone."""
    logits = tiny.load_model(folder)(torch.tensor([tokens]), output_router_logits=True).router_logits
    return torch.stack(logits, 1).topk(2).indices.sort().values.numpy()


async def sample_across_an_update(run, folders):
    sender, files = Sender(run.job, KEY), WeightFiles(folders[1])
    sender.stage(1, ((name, files.read(name)) for name in run.job.model.shapes))
    async with Control(Access(KEY, KEY)) as control, aiohttp.ClientSession() as session:
        client = GenerationClient(control, Terms(1024, routes_of=run.job.model))
        params = [SamplingParams(max_new_tokens=LENGTH, ignore_eos=True, sampling_seed=seed) for seed in range(3)]
        work = asyncio.gather(*(client.complete(run.urls[0], PROMPT, one) for one in params))
        while await Http(run.urls[0], session).tokens_in_use() < 3 * (len(PROMPT) + 10):
            await asyncio.sleep(0.002)
        outcome = await sender.push([Server(0, 0, run.urls[0])])
        assert not outcome.failures and not outcome.mismatch, outcome
        completions = await work
    await sender.close()
    return completions


@pytest.fixture(scope="module", params=["embedded", "sglang"])
def group(request, folders, tmp_path_factory):
    settings = [f"allocation_mode={request.param}.d1+d1", "ppo.gen.max_new_tokens=900"]
    if request.param == "sglang":
        settings.append(f"actor.sglang.python={request.getfixturevalue('sglang_python')}")
    with started(folders[0], tmp_path_factory.mktemp("run"), *settings) as run:
        completions = asyncio.run(asyncio.wait_for(sample_across_an_update(run, folders), 120))
    responses = [Response(completion, "", Grade(index)) for index, completion in enumerate(completions)]
    return Group(Attempt(0, 0), 1, 0, PROMPT, "", responses)


def test_each_token_has_the_experts_of_the_weights_that_first_computed_it(group, folders):
    for completion in (response.completion for response in group.responses):
        inputs, before = PROMPT + completion.token_ids[:-1], len(PROMPT) - 1 + completion.versions.count(0)
        old, new = (own_routes(folder, inputs) for folder in folders)
        recorded = np.frombuffer(completion.routes, np.uint8).reshape(old.shape)
        assert set(completion.versions) == {0, 1} and (old != new)[:before].any()
        assert np.array_equal(recorded[:before], old[:before]) and np.array_equal(recorded[before:], new[before:])


@pytest.mark.parametrize("backend", ["megatron", "fsdp"])
def test_the_trainer_takes_those_experts_also_when_it_recomputes(group, folders, monkeypatch, backend):
    config = make_config(f"actor.backend={backend}", "actor.gradient_checkpointing=true", "ppo.entropy_coeff=0.1")
    trainer, taken, own = Trainer(folders[1], config), [], []

    def spy(choice, recorded):
        own.append(choice.sort().values)
        taken.append(replay.replayed_choice(choice, recorded))
        return taken[-1]

    for module in (megatron_layers, fsdp_model):
        monkeypatch.setattr(module, "replayed_choice", spy)
    samples = make_batch([group], config, trainer.spec, LENGTH).samples
    metrics = trainer.step([group], step=2)
    (pack,) = micro_batches(samples, Split(1, None))
    assert len(taken) == 4 and all(torch.equal(taken[i], pack.routes[:, layer]) for i, layer in enumerate((0, 1, 1, 0)))
    assert not torch.equal(own[0], taken[0]) and metrics["grad_norm"] > 0
    assert all(gradient.any() for name, gradient in trainer.gradients["actor"].items() if name.endswith("gate.weight"))
    for sample in samples:
        rows = pack.rows[torch.isin(pack.numbers, torch.from_numpy(sample.numbers))]
        assert np.array_equal(pack.routes[rows], sample.routes[sample.prompt_len - 1 :])


@pytest.mark.parametrize("backend", ["megatron", "fsdp"])
def test_replayed_log_probs_are_the_samplers_and_a_response_without_routes_gets_the_trainers_own(
    group, folders, backend
):
    trainer = Trainer(folders[0], make_config(f"actor.backend={backend}"))
    batch, first = make_batch([group], trainer.config, trainer.spec, LENGTH), group.responses[0].completion
    samples = [batch.samples[0], *(dataclasses.replace(sample, routes=None) for sample in batch.samples[1:])]
    scores, sampled_by_ours = (
        trainer.actor.score(samples, batch.size, MicroBatchConfig()).values,
        first.versions.count(0),
    )
    plain = [
        tiny.plain_logprobs(tiny.load_model(folders[0]), PROMPT, one.completion.token_ids) for one in group.responses
    ]
    assert scores[:sampled_by_ours].tolist() == pytest.approx(first.logprobs[:sampled_by_ours], abs=1e-4)
    assert (scores[:LENGTH] - plain[0]).abs().max() > 1e-2
    assert scores[LENGTH:].tolist() == pytest.approx(torch.cat(plain[1:]).tolist(), abs=1e-4)
