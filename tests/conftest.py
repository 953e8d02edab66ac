import asyncio
import contextlib
import inspect
import os
import re
import signal
import subprocess
from unittest import mock

import psutil
import pytest
import pytest_timeout

from arealite.runtime.signals import STOP, STOP_SIGNALS

pytest.register_assert_rewrite("reference_ppo", "runs", "servers")

os.environ.setdefault("OMP_NUM_THREADS", "1")  # with more, two workers spin for each other
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

DOWNLOAD_TIMEOUT_SECONDS = 4 * 3600
TIMEOUT_SETTINGS = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slow variations that CI leaves out")
    parser.addoption("--sglang-python", help="with -m gpu: the interpreter that has SGLang, if not this one")
    parser.addoption("--rehearse", action="store_true", help="with -m gpu: try those tests themselves on the CPU")


def _asks_for_gpu_tests(config):
    return bool(re.search(r"(?<!not )\bgpu\b", config.option.markexpr))


def _count_gpus():
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The two kinds of test never share a process, since running Megatron on a CPU changes torch."""
    if _asks_for_gpu_tests(config):
        config.option.numprocesses = 0  # SGLang takes nearly all of a GPU's memory
        config.option.reportchars += "s"
    if config.option.rehearse or not _asks_for_gpu_tests(config):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not _count_gpus():
        raise pytest.UsageError(
            "-m gpu needs a GPU, and torch sees none. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that torch is a "
            "CUDA build. To try the tests themselves on the CPU, add --rehearse."
        )


def pytest_collection_modifyitems(config, items):
    for marker, is_wanted in (("thorough", config.option.thorough), ("gpu", _asks_for_gpu_tests(config))):
        if not is_wanted:
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]
    timeout = pytest_timeout.get_env_settings(config).timeout
    for item in items:
        # A nested run gets longer than its own tests, so that it reports which of them timed out.
        if any(map(item.get_closest_marker, ("thorough", "gpu"))) or item.path.name == "test_clusters.py":
            item.add_marker(pytest.mark.timeout(2 * timeout))


def _kill_children(excluded):
    """Kills the child processes that are not in `excluded`, and their descendants."""
    for child in set(psutil.Process().children()) - excluded:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (child, *child.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer(item, settings):
    """A timeout also kills the processes that the test started, or `with Popen(...)` would wait for them forever."""
    result = yield
    if settings.method != "signal":
        return result
    item.stash[TIMEOUT_SETTINGS] = settings
    fail_test, earlier_children = signal.getsignal(signal.SIGALRM), set(psutil.Process().children())

    def handle_timeout(number, frame):
        __tracebackhide__ = True
        try:
            fail_test(number, frame)  # returns if a debugger is attached
        except BaseException:
            _kill_children(excluded=earlier_children)
            raise

    signal.signal(signal.SIGALRM, handle_timeout)
    # The timer repeats, because a `finally` block can hang too and an event loop can catch the exception.
    signal.setitimer(signal.ITIMER_REAL, settings.timeout, min(settings.timeout, 60))
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """pytest-timeout cancels the timer when a test fails, which would leave its teardown without a timeout."""
    if TIMEOUT_SETTINGS in item.stash and not signal.getitimer(signal.ITIMER_REAL)[0]:
        item.config.hook.pytest_timeout_set_timer(item=item, settings=item.stash[TIMEOUT_SETTINGS])


@contextlib.contextmanager
def extend_timeout(seconds):
    """Gives the block a timeout of its own, and does not count its duration against the test's."""
    remaining, interval = signal.getitimer(signal.ITIMER_REAL)
    if remaining:
        signal.setitimer(signal.ITIMER_REAL, seconds, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, remaining, interval)


@pytest.fixture(autouse=True)
def restore_environment():
    """An entry point that a test calls in this process exports variables such as PYTHONPATH."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def restore_signal_handlers():
    """An entry point that a test calls in this process leaves the stop signals ignored, which children inherit."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    STOP.received, STOP.is_ignoring = None, False
    for number, handler in handlers.items():
        if handler is not None:  # None is a handler that was installed from C
            signal.signal(number, handler)


def _gpus_needed(item):
    return max((count for marker in item.iter_markers("gpu") for count in marker.args or [1]), default=0)


def pytest_runtest_setup(item):
    if not (needed := _gpus_needed(item)):
        return
    if item.config.option.rehearse:
        if "gpus" not in item.fixturenames:
            pytest.skip("has a twin on the CPU among the other tests")
    elif needed > _count_gpus():
        pytest.skip(f"needs {needed} GPUs")


@pytest.fixture
def gpus(request):
    """How many the test is to use. In a rehearsal, none."""
    return 0 if request.config.option.rehearse else _gpus_needed(request.node)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run `async def` tests. One that hangs fails."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    asyncio.run(asyncio.wait_for(pyfuncitem.obj(**arguments), 120))
    return True


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    return tiny.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def sglang_python(request):
    """The real SGLang, installed the first time."""
    script = request.config.rootpath / "scripts" / "make-sglang"
    with extend_timeout(DOWNLOAD_TIMEOUT_SECONDS):
        result = subprocess.run([script, "--cpu"], stdout=subprocess.PIPE, text=True)
    if result.returncode == 125:
        pytest.skip("SGLang needs Python 3.13 or 3.12. Name one in SGLANG_PYTHON.")
    result.check_returncode()
    return result.stdout.strip()


@pytest.fixture(scope="session")
def smollm():
    import huggingface_hub

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        with extend_timeout(DOWNLOAD_TIMEOUT_SECONDS):
            huggingface_hub.hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name


@pytest.fixture
def shared_data(request):
    folder = request.config.rootpath.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder
