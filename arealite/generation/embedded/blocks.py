"""The server's attention on a GPU: spans of like size are padded into blocks, one call of torch's attention each.

The plan is made once for a pass, and serves every layer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from arealite.kernels.spans import Span

# cuDNN's attention plans anew for each shape, and ours change with every pass.
torch.backends.cuda.enable_cudnn_sdp(False)

# Reading a key costs about as much as scoring it against this many queries.
_READ_COST = 8
# The padding that is cheaper than one more call, and the most keys that a block gathers.
_FREE_PADDING = _MOST_KEYS = 1 << 18
# Decoding pads its keys to a multiple of this, since a kernel is made for each shape.
_KEY_STEP = 16
# Up to this many keys, a mask and all the scores take little memory.
_SHORT = 512


def _is_square(span: Span) -> bool:
    """Whether to pad the queries back to position 0. Causal kernels then need no mask, and skip half the work."""
    return 2 * span.length >= len(span.keys) > _SHORT


def _queries(span: Span) -> int:
    return len(span.keys) if _is_square(span) else span.length


@dataclass(frozen=True)
class _Block:
    queries: torch.Tensor
    """[spans, heads, queries] indexes into the flattened [rows, heads]."""
    keys: torch.Tensor
    """[spans, KV heads, keys] indexes into the flattened [places, KV heads]."""
    bias: torch.Tensor | None
    """[spans, 1, heads per KV head * queries or 1, keys], or None for a square block."""


class BlockAttention:
    def __init__(
        self, spans: Sequence[Span], heads: int, kv_heads: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`spans` must cover every row of the pass once."""
        self._blocks: list[_Block] = []
        order = np.empty((sum(span.length for span in spans), heads), np.int64)
        offset = 0

        def by_head(places: NDArray[np.int64], count: int) -> torch.Tensor:
            return torch.from_numpy(places).to(device)[:, None] * count + torch.arange(count, device=device)[:, None]

        for members in _bucket(spans):
            width, longest = max(_queries(span) for span in members), max(len(span.keys) for span in members)
            queries = np.zeros((len(members), width), np.int64)
            keys = np.empty((len(members), longest + (width == 1) * (-longest % _KEY_STEP)), np.int64)
            for i, span in enumerate(members):
                own = np.arange(_queries(span) - span.length, _queries(span))
                queries[i, own] = np.arange(span.start, span.start + span.length)
                order[span.start : span.start + span.length] = offset + own[:, None] + width * np.arange(heads)
                keys[i, : len(span.keys)] = span.keys
                keys[i, len(span.keys) :] = span.keys[0]  # a masked key must still hold finite numbers
                offset += heads * width
            bias = None if _is_square(members[0]) else _bias(members, queries, keys, heads // kv_heads, dtype, device)
            self._blocks.append(_Block(by_head(queries, heads), by_head(keys, kv_heads), bias))
        self._order = torch.from_numpy(order.ravel()).to(device)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """q is [rows, heads, dim]; k and v are [places, KV heads, dim]. Returns [rows, heads * dim]."""
        flat_q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        outputs = [
            _attend_block(
                one.bias, F.embedding(one.queries, flat_q), F.embedding(one.keys, k), F.embedding(one.keys, v)
            )
            for one in self._blocks
        ]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, self._order).view(len(q), -1)


def _bucket(spans: Sequence[Span]) -> Iterator[list[Span]]:
    members: list[Span] = []
    queries = keys = useful = 0
    for span in sorted(spans, key=lambda span: (_is_square(span), _queries(span).bit_length(), len(span.keys))):
        cost = len(span.keys) * (_queries(span) + _READ_COST)
        gathered = (len(members) + 1) * max(keys, len(span.keys))
        padded = gathered * (max(queries, _queries(span)) + _READ_COST)
        wasteful = padded > 1.25 * (useful + cost) + _FREE_PADDING
        if members and (_is_square(span) != _is_square(members[0]) or wasteful or gathered > _MOST_KEYS):
            yield members
            members, queries, keys, useful = [], 0, 0, 0
        members.append(span)
        queries, keys, useful = max(queries, _queries(span)), max(keys, len(span.keys)), useful + cost
    if members:
        yield members


def _bias(
    members: list[Span],
    queries: NDArray[np.int64],
    keys: NDArray[np.int64],
    heads_per_kv: int,
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    first_positions = torch.tensor([len(span.keys) - span.length for span in members], device=device)
    steps = torch.arange(queries.shape[1], device=device)
    positions = first_positions[:, None] + (steps.repeat(heads_per_kv) if len(steps) > 1 else steps)
    hidden = torch.arange(keys.shape[1], device=device) > positions[:, None, :, None]
    return torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)


def _attend_block(bias: torch.Tensor | None, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Inputs are [spans, heads, tokens, dim]. Returns [spans * heads * queries, dim]."""
    dim = q.shape[3]
    if bias is not None:  # heads that share a KV head become extra queries, so that each key is read once
        out = F.scaled_dot_product_attention(q.view(*k.shape[:2], -1, dim), k, v, attn_mask=bias)
    else:
        if q.dtype == torch.float32:  # the one fused kernel that takes fp32 needs equal head counts
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.reshape(-1, dim)
