"""The monitor's three records of what it does: a log for people, JSON lines, and Prometheus metrics."""

from __future__ import annotations

import json
import logging
import logging.handlers
import re
import time
from collections import Counter as Tally
from collections.abc import Iterable, Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from muster.autoscaler.protocol import EVENTS_FILE, FORMAT_VERSION
from muster.engines.base import Metric
from muster.status import NodeState, Status, WaitReason
from muster.updater.paths import MONITOR_LOG

LOG_BYTES = 5_000_000
LOG_BACKUPS = 3

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]+")


def _rotating(name: str, path: Path, layout: str) -> logging.Logger:
    handler = logging.handlers.RotatingFileHandler(
        path, maxBytes=LOG_BYTES, backupCount=LOG_BACKUPS, encoding="utf-8", errors="replace"
    )
    handler.setFormatter(logging.Formatter(layout, "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger(name)
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    return logger


class _EngineMetrics(Collector):
    """The latest samples of the engine's own series."""

    samples: Sequence[Metric] = ()

    def collect(self) -> Iterable[GaugeMetricFamily]:
        families: dict[str, GaugeMetricFamily] = {}
        for sample in self.samples:
            family = families.setdefault(sample.name, GaugeMetricFamily(sample.name, sample.description))
            family.add_sample(sample.name, dict(sample.labels), sample.value)
        return families.values()


class FileEventLog:
    def __init__(self, home: Path) -> None:
        self._log = _rotating("muster.monitor", home / MONITOR_LOG, "%(asctime)s %(message)s")
        self._events = _rotating("muster.events", home / EVENTS_FILE, "%(message)s")
        self.registry = registry = CollectorRegistry()
        self._engine_metrics = _EngineMetrics()
        registry.register(self._engine_metrics)
        self._nodes = Gauge("muster_nodes", "Nodes", ["state"], registry=registry)
        self._waiting = Gauge("muster_waiting_demand", "Tasks, actors and groups", ["reason"], registry=registry)
        self._per_hour = Gauge("muster_cost_usd_per_hour", "NaN while a price is unknown", registry=registry)
        self._so_far = Gauge("muster_cost_usd", "Estimated cost so far", registry=registry)
        self._pass = Gauge("muster_pass_seconds", "CPU time of one pass, smoothed", registry=registry)
        self._launches = Counter("muster_launches", "Nodes launched or resumed", ["type"], registry=registry)
        self._failures = Counter("muster_failures", "Failures", ["cause"], registry=registry)
        self._join = Histogram(
            "muster_join_seconds", "From launch to joining", buckets=(15, 30, 60, 120, 300, 900), registry=registry
        )

    def serve_metrics(self, host: str, port: int) -> None:
        start_http_server(port, host, self.registry)

    def note(self, event: str, text: str, **fields: str | float | None) -> None:
        self._log.info("%s", _CONTROL.sub(" ", text))
        record = {"version": FORMAT_VERSION, "time": round(time.time(), 3), "event": event, "message": text}
        self._events.info("%s", json.dumps(record | fields))
        if event == "launched":
            self._launches.labels(fields["type"]).inc(float(fields["count"] or 0))
        elif event == "failure":
            self._failures.labels(fields["cause"]).inc()
        elif event == "join":
            self._join.observe(float(fields["seconds"] or 0))

    def observe(self, status: Status, engine_metrics: Sequence[Metric]) -> None:
        self._engine_metrics.samples = engine_metrics
        states = Tally(node.state for node in status.nodes)
        for state in NodeState:
            self._nodes.labels(state).set(states[state])
        for reason in WaitReason:
            self._waiting.labels(reason).set(sum(d.count for d in status.demands if d.reason_code is reason))
        for gauge, value in ((self._per_hour, status.cost.per_hour), (self._so_far, status.cost.so_far)):
            gauge.set(float("nan") if value is None else value)
        self._pass.set(status.monitor.timings.get("pass", 0.0))
