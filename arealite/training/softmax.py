"""The distributions of a chunk of rows, kept so that the gradient at their logits can be formed in place."""

from typing import Any

import torch
import torch.distributed as dist

from arealite.kernels.compiler import has_kernels
from arealite.kernels.vocabulary import FusedSoftmax, Picks


class PlainSoftmax:
    def __init__(
        self, logits: torch.Tensor, picks: Picks, temperature: float, soft_cap: float | None, group: Any
    ) -> None:
        """It overwrites `logits`, which are in fp32. The ranks of `group` each have a part of the vocabulary."""
        self._picks, self._bend = picks, None
        if soft_cap:
            self._bend = 1 - logits.div_(soft_cap).tanh_().square()
            logits.mul_(soft_cap)
        logprobs = _log_softmax(logits if temperature == 1 else logits.div_(temperature), group)
        self.logprobs, self._probs = logprobs[picks], torch.exp(logprobs, out=logits)
        self._weighted = logprobs.mul_(self._probs)
        self.entropy = -self._weighted.sum(-1)
        """This rank's part of each row's."""

    def slopes(self, plain: torch.Tensor, logged: torch.Tensor | None, more: torch.Tensor) -> torch.Tensor:
        """probs · (plain + logged · log(probs)), with factors for each row, and `more` at the picks. Only once."""
        slopes = self._probs.mul_(plain[:, None])
        if logged is not None:
            slopes.addcmul_(self._weighted, logged[:, None])
        slopes.index_put_(self._picks, more, accumulate=True)
        return slopes if self._bend is None else slopes.mul_(self._bend)


Softmax = PlainSoftmax | FusedSoftmax


def softmax(
    states: torch.Tensor, weight: torch.Tensor, picks: Picks, temperature: float, soft_cap: float | None, group: Any
) -> Softmax:
    if has_kernels(weight.device, weight.dtype) and not soft_cap and not group:
        return FusedSoftmax(states @ weight.T, picks, temperature)
    return PlainSoftmax((states @ weight.T).float(), picks, temperature, soft_cap, group)


def _log_softmax(logits: torch.Tensor, group: Any) -> torch.Tensor:
    if not group:
        return torch.log_softmax(logits, -1)
    totals = logits.new_empty(group.size(), len(logits))
    dist.all_gather(list(totals), logits.logsumexp(-1), group)
    return logits - totals.logsumexp(0)[:, None]
