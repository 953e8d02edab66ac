"""On Ray: a placement group with a bundle for each node, and an agent in each.

The agents are tasks of this driver, so they end with it. No tokens or weights pass through Ray.
"""

import contextlib
import importlib.util
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from arealite.config.manual import gpus_wanted
from arealite.config.options import user_path
from arealite.config.run import RunConfig
from arealite.errors import InputError
from arealite.runtime.identity import LOOPBACK, import_path
from arealite.runtime.job import BaseJob
from arealite.runtime.machine import Machine
from arealite.runtime.signals import STOP
from arealite.telemetry.console import say
from launcher.agents import Agent, Agents, divide
from launcher.plan import Process
from launcher.resources import Size, guessed_machine, request
from launcher.site import Crew, Site

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or it would still report that it does not report
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps it on loopback
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_SERVER_KEYS = ("SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY", "JUDGE_API_KEY")
_MB = 1 << 20
_SLIVER = 0.001


class RayCluster(Site):
    def __init__(self, config: RunConfig, dry_run: bool) -> None:
        super().__init__(config)
        self._dry_run = dry_run
        self._ray: Any = None
        self._closing = contextlib.ExitStack()

    def machine(self) -> Machine:
        self._connect()
        self._node = self._node_size()
        if self._dry_run and self._node.gpus:  # they may be in use
            return guessed_machine(self.config, self._node, bool(importlib.util.find_spec("sglang")))
        most = msgspec.json.encode(gpus_wanted(self.config)).decode()
        with self._placed([self._bundle(Size(1, 0, self._node.gpus))]) as group:
            status, output = self._ray.get(self._start(group, 0, ["-P", "-m", "arealite.runtime.machine", most], ""))
        if status:
            raise InputError(f"mode=ray: a node cannot run {sys.executable} with arealite. {output}")
        return msgspec.json.decode(next(line for line in output.splitlines() if line.startswith("{")), type=Machine)

    def prepare(self, job: BaseJob, plan: Sequence[Process]) -> list[str]:
        self._size = size = request(job, plan, self._node)
        if size.cpus > self._node.cpus or size.memory_mb > self._node.memory_mb:
            raise InputError(
                f"cpus_per_* and mem_per_*: they add up to {size.cpus} CPUs and {size.memory_mb} MB on a node, and "
                f"Ray's have {self._node.cpus} and {self._node.memory_mb}."
            )
        job.fitted.cores = min(job.fitted.cores, size.cpus)
        return [f"Asking {self._where} for {size.cpus} CPUs, {size.memory_mb} MB and {size.gpus} GPUs on each node."]

    @contextlib.contextmanager
    def crew(self, job: BaseJob, plan: Sequence[Process], key: str) -> Iterator[Crew]:
        ray = self._ray
        with self._placed([self._bundle(self._size)] * self.config.n_nodes) as group:
            addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
            nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
            agents = divide(job, plan, [addresses[nodes[index]] for index in range(self.config.n_nodes)])
            tasks = {agent.name: self._start(group, agent.node, agent.arguments, f"{key}\n") for agent in agents}

            def how_it_ended(agent: Agent) -> str | None:
                try:
                    status, output = ray.get(tasks[agent.name], timeout=0)
                except ray.exceptions.GetTimeoutError:
                    return None
                except ray.exceptions.RayError as error:
                    return str(error)
                return f"It ended with status {status}. {output}"

            yield Agents(job, agents, how_it_ended)

    def has_room_beside(self, job: BaseJob) -> bool:
        return self._is_shared

    def close(self) -> None:
        self._closing.close()

    def _connect(self) -> None:
        if not importlib.util.find_spec("ray"):
            raise InputError("mode=ray needs Ray: pip install ray")
        given = self.config.ray_temp_path
        temp = user_path(given) if given else Path(os.environ.get("RAY_TMPDIR", tempfile.gettempdir())) / "ray"
        note = temp / "ray_current_cluster"  # `ray start` leaves it
        address = os.environ.get("RAY_ADDRESS") or (note.read_text().strip() if note.exists() else None)
        # Of our environment, only what the run needs is sent to a cluster that others may share.
        shared = (*self.config.variables, *(name for name in _SERVER_KEYS if name in os.environ))
        self._variables = {name: os.environ[name] for name in (shared if address else os.environ)}
        self._variables.pop("CUDA_VISIBLE_DEVICES", None)
        self._is_shared = bool(address)
        self._where = f"the Ray cluster at {address}" if address else "a private Ray cluster"
        with contextlib.nullcontext() if address else self._privacy():
            self._ray = ray = importlib.import_module("ray")
            private = {"include_dashboard": False, "_temp_dir": str(temp), "_node_ip_address": LOOPBACK}
            options = {} if address else {**private, "object_store_memory": 100 * _MB}
            self._closing.callback(ray.shutdown)
            try:
                ray.init(address or "local", log_to_driver=False, logging_level="ERROR", **options)
            except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise InputError(f"mode=ray: cannot use {self._where}. {error}") from None
        STOP.install()  # Ray has put its own handler on SIGTERM

    @contextlib.contextmanager
    def _privacy(self) -> Iterator[None]:
        """Ray asks the clouds' metadata services where it is, unless its home has a cluster's config."""
        home = Path(self._closing.enter_context(tempfile.TemporaryDirectory()))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        real = self._variables["HOME"] = str(Path.home())
        os.environ.update(_PRIVATE, HOME=str(home), PYTHONUSERBASE=site.getuserbase())
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        try:
            yield
        finally:
            os.environ["HOME"] = real

    def _node_size(self) -> Size:
        """The smallest of the nodes that the run could be given, and the GPUs to ask for."""
        config, kind = self.config, self._accelerator
        resources = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        sizes = [
            Size(int(node.get("CPU", 0)), int(node.get("memory", 0)) // _MB, int(node.get("GPU", 0)))
            for node in resources
            if node.get("CPU") and node.keys() >= kind.keys()
        ]
        usual = min((size.gpus for size in sizes if size.gpus), default=0)
        gpus = next(
            count for count in (gpus_wanted(config), config.cluster.n_gpus_per_node, usual) if count is not None
        )
        if len(fitting := [size for size in sizes if size.gpus >= gpus]) < config.n_nodes:
            raise InputError(
                f"n_nodes={config.n_nodes}: {self._where} has {len(fitting)} nodes with {gpus} GPUs"
                + (f" of cluster.gpu_type={config.cluster.gpu_type}." if kind else ".")
            )
        return Size(min(size.cpus for size in fitting), min(size.memory_mb for size in fitting), gpus)

    @property
    def _accelerator(self) -> dict[str, float]:
        return {f"accelerator_type:{kind}": _SLIVER} if (kind := self.config.cluster.gpu_type) else {}

    def _bundle(self, size: Size) -> dict[str, float]:
        amounts = {"CPU": size.cpus, "memory": size.memory_mb * _MB, "GPU": size.gpus, **self._accelerator}
        return {name: amount for name, amount in amounts.items() if amount}

    @contextlib.contextmanager
    def _placed(self, bundles: list[dict[str, float]]) -> Iterator[Any]:
        """Removing the group kills its tasks."""
        group = self._ray.util.placement_group(bundles, "STRICT_SPREAD")
        try:
            if not group.wait(5):
                say(f"Waiting until {self._where} has room.")
                while not group.wait(1):
                    pass
            yield group
        finally:
            self._ray.util.remove_placement_group(group)

    def _start(self, group: Any, index: int, arguments: list[str], text: str) -> Any:
        """Every node must have this interpreter and this directory, at the same paths."""
        command, folder, variables = [sys.executable, *arguments], os.getcwd(), self._variables | import_path()

        def run() -> tuple[int, str]:  # nested, so that a node need not import it
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            try:
                agent = subprocess.Popen(command, 0, cwd=folder, env={**os.environ, **variables}, **pipes)  # type: ignore[call-overload]
                agent.stdin.write(text.encode())
            except OSError as error:
                return 1, str(error)
            output = agent.stdout.read()
            return agent.wait(), output[-4000:].decode(errors="replace")

        strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
        gpus = group.bundle_specs[index].get("GPU", 0)
        return self._ray.remote(num_cpus=1, num_gpus=gpus, max_retries=0, scheduling_strategy=strategy)(run).remote()
