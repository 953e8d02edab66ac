"""The scheduler and its cache, with a stand-in model that checks what every slot holds; and the sampler."""

import random

import pytest
import torch

from arealite.generation.embedded.request import Request
from arealite.generation.embedded.sampling import Rule, sample, uniform
from arealite.generation.embedded.scheduler import Scheduler
from arealite.generation.protocol import SamplingParams


def request(prompt, new_tokens):
    return Request("", prompt, SamplingParams(max_new_tokens=new_tokens), [], str)


def run_pass(scheduler, memory, next_token):
    """`memory` stands for the KV cache: the prefix that each slot was computed from."""
    batch = scheduler.schedule()
    assert batch.tokens, "the scheduler stalls"
    slots = list(batch.rows)
    assert len(slots) == len(batch.tokens) and max(slots) < scheduler.cache.capacity
    for span in batch.spans:
        for row in range(span.start, span.start + span.length):
            position = batch.positions[row]
            assert span.keys[position] == slots[row]
            before = memory[span.keys[position - 1]] if position else ()
            assert all(memory[slot] == before[: index + 1] for index, slot in enumerate(span.keys[:position]))
            memory[slots[row]] = (*before, batch.tokens[row])
    for waiting, row in batch.sampling:
        assert memory[slots[row]] == tuple(waiting.tokens)
        waiting.append(next_token(), 0.0, "0")
    return batch


@pytest.mark.parametrize("seed", range(150))
def test_every_request_sees_its_own_tokens_and_finishes(seed):
    rng = random.Random(seed)
    scheduler = Scheduler(rng.randint(50, 200), max_running=rng.randint(1, 12), max_batch_tokens=rng.randint(1, 40))
    prompts = [rng.choices(range(3), k=rng.randint(1, 20)) for _ in range(4)]
    pending = [request(rng.choice(prompts), rng.randint(1, 30)) for _ in range(20)]
    memory, finished = {}, []
    while len(finished) < 20:
        while pending and (rng.random() < 0.5 or not (scheduler.running or scheduler.waiting)):
            scheduler.waiting.append(pending.pop())
        run_pass(scheduler, memory, lambda: rng.randrange(3))
        if rng.random() < 0.02:
            rng.choice([*scheduler.running, *scheduler.waiting]).abort()
        finished += scheduler.remove_finished()
        if rng.random() < 0.02:
            scheduler.flush()
            memory.clear()
    assert len(set(finished)) == 20 and scheduler.cache.available == scheduler.cache.capacity


def test_a_groups_prompt_is_computed_once_even_for_a_latecomer():
    scheduler, memory, tokens = Scheduler(1000, 64, 1000), {}, iter(range(100, 200))
    scheduler.waiting.extend(request(list(range(30)), 5) for _ in range(7))
    first = run_pass(scheduler, memory, tokens.__next__)
    assert (len(first.tokens), len(first.sampling)) == (30, 7)
    scheduler.waiting.append(request(list(range(30)), 5))
    assert len(run_pass(scheduler, memory, tokens.__next__).tokens) == 8


def test_a_request_joins_as_soon_as_another_leaves():
    scheduler, memory = Scheduler(1000, max_running=2, max_batch_tokens=100), {}
    short, long, queued = request([1], 1), request([2], 9), request([3], 9)
    scheduler.waiting.extend([short, long, queued])
    run_pass(scheduler, memory, int)
    assert scheduler.remove_finished() == [short]
    assert [waiting for waiting, _ in run_pass(scheduler, memory, int).sampling] == [long, queued]


@pytest.mark.parametrize("vocab", [5, 256, 1000])
def test_blocked_sampling_equals_a_plain_cumulative_sum(vocab):
    generator = torch.Generator().manual_seed(vocab)
    logits, rows = 3 * torch.randn(7, vocab, generator=generator), torch.randint(7, (500,), generator=generator)
    uniforms = torch.rand(500, generator=generator, dtype=torch.float64)
    tokens, logprobs = sample(logits, rows, uniforms, Rule(0.8, vocab, 1.0))
    plain = torch.softmax(logits.double() / 0.8, -1)[rows]
    assert tokens.tolist() == torch.searchsorted(plain.cumsum(-1), uniforms[:, None])[:, 0].tolist()
    torch.testing.assert_close(logprobs.double(), plain[torch.arange(500), tokens].log(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("params", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.8}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 1, "temperature": 0.3}, [0, 1, 0, 0]),
    ],
)
def test_the_distribution_and_log_probs_before_truncation(params, shares):
    logits, draws = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log(), 20_000
    uniforms = torch.tensor(
        [uniform(seed, position) for seed in range(200) for position in range(100)], dtype=torch.float64
    )
    tokens, logprobs = sample(
        logits, torch.zeros(draws, dtype=torch.int64), uniforms, Rule.of(SamplingParams(**params), 4)
    )
    assert (tokens.bincount(minlength=4) / draws).tolist() == pytest.approx(shares, abs=0.012)
    torch.testing.assert_close(logprobs, logits[0, tokens])


def test_a_token_of_no_probability_is_never_drawn():
    logits = torch.full((1, 700), -torch.inf).index_fill(1, torch.tensor([300, 400]), 0)
    extremes = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    assert sample(logits, torch.tensor([0, 0]), extremes, Rule(1.0, 700, 1.0))[0].tolist() == [300, 400]
