"""The interpreter that has SGLang, and checking it before a run starts."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from arealite.config.sglang import RESERVED_FLAGS, SGLangConfig
from arealite.errors import InputError
from arealite.generation.sglang.flags import CPU_ENVIRONMENT, as_words, user_flags
from arealite.runtime.identity import get_user_python_path

SCRIPTS = Path(__file__).parent
_SUPPORTED = re.compile(r"1\.0\.[1-9][0-9]*([.+].*)?")
_VERSION = "import importlib.metadata as m; print(next((d.version for d in m.distributions(name='sglang')), ''))"
_NCCL_VERSION = "import torch; print(torch.cuda.nccl.version()[:3])"
_PATIENCE_SECONDS = 600


def interpreter(config: SGLangConfig, image: str | None = None) -> str:
    """Links are not followed, since that would leave a virtual environment. One in an image cannot be looked for."""
    if image:
        return config.python or sys.executable
    found = shutil.which(os.path.expanduser(config.python)) if config.python else sys.executable
    if not found:
        raise InputError(f"actor.sglang.python={config.python}: no such program.")
    return os.path.abspath(found)


def check_version(version: str, owner: str) -> None:
    if not _SUPPORTED.fullmatch(version):
        raise InputError(f"{owner} has SGLang {version}, which is not supported. Use 1.0.1, or a later 1.0.x.")


def check_install(config: SGLangConfig, on_cpu: bool, python: list[str]) -> str:
    """`python` is the command that runs its interpreter. Returns SGLang's version."""
    owner = f"actor.sglang.python={config.python}" if config.python else "This interpreter"
    if not (version := _ask(python, owner, ["-c", _VERSION])):
        raise InputError(
            f"{owner} has no SGLang. Run scripts/make-sglang, or install sglang==1.0.1 on Python 3.13 or 3.12 and "
            "name that interpreter in actor.sglang.python."
        )
    check_version(version, owner)
    if (flags := user_flags(config, 1)) == user_flags(SGLangConfig(), 1):
        return version  # loading SGLang's parser takes seconds
    names = {as_words(name, True)[0]: name for name in flags}
    words = json.dumps({flag: as_words(name, flags[name]) for flag, name in names.items()})
    reply = _ask(python, owner, [str(SCRIPTS / "try_flags.py")], words, CPU_ENVIRONMENT if on_cpu else {})
    for flag, verdict in json.loads(reply).items():
        if fault := verdict.get("fault") or RESERVED_FLAGS.get(verdict["setting"]):
            key = f"extra_args.{names[flag]}" if names[flag] in config.extra_flags else names[flag]
            raise InputError(f"actor.sglang.{key}={flags[names[flag]]}: {fault}.")
    return version


def have_one_nccl(first: list[str], second: list[str]) -> bool:
    """NCCL refuses a group whose ranks differ in version, and each torch brings its own."""
    return first == second or len({_ask(python, python[-1], ["-c", _NCCL_VERSION]) for python in (first, second)}) == 1


def _ask(
    python: list[str], owner: str, arguments: list[str], text: str = "", environment: dict[str, str] | None = None
) -> str:
    """The last line that the interpreter prints."""
    try:
        result = subprocess.run(
            [*python, "-P", *arguments],
            input=text,
            env={**os.environ, "PYTHONPATH": get_user_python_path(), **(environment or {})},
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{owner}: {error}") from None
    if result.returncode:
        last = result.stderr.strip().rpartition("\n")[2]
        raise InputError(f"{owner} cannot run SGLang: {last}")
    return result.stdout.removesuffix("\n").rpartition("\n")[2]
