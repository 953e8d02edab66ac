"""The `sitecustomize` module of a sandbox. It gives programs the same recursion depth and defaults on every Python.

Each interpreter in the sandbox imports it, including one that the program starts. It is compiled once for each test,
so it imports only extension modules: `_ctypes` loads in a fraction of the time of `ctypes`.
"""

import _thread
import os
import resource
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    _ctypes: Any  # its stubs describe only the use through `ctypes`
else:
    import _ctypes

PATH = "/startup/sitecustomize.py"
# A Python call through C takes about 1.2 KiB of stack on 3.14, and 0.5 KiB on the versions that contest code is for.
_STACK_SCALE = 3
MAIN_STACK_BYTES = _STACK_SCALE * (120 << 20)
_THREAD_STACK_BYTES = 8 << 20
# Python 3.13 defers nested deallocation only when the counter is nearly 0, so it must reach 0 before the stack is full.
_BYTES_PER_RECURSION_UNIT = 256

_Int: "Any" = type("_Int", (_ctypes._SimpleCData,), {"_type_": "i"})
_Word: "Any" = type("_Word", (_ctypes._SimpleCData,), {"_type_": "L"})


class _Function(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_PYTHONAPI


def _find_symbol(name: str) -> int:
    return _ctypes.dlsym(_ctypes.dlopen(None), name)


def _call_function(name: str, *arguments: object, result_type: type = _Int) -> int:
    function = _Function(_find_symbol(name))
    function.restype = result_type
    return function(*arguments)


def _get_thread_state() -> int:
    return _call_function("PyThreadState_Get", result_type=_Word)


def _set_recursion_counter(stack_bytes: int) -> None:
    """Python 3.12 and 3.13 limit C recursion by a counter in the thread state, whatever the size of the stack.

    No offset is assumed: the counter is the only field that Py_EnterRecursiveCall decrements.
    """
    fields = (_Int * 32).from_address(_get_thread_state())
    before = fields[:]
    _call_function("Py_EnterRecursiveCall", b"")
    during = fields[:]
    _call_function("Py_LeaveRecursiveCall")
    after = fields[:]
    indices = [index for index, value in enumerate(before) if during[index] + 1 == value == after[index]]
    if len(indices) != 1:
        raise RuntimeError(f"expected 1 C recursion counter in the thread state, found {len(indices)}")
    fields[indices[0]] = max(fields[indices[0]], stack_bytes // _BYTES_PER_RECURSION_UNIT)


def _set_stack_bounds(stack_bytes: int) -> None:
    """Python 3.14 reads the main thread's stack bounds from /proc/self/maps, and assumes 4 MB where that is absent."""
    end = _Word.from_address(_find_symbol("__libc_stack_end")).value
    size = stack_bytes - (1 << 20)  # argv and environ are above `end`, and count towards RLIMIT_STACK
    state = _get_thread_state()
    if sys.version_info >= (3, 14, 1):
        _call_function("PyUnstable_ThreadState_SetStackProtection", _Word(state), _Word(end - size), _Word(size))
        return
    # 3.14.0 lacks that function. Its thread state holds the stack's top, soft limit and hard limit, in that order.
    fields = (_Word * 112).from_address(state)
    offsets = [value - end for value in fields]
    indices = [
        index
        for index in range(len(offsets) - 2)
        if abs(offsets[index]) < 1 << 20 and -stack_bytes < offsets[index + 2] < offsets[index + 1] < -(1 << 20)
    ]
    if len(indices) != 1:
        raise RuntimeError(f"expected 1 set of stack bounds in the thread state, found {len(indices)}")
    extra_bytes = fields[indices[0] + 2] - (end - size)
    fields[indices[0] + 1] -= extra_bytes
    fields[indices[0] + 2] -= extra_bytes


def _set_default_thread_stack() -> None:
    """glibc's default is RLIMIT_STACK, and each thread's whole stack counts towards RLIMIT_DATA."""
    attributes = (_Word * 16)()  # pthread_attr_t has at most 64 bytes
    if error := (
        _call_function("pthread_attr_init", attributes)
        or _call_function("pthread_attr_setstacksize", attributes, _Word(_THREAD_STACK_BYTES))
        or _call_function("pthread_setattr_default_np", attributes)
    ):
        raise OSError(error, f"cannot set the default thread stack size to {_THREAD_STACK_BYTES} bytes")


def _choose_stack_size(requested_bytes: int) -> int:
    """Scales the stack of a thread that starts while only the main thread runs, up to a quarter of RLIMIT_DATA.

    Contest code recurses in one such thread. Scaling every thread would exhaust RLIMIT_DATA.
    """
    scaled_bytes = min(_STACK_SCALE * requested_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1] // 4)
    if _thread._count() or scaled_bytes <= requested_bytes:
        return requested_bytes
    try:
        bytes(2 * scaled_bytes)  # tests that as much again stays available; calloc does not touch the pages
    except MemoryError:
        return requested_bytes
    return scaled_bytes


def _wrap_thread_start(start: "Callable[..., Any]") -> "Callable[..., Any]":
    def start_thread(function: "Callable[..., Any]", *arguments: object, **keywords: object) -> object:
        def run_thread(*arguments: object, **keywords: object) -> None:
            if sys.version_info < (3, 14):
                _set_recursion_counter(stack_bytes)
            function(*arguments, **keywords)

        with lock:
            setting = _thread.stack_size()  # also resets it to 0
            try:
                stack_bytes = _choose_stack_size(setting or _THREAD_STACK_BYTES)
                _thread.stack_size(stack_bytes)
                return start(run_thread, *arguments, **keywords)
            finally:
                _thread.stack_size(setting)

    lock = _thread.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return start_thread


def _wrap_excepthook(hook: "Callable[..., None]") -> "Callable[..., None]":
    """Since 3.13, the hooks use the `traceback` module, which needs megabytes, and seconds for a million frames."""

    def print_exception(*arguments: "Any") -> None:
        error = arguments[1] if len(arguments) > 1 else arguments[0].exc_value  # a thread's hook takes one record
        if not isinstance(error, (MemoryError, RecursionError)) or sys.stderr is None:
            return hook(*arguments)
        try:
            if traceback := error.__traceback__:
                _call_function("PyTraceBack_Print", _Word(id(traceback)), _Word(id(sys.stderr)))
        except MemoryError:
            pass  # the last line identifies the limit
        print(f"{type(error).__name__}: {error}".removesuffix(": "), file=sys.stderr, flush=True)

    return print_exception if sys.version_info >= (3, 13) else hook


def _patch_threads() -> None:
    name = "start_joinable_thread" if sys.version_info >= (3, 13) else "start_new_thread"
    for function in {name, "start_new_thread"}:
        setattr(_thread, function, _wrap_thread_start(getattr(_thread, function)))
    _thread._excepthook = _wrap_excepthook(_thread._excepthook)
    if threading := sys.modules.get("threading"):  # a .pth file has imported it
        vars(threading)["excepthook"] = _thread._excepthook
        setattr(threading, f"_{name}", getattr(_thread, name))


def _patch_resource(module: "Any") -> None:
    """Contest code sets RLIMIT_STACK above the hard limit, which raises ValueError, or below the stack's bounds."""
    setrlimit = module.setrlimit

    def set_limit(kind: int, limits: tuple[int, int], /) -> None:
        if kind != module.RLIMIT_STACK:
            setrlimit(kind, limits)

    module.setrlimit = set_limit


def _patch_multiprocessing(module: "Any") -> None:
    """The default since 3.14, "forkserver", calls socket(), which the seccomp filter refuses."""
    # Unlike set_start_method(), this lets the program call set_start_method() itself.
    module._default_context._default_context = module._default_context.get_context("fork")


def _patch_random(module: "Any") -> None:
    """3.12 rejects integral floats as bounds, as in randint(1, 1e9). Both functions convert them with `_index`."""
    index = module._index
    module._index = lambda value: int(value) if isinstance(value, float) and value.is_integer() else index(value)


_PATCHES = {
    "resource": _patch_resource,
    "multiprocessing.context": _patch_multiprocessing,
    "random": _patch_random,
}


class _PatchingFinder:
    """Applies `_PATCHES` on import, so that a program does not load modules that it does not use."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _PATCHES:
            return None
        spec = sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name, path, target)
        if spec and spec.origin and spec.origin.startswith(os.path.dirname(os.__file__)):  # not the program's own file
            execute = spec.loader.exec_module

            def execute_and_patch(module: object) -> None:
                execute(module)
                _PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch
            return spec
        return None


def _import_host_sitecustomize() -> None:
    """This module shadows the installation's own, which may extend sys.path."""
    sys.path.remove(os.path.dirname(PATH))
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


def _configure_interpreter() -> None:
    stack_bytes = resource.getrlimit(resource.RLIMIT_STACK)[0]
    if sys.version_info >= (3, 14):
        _set_stack_bounds(stack_bytes)
    else:
        _set_recursion_counter(stack_bytes)
    _set_default_thread_stack()
    _patch_threads()
    sys.excepthook = _wrap_excepthook(sys.excepthook)
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])
    sys.meta_path.insert(0, _PatchingFinder())


if __name__ == "sitecustomize":
    try:
        _configure_interpreter()
    except Exception as error:  # `site` would ignore it, and correct programs would then fail
        print(f"Python {sys.version.split()[0]} cannot be configured: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)
    _import_host_sitecustomize()
