"""Seeing one trial through: its attempts, and what the user is told of their ends."""

import contextlib
import datetime
import errno
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean

from arealite.errors import Crash, InputError, RunError
from arealite.recovery import store
from arealite.runtime.directory import RunDirectory
from arealite.runtime.job import BaseJob, EvalJob, Job
from arealite.runtime.signals import STOP, WARNING, Interrupted
from arealite.telemetry.console import complain, say
from arealite.telemetry.records import RecordReader
from arealite.telemetry.trackers import tracking
from evaluation.settings import command
from launcher.auto_eval import AutoEval
from launcher.discovery import discovery
from launcher.launch import Launch, opened
from launcher.site import Site
from launcher.watch import Watch

_FULL = (errno.ENOSPC, errno.EDQUOT)


def run(site: Site, roles: Mapping[str, str], dry_run: bool, on_finish: Callable[[], None] = lambda: None) -> None:
    """Calls `on_finish` if this call runs the trial to its end, before a first signal can interrupt what follows."""
    started = time.monotonic()
    with opened(site, roles, dry_run) as launch:
        job, steps = launch.job, launch.past.manifest.finished
        if launch.past.is_finished and steps is not None:
            say(f"This run has finished already. {_outcome(job, steps)}")
            return None if dry_run else _evaluate_the_rest(job, site)
        say("\n".join([launch.summary, *launch.past.notes]))
        if dry_run:
            return None
        say(f"Starting {len(launch.plan)} processes. Their logs are in {job.directory.logs}")
        try:
            with discovery(job):
                steps = _see_through(launch, site)
        except (OSError, RunError) as error:
            raise _explained(error, job.directory) from None
        except Interrupted as stop:
            if stop.number == WARNING and launch.has_advanced:
                site.after_warning()
            raise
        finally:
            with STOP.noted():  # the trial's outcome is determined, so a first signal does not replace it
                if launch.past.manifest.finished is not None:
                    on_finish()
                launch.clean_up()
                _report(job)
    if steps is None:
        saved = next(iter(store.newest_first(job.directory.recover)), job.path)
        how = "The same command" + " with recover_mode=resume" * (job.config.recover_mode in ("fault", "disabled"))
        say(f"Saved in {saved}. {how} goes on from there.")
        if STOP.received == WARNING:
            site.after_warning()
        return STOP.check()
    if steps and (job.config.exp_ctrl.benchmark_steps or job.config.exp_ctrl.benchmark_n_seqs):
        say(_mean_step(job))
    elapsed = datetime.timedelta(seconds=round(time.monotonic() - started))
    say(f"Finished{f' {steps} steps' * bool(steps)} in {elapsed}. {_outcome(job, steps)}")


def _see_through(launch: Launch, site: Site) -> int | None:
    """Returns the run's steps, or None if it has saved and stopped."""
    config, job = site.config, launch.job
    launch.lay_out()
    for left in range(config.relaunches, -1, -1):
        launch.begin()
        with _evaluations(job, site) as evaluations, tracking(job) as track:
            watch = Watch(job, launch.plan, track)
            try:
                with site.crew(job, launch.plan, secrets.token_hex(32)) as crew:
                    steps = watch.follow(crew, *evaluations)
            except Crash as crash:
                _excuse(crash, launch, left)
            else:
                if steps is not None:
                    launch.finish(steps)
                    for evaluation in evaluations:
                        evaluation.finish()
                return steps
        time.sleep(config.recover_after)
        launch.look_again()
        say("\n".join(launch.past.notes))
    raise AssertionError


def _excuse(crash: Crash, launch: Launch, relaunches_left: int) -> None:
    """Returns if the run is to be relaunched."""
    config = launch.job.config
    if STOP.received:
        complain(f"The run could not save before it stopped. {crash}")
        STOP.check()
    if not relaunches_left or _is_full(launch.job.directory):
        raise crash
    complain(f"{crash}\nRelaunching in {config.recover_after:g} s (recover_retries={config.recover_retries}).")


@contextlib.contextmanager
def _evaluations(job: BaseJob, site: Site) -> Iterator[list[AutoEval]]:
    if not (isinstance(job, Job) and job.config.auto_eval and not job.config.is_evaluation):
        yield []
        return
    with contextlib.closing(AutoEval(job, site.has_room_beside(job))) as evaluation:
        yield [evaluation]


def _evaluate_the_rest(job: BaseJob, site: Site) -> None:
    with _evaluations(job, site) as evaluations:
        for evaluation in evaluations:
            evaluation.finish()


def _report(job: BaseJob) -> None:
    """Slurm's warning leaves no time for it."""
    if job.directory.metrics.exists() and STOP.received != WARNING:
        from arealite.telemetry.report.page import write_report

        try:
            write_report([job.directory.root], job.directory.report)
            say(f"The report is {job.directory.report}")
        except InputError as error:
            complain(f"Note: there is no report. {error}")


def _mean_step(job: BaseJob) -> str:
    """The first step also fills the pipeline."""
    rows = RecordReader(job.directory.metrics).read_new()
    return f"A step took {fmean(row['seconds'] for row in rows[1:] or rows):.3g} s on average, after the first."


def _outcome(job: BaseJob, steps: int) -> str:
    if isinstance(job, EvalJob):
        return f"The results are in {job.out}"
    model = f"The model is in {job.directory.checkpoint(steps)}"
    return f"{model}\nTo evaluate it as it was validated:\n  {command(job, steps)}" if isinstance(job, Job) else model


def _explained(error: OSError | RunError, directory: RunDirectory) -> RunError:
    """A full disk shows itself as any kind of failure, and keeps the processes from saying why."""
    if (isinstance(error, OSError) and error.errno in _FULL) or _is_full(directory):
        kept = "".join(f" {folder} is intact." for folder in store.newest_first(directory.recover)[:1])
        return RunError(f"The disk of {directory.root} is full.{kept} Make room, and run the same command.")
    return error if isinstance(error, RunError) else RunError(f"Cannot write {directory.root}: {error}")


def _is_full(directory: RunDirectory) -> bool:
    try:
        with tempfile.TemporaryFile(dir=directory.root) as file:
            file.write(os.urandom(1 << 18))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error.errno in _FULL
    return False
