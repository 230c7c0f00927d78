"""The threads that make the monitor's slow calls."""

import threading

import pytest

from muster.autoscaler.monitor.calls import Callee, ThreadedCalls

PATIENCE_S = 10


def start_threads_by(monkeypatch, after_the_first):
    start, started = threading.Thread.start, []

    def replacement(thread):
        started.append(thread)
        if started[1:]:
            after_the_first()
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", replacement)


def test_the_loop_does_not_wait_for_threads_that_are_slow_to_start(monkeypatch):
    wake, pass_is_over, results, waits = threading.Event(), threading.Event(), [], []
    start_threads_by(monkeypatch, lambda: waits.append(pass_is_over.wait(PATIENCE_S)))
    calls = ThreadedCalls(wake)
    for number in range(3):
        calls.start(Callee.NODES, lambda number=number: number, results.append, results.append)
    pass_is_over.set()
    while len(results) < 3 and wake.wait(PATIENCE_S):
        wake.clear()
        calls.deliver()
    assert sorted(results) == [0, 1, 2]
    assert waits and all(waits)


def test_a_thread_that_cannot_start_ends_the_monitor_instead_of_losing_the_call(monkeypatch):
    def refuse():
        raise RuntimeError("can't start new thread")

    wake = threading.Event()
    start_threads_by(monkeypatch, refuse)
    calls = ThreadedCalls(wake)
    calls.start(Callee.CLOUD, int, print, print)
    assert wake.wait(PATIENCE_S)
    with pytest.raises(RuntimeError, match="new thread"):
        calls.deliver()


def test_a_fault_in_a_call_comes_back_as_its_failure():
    wake, errors = threading.Event(), []
    calls = ThreadedCalls(wake)
    calls.start(Callee.CLOUD, lambda: 1 / 0, pytest.fail, errors.append)
    assert wake.wait(30)
    assert calls.deliver()
    assert "ZeroDivisionError" in errors[0].message
