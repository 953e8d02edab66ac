"""From rewards to an advantage for each token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arealite.config.rl import RLConfig
from arealite.errors import StepError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Outcomes:
    """A step's responses. Arrays over tokens list one response after another. `ppo.advantage_fn` is given this."""

    rewards: Floats
    """[responses]"""
    groups: Ints
    """[responses] Responses to one prompt have the same number."""
    lengths: Ints
    """[responses]"""
    successes: NDArray[np.bool_]
    """[responses]"""
    logprobs: Floats
    """[tokens] The sampler's."""
    values: Floats | None = None
    """[tokens] The critic's, before each token."""
    final_values: Floats | None = None
    """[responses] The critic's after a truncated response, and 0 after a finished one."""


def estimate(
    outcomes: Outcomes, kl_rewards: Floats, config: RLConfig, own_rule: Callable[[Outcomes], Any] | None = None
) -> tuple[Floats, Floats | None]:
    """Each token's advantage and, with a critic, its return."""
    ppo, lengths, estimator = config.ppo, outcomes.lengths, None if own_rule else config.adv_estimator
    returns = None
    if estimator == "gae" or outcomes.values is not None:
        advantages = gae(outcomes, kl_rewards, ppo.discount, ppo.gae_lambda)
        returns = None if outcomes.values is None else advantages + outcomes.values
        if estimator == "gae":
            pools = outcomes.groups.repeat(lengths) * bool(config.group_adv_norm)
            return standardize(advantages, pools) if ppo.adv_norm else advantages, returns
    if own_rule:
        advantages = _per_token(own_rule(outcomes), lengths)
    elif estimator == "rloo":
        advantages = rloo(outcomes.rewards, outcomes.groups).repeat(lengths)
    else:
        advantages = grpo(outcomes.rewards, outcomes.groups, ppo.adv_norm).repeat(lengths)
    if kl_rewards.any():
        advantages = advantages + sum_ahead(kl_rewards, lengths, ppo.discount * ppo.gae_lambda)
    return advantages, returns


def grpo(rewards: Floats, groups: Ints, normalize: bool) -> Floats:
    """The reward less its group's mean, over the group's sample standard deviation if `normalize`."""
    centered = _center(rewards, groups)
    if not normalize:
        return centered
    variances = np.bincount(groups, centered**2) / np.maximum(np.bincount(groups) - 1, 1)
    return centered / (np.sqrt(variances)[groups] + 1e-6)


def rloo(rewards: Floats, groups: Ints) -> Floats:
    """The reward less the mean of the others in its group."""
    sizes = np.bincount(groups)[groups]
    return _center(rewards, groups) * sizes / np.maximum(sizes - 1, 1)


def gae(outcomes: Outcomes, kl_rewards: Floats, discount: float, lambda_: float) -> Floats:
    surprises, last = kl_rewards.copy(), outcomes.lengths.cumsum() - 1
    surprises[last] += outcomes.rewards
    if outcomes.values is not None:
        following = np.roll(outcomes.values, -1)
        following[last] = outcomes.final_values
        surprises += discount * following - outcomes.values
    return sum_ahead(surprises, outcomes.lengths, discount * lambda_)


def sum_ahead(values: Floats, lengths: Ints, decay: float) -> Floats:
    """For each token, the decayed sum from it to its response's end. Each round doubles how far the sums reach."""
    sums, reach = values.copy(), 1
    left = lengths.cumsum().repeat(lengths) - np.arange(len(values))
    while reach < lengths.max():
        sums[:-reach] += np.where(left[:-reach] > reach, decay**reach * sums[reach:], 0)
        reach *= 2
    return sums


def standardize(values: Floats, pools: Ints) -> Floats:
    centered = _center(values, pools)
    return centered / (np.sqrt(_mean(centered**2, pools)) + 1e-5)


def _mean(values: Floats, pools: Ints) -> Floats:
    return np.bincount(pools, values)[pools] / np.bincount(pools)[pools]


def _center(values: Floats, pools: Ints) -> Floats:
    """Exactly zero where a pool's values are all equal, which a rounded mean would not give."""
    _, first, inverse = np.unique(pools, return_index=True, return_inverse=True)
    shifted = values - values[first][inverse]
    return shifted - _mean(shifted, pools)


def _per_token(given: Any, lengths: Ints) -> Floats:
    values = np.asarray(given, np.float64)
    if values.shape not in ((len(lengths),), (lengths.sum(),)) or not np.isfinite(values).all():
        raise StepError(
            f"ppo.advantage_fn must return a finite number for each of the {len(lengths)} responses or of their "
            f"{lengths.sum()} tokens, not {given!r:.200}"
        )
    return values.repeat(lengths) if len(values) == len(lengths) else values
