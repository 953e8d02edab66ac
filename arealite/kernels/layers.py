"""RMSNorm, SwiGLU and RoPE, for the server and the trainer alike. Each keeps only its input for the backward pass."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from arealite.kernels.compiler import Kernel, has_kernels
from arealite.kernels.elements import Lines, Pointer, Single, exp, line, read, read_vector, write

# A norm's weight gets its gradient in this many sums, so that threads need not share one.
_PARTS = 32


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    if not has_kernels(x.device, x.dtype):
        return torch.rms_norm(x, weight.shape, weight, eps)
    return _RMSNorm.apply(x, weight, eps) if torch.is_grad_enabled() else _normed(x, weight, eps)


def swiglu(both: torch.Tensor) -> torch.Tensor:
    """`both` has the gate and then the up projection, along its last dimension."""
    return _SwiGLU.apply(both) if torch.is_grad_enabled() else _gated(both)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """x is [rows, heads, dim], and the factors [rows, dim / 2]."""
    if not has_kernels(x.device, x.dtype):
        (low, high), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat([torch.addcmul(low * cos, high, sin, value=-1), torch.addcmul(high * cos, low, sin)], -1)
    return _Rotation.apply(x, cos, sin) if torch.is_grad_enabled() else _rotated(x, cos, sin)


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous().view(-1, x.shape[-1])


def _normed(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    assert weight.shape == x.shape[-1:]
    rows, out = _rows(x), x.new_empty(x.shape)
    _norm(len(rows), x.numel(), rows, weight, _rows(out), x.shape[-1], float(eps))
    return out


@Kernel
def _norm(first: int, last: int, xs: Lines, weight: Pointer, outs: Lines, width: int, eps: Single) -> None:
    for row in range(first, last):
        x, out, squares = line(xs, row), line(outs, row), Single(0)
        for i in range(width):
            squares += read(x, i) * read(x, i)
        scale = Single(1 / math.sqrt(squares / width + eps))
        for i in range(width):
            write(out, i, read(x, i) * scale * read(weight, i))


@Kernel
def _norm_backward(
    first: int,
    last: int,
    bounds: Pointer,
    xs: Lines,
    weight: Pointer,
    d_outs: Lines,
    d_xs: Lines,
    d_weights: Lines,
    width: int,
    eps: Single,
) -> None:
    for part in range(first, last):
        d_weight = line(d_weights, part)
        for row in range(bounds[part], bounds[part + 1]):
            x, d_out, d_x, squares, along = line(xs, row), line(d_outs, row), line(d_xs, row), Single(0), Single(0)
            for i in range(width):
                squares += read(x, i) * read(x, i)
                along += read(x, i) * read(d_out, i) * read(weight, i)
            scale = Single(1 / math.sqrt(squares / width + eps))
            along = Single(along * scale / width)
            for i in range(width):
                normed, slope = read(x, i) * scale, read(d_out, i)
                d_weight[i] += normed * slope
                write(d_x, i, (slope * read(weight, i) - normed * along) * scale)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = float(eps)
        return _normed(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight = ctx.saved_tensors
        rows, d_x, d_weights = _rows(x), x.new_empty(x.shape), torch.zeros(_PARTS, len(weight))
        bounds = torch.arange(_PARTS + 1) * len(rows) // _PARTS
        _norm_backward(
            _PARTS, x.numel(), bounds, rows, weight, _rows(d_out), _rows(d_x), d_weights, len(weight), ctx.eps
        )
        return d_x, d_weights.sum(0).to(weight.dtype), None


def _gated(both: torch.Tensor) -> torch.Tensor:
    if not has_kernels(both.device, both.dtype):
        gate, up = both.chunk(2, -1)
        return F.silu(gate).mul_(up)
    rows, out = _rows(both), both.new_empty(*both.shape[:-1], both.shape[-1] // 2)
    _gate(len(rows), both.numel(), rows, _rows(out), out.shape[-1])
    return out


@Kernel
def _gate(first: int, last: int, boths: Lines, outs: Lines, width: int) -> None:
    for row in range(first, last):
        both, out = line(boths, row), line(outs, row)
        for i in range(width):
            gate = read(both, i)
            write(out, i, gate * read(both, width + i) / (Single(1) + exp(-gate)))


@Kernel
def _gate_backward(first: int, last: int, boths: Lines, d_outs: Lines, d_boths: Lines, width: int) -> None:
    for row in range(first, last):
        both, d_out, d_both = line(boths, row), line(d_outs, row), line(d_boths, row)
        for i in range(width):
            gate, up = read(both, i), read(both, width + i)
            sigmoid = Single(1) / (Single(1) + exp(-gate))
            slope = read(d_out, i) * sigmoid
            write(d_both, i, slope * up * (Single(1) + gate * (Single(1) - sigmoid)))
            write(d_both, width + i, slope * gate)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(both)
        return _gated(both)

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> torch.Tensor:
        (both,) = ctx.saved_tensors
        d_both = both.new_empty(both.shape)
        if has_kernels(both.device, both.dtype):
            rows = _rows(both)
            _gate_backward(len(rows), both.numel(), rows, _rows(d_out), _rows(d_both), d_out.shape[-1])
        else:
            (gate, up), (d_gate, d_up) = both.chunk(2, -1), d_both.chunk(2, -1)
            torch.ops.aten.silu_backward.grad_input(torch.mul(d_out, up, out=d_gate), gate, grad_input=d_gate)
            torch.ops.aten.silu.out(gate, out=d_up).mul_(d_out)
        return d_both


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    rows, heads, dim = x.shape
    assert cos.shape == sin.shape == (rows, dim // 2)
    out = x.new_empty(x.shape)
    _rotate(rows, x.numel(), x if x.stride(2) == 1 else x.contiguous(), cos, sin, out, heads, dim // 2)
    return out


@Kernel
def _rotate(first: int, last: int, xs: Lines, coses: Lines, sines: Lines, outs: Lines, heads: int, half: int) -> None:
    for row in range(first, last):
        cos, sin = read_vector(line(coses, row), 0, half), read_vector(line(sines, row), 0, half)
        for head in range(heads):
            x, out = line(xs, (row, head)), line(outs, (row, head))
            low, high = read_vector(x, 0, half), read_vector(x, half, half)
            write(out, 0, low * cos - high * sin)
            write(out, half, high * cos + low * sin)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(d_out, cos, -sin), None, None
