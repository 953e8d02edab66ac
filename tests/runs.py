"""Launching real runs, as a user would, and reading what they wrote."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from arealite.config import load
from experiments import ppo_math

TESTS = Path(__file__).parent
ROOT = TESTS.parent
LAUNCH = [sys.executable, "-m", "launcher.local"]
COIN = f"reward.fn={TESTS / 'reward_functions.py'}:coin"
PACED = f"reward.fn={TESTS / 'reward_functions.py'}:paced_coin"


def write_rows(path, count):
    rows = [{"prompt": f"{index} + 1?", "answer": index + 1} for index in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tiny_run(model, folder, *overrides, rows=16):
    """Arguments for a quick fp32 run whose directory is `folder / "ppo_math" / "t"`."""
    return [
        "experiment=ppo_math",
        f"actor.path={model}",
        f"dataset.path={write_rows(folder / 'rows.jsonl', rows)}",
        f"cluster.fileroot={folder}",
        "trial_name=t",
        "n_gpus_per_node=0",
        "actor.bf16=false",
        "actor.optimizer.lr=3e-3",
        "dataset.train_bs_n_seqs=4",
        "group_size=4",
        "ppo.gen.max_new_tokens=8",
        "reward.n_workers=1",
        "recover_retries=0",
        *overrides,
    ]


def config_of(arguments):
    config = load.build(ppo_math.Config, [load.read_override(argument) for argument in arguments])
    ppo_math.check(config)
    return config


def _command(arguments, fault):
    """`fault` names a function of faulty_server.py to apply to the generation server."""
    return [*([sys.executable, str(TESTS / "faulty_server.py"), fault] if fault else LAUNCH), *arguments]


def launch(arguments, fault=None):
    return subprocess.run(_command(arguments, fault), cwd=ROOT, capture_output=True, text=True, timeout=900)


def finish(arguments, folder, fault=None):
    result = launch(arguments, fault)
    assert result.returncode == 0, result.stderr
    return folder / "ppo_math" / "t"


def in_cluster(kind, *command):
    script = ROOT / "scripts" / "in-cluster"
    environment = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    result = subprocess.run([script, kind, *command], cwd=ROOT, capture_output=True, text=True, env=environment)
    if result.returncode == 125 and not os.environ.get("REQUIRE_CLUSTERS"):
        pytest.skip(result.stderr)
    return result


def run_processes():
    """Those of any run, and its agents and guards. For use inside a cluster's namespace."""
    words = ("launcher.node", "arealite.runtime.role", "arealite.rewards.process", "kill -KILL 0")
    return [
        p for p in psutil.process_iter(["cmdline"]) if any(word in " ".join(p.info["cmdline"] or ()) for word in words)
    ]


def records(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_bytes().splitlines()]


def check_trained_once_within_bound(run, bound, prompts, epochs):
    trained = records(run / "trained.jsonl")
    assert all(row["step"] - 1 - bound <= row["version_min"] <= row["version_max"] < row["step"] for row in trained)
    expected = Counter((epoch + 1, index) for epoch in range(epochs) for index in range(prompts))
    assert Counter((row["epoch"], row["query_id"]) for row in trained) == expected
    return trained


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class LiveRun:
    """A run to interfere with. With PACED as its reward, it crawls until `end` is called."""

    def __init__(self, arguments, folder, fault=None):
        self.path, self._output = folder / "ppo_math" / "t", folder / "output"
        with self._output.open("w") as output:
            environment = {**os.environ, "HURRY": str(folder / "hurry")}
            self.launcher = subprocess.Popen(
                _command(arguments, fault), cwd=ROOT, stdout=output, stderr=output, env=environment
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.launcher.kill()
        self.launcher.wait()

    @property
    def output(self):
        return self._output.read_text()

    @property
    def steps(self):
        return self.output.count("\nstep ")

    @property
    def descendants(self):
        return psutil.Process(self.launcher.pid).children(recursive=True)

    def wait(self, condition, seconds=240):
        """`condition` is not evaluated again once it has held, since it may hold only briefly."""

        def check_condition():
            has_exited = self.launcher.poll() is not None
            is_met = condition()
            assert is_met or not has_exited, self.output
            return is_met

        wait_until(check_condition, seconds)

    def wait_for_steps(self, count):
        goal = self.steps + count
        self.wait(lambda: self.steps >= goal)

    def address(self, name, life=0):
        path = self.path / "scratch" / "live" / "addresses" / f"{name}.{life}"
        self.wait(path.exists)
        return path.read_text()

    def process(self, name):
        for child in psutil.Process(self.launcher.pid).children():
            with contextlib.suppress(psutil.Error):
                if child.environ().get("AREALITE_PROCESS") == name:
                    return child
        raise AssertionError(f"{name} is not running: {self.output}")

    def end(self, seconds=240):
        self._output.with_name("hurry").touch()
        return self.launcher.wait(seconds)
