"""Paramiko's connection, with what it lacks: deadlines, the reasons for refusals, and deaths by signal."""

from __future__ import annotations

import contextlib
import io
import logging
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from muster.concurrency import in_background
from muster.constants import SSH_WINDOW_BYTES
from muster.updater.transport.fast_import import paramiko

SSH_PING_AFTER_S = 5.0  # of silence
SSH_PING_DEADLINE_S = 25.0  # for the answer; then the node counts as vanished
SSH_PACKET_BYTES = 128 * 2**10

_FASTEST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr")
_SIGNALS = {"HUP": 1, "INT": 2, "QUIT": 3, "ILL": 4, "ABRT": 6, "FPE": 8, "KILL": 9, "USR1": 10, "SEGV": 11}
_SIGNALS |= {"USR2": 12, "PIPE": 13, "ALRM": 14, "TERM": 15}
_READ_BYTES = 256 * 1024
_USERAUTH_BANNER, _CHANNEL_OPEN, _CHANNEL_OPEN_FAILURE, _CHANNEL_REQUEST = 53, 90, 92, 98  # from RFC 4250

# Paramiko logs a traceback for each failure that we go on to explain.
_log = logging.getLogger("muster.paramiko")
_log.propagate = False
_log.setLevel(logging.CRITICAL)
_log.addHandler(logging.NullHandler())


class DeadlineSocket:
    """A socket that ends its connection when a deadline passes. Paramiko's waits time out often enough to check."""

    def __init__(self, stream: Any, deadline: float) -> None:
        self.deadline: float | None = deadline  # for logging in, and later for the answer to a ping
        self.expired = False
        self.broken = False  # a write failed, which paramiko's reader may not have noticed yet
        self.heard = False
        self._closed = False  # as on a real socket, where paramiko looks for it
        self._stream = stream
        self._ping: Callable[[], None] | None = None
        self._heard_at = time.monotonic()
        self._unread = io.BytesIO()
        is_tcp = getattr(stream, "family", None) in (socket.AF_INET, socket.AF_INET6)
        self._quick_ack = getattr(socket, "TCP_QUICKACK", None) if is_tcp else None

    def keep_alive(self, ping: Callable[[], None]) -> None:
        self._ping, self.deadline = ping, None

    def settimeout(self, timeout: float) -> None:
        self._stream.settimeout(timeout)

    def recv(self, size: int) -> bytes:
        if data := self._unread.read(size):
            return data
        try:
            if self._quick_ack:  # sshd holds a small packet back until the one before is acknowledged: 40 ms each
                self._stream.setsockopt(socket.IPPROTO_TCP, self._quick_ack, 1)
            self._unread = io.BytesIO(self._stream.recv(_READ_BYTES))
        except TimeoutError:
            self._check_deadline()
            if self._ping and self.deadline is None and time.monotonic() - self._heard_at > SSH_PING_AFTER_S:
                self.deadline = time.monotonic() + SSH_PING_DEADLINE_S
                self._ping()
            raise
        data = self._unread.read(size)
        self.heard = self.heard or bool(data)
        self._heard_at = time.monotonic()
        if self._ping:
            self.deadline = None
        return data

    def send(self, data: bytes) -> int:
        try:
            if sent := int(self._stream.send(data)):
                return sent
            raise EOFError  # a closed tunnel
        except TimeoutError:
            self._check_deadline()
            raise
        except (OSError, EOFError):
            self.broken = True
            raise

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError, EOFError):
            if isinstance(self._stream, socket.socket):
                self._stream.shutdown(socket.SHUT_RDWR)  # wakes the reader
        with contextlib.suppress(OSError, EOFError):
            self._stream.close()

    def _check_deadline(self) -> None:
        deadline = self.deadline
        if deadline is not None and time.monotonic() > deadline:
            self.expired = True
            raise EOFError


class _ObservingPacketizer(paramiko.packet.Packetizer):
    """Keeps what paramiko drops from the server's messages: its banner, why it refused a channel, and fatal signals."""

    def __init__(self, sock: Any) -> None:
        super().__init__(sock)
        self.banner = ""
        self._refusals: dict[int, str] = {}  # by channel number
        self._opening = threading.local()

    def refusal(self) -> str | None:
        return self._refusals.pop(getattr(self._opening, "number", -1), None)

    def send_message(self, data: paramiko.Message) -> None:
        packet = data.asbytes()
        if packet[0] == _CHANNEL_OPEN:
            request = paramiko.Message(packet[1:])
            _kind, self._opening.number = request.get_string(), request.get_int()
        super().send_message(data)

    def read_message(self) -> tuple[int, paramiko.Message]:
        kind, message = super().read_message()
        if kind == _USERAUTH_BANNER:
            self.banner += message.get_string().decode(errors="replace")
        elif kind == _CHANNEL_OPEN_FAILURE:
            number, _code = message.get_int(), message.get_int()
            self._refusals[number] = message.get_string().decode(errors="replace")
        elif kind == _CHANNEL_REQUEST:
            message = _signal_as_exit_status(message)
        message.rewind()
        return kind, message


def _signal_as_exit_status(request: paramiko.Message) -> paramiko.Message:
    """Rewrite a death by signal as the exit status that a shell would give. Any other request stays as it is."""
    channel, name, wants_reply = request.get_int(), request.get_string(), request.get_boolean()
    if name != b"exit-signal":
        return request
    status = paramiko.Message()
    status.add(channel, "exit-status", wants_reply, 128 + _SIGNALS.get(request.get_text(), 127))
    return status


class SshConnection(paramiko.Transport):
    """Paramiko's connection, set up for speed, with the socket's deadlines in place of its own."""

    def __init__(self, sock: DeadlineSocket) -> None:
        self.socket = sock
        self._observer = _ObservingPacketizer(sock)
        options: dict[str, Any] = {"packetizer_class": lambda _: self._observer}
        super().__init__(cast(Any, sock), SSH_WINDOW_BYTES, SSH_PACKET_BYTES, **options)
        self.set_log_channel(_log.name)
        self.banner_timeout = self.handshake_timeout = self.auth_timeout = self.clear_to_send_timeout = 24 * 3600
        security = self.get_security_options()
        security.ciphers = sorted(security.ciphers, key=lambda name: (*_FASTEST_CIPHERS, name).index(name))

    def ping(self) -> None:
        """Ask the server for an answer, without waiting for it. Paramiko's own keep-alive asks for none."""
        in_background(self.global_request, "keepalive@openssh.com")

    def login_banner(self) -> str:
        """Return what the server said before the login, also if it has hung up since."""
        return self._observer.banner

    def refusal(self) -> str | None:
        """Return the server's words, if it refused the channel that this thread last tried to open."""
        return self._observer.refusal()
