"""Transports in which each server reads the staged file itself."""

import shutil
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from arealite.generation.control import Control
from arealite.messages import Server
from arealite.runtime.tasks import all_of
from arealite.weights.snapshot import Schema, Snapshot, Weights
from arealite.weights.transport import Transport


class _FileTransport(Transport):
    def __init__(self, control: Control) -> None:
        self._control = control

    async def load(self, party: Sequence[Server], version: int) -> None:
        await all_of(self._control.load_folder(server.url, str(self.snapshot.folder), version) for server in party)


class MemoryTransport(_FileTransport):
    def __init__(self, control: Control, folder: Path, schema: Schema) -> None:
        super().__init__(control)
        self.snapshot = Snapshot.in_memory(folder / "staged", schema)

    def stage(self, version: int, weights: Weights) -> None:
        self.snapshot.write(weights)
        self.moved += self.snapshot.size


class DiskTransport(_FileTransport):
    """Each version has a new folder, since a network disk may serve stale pages of a file that is rewritten."""

    def __init__(self, control: Control, folder: Path, schema: Schema) -> None:
        super().__init__(control)
        self._folder, self._schema = folder, schema
        self._kept: deque[Snapshot] = deque()

    def stage(self, version: int, weights: Weights) -> None:
        while len(self._kept) > 1:  # SGLang rolls a failed update back from the folder before
            oldest = self._kept.popleft()
            oldest.close()
            shutil.rmtree(oldest.folder, ignore_errors=True)  # NFS keeps a file that a server still has open
        self.snapshot = Snapshot.on_disk(self._folder / f"version-{version}", self._schema)
        self._kept.append(self.snapshot)
        self.snapshot.write(weights)
        self.moved += self.snapshot.size
