"""How processes find each other.

Each binds port 0 and writes down what it got, so no port is ever picked before it is held. A published address means
that its process is ready. Waiting has no deadline of its own: whoever watches the peer ends the wait if it fails.
"""

from pathlib import Path

import zmq

from arealite.runtime.board import Board
from arealite.runtime.identity import own_host

MANAGER = "manager-0"
TRAINER = "trainer-0"


def server_name(index: int) -> str:
    return f"server-{index}"


def worker_name(index: int) -> str:
    return f"rollout-{index}"


def receiver_name(node: int) -> str:
    return f"receiver-{node}"


class AddressBook:
    def __init__(self, folder: Path) -> None:
        self._board = Board(folder)

    def publish(self, name: str, life: int, address: str) -> None:
        self._board.post(f"{name}.{life}", address)
        self._board.post(name, address)

    def withdraw(self, name: str) -> None:
        """It will not be back. Its address is empty from now on."""
        self._board.post(name, "")

    def bind(self, name: str, socket: zmq.Socket) -> None:
        socket.bind(f"tcp://{own_host()}:*")
        self.publish(name, 0, socket.getsockopt_string(zmq.LAST_ENDPOINT))

    async def find(self, name: str, life: int | None = None) -> str:
        """With no life named, the newest."""
        return await self._board.wait(name if life is None else f"{name}.{life}", 0.05)
