"""A lossless difference between two versions of a stretch of weights.

A small learning rate moves few bf16 weights, and those mostly to a neighbouring number. So a patch is a bitmap of the
elements that changed and the differences of their bit patterns, each compressed. It names its result by hash, so one
applied to the wrong base is noticed.
"""

import hashlib

import msgspec
import numpy as np
import pyarrow
from numpy.typing import NDArray

Bits = NDArray[np.unsignedinteger]

PIECE_BYTES = 1 << 24


class Patch(msgspec.Struct):
    bitmap: bytes
    steps: bytes
    """The differences, one byte plane after another."""
    digest: bytes
    from_zero: bool
    """It needs no base."""


def pieces(data: NDArray[np.uint8], width: int) -> list[Bits]:
    """Views of `data`, as elements of `width` bytes."""
    return [data[start : start + PIECE_BYTES].view(f"u{width}") for start in range(0, len(data), PIECE_BYTES)]


def make_patch(old: Bits | None, new: Bits) -> Patch:
    difference = new if old is None else new - old
    changed = difference != 0
    planes = difference[changed].view(np.uint8).reshape(-1, new.itemsize).T
    return Patch(_squeeze(np.packbits(changed)), _squeeze(planes), hashlib.sha256(new.data).digest(), old is None)


def apply_patch(piece: Bits, patch: Patch) -> None:
    """Change `piece` in place. On a ValueError, it is as it was."""
    changed = np.unpackbits(_expand(patch.bitmap, -(-len(piece) // 8)), count=len(piece)).view(bool)
    planes = _expand(patch.steps, int(np.count_nonzero(changed)) * piece.itemsize).reshape(piece.itemsize, -1)
    result = np.zeros_like(piece) if patch.from_zero else piece.copy()
    result[changed] += np.ascontiguousarray(planes.T).view(piece.dtype)[:, 0]
    if hashlib.sha256(result.data).digest() != patch.digest:
        raise ValueError("The patch was made for other weights.")
    piece[:] = result


def _squeeze(data: NDArray[np.uint8]) -> bytes:
    packed: bytes = pyarrow.compress(data.tobytes(), "zstd", asbytes=True)
    return packed


def _expand(packed: bytes, size: int) -> NDArray[np.uint8]:
    try:
        return np.frombuffer(pyarrow.decompress(packed, size, "zstd"), np.uint8)
    except OSError as error:
        raise ValueError(f"The patch is damaged: {error}") from None
