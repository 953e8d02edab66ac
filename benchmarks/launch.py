"""Running arealite as a user does, and naming the hardware."""

import contextlib
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from arealite.runtime.machine import inspect_machine
from arealite.telemetry.records import RecordReader

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COIN = f"reward.fn={Path(__file__).with_name('coin.py')}:coin"
AREALITE = [sys.executable, "-c", "import launcher.commands as c; exit(c.main())"]
PEER_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


@dataclass(frozen=True)
class Run:
    directory: Path
    steps: list[dict[str, Any]]
    seconds: float


def launch_command(root: Path, name: str, *overrides: str) -> list[str]:
    command = [sys.executable, "-m", "launcher.local", "experiment=ppo_math", f"cluster.fileroot={root}"]
    return [*command, f"trial_name={name}", *overrides]


def launch(root: Path, name: str, *overrides: str) -> Run:
    started = time.perf_counter()
    subprocess.run(launch_command(root, name, *overrides), stdout=sys.stderr, check=True)
    directory = root / "ppo_math" / name
    return Run(directory, RecordReader(directory / "metrics.jsonl").read_new(), time.perf_counter() - started)


def family_memory(pid: int) -> int:
    """The PSS of a process and all below it, or 0 if one of them ends meanwhile."""
    with contextlib.suppress(psutil.Error):
        family = [parent := psutil.Process(pid), *parent.children(recursive=True)]
        return sum(member.memory_full_info().pss for member in family)
    return 0


def hardware() -> str:
    machine = inspect_machine(None)
    return f"{machine.cores} cores, {len(machine.gpus)} GPUs, {'with' if machine.fast_bf16 else 'without'} fast bf16"
