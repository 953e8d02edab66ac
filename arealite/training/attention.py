"""The trainer's attention over a pack's rows: one fused flex kernel on a GPU, and our own on a CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from arealite.kernels.attention import SpanAttention
from arealite.kernels.spans import Span

_BLOCK = 128
_NARROWEST_HEAD = 16  # that the kernel takes


class Attention(Protocol):
    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """q is [our rows, heads, dim]; k and v are [all rows, KV heads, dim]. Returns [our rows, heads * dim]."""


def plan_attention(spans: Sequence[Span], rows: range, device: torch.device) -> Attention:
    """`rows` are those of the pack that this rank has queries for."""
    if device.type == "cuda":
        return FlexPlan(spans, rows, device, _compiled_flex())
    ours = []
    for span in spans:
        start, end = max(span.start, rows.start), min(span.start + span.length, rows.stop)
        if start < end:
            ours.append(
                Span(start - rows.start, end - start, span.keys[: len(span.keys) - span.start - span.length + end])
            )
    return SpanAttention(ours)


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    # Past the limit it would run uncompiled, with every score in memory.
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(flex_attention, dynamic=True))


class FlexPlan:
    """Rows are a trie in depth-first order, so a key is seen by the rows from its own up to the end of its subtree."""

    def __init__(self, spans: Sequence[Span], rows: range, device: torch.device, kernel: Callable[..., Any]) -> None:
        self._kernel, self._rows = kernel, len(rows)
        count = sum(span.length for span in spans)
        ends = np.zeros(_whole_blocks(count), np.int32)
        for span in spans:
            ends[span.keys] = span.start + span.length
        queries = np.arange(rows.start, rows.start + _whole_blocks(len(rows))).clip(max=rows.stop - 1)
        query_rows, key_ends = (torch.tensor(array, dtype=torch.int32, device=device) for array in (queries, ends))

        def sees(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            return (key <= query_rows[query]) & (query_rows[query] < key_ends[key])

        first, last = queries[::_BLOCK, None], queries[_BLOCK - 1 :: _BLOCK, None]
        starts, by_block = np.arange(0, len(ends), _BLOCK), ends.reshape(-1, _BLOCK)
        full = (starts + _BLOCK - 1 <= first) & (last < by_block.min(1))
        partial = (starts <= last) & (first < by_block.max(1)) & ~full
        self.mask = BlockMask.from_kv_blocks(*_listed(partial, device), *_listed(full, device), _BLOCK, sees)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        dim = q.shape[2]
        if spare := max(0, _NARROWEST_HEAD - dim):  # scores are scaled by the width after padding
            q = q * (_NARROWEST_HEAD / dim) ** 0.5
        padded = (F.pad(x, (0, spare, 0, 0, 0, -len(x) % _BLOCK)).transpose(0, 1)[None] for x in (q, k, v))
        out: torch.Tensor = self._kernel(*padded, block_mask=self.mask, enable_gqa=True)
        return out[0, :, : self._rows, :dim].transpose(0, 1).flatten(1)


def _whole_blocks(count: int) -> int:
    return count + -count % _BLOCK


def _listed(blocks: NDArray[np.bool_], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """For each block of queries, how many blocks of keys are marked, and those blocks first."""
    counts, order = blocks.sum(1), np.argsort(~blocks, 1, kind="stable")
    return torch.tensor(counts, dtype=torch.int32, device=device)[None, None], torch.tensor(
        order, dtype=torch.int32, device=device
    )[None, None]
