"""What arriving, serving and failing mean for each kind of unit."""

import asyncio
import contextlib
import functools
from collections import defaultdict
from dataclasses import dataclass, field

from arealite.config.fleet import HealthConfig
from arealite.errors import ServerError
from arealite.generation.control import Control
from arealite.manager.coordinator import Coordinator
from arealite.manager.keeper import Unit
from arealite.manager.probes import until_silent, until_stalled
from arealite.manager.versions import NO_WEIGHTS
from arealite.messages import Server
from arealite.runtime.addresses import AddressBook, receiver_name, server_name, worker_name
from arealite.runtime.tasks import first_of

_LOOK_SECONDS = 1.0


@dataclass
class Fleet:
    """What the units share with the manager's loop."""

    coordinator: Coordinator
    control: Control
    book: AddressBook
    health: HealthConfig
    colocated: bool
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    """The coordinator may have something new to decide."""
    hellos: defaultdict[str, asyncio.Event] = field(default_factory=lambda: defaultdict(asyncio.Event))
    starting: set[tuple[str, int]] = field(default_factory=set)
    """The name and life of each server that is loading."""
    faults: dict[Server, asyncio.Future[str]] = field(default_factory=dict)

    def condemn(self, server: Server, why: str) -> None:
        self.coordinator.remove_server(server)
        if (fault := self.faults.pop(server, None)) and not fault.done():
            fault.set_result(why)


class OwnServer(Unit):
    starts_with = 0
    """It loads the model's files, which are version 0."""

    def __init__(self, fleet: Fleet, index: int) -> None:
        self._fleet, self._index, self.name = fleet, index, server_name(index)
        fleet.starting.add((self.name, 0))

    async def arrive(self, life: int) -> None:
        try:
            self._server = Server(self._index, life, await self._find(life))
        finally:
            self._fleet.starting.discard((self.name, life))
            self._fleet.changed.set()

    async def serve(self) -> str:
        fleet, server, coordinator = self._fleet, self._server, self._fleet.coordinator
        fault = fleet.faults[server] = asyncio.Future()
        observe = functools.partial(coordinator.servers.observe, server)
        is_paused = functools.partial(coordinator.versions.is_paused, server)
        coordinator.add_server(server, self.starts_with)
        try:
            return await first_of(
                fault,
                until_silent(fleet.control, server.url, fleet.health.timeout, observe),
                until_stalled(fleet.control, server.url, fleet.health.stall_timeout, is_paused),
            )
        finally:
            fleet.condemn(server, "")
            fleet.changed.set()

    def has_proved_itself(self) -> bool:
        return self._fleet.coordinator.has_served_a_step(self._server)

    async def wait_for_room(self, life: int) -> None:
        while self._fleet.colocated and not self._fleet.coordinator.trainer_is_free:
            await asyncio.sleep(0.01)
        self._fleet.starting.add((self.name, life))

    async def _find(self, life: int) -> str:
        return await self._fleet.book.find(self.name, life)


class RunningServer(OwnServer):
    """One of `actor.sglang.urls`. It is looked for as long as the run has another server."""

    is_ours = False
    starts_with = NO_WEIGHTS

    def __init__(self, fleet: Fleet, index: int, url: str) -> None:
        super().__init__(fleet, index)
        self._url = url

    async def wait_for_room(self, life: int) -> None:
        """Nobody waits for it to come back."""

    async def _find(self, life: int) -> str:
        limit, clock = self._fleet.health.timeout, asyncio.get_running_loop().time
        deadline = clock() + limit
        while clock() < deadline:
            with contextlib.suppress(ServerError, TimeoutError):
                async with asyncio.timeout(limit / 2):
                    await self._fleet.control.tokens_in_use(self._url)
                return self._url
            await asyncio.sleep(_LOOK_SECONDS)
            if life and self._fleet.coordinator.versions.held:
                deadline = clock() + limit
        raise TimeoutError(f"({self._url}) did not answer within health.timeout={limit:g} s.")


class Worker(Unit):
    """Its supervisor watches its pulse."""

    def __init__(self, fleet: Fleet, index: int) -> None:
        self._fleet, self.name = fleet, worker_name(index)

    async def arrive(self, life: int) -> None:
        self._peer = f"{self.name}.{life}"
        await self._fleet.hellos[self._peer].wait()

    async def serve(self) -> str:
        self._fleet.coordinator.add_worker(self._peer)
        self._fleet.changed.set()
        try:
            return await asyncio.Future[str]()
        finally:
            self._fleet.coordinator.remove_worker(self._peer)
            self._fleet.changed.set()

    def has_proved_itself(self) -> bool:
        return self._fleet.coordinator.has_served_a_step(self._peer)


class Receiver(Unit):
    """The trainer finds it by itself, and its supervisor watches its pulse."""

    is_needed = True

    def __init__(self, fleet: Fleet, node: int) -> None:
        self._fleet, self.name = fleet, receiver_name(node)

    async def arrive(self, life: int) -> None:
        await self._fleet.book.find(self.name, life)
        self._since = self._fleet.coordinator.versions.loaded

    async def serve(self) -> str:
        return await asyncio.Future[str]()

    def has_proved_itself(self) -> bool:
        return self._fleet.coordinator.versions.loaded >= self._since + 2
