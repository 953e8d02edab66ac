"""Whole runs of each kind of model, layout and experiment, through the launcher."""

import json
from collections import Counter
from statistics import fmean

import peft
import pytest
import tiny
import torch
import transformers
from runs import COIN, TESTS, check_trained_once_within_bound, finish, launch, records, tiny_run

thorough = pytest.mark.thorough
DIGITS = f"reward.fn={TESTS / 'reward_functions.py'}:digits"
LEARNING = [DIGITS, "exp_ctrl.total_train_steps=40", "group_size=8", "max_head_offpolicyness=1"]


def check_gaps(run, fewest=2):
    gaps = [row["logprob_gap"] for row in records(run / "metrics.jsonl") if row["logprob_gap"] is not None]
    assert len(gaps) >= fewest and max(gaps) < 1e-3


def check_reward_rises(run):
    rewards = [row["reward"] for row in records(run / "metrics.jsonl")]
    assert fmean(rewards[:3]) < 0.1 and fmean(rewards[-5:]) > 0.25, rewards


def check_merged(base, checkpoint):
    """Compares with PEFT's merge by weights, since a trained model can amplify their rounding in its logits."""
    merged = tiny.load_model(checkpoint / "merged")
    expected = peft.PeftModel.from_pretrained(tiny.load_model(base), checkpoint).merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    ids = torch.arange(20)[None]
    assert not torch.allclose(tiny.load_model(base)(ids).logits, merged(ids).logits, atol=0.1)


def check_critic(folder):
    critic, report = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and critic.score.weight.any()


def writes_digits(model):
    prompt = tiny.make_tokenizer().apply_chat_template(
        [{"role": "user", "content": "7 + 1?"}], add_generation_prompt=True, return_tensors="pt"
    )
    text = tiny.make_tokenizer().decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, -8:])
    return sum(map(str.isdigit, text)) >= 5


@thorough
def test_data_tensor_and_pipeline_parallelism_in_eight_ranks(tiny_model, tmp_path):
    settings = ["allocation_mode=embedded.d1+d2t2p2", "max_head_offpolicyness=0", "ppo.kl_loss_coef=0.1"]
    run = finish(tiny_run(tiny_model, tmp_path, COIN, *settings), tmp_path)
    check_trained_once_within_bound(run, 0, prompts=16, epochs=1)
    check_gaps(run, fewest=4)
    assert tiny.load_model(run / "checkpoints" / "step-4")


@thorough
def test_a_mixture_of_experts_on_two_by_two_ranks_feeds_sglang(sglang_python, tmp_path):
    model = tiny.make_model(tmp_path / "model", "qwen3_moe", tie_word_embeddings=False)
    settings = [f"actor.sglang.python={sglang_python}", "allocation_mode=sglang.d1+t2p2e2", "max_head_offpolicyness=1"]
    run = finish(tiny_run(model, tmp_path, COIN, *settings, "ppo.gen.max_new_tokens=100", rows=24), tmp_path)
    trained = check_trained_once_within_bound(run, 1, prompts=24, epochs=1)
    assert any(row["version_min"] < row["version_max"] for row in trained)
    assert tiny.load_model(run / "checkpoints/step-6")
    assert records(run / "metrics.jsonl")[0]["logprob_gap"] < 1e-3


@thorough
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", "allocation_mode=sglang.d1+t2p2"),
        ("mixtral", "allocation_mode=sglang.d1t2+d1 weight_sync.transport=broadcast"),
        ("gemma2", "allocation_mode=sglang.d1+d2 weight_sync.transport=delta"),
    ],
)
def test_more_trainers_that_feed_sglang(sglang_python, tmp_path, family, settings):
    # Gemma's published configs name their activation twice, and SGLang reads the older key.
    gemma = {"attn_logit_softcapping": None, "hidden_act": "gelu_pytorch_tanh"}
    shape = gemma if family == "gemma2" else {"tie_word_embeddings": family != "mixtral"}
    model = tiny.make_model(tmp_path / "model", family, hidden_size=64, **shape)
    settings = [f"actor.sglang.python={sglang_python}", "max_head_offpolicyness=0", *settings.split()]
    check_gaps(finish(tiny_run(model, tmp_path, COIN, *settings), tmp_path), fewest=4)


def test_reward_rises_with_a_critic_which_is_saved_and_can_be_used_again(tiny_model, tmp_path):
    settings = ["ppo.disable_value=false", "actor.optimizer.lr=1e-2", "critic.optimizer.lr=3e-3", "ppo.kl_ctl=1e-3"]
    run = finish(tiny_run(tiny_model, tmp_path, *LEARNING, *settings), tmp_path)
    check_reward_rises(run)
    critic = run / "checkpoints" / "step-40" / "critic"
    check_critic(critic)
    again = [f"critic.path={critic}", "critic.init_critic_from_actor=false", "trial_name=u", "--dry-run"]
    assert launch(tiny_run(tiny_model, tmp_path, *settings, *again)).returncode == 0


@pytest.mark.parametrize(
    "layout",
    [
        "embedded.d1+d1",
        pytest.param("sglang.d1+d1", marks=thorough),
        pytest.param("d1 actor.backend=fsdp weight_sync.transport=disk", marks=thorough),
    ],
)
def test_reward_rises_with_lora_and_only_the_adapter_travels(request, tmp_path, layout):
    # LoRA leaves the output layer frozen, and at the default hidden_size its small logits cap the reward near 0.3.
    # SGLang pads a narrower MLP on a CPU.
    tiny_model = tiny.make_model(tmp_path / "model", hidden_size=128, intermediate_size=64)
    settings = [*f"allocation_mode={layout}".split(), "actor.lora.rank=8", "actor.optimizer.lr=2e-2", "ppo.kl_ctl=1e-3"]
    if "sglang" in layout:
        settings.append(f"actor.sglang.python={request.getfixturevalue('sglang_python')}")
    run = finish(tiny_run(tiny_model, tmp_path, *LEARNING, *settings, "exp_ctrl.save_freq_steps=20"), tmp_path)
    check_reward_rises(run)
    check_gaps(run)
    early, last = (run / "checkpoints" / f"step-{step}" for step in (20, 40))
    assert not {"merged", "model.safetensors"} & {path.name for path in early.iterdir()}
    sent = records(run / "metrics.jsonl")[-1]["update_bytes"]
    assert 0.9 < sent / (last / "adapter_model.safetensors").stat().st_size <= 1
    check_merged(tiny_model, last)


@thorough
def test_reward_rises_on_fsdp_with_a_model_that_megatron_does_not_know(tmp_path):
    model = tiny.make_model(tmp_path / "model", "gpt2")
    settings = ["actor.optimizer.lr=1e-2", "allocation_mode=embedded.d1+d2", "actor.init_from_scratch=true"]
    (model / "model.safetensors").unlink()
    run = finish(tiny_run(model, tmp_path, *LEARNING, *settings), tmp_path)
    check_reward_rises(run)
    check_gaps(run)
    trained, report = transformers.AutoModelForCausalLM.from_pretrained(
        run / "checkpoints/step-40", output_loading_info=True
    )
    assert not any(report.values()) and writes_digits(trained)


@thorough
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_such_a_model_is_saved_with_its_adapter_and_its_critic(tmp_path, family):
    model = tiny.make_model(tmp_path / "model", family)
    settings = ["actor.lora.rank=4", "actor.optimizer.lr=2e-2", "ppo.disable_value=false", "critic.optimizer.lr=3e-3"]
    run = finish(tiny_run(model, tmp_path, COIN, *settings), tmp_path)
    check_gaps(run, fewest=1)
    check_merged(model, run / "checkpoints" / "step-4")
    check_critic(run / "checkpoints" / "step-4" / "critic")


def test_best_of_n_the_dataset_filter_and_the_users_own_rules(tiny_model, tmp_path):
    rules = [
        f"ppo.loss_fn={TESTS / 'own_rules.py'}:squared_drift",
        f"ppo.advantage_fn={TESTS / 'own_rules.py'}:beats_the_median",
    ]
    settings = ["generation_size=16", "dataset_filter_threshold=0.9", "dataset_max_filter_percentage=0.25"]
    settings += ["exp_ctrl.total_train_steps=7", "max_head_offpolicyness=0"]
    run = finish(tiny_run(tiny_model, tmp_path, COIN, *rules, *settings), tmp_path)
    assert Counter(row["epoch"] for row in records(run / "trained.jsonl")) == {1: 16, 2: 12}
    metrics = records(run / "metrics.jsonl")
    assert fmean(row["accuracy"] for row in metrics) < 0.7 < 0.9 < fmean(row["reward"] for row in metrics)
    assert len(json.loads((run / "manifest.json").read_text())["launches"][0]["loss_sha256"]) == 64


def sft_run(model, folder, name, *overrides):
    rows = [{"prompt": f"{index} + 1?", "answer": f"It is {index + 1}." * (1 + index % 3)} for index in range(22)]
    for file, some in (("train", rows), ("valid", rows[:5])):
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
    arguments = ["experiment=sft", f"model.path={model}", f"cluster.fileroot={folder}", f"trial_name={name}"]
    arguments += [f"dataset.{file}_path={folder / file}.jsonl" for file in ("train", "valid")]
    arguments += ["n_gpus_per_node=0", "model.bf16=false", "model.optimizer.lr=3e-3", "dataset.train_bs_n_seqs=8"]
    result = launch([*arguments, "exp_ctrl.total_train_epochs=2", "dataset.valid_bs_n_seqs=2", *overrides])
    assert result.returncode == 0, result.stderr
    return folder / "sft" / name, rows


def plain_loss(folder, rows):
    model, tokenizer, logprobs = tiny.load_model(folder), tiny.make_tokenizer(), []
    for row in rows:
        prompt = tokenizer(f"u:{row['prompt']}<|end|>a:").input_ids
        answer = tokenizer(f"{row['answer']}<|end|>", add_special_tokens=False).input_ids
        logprobs.append(tiny.plain_logprobs(model, prompt, answer))
    return -torch.cat(logprobs).mean().item()


@thorough
def test_sft_gives_transformers_losses_under_one_rank_and_under_eight(tiny_model, tmp_path):
    one, rows = sft_run(tiny_model, tmp_path, "one", "allocation_mode=d1", "exp_ctrl.eval_freq_epochs=1")
    eight, _ = sft_run(tiny_model, tmp_path, "eight", "allocation_mode=d2t2p2", "exp_ctrl.eval_freq_steps=3")
    metrics, trained = records(one / "metrics.jsonl"), records(one / "trained.jsonl")
    for key in ("loss", "valid_loss"):
        theirs = [row.get(key) for row in records(eight / "metrics.jsonl")]
        assert [row.get(key) for row in metrics] == pytest.approx(theirs, abs=1e-4)
    assert [row["step"] for row in metrics if "valid_loss" in row] == [3, 6]
    assert Counter((row["epoch"], row["query_id"]) for row in trained) == Counter(
        (e, q) for e in (1, 2) for q in range(22)
    )
    assert metrics[0]["loss"] == pytest.approx(
        plain_loss(tiny_model, [rows[row["query_id"]] for row in trained[:8]]), abs=1e-4
    )
    assert metrics[-1]["valid_loss"] == pytest.approx(plain_loss(eight / "checkpoints" / "step-6", rows[:5]), abs=1e-4)
    assert metrics[-1]["loss"] < metrics[0]["loss"] - 0.5


@thorough
def test_sft_without_training_leaves_the_model_as_it_was(tiny_model, tmp_path):
    run, rows = sft_run(
        tiny_model, tmp_path, "t", "no_training=true", "dataset.fill_to_max_length=true", "dataset.max_seqlen=64"
    )
    last = records(run / "metrics.jsonl")[-1]
    assert last["valid_loss"] == pytest.approx(plain_loss(tiny_model, rows[:5]), abs=1e-4) and last["response_len"] > 50


def test_null_ppo_counts_tokens_and_filters_the_dataset(tiny_model, tmp_path):
    arguments = ["experiment=null_ppo", f"model.path={tiny_model}", f"cluster.fileroot={tmp_path}", "trial_name=t"]
    result = launch([*arguments, "n_gpus_per_node=0", "dataset.train_bs_n_seqs=10", "exp_ctrl.total_train_steps=19"])
    assert result.returncode == 0, result.stderr
    run = tmp_path / "null_ppo" / "t"
    assert Counter(row["epoch"] for row in records(run / "trained.jsonl")) == {1: 100, 2: 90}
    assert all(row["prompt_tokens"] > 100 and abs(row["reward"]) < 2 for row in records(run / "metrics.jsonl"))
