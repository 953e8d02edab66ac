"""ZMQ sockets, set up alike in every role.

They use CURVE with a key pair made from the run's key. Neither half is ever published, and a peer cannot complete the
handshake without the public one.
"""

import hashlib
from typing import TypeVar

import zmq
from zmq.utils import z85

Socket = TypeVar("Socket", bound=zmq.Socket)


def listening_socket(context: "zmq.Context[Socket]", kind: int, key: str) -> Socket:
    socket = _open(context, kind, key)
    socket.curve_server = True
    return socket


def connected_socket(context: "zmq.Context[Socket]", kind: int, key: str, address: str, name: str = "") -> Socket:
    """With a name, it is how a ROUTER knows this process, and connecting says hello with an empty message."""
    socket = _open(context, kind, key)
    socket.curve_serverkey = socket.curve_publickey = zmq.curve_public(_secret(key))
    if name:
        socket.routing_id = name.encode()
        socket.probe_router = 1
    socket.connect(address)
    return socket


def _open(context: "zmq.Context[Socket]", kind: int, key: str) -> Socket:
    socket = context.socket(kind)
    socket.hwm = 0  # a full ROUTER would drop messages; the ledger already bounds what is in flight
    socket.curve_secretkey = _secret(key)
    return socket


def _secret(key: str) -> bytes:
    return z85.encode(hashlib.sha256(f"zmq {key}".encode()).digest())
