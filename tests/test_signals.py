"""Stop signals: every entry point handles them, and a late one changes neither the exit status nor a requeue."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from runs import COIN, ROOT, tiny_run, wait_until

from arealite.runtime.signals import STOP, WARNING, Interrupted
from launcher import trials

ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node1"}
AS_BACKGROUND_JOB = ["sh", "-c", "trap '' INT; exec \"$@\"", "sh"]
AREALITE = [sys.executable, "-c", "import launcher.commands as c; exit(c.main())"]
SIGNAL_DURING_EXIT = """
import atexit, os, signal, sys

NUMBERS = (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGTERM)

class Sender:
    def __del__(self, kill=os.kill, pid=os.getpid(), numbers=NUMBERS):
        for number in numbers:
            kill(pid, number)

atexit.register(Sender)  # sends them from an exit handler
sender = Sender()  # sends them after the interpreter has removed its signal handlers
"""


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, start_new_session=True, **options)


@contextlib.contextmanager
def start_background_job(command, **options):
    """The process inherits SIGINT as ignored."""
    with psutil.Popen([*AS_BACKGROUND_JOB, *command], cwd=ROOT, stderr=subprocess.PIPE, text=True, **options) as job:
        try:
            yield job
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                job.kill()


def assert_stops_cleanly(job, number):
    job.send_signal(number)
    stderr = job.communicate(timeout=60)[1]  # also waits for the children that share the pipe
    assert (job.returncode, stderr) == (128 + number, f"Stopped by {number.name}.\n")


@pytest.mark.parametrize(
    "call",
    [
        "from launcher.cli import launch; sys.exit(launch(['--help']))",
        "from launcher.commands import main; sys.exit(main())",
        "from evaluation.cli import evaluate; sys.exit(evaluate(['--help']))",
    ],
    ids=["launcher", "arealite", "evaluation"],
)
def test_a_signal_during_the_exit_does_not_change_the_status(call):
    result = run_python(SIGNAL_DURING_EXIT + call, "--help")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_warning_during_the_report_does_not_fail_a_finished_run(tiny_model, tmp_path):
    code = (
        "import signal, sys, launcher.cli, launcher.run\n"
        "launcher.run._report = lambda job: signal.raise_signal(signal.SIGUSR1)\n"
        "sys.exit(launcher.cli.launch(sys.argv[1:]))"
    )
    result = run_python(code, *tiny_run(tiny_model, tmp_path, COIN, rows=4))
    assert result.returncode == 0 and "Finished 1 steps" in result.stdout, result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_the_server_stops_as_a_background_job_and_removes_its_temporary_directory(tiny_model, tmp_path, number):
    command, environment = [*AREALITE, "serve", tiny_model, "port=0"], os.environ | {"TMPDIR": str(tmp_path)}
    with start_background_job(command, stdout=subprocess.PIPE, env=environment) as server:
        assert server.stdout.readline().startswith("Serving") and any(tmp_path.glob("*/cores"))
        assert_stops_cleanly(server, number)
    assert not any(tmp_path.glob("*/cores"))


def test_grading_stops_as_a_background_job(tmp_path):
    rows = ({"response": rf"\boxed{{\sqrt{{{index}}} x}}", "answer": "2x"} for index in range(50_000))
    (path := tmp_path / "responses.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [sys.executable, "-m", "evaluation", f"responses={path}", f"out={tmp_path}", "reward.n_workers=1"]
    with start_background_job(command) as grader:
        # A reward process spends about 1 s of CPU time on its imports, and the rest on grading.
        wait_until(lambda: any(child.cpu_times().user > 3 for child in grader.children()), 120)
        assert_stops_cleanly(grader, signal.SIGINT)


@pytest.mark.parametrize("first", [WARNING, signal.SIGTERM])
@pytest.mark.parametrize("second", [WARNING, signal.SIGHUP])
def test_after_a_save_only_sigint_and_sigterm_interrupt(first, second):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # pytest may run under nohup
    STOP.install()
    with STOP.noted():
        signal.raise_signal(first)
    signal.raise_signal(second)
    assert STOP.received == first
    with pytest.raises(Interrupted):
        signal.raise_signal(signal.SIGTERM)


def write_scontrol(directory, commands):
    """Returns the variables of an allocation whose scontrol is a shell script."""
    (script := directory / "scontrol").write_text(f"#!/bin/sh\n{commands}\n")
    script.chmod(0o755)
    return ALLOCATION | {"PATH": f"{directory}{os.pathsep}{os.environ['PATH']}"}


def test_the_sigterm_that_answers_a_requeue_interrupts_neither_scontrol_nor_the_launcher(tmp_path):
    code = (
        "from arealite.runtime.signals import run_command\n"
        "from experiments.ppo_math import Config\n"
        "from launcher.sites.slurm_job import Allocation\n"
        "exit(run_command(Allocation(Config()).after_warning))"
    )
    result = run_python(code, env=os.environ | write_scontrol(tmp_path, "kill -TERM 0"))
    assert (result.returncode, result.stdout, result.stderr) == (0, "Requeueing job 7.\n", "")


@pytest.mark.parametrize(
    ("first_trial_trains", "second_trial_requeues", "requeue_count"),
    [(True, False, 1), (True, True, 1), (False, False, 0)],
)
def test_a_sweep_that_finished_a_trial_is_requeued_once(
    monkeypatch, first_trial_trains, second_trial_requeues, requeue_count
):
    requeues = []
    site = SimpleNamespace(after_warning=lambda: (STOP.ignore_signals(), requeues.append(1)), close=lambda: None)
    outcomes = [first_trial_trains]

    def run_trial(*_, on_finish):
        if outcomes:
            return on_finish() if outcomes.pop() else None
        if second_trial_requeues:
            site.after_warning()
        raise Interrupted(WARNING)

    monkeypatch.setattr(trials, "Allocation", lambda config: site)
    monkeypatch.setattr(trials, "opened", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(trials, "run", run_trial)
    with pytest.raises(Interrupted):
        trials._sweep([SimpleNamespace(mode="slurm", trial_name=name) for name in "ab"], {}, dry_run=False)
    assert len(requeues) == requeue_count
