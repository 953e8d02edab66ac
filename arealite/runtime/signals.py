"""The signals that stop a command, and its exit status.

While a run trains, the first signal asks it to save. Otherwise it raises Interrupted at once. After the first, only
SIGINT and SIGTERM have an effect, and none has once the exit status is determined.
"""

import contextlib
import signal
from collections.abc import Callable, Iterator

from arealite.errors import InputError, RunError
from arealite.telemetry.console import complain

WARNING = signal.SIGUSR1
"""Slurm's, before the time limit."""

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, WARNING)
BAD_INPUT, FAILED = 2, 1


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


class StopSignals:
    def __init__(self) -> None:
        self.received: int | None = None
        self.is_ignoring = False
        self._is_patient = False

    def install(self) -> None:
        """Also handles a SIGINT that is inherited as ignored, as it is in a shell script's background job."""
        self.is_ignoring = False
        for number in (signal.SIGINT, signal.SIGTERM, WARNING):
            signal.signal(number, self._handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self._handle)

    def ignore_signals(self) -> None:
        """SIG_IGN, unlike a handler, lasts through the interpreter's shutdown and is inherited by child processes."""
        self.is_ignoring = True
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        self._is_patient = True
        try:
            yield
        finally:
            self._is_patient = False

    def check(self) -> None:
        if self.received:
            raise Interrupted(self.received)

    def _handle(self, number: int, frame: object) -> None:
        if self.is_ignoring:
            return
        # A closing terminal sends two hang-ups, and Slurm's warning is no reason to give up a save.
        is_urgent = number in (signal.SIGINT, signal.SIGTERM) if self.received else not self._is_patient
        self.received = self.received or number
        if is_urgent:
            raise Interrupted(number)


STOP = StopSignals()


def run_command(command: Callable[[], int | None]) -> int:
    """Runs an entry point and returns its exit status. The stop signals stay ignored, since the process exits next."""
    try:
        try:
            STOP.install()
            return command() or 0
        finally:
            STOP.ignore_signals()
    except (InputError, RunError) as error:
        complain(f"Error: {error}")
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except Interrupted as stop:
        STOP.ignore_signals()  # the signal may have interrupted the call above
        complain(f"Stopped by {signal.Signals(stop.number).name}.")
        return 128 + stop.number
