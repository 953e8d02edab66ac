"""`arealite doctor`: what this machine can do, and how to mend what it cannot."""

import argparse
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from packaging.requirements import Requirement

from arealite.config.sandbox import SandboxConfig
from arealite.config.sglang import SGLangConfig
from arealite.errors import InputError
from arealite.runtime.identity import import_path
from arealite.runtime.machine import Machine
from arealite.telemetry.console import say

_EXTRAS = {"ray": "launcher.ray", "wandb": "wandb.mode", "tensorboard": "tensorboard.path"}
_SECONDS = 120


class Check(NamedTuple):
    verdict: Literal["ok", "note", "FAULT"]
    """A note is about something that only some runs need."""
    text: str


def doctor(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("arealite doctor", description="Check packages, devices, isolation and Slurm.")
    parser.add_argument("--sglang-python", metavar="PATH", help="the interpreter that has SGLang, if not this one")
    sglang = SGLangConfig(python=parser.parse_args(argv).sglang_python)
    topics: dict[str, Callable[[], Iterator[Check]]] = {
        "packages": _packages,
        "devices": _devices,
        "sglang": lambda: _sglang(sglang),
        "isolation": _isolation,
        "slurm": _slurm,
    }
    faults = 0
    for topic, checks in topics.items():
        for verdict, text in checks():
            say(f"{verdict:<6}{topic:<10} {text}")
            faults += verdict == "FAULT"
    return int(bool(faults))


def _packages() -> Iterator[Check]:
    if sys.platform != "linux":
        yield Check("FAULT", "arealite runs on Linux only. Use WSL 2 on Windows, or a Linux container on macOS.")
    found = []
    for requirement in (one for one in map(Requirement, _requirements()) if not one.marker):
        version = next((one.version for one in importlib.metadata.distributions(name=requirement.name)), None)
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            yield Check("FAULT", f"{requirement.name} is {version or 'missing'}. Run: pip install '{requirement}'")
        elif requirement.name in ("torch", "megatron-core", "transformers", "math-verify"):
            found.append(f"{requirement.name} {version}")
    yield Check("ok", f"Python {sys.version.split()[0]}, {', '.join(found)}")
    for name, user in _EXTRAS.items():
        if not importlib.util.find_spec(name):
            yield Check("note", f"{user} needs {name}. Run: pip install {name}")


def _requirements() -> list[str]:
    """Those of a checkout may be newer than what was installed from it."""
    if (project := Path(__file__).parents[1] / "pyproject.toml").exists():
        return list(tomllib.loads(project.read_text())["project"]["dependencies"])
    return importlib.metadata.requires("arealite") or []


def _devices() -> Iterator[Check]:
    """In a process of its own, since a broken driver or extension can crash the one that loads it."""
    code = "import arealite.training.megatron.backend, arealite.runtime.machine as m; m.describe(None)"
    probe = _run(sys.executable, "-P", "-c", code)
    if probe.returncode:
        yield Check(
            "FAULT", f"torch or Megatron does not load: {_last(probe.stderr)} Install both again in a new environment."
        )
        return
    machine = msgspec.json.decode(_last(probe.stdout), type=Machine)
    precision = "with" if machine.fast_bf16 else "without"
    what = f"{len(machine.gpus)} x {machine.gpu_name}" if machine.gpus else f"{machine.cores} CPU cores and no GPU"
    yield Check("ok", f"{what}, {machine.memory / (1 << 30):.0f} GiB, {precision} fast bf16")
    if not machine.gpus and shutil.which("nvidia-smi") and "GPU " in _run("nvidia-smi", "-L").stdout:
        yield Check(
            "FAULT",
            "nvidia-smi sees a GPU, and torch does not. Check CUDA_VISIBLE_DEVICES, and install a CUDA build of torch "
            "that suits the driver.",
        )
    if machine.gpus and not machine.has_transformer_engine:
        yield Check(
            "note",
            "Training is faster with Transformer Engine. "
            "Run: pip install --no-build-isolation 'transformer-engine[pytorch]'",
        )


def _sglang(config: SGLangConfig) -> Iterator[Check]:
    from arealite.generation.sglang.install import check_install, interpreter

    try:
        yield Check("ok", f"SGLang {check_install(config, True, [interpreter(config)])}")
    except InputError as error:
        yield Check("FAULT" if config.python else "note", f"{error} Runs use the embedded server until then.")


def _isolation() -> Iterator[Check]:
    from arealite.sandbox.run import check_isolation

    try:
        check_isolation(SandboxConfig())
    except InputError as error:
        yield Check("note", f"Code rewards and the Python tool are refused here. {error}")
    else:
        yield Check("ok", "Model-written code runs under bubblewrap.")


def _slurm() -> Iterator[Check]:
    if missing := [name for name in ("sbatch", "srun", "sinfo", "scontrol") if not shutil.which(name)]:
        yield Check("note", f"There is no {missing[0]} here. Use launcher.slurm on a cluster's login node.")
    elif (found := _run("sinfo", "-h", "-o", "%P (%D nodes, %G)", seconds=15)).returncode:
        yield Check(
            "note", f"Slurm does not answer: {_last(found.stderr)} Check SLURM_CONF, or ask the cluster's keepers."
        )
    else:
        yield Check("ok", f"{_run('sinfo', '--version').stdout.strip()}: {', '.join(found.stdout.splitlines())}")


def _run(*command: str, seconds: float = _SECONDS) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, capture_output=True, errors="replace", timeout=seconds, env=os.environ | import_path()
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"no answer within {seconds} s.")


def _last(output: str) -> str:
    return output.strip().rpartition("\n")[2]
