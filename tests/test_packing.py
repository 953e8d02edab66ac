"""Packing, the attention over packed rows, and the memory of the output head."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import ROOT
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from arealite.generation.embedded.blocks import BlockAttention
from arealite.kernels.attention import SpanAttention
from arealite.training.attention import FlexPlan, plan_attention
from arealite.training.packing import Sample, Split, micro_batches, pack


def random_samples(rng, longest=12):
    """Few distinct tokens, so that prefixes are shared in every way."""
    samples, offset = [], 0
    for _ in range(rng.randint(1, 6)):
        prompt = rng.choices(range(3), k=rng.randint(1, longest))
        for _ in range(rng.randint(1, 5)):
            samples.append(Sample(prompt + rng.choices(range(3), k=rng.randint(1, longest)), len(prompt), offset))
            offset += samples[-1].response_len
    return samples


@pytest.mark.parametrize("seed", range(100))
def test_each_token_is_predicted_once_from_its_own_prefix(seed):
    rng = random.Random(seed)
    samples, ranks = random_samples(rng), rng.randint(1, 3)
    fewest, most, found = rng.randint(1, 4), rng.randint(24, 90), []
    for rank in range(ranks):
        packs = micro_batches(samples, Split(fewest, most, rank, ranks))
        assert ranks > 1 or len(packs) >= min(fewest, len(samples))
        for packed in packs:
            prefixes = {
                int(span.keys[end]): tuple(packed.tokens[span.keys[: end + 1]].tolist())
                for span in packed.spans
                for end in range(len(span.keys) - span.length, len(span.keys))
            }
            assert len(set(prefixes.values())) == len(packed.tokens) <= most
            assert [len(prefixes[row]) - 1 for row in range(len(prefixes))] == packed.positions.tolist()
            triples = zip(packed.numbers.tolist(), packed.rows.tolist(), packed.targets.tolist(), strict=True)
            found += [(number, [*prefixes[row], target]) for number, row, target in triples]
    ends = ((sample, end) for sample in samples for end in range(sample.prompt_len, len(sample.tokens)))
    assert sorted(found) == list(enumerate(sample.tokens[: end + 1] for sample, end in ends))


def test_micro_batches_and_ranks_get_like_sizes():
    samples = [Sample([index] * 11, 1, 10 * index) for index in range(24)]
    assert [[len(p.tokens) for p in micro_batches(samples, Split(1, 100, rank, 2))] for rank in (0, 1)] == [
        [60, 60],
        [60, 60],
    ]


@pytest.mark.parametrize("is_packed", [True, False])
def test_ranks_in_lockstep_get_as_many_micro_batches_each_and_every_token_once(is_packed):
    for seed in range(300):
        rng = random.Random(seed)
        samples, ranks, fewest, most = random_samples(rng), rng.randint(1, 5), rng.randint(1, 6), rng.randint(24, 90)
        shares = [micro_batches(samples, Split(fewest, most, rank, ranks, True, is_packed)) for rank in range(ranks)]
        assert len(set(map(len, shares))) == 1, seed
        assert all(packed.tokens.numel() <= most for share in shares for packed in share)
        numbers = torch.cat([packed.numbers for share in shares for packed in share])
        assert sorted(numbers.tolist()) == list(range(sum(sample.response_len for sample in samples)))


def test_a_prefix_is_shared_only_as_far_as_its_experts_are_the_same():
    routes = np.zeros((2, 5, 1, 1), np.uint8)
    routes[1, 3] = 1
    assert len(pack([Sample([7] * 6, 1, 5 * index, routes[index]) for index in range(2)]).tokens) == 3 + 2 * 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(6))
def test_flex_attention_equals_the_cpus_on_any_share_of_the_rows(seed, device):
    """On a CPU, flex attention has no backward pass and ignores the lists of blocks, so those are checked apart."""
    packed = pack(sorted(random_samples(random.Random(seed), longest=200), key=lambda sample: sample.tokens))
    count, cpu, on_gpu = len(packed.tokens), torch.device("cpu"), device == "cuda"
    rows = range(count // 3, count - 5) if seed % 2 else range(count)
    dim = 16 if seed % 3 else 8  # the kernel itself refuses the narrower
    inputs = [torch.randn(n, heads, dim, requires_grad=on_gpu) for n, heads in ((len(rows), 4), (count, 2), (count, 2))]
    expected = plan_attention(packed.spans, rows, cpu).attend(*inputs)
    plan = (
        plan_attention(packed.spans, rows, torch.device(device))
        if on_gpu
        else FlexPlan(packed.spans, rows, cpu, flex_attention)
    )
    found = plan.attend(*(tensor.to(device) for tensor in inputs)).cpu()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    if on_gpu:
        torch.testing.assert_close(
            *(torch.autograd.grad(out.square().sum(), inputs) for out in (found, expected)), atol=1e-3, rtol=1e-3
        )
    queries, keys = (torch.arange(length, device=device) for length in plan.mask.seq_lengths)
    blocks = plan.mask.mask_mod(0, 0, queries[:, None], keys).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    full = BlockMask.from_kv_blocks(plan.mask.full_kv_num_blocks, plan.mask.full_kv_indices).to_dense()[0, 0].bool()
    assert torch.equal(full, blocks.all(3).all(1)) and plan.mask.to_dense()[0, 0][blocks.any(3).any(1)].all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(20))
def test_attention_over_spans_equals_a_dense_mask(seed, dtype, monkeypatch):
    monkeypatch.setattr("arealite.generation.embedded.blocks._SHORT", 40)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 3)
    heads, kv_heads, dim = (6, 2, 8) if seed % 2 else (1, 1, 96)
    packed = pack(sorted(random_samples(random.Random(seed), longest=150), key=lambda sample: sample.tokens))
    rows, generator = len(packed.tokens), torch.Generator().manual_seed(seed)
    mask = np.zeros((rows, rows), bool)
    for span in packed.spans:
        for index in range(span.length):
            mask[span.start + index, span.keys[: len(span.keys) - span.length + index + 1]] = True
    inputs = [
        torch.randn(rows, count, dim, generator=generator).to(dtype).requires_grad_()
        for count in (heads, kv_heads, kv_heads)
    ]
    ours = SpanAttention(packed.spans).attend(*inputs)
    blocked = BlockAttention(packed.spans, heads, kv_heads, dtype, torch.device("cpu")).attend(*inputs)
    dense = F.scaled_dot_product_attention(
        *(x.transpose(0, 1).float() for x in inputs), torch.from_numpy(mask), enable_gqa=True
    )
    plain, slopes = dense.transpose(0, 1).flatten(1).to(dtype), torch.randn(ours.shape, generator=generator).to(dtype)
    gradients = [torch.autograd.grad(output, inputs, slopes) for output in (ours, plain)]
    for found, expected in [(ours, plain), (blocked, plain), *zip(*gradients, strict=True)]:
        assert (found - expected).norm() <= (1e-5 if dtype == torch.float32 else 0.01) * expected.norm() + 1e-6


PEAK_MEMORY = """
import torch
from arealite.training.head import Head, Loss
from arealite.training.packing import Sample, pack

def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024

weight, hidden = (torch.randn(rows, 16, requires_grad=True) for rows in (150_000, 8192))
packed, before = pack([Sample(list(range(8193)), 1, 0)]), peak()
Head(1.0)(hidden, weight, packed, Loss(lambda scores, numbers: (scores.values + scores.entropy).sum()))[0].backward()
print(peak() - before)
"""


def test_the_loss_needs_under_a_tenth_of_the_full_logits():
    result = subprocess.run([sys.executable, "-c", PEAK_MEMORY], cwd=ROOT, capture_output=True, text=True, check=True)
    print(f"{int(result.stdout) / 1e6:.0f} MB")
    assert int(result.stdout) < 0.1 * 8192 * 150_000 * 4
