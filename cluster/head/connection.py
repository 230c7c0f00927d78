"""A connection to the head that waits for it to boot, and outlasts a lost network or a sleeping laptop."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from muster import constants as limit
from muster.cluster.client import KEY_FAILURES, ClusterClient, NodeConnection
from muster.errors import CloudUnavailable, MusterError, NotReady, Unreachable
from muster.events import Note
from muster.model import Instance, InstanceState
from muster.updater.transport.base import Transport

EXPLAIN_KEY_AFTER_S = 10.0

T = TypeVar("T")

_RECONNECTS = 20


class ResumableError(MusterError):
    """A failure whose only advice is to run `up` again, which is void once the cluster has been removed."""


class Deadline:
    """Raises once the user's --timeout has passed."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._began = time.monotonic()

    def check(self, waiting_for: str) -> None:
        if self._seconds is not None and time.monotonic() - self._began > self._seconds:
            raise NotReady(f"Not ready after {self._seconds:g} s: still waiting for {waiting_for.rstrip('.')}.")


class HeadConnection:
    def __init__(
        self,
        client: ClusterClient,
        head: Instance,
        connection: NodeConnection | None,
        deadline: Deadline,
        name: str = "the head",
    ) -> None:
        self._name = name
        self._client = client
        self.instance = head
        self._transport = connection.transport if connection else None
        self._deadline = deadline
        self._lock = threading.Lock()
        self._closed = False
        self._listed_at = time.monotonic()

    def wait_for_ssh(self, timeout_s: float, seen: Callable[[list[Instance]], None] = lambda instances: None) -> None:
        """Wait until the node accepts SSH. `seen` is given each listing that is made on the way."""
        explained: set[object] = set()
        waited_s = 0.0  # added up, so that the time a laptop spends asleep does not count
        while self._transport is None and not self._closed:
            began = time.monotonic()
            try:
                self._transport = self._try(seen)
                return
            except (Unreachable, NotReady, CloudUnavailable) as error:
                cause = error.with_hint
                failure = getattr(error, "failure", None)
                explain_after_s = EXPLAIN_KEY_AFTER_S if failure in KEY_FAILURES else limit.EXPLAIN_WAIT_AFTER_S
                if waited_s >= explain_after_s and failure not in explained:
                    explained.add(failure)
                    self._client.report(Note(f"Still waiting for SSH on {self._name}. {cause}", warning=True))
                self._deadline.check(f"SSH on {self._name}. {cause}")
                if waited_s >= (min(timeout_s, limit.OLD_HEAD_DEADLINE_S) if failure in KEY_FAILURES else timeout_s):
                    raise NotReady(
                        f"{self._name.capitalize()} {self.instance.id} does not accept SSH. {error.message}", error.hint
                    ) from None
                time.sleep(limit.REJECTED_KEY_RETRY_S if failure in KEY_FAILURES else limit.PROGRESS_POLL_S)
            waited_s += min(time.monotonic() - began, 2 * limit.SSH_CONNECT_TIMEOUT_S)

    def call(self, work: Callable[[Transport], T]) -> T:
        """Run `work` over the connection, and again if that is lost. Safe from several threads."""
        for _ in range(_RECONNECTS):
            transport = self._connected()
            try:
                return work(transport)
            except Unreachable:
                self._drop(transport)
        return work(self._connected())

    def close(self) -> None:
        self._closed = True
        if self._transport:
            self._transport.close()

    def _connected(self) -> Transport:
        with self._lock:
            self.wait_for_ssh(limit.RECONNECT_DEADLINE_S)
            if self._transport is None or self._closed:
                raise MusterError(f"The connection to {self._name} was closed.")
            return self._transport

    def _drop(self, transport: Transport) -> None:
        with self._lock:
            if self._transport is transport and not self._closed:
                self._transport, self._listed_at = None, float("-inf")
                transport.close()
                self._client.report(Note(f"Lost the connection to {self._name}. Its steps carry on.", warning=True))

    def _try(self, seen: Callable[[list[Instance]], None]) -> Transport:
        addressed = self.instance.power is InstanceState.RUNNING and self._client.head_host(self.instance)
        if time.monotonic() - self._listed_at >= (limit.LISTING_PERIOD_S / 2 if addressed else limit.HEAD_POLL_S):
            self._refresh(seen)
        if self.instance.power is InstanceState.PENDING and not self.instance.home:
            raise NotReady(f"{self.instance.id} is still launching.")
        try:
            connection = self._client.connect(self.instance, dial_timeout=limit.BOOT_DIAL_TIMEOUT_S)
        except NotReady as error:
            if time.time() - self.instance.launched_at > 2 * limit.EXPLAIN_WAIT_AFTER_S:
                raise MusterError(error.message, error.hint, code="no_address") from None
            raise
        self.instance = connection.instance
        return connection.transport

    def _refresh(self, seen: Callable[[list[Instance]], None]) -> None:
        self._listed_at = time.monotonic()
        instances = self._client.provider.list_instances()
        row = next((i for i in instances if i.id == self.instance.id), None)
        just_resumed = (
            self.instance.power is InstanceState.PENDING
            and time.time() - self.instance.launched_at < limit.LISTING_LAG_S
        )
        if row and row.alive:
            self.instance = row
        elif row and not (row.is_stopped and just_resumed):
            why = f" ({row.end_reason})" if row.end_reason else ""
            message = f"{self._name.capitalize()} {row.id} is {row.power}{why}."
            raise ResumableError(message, "Run `muster up` again.", code="head_lost")
        seen(instances)
