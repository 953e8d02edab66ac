"""The actor's updates in one step, on any backend.

Each minibatch's loss is a sum over its tokens with a divisor that is known beforehand, so neither the split into
micro-batches and ranks nor the skipping of zero-advantage responses changes the gradient.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from arealite.algorithms.advantages import Floats, Ints
from arealite.algorithms.ppo_loss import TokenLosses, Tokens, aggregation, ppo_loss
from arealite.config.rl import RLConfig
from arealite.training.batch import StepBatch, cut_minibatches
from arealite.training.head import Loss, Scores
from arealite.training.learner import Learner
from arealite.training.packing import token_numbers


@dataclass(frozen=True)
class Update:
    """What one minibatch's update saw. Tensors are over the tokens of its active responses."""

    loss: float
    grad_norm: float | None
    """None if it was stopped early."""
    terms: TokenLosses
    entropy: torch.Tensor
    gaps: torch.Tensor
    """|trainer - sampler| for the tokens that both scored with the same weights."""


class ActorStep:
    def __init__(
        self,
        learner: Learner,
        config: RLConfig,
        batch: StepBatch,
        advantages: Floats,
        ref: torch.Tensor | None,
        own_loss: Callable[[Tokens], Any] | None,
        max_new_tokens: int,
    ) -> None:
        self._learner, self._config, self._batch, self._ref, self._own_loss = learner, config, batch, ref, own_loss
        ppo, lengths, device = config.ppo, batch.outcomes.lengths, learner.backend.device
        responses = np.arange(len(lengths)).repeat(lengths)
        moves_anyway = bool(ppo.kl_loss_coef or ppo.entropy_coeff or own_loss)
        self.active = (np.bincount(responses, advantages != 0) > 0) | moves_anyway
        """[responses] The rest have no gradient, and skip the passes."""
        self._divisors, shares = aggregation(ppo.aggregation, lengths, max_new_tokens)
        as_tensor = functools.partial(torch.tensor, dtype=torch.float32, device=device)
        self._advantages, self._old = as_tensor(advantages), as_tensor(batch.outcomes.logprobs)
        self._shares = as_tensor(shares[responses])
        self._responses, self._versions = (torch.from_numpy(array).to(device) for array in (responses, batch.versions))

    def run(self, step: int, prox: torch.Tensor | None) -> list[Update]:
        """`prox` is given if the step has had to compute it already."""
        config, ppo, batch = self._config, self._config.ppo, self._batch
        seed = [config.seed, step]
        first, *rest = cut_minibatches(len(batch.samples), ppo.ppo_n_minibatches, ppo.actor_sample_reuse, seed)
        # The first minibatch needs no proximal pass: its own forward is at the step's starting weights.
        sets_prox = ppo.recomputes and prox is None
        if sets_prox:
            later = [batch.samples[index] for index in np.setdiff1d(np.flatnonzero(self.active), first)]
            prox = self._learner.backend.score(later, batch.size, config.actor_inf.mb_spec).values
        self._prox = self._old if prox is None else prox
        opening = self._update(first, step, is_first=True, sets_prox=sets_prox)
        return [opening, *(self._update(members, step) for members in rest)]

    def _update(self, members: Ints, step: int, is_first: bool = False, sets_prox: bool = False) -> Update:
        ppo, divisor = self._config.ppo, int(self._divisors[members].sum())
        samples = [self._batch.samples[i] for i in np.sort(members) if self.active[i]]
        numbers = token_numbers(samples).to(self._old.device)

        def terms(new: Scores, some: torch.Tensor) -> TokenLosses:
            prox = new.values.detach() if sets_prox else self._prox[some]
            ref = None if self._ref is None else self._ref[some]
            tokens = Tokens(*new, self._old[some], prox, ref, self._advantages[some], self._responses[some])
            return ppo_loss(tokens, ppo, self._own_loss)

        def total(new: Scores, some: torch.Tensor) -> torch.Tensor:
            return (terms(new, some).loss * self._shares[some]).sum() / divisor

        def ours(table: Scores) -> Scores:
            return Scores(table.values[numbers], table.entropy[numbers])

        def is_near(table: Scores) -> bool:
            return sets_prox or not terms(ours(table), numbers).ratio.mean() > (ppo.early_stop_imp_ratio or torch.inf)

        by_token = not self._own_loss and (sets_prox or ppo.importance_sampling_level == "token")
        table, grad_norm = self._learner.learn(samples, self._batch.size, Loss(total, by_token), step, is_near)
        seen = ours(table)
        if sets_prox:
            self._prox[numbers] = seen.values
        fresh = numbers[(self._versions[numbers] == step - 1) & (is_first or ppo.recomputes)]
        gaps = ((table.values if is_first else self._prox)[fresh] - self._old[fresh]).abs()
        return Update(total(seen, numbers).item(), grad_norm, terms(seen, numbers), seen.entropy, gaps)
