import dataclasses
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from arealite.config.sandbox import SandboxConfig
from arealite.errors import InputError, RunError
from arealite.sandbox import launch, view
from arealite.sandbox.run import check_isolation, run_python

ROOT = Path(__file__).parents[1]
CONFIG = SandboxConfig(timeout=30, memory_mb=256, max_processes=8, max_output_kb=64, folder_mb=4)
COUNT_FORKS = """
import os, time
count = 1
try:
    while count < 40:
        if not os.fork():
            time.sleep(60)
        count += 1
except BlockingIOError:
    pass
print(count)
"""
CACHED_RECURSION = """
import functools, sys, threading
sys.setrecursionlimit(10**6)
@functools.cache
def get_depth(n): return n and get_depth(n - 1) + 1
"""


@pytest.fixture(scope="module")
def isolation():
    try:
        check_isolation(SandboxConfig())
    except InputError as error:
        if os.environ.get("REQUIRE_CLUSTERS"):
            raise
        pytest.skip(str(error))


pytestmark = pytest.mark.usefixtures("isolation")


def run(code, stdin="", **changes):
    """Run a program, and show that it leaves nothing behind and that the next one is unharmed."""
    before = set(psutil.Process().children(recursive=True))
    outcome = run_python(code, stdin, dataclasses.replace(CONFIG, **changes))
    assert set(psutil.Process().children(recursive=True)) <= before
    assert run_python("import os; print(any(map(os.path.isfile, os.listdir())))", "", CONFIG).stdout == "False\n"
    return outcome


def refused(*statements):
    code = f"for line in {statements!r}:\n try: exec(line)\n except OSError: pass\n else: print(line)"
    outcome = run(code)
    assert (outcome.stdout, outcome.stderr, outcome.status) == ("", "", 0)


def test_a_program_reads_writes_and_exits():
    outcome = run("import os, sys; print(input(), os.fstat(0).st_size, __name__); sys.exit('no')", "é\n")
    assert dataclasses.astuple(outcome) == ("é 3 __main__\n", "no\n", 1, "")


def test_a_traceback_shows_only_the_program():
    stderr = run("x = 1\nx / 0").stderr
    assert stderr.count("File") == 1 and "line 2" in stderr and "ZeroDivisionError" in stderr


def test_libraries_and_pools_work():
    code = "import multiprocessing as m, numpy, sympy\nprint(numpy.ones(3) @ numpy.ones(3), m.Pool(2).map(abs, [-1]))"
    assert run(code).stdout == "3.0 [1]\n"


def assert_prints(code, expected, **changes):
    outcome = run_python(code, "", dataclasses.replace(CONFIG, **{"memory_mb": 1024, **changes}))
    assert (outcome.stdout, outcome.status) == (f"{expected}\n", 0), outcome.stderr[-1000:]


@pytest.mark.parametrize(
    "code",
    [
        "print(__import__('multi' + 'processing').Pool(1).apply(abs, [-1]))",
        "from concurrent.futures import ProcessPoolExecutor as P; print(P(1).submit(abs, -1).result())",
        "import multiprocessing as m; print(m.get_context().Pool(1).apply(abs, [-1]))",
        "import multiprocessing as m; m.set_start_method('fork'); print(m.Pool(1).apply(abs, [-1]))",
        "import multiprocessing as m; q = m.Queue(); m.Process(target=lambda: q.put(1)).start(); print(q.get())",
        "import multiprocessing as m, threading as t\n"
        "t.Thread(target=lambda: [t.main_thread().join(), print(m.Pool(1).apply(abs, [-1]))]).start()",
    ],
    ids=["indirect import", "executor", "get_context", "set_start_method", "closure", "after the main thread"],
)
def test_processes_start_by_fork(code):
    assert_prints(code, 1)


@pytest.mark.parametrize(
    ("code", "depth"),
    [
        ("print(get_depth(N))", 240_000),
        ("def f(n): return n and max(f(n - 1) + 1 for _ in [0])\nprint(f(N))", 190_000),
        ("def f(n): return n and sorted([n - 1], key=f)[0] + 1\nprint(f(N))", 24_000),
        ("a = b = 0\nfor _ in range(N): a, b = [a], [b]\nprint(a == b and N)", 200_000),
        ("threading.Thread(target=lambda: print(get_depth(N))).start()", 15_000),
        ("threading.stack_size(64 << 20); threading.Thread(target=lambda: print(get_depth(N))).start()", 130_000),
        ("import multiprocessing as m; print(m.Pool(1).apply(get_depth, [N]))", 50_000),
        (
            "import multiprocessing as m\n"
            "if __name__ == '__main__': print(m.get_context('spawn').Pool(1).apply(get_depth, [N]))",
            50_000,
        ),
        ("import resource as r; r.setrlimit(r.RLIMIT_STACK, (r.RLIM_INFINITY,) * 2); print(get_depth(N))", 50_000),
        ("import resource as r; r.setrlimit(r.RLIMIT_STACK, (8 << 20,) * 2); print(get_depth(N))", 50_000),
    ],
    ids=["cache", "max", "sorted", "lists", "thread", "stack_size", "fork", "spawn", "raised limit", "lowered limit"],
)
def test_recursion_through_c_is_deep(code, depth):
    assert_prints(f"{CACHED_RECURSION}N = {depth}\n{code}", depth)


def test_a_long_linked_list_is_deallocated_in_a_thread():
    code = """
import threading
class Node:
    def __init__(self, tail): self.tail = tail
def build_list():
    head = None
    for _ in range(600_000): head = Node(head)
    del head
    print("deallocated")
threading.Thread(target=build_list).start()
"""
    assert_prints(code, "deallocated")


@pytest.mark.parametrize(("stack_mb", "thread_count", "allocated_mb"), [(0, 7, 120), (16, 7, 40), (16, 1, 210)])
def test_thread_stacks_leave_memory_for_the_program(stack_mb, thread_count, allocated_mb):
    code = f"""
import threading
data, barrier = bytes({allocated_mb} << 20), threading.Barrier({thread_count + 1})
threading.stack_size({stack_mb} << 20)
for _ in range({thread_count}): threading.Thread(target=barrier.wait, daemon=True).start()
barrier.wait()
print(threading.stack_size() >> 20)
"""
    assert_prints(code, stack_mb, memory_mb=256)


def test_infinite_recursion_prints_a_traceback():
    outcome = run("import sys; sys.setrecursionlimit(10**6)\ndef f(): f()\nf()", memory_mb=1024)
    assert outcome.status == 1 and "line 2, in f" in outcome.stderr
    assert outcome.stderr.splitlines()[-1].startswith("RecursionError: maximum recursion depth")


@pytest.mark.parametrize(
    "code",
    [
        "bytearray(1 << 30)",
        "while True: kept.append(bytes(70_000))",
        "import multiprocessing as m; m.Pool(1).apply(bytearray, [1 << 30])",
    ],
    ids=["large allocation", "small allocations", "pool worker"],
)
def test_a_memory_error_keeps_stdout_and_the_traceback(code):
    outcome = run(f"print('buffered'); kept = []\n{code}", memory_mb=128)
    assert (outcome.stdout, outcome.status) == ("buffered\n", 1) and "sandbox.memory_mb" in outcome.limit
    assert '"/main.py", line 2' in outcome.stderr and "lost sys.stderr" not in outcome.stderr


def test_a_memory_error_in_a_thread_prints_a_traceback():
    code = "import threading; kept = []\ndef f():\n while True: kept.append(bytes(70_000))\n"
    stderr = run(f"{code}threading.Thread(target=f).start()", memory_mb=128).stderr
    assert "line 3, in f" in stderr and stderr.endswith("\nMemoryError\n")


def test_the_limit_is_reported_when_small_objects_exhaust_memory():
    assert "sandbox.memory_mb" in run("kept = []\nwhile True: kept.append([0] * 10)", memory_mb=64).limit


def test_the_limit_is_reported_when_a_finalizer_fails_at_exit():
    outcome = run("class A:\n def __del__(self): 1 / 0\na = A(); bytearray(1 << 30)")
    assert "ZeroDivisionError" in outcome.stderr.splitlines()[-1] and "sandbox.memory_mb" in outcome.limit


def test_an_interpreter_that_cannot_be_configured_is_an_error(monkeypatch):
    monkeypatch.setattr(launch, "_STARTUP", launch._STARTUP.replace("PyThreadState_Get", "AbsentFunction"))
    with pytest.raises(RunError, match=r"cannot be configured.*AbsentFunction"):
        run_python("pass", "", CONFIG)


def test_threads_each_get_their_own_run():
    with ThreadPoolExecutor(4) as pool:
        outcomes = pool.map(lambda text: run_python("print(input())", text, CONFIG), "abcd")
    assert "".join(outcome.stdout for outcome in outcomes) == "a\nb\nc\nd\n"


def test_a_loop_is_stopped():
    outcome = run("import os; os.close(1); os.close(2)\nwhile True: pass", timeout=0.2)
    assert outcome.status is None and "sandbox.timeout" in outcome.limit


def test_forks_are_capped():
    assert run(COUNT_FORKS).stdout == "8\n"  # only now is the endless one safe to try
    assert "sandbox.timeout" in run("import os\nwhile True:\n try: os.fork()\n except OSError: pass", timeout=0.2).limit
    assert "sandbox.max_processes" in run("import os, time\nwhile os.fork(): pass\ntime.sleep(60)").limit


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_printing_is_capped(stream):
    outcome = run(f"import sys\nwhile True: print('x' * 99, file=sys.{stream})")
    assert "sandbox.max_output_kb" in outcome.limit and len(getattr(outcome, stream)) == 64 << 10


@pytest.mark.parametrize(
    "code",
    [
        "kept = []\nwhile True: kept.append(bytearray(1 << 20))",
        "import os, time; os.fork(); os.fork(); kept = b'x' * (30 << 20); time.sleep(60)",
        "import time; open('f', 'wb').write(b'x' * (40 << 20)); kept = b'x' * (40 << 20); time.sleep(60)",
        "import ctypes, os, threading, time; os.fork(); os.fork()\n"
        "threading.Thread(target=lambda: [time.sleep(0.1), b'x' * (30 << 20), time.sleep(60)]).start()\n"
        "ctypes.CDLL(None).pthread_exit(0)",
    ],
    ids=["one process", "many processes", "files", "first thread gone"],
)
def test_memory_is_capped(code):
    assert "sandbox.memory_mb" in run(code, memory_mb=64, folder_mb=64).limit


def test_memory_cannot_be_held_unseen():
    libc = "import ctypes, os; ctypes.CDLL(None).{} < 0 and os.close(-1)"
    calls = ["memfd_create(b'x', 0)", "shmget(0, 4096, 0o600)", "unshare(0x10000000)"]
    refused("import mmap; mmap.mmap(-1, 4096)", *map(libc.format, calls))


def test_the_folder_is_capped():
    code = "for name in range(100):\n with open(str(name), 'wb') as file: file.write(bytes(1 << 20))"
    assert re.search(r"sandbox\.(folder|memory)_mb", run(code, memory_mb=64).limit)  # old bubblewraps: memory


def test_nothing_outside_the_folder_is_writable(tmp_path):
    name = uuid.uuid4().hex
    folders = [tmp_path, "/", "/dev", "/usr/lib", Path(pytest.__file__).parent]
    refused(*(f"open('{folder}/{name}', 'w')" for folder in folders), "import os; os.write(0, b'x')")
    assert run(f"open('/tmp/{name}', 'w')").status == 0
    assert not Path("/tmp", name).exists()


def test_the_users_files_and_variables_are_hidden(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("hunter2")
    monkeypatch.setenv("SECRET", "hunter2")
    refused(*(f"import os; os.stat('{path}')" for path in (secret, __file__, "/etc/passwd", "/proc/1/environ")))
    with open(secret) as file:
        os.set_inheritable(file.fileno(), True)
        refused(*(f"import os; os.fstat({fd})" for fd in range(3, file.fileno() + 30)))
    outcome = run("import os; print(os.environ)")
    assert "HOME" in outcome.stdout and "hunter2" not in outcome.stdout


@pytest.mark.parametrize("kind", ["tcp", "unix", "abstract"])
def test_a_listener_cannot_be_reached(kind, tmp_path):
    address = {"tcp": ("127.0.0.1", 0), "unix": str(tmp_path / "s"), "abstract": f"\0{uuid.uuid4()}"}[kind]
    with socket.socket(socket.AF_INET if kind == "tcp" else socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        listener.setblocking(False)
        refused(f"import socket; socket.socket({listener.family:d}).connect({listener.getsockname()!r})")
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_nothing_outlives_a_killed_caller():
    program = "import os, time; os.fork() or os.setsid(); time.sleep(60)"
    code = f"from arealite.sandbox.run import *; run_python({program!r}, '', SandboxConfig(timeout=60))"
    with psutil.Popen([sys.executable, "-c", code], cwd=ROOT) as caller:
        while len(inside := caller.children(recursive=True)) < 4:
            assert caller.poll() is None
            time.sleep(0.02)
        caller.kill()
    deadline = time.monotonic() + 20
    while any(map(_is_alive, inside)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_callers_soft_limit_is_not_the_programs():
    old = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (1 << 30), old[1]))
    try:
        outcome = run("import resource as r; print(r.getrlimit(r.RLIMIT_DATA))", memory_mb=1 << 20)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, old)
    assert outcome.stdout == f"{(1 << 40, 1 << 40)}\n"


@pytest.mark.skipif(os.getuid() != 0, reason="the other tests already run as an ordinary user")
def test_caps_hold_for_an_ordinary_user():
    """The interpreter may lie where only root can reach it, so the user gets a view with open folders."""
    hog = "import os, time; os.fork(); os.fork(); kept = b'x' * (30 << 20); time.sleep(60)"
    code = f"""
import os, sys
sys.path.insert(0, '/code')
os.setgroups([]); os.setgid(54321); os.setuid(54321)
import ctypes; ctypes.CDLL(None).prctl(4, 1)  # dumpable again, as after a login
from arealite.sandbox.run import *
print(run_python({COUNT_FORKS!r}, '', SandboxConfig(max_processes=8)).stdout, end='')
print(run_python({hog!r}, '', SandboxConfig(memory_mb=64)).limit)
print(run_python({CACHED_RECURSION + "print(get_depth(50000))"!r}, '', SandboxConfig()).stdout, end='')
"""
    bwrap = shutil.which("bwrap")
    mounts = [word.replace("/proc/self", "/unused") for word in view.mounts()]
    command = [bwrap, "--cap-add", "ALL", "--tmpfs", "/tmp", "--chmod", "1777", "/tmp", *mounts]
    command += ["--bind", "/proc", "/proc", "--dir", "/code", "--ro-bind", ROOT / "arealite", "/code/arealite"]
    command += ["--ro-bind", bwrap, "/code/bwrap", sys.executable, "-c", code]
    result = subprocess.run(command, env={"PATH": "/code"}, capture_output=True, text=True)
    assert result.stdout.startswith("8\n") and "sandbox.memory_mb" in result.stdout, result.stderr
    assert result.stdout.endswith("\n50000\n")


@pytest.mark.parametrize("script", [None, "echo 'bwrap: No permissions to create new namespace' >&2; exit 1"])
def test_without_isolation_nothing_runs(script, tmp_path, monkeypatch):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RunError, match="No permissions" if script else "no bwrap"):
        run_python("pass", "", CONFIG)
    with pytest.raises(InputError, match=r"(?s)apt install bubblewrap.*namespaces.*AppArmor.*seccomp"):
        check_isolation(CONFIG)
