"""The trainer in one process, on real Megatron and FSDP2, against plain transformers."""

import copy
import subprocess
import sys

import pytest
import tiny
import torch
from reference_ppo import Plain, Trainer, assert_same, compare_with_plain, make_config, make_groups
from runs import ROOT, TESTS
from torch.utils._python_dispatch import TorchDispatchMode

from arealite.errors import RunError
from arealite.kernels.attention import SpanAttention
from arealite.messages import Completion, Grade, Response, Take
from arealite.training import head
from arealite.training.batch import check_groups, make_batch
from arealite.training.link import Delivery
from arealite.training.metrics import rollout_metrics

RULES = TESTS / "own_rules.py"
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
BACKENDS = ["megatron", "fsdp"]


@pytest.fixture(scope="module")
def groups(tiny_model):
    return make_groups(tiny.load_model(tiny_model))


def our_step(folder, groups, *overrides, dtype=None):
    trainer = Trainer(folder, make_config(*overrides), dtype)
    return trainer, trainer.step(groups)


@pytest.mark.parametrize("split", ["n_mbs=1", "n_mbs=2", "n_mbs=16", "max_tokens_per_mb=48"])
def test_the_split_into_micro_batches_changes_nothing(tiny_model, split):
    metrics = compare_with_plain(tiny_model, f"actor_train.mb_spec.{split}")
    assert metrics["imp_weight_capped_share"] > 0 and metrics["clipped_share"] == 0


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": False, "rope_parameters": tiny.LLAMA3_ROPE}),
        (
            "llama",
            {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
        ),
        ("mistral", {}),
        ("qwen2", {"tie_word_embeddings": False, "rope_parameters": YARN}),
        ("qwen3", {"num_key_value_heads": 1}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("mixtral", {}),
    ],
)
def test_each_family(tmp_path, family, changes):
    folder = tiny.make_model(tmp_path, family, **changes)
    compare_with_plain(folder, "actor.backend=megatron", "ppo.gen.temperature=0.6")


@pytest.mark.parametrize(("family", "changes"), tiny.FOREIGN.items())
def test_any_other_model_goes_to_fsdp(tmp_path, family, changes):
    folder = tiny.make_model(tmp_path, family, **changes)
    settings = ["ppo.gen.temperature=0.6", "ppo.entropy_coeff=0.05", "actor.gradient_checkpointing=true"]
    compare_with_plain(folder, *settings, "actor_train.mb_spec.n_mbs=3")
    compare_with_plain(folder, "actor.lora.rank=2", steps=2)


@pytest.mark.parametrize(
    "settings",
    [
        "ppo.use_decoupled_loss=false ppo.c_clip=1.5",
        "ppo.use_decoupled_loss=false ppo.recompute_logprob=true ppo.ppo_n_minibatches=2",
        "ppo.ppo_n_minibatches=3 ppo.eps_clip=0.05 ppo.c_clip=1.1 actor_inf.mb_spec.n_mbs=3",
        "ppo.ppo_n_minibatches=16 ppo.behav_imp_weight_cap=null",
        "ppo.actor_sample_reuse=3 ppo.eps_clip=0.05 ppo.eps_clip_higher=0.1",
        "ppo.actor_sample_reuse=2 ppo.ppo_n_minibatches=2 ppo.loss_agg=constant",
        "ppo.ppo_n_minibatches=3 ppo.importance_sampling_level=sequence ppo.eps_clip=0.02 ppo.use_decoupled_loss=false",
    ],
)
def test_clips_minibatches_and_passes(tiny_model, settings):
    assert compare_with_plain(tiny_model, *settings.split())["clipped_share"] > 0


@pytest.mark.parametrize(
    "settings",
    [
        "ppo.entropy_coeff=0.3 ppo.gen.temperature=0.7",
        "ppo.kl_ctl=0.2 ppo.discount=0.9",
        "ppo.kl_ctl=0.2 ppo.use_decoupled_loss=false ppo.recompute_logprob=true ppo.ppo_n_minibatches=2",
        "ppo.kl_loss_coef=0.5 ref_ema_eta=0.3 ref.param_offload=true",
        "ppo.kl_loss_coef=0.5 ref_ema_eta=0.3 actor.backend=fsdp ref.backend=fsdp",
        "ppo.disable_value=false ppo.value_norm=false ppo.discount=0.95 ppo.gae_lambda=0.8 ppo.kl_ctl=0.1",
        "ppo.disable_value=false ppo.value_norm=false ppo.critic_sample_reuse=3 ppo.value_eps_clip=0.05",
        "ppo.disable_value=false ppo.value_norm=false critic.backend=fsdp",
        "ppo.importance_sampling_level=sequence ppo.use_decoupled_loss=false ppo.recompute_logprob=true",
        f"ppo.loss_fn={RULES}:squared_drift actor_train.mb_spec.n_mbs=3",
        "actor.lora.rank=4 actor.lora.alpha=5 ppo.kl_ctl=0.2",
    ],
)
def test_the_other_models_and_terms_over_three_steps(tiny_model, monkeypatch, settings):
    monkeypatch.setattr(head, "logit_rows", lambda *_: 7)  # so that responses span chunks
    compare_with_plain(tiny_model, *settings.split(), steps=3)


def test_a_reference_model_of_another_family(tiny_model, tmp_path):
    metrics = compare_with_plain(tiny_model, f"ref.path={tiny.make_model(tmp_path, 'gpt2')}", "ppo.kl_ctl=0.1")
    assert metrics["kl_ctl"] == 0.1 and metrics["skipped_share"] == 0


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", ["beta1=0.5 beta2=0.6", "weight_decay=0.7 eps=0.02 gradient_clipping=0.05"])
def test_every_optimizer_option_takes_effect(tiny_model, backend, options):
    """The betas go apart, since a large eps beside a clipped gradient would hide beta2."""
    settings = [f"actor.backend={backend}", "ppo.ppo_n_minibatches=2"]
    compare_with_plain(tiny_model, *settings, *(f"actor.optimizer.{option}" for option in options.split()))


@pytest.mark.parametrize("backend", BACKENDS)
def test_recomputing_activations(tiny_model, groups, monkeypatch, backend):
    attend, calls = SpanAttention.attend, []
    monkeypatch.setattr(SpanAttention, "attend", lambda *arguments: calls.append(1) or attend(*arguments))
    our_step(tiny_model, groups, f"actor.backend={backend}", "actor.gradient_checkpointing=true")
    assert len(calls) == 2 * 2  # each layer twice


@pytest.mark.parametrize("backend", BACKENDS)
def test_offloaded_tensors_are_gone_between_steps_and_change_nothing(tiny_model, groups, backend):
    settings = [f"actor.backend={backend}", "actor.bf16=true"]
    offloads = ["actor.param_offload=true", "actor.grad_offload=true", "actor.optimizer.offload=true"]
    (resident, _), (offloaded, _) = (
        our_step(tiny_model, groups, *settings),
        our_step(tiny_model, groups, *settings, *offloads),
    )
    for trainer in (resident, offloaded):
        trainer.step(groups, 2)
        tensors = [
            *trainer.actor.local_weights(),
            *trainer.actor._gradient_buffers(),
            *trainer.actor._optimizer_state(),
        ]
        assert {tensor.untyped_storage().nbytes() > 0 for tensor in tensors} == {trainer is resident}
    assert_same(offloaded.weights(), resident.weights(), tolerance=1e-9)


@pytest.mark.parametrize(
    "settings",
    ["actor.backend=megatron", "actor.backend=fsdp", "actor.backend=fsdp actor.lora.rank=2", "actor.lora.rank=2"],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.01)])
def test_half_precision_keeps_fp32_masters(tiny_model, groups, settings, dtype, tolerance):
    trainer, metrics = our_step(tiny_model, groups, "ppo.behav_imp_weight_cap=null", *settings.split(), dtype=dtype)
    plain = Plain(tiny_model, trainer.config)
    assert metrics["grad_norm"] == pytest.approx(plain.step(groups)["grad_norm"], rel=tolerance)
    assert_same(trainer.gradients["actor"], plain.gradients["actor"], tolerance)
    assert {p.dtype for group in trainer.actor.optimizer.param_groups for p in group["params"]} == {torch.float32}
    assert dtype == "bfloat16" or 1 < metrics["loss_scale"] < 2**24  # the first tries overflowed, and were redone


@pytest.mark.parametrize(("grade", "truncated"), [(Grade(1.0), True), (Grade(None, "failed"), False)])
def test_a_masked_or_unscored_response_changes_nothing(tiny_model, groups, grade, truncated):
    more = copy.deepcopy(groups)
    more[0].responses.append(Response(Completion([5] * 40, [-1.0] * 40, [0] * 40, truncated), "", grade))
    settings = ["mask_too_long=true", "ppo.disable_value=false"]
    with_it, without = (our_step(tiny_model, some, *settings)[0].gradients for some in (more, groups))
    for key in ("actor", "critic"):
        assert_same(with_it[key], without[key], tolerance=1e-6)


def test_a_failed_reward_is_counted(groups):
    groups = copy.deepcopy(groups[:1])
    groups[0].responses[1].grade = Grade(None, "failed")
    metrics = rollout_metrics(Delivery(groups, Take([], 0, 0)), make_batch(groups, make_config(), None, 40), 1)
    assert metrics["reward_errors"] == 1 and metrics["accuracy"] == pytest.approx(2 / 3)


class LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.entries = max(self.entries, result.numel())
        return result


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_makes_no_tensor_as_large_as_its_logits(tmp_path, groups, monkeypatch, backend):
    """Its responses alone have the logits of some 150 rows. The embedding is as large as those of 32."""
    monkeypatch.setattr(head, "logit_rows", lambda *_: 16)
    folder = tiny.make_model(tmp_path, vocab_size=8192)
    trainer = Trainer(folder, make_config(f"actor.backend={backend}", "ppo.kl_ctl=0.1"))
    with LargestTensor() as largest:
        trainer.step(groups)
    assert 32 <= largest.entries / 8192 < 48


def test_equal_rewards_skip_the_passes(tiny_model, groups):
    assert our_step(tiny_model, groups)[1]["skipped_share"] == 0.25
    trainer, metrics = our_step(tiny_model, groups[1:2])
    assert metrics["entropy"] is None and not any(gradient.any() for gradient in trainer.gradients["actor"].values())


@pytest.mark.parametrize("settings", ["mask_too_long=true", "no_training=true"])
def test_a_step_with_every_response_masked_or_with_no_training_makes_no_update(tiny_model, groups, settings):
    groups = copy.deepcopy(groups)
    for response in (response for group in groups for response in group.responses):
        response.completion.truncated = True
    trainer, metrics = our_step(tiny_model, groups, settings)
    assert metrics["loss"] is None and not trainer.gradients


def test_an_early_stop_leaves_the_weights_and_the_optimizer_alone(tiny_model, groups):
    trainer, metrics = our_step(tiny_model, groups, "ppo.use_decoupled_loss=false", "ppo.early_stop_imp_ratio=1.2")
    assert metrics["early_stopped_share"] == 1 and metrics["grad_norm"] is None
    assert_same(trainer.weights(), Plain(tiny_model, trainer.config).tensors(), tolerance=1e-9)
    assert not list(trainer.actor._optimizer_state())


def test_entropy_and_gap_are_the_plain_ones(tiny_model, groups):
    plain = Plain(tiny_model, make_config())
    items = [plain._item(groups[0], response) for response in groups[0].responses]
    logprobs, entropy = map(torch.cat, zip(*(plain._logprobs(plain.ref, item) for item in items), strict=True))
    metrics = our_step(tiny_model, groups[:1])[1]
    assert metrics["entropy"] == pytest.approx(entropy.mean().item(), rel=1e-5)
    gaps = (logprobs - torch.cat([item.old for item in items])).abs()
    assert metrics["logprob_gap"] == pytest.approx(gaps.mean().item(), rel=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gradient_that_is_not_finite_stops_the_run_before_it_reaches_the_weights(tiny_model, groups, backend):
    groups, trainer = (
        copy.deepcopy(groups),
        Trainer(tiny_model, make_config("ppo.behav_imp_weight_cap=null", f"actor.backend={backend}")),
    )
    groups[0].responses[0].completion.logprobs[0] = -1e6
    with pytest.raises(RunError, match="not finite"):
        trainer.step(groups)
    assert all(weight.isfinite().all() for weight in trainer.weights().values())


@pytest.mark.parametrize("setting", [f"ppo.loss_fn={RULES}:one_number", f"ppo.advantage_fn={RULES}:not_a_number"])
def test_a_rule_of_the_users_that_returns_the_wrong_thing_is_named(tiny_model, groups, setting):
    with pytest.raises(RunError, match=f"{setting.partition('=')[0]} must return"):
        our_step(tiny_model, groups, setting)


def test_the_trainer_itself_refuses_a_stale_group_missing_routes_and_a_dead_verifier(groups):
    config = make_config("check_verifier_status=true")
    check_groups(groups, 3, config, 2, needs_routes=False)
    with pytest.raises(RunError, match="max_head_offpolicyness=2"):
        check_groups(groups, 4, config, 2, needs_routes=False)
    with pytest.raises(RunError, match="router_replay=strict"):
        check_groups(groups, 3, config, 2, needs_routes=True)
    wrong = copy.deepcopy(groups[:1])
    wrong[0].responses = wrong[0].responses[1:3]
    with pytest.raises(RunError, match="check_verifier_status"):
        check_groups(wrong, 3, config, 2, needs_routes=False)


def test_running_megatron_on_a_cpu_leaves_the_meta_device_alone(tiny_model, groups):
    our_step(tiny_model, groups)
    with torch.device("meta"):
        assert torch.zeros(1).is_meta and torch.tensor([1.0]).is_meta


def test_megatron_loads_beside_sglangs_kernel_libraries(tmp_path):
    for name in ("deep_ep", "flash_mla", "flashinfer", "tilelang"):
        (tmp_path / f"{name}.py").write_text("raise OSError('libcuda.so.1: cannot open shared object file')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import arealite.training.megatron.backend"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "deprecated" not in result.stderr.lower()
