"""Following one attempt at a run to its end: showing its steps, passing on a stop, and naming what failed."""

import time
from collections.abc import Callable, Sequence

from arealite.errors import Crash, RunError
from arealite.runtime.job import BaseJob
from arealite.runtime.lives import Ending, Lives
from arealite.runtime.signals import STOP
from arealite.telemetry.console import say
from arealite.telemetry.diagnosis import Doctor, Row
from arealite.telemetry.live import Progress
from arealite.telemetry.records import RecordReader
from launcher.plan import Process
from launcher.site import Crew

_POLL_SECONDS, _DRAW_SECONDS = 0.1, 0.5
_GRACE_SECONDS = 1.0  # a large process can take longer to die than the peer that its death brings down


class Watch:
    def __init__(self, job: BaseJob, plan: Sequence[Process], track: Callable[[Row], object] = bool) -> None:
        """Before the plan starts. `track` is given each step's metrics."""
        self._job, self._lives = job, Lives(job.directory.lives)
        self._trainers = {process.name for process in plan if process.role == "trainer"}
        self._metrics = RecordReader(job.directory.metrics, from_its_end=True)
        self._notices = RecordReader(job.directory.notices)
        self._endings: dict[str, Ending] = {}
        self._samples = RecordReader(job.directory.samples, from_its_end=True)
        self._track, self._is_stopping, self._drawn = track, False, 0.0
        self._doctor = Doctor(job.fitted.layout.colocated, not job.config.no_training)
        for row in RecordReader(job.directory.metrics).read_new():
            self._doctor.examine(row)

    def follow(self, *crews: Crew) -> int | None:
        """Returns the run's steps, or None if it has saved and stopped. Raises Crash, RunError or Interrupted."""
        job, deadline = self._job, float("inf")
        with STOP.noted(), Progress(job.fitted.total_steps, job.start.step) as progress:
            while not self._endings.keys() >= self._trainers and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                self._pass_on_stop()
                for crew in crews:
                    crew.tend()
                self._endings |= self._lives.endings(self._endings)
                self._show_news(progress)
                if any(ending.failure for ending in self._endings.values()):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if all(name in self._endings and not self._endings[name].failure for name in self._trainers):
            return self._lives.complete()
        culprit = min((ending for ending in self._endings.values() if ending.failure), key=lambda e: list(e.blame))
        raise (RunError if culprit.is_deliberate else Crash)(culprit.failure)

    def _pass_on_stop(self) -> None:
        if STOP.received and not self._is_stopping:
            if not (self._job.config.keeps_recovery and self._lives.is_training()):
                STOP.check()
            self._lives.order_run_stop()
            self._is_stopping = True
            say("Stopping: the run ends its step and saves. A second Ctrl-C or SIGTERM stops it at once.")

    def _show_news(self, progress: Progress) -> None:
        for notice in self._notices.read_new():
            say(notice["text"])
        for row in self._metrics.read_new():
            progress.show(row)
            self._track(row)
            for finding in self._doctor.examine(row, row["step"] == self._job.fitted.total_steps):
                say(f"Note, at step {finding.step}: {finding.text}")
        if progress.is_live and time.monotonic() - self._drawn > _DRAW_SECONDS:
            progress.sample = next(reversed(self._samples.read_new()), progress.sample)
            progress.status, self._drawn = self._lives.status(), time.monotonic()
            progress.redraw()
