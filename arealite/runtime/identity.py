"""What a process's starter tells it about itself, through the environment."""

import functools
import os
import sys

KEY_VARIABLE = "AREALITE_KEY"
PROCESS_VARIABLE = "AREALITE_PROCESS"
LIFE_VARIABLE = "AREALITE_LIFE"
HOST_VARIABLE = "AREALITE_HOST"
USER_PATH_VARIABLE = "AREALITE_USER_PYTHONPATH"
"""PYTHONPATH as the user had it, for interpreters other than ours."""

LOOPBACK = "127.0.0.1"


@functools.cache
def run_key() -> str:
    """The run's random key, which every endpoint requires. It is never written down, and children do not inherit it."""
    return os.environ.pop(KEY_VARIABLE)


def own_name() -> str:
    return os.environ[PROCESS_VARIABLE]


def own_life() -> int:
    """How often this process has been restarted."""
    return int(os.environ[LIFE_VARIABLE])


def own_host() -> str:
    """The address to listen on."""
    return os.environ[HOST_VARIABLE]


def get_user_python_path() -> str:
    """The PYTHONPATH for an interpreter other than this one, which must not see this one's standard library."""
    return os.environ.get(USER_PATH_VARIABLE, os.environ.get("PYTHONPATH", ""))


def import_path() -> dict[str, str]:
    """Variables with which another process imports what this one does, also from a checkout that is not installed."""
    return {USER_PATH_VARIABLE: get_user_python_path(), "PYTHONPATH": os.pathsep.join(sys.path)}
