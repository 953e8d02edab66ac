"""The actor's loss of each token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from arealite.algorithms.advantages import Floats, Ints
from arealite.config.ppo import PPOConfig
from arealite.errors import RunError


@dataclass(frozen=True)
class Tokens:
    """Response tokens; every tensor is [tokens]. `ppo.loss_fn` is given this, for whole responses and in order."""

    new: torch.Tensor
    """The log-prob being trained."""
    entropy: torch.Tensor
    """Of the distribution being trained. It has a gradient too."""
    old: torch.Tensor
    """The sampler's log-prob."""
    prox: torch.Tensor
    """The trainer's own at the start of the step or, if the settings do not recompute it, `old`."""
    ref: torch.Tensor | None
    """The reference model's, if there is one."""
    advantages: torch.Tensor
    responses: torch.Tensor
    """Tokens of one response have the same number."""

    def response_mean(self, values: torch.Tensor) -> torch.Tensor:
        """For each token, the mean of `values` over its response."""
        _, index, counts = self.responses.unique(return_inverse=True, return_counts=True)
        return (values.new_zeros(len(counts)).index_add(0, index, values) / counts)[index]


class TokenLosses(NamedTuple):
    loss: torch.Tensor
    ratio: torch.Tensor
    clipped: torch.Tensor
    weight: torch.Tensor
    """exp(prox - old) under the decoupled loss, else 1."""
    dropped: torch.Tensor
    """Whether the weight passed its cap."""


def ppo_loss(tokens: Tokens, config: PPOConfig, own_rule: Callable[[Tokens], Any] | None = None) -> TokenLosses:
    log_ratio, advantages = tokens.new - tokens.prox, tokens.advantages
    if config.importance_sampling_level == "sequence":
        # The value is the response's, and the gradient the token's own, so that advantages may differ by token.
        log_ratio = tokens.response_mean(log_ratio).detach() + tokens.new - tokens.new.detach()
    ratio = log_ratio.exp()
    weight = (tokens.prox - tokens.old).exp() if config.use_decoupled_loss else torch.ones_like(ratio)
    if own_rule:
        loss = _checked(own_rule(tokens), tokens)
        clipped = dropped = torch.zeros_like(ratio, dtype=torch.bool)
    else:
        plain = -advantages * ratio
        bounded = ratio.clamp(1 - config.eps_clip, 1 + (config.eps_clip_higher or config.eps_clip))
        loss = torch.maximum(plain, -advantages * bounded)
        if config.c_clip is not None:
            loss = torch.where(advantages < 0, torch.minimum(loss, -config.c_clip * advantages), loss)
        clipped, dropped = loss != plain, weight > (config.behav_imp_weight_cap or torch.inf)
        loss = loss * weight.masked_fill(dropped, 0)
    if config.kl_loss_coef:
        assert tokens.ref is not None
        loss = loss + config.kl_loss_coef * kl_estimate(tokens.new - tokens.ref, config.kl_loss_type)
    if config.entropy_coeff:
        loss = loss - config.entropy_coeff * tokens.entropy
    return TokenLosses(loss, ratio, clipped, weight, dropped)


def aggregation(kind: str, lengths: Ints, max_new_tokens: int) -> tuple[Ints, Floats]:
    """For each response: what it adds to its minibatch's divisor, and the weight of each of its tokens."""
    if kind == "sequence_mean":
        return np.ones_like(lengths), 1 / lengths
    return lengths if kind == "token_mean" else np.full_like(lengths, max_new_tokens), np.ones(len(lengths))


def kl_estimate(log_ratio: torch.Tensor, kind: str) -> torch.Tensor:
    """`log_ratio` is the trained log-prob less the reference's."""
    if kind == "low_var_kl":
        reverse = (-log_ratio).clamp(-20, 20)
        return (reverse.expm1() - reverse).clamp(-10, 10)
    return {"kl": log_ratio, "abs": log_ratio.abs(), "mse": log_ratio.square() / 2}[kind]


def _checked(loss: Any, tokens: Tokens) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.shape != tokens.new.shape:
        raise RunError(f"ppo.loss_fn must return a tensor with a loss for each token, not {loss!r:.200}")
    if tokens.new.requires_grad and not loss.requires_grad:
        raise RunError("ppo.loss_fn returned a loss that does not depend on tokens.new or tokens.entropy.")
    return loss
