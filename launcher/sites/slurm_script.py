"""The text of a batch script, and the words that put a command into a container. No I/O."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from arealite.config.cluster_rules import warning_seconds
from arealite.config.manual import hosts_of
from arealite.config.run import RunConfig
from arealite.errors import InputError
from arealite.runtime.signals import WARNING
from launcher.resources import Size
from launcher.sites.slurm_tools import SUBMITTED_VARIABLE

Flags = dict[str, object]


def job_flags(config: RunConfig, unnamed: Sequence[str] = ()) -> Flags:
    """All but those for the job's size on a node, its name and its log.

    Before 23.02, Slurm takes every host of a list. So a longer one is given by avoiding the `unnamed` nodes.
    """
    hosts = [host.name for host in hosts_of(config)]
    is_choice = len(hosts) > config.n_nodes
    slurm, can_requeue = config.slurm, config.recover_mode != "disabled"
    return {
        "nodes": config.n_nodes,
        "ntasks-per-node": 1,
        "partition": config.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.time,
        "nodelist": None if is_choice else ",".join(hosts) or None,
        "exclude": ",".join(filter(None, [config.exclude, *(unnamed if is_choice else ())])) or None,
        "requeue" if can_requeue else "no-requeue": True,
        "signal": f"B:{WARNING.name.removeprefix('SIG')}@{warning_seconds(config)}" if can_requeue else None,
        "open-mode": "append",
        **{name.replace("_", "-"): value for name, value in (slurm.extra_args or {}).items()},
    }


def size_flags(config: RunConfig, size: Size) -> Flags:
    kind = f"{config.cluster.gpu_type}:" if config.cluster.gpu_type else ""
    gres = f"gpu:{kind}{size.gpus}" if size.gpus else None
    return {"cpus-per-task": size.cpus, "mem": f"{size.memory_mb}M", "gres": gres}


def log_pattern(folder: Path, name: str) -> str:
    """`name` may have Slurm's placeholders, and `folder` is taken as it is."""
    if "\\" in str(folder):
        raise InputError(f"cluster.fileroot: Slurm cannot write its log under {folder}, which has a backslash.")
    return f"{str(folder).replace('%', '%%')}/{name}"


def script(flags: Flags, folder: Path, environment: Mapping[str, str], commands: Sequence[Sequence[str]]) -> str:
    """With several commands, it is for an array that has a task for each."""
    lines = ["#!/bin/bash", *(_directive(name, value) for name, value in flags.items() if _is_set(value))]
    lines += ["", "set -eu", f"trap '' {WARNING.name.removeprefix('SIG')}  # until the launcher listens for it"]
    lines += [f"cd {shlex.quote(str(folder))}", f"export {SUBMITTED_VARIABLE}=1"]
    lines += (f"export {name}={shlex.quote(value)}" for name, value in environment.items())
    if len(commands) == 1:
        lines.append(f"exec {shlex.join(commands[0])}")
    else:
        tasks = (f"  {number}) exec {shlex.join(command)} ;;" for number, command in enumerate(commands))
        lines += ['case "$SLURM_ARRAY_TASK_ID" in', *tasks, "esac"]
    return "\n".join(lines) + "\n"


def as_words(flags: Flags) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items() if _is_set(value)]


def in_container(config: RunConfig, image: str, folders: Sequence[Path], has_gpus: bool) -> list[str]:
    """What follows srun's own flags. `folders` are mounted where they are, and the first is the working directory."""
    for folder in folders:
        if set(str(folder)) & set(":,"):
            raise InputError(f"{folder} cannot be mounted in a container, since it has a colon or a comma.")
    mounts = ",".join(
        [*dict.fromkeys(f"{folder}:{folder}" for folder in folders), *filter(None, [config.cluster.mount])]
    )
    is_file = image.endswith((".sif", "/")) or Path(image).is_dir()
    if (config.slurm.container or ("apptainer" if is_file else "pyxis")) == "pyxis":
        return [f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={folders[0]}"]
    return ["apptainer", "exec", *["--nv"] * has_gpus, f"--bind={mounts}", f"--pwd={folders[0]}", "--", image]


def _directive(name: str, value: object) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    if not str(value).isprintable():
        raise InputError(f"The value of sbatch's --{name} has a line break or a control character.")
    escaped = str(value).replace("\\", "\\\\").replace('"', '\\"')  # sbatch reads these lines, and no shell does
    return f'#SBATCH --{name}="{escaped}"'


def _is_set(value: object) -> bool:
    return value is not None and value is not False
