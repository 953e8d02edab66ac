"""Seconds from the command to a step with accuracy 0.9 on addition, and peak memory, beside TRL's GRPOTrainer."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from arealite.data.arithmetic import addition_rows
from arealite.runtime.machine import inspect_machine
from arealite.telemetry.records import RecordReader
from benchmarks.against_trl import ROOT, WORKLOADS, settings_of, trl_command, trl_python
from benchmarks.launch import PEER_ALLOCATOR, family_memory, hardware, launch_command

_GOAL, _MOST_STEPS, _WORK = 0.9, 60, WORKLOADS["short"]


class Race(NamedTuple):
    seconds: float
    """Infinite if it was stopped, or never got there."""
    steps: int
    peak: int

    def __str__(self) -> str:
        how = f"{self.seconds:.0f} s, at step" if math.isfinite(self.seconds) else "stopped, after step"
        return f"{how} {self.steps}, peak PSS {self.peak / 1e9:.2f} GB"


def race(command: list[str], environment: Mapping[str, str], metrics: Path, patience: float) -> Race:
    started, reader, steps, peak = time.perf_counter(), RecordReader(metrics), 0, 0
    with subprocess.Popen(command, cwd=ROOT, env={**os.environ, **environment}, stdout=sys.stderr) as process:
        try:
            while process.poll() is None and (seconds := time.perf_counter() - started) < patience:
                for row in reader.read_new():
                    steps += 1
                    if row["accuracy"] >= _GOAL:
                        return Race(seconds, steps, peak)
                peak = max(peak, family_memory(process.pid))
                time.sleep(1)
            if process.returncode:
                sys.exit(f"{command[2]} failed.")
        finally:
            process.kill()
    return Race(math.inf, steps, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[4e-5, 2e-5, 8e-5], help="the likeliest first")
    parser.add_argument("--patience", type=float, default=900, help="seconds, until one rate has set a time to beat")
    parser.add_argument("overrides", nargs="*", help="for arealite")
    args, python, best = parser.parse_args(), trl_python(), dict[str, Race]()
    precision = "bf16-mixed" if inspect_machine(None).fast_bf16 else "fp32"
    print(f"On {hardware()}")
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "sums.jsonl")
        data.write_text("".join(json.dumps(fields) + "\n" for _, _, fields, _ in addition_rows(30)))
        for side, rate in ((side, rate) for side in ("TRL", "arealite") for rate in dict.fromkeys(args.rates)):
            patience, name = min(args.patience, best[side].seconds if side in best else math.inf), f"{rate:g}"
            out = Path(scratch, f"{side}-{name}")
            if side == "TRL":
                command = trl_command(python, _WORK, data, out, precision, _MOST_STEPS)
                result = race([*command, f"--lr={rate}", "--reward=verified"], PEER_ALLOCATOR, out, patience)
            else:
                settings = [f"actor.optimizer.lr={rate}", f"reward.fn={ROOT}/benchmarks/verified.py:verified"]
                settings = [*settings_of(_WORK, data, _MOST_STEPS), *settings, *args.overrides]
                command = launch_command(out, "t", *settings)
                result = race(command, {}, out / "ppo_math/t/metrics.jsonl", patience)
            best[side] = min(result, best.get(side, result))
            print(f"{side:<9} at {name}: {result}", flush=True)
    ours, theirs = best["arealite"], best["TRL"]
    print(f"arealite takes {ours.seconds / theirs.seconds:.0%} of TRL's time, {ours.peak / theirs.peak:.0%} of its PSS")


if __name__ == "__main__":
    main()
