"""The interface of a way to bring weights to the servers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from arealite.messages import Server
from arealite.weights.snapshot import Snapshot, Weights


class Transport(ABC):
    """`stage` runs on the trainer's thread, and never while anything else here does."""

    snapshot: Snapshot
    """The staged weights."""
    moved = 0
    """Bytes that have left the trainer so far."""

    @abstractmethod
    def stage(self, version: int, weights: Weights) -> None: ...

    def parties(self, servers: Sequence[Server]) -> list[list[Server]]:
        """The sets of servers that are served together."""
        return [[server] for server in servers]

    async def prepare(self, party: Sequence[Server]) -> None:  # noqa: B027
        """Whatever can be done while the servers still generate, under a deadline of its own."""

    @abstractmethod
    async def load(self, party: Sequence[Server], version: int) -> None:
        """Put the staged weights into paused servers and flush their caches, or raise ServerError."""
