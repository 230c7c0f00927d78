"""Knocking on a port."""

import contextlib
import socket

from .limits import CONNECT_S

OPEN, REFUSED, TIMED_OUT = "open", "refused", "timed out"


def knock(host: str, port: int, message: bytes = b"") -> str:
    try:
        connection = socket.create_connection((host, port), CONNECT_S)
    except ConnectionRefusedError:
        return REFUSED
    except OSError:
        return TIMED_OUT
    with connection, contextlib.suppress(OSError):
        connection.sendall(message)
    return OPEN
