"""From hidden states to log-probs or values, and the loss, a few hundred rows at a time.

Logits exist only for rows that predict a response token, and only for one chunk. When the loss is a sum over tokens, a
chunk's gradient is formed while its probabilities are at hand, and nothing is kept or recomputed. Any other loss takes
one more pass, which finds its slope at each token.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from arealite.kernels.vocabulary import Picks
from arealite.planning.memory import logit_rows
from arealite.training.packing import Pack
from arealite.training.softmax import Softmax, softmax

# A CPU adds up the weight's gradient for this many ids at a time, while the product is in its cache.
_CPU_IDS = 2048


class Scores(NamedTuple):
    values: torch.Tensor
    """Each token's log-prob or, from a critic, the value before it."""
    entropy: torch.Tensor


class Loss(NamedTuple):
    of: Callable[[Scores, torch.Tensor], torch.Tensor]
    """(scores, their tokens' numbers in the step) -> the sum of those tokens' losses."""
    by_token: bool = True
    """It may be given any tokens. Otherwise it gets whole responses, in order."""


class Found(NamedTuple):
    numbers: torch.Tensor
    scores: Scores


class _Targets(NamedTuple):
    rows: torch.Tensor
    ids: torch.Tensor
    numbers: torch.Tensor


class _Chunk(NamedTuple):
    rows: torch.Tensor
    """The distinct rows."""
    hidden: torch.Tensor
    softmax: Softmax
    picks: Picks
    """Where each response token is among the logits."""
    is_ours: torch.Tensor
    """Whether it is in this rank's part of the vocabulary."""
    numbers: torch.Tensor
    scores: Scores


@dataclass(frozen=True)
class Head:
    temperature: float | None
    """None for a critic's, whose one output is the value."""
    soft_cap: float | None = None
    vocabulary_group: Any = None
    """The ranks that split the vocabulary, in order and `part` ids each. The last may have fewer."""
    part: int = 0
    context_group: Any = None
    """The ranks that hold a pack's other rows."""

    def __call__(
        self, hidden: torch.Tensor, weight: torch.Tensor, pack: Pack, loss: Loss | None, first_row: int = 0
    ) -> tuple[torch.Tensor, Found]:
        """`hidden` is [rows from `first_row` on, width], and `weight` [outputs, width]. Returns the loss first."""
        mine = slice(*torch.searchsorted(pack.rows, torch.tensor([first_row, first_row + len(hidden)])).tolist())
        targets = _Targets(pack.rows[mine] - first_row, pack.targets[mine], pack.numbers[mine].to(hidden.device))
        if self.temperature is None:
            values = hidden[targets.rows.to(hidden.device)].float() @ weight[0].float()
            scores = Scores(values, torch.zeros_like(values))
            total = loss.of(scores, targets.numbers) if loss else values.new_zeros(())
            return total, Found(targets.numbers, Scores(values.detach(), scores.entropy))
        if loss is None or not loss.by_token:
            with torch.no_grad():  # a loop's variable would keep one chunk alive while the next is made
                scores = _join(list(map(attrgetter("scores"), self._chunks(hidden, weight, targets))), hidden.device)
            if loss is None:
                return scores.values.new_zeros(()), Found(targets.numbers, scores)
            loss = self._tangent(loss, scores, pack.numbers.to(hidden.device), mine)
        total, *found = _HeadLoss.apply(hidden, weight, self, targets, loss)
        return total, Found(targets.numbers, Scores(*found))

    def _tangent(self, loss: Loss, scores: Scores, numbers: torch.Tensor, mine: slice) -> Loss:
        """A sum over tokens with the same gradient as `loss`."""
        table = scores.values.new_zeros(2, len(numbers))
        table[:, mine] = torch.stack(scores)
        if self.context_group:
            dist.all_reduce(table, group=self.context_group)
        ordered, order = numbers.sort()
        slopes = table[:, order].requires_grad_()
        if len(numbers):
            (slopes,) = torch.autograd.grad(loss.of(Scores(*slopes), ordered), slopes)
        return Loss(lambda new, some: (torch.stack(new) * slopes[:, torch.searchsorted(ordered, some)]).sum())

    def _chunks(self, hidden: torch.Tensor, weight: torch.Tensor, targets: _Targets) -> Iterator[_Chunk]:
        assert self.temperature
        device, group = hidden.device, self.vocabulary_group
        distinct, inverse = targets.rows.unique_consecutive(return_inverse=True)
        first_id = group.rank() * self.part if group else 0
        size = logit_rows(device.type, self.part or len(weight))
        for first in range(0, len(distinct), size):
            mine = slice(*torch.searchsorted(inverse, torch.tensor([first, first + size])).tolist())
            rows, ids = distinct[first : first + size].to(device), targets.ids[mine].to(device) - first_id
            picks = ((inverse[mine] - first).to(device), ids.clamp(0, len(weight) - 1))
            states, is_ours = hidden[rows], picks[1] == ids
            spread = softmax(states, weight, picks, self.temperature, self.soft_cap, group)
            scores = torch.stack([spread.logprobs * is_ours, spread.entropy[picks[0]]])
            if group:
                dist.all_reduce(scores, group=group)
            yield _Chunk(rows, states, spread, picks, is_ours, targets.numbers[mine], Scores(*scores))
            del spread  # before the next chunk's is made


def _join(parts: list[Scores], device: torch.device) -> Scores:
    nothing = Scores(*torch.zeros(2, 0, device=device))
    return Scores(*map(torch.cat, zip(nothing, *parts, strict=True)))


def _logit_slopes(chunk: _Chunk, loss: Loss, temperature: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The chunk's loss, and its gradient at the logits."""
    with torch.enable_grad():
        scores = Scores(*(tensor.detach().requires_grad_() for tensor in chunk.scores))
        value = loss.of(scores, chunk.numbers)
        by_logprob, by_entropy = torch.autograd.grad(value, scores, allow_unused=True)

    def by_row(slopes: torch.Tensor) -> torch.Tensor:  # summed over the tokens that share a row
        return slopes.new_zeros(len(chunk.rows)).index_add_(0, chunk.picks[0], slopes / temperature)

    # d logprob = onehot - probs, and d entropy = -probs · (log(probs) + entropy)
    plain = -by_row(by_logprob if by_entropy is None else by_logprob + by_entropy * scores.entropy)
    logged = None if by_entropy is None else -by_row(by_entropy)
    return value.detach(), chunk.softmax.slopes(plain, logged, by_logprob / temperature * chunk.is_ours)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, head: Head, targets: _Targets, loss: Loss
    ) -> tuple[torch.Tensor, ...]:
        assert head.temperature
        d_hidden, total, parts = torch.zeros_like(hidden), hidden.new_zeros((), dtype=torch.float32), []
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for chunk in head._chunks(hidden, weight, targets):
            value, slopes = _logit_slopes(chunk, loss, head.temperature)
            slopes = slopes.to(weight.dtype)
            d_hidden[chunk.rows] = slopes @ weight
            if d_weight is not None and weight.dtype == torch.float32:
                d_weight.addmm_(slopes.T, chunk.hidden)
            elif d_weight is not None:
                ids = len(weight) if weight.is_cuda else _CPU_IDS
                for part, columns in zip(d_weight.split(ids), slopes.split(ids, 1), strict=True):
                    part += columns.T @ chunk.hidden
            total += value
            parts.append(chunk.scores)
            del chunk, slopes
        ctx.save_for_backward(d_hidden, None if d_weight is None else d_weight.to(weight.dtype))
        scores = _join(parts, hidden.device)
        ctx.mark_non_differentiable(*scores)
        return total, *scores

    @staticmethod
    def backward(ctx: Any, d_total: torch.Tensor, *_: Any) -> tuple[torch.Tensor | None, ...]:
        return *(None if saved is None else saved.mul_(d_total) for saved in ctx.saved_tensors), None, None, None
