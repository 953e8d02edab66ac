"""The timeout of a test, as conftest.py and pyproject.toml set it up."""

import subprocess
import sys

import psutil
import pytest
from runs import ROOT, wait_until

HANGING_TESTS = """
import pathlib, subprocess, time
import pytest
from conftest import extend_timeout

def wait_for_grandchild():
    path = pathlib.Path(__file__).with_name("pids")
    with subprocess.Popen(["sh", "-c", 'sleep 600 & echo $! >>"$0"; wait', path]) as shell:
        shell.wait()

@pytest.fixture
def hanging_setup():
    wait_for_grandchild()

@pytest.fixture
def hanging_teardown():
    yield
    wait_for_grandchild()

def test_setup(hanging_setup):
    pass

def test_call():
    try:
        wait_for_grandchild()
    finally:
        time.sleep(600)

def test_teardown_after_failure(hanging_teardown):
    assert False

def test_download():
    with extend_timeout(600):
        time.sleep(3)
"""


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("worker_count", [0, 1])
def test_a_test_that_hangs_fails_and_its_processes_are_killed(tmp_path, worker_count):
    (path := tmp_path / "test_hanging.py").write_text(HANGING_TESTS)
    options = ["-c", ROOT / "pyproject.toml", "-p", "conftest", "-p", "no:cacheprovider", "--timeout=2"]
    command = [sys.executable, "-m", "pytest", *options, f"-n{worker_count}", f"--basetemp={tmp_path / 'inner'}", path]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300).stdout
    assert "2 failed, 1 passed, 2 errors" in output, output
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert len(pids) == 3
    wait_until(lambda: not any(map(is_alive, pids)), 30)
