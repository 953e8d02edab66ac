"""How a pass's rows share prefixes, for the server and the trainer alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Span:
    """Rows that continue one sequence."""

    start: int
    length: int
    keys: NDArray[np.int64]
    """Where every token of that sequence is found: among the pass's rows in the trainer, and in the KV cache in the
    server. The last `length` of them are the span's own."""


class Piece(NamedTuple):
    """Some of a span's rows."""

    row: int
    rows: int
    start: int
    """Of the span's keys, among all the spans'."""
    keys: int
    """How many of them the last row sees."""


def cut_up(spans: Sequence[Span], most_rows: int) -> tuple[list[Piece], NDArray[np.int64]]:
    """The pieces, and all the spans' keys."""
    pieces, start = [], 0
    for span in spans:
        for done in range(0, span.length, most_rows):
            rows = min(most_rows, span.length - done)
            pieces.append(Piece(span.start + done, rows, start, len(span.keys) - span.length + done + rows))
        start += len(span.keys)
    return pieces, np.concatenate([np.empty(0, np.int64), *(span.keys for span in spans)])
