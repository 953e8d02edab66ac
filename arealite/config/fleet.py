"""Options of keeping the servers up to date and alive."""

from dataclasses import dataclass

from arealite.config.options import option


@dataclass(kw_only=True)
class WeightSyncConfig:
    transport: str = option(
        "auto",
        "memory: servers on the trainer's node read its memory. broadcast: NCCL, or gloo on CPUs. disk: a file in the "
        "run directory. delta: only what changed, for slow links. auto: memory on one node, broadcast across nodes, "
        "and disk for actor.sglang.urls and for colocated layouts across nodes.",
        choices=["auto", "memory", "broadcast", "disk", "delta"],
    )
    bucket_mb: float = option(256.0, "MiB in one broadcast. A larger tensor goes alone.", gt=0)
    verify_freq_steps: int | None = option(
        50,
        "Compare a hash of each tensor in the servers with the trainer's every this many steps, after steps 1, 2, 4, "
        "8 and so on, and when a server rejoins. null is never, which only a server that quantizes its weights needs.",
        ge=1,
    )


@dataclass(kw_only=True)
class HealthConfig:
    timeout: float = option(60.0, "Seconds of silence after which a server or rollout worker is restarted.", ge=2)
    stall_timeout: float = option(
        300.0,
        "Seconds after which a server that answers but samples nothing is restarted, and a frozen trainer or manager "
        "ends the run.",
        ge=5,
    )
    start_timeout: float = option(1800.0, "Seconds that a server or rollout worker may take to start.", gt=0)
    max_restarts: int = option(
        3, "Restarts in a row of one process. The count starts afresh once it has served a whole step.", ge=0
    )
