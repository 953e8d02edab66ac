"""Runs through real SGLang servers, and what is checked before one starts."""

import contextlib
import dataclasses
import os
import signal
import stat
import types
from pathlib import Path

import psutil
import pytest
import tiny
from runs import COIN, PACED, LiveRun, check_trained_once_within_bound, config_of, finish, launch, records, tiny_run
from servers import KEY

from arealite.config.options import walk
from arealite.config.sglang import SGLangConfig, SGLangFlags
from arealite.errors import InputError
from arealite.generation.sglang.flags import command_line, user_flags
from arealite.generation.sglang.install import check_install
from arealite.runtime.identity import import_path
from experiments.ppo_math import ROLES
from launcher.launch import prepared
from launcher.supervisor import Supervisor
from launcher.watch import Watch

thorough = pytest.mark.thorough


def model_in(folder, tied):
    """SGLang's Qwen2 takes the head size from the width."""
    return tiny.make_model(folder / "model", "qwen3" if tied else "qwen2", tie_word_embeddings=tied, hidden_size=64)


def check_gaps(run):
    gaps = [row["logprob_gap"] for row in records(run / "metrics.jsonl")]
    assert any(gap is not None for gap in gaps[1:]), "no update was put to the test"
    assert max(gap for gap in gaps if gap is not None) < 1e-3


@pytest.mark.parametrize(
    ("transport", "tied"),
    [
        ("broadcast", True),
        pytest.param("broadcast", False, marks=thorough),
        *(pytest.param(way, tied, marks=thorough) for way in ("memory", "disk", "delta") for tied in (True, False)),
    ],
)
def test_training_through_two_servers(sglang_python, tmp_path, transport, tied):
    settings = [f"actor.sglang.python={sglang_python}", "allocation_mode=sglang.d2+d1", "max_head_offpolicyness=1"]
    settings += [f"weight_sync.transport={transport}", "ppo.gen.temperature=0.8", "ppo.gen.max_new_tokens=48"]
    run = finish(tiny_run(model_in(tmp_path, tied), tmp_path, COIN, *settings, rows=64), tmp_path)
    trained = check_trained_once_within_bound(run, 1, prompts=64, epochs=1)
    assert any(row["version_min"] < row["version_max"] for row in trained)
    check_gaps(run)
    metrics = records(run / "metrics.jsonl")
    assert all(row["grad_norm"] > 0 for row in metrics) and not any(row["reissued_groups"] for row in metrics)


def sglang_of(run, name):
    """SGLang's front end and its scheduler."""
    (front,) = run.process(name).children()
    return front, next(child for child in front.children() if "scheduler" in " ".join(child.cmdline()))


@pytest.mark.parametrize("transport", ["memory", "broadcast"])
@thorough
def test_a_run_survives_a_killed_server_a_stopped_one_and_a_killed_worker(sglang_python, tmp_path, transport):
    settings = [f"actor.sglang.python={sglang_python}", "allocation_mode=sglang.d2+d1", "health.timeout=6"]
    settings += [f"weight_sync.transport={transport}", "ppo.gen.max_new_tokens=24"]
    with LiveRun(tiny_run(model_in(tmp_path, False), tmp_path, PACED, *settings, rows=320), tmp_path) as run:
        run.wait_for_steps(3)
        key, processes = run.process("server-0").environ()["AREALITE_KEY"], run.descendants
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        litter = {m.path for process in processes for m in process.memory_maps() if m.path.startswith("/dev/shm/sgl")}
        assert not any(key in word for process in processes for word in process.cmdline())

        sglang_of(run, "server-0")[0].kill()
        run.wait_for_steps(2)
        run.process("rollout-0").kill()
        for process in sglang_of(run, "server-1"):
            process.send_signal(signal.SIGSTOP)
        run.wait(lambda: run.output.count("Restarting it.") == 3)
        run.wait_for_steps(1)
        assert run.end() == 0, run.output
    check_trained_once_within_bound(run.path, 2, prompts=320, epochs=1)
    check_gaps(run.path)
    assert litter and not any(Path(path).exists() for path in litter)
    assert not any(key in path.read_text("latin-1") for path in run.path.rglob("*") if path.is_file())


@thorough
def test_a_stopped_scheduler_behind_a_living_front_end_is_noticed(sglang_python, tiny_model, tmp_path):
    settings = [f"actor.sglang.python={sglang_python}", "health.stall_timeout=8", "flush_request_timeout=8"]
    with LiveRun(tiny_run(tiny_model, tmp_path, PACED, *settings, rows=64), tmp_path) as run:
        run.wait_for_steps(2)
        sglang_of(run, "server-0")[1].suspend()
        assert run.end() == 0, run.output
    check_trained_once_within_bound(run.path, 2, prompts=64, epochs=1)
    assert run.output.count("Restarting it.") == 1


@thorough
def test_a_colocated_layout(sglang_python, tiny_model, tmp_path):
    settings = [f"actor.sglang.python={sglang_python}", "allocation_mode=d1", "actor.sglang.hybrid_train=true"]
    run = finish(tiny_run(tiny_model, tmp_path, COIN, *settings), tmp_path)
    check_trained_once_within_bound(run, 0, prompts=16, epochs=1)
    check_gaps(run)


@thorough
def test_a_tensor_parallel_server_that_spans_two_nodes(sglang_python, tmp_path, monkeypatch):
    """The nodes are three addresses of this machine."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    settings = [f"actor.sglang.python={sglang_python}", "allocation_mode=sglang.d1t2+d1", "n_nodes=3"]
    config = config_of(tiny_run(model_in(tmp_path, False), tmp_path, COIN, *settings, "max_head_offpolicyness=0"))
    hosts = ["127.0.1.11", "127.0.1.12", "127.0.1.13"]
    with prepared(config, ROLES) as (job, plan), contextlib.ExitStack() as stack:
        watch, nodes = Watch(job, plan), [stack.enter_context(Supervisor(job.directory, KEY, host)) for host in hosts]
        for process in plan:
            nodes[process.node].start([process])
        assert (
            watch.follow(types.SimpleNamespace(tend=lambda: [node.tend() for node in nodes])) == 4
            and job.fitted.transport == "broadcast"
        )
        assert hosts[0] in (job.directory.addresses / "server-0").read_text()
        assert hosts[2] in (job.directory.addresses / "trainer-0").read_text()
    check_gaps(job.directory.root)


def test_areals_names_are_translated():
    config = SGLangConfig(
        disable_cuda_graph=True,
        cuda_graph_bs=[1, 2],
        enable_dp_attention=True,
        enable_ep_moe=True,
        enable_nan_detection=True,
        chunked_prefill_size=-1,
        extra_args={"page-size": 16, "enable_x": True, "enable_y": False, "loader_config": {"a": True}},
    )
    assert " ".join(command_line(user_flags(config, 4))) == (
        "--chunked-prefill-size=-1 --log-level=warning --disable-decode-cuda-graph --disable-prefill-cuda-graph "
        '--cuda-graph-bs-decode 1 2 --attn-dp-size=4 --ep-size=4 --page-size=16 --enable-x --loader-config={"a": true}'
    )


def test_sglangs_own_parser_takes_every_option_and_names_the_first_bad_flag(sglang_python):
    texts = {"schedule_policy": "lpm", "kv_cache_dtype": "auto", "attention_backend": "triton"}
    texts |= {"sampling_backend": "pytorch", "log_level": "info", "log_level_http": "info"}
    samples = {bool: True, int: 2, float: 0.5, list: [1, 2]}
    values = {option.key: texts.get(option.key) or samples[option.type] for option in walk(SGLangFlags)}
    config = SGLangConfig(**values, python=sglang_python, extra_args={"page_size": 1, "pagesize": 1})
    assert len(user_flags(config, 1)) == len(dataclasses.fields(SGLangFlags)) + 2
    with pytest.raises(InputError, match=r"actor\.sglang\.extra_args\.pagesize=1: SGLang has no such flag"):
        check_install(config, True, [sglang_python])


def test_sglangs_interpreter_is_checked_without_the_launchers_import_path(sglang_python):
    """A Slurm job and an evaluation start the launcher with its own sys.path in PYTHONPATH."""
    os.environ.update(import_path())
    config = SGLangConfig(python=sglang_python, extra_args={"page_size": 1})
    assert check_install(config, True, [sglang_python]).startswith("1.0.")


@pytest.mark.parametrize(("version", "words"), [("0.5.20", "SGLang 0.5.20, which is not supported"), ("", "no SGLang")])
def test_an_interpreter_without_a_supported_sglang_is_named(tiny_model, tmp_path, version, words):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho {version}\n")
    python.chmod(stat.S_IRWXU)
    result = launch(tiny_run(tiny_model, tmp_path, f"actor.sglang.python={python}"))
    assert result.returncode == 2 and f"actor.sglang.python={python} has {words}" in result.stderr
    assert not (tmp_path / "ppo_math").exists()
