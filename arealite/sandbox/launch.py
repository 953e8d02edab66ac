"""Start bubblewrap around a program, and leave nothing of it running."""

import contextlib
import ctypes
import functools
import json
import math
import os
import resource
import select
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from arealite.config.sandbox import SandboxConfig
from arealite.errors import RunError
from arealite.sandbox import guard, seccomp, startup, view

START_SECONDS = 15
_NOBODY = 65534
_GUARD = Path(guard.__file__).read_text()
_STARTUP = Path(startup.__file__).read_text()
_ISOLATION = ["--unshare-all", "--unshare-user", "--as-pid-1", "--new-session", "--hostname", "sandbox"]


@dataclass(frozen=True)
class Sandbox:
    bwrap: subprocess.Popen[bytes]  # exits only after every process inside has
    guard: psutil.Process


@contextlib.contextmanager
def launch(code: str, stdin: str, config: SandboxConfig) -> Iterator[Sandbox]:
    """Yields once every cap is set, so whatever fails later is the program's doing."""
    user = _other_user()
    with contextlib.ExitStack() as stack:
        files = [_file(stack, text.encode(errors="replace")) for text in (code, stdin, _STARTUP)]
        files.append(_file(stack, seccomp.compiled_filter()))
        (info, info_in), (mapped_out, mapped), (ready, ready_in), (lifeline, _) = (_pipe(stack) for _ in range(4))
        handed = [*files, info_in, ready_in, lifeline, mapped_out]
        # bubblewrap holds both ends of `info`, or our death would end it by SIGPIPE and strand its child.
        fds = [file.fileno() for file in (*handed, info)]
        command = _command(config, user, fds)
        null, pipe = subprocess.DEVNULL, subprocess.PIPE
        bwrap = stack.enter_context(
            subprocess.Popen(
                command, stdin=null, stdout=pipe, stderr=pipe, pass_fds=fds, env={}, start_new_session=True
            )
        )
        stack.callback(bwrap.kill)
        for file in handed:
            file.close()
        first = None
        try:
            if description := info.read():
                first = psutil.Process(json.loads(description)["child-pid"])
                stack.callback(_end, bwrap, first)
                _prepare(first.pid, user)
                _set_stack_limit(first.pid, config)
        except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            pass  # it has already failed, and stderr says why
        mapped.close()
        waiting = select.poll()
        waiting.register(ready, select.POLLIN)
        if not waiting.poll(START_SECONDS * 1000):
            raise RunError(f"The sandbox did not start within {START_SECONDS} s.")
        if not (ready.read(1) and first):
            lines = bwrap.communicate()[1].decode(errors="replace").strip().splitlines()
            raise RunError(f"The sandbox did not start: {lines[-1] if lines else f'status {bwrap.returncode}'}")
        yield Sandbox(bwrap, first)


def _command(config: SandboxConfig, user: int, fds: list[int]) -> list[str]:
    if not (bwrap := shutil.which("bwrap")):
        raise RunError("The sandbox needs bubblewrap, and there is no bwrap on PATH.")
    code, stdin, startup_source, calls, info, ready, lifeline, mapped = fds[:8]
    folder = min(config.folder_mb, config.memory_mb) << 20
    command: list[object] = [bwrap, *_ISOLATION, "--info-fd", info, "--seccomp", calls, "--cap-drop", "ALL"]
    if user:
        command += ["--userns-block-fd", mapped, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        command += ["--block-fd", mapped]
    if _can_size(bwrap):
        command += ["--size", folder]
    command += ["--tmpfs", "/tmp", *view.mounts(), "--file", code, guard.PROGRAM, "--file", stdin, guard.INPUT]
    command += ["--dir", os.path.dirname(startup.PATH), "--file", startup_source, startup.PATH]
    command += ["--remount-ro", "/", "--chdir", "/tmp"]
    for name, value in view.environment().items():
        command += ["--setenv", name, value]
    seconds = math.ceil(config.timeout) + START_SECONDS
    command += [sys.executable, "-c", _GUARD, ready, lifeline, max(fds), user, seconds]
    return list(map(str, [*command, config.memory_mb << 20, folder, config.max_processes]))


@functools.cache
def _can_size(bwrap: str) -> bool:
    """Ubuntu 22.04's bubblewrap cannot. There, the folder is held only by the cap on memory."""
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True).stdout


def _other_user() -> int:
    """The user that the guard must become, or 0. Root is exempt from RLIMIT_NPROC, also in a user namespace."""
    if os.getuid():
        return 0
    ranges = [map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return _NOBODY if any(start <= _NOBODY < start + count for start, _, count in ranges) else 0


def _prepare(pid: int, user: int) -> None:
    with contextlib.suppress(PermissionError):
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
    if user:  # root is mapped too, since the interpreter may lie in a folder that only root can enter
        Path(f"/proc/{pid}/uid_map").write_text(f"0 0 1\n{user} {user} 1\n")
        Path(f"/proc/{pid}/gid_map").write_text(f"{os.getgid()} {os.getgid()} 1\n{user} {user} 1\n")


def _set_stack_limit(pid: int, config: SandboxConfig) -> None:
    """Must precede the interpreter's execve, which is when the kernel reserves address space for the stack."""
    size = min(startup.MAIN_STACK_BYTES, config.memory_mb << 20)
    hard_limit = resource.getrlimit(resource.RLIMIT_STACK)[1]
    size = size if hard_limit == resource.RLIM_INFINITY else min(size, hard_limit)
    # Some conda-forge builds lack resource.prlimit.
    if ctypes.CDLL(None, use_errno=True).prlimit(pid, resource.RLIMIT_STACK, (ctypes.c_uint64 * 2)(size, size), None):
        raise OSError(ctypes.get_errno(), f"cannot set RLIMIT_STACK to {size} bytes: {os.strerror(ctypes.get_errno())}")


def _end(bwrap: subprocess.Popen[bytes], first: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        first.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        bwrap.wait(5)


def _file(stack: contextlib.ExitStack, data: bytes) -> IO[bytes]:
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(data)
    file.seek(0)
    return file


def _pipe(stack: contextlib.ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    read, write = os.pipe()
    return stack.enter_context(os.fdopen(read, "rb", 0)), stack.enter_context(os.fdopen(write, "wb", 0))
