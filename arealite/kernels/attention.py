"""Attention for spans of many rows, forward and backward. Only the inputs are kept between the two.

Spans are cut into pieces, and those are dealt into parts. A task is one KV head of one part. It copies a piece's keys
and values to fp32, and then takes the queries `_LANES` at a time, one in each lane of a vector. So every sum is a plain
matrix product, and the softmax never crosses lanes. The heads of a KV head count as queries of their own, row by row.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from arealite.kernels.compiler import Kernel, has_kernels, part_of_kernel
from arealite.kernels.elements import Lines, Pointer, Single, exp, filled, larger, line, read_vector, write
from arealite.kernels.spans import Span, cut_up

# Two registers' worth. A product keeps `_TILE` such vectors of sums in registers.
_LANES = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
_TILE = 4
_PIECE_ROWS = 128
# A product's terms are added this many at a time, which stay in the nearest cache.
_TERMS = 64


class SpanAttention:
    """One pass's."""

    def __init__(self, spans: Sequence[Span]) -> None:
        pieces, places = cut_up(spans, _PIECE_ROWS)
        self._pieces = torch.tensor(sorted(pieces, key=lambda piece: -piece.rows * piece.keys))
        self._places = torch.from_numpy(places)
        self._longest = max(len(span.keys) for span in spans)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """q is [rows, heads, dim]; k and v are [places, KV heads, dim]. Returns [rows, heads * dim]."""
        inputs = (
            x if has_kernels(x.device, x.dtype) and x.stride(2) == 1 else x.float().contiguous() for x in (q, k, v)
        )
        out: torch.Tensor = _Attention.apply(self, *inputs)
        return out.flatten(1).to(q.dtype)

    def fill(self, out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Only the spans' rows, and with no gradient."""
        self._run(_forward, q, k, v, out)
        return out

    def slopes(self, d_out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
        d_q, (d_k, d_v) = q.new_empty(q.shape), torch.zeros(2, self._parts(k), len(k), k[0].numel())
        self._run(_backward, q, k, v, d_out, d_q, d_k, d_v)
        return [d_q, *(sums.sum(0).to(k.dtype).view(k.shape) for sums in (d_k, d_v))]

    def _parts(self, k: torch.Tensor) -> int:
        """The fewest that give the threads equal numbers of tasks. Spans share keys, so each has sums of its own."""
        threads = torch.get_num_threads()
        return min(threads // math.gcd(threads, k.shape[1]), len(self._pieces))

    def _run(self, kernel: Kernel, q: torch.Tensor, k: torch.Tensor, *others: torch.Tensor) -> None:
        (_, heads, dim), kv_heads, parts = q.shape, k.shape[1], self._parts(k)
        wide, threads = dim + -dim % _LANES, min(torch.get_num_threads(), parts * kv_heads)
        by_key, by_query = (torch.empty(threads, 6, count * wide) for count in (self._longest + _TILE, _LANES))
        plan = (torch.tensor([threads, parts, len(self._pieces)]), self._pieces, self._places, by_key, by_query)
        kernel(threads, 1 << 40, *plan, q, k, *others, kv_heads, heads // kv_heads, dim, wide, dim**-0.5)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: SpanAttention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        ctx.plan = plan
        ctx.save_for_backward(q, k, v)
        return plan.fill(q.new_empty(q.shape), q, k, v)

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.plan.slopes(d_out.contiguous(), *ctx.saved_tensors)


@Kernel
def _forward(
    first: int, last: int, counts: Pointer, pieces: Lines, places: Pointer, by_key: Lines, by_query: Lines,
    qs: Lines, ks: Lines, vs: Lines, outs: Lines, kv_heads: int, group: int, dim: int, wide: int, scale: Single,
) -> None:  # fmt: skip
    for thread in range(first, last):
        k, v, probs = line(by_key, (thread, 0)), line(by_key, (thread, 1)), line(by_key, (thread, 2))
        q, q_turned, out = line(by_query, (thread, 0)), line(by_query, (thread, 1)), line(by_query, (thread, 2))
        for task in range(thread, counts[1] * kv_heads, counts[0]):
            part, kv = divmod(task, kv_heads)
            for piece in range(part, counts[2], counts[1]):
                row, rows, start, keys = _four(line(pieces, piece))
                _gather(k, ks, places, start, keys, kv, dim, wide)
                _gather(v, vs, places, start, keys, kv, dim, wide)
                for query in range(0, rows * group, _LANES):
                    count = min(_LANES, rows * group - query)
                    _take(q, q_turned, qs, row, kv, query, count, group, dim, wide)
                    seen = _softmax(probs, k, q_turned, keys - rows, query, count, group, dim, wide, scale)
                    _weighted_sums(out, probs, v, count, seen, wide)
                    _put(outs, out, row, kv, query, count, group, dim, wide)


@Kernel
def _backward(
    first: int, last: int, counts: Pointer, pieces: Lines, places: Pointer, by_key: Lines, by_query: Lines,
    qs: Lines, ks: Lines, vs: Lines, d_outs: Lines, d_qs: Lines, d_ks: Lines, d_vs: Lines,
    kv_heads: int, group: int, dim: int, wide: int, scale: Single,
) -> None:  # fmt: skip
    for thread in range(first, last):
        k, v, probs = line(by_key, (thread, 0)), line(by_key, (thread, 1)), line(by_key, (thread, 2))
        d_k, d_v, d_scores = line(by_key, (thread, 3)), line(by_key, (thread, 4)), line(by_key, (thread, 5))
        q, q_turned, d_q = line(by_query, (thread, 0)), line(by_query, (thread, 1)), line(by_query, (thread, 2))
        d_out, d_out_turned = line(by_query, (thread, 3)), line(by_query, (thread, 4))
        for task in range(thread, counts[1] * kv_heads, counts[0]):
            part, kv = divmod(task, kv_heads)
            for piece in range(part, counts[2], counts[1]):
                row, rows, start, keys = _four(line(pieces, piece))
                _gather(k, ks, places, start, keys, kv, dim, wide)
                _gather(v, vs, places, start, keys, kv, dim, wide)
                _clear(d_k, 0, (keys + _TILE) * wide)
                _clear(d_v, 0, (keys + _TILE) * wide)
                for query in range(0, rows * group, _LANES):
                    count = min(_LANES, rows * group - query)
                    _take(q, q_turned, qs, row, kv, query, count, group, dim, wide)
                    _take(d_out, d_out_turned, d_outs, row, kv, query, count, group, dim, wide)
                    seen = _softmax(probs, k, q_turned, keys - rows, query, count, group, dim, wide, scale)
                    _softmax_backward(d_scores, probs, v, d_out_turned, seen, dim, wide, scale)
                    _weighted_sums(d_q, d_scores, k, count, seen, wide)
                    _put(d_qs, d_q, row, kv, query, count, group, dim, wide)
                    _add_product(d_k, d_scores, _LANES, 1, q, seen, count, wide)
                    _add_product(d_v, probs, _LANES, 1, d_out, seen, count, wide)
                for j in range(keys):
                    k_sum, v_sum = line(d_ks, (part, places[start + j])), line(d_vs, (part, places[start + j]))
                    write(k_sum, kv * dim, read_vector(k_sum, kv * dim, dim) + read_vector(d_k, j * wide, dim))
                    write(v_sum, kv * dim, read_vector(v_sum, kv * dim, dim) + read_vector(d_v, j * wide, dim))


@part_of_kernel
def _four(numbers: Pointer) -> tuple[int, int, int, int]:
    return numbers[0], numbers[1], numbers[2], numbers[3]


@part_of_kernel
def _clear(numbers: Pointer, start: int, stop: int) -> None:
    for i in range(start, stop):
        numbers[i] = 0


@part_of_kernel
def _gather(out: Pointer, xs: Lines, places: Pointer, start: int, keys: int, kv: int, dim: int, wide: int) -> None:
    """To [keys, wide], with zeros up to a whole tile."""
    _clear(out, 0 if dim < wide else keys * wide, (keys + _TILE) * wide)
    for j in range(keys):
        write(out, j * wide, read_vector(line(xs, (places[start + j], kv)), 0, dim))


@part_of_kernel
def _take(
    out: Pointer, turned: Pointer, xs: Lines, row: int, kv: int, query: int, count: int, group: int, dim: int, wide: int
) -> None:
    """`count` queries from `query` on, to [lanes, wide] and to [dim, lanes]."""
    _clear(out, 0 if dim < wide else count * wide, _LANES * wide)
    for lane in range(count):
        x = line(xs, (row + (query + lane) // group, kv * group + (query + lane) % group))
        write(out, lane * wide, read_vector(x, 0, dim))
    for lane in range(_LANES):
        for i in range(dim):
            turned[i * _LANES + lane] = out[lane * wide + i]


@part_of_kernel
def _put(outs: Lines, x: Pointer, row: int, kv: int, query: int, count: int, group: int, dim: int, wide: int) -> None:
    for lane in range(count):
        out = line(outs, (row + (query + lane) // group, kv * group + (query + lane) % group))
        write(out, 0, read_vector(x, lane * wide, dim))


@part_of_kernel
def _softmax(
    probs: Pointer, k: Pointer, q: Pointer, before: int, query: int, count: int, group: int, dim: int, wide: int,
    scale: Single,
) -> int:  # fmt: skip
    """To [keys, lanes]. Returns the keys that the last query sees. `before` is those before the piece's own."""
    seen = before + (query + count - 1) // group + 1
    _clear(probs, 0, (seen + _TILE) * _LANES)
    _add_product(probs, k, wide, 1, q, seen, dim, _LANES)
    for j in range(before + query // group + 1, seen):
        for lane in range((j - before) * group - query):
            probs[j * _LANES + lane] = -np.inf
    peak, mass = filled(-np.inf, _LANES), filled(0, _LANES)
    for j in range(seen):
        peak = larger(peak, read_vector(probs, j * _LANES, _LANES))
    for j in range(seen):
        weight = exp((read_vector(probs, j * _LANES, _LANES) - peak) * scale)
        write(probs, j * _LANES, weight)
        mass = mass + weight
    share = filled(1, _LANES) / mass
    for j in range(seen):
        write(probs, j * _LANES, read_vector(probs, j * _LANES, _LANES) * share)
    _clear(probs, seen * _LANES, (seen + _TILE) * _LANES)
    return seen


@part_of_kernel
def _softmax_backward(
    d_scores: Pointer, probs: Pointer, v: Pointer, d_out: Pointer, seen: int, dim: int, wide: int, scale: Single
) -> None:
    _clear(d_scores, 0, (seen + _TILE) * _LANES)
    _add_product(d_scores, v, wide, 1, d_out, seen, dim, _LANES)
    mean = filled(0, _LANES)
    for at in range(0, seen * _LANES, _LANES):
        mean = mean + read_vector(probs, at, _LANES) * read_vector(d_scores, at, _LANES)
    for at in range(0, (seen + _TILE) * _LANES, _LANES):
        write(d_scores, at, read_vector(probs, at, _LANES) * (read_vector(d_scores, at, _LANES) - mean) * scale)


@part_of_kernel
def _weighted_sums(out: Pointer, weights: Pointer, x: Pointer, count: int, seen: int, wide: int) -> None:
    """[lanes, wide], from weights of [keys, lanes] and x of [keys, wide]."""
    _clear(out, 0, _LANES * wide)
    _add_product(out, weights, 1, _LANES, x, count, seen, wide)


@part_of_kernel
def _add_product(
    c: Pointer, a: Pointer, by_row: int, by_term: int, b: Pointer, rows: int, terms: int, width: int
) -> None:
    """c += a @ b, where a has these strides, and c and b are `width` wide. The rows are rounded up to whole tiles."""
    for done in range(0, terms, _TERMS):
        for row in range(0, rows, _TILE):
            for column in range(0, width, _LANES):
                at = row * width + column
                c0, c1 = read_vector(c, at, _LANES), read_vector(c, at + width, _LANES)
                c2, c3 = read_vector(c, at + 2 * width, _LANES), read_vector(c, at + 3 * width, _LANES)
                for term in range(done, min(done + _TERMS, terms)):
                    x, place = read_vector(b, term * width + column, _LANES), row * by_row + term * by_term
                    c0, c1 = c0 + x * a[place], c1 + x * a[place + by_row]
                    c2, c3 = c2 + x * a[place + 2 * by_row], c3 + x * a[place + 3 * by_row]
                write(c, at, c0)
                write(c, at + width, c1)
                write(c, at + 2 * width, c2)
                write(c, at + 3 * width, c3)
