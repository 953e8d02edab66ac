"""Functions that the user names in an option, as `file.py:name` or `module:name`."""

import functools
import importlib
import importlib.util
import inspect
import multiprocessing
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from arealite.config.options import user_path
from arealite.errors import InputError

_OUR_PACKAGES = ("configs.", "evaluation.", "experiments.")


class UserFunction(NamedTuple):
    function: Callable[..., Any]
    file: Path | None


def set_default_start_method() -> None:
    """Make `fork` the default of multiprocessing. Call it before anything in the process uses that default.

    A worker of `forkserver`, the default since Python 3.14, cannot import a user's file that is loaded by its path.
    Unlike set_start_method(), this lets the user's module call set_start_method() itself.
    """
    default_context = multiprocessing.context._default_context
    default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]


def find_function(key: str, reference: str) -> UserFunction:
    given = f"{key}={reference}"
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"{given}: must be file.py:name or module:name.")
    module = _load_module(source, given)
    function = getattr(module, name, None)
    if function is None or not callable(function):
        raise InputError(f"{given}: there is no function {name} in it.")
    return UserFunction(function, Path(file) if (file := getattr(module, "__file__", None)) else None)


def load_function(key: str, reference: str, *arguments: str) -> UserFunction:
    """`arguments` names what it will be called with."""
    found = find_function(key, reference)
    signature = inspect.signature(found.function)
    try:
        signature.bind(*arguments)
    except TypeError:
        raise InputError(f"{key}={reference}: must take ({', '.join(arguments)}), not {signature}.") from None
    return found


def _load_module(source: str, given: str) -> ModuleType:
    if source.startswith(_OUR_PACKAGES) and not source.endswith(".py"):  # the user's, which ours would hide
        source = source.replace(".", "/") + ".py"
    path, is_file = user_path(source), source.endswith(".py")
    if is_file and not os.path.isfile(path):
        raise InputError(f"{given}: no such file.")
    sys.path.append(str(path.parent if is_file else Path.cwd()))  # so that it can import its neighbours
    try:
        return _run_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{given}: importing it raised {type(error).__name__}: {error}") from None


@functools.cache
def _run_file(path: Path) -> ModuleType:
    """Once, however many of its functions are named."""
    known = importlib.util.find_spec(path.stem) if path.stem.isidentifier() and path.stem not in sys.modules else None
    is_importable = known and known.origin == str(path)  # then processes that it spawns can import it too
    name = path.stem if is_importable else f"arealite_user_{zlib.crc32(os.fsencode(path)):08x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
