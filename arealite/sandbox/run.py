"""Run a Python program in isolation. Time, output and total memory are watched from outside, out of its reach."""

import contextlib
import dataclasses
import os
import selectors
import time
from dataclasses import dataclass

import psutil

from arealite.config.sandbox import SandboxConfig
from arealite.errors import InputError, RunError
from arealite.sandbox.launch import START_SECONDS, Sandbox, launch

OVERHEAD_SECONDS = START_SECONDS + 10  # the most that a run takes beyond sandbox.timeout
_POLL_SECONDS = 0.1
_INODE_BYTES = 1024
_LIMITS = {
    "timeout": "The program ran for more than {:g} s (sandbox.timeout).",
    "memory_mb": "The program needed more than {} MiB of memory (sandbox.memory_mb).",
    "max_processes": "The program needed more than {} processes and threads (sandbox.max_processes).",
    "max_output_kb": "The program printed more than {} KiB (sandbox.max_output_kb).",
    "folder_mb": "The program wrote more than {} MiB of files (sandbox.folder_mb).",
}
_SYMPTOMS = {  # of the caps that the kernel holds, in the last line of a traceback
    "MemoryError": "memory_mb",
    "Resource temporarily unavailable": "max_processes",
    "No space left on device": "folder_mb",
    "File too large": "folder_mb",
}
_PROBE = "import json, threading; threading.Thread(target=print, args=[json.load(open(0))]).start()"
_ADVICE = """Model-written code is never run without isolation, which needs Linux 5.14 or later and:
- bubblewrap: `apt install bubblewrap`, or conda-forge's package of that name.
- User namespaces: `sysctl user.max_user_namespaces` must be above 0, and kernel.unprivileged_userns_clone not 0.
- On Ubuntu 23.10 and later, an AppArmor profile that allows `userns` for bwrap, or
  `sysctl kernel.apparmor_restrict_unprivileged_userns=0`.
- In Docker, `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`.
- For root, a Python installation that the user `nobody` (65534) can read.
See docs/isolation.md."""


@dataclass(frozen=True)
class Outcome:
    stdout: str
    stderr: str
    status: int | None  # None if it was stopped at a cap; 128 + n if signal n ended it
    limit: str  # a sentence that names the cap that ended it, or ""


def run_python(code: str, stdin: str, config: SandboxConfig) -> Outcome:
    """Blocks, and may be called from many threads. A failure of the sandbox, not of the program, raises RunError."""
    output = bytearray(), bytearray()
    try:
        with launch(code, stdin, config) as sandbox:
            cap = _watch(sandbox, output, config)
            status = None if cap else sandbox.bwrap.wait()
    except OSError as error:
        raise RunError(f"The sandbox failed: {error}") from error
    if status is not None and status < 0:
        raise RunError(f"The sandbox was ended from outside, by signal {-status}.")
    stdout, stderr = (data.decode(errors="replace") for data in output)
    if status:
        # Finalizers that fail at exit, such as an unclosed Pool's, print after the uncaught exception.
        last_lines = [part.rstrip().rpartition("\n")[2] for part in stderr.split("\nException ignored ")]
        cap = next((name for line in last_lines for symptom, name in _SYMPTOMS.items() if symptom in line), "")
    return Outcome(stdout, stderr, status, _LIMITS[cap].format(getattr(config, cap)) if cap else "")


def check_isolation(config: SandboxConfig) -> None:
    # Before Linux 5.14 the user's other processes count against the cap, so the probe's thread cannot start.
    roomy = dataclasses.replace(config, timeout=max(config.timeout, 30), max_processes=max(config.max_processes, 2))
    try:
        outcome = run_python(_PROBE, "42", roomy)
    except RunError as error:
        raise InputError(f"{error}\n{_ADVICE}") from error
    if (outcome.status, outcome.stdout) != (0, "42\n"):
        raise InputError(f"A trial program failed in the sandbox: {outcome.limit or outcome.stderr[-300:]}\n{_ADVICE}")


def _watch(sandbox: Sandbox, output: tuple[bytearray, bytearray], config: SandboxConfig) -> str:
    """Collect stdout and stderr until the sandbox ends. Returns the cap that the program went over first, if any."""
    deadline, next_poll = time.monotonic() + config.timeout, time.monotonic() + _POLL_SECONDS
    room = config.max_output_kb << 10
    with selectors.PollSelector() as selector:
        for pipe, data in zip((sandbox.bwrap.stdout, sandbox.bwrap.stderr), output, strict=True):
            assert pipe
            selector.register(pipe, selectors.EVENT_READ, data)
        while selector.get_map():  # the guard holds both open, whatever the program closes
            for key, _ in selector.select(min(deadline, next_poll) - time.monotonic()):
                if not (chunk := os.read(key.fd, 1 << 16)):
                    selector.unregister(key.fd)
                key.data.extend(chunk[:room])
                if (room := room - len(chunk)) < 0:
                    return "max_output_kb"
            if time.monotonic() >= deadline:
                return "timeout"
            if time.monotonic() >= next_poll:
                if _holds_more(sandbox.guard, config.memory_mb << 20):
                    return "memory_mb"
                next_poll = time.monotonic() + _POLL_SECONDS
    return ""


def _holds_more(guard: psutil.Process, cap: int) -> bool:
    """Whether the program's processes and files together are over the cap. RLIMIT_DATA holds only for each process."""
    try:
        folder = os.statvfs(f"/proc/{guard.pid}/root/tmp")
        processes = list(map(_living_thread, guard.children(recursive=True)))
    except (OSError, psutil.NoSuchProcess):
        if _size(guard, exact=False):  # it is not just exiting
            raise
        return False
    cap -= (folder.f_blocks - folder.f_bfree) * folder.f_frsize + (folder.f_files - folder.f_ffree) * _INODE_BYTES
    # The resident size is quick to read, but counts pages that a fork shares once for each process.
    return all(sum(_size(process, exact) for process in processes) > cap for exact in (False, True))


def _living_thread(process: psutil.Process) -> psutil.Process:
    """Once its first thread has exited, a process shows its memory only through the others."""
    with contextlib.suppress(psutil.NoSuchProcess, OSError):
        if process.status() == psutil.STATUS_ZOMBIE:
            threads = map(int, os.listdir(f"/proc/{process.pid}/task"))
            return next((psutil.Process(thread) for thread in threads if thread != process.pid), process)
    return process


def _size(process: psutil.Process, exact: bool) -> int:
    with contextlib.suppress(psutil.NoSuchProcess):
        with contextlib.suppress(psutil.AccessDenied):
            if exact:
                return process.memory_full_info().pss
        return process.memory_info().rss
    return 0
