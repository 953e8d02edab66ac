"""Rewards, advantages, losses and schedules, against values worked out from their formulas."""

import dataclasses
import math

import numpy as np
import own_rules
import pytest
import torch
from reference_ppo import make_config

from arealite.algorithms import advantages
from arealite.algorithms.ppo_loss import Tokens, kl_estimate, ppo_loss
from arealite.algorithms.rewards import KLWeight, shape_reward
from arealite.algorithms.schedule import LossScale, learning_rate
from arealite.algorithms.value import ValueScale, value_loss
from arealite.config.model import OptimizerConfig
from arealite.config.ppo import PPOConfig
from arealite.messages import Attempt, Completion, Grade, Group, Response
from arealite.training.batch import make_batch


def response(score, length, truncated=False, logprob=0.0):
    return Response(Completion([7] * length, [logprob] * length, [0] * length, truncated), "", Grade(score))


def outcomes(config, *groups):
    """From lists of (score, length) pairs."""
    made = [Group(Attempt(0, 0), 1, 0, [1], "", [response(*pair) for pair in group]) for group in groups]
    return make_batch(made, config, None, 100).outcomes


@pytest.mark.parametrize(
    ("settings", "made", "expected"),
    [
        ("ppo.reward_output_bias=0.5 ppo.reward_output_scaling=4", response(-1, 3), -6),
        ("ppo.reward_output_scaling=4 ppo.max_reward_clip=3", response(-1, 3), -3),
        ("mask_no_eos_with_zero=true ppo.reward_output_bias=0.5", response(1, 3, truncated=True), 0),
        ("mask_no_eos_with_zero=true", response(-1, 3), -1),
        ("ppo.overlong_tokens=20", response(1, 80), 1),
        ("ppo.overlong_tokens=20", response(1, 85), 0.75),
        ("ppo.overlong_tokens=20 ppo.overlong_penalty_factor=0.5 ppo.reward_output_scaling=2", response(1, 100), 1),
        ("ppo.correct_sample_log_prob_coef=0.05 ppo.incorrect_sample_log_prob_coef=9", response(1, 3, logprob=-2), 1.1),
        (
            "ppo.correct_sample_log_prob_coef=9 ppo.incorrect_sample_log_prob_coef=0.1",
            response(-1, 3, logprob=-2),
            -1.2,
        ),
    ],
)
def test_rewards(settings, made, expected):
    assert shape_reward(made, make_config(*settings.split()), max_new_tokens=100) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", [0.5**0.5, -(0.5**0.5), 0, 0]),
        ("ppo.adv_norm=false", [1, -1, 0, 0]),
        ("ppo.adv_estimator=rloo", [2, -2, 0, 0]),
        ("group_adv_norm=true", [3**0.5, -(3**-0.5), 0, 0]),
        ("group_adv_norm=false", [0.6**0.5, -(0.6**-0.5), 0.6**0.5, 0.6**0.5]),
        ("ppo.adv_estimator=gae ppo.adv_norm=false", [1, -1, 1, 1]),
    ],
)
def test_advantages(settings, expected):
    config, expected = make_config(*settings.split()), np.repeat(expected, [1, 3, 2, 2])
    found, _ = advantages.estimate(outcomes(config, [(1, 1), (-1, 3)], [(1, 2), (1, 2)]), np.zeros(8), config)
    assert found == pytest.approx(expected, abs=1e-4) and np.array_equal(found == 0, expected == 0)


def test_rloo_leaves_each_response_out_of_its_own_baseline():
    assert advantages.rloo(np.array([1.0, 0, 5]), np.zeros(3, int)) == pytest.approx([1 - 2.5, 0 - 3, 5 - 0.5])


def test_a_kl_reward_is_added_to_a_groups_advantage_from_each_token_on():
    config = make_config("ppo.adv_norm=false", "ppo.discount=0.5")
    found, _ = advantages.estimate(outcomes(config, [(1, 3), (-1, 1)]), np.array([0.1, 0.2, 0.4, 0.8]), config)
    assert found == pytest.approx([1 + 0.1 + 0.1 + 0.1, 1 + 0.2 + 0.2, 1 + 0.4, -1 + 0.8])


def test_gae_with_a_critic_bootstraps_a_truncated_response():
    config = make_config("ppo.disable_value=false", "ppo.adv_norm=false", "ppo.discount=0.9", "ppo.gae_lambda=0.5")
    values = {"values": np.array([0.5, 0.2, 1.0]), "final_values": np.array([0, 2.0])}
    given = dataclasses.replace(outcomes(config, [(1, 2), (-1, 1)]), **values)
    found, returns = advantages.estimate(given, np.array([-0.1, 0, 0]), config)
    last = 1 - 0.2
    assert found == pytest.approx([-0.1 + 0.9 * 0.2 - 0.5 + 0.45 * last, last, -1 + 0.9 * 2 - 1])
    assert returns == pytest.approx(found + values["values"])


@pytest.mark.parametrize("seed", range(10))
def test_sums_ahead_equal_the_recursion(seed):
    rng = np.random.default_rng(seed)
    lengths, decay = rng.integers(1, 70, 5), rng.choice([0, 0.5, 0.99, 1])
    values, expected = rng.normal(size=lengths.sum()), []
    for part in np.split(values, lengths.cumsum()[:-1]):
        expected += [sum(decay**k * value for k, value in enumerate(part[t:])) for t in range(len(part))]
    assert advantages.sum_ahead(values, lengths, decay) == pytest.approx(expected)


def test_the_users_advantages_take_the_place_of_ours():
    config = make_config()
    given = outcomes(config, [(3, 1), (1, 2), (0, 1)])
    assert advantages.estimate(given, np.zeros(4), config, own_rules.beats_the_median)[0].tolist() == [1, 0, 0, -1]


def test_equal_rewards_give_exactly_zero_even_when_their_mean_rounds():
    rewards = np.array([0.1] * 3 + [0.7] * 7)
    assert not advantages.grpo(rewards, np.array([0] * 3 + [2] * 7), normalize=True).any()


def tokens(ratios, weight=1, advantage=1.0, entropy=0.0, ref=None):
    """One response."""
    old = torch.full((len(ratios),), -6.0)
    prox, each = old + math.log(weight), torch.ones(len(ratios))
    new = (prox + torch.tensor(ratios).log()).requires_grad_()
    return Tokens(new, entropy * each, old, prox, ref, advantage * each, each.long())


@pytest.mark.parametrize(
    ("ratio", "weight", "advantage", "expected"),
    [
        (1.1, 2, 1, -2.2),
        (1.5, 1, 1, -1.28),  # clipped above, and higher than below
        (0.5, 1, 1, -0.5),
        (0.5, 1, -1, 0.8),  # clipped below
        (2.0, 1, -1, 2.0),
        (9.0, 1, -2, 6.0),  # dual clip
        (1.0, 4.9, 1, -4.9),
        (1.0, 5.1, 1, 0.0),  # dropped, not clamped
    ],
)
def test_the_decoupled_loss(ratio, weight, advantage, expected):
    terms = ppo_loss(tokens([ratio], weight, advantage), PPOConfig(c_clip=3, eps_clip_higher=0.28))
    assert terms.loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("ratios", "loss", "slope"), [([0.55, 2.2], -1.1, -1.1), ([1, 2.25], -1.2, 0)])
def test_gspo_clips_the_geometric_mean_of_a_responses_ratios(ratios, loss, slope):
    given = tokens(ratios)
    losses = ppo_loss(given, PPOConfig(importance_sampling_level="sequence")).loss
    assert losses.tolist() == pytest.approx([loss] * 2)
    assert torch.autograd.grad(losses.sum(), given.new)[0].tolist() == pytest.approx([slope] * 2)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("kl", [0.5, -4]), ("abs", [0.5, 4]), ("mse", [0.125, 8]), ("low_var_kl", [math.exp(-0.5) + 0.5 - 1, 10])],
)
def test_kl_estimators(kind, expected):
    assert kl_estimate(torch.tensor([0.5, -4]), kind).tolist() == pytest.approx(expected)


def test_the_kl_term_and_the_entropy_bonus_are_outside_the_importance_weight():
    given = tokens([1.0], weight=math.e, entropy=3, ref=torch.tensor([-7.0]))
    terms = ppo_loss(given, PPOConfig(kl_loss_coef=0.1, kl_loss_type="mse", entropy_coeff=0.01))
    assert terms.loss.item() == pytest.approx(-math.e + 0.1 * 2**2 / 2 - 0.03)


@pytest.mark.parametrize(("each", "expected"), [(6.6, 1.005), (60, 1.01), (0, 0.99)])
def test_the_adaptive_weight_follows_the_kl_of_a_whole_response(each, expected):
    adaptive, fixed = KLWeight(0.1, is_adaptive=True), KLWeight(0.1, is_adaptive=False)
    for weight in (adaptive, fixed):
        weight.update(np.full(1500, each / 3), responses=500)
    assert (adaptive.value, fixed.value) == pytest.approx((0.1 * expected, 0.1))


def test_the_value_loss_takes_the_worse_of_the_clipped_and_the_plain_error():
    new, old, targets = torch.tensor([[1.0, 1.0, 0.1], [0, 0, 0], [2, -1, 1]])
    assert value_loss(new, old, targets, clip=0.2).tolist() == pytest.approx([1.8**2 / 2, 2**2 / 2, 0.9**2 / 2])


@pytest.mark.parametrize(("kind", "mean", "square"), [("ma", 4, 112 / 4), ("exp", 13 / 3, 36.5 / 1.5)])
def test_value_normalisation(kind, mean, square):
    scale = ValueScale(PPOConfig(value_norm_type=kind, value_norm_beta=0.5))
    assert scale.to_returns(np.array([2.0])) == [2]
    assert scale.absorb(np.array([0.0, 2] if kind == "ma" else [1.0, 1])) == pytest.approx(
        [-1, 1] if kind == "ma" else [0, 0]
    )
    later = np.array([6.0, 6] if kind == "exp" else [7 - 5**0.5, 7 + 5**0.5])
    deviation = math.sqrt(square - mean**2)
    assert scale.absorb(later) == pytest.approx((later - mean) / deviation)
    assert scale.to_returns(np.array([2.0])) == pytest.approx([mean + 2 * deviation])


def test_value_targets_have_a_least_deviation_and_a_limit():
    scale = ValueScale(PPOConfig(value_norm_type="ma"))
    assert scale.absorb(np.array([-0.01, 0.01])) == pytest.approx([-0.1, 0.1])
    assert scale.absorb(np.array([0.0] * 99 + [100])).max() == 5
    assert ValueScale(PPOConfig(value_norm=False)).absorb(np.array([7.0])) == [7]


@pytest.mark.parametrize("warmup", [{"warmup_steps_proportion": 0.4}, {"warmup_steps": 2}])
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("constant", [1, 2, 2, 2, 2, 2]),
        ("linear", [1, 2, 2, 1.75, 1.5, 1.25]),
        ("cosine", [1, 2, 2, 1.5 + 0.5**1.5, 1.5, 1.5 - 0.5**1.5]),
    ],
)
def test_schedules(kind, expected, warmup):
    config = OptimizerConfig(lr=2, lr_scheduler_type=kind, min_lr_ratio=0.5, **warmup)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(expected)


def test_the_loss_scale():
    scale = LossScale(OptimizerConfig(initial_loss_scale=8, min_loss_scale=4, loss_scale_window=2), is_fp16=True)
    values = [(scale.note_overflow() if event == "x" else scale.note_success(), scale.value)[1] for event in "x..xxx"]
    assert values == [8, 8, 16, 16, 8, 4] and not scale.note_overflow()
