"""Kernels are Python functions that numba compiles, once for an installation, and that torch's own threads run.

A kernel takes a range of tasks, `first` to `last`, and then its arguments. No two tasks may write to one place. Nothing
checks an index. Arguments arrive as follows:

    a tensor of one dimension        a pointer, which for bf16 points to its bits
    a tensor of two or three         what `elements.line` takes. The last dimension must be contiguous
    an int                           a constant, for each value of which the kernel is compiled anew
    a float                          a float32
"""

import ctypes
import functools
import hashlib
import struct
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import torch
from numba.core import cgutils
from numba.extending import intrinsic

_ELEMENTS = {torch.bfloat16: numba.uint16, torch.float32: numba.float32, torch.int64: numba.int64}
# Sums may be reordered. NaN and infinity keep their meaning, so a broken model still shows.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
# Less work than this, in elements, is not worth waking a thread for.
_GRAIN = 1 << 15

# From torch's stable C interface. numba's own threads would fight torch's for the cores.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p]

# Read as they are imported, so that a file that changes later cannot lend its name to the code that is running.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_TARGET = (
    numba.__version__,
    torch.backends.cpu.get_cpu_capability(),
    llvmlite.binding.get_host_cpu_features().flatten(),
)

_body: Any = None


def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype in (torch.bfloat16, torch.float32)


part_of_kernel = numba.njit(forceinline=True, **_OPTIONS)
"""For a function that kernels call. Unless it is inlined, the process that compiles it runs another copy than the one
that is stored, with its sums in another order, and a deterministic run would not repeat."""


class Kernel:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, tasks: int, work: int, *arguments: torch.Tensor | int | float) -> None:
        """`work` is about the elements of all the tasks."""
        kinds: list[Any] = []
        layout, words = "", list[float]()
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                *outer, inner = argument.stride()
                assert argument.is_cpu and (inner == 1 or argument.shape[-1] <= 1)
                kinds.append((argument.dtype, len(outer)))
                layout += "q" * (1 + len(outer))
                words += (argument.data_ptr(), *outer)
            else:
                kinds.append(argument if isinstance(argument, int) else float)
                layout += "q" if isinstance(argument, int) else "f"
                words.append(argument)
        address = _compiled(self._function, tuple(kinds)).address
        _parallel_for(0, tasks, _GRAIN * tasks // max(work, 1), address, struct.pack(layout + "0q", *words))


@intrinsic
def _joined(_: Any, first: Any, last: Any, arguments: Any) -> Any:
    """`(first, last, *arguments[0])`, but with constants left constant."""
    result = numba.types.Tuple([first, last, *arguments.dtype])

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_tuple(
            builder, result, [*values[:2], *cgutils.unpack_tuple(builder, builder.load(values[2]))]
        )

    return result(first, last, arguments), emit


def _entry(first: int, last: int, arguments: Any) -> None:
    _body(*_joined(first, last, arguments))


@functools.cache
def _compiled(function: Callable[..., None], kinds: tuple[Any, ...]) -> Any:
    entry = types.FunctionType(_entry.__code__, globals() | {"_body": part_of_kernel(function)})
    # The name is that of the cache's file. numba would not notice that a helper has changed, and two processes that
    # add to one file at once can mix up their entries.
    variant = hashlib.sha256(repr((kinds, _TARGET, function.__code__.co_code)).encode() + _SOURCES).hexdigest()[:16]
    entry.__qualname__ = f"{function.__name__}_{variant}"
    arguments = numba.types.CPointer(numba.types.Tuple([_numba_type(kind) for kind in kinds]))
    signature = numba.void(numba.int64, numba.int64, arguments)
    try:
        return numba.cfunc(signature, cache=True, **_OPTIONS)(entry)
    except (RuntimeError, OSError):  # no folder can be written, as in a read-only container
        return numba.cfunc(signature, **_OPTIONS)(entry)


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, int):
        return numba.types.literal(kind)
    if kind is float:
        return numba.float32
    dtype, strides = kind
    pointer = numba.types.CPointer(_ELEMENTS[dtype])
    return numba.types.Tuple([pointer, *[numba.int64] * strides]) if strides else pointer
