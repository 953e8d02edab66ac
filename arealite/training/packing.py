"""Packing sequences into micro-batches, with no padding and every shared prefix once.

Sorted sequences are the leaves of a trie in depth-first order, so each adds only the tokens after its common prefix
with the one before. That shares a group's prompt, a system prompt between groups, and responses that start alike.
A model that needs its own attention gets padded batches instead.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from arealite.kernels.spans import Span

OWN_CHOICE = -1
"""In place of a recorded expert."""


@dataclass(frozen=True)
class Sample:
    """A prompt and one response, whose tokens are numbered from `offset` among all response tokens of the step."""

    tokens: list[int]
    prompt_len: int
    offset: int
    routes: NDArray[np.integer] | None = None
    """[tokens but the last, layers, experts per token], each token's in ascending order."""
    places: NDArray[np.int64] | None = None
    """Where in `tokens` the response's are, if there are observations between them."""

    @property
    def sampled(self) -> NDArray[np.int64]:
        return np.arange(self.prompt_len, len(self.tokens)) if self.places is None else self.places

    @property
    def response_len(self) -> int:
        return len(self.tokens) - self.prompt_len if self.places is None else len(self.places)

    @property
    def numbers(self) -> NDArray[np.int64]:
        return np.arange(self.offset, self.offset + self.response_len)


@dataclass(frozen=True)
class Pack:
    tokens: torch.Tensor
    """[rows], or [sequences, length] if padded."""
    positions: torch.Tensor
    """[rows]"""
    spans: list[Span]
    rows: torch.Tensor
    """[response tokens] The row that predicts each, in ascending order. A shared row appears several times."""
    targets: torch.Tensor
    """[response tokens] Their ids."""
    numbers: torch.Tensor
    """[response tokens] Their numbers in the step."""
    routes: torch.Tensor | None = None
    """[rows, layers, experts per token]"""


class Split(NamedTuple):
    """How samples become one rank's micro-batches."""

    fewest: int
    max_rows: int | None
    rank: int = 0
    ranks: int = 1
    in_lockstep: bool = False
    """The ranks talk within each pass, so all need the same number."""
    is_packed: bool = True


_FILLER = Sample([0, 0], prompt_len=2, offset=0)


def token_numbers(samples: Sequence[Sample]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *(sample.numbers for sample in samples)]))


def micro_batches(samples: Sequence[Sample], split: Split) -> list[Pack]:
    """Ranks get like numbers of rows. If there are any samples, a rank without one gets a pass that scores nothing."""
    if split.is_packed:
        shares, divide = cut(sorted(samples, key=lambda sample: sample.tokens), split.ranks, None), cut
    else:
        ordered = sorted(samples, key=lambda sample: -len(sample.tokens))
        shares, divide = [ordered[rank :: split.ranks] for rank in range(split.ranks)], cut_for_padding
    fewest = split.fewest
    if split.in_lockstep and split.ranks > 1:
        while (most := max([0, *(len(divide(share, fewest, split.max_rows)) for share in shares)])) > fewest:
            fewest = most
    parts = divide(shares[split.rank] if split.rank < len(shares) else [], fewest, split.max_rows)
    passes = min(fewest if split.in_lockstep else 1, max(map(len, shares), default=0))
    parts += [[_FILLER]] * (passes - len(parts))
    return [pack(part) if split.is_packed else pad(part) for part in parts]


def cut(samples: list[Sample], fewest: int, max_rows: int | None) -> list[list[Sample]]:
    """Cut sorted samples into runs of like size: `fewest` of them, or more if `max_rows` needs it."""
    costs = [len(sample.tokens) - 1 - shared for sample, shared in zip(samples, _shared_rows(samples), strict=True)]
    left = sum(costs)
    parts: list[list[Sample]] = []
    size = goal = 0.0
    for index, (sample, cost) in enumerate(zip(samples, costs, strict=True)):
        owed = fewest - len(parts)
        full = max_rows is not None and size + cost > max_rows
        if not parts or full or size + cost / 2 > goal or len(samples) - index <= owed:
            size = len(sample.tokens) - 1
            rest = left - cost + size
            goal = rest / max(owed, 1, -(-rest // max_rows) if max_rows else 1)
            parts.append([sample])
        else:
            size += cost
            parts[-1].append(sample)
        left -= cost
    return parts


def cut_for_padding(samples: list[Sample], fewest: int, max_rows: int | None) -> list[list[Sample]]:
    """The same for samples that are sorted longest first, each of which costs as much as its batch's first."""
    parts: list[list[Sample]] = []
    for index, sample in enumerate(samples):
        is_full = parts and max_rows and (len(parts[-1]) + 1) * (len(parts[-1][0].tokens) - 1) > max_rows
        if (
            not parts
            or is_full
            or len(parts[-1]) * fewest >= len(samples)
            or len(samples) - index <= fewest - len(parts)
        ):
            parts.append([])
        parts[-1].append(sample)
    return parts


def pack(samples: Sequence[Sample]) -> Pack:
    tokens: list[int] = []
    positions: list[int] = []
    spans, paths = [], [np.empty(0, np.int64)]
    for sample, shared in zip(samples, _shared_rows(samples), strict=True):
        inputs = len(sample.tokens) - 1  # the last token predicts nothing
        paths.append(np.concatenate([paths[-1][:shared], len(tokens) + np.arange(inputs - shared)]))
        if inputs > shared:
            spans.append(Span(len(tokens), inputs - shared, paths[-1]))
            tokens += sample.tokens[shared:inputs]
            positions += range(shared, inputs)
    return _assemble(samples, paths[1:], torch.tensor(tokens), torch.tensor(positions), spans)


def pad(samples: Sequence[Sample]) -> Pack:
    """On the right, where a causal model cannot see it."""
    length = max(len(sample.tokens) for sample in samples) - 1
    tokens = torch.tensor([sample.tokens[:-1] + [0] * (length + 1 - len(sample.tokens)) for sample in samples])
    paths = [index * length + np.arange(len(sample.tokens) - 1) for index, sample in enumerate(samples)]
    return _assemble(samples, paths, tokens, torch.arange(length).repeat(len(samples)), [])


def round_up(packed: Pack, multiple: int) -> Pack:
    """Add rows that nothing reads."""
    rows = len(packed.tokens)
    if not (spare := -rows % multiple):
        return packed
    return dataclasses.replace(
        packed,
        tokens=F.pad(packed.tokens, (0, spare)),
        positions=F.pad(packed.positions, (0, spare)),
        spans=[*packed.spans, Span(rows, spare, np.arange(rows, rows + spare))],
        routes=None if packed.routes is None else F.pad(packed.routes, (0, 0, 0, 0, 0, spare), value=OWN_CHOICE),
    )


def _assemble(
    samples: Sequence[Sample],
    paths: list[NDArray[np.int64]],
    tokens: torch.Tensor,
    positions: torch.Tensor,
    spans: list[Span],
) -> Pack:
    """`paths` has the row of each input token of each sample."""
    predicting = [path[sample.sampled - 1] for sample, path in zip(samples, paths, strict=True)]
    rows, order = torch.from_numpy(np.concatenate(predicting)).sort()
    targets = torch.from_numpy(
        np.concatenate([np.array(sample.tokens, np.int64)[sample.sampled] for sample in samples])
    )
    numbers = token_numbers(samples)
    routes = None
    for sample, path in zip(samples, paths, strict=True):
        if sample.routes is not None:
            if routes is None:
                routes = torch.full((tokens.numel(), *sample.routes.shape[1:]), OWN_CHOICE, dtype=torch.int16)
            routes.numpy()[path] = sample.routes
    return Pack(tokens, positions, spans, rows, targets[order], numbers[order], routes)


def _shared_rows(samples: Sequence[Sample]) -> list[int]:
    """How many input tokens each sample has in common with the one before, on the same experts."""
    shared = [0] if samples else []
    for (before, tokens_before), (after, tokens_after) in itertools.pairwise(
        (s, np.array(s.tokens[:-1])) for s in samples
    ):
        length = min(len(tokens_before), len(tokens_after))
        differs = tokens_before[:length] != tokens_after[:length]
        if before.routes is not None and after.routes is not None:
            differs |= (before.routes[:length] != after.routes[:length]).any((1, 2))
        elif before.routes is not after.routes:
            differs[:] = True
        shared.append(int(differs.argmax()) if differs.any() else length)
    return shared
