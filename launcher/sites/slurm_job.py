"""Inside a Slurm allocation: an agent on each node, as a step of the job.

The steps overlap, so each sees all that the job has on its node, and the plan divides that as on any other machine.
"""

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

import launcher
from arealite.config.hosts import parse_hosts
from arealite.config.manual import gpus_wanted, hosts_of
from arealite.config.run import RunConfig
from arealite.errors import InputError, RunError
from arealite.runtime.identity import USER_PATH_VARIABLE, import_path
from arealite.runtime.job import BaseJob
from arealite.runtime.machine import Machine
from arealite.runtime.signals import STOP
from arealite.telemetry.console import say
from launcher.agents import Agent, Agents, divide
from launcher.child import log_tail
from launcher.plan import Process
from launcher.site import Crew, Site
from launcher.sites.slurm_script import in_container
from launcher.sites.slurm_tools import addresses_of, ask

_LEAVING_SECONDS = 30
_OF_ONE_TASK = re.compile(r"(SLURM|SRUN)_((GPUS|CPUS|TRES)_PER_TASK|NTASKS_PER_\w+|GPU_BIND|TRES_BIND)")
"""srun would give the agent one task's share of the node."""


class Allocation(Site):
    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_relaunch = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
        ours = [host.name for host in parse_hosts("SLURM_JOB_NODELIST", os.environ["SLURM_JOB_NODELIST"])]
        avoided = {host.name for host in parse_hosts("exclude", config.exclude)} if config.exclude else set()
        named = [host.name for host in hosts_of(config)] or ours
        self._nodes = [name for name in named if name in ours and name not in avoided][: config.n_nodes]
        if len(self._nodes) < config.n_nodes:
            raise InputError(
                f"n_nodes={config.n_nodes}: the run may use {len(self._nodes)} of this allocation's nodes."
            )
        self._folders = [Path.cwd(), Path(launcher.__file__).parents[1]]

    def machine(self) -> Machine:
        trainer = self._inspect("trainer")
        if self.config.image_of("server") == self.config.image_of("trainer"):
            return trainer
        return dataclasses.replace(trainer, has_sglang=self._inspect("server").has_sglang)

    def python(self, role: str, program: str, node: int = 0) -> list[str]:
        """An image must have arealite installed for its own `python3`."""
        step = [
            "srun",
            "--overlap",
            "--whole",
            "--nodes=1",
            "--ntasks=1",
            f"--nodelist={self._nodes[node]}",
            "--cpu-bind=none",
        ]
        step += ["--export=ALL", "--mpi=none", "--job-name=arealite"]
        if not (image := self.config.image_of(role)):
            return [*step, program]
        step += in_container(self.config, image, self._folders, has_gpus=gpus_wanted(self.config) != 0)
        return [*step, "python3" if program == sys.executable else program]

    def prepare(self, job: BaseJob, plan: Sequence[Process]) -> list[str]:
        models = (Path(spec.path) for spec in job.specs.values())
        # A model in the hub's cache is links to files two levels up.
        self._folders += [
            job.directory.root.parent,
            *(m.parents[1] if m.parent.name == "snapshots" else m for m in models),
        ]
        return [f"Running in Slurm job {os.environ['SLURM_JOB_ID']}, on {', '.join(self._nodes)}."]

    @contextlib.contextmanager
    def crew(self, job: BaseJob, plan: Sequence[Process], key: str) -> Iterator[Crew]:
        agents = divide(job, plan, addresses_of(self._nodes) if len(self._nodes) > 1 else [])
        steps: dict[str, subprocess.Popen[bytes]] = {}

        def how_it_ended(agent: Agent) -> str | None:
            status = steps[agent.name].poll()
            return (
                None if status is None else f"srun ended with status {status}.{log_tail(job.directory.log(agent.name))}"
            )

        try:
            for agent in agents:
                steps[agent.name] = self._start(job, agent, key)
            yield Agents(job, agents, how_it_ended)
        finally:
            _dismiss(list(steps.values()))

    def has_room_beside(self, job: BaseJob) -> bool:
        return True

    def after_warning(self) -> None:
        job, task = os.environ["SLURM_JOB_ID"], os.environ.get("SLURM_ARRAY_TASK_ID")
        if task:  # one task of an array has the id of the whole
            job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
        STOP.ignore_signals()  # Slurm answers a requeue with SIGTERM to every process of the job, scontrol included
        say(f"Requeueing job {job}.")
        try:
            ask("scontrol", "requeue", job)
        except InputError as error:
            raise RunError(f"The run is saved, but its job was not requeued. {error}") from None

    def _start(self, job: BaseJob, agent: Agent, key: str) -> subprocess.Popen[bytes]:
        command = [*self.python(agent.role, sys.executable, agent.node), *agent.arguments]
        with job.directory.log(agent.name).open("ab") as log:
            # In a group of its own, so that Ctrl-C reaches only the launcher, which saves first.
            step = subprocess.Popen(
                command,
                0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment(agent.role),
                process_group=0,
            )
        with contextlib.suppress(BrokenPipeError):  # its log says why
            assert step.stdin
            step.stdin.write(f"{key}\n".encode())
        return step

    def _inspect(self, role: str) -> Machine:
        most = msgspec.json.encode(gpus_wanted(self.config)).decode()
        command = [*self.python(role, sys.executable), "-P", "-m", "arealite.runtime.machine", most]
        reply = ask(*command, environment=self._environment(role)).stdout
        return msgspec.json.decode(reply.splitlines()[-1], type=Machine)

    def _environment(self, role: str) -> dict[str, str]:
        """An image has packages of its own, which ours must not hide."""
        paths = import_path()
        if self.config.image_of(role):
            paths["PYTHONPATH"] = paths[USER_PATH_VARIABLE]
        return {name: value for name, value in os.environ.items() if not _OF_ONE_TASK.fullmatch(name)} | paths


def _dismiss(steps: Sequence[subprocess.Popen[bytes]]) -> None:
    for step in steps:
        assert step.stdin
        step.stdin.close()
    deadline = time.monotonic() + _LEAVING_SECONDS
    for step in steps:
        try:
            step.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            step.terminate()  # srun then has the step killed
