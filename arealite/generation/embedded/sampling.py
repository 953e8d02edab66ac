"""Drawing tokens from logits. As in SGLang, log-probs are taken after the temperature and before top-k and top-p."""

import hashlib
import struct
from typing import NamedTuple

import torch
import torch.nn.functional as F

from arealite.config.ppo import GREEDY_BELOW
from arealite.generation.protocol import SamplingParams
from arealite.kernels.vocabulary import probabilities

_BLOCK = 256


class Rule(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    banned: tuple[int, ...] = ()

    @staticmethod
    def of(params: SamplingParams, vocab_size: int) -> "Rule":
        if params.temperature < GREEDY_BELOW or params.top_k == 1:
            return Rule(1.0, 1, 1.0)
        return Rule(params.temperature, vocab_size if params.top_k < 0 else min(params.top_k, vocab_size), params.top_p)


def uniform(seed: int, position: int) -> float:
    """In [0, 1). It depends on the position alone, so batching and interruptions do not change a seeded response."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def sample(
    logits: torch.Tensor, rows: torch.Tensor, uniforms: torch.Tensor, rule: Rule
) -> tuple[torch.Tensor, torch.Tensor]:
    """One token and its log-prob for each entry of `rows`, which index `logits` [rows, vocabulary] and may repeat."""
    probs = probabilities(logits, rule.temperature)
    if rule.banned:  # like top-k, it changes what is drawn and not the log-probs of the rest
        probs[:, list(rule.banned)] = 0
    if rule.top_k == probs.shape[1] and rule.top_p == 1:
        tokens = _invert(probs, rows, uniforms)
    else:
        kept, candidates = probs.topk(rule.top_k)
        kept *= kept.cumsum(-1) - kept <= rule.top_p * (probs.sum(-1, keepdim=True) if rule.banned else 1)
        tokens = candidates[rows, _invert(kept, rows, uniforms)]
    return tokens, probs[rows, tokens].log()


def _invert(weights: torch.Tensor, rows: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """The inverse of each row's cumulative distribution. Finding a block first spares a cumsum over the vocabulary."""
    if spare := -weights.shape[1] % _BLOCK:
        weights = F.pad(weights, (0, spare))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    block, rest = _locate(blocks.sum(-1)[rows], uniforms)
    return block * _BLOCK + _locate(blocks[rows, block], rest)[0]


def _locate(weights: torch.Tensor, shares: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The entry of each row in which a share of the total falls, and how far into that entry."""
    ends = weights.double().cumsum(-1)
    points = shares.clamp(0, 1 - 1e-12)[:, None] * ends[:, -1:]
    index = (ends <= points).sum(-1, keepdim=True)
    return index[:, 0], (1 - (ends.gather(1, index) - points) / weights.gather(1, index))[:, 0]
