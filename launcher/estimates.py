"""The planner's table: where each process runs, its memory, and a step's time. No I/O."""

import itertools
from collections.abc import Iterator, Sequence

import msgspec

from arealite.planning.hardware import UNKNOWN_GIB
from arealite.planning.timing import USED_SHARE
from arealite.runtime.job import BaseJob, Footprint
from launcher.plan import Process

_GIB = 1 << 30
_HEADINGS = ("weights", "optimizer", "activations", "KV cache", "other", "peak")
_ADDS_UP_TO_AT_MOST = 0.95


def estimates(job: BaseJob, plan: Sequence[Process]) -> Iterator[str]:
    forecast = job.fitted.forecast
    rows: list[tuple[str, ...]] = [("Estimates, in GiB", "place", *_HEADINGS)]

    def footprint(process: Process) -> Footprint:
        return forecast.footprints.get(process.name) or forecast.footprints.get(process.role) or Footprint()

    for (_, _, sizes), alike in itertools.groupby(
        plan, lambda process: (process.role, process.node, footprint(process))
    ):
        first, *rest = alike
        if not sizes.total:  # the collector of an evaluation
            continue
        figures = (f"{size / _GIB:.2f}" if size else "-" for size in (*msgspec.structs.astuple(sizes), sizes.total))
        rows.append(
            (f"  {first.name}" + (f" to {rest[-1].name}" if rest else ""), _place(job, [first, *rest]), *figures)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(f"{text:{side}{width}}" for text, side, width in zip(row, "<<>>>>>>", widths, strict=True))
    if not job.fitted.layout.serves_only:
        yield f"Estimated step: {_seconds(forecast.step_seconds)}{_parts(job)}."
    yield from _warnings(
        job, max((footprint(process).total for process in plan if process.role == "trainer"), default=0)
    )


def _parts(job: BaseJob) -> str:
    if not job.fitted.layout.servers:
        return ""
    generation, training = map(_seconds, (job.fitted.forecast.generation_seconds, job.fitted.forecast.training_seconds))
    return f" ({generation} of generation, {training} of training), if responses use {USED_SHARE:.0%} of their budget"


def _warnings(job: BaseJob, trainer: float) -> Iterator[str]:
    fitted, name = job.fitted, next(iter(job.config.calls))
    if fitted.forecast.memory >= UNKNOWN_GIB * _GIB:
        yield "The GPUs' memory is not known here. Set cluster.gpu_type or cluster.gpu_memory_gb to have it checked."
    elif trainer > _ADDS_UP_TO_AT_MOST * fitted.forecast.memory:
        budget = getattr(getattr(job.config.calls[name], "mb_spec", None), "max_tokens_per_mb", None)
        if budget and budget > fitted.longest:
            cure = f"{name}.mb_spec.max_tokens_per_mb={budget} is the cause. Leave it unset to have it fitted."
        elif job.config.allocation_mode != "auto":
            cure = "allocation_mode=auto looks for a layout with more room."
        else:
            cure = "No layout has more room: use shorter sequences, LoRA, or more or larger devices."
        yield f"A trainer rank may not fit in {fitted.forecast.memory / _GIB:.0f} GiB. {cure}"


def _place(job: BaseJob, processes: Sequence[Process]) -> str:
    node = f"node {processes[0].node}, " if job.config.n_nodes > 1 else ""
    gpus = ",".join(str(gpu) for process in processes for gpu in process.gpus)
    return node + (f"GPU {gpus}" if gpus else "CPU")


def _seconds(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:,.0f} s" if seconds < 300 else f"{seconds / 60:,.0f} min"
