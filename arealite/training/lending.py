"""Letting another thread read a model's tensors as they are now, while training goes on.

They do not change before the next update, so only those that are still unread by then have to be copied.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator

import torch

Weights = Iterable[tuple[str, torch.Tensor]]


class Lender:
    def __init__(self, stay_on_host: bool) -> None:
        """Unless the tensors `stay_on_host`, they are copied there at once."""
        self._stay_on_host = stay_on_host
        self._loans: list[_Loan] = []

    def lend(self, weights: Weights, dtype: torch.dtype) -> Weights:
        """The result can be read once."""
        if not self._stay_on_host:
            return [_copy(*pair, dtype) for pair in weights]
        self._loans.append(_Loan(weights, dtype))
        return self._loans[-1]

    def recall(self) -> None:
        """Before any of them changes."""
        if self._loans:
            started = time.perf_counter()
            while self._loans:
                self._loans.pop().copy_the_rest()
            logging.getLogger(__name__).info("Copied a checkpoint's rest in %.3f s", time.perf_counter() - started)


class _Loan:
    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        self._live = deque((name, weight.to(dtype)) for name, weight in weights)  # a wider one would need more room
        self._copied = deque[tuple[str, torch.Tensor]]()
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        while True:
            with self._lock:
                if not (self._copied or self._live):
                    return
                pair = self._copied.popleft() if self._copied else _copy(*self._live.popleft())
            yield pair

    def copy_the_rest(self) -> None:
        with self._lock:
            while self._live:
                self._copied.append(_copy(*self._live.popleft()))


def _copy(name: str, weight: torch.Tensor, dtype: torch.dtype | None = None) -> tuple[str, torch.Tensor]:
    return name, weight.detach().to("cpu", dtype, copy=True)
