"""Which token's keys and values are in which slot of the KV cache. No tensors here.

Slots form a trie: one is found by the slot before it and its token, so equal prefixes are stored and computed once.
A slot that no request holds stays cached until its room is needed. Whoever holds a slot holds all before it, and
releases the last first, so a slot is always evicted before its parent.
"""

from collections import OrderedDict
from collections.abc import Sequence

ROOT = -1


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: dict[tuple[int, int], int] = {}
        self._keys: list[tuple[int, int]] = []
        self._holders: list[int] = []
        self._unheld: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.capacity - len(self._keys) + len(self._unheld)

    def hold(self, parent: int, token: int) -> int | None:
        """Hold the slot of `token` after `parent`, if it is cached."""
        slot = self._slots.get((parent, token))
        if slot is not None:
            self._holders[slot] += 1
            self._unheld.pop(slot, None)
        return slot

    def allocate(self, parent: int, token: int) -> int:
        """Hold a new slot. The caller fills it in the next pass."""
        if len(self._keys) < self.capacity:
            slot = len(self._keys)
            self._keys.append((parent, token))
            self._holders.append(1)
        else:
            slot, _ = self._unheld.popitem(last=False)
            del self._slots[self._keys[slot]]
            self._keys[slot], self._holders[slot] = (parent, token), 1
        self._slots[parent, token] = slot
        return slot

    def release(self, path: Sequence[int]) -> None:
        for slot in reversed(path):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self._unheld[slot] = None
