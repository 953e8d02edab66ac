"""Processes and ports: what a launch leaves behind, however it ends."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest
from runs import COIN, LAUNCH, ROOT, TESTS, records, tiny_run, wait_until

ENDLESS = [f"reward.fn={TESTS / 'reward_functions.py'}:with_a_child", "exp_ctrl.total_train_steps=1000000"]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def listeners(processes):
    return {c.laddr for process in processes for c in process.net_connections() if c.status == psutil.CONN_LISTEN}


@pytest.fixture
def training(tiny_model, tmp_path):
    """A launcher that has trained a step, and all its descendants."""
    arguments = tiny_run(tiny_model, tmp_path, *ENDLESS)
    launcher = subprocess.Popen(
        [*LAUNCH, *arguments], cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    try:
        wait_until(lambda: (tmp_path / "ppo_math/t/metrics.jsonl").exists() or launcher.poll() is not None, 180)
        assert launcher.poll() is None, launcher.stderr.read()
        yield launcher, psutil.Process(launcher.pid).children(recursive=True)
    finally:
        launcher.kill()
        launcher.communicate()


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_process_or_port_outlives_the_launcher(training, stop, status):
    launcher, descendants = training
    ports = listeners(descendants)
    assert len(ports) >= 3 and {port.ip for port in ports} == {"127.0.0.1"}
    assert "sleep" in {process.name() for process in descendants}  # a great-grandchild, from the user's reward
    launcher.send_signal(stop)
    assert launcher.wait(30) == status
    wait_until(lambda: not any(map(is_alive, descendants)), 10)
    wait_until(lambda: not ports & {c.laddr for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN}, 10)
    assert "Traceback" not in launcher.stderr.read()


def test_a_death_is_named_with_the_end_of_its_log(training, tmp_path):
    (launcher, descendants), module, name = training, "training.rl", "trainer-0"
    with (tmp_path / f"ppo_math/t/logs/{name}.log").open("a") as log:
        log.write("last words \x1b[2J\n")
    next(process for process in descendants if module in " ".join(process.cmdline())).kill()
    assert launcher.wait(30) == 1
    message = launcher.stderr.read()
    assert f"{name} was killed by signal 9" in message and "last words \\x1b[2J" in message
    wait_until(lambda: not any(map(is_alive, descendants)), 10)


def test_two_runs_at_once_and_a_bar_on_a_terminal(tiny_model, tmp_path):
    command = [*LAUNCH, *tiny_run(tiny_model, tmp_path, COIN, "trial_name=null")]
    screen, terminal = os.openpty()
    with_bar = subprocess.Popen(
        command, cwd=ROOT, stdout=terminal, env={**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    )
    piped = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # how a terminal reports its end
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    lines = piped.communicate(timeout=300)[0]
    assert with_bar.wait(300) == piped.returncode == 0
    assert all(word in shown.decode() for word in ("━", "4/4", "accuracy", "tokens/s", "left"))
    assert "step 4/4  accuracy" in lines and "\x1b" not in lines
    assert [len(records(run / "metrics.jsonl")) for run in (tmp_path / "ppo_math").iterdir()] == [4, 4]
