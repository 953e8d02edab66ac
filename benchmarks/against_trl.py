"""Seconds for each response token trained, ours against TRL's GRPOTrainer at its best, one after the other."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from arealite.data.arithmetic import addition_rows
from arealite.data.columns import PROMPT_KEYS, find, read
from arealite.data.readers import read_rows
from arealite.runtime.machine import inspect_machine
from arealite.telemetry.records import RecordReader
from benchmarks.launch import COIN, MODEL, PEER_ALLOCATOR, hardware, launch

ROOT = Path(__file__).parents[1]
TRL = "trl==1.21.1"
GROUP = 8
PRECISIONS = ["bf16-pure", "bf16-mixed", "fp32"]
EDGE_STEPS = 3
"""Our steps at each end that are left out: the pipeline fills and drains in them."""


@dataclass(frozen=True)
class Workload:
    prompts: int
    new_tokens: int
    trl_micro_batch: int
    model: str = MODEL


WORKLOADS = {"short": Workload(8, 32, 16), "long": Workload(4, 256, 4)}


@dataclass(frozen=True)
class Timing:
    steady: list[dict[str, Any]]
    first_step: float
    """From the command to the end of step 1, and with it the time to save and exit."""

    @property
    def per_token(self) -> float:
        return float(sum(row["seconds"] for row in self.steady) / sum(row["response_tokens"] for row in self.steady))

    def __str__(self) -> str:
        seconds = [row["seconds"] for row in self.steady]
        return (
            f"{1000 * self.per_token:.2f} ms a token, {fmean(seconds):.1f} s a step "
            f"({min(seconds):.1f} to {max(seconds):.1f} over {len(seconds)}), first step at {self.first_step:.0f} s"
        )


def settings_of(work: Workload, data: Path, steps: int) -> list[str]:
    return [
        f"actor.path={work.model}",
        f"dataset.path={data}",
        f"dataset.train_bs_n_seqs={work.prompts}",
        f"group_size={GROUP}",
        f"ppo.gen.max_new_tokens={work.new_tokens}",
        "actor.optimizer.lr=1e-6",
        COIN,
        f"exp_ctrl.total_train_steps={steps}",
    ]


def time_ours(work: Workload, data: Path, steps: int) -> Timing:
    run = launch(data.parent, "ours", *settings_of(work, data, steps + 2 * EDGE_STEPS))
    return Timing(run.steps[EDGE_STEPS:-EDGE_STEPS], run.seconds - sum(row["seconds"] for row in run.steps[1:]))


def trl_command(python: Path, work: Workload, data: Path, out: Path, precision: str, steps: int) -> list[str]:
    options = {"model": work.model, "data": data, "out": out, "precision": precision, "steps": steps, "group": GROUP}
    options |= {"prompts": work.prompts, "new-tokens": work.new_tokens, "micro-batch": work.trl_micro_batch}
    return [str(python), "-m", "benchmarks.trl_peer", *(f"--{key}={value}" for key, value in options.items())]


def time_trl(python: Path, work: Workload, data: Path, steps: int, precisions: list[str]) -> dict[str, Timing | None]:
    """The likeliest precision runs first. Another is stopped, and is None, once it can no longer be the fastest."""
    timings: dict[str, Timing | None] = {}
    patience = None
    for precision in precisions:
        out = data.with_name(f"trl-{precision}.jsonl")
        command = trl_command(python, work, data, out, precision, steps + 1)
        started = time.perf_counter()
        with subprocess.Popen(command, cwd=ROOT, env=os.environ | PEER_ALLOCATOR, stdout=sys.stderr) as process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            if process.poll() is None and not out.exists():
                process.kill()
                timings[precision] = None
                continue
        if process.returncode:
            sys.exit(f"TRL failed in {precision}.")
        rows = RecordReader(out).read_new()[1:]
        timings[precision] = timing = Timing(rows, time.perf_counter() - started - sum(row["seconds"] for row in rows))
        patience = patience or 2 * timing.first_step
    return timings


def trl_python() -> Path:
    folder = ROOT / ".venv-trl"
    if not any(folder.glob(f"lib/*/site-packages/{TRL.replace('==', '-')}.dist-info")):
        subprocess.run([ROOT / "scripts" / "make-venv", folder, TRL, "math-verify==0.9.0"], check=True)
    return folder / "bin" / "python"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", help="a file of prompts; the long workload needs GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=6, help="timed steps on each side")
    parser.add_argument("--trl-python", type=Path, help=f"an interpreter with {TRL}; default: one made in .venv-trl")
    likeliest = PRECISIONS if inspect_machine(None).fast_bf16 else PRECISIONS[::-1]
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=likeliest, help="TRL's")
    args = parser.parse_args()
    if args.workload == "long" and not args.data:
        parser.error("the long workload needs --data")
    python, work = (args.trl_python or trl_python()).absolute(), replace(WORKLOADS[args.workload], model=args.model)
    rows = read_rows(Path(args.data), args.data, "--data") if args.data else addition_rows(30)
    prompts = [read(fields, find(fields, PROMPT_KEYS)) for _, _, fields, _ in rows]
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "prompts.jsonl"
        data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        ours, theirs = time_ours(work, data, args.steps), time_trl(python, work, data, args.steps, args.precisions)
    print(f"The {args.workload} workload with {work.model} on {hardware()}\n{'arealite':<15} {ours}")
    for precision, timing in theirs.items():
        print(f"TRL {precision:<11} {timing or 'stopped: no step in twice the time that the first precision took'}")
    best = min(timing.per_token for timing in theirs.values() if timing)
    print(f"arealite is {best / ours.per_token:.2f}x as fast as TRL at its best")


if __name__ == "__main__":
    main()
