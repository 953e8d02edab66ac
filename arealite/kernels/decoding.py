"""The server's attention, read straight from the KV cache. A prompt that requests share stays in the processor's."""

from collections.abc import Sequence

import numpy as np
import torch

from arealite.kernels.attention import SpanAttention
from arealite.kernels.compiler import Kernel, has_kernels
from arealite.kernels.elements import (
    Lines,
    Pointer,
    Single,
    exp,
    filled,
    line,
    prefetch,
    read_vector,
    total,
    write,
)
from arealite.kernels.spans import Span, cut_up

# A request's slots are scattered, so the processor cannot guess the next.
_KEYS_AHEAD = 4
# From this many rows on, a span repays copying its keys.
_LONG_SPAN = 8


def store(cache: torch.Tensor, slots: torch.Tensor, x: torch.Tensor) -> None:
    """`cache[slots] = x`, where x is [rows, KV heads, dim]."""
    if has_kernels(x.device, x.dtype):
        _store(len(x), x.numel(), cache, slots, x, *x.shape[1:])
    else:
        cache.index_copy_(0, slots, x)


@Kernel
def _store(first: int, last: int, cache: Lines, slots: Pointer, xs: Lines, heads: int, dim: int) -> None:
    for row in range(first, last):
        for head in range(heads):
            write(line(cache, (slots[row], head)), 0, read_vector(line(xs, (row, head)), 0, dim))


class CachedAttention:
    """One pass's."""

    def __init__(self, spans: Sequence[Span]) -> None:
        long, short = ([span for span in spans if (span.length >= _LONG_SPAN) == kind] for kind in (True, False))
        self._long, (tasks, slots) = SpanAttention(long) if long else None, cut_up(short, 1)
        # Threads get equal runs of tasks. The first row, the last, the second and so on make those like in work.
        tasks.sort(key=lambda task: task.keys)
        self._tasks = torch.tensor([tasks[~(i // 2) if i % 2 else i // 2] for i in range(len(tasks))])
        self._slots, self._keys_read = torch.from_numpy(slots), sum(task.keys for task in tasks)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """q is [rows, heads, dim]; k and v are [slots, KV heads, dim]. Returns [rows, heads * dim]."""
        (rows, heads, dim), kv_heads, out = q.shape, k.shape[1], q.new_empty(q.shape)
        if self._long:
            self._long.fill(out, q, k, v)
        if self._keys_read:
            sizes = (kv_heads, heads // kv_heads, dim, dim**-0.5)
            _attend(
                len(self._tasks), self._keys_read * heads * dim, self._tasks, self._slots, q.float(), k, v, out, *sizes
            )
        return out.view(rows, -1)


@Kernel
def _attend(
    first: int,
    last: int,
    tasks: Lines,
    slots: Pointer,
    qs: Lines,
    ks: Lines,
    vs: Lines,
    outs: Lines,
    kv_heads: int,
    group: int,
    dim: int,
    scale: Single,
) -> None:
    longest = 0
    for task in range(first, last):
        longest = max(longest, line(tasks, task)[3])
    scores = np.empty((kv_heads * group, longest), np.float32)
    for task in range(first, last):
        row, start, keys = line(tasks, task)[0], line(tasks, task)[2], line(tasks, task)[3]
        for j in range(keys):
            slot, coming = slots[start + j], slots[start + min(j + _KEYS_AHEAD, keys - 1)]
            for kv in range(kv_heads):
                prefetch(line(ks, (coming, kv)), dim)
                prefetch(line(vs, (slot, kv)), dim)
                k = read_vector(line(ks, (slot, kv)), 0, dim)
                for member in range(group):
                    head = kv * group + member
                    scores[head, j] = total(read_vector(line(qs, (row, head)), 0, dim) * k)
        for head in range(kv_heads * group):
            peak, mass, out = Single(-np.inf), Single(0), filled(0, dim)
            for j in range(keys):
                peak = max(peak, scores[head, j])
            for j in range(keys):
                scores[head, j] = weight = exp((scores[head, j] - peak) * scale)
                mass += weight
            for j in range(keys):
                out = out + read_vector(line(vs, (slots[start + j], head // group)), 0, dim) * scores[head, j]
            write(line(outs, (row, head)), 0, out / mass)
