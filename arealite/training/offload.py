"""Taking tensors off their device while they are not needed. Views of them come back with them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch


class Parking:
    def __init__(
        self, tensors: Callable[[], Iterable[torch.Tensor]], is_enabled: bool, keeps_values: bool = True
    ) -> None:
        self._tensors, self.is_enabled, self._keeps_values = tensors, is_enabled, keeps_values
        self._parked: list[tuple[torch.UntypedStorage, int, torch.Tensor | None]] = []
        self._users = 0
        self._park()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        while self._parked:
            storage, size, copy = self._parked.pop()
            storage.resize_(size)
            if copy is not None:
                storage.copy_(copy.untyped_storage())
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._park()

    def _park(self) -> None:
        if not self.is_enabled or self._users:
            return
        for tensor in list(self._tensors()):
            if size := (storage := tensor.untyped_storage()).nbytes():  # or another view of it has gone before
                copy = None
                if self._keeps_values:
                    copy = torch.empty(size, dtype=torch.uint8, pin_memory=tensor.is_cuda)
                    copy.untyped_storage().copy_(storage)
                self._parked.append((storage, size, copy))
                storage.resize_(0)
