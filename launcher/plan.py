"""The processes of a run, as plain data that any starter can run. No I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from arealite.config.manual import hosts_of
from arealite.runtime.job import BaseJob, Job

_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    # Processes start with one thread. Those that compute then take their share of the cores.
    "OMP_NUM_THREADS": "1",
    # A thread that waits for another soon sleeps. Long spins make a step far slower when another program has a core.
    "GOMP_SPINCOUNT": "15000",
    "OPENBLAS_NUM_THREADS": "1",
    # oneDNN and torch each keep a kernel for the last 1,024 shapes, which takes half a GB. Few of ours come back.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "192",
    "LRU_CACHE_CAPACITY": "192",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
# glibc would hand each large tensor back to the kernel, and faulting the pages in again costs up to half of a step.
_KEEP_PAGES = {"mmap_max": 0, "trim_threshold": 1 << 40, "arena_max": 1, "hugetlb": 1}
# Its caches of small blocks would pin the scraps around each aligned activation, so that the room is not used again.
_REUSE_PAGES = {"tcache_count": 0, "mxfast": 0}


@dataclass(frozen=True)
class Process:
    name: str
    role: str
    unit: str | None
    """What the manager restarts it as part of. With none, its death ends the run."""
    node: int
    arguments: list[str]
    """For a Python interpreter."""
    environment: dict[str, str]
    ranks: int
    gpus: list[int]
    """By their place among those that the run has on the node."""
    patience: float
    """Seconds without a pulse after which it counts as dead."""


class _Seat(NamedTuple):
    role: str
    number: int
    node: int
    ranks: range = range(0)
    """Its places among the node's GPUs."""
    part: int = 0
    """Of a server that spans nodes."""


def make_plan(job: BaseJob, roles: Mapping[str, str]) -> list[Process]:
    """`roles` names the module that each role runs."""
    config, layout, plan = job.config, job.fitted.layout, []
    gpus, named = job.fitted.gpus_per_node, dict(enumerate(host.gpus for host in hosts_of(config)))
    for role, number, node, ranks, part in _seats(job) if isinstance(job, Job) else _trainer_seats(job, 0):
        environment = _ENVIRONMENT | _interfaces(job)
        if gpus:  # as SGLang sets it. torch 2.15's other backend makes a communicator for each of Megatron's groups
            environment["TORCH_DIST_USE_NCCL2"] = "0"
        if gpus and config.deterministic:
            environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        if gpus and isinstance(job, Job) and layout.engine == "sglang" and job.fitted.transport == "broadcast":
            environment["NCCL_CUMEM_ENABLE"] = "0"  # as SGLang sets it. Ranks of one group must agree
        if gpus and layout.trainer.tensor > 1 and role == "trainer":
            environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Megatron overlaps its collectives by launch order
        if ranks and not gpus and not layout.colocated:
            tunables = _KEEP_PAGES | (_REUSE_PAGES if role == "trainer" else {})
            environment["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{key}={value}" for key, value in tunables.items())
        index = number * -(-layout.server_ranks // job.fitted.ranks_per_node) + part if role == "server" else number
        module = roles[layout.engine if role == "server" else role]
        unit = f"{role}-{number}"
        plan.append(
            Process(
                name=f"{unit}-part{part}" if part else unit,
                role=role,
                unit=None if role in ("manager", "trainer") else unit,
                node=node,
                arguments=["-P", "-m", "arealite.runtime.role", module, str(index), job.path],
                environment={name: value for name, value in environment.items() if name not in config.variables},
                ranks=len(ranks),
                gpus=[(named.get(node) or range(gpus))[rank % gpus] for rank in ranks if gpus],
                patience=config.health.timeout if role in ("rollout", "receiver") else config.health.stall_timeout,
            )
        )
    return plan


def _seats(job: Job) -> Iterator[_Seat]:
    fitted, layout, per_node = job.fitted, job.fitted.layout, job.fitted.ranks_per_node
    servers, size = 0 if job.config.actor.sglang.urls else layout.servers, min(layout.server_ranks, per_node)
    for server in range(servers):
        first = server * layout.server_ranks % per_node
        for part, node in enumerate(fitted.server_nodes(server)):
            yield _Seat("server", server, node, range(first, first + size), part)
    first_trainer = 0 if layout.colocated else servers * layout.server_ranks
    head = 0 if layout.serves_only else first_trainer // per_node
    yield _Seat("manager", 0, head)
    for worker in range(fitted.rollout_workers):
        yield _Seat("rollout", worker, worker % job.config.n_nodes)
    for node in range(job.receivers):
        yield _Seat("receiver", node, node)
    yield from [_Seat("trainer", 0, head)] if layout.serves_only else _trainer_seats(job, first_trainer)


def _trainer_seats(job: BaseJob, first: int) -> Iterator[_Seat]:
    for trainer in range(job.fitted.layout.trainers):
        node, rank = divmod(first + trainer, job.fitted.ranks_per_node)
        yield _Seat("trainer", trainer, node, range(rank, rank + 1))


def _interfaces(job: BaseJob) -> dict[str, str]:
    """Collectives stay on loopback, unless they must reach another machine."""
    if job.config.n_nodes > 1:
        return {}
    reaches_out = isinstance(job, Job) and job.config.actor.sglang.urls and job.fitted.transport == "broadcast"
    return {"GLOO_SOCKET_IFNAME": "lo"} | ({} if reaches_out else {"NCCL_SOCKET_IFNAME": "lo"})
