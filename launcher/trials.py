"""Sending trials where their mode says: into Slurm's queue, or in turn to a site of this launcher."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence

from arealite.config.manual import gpus_wanted
from arealite.config.run import RunConfig
from arealite.errors import InputError, RunError
from arealite.planning.hardware import CARDS, is_described
from arealite.runtime.signals import STOP, WARNING, Interrupted
from arealite.telemetry.console import complain, say
from launcher.launch import opened
from launcher.run import run
from launcher.site import Imagined, Local, Site
from launcher.sites.ray_cluster import RayCluster
from launcher.sites.slurm_job import Allocation
from launcher.sites.slurm_submit import submit
from launcher.sites.slurm_tools import in_allocation, is_set_up


def run_trials(configs: Sequence[RunConfig], roles: Mapping[str, str], dry_run: bool) -> None:
    first = configs[0]
    if sys.platform != "linux":
        raise InputError("arealite runs on Linux only. Use WSL 2 on Windows, or a Linux container on macOS.")
    if len({config.mode for config in configs}) > 1:
        raise InputError("mode cannot be a list.")
    for name, value in first.variables.items():
        os.environ.setdefault(name, value)
    if dry_run and _is_elsewhere(first):
        for config in configs:
            run(Imagined(config), roles, dry_run)
        return None
    if dry_run and first.mode == "local" and first.cluster.gpu_type and not is_described(first.cluster):
        complain(
            f"Note: cluster.gpu_type={first.cluster.gpu_type} is none of {', '.join(CARDS)}, so the plan is for this "
            "machine. Describe the card with cluster.gpu_memory_gb."
        )
    if first.mode == "slurm" and not in_allocation(first):
        return submit(configs, roles, dry_run)
    if len(configs) > 1:
        return _sweep(configs, roles, dry_run)
    with _site(first, dry_run) as site:
        run(site, roles, dry_run)


def _is_elsewhere(config: RunConfig) -> bool:
    """The config describes GPUs, and there is no scheduler here to ask about them."""
    has_scheduler = {"slurm": is_set_up(), "ray": os.environ.get("RAY_ADDRESS")}.get(config.mode)
    return is_described(config.cluster) and gpus_wanted(config) != 0 and not has_scheduler


def _sweep(configs: Sequence[RunConfig], roles: Mapping[str, str], dry_run: bool) -> None:
    """Every trial is checked before the first starts, and one that fails does not end the others."""
    for config in () if dry_run else configs:
        with _site(config, dry_run=False) as site, opened(site, roles, dry_run=True):
            pass
    failed: list[str] = []
    finished: list[str | None] = []
    for number, config in enumerate(configs, 1):
        if STOP.received == WARNING and config.mode == "slurm":  # it came as the trial before was finishing
            Allocation(config).after_warning()
        STOP.check()
        say(f"\nTrial {number} of {len(configs)}: {config.trial_name}")
        try:
            with _site(config, dry_run) as site:
                run(site, roles, dry_run, on_finish=functools.partial(finished.append, config.trial_name))
        except Interrupted as stop:
            # A trial without a checkpoint does not requeue the job, but an earlier trial has made progress in it.
            if stop.number == WARNING and config.mode == "slurm" and finished and not STOP.is_ignoring:
                Allocation(config).after_warning()
            raise
        except RunError as error:
            complain(f"Error: {error}")
            failed.append(str(config.trial_name))
    if failed:
        raise RunError(f"{len(failed)} of the {len(configs)} trials failed: {', '.join(failed)}")


@contextlib.contextmanager
def _site(config: RunConfig, dry_run: bool) -> Iterator[Site]:
    site = (
        Allocation(config)
        if config.mode == "slurm"
        else {"local": Local, "ray": RayCluster}[config.mode](config, dry_run)
    )
    with contextlib.closing(site):
        yield site
