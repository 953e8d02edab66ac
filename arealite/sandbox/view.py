"""What a program sees of the host: the interpreter and libraries, read-only. Nothing else is mounted."""

import functools
import os
import site
import sys
from pathlib import Path

from arealite.sandbox import startup

_SYSTEM = ["/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"]
_DEVICES = ["/dev/null", "/dev/urandom"]


def _user_packages() -> list[str]:
    return [site.getusersitepackages()] if site.ENABLE_USER_SITE else []


@functools.cache
def mounts() -> tuple[str, ...]:
    """Arguments for bubblewrap. Of a prefix, only the libraries show: the rest may be a project or a home."""
    binary = os.path.realpath(sys.executable)
    prefixes = {sys.prefix, sys.base_prefix, sys.base_exec_prefix, os.path.realpath(sys.base_prefix)}
    wanted = {os.path.join(prefix, name) for prefix in prefixes for name in ("lib", sys.platlibdir, "pyvenv.cfg")}
    wanted |= {*_SYSTEM, binary, *site.getsitepackages(), *_user_packages()}
    paths = sorted(Path(path) for path in wanted if os.path.exists(path))
    entries = [("--ro-bind", str(path), str(path)) for path in paths if not set(path.parents).intersection(paths)]
    entries += [("--dev-bind", device, device) for device in _DEVICES]
    # A real /proc tells of the host, and containers refuse to mount one. The loader needs this link for $ORIGIN.
    entries += [("--symlink", binary, "/proc/self/exe"), ("--symlink", "/tmp", "/dev/shm")]
    if binary != sys.executable:
        entries.append(("--symlink", binary, sys.executable))
    # The folders that bubblewrap makes unasked are closed to other users.
    folders = sorted({str(parent) for *_, target in entries for parent in Path(target).parents[:-1]})
    return tuple(word for entry in (*(("--dir", folder) for folder in folders), *entries) for word in entry)


def environment() -> dict[str, str]:
    return {
        "HOME": "/tmp",
        "PATH": os.path.dirname(sys.executable),
        "LD_LIBRARY_PATH": os.path.join(sys.base_prefix, "lib"),
        "PYTHONPATH": os.pathsep.join([os.path.dirname(startup.PATH), *_user_packages()]),
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONINTMAXSTRDIGITS": "0",
        "PYTHONDONTWRITEBYTECODE": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
    }
