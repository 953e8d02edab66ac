"""The entry point of a run's processes: `python -m arealite.runtime.role MODULE INDEX RUN_DIRECTORY`."""

import contextlib
import gc
import importlib
import logging
import os
import resource
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from arealite.errors import RunError
from arealite.runtime.board import Board
from arealite.runtime.directory import RunDirectory
from arealite.runtime.identity import own_host, own_name, run_key
from arealite.runtime.job import load_job
from arealite.runtime.lives import Lives
from arealite.runtime.lock import RunLock
from arealite.runtime.pulse import start_pulse
from arealite.runtime.user_code import set_default_start_method
from arealite.telemetry.prometheus import BOARD_PREFIX, serve_metrics


def run(module: str, index: str, path: str) -> NoReturn:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("arealite").setLevel(logging.INFO)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each response in flight has a socket
    run_key()
    set_default_start_method()
    directory = RunDirectory(Path(path))
    lock = RunLock(directory.lock)
    lock.share()
    lives, status = Lives(directory.lives), 1
    start_pulse(lives)
    try:
        gc.disable()  # imports make many objects, all lasting
        role = importlib.import_module(module)
        gc.freeze()
        gc.enable()
        if (job := load_job(directory)).config.metric_discovery_port:
            address = serve_metrics(job.config.metric_host or own_host())
            Board(directory.addresses).post(f"{BOARD_PREFIX}{own_name()}", address)
        role.main(job, int(index))
        status = 0
    except RunError as error:
        print(error, file=sys.stderr)
        with contextlib.suppress(OSError):  # the log has it too
            lives.leave_last_words(own_name(), str(error))
    except Exception:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    # Leave at once. A normal exit waits for threads and sockets, and peers that fail meanwhile would take the blame.
    os._exit(status)


if __name__ == "__main__":
    run(*sys.argv[1:])
