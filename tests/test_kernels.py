"""Each kernel equals the plain computation, in float64, and the plain path that other devices take does too."""

import math
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import ROOT
from test_layers import assert_near

from arealite.generation.embedded.blocks import BlockAttention
from arealite.kernels import decoding, layers, vocabulary
from arealite.kernels.compiler import Kernel
from arealite.kernels.elements import exp, read, write
from arealite.kernels.spans import Span
from arealite.training.softmax import PlainSoftmax

DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def seeded_on_three_threads():
    before = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@Kernel
def copy(first, last, source, target):
    for i in range(first, last):
        write(target, i, read(source, i))


@Kernel
def exponentiate(first, last, source, target):
    for i in range(first, last):
        write(target, i, exp(read(source, i)))


def test_rounding_to_bf16_is_torchs():
    upper = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)[:, None] << 16
    singles = (upper + torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]).int()).flatten().view(torch.float32)
    copy(len(singles), len(singles), singles, ours := torch.empty_like(singles, dtype=torch.bfloat16))
    torch.testing.assert_close(ours, singles.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_the_exponential():
    x = torch.cat([torch.linspace(-87, 88, 200_001), torch.tensor([-88, -1e30, -math.inf, math.nan])])
    exponentiate(len(x), len(x), x, ours := torch.empty_like(x))
    assert (ours[:-4] / x[:-4].double().exp() - 1).abs().max() < 2e-7
    assert ours[-4:-1].tolist() == [0, 0, 0] and ours[-1].isnan()


def rotated(x, angles):
    turned = torch.complex(*x.chunk(2, -1)) * torch.complex(*angles.chunk(2, -1))[:, None]
    return torch.cat([turned.real, turned.imag], -1)


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 700])
@pytest.mark.parametrize(
    ("ours", "plain", "shapes"),
    [
        (lambda x, w: layers.rms_norm(x, w, 0.1), lambda x, w: F.rms_norm(x, [70], w, 0.1), [(1, 3, 70), (70,)]),
        (lambda x: layers.swiglu(40 * x), lambda x: F.silu(40 * x[..., :35]) * 40 * x[..., 35:], [(1, 70)]),
        (
            lambda x, a: layers.rotate(x[:, 1:], *a.detach().chunk(2, -1)),
            lambda x, a: rotated(x[:, 1:], a.detach()),
            [(4, 24), (24,)],
        ),
    ],
    ids=["norm", "activation", "rope"],
)
def test_a_layers_output_and_gradients(ours, plain, shapes, rows, dtype, has_kernels, monkeypatch):
    monkeypatch.setattr(layers, "has_kernels", lambda *_: has_kernels)
    shapes = [shape if shape == (70,) else (rows, *shape) for shape in shapes]
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    found, exact = ours(*inputs), plain(*(x.double() for x in inputs))
    slopes = torch.randn(found.shape[::-1], dtype=dtype).permute(*reversed(range(found.dim())))
    assert_near(found, exact)
    with torch.inference_mode():
        assert torch.equal(ours(*inputs), found)
    for mine, theirs in zip(
        *(torch.autograd.grad(out, inputs, slopes, allow_unused=True) for out in (found, exact)), strict=True
    ):
        assert mine is theirs is None or assert_near(mine, theirs) is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 64), (2, 2, 6), (7, 1, 128)])
@pytest.mark.parametrize("seed", range(5))
def test_attention_from_the_cache(seed, heads, kv_heads, dim, dtype):
    rng, spans, rows = random.Random(seed), [], 0
    for _ in range(rng.randint(1, 9)):
        keys = np.array(rng.sample(range(400), rng.choice([1, 5, 17, 300])))
        spans.append(Span(rows, rng.choice([1, rng.randint(1, len(keys))]), keys))
        rows += spans[-1].length
    q, fresh = torch.randn(rows, heads + 1, dim).to(dtype)[:, 1:], torch.randn(2, 400, kv_heads, dim).to(dtype)
    q[..., 0] = fresh[0, ..., 0] = 30  # as with Qwen2's biases, every score is large
    cache, slots = torch.full((2, 500, kv_heads, dim), math.nan, dtype=dtype), torch.randperm(400)
    for target, source in zip(cache, fresh, strict=True):
        decoding.store(target, slots, source[slots])
    exact = BlockAttention(spans, heads, kv_heads, torch.float32, q.device).attend(q.float(), *fresh.float())
    ours = decoding.CachedAttention(spans).attend(q, *cache)
    assert (ours - exact).norm() < (1e-4 if dtype == torch.float32 else 3e-3) * exact.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("with_entropy", [True, False])
def test_the_softmax_and_its_slopes(with_entropy, temperature, dtype):
    logits, picks = 3 * torch.randn(40, 3001).to(dtype), (torch.randint(40, [99]), torch.randint(3, [99]))
    logits[:20, 0] = 20  # nearly certain, so that its slope is a small difference
    exact = torch.log_softmax(logits.double() / temperature, -1)
    torch.testing.assert_close(
        vocabulary.probabilities(logits, temperature), exact.exp().float(), rtol=3e-5, atol=1e-30
    )
    more, logged = torch.randn(99), torch.randn(40) if with_entropy else None
    plain = -torch.zeros(40).index_add_(0, picks[0], more)
    slopes = exact.exp() * (plain[:, None] + (logged[:, None] * exact if with_entropy else 0))
    slopes.index_put_(picks, more.double(), accumulate=True)
    for ours in (
        vocabulary.FusedSoftmax(logits.clone(), picks, temperature),
        PlainSoftmax(logits.float(), picks, temperature, None, None),
    ):
        torch.testing.assert_close(ours.logprobs, exact[picks].float(), rtol=1e-6, atol=1e-5)
        torch.testing.assert_close(ours.entropy, -(exact.exp() * exact).sum(-1).float(), rtol=0, atol=1e-5)
        found = ours.slopes(plain, logged, more)
        torch.testing.assert_close(found.double(), slopes, rtol=max(torch.finfo(dtype).eps, 3e-5), atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_a_broken_number_is_not_hidden(broken, dtype):
    x = torch.randn(2, 3001).to(dtype)
    x[0, 1234] = broken
    outputs = [
        vocabulary.probabilities(x, 1.0),
        vocabulary.FusedSoftmax(x, torch.zeros(2, 1).long().unbind(), 1.0).entropy[:, None],
        layers.rms_norm(x, x[1], 0.1),
        layers.swiglu(x[:, 1:]),
    ]
    assert [output.isfinite().all(1).tolist() for output in outputs] == [[False, True]] * 4


BITS = """
import hashlib, numpy as np, torch
from arealite.kernels import attention, decoding, layers, spans, vocabulary

torch.manual_seed(0)
q, k, v, x = (torch.randn(shape, requires_grad=True) for shape in ((90, 4, 8), (90, 2, 8), (90, 2, 8), (9, 300)))
outputs = [attention.SpanAttention([spans.Span(0, 90, np.arange(90))]).attend(q, k, v), layers.rms_norm(x, x[0], 0.1)]
outputs += torch.autograd.grad(sum(output.square().sum() for output in outputs), (q, k, v, x))
outputs += [vocabulary.probabilities(x, 1.0)]
outputs += [vocabulary.FusedSoftmax(x, torch.zeros(2, 1).long().unbind(), 1.0).entropy]
outputs += [decoding.CachedAttention([spans.Span(0, 5, np.arange(90))]).attend(q[:5], k, v)]
print(*(hashlib.sha256(output.detach().numpy().tobytes()).hexdigest() for output in outputs))
"""


def test_a_kernel_gives_the_same_bits_when_it_is_compiled_and_when_it_is_loaded(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    compiled, loaded = (subprocess.check_output([sys.executable, "-c", BITS], cwd=ROOT, env=environment) for _ in "12")
    assert compiled.split() == loaded.split() and any(tmp_path.rglob("*.nbc"))
