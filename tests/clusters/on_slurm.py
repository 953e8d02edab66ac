"""Run by `scripts/in-cluster slurm pytest tests/clusters/on_slurm.py`."""

import os
import re
import subprocess
import sys
import time

import pytest
from runs import COIN, PACED, ROOT, check_trained_once_within_bound, records, run_processes, tiny_run, wait_until

SLURM = [sys.executable, "-m", "launcher.slurm"]
thorough = pytest.mark.thorough


def call(*command, **options):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **options)


def submit(arguments):
    result = call(*SLURM, *arguments)
    assert result.returncode == 0, result.stderr
    job = re.search(r"Submitted job (\d+)", result.stdout)[1]
    assert f"squeue -j {job}" in result.stdout and f"scancel {job}" in result.stdout
    return job


def queue():
    return call("squeue", "-h", "-o", "%T", check=True).stdout.split()


def start_requeued_job(job, *settings):
    """Skips the two minutes for which Slurm holds a requeued job.

    slurmd revokes the job's credential on a requeue, and compares times in whole seconds. It fails a job that starts
    again within that second with "Job credential revoked", so the job is released in a later one.
    """
    assert queue() == ["PENDING"]
    time.sleep(1.1)
    call("scontrol", "update", f"JobId={job}", "StartTime=now", *settings, check=True)


def test_a_job_spans_both_nodes_is_requeued_on_its_warning_and_leaves_nothing_when_cancelled(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("HURRY", str(hurry := tmp_path / "hurry"))
    (folder := tmp_path / 'it\'s "$(touch x)" 100%j #1').mkdir()
    settings = [PACED, "n_nodes=2", "slurm.time=30", 'slurm.extra_args.comment=a "b" `c` #d\\']
    arguments, run = tiny_run(tiny_model, folder, *settings, rows=120), folder / "ppo_math" / "t"
    job, log = submit(arguments), run / "logs" / "slurm.log"

    def wait_for_steps(count):
        goal = count + (log.read_text().count("\nstep ") if log.exists() else 0)
        wait_until(lambda: not queue() or (log.exists() and log.read_text().count("\nstep ") >= goal), 240)
        assert queue(), log.read_text()

    wait_for_steps(2)
    assert 'Comment=a "b" `c` #d\\' in call("scontrol", "show", "job", job).stdout
    nodes = {p.environ().get("AREALITE_PROCESS"): p.environ()["SLURMD_NODENAME"] for p in run_processes()}
    assert (nodes["server-0"], nodes["trainer-0"]) == ("node1", "node2")
    assert "127.0.1.12" in (run / "scratch/live/addresses/trainer-0").read_text()

    call("scancel", "--batch", "--signal=USR1", job, check=True)
    wait_until(lambda: queue() in (["PENDING"], []), 120)
    assert "Stopped by SIGUSR1" in log.read_text() and "Traceback" not in log.read_text(), log.read_text()
    start_requeued_job(job)
    wait_for_steps(2)
    assert "Requeueing job" in log.read_text() and "Resuming after step" in log.read_text()

    call("scancel", job, check=True)
    wait_until(lambda: not queue() and not run_processes(), 30)

    hurry.touch()
    submit(arguments)
    wait_until(lambda: not queue(), 240)
    assert [row["step"] for row in records(run / "metrics.jsonl")] == list(range(1, 31)), log.read_text()
    check_trained_once_within_bound(run, 2, prompts=120, epochs=1)
    assert any(run.glob("superseded/*/metrics.jsonl")) and not (ROOT / "x").exists()


@thorough
def test_a_requeued_job_finishes_by_itself(tiny_model, tmp_path, monkeypatch):
    """The signal is Slurm's own, before the time limit."""
    monkeypatch.setenv("HURRY", str(hurry := tmp_path / "hurry"))
    arguments = tiny_run(tiny_model, tmp_path, PACED, "n_nodes=2", "slurm.time=3", "slurm.warning_seconds=70", rows=800)
    job, run = submit(arguments), tmp_path / "ppo_math" / "t"
    wait_until(lambda: queue() == ["RUNNING"], 30)
    wait_until(lambda: queue() in (["PENDING"], []), 200)
    hurry.touch()
    start_requeued_job(job, "TimeLimit=30")
    wait_until(lambda: not queue(), 300)
    assert [row["step"] for row in records(run / "metrics.jsonl")] == list(range(1, 201))
    check_trained_once_within_bound(run, 2, prompts=800, epochs=1)


def test_a_dry_run_prints_the_script_and_asks_slurm(tiny_model, tmp_path):
    settings = [
        COIN,
        "n_gpus_per_node=2",
        "cluster.gpu_type=fake",
        "exclude=node2",
        "seed=[1,2]",
        "slurm.array_limit=1",
    ]
    result = call(*SLURM, *tiny_run(tiny_model, tmp_path, *settings), "--dry-run")
    for line in ('--gres="gpu:fake:2"', '--array="0-1%1"', '--exclude="node2"', "to start at"):
        assert line in result.stdout, result.stderr
    assert not queue() and not (tmp_path / "ppo_math").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("partition=none", "partition=none: the cluster has debug"),
        ("n_nodes=3", "n_nodes=3: 2 nodes"),
        pytest.param("cpus_per_model_worker=99", "sbatch refused", marks=thorough),
    ],
)
def test_what_the_cluster_does_not_have_is_refused(tiny_model, tmp_path, setting, message):
    result = call(*SLURM, *tiny_run(tiny_model, tmp_path, setting))
    assert result.returncode == 2 and message in result.stderr and not queue()


@thorough
def test_a_sweep_is_an_array(tiny_model, tmp_path):
    job = submit(tiny_run(tiny_model, tmp_path, COIN, "actor.optimizer.lr=[1e-3,1e-2]"))
    wait_until(lambda: not queue(), 240)
    for number, lr in enumerate(("1e-3", "1e-2")):
        assert records(tmp_path / f"ppo_math/t-lr={lr}/metrics.jsonl")[-1]["lr"] == float(lr)
        assert "Finished 4 steps" in (tmp_path / f"ppo_math/slurm-{job}_{number}.log").read_text()


@thorough
def test_inside_an_allocation_and_in_containers(tiny_model, tmp_path, monkeypatch):
    """The container runtime is a stand-in, which notes its arguments and runs the command."""
    runtime = tmp_path / "apptainer"
    runtime.write_text(
        f'#!/bin/bash\necho "$@" >>{tmp_path}/calls\nwhile [ "$1" != -- ]; do shift; done\nexec "${{@:3}}"\n'
    )
    runtime.chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]]))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # as if it were installed in the image
    settings = [COIN, "n_nodes=2", "image_name=train.sif", "cluster.cpu_image=cpu.sif", "cluster.mount=/data:/data"]
    result = call("salloc", "-N2", *SLURM, *tiny_run(tiny_model, tmp_path, *settings))
    assert result.returncode == 0 and "Finished 4 steps" in result.stdout, result.stderr
    calls = (tmp_path / "calls").read_text()
    assert all(word in calls for word in ("train.sif python3", "cpu.sif python3", ",/data:/data", f"{tiny_model}:"))


@thorough
def test_auto_eval_submits_jobs_of_its_own(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "absent")  # the config's wins
    settings = [
        COIN,
        "partition=debug",
        "nodelist=node[1-2]",
        "auto_eval=true",
        f"auto_eval_config.data_names={tmp_path}/rows.jsonl",
    ]
    submit(tiny_run(tiny_model, tmp_path, *settings))
    wait_until(lambda: not queue(), 400)
    found = {path.parent.name for path in tmp_path.glob("ppo_math/t/eval/*/summary.json")}
    assert found == {"step-0-auto", "step-4-auto"}, [log.read_text() for log in tmp_path.rglob("*.log")]
