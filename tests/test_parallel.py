"""Each kind of parallelism, on real Megatron and FSDP2 in as many processes as it takes, against transformers."""

import multiprocessing
import os
import sys
import warnings
from unittest import mock

import pytest
import tiny
import torch
from reference_ppo import compare_with_plain, join
from runs import TESTS

from arealite.config.allocation import parse_layout

# An odd vocabulary is padded to split. Only Qwen2 and Mixtral have a head of their own.
MODELS = {
    "llama": {"vocab_size": 271, "rope_parameters": tiny.LLAMA3_ROPE},
    "mistral": {},
    "qwen2": {"tie_word_embeddings": False, "vocab_size": 271},
    "qwen3": {},
    "qwen3_moe": {},
    "mixtral": {"tie_word_embeddings": False},
}
OTHERS = "ppo.disable_value=false ppo.value_norm=false ppo.kl_ctl=0.1 ppo.entropy_coeff=0.05"
WHOLE_RESPONSES = f"ppo.loss_fn={TESTS / 'own_rules.py'}:squared_drift"
LORA = "actor.lora.rank=3 ppo.kl_loss_coef=0.1 actor.gradient_checkpointing=true"
OFFLOAD = "actor.param_offload=true actor.grad_offload=true actor.optimizer.offload=true"
ONE_EACH = "ppo.ppo_n_minibatches=16 ppo.early_stop_imp_ratio=null"  # some ranks, or all, then have nothing to do


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tiny.make_model(tmp_path_factory.mktemp(name), name, **sizes) for name, sizes in MODELS.items()} | {
        "gpt2": tiny.make_model(tmp_path_factory.mktemp("gpt2"), "gpt2")
    }


def _rank(rank, size, store, cases):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", message="(?s).*Megatron Core", category=FutureWarning)  # an announced removal
    warnings.filterwarnings("error", message="(?is)(?!`torch).*deprecated", module="megatron|arealite")
    join(store, rank, size)
    for folder, settings, steps in cases:
        try:
            compare_with_plain(folder, *settings.split(), steps=steps)
        except Exception as error:
            raise AssertionError(f"{folder.name} with {settings}") from error


def run(layout, tmp_path, cases):
    """Ranks are forked from a process that has imported everything."""
    preloaded = ["test_parallel", "peft", "arealite.training.megatron.backend", "arealite.training.fsdp.backend"]
    multiprocessing.set_forkserver_preload(preloaded)
    size = parse_layout(layout).trainers
    cases = [(folder, f"allocation_mode={layout} {settings}", steps) for folder, settings, steps in cases]
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        torch.multiprocessing.start_processes(_rank, (size, tmp_path / "store", cases), size, start_method="forkserver")


@pytest.mark.parametrize(
    "layout", [*(pytest.param(one, marks=pytest.mark.thorough) for one in ("d2", "t2")), "p2", "c2", "d2t2p2"]
)
def test_every_family_with_each_kind_of_parallelism(folders, tmp_path, layout):
    cases = [(folders[family], "", 1) for family in MODELS]
    cases += [(folders["llama"], settings, 2) for settings in (OTHERS, LORA)]
    cases += [(folders["qwen3"], f"{WHOLE_RESPONSES} {OFFLOAD} actor_train.mb_spec.max_tokens_per_mb=60", 2)]
    if layout == "d2":
        plainest = "actor.megatron.ddp.use_distributed_optimizer=false actor.megatron.ddp.overlap_grad_reduce=false"
        cases += [
            (folders["qwen2"], settings, 1) for settings in (ONE_EACH, plainest, "actor.megatron.ddp.bucket_size=900")
        ]
    run(layout, tmp_path, cases)


@pytest.mark.parametrize("layout", ["d2e2", "t2e2", "d2t2p2e4"])
def test_expert_parallelism(folders, tmp_path, layout):
    cases = [(folders[family], "actor.gradient_checkpointing=true", 2) for family in ("qwen3_moe", "mixtral")]
    if layout == "d2e2":
        cases += [
            (folders["qwen3_moe"], settings, 1) for settings in (ONE_EACH, LORA, OTHERS, "actor_train.mb_spec.n_mbs=3")
        ]
    run(layout, tmp_path, cases)


@pytest.mark.thorough
def test_context_with_tensor_and_pipeline_parallelism(folders, tmp_path):
    run("t2p2c2", tmp_path, [(folders["llama"], settings, 2) for settings in (OTHERS, LORA, WHOLE_RESPONSES)])


def test_fsdp_on_two_ranks(folders, tmp_path):
    fsdp = "actor.backend=fsdp critic.backend=fsdp ref.backend=fsdp"
    cases = [(folders[family], f"{fsdp} actor_train.mb_spec.max_tokens_per_mb=60", 1) for family in folders]
    cases += [(folders[family], f"{fsdp} {settings}", 2) for family in ("llama", "gpt2") for settings in (OTHERS, LORA)]
    run("d2", tmp_path, [*cases, (folders["gpt2"], f"{ONE_EACH} {OFFLOAD}", 1)])
