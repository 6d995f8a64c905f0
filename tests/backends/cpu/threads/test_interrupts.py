"""Ctrl-C. Each call would take many minutes, so a test that ends at all shows that it stopped."""

import signal
import socket
import threading
from collections import OrderedDict
from contextlib import contextmanager

import numpy as np
import pytest

import headwise
from headwise.backends import cpu
from headwise.backends.cpu import plan, schedule, threads
from headwise.core import problem
from headwise.core.options import Options
from headwise.core.sizes import Sizes

MANY = 2**31 - 1


def ones(*shape):
    return np.broadcast_to(np.ones(shape[-1], np.float32), shape)


def backward(n):
    call = problem.build(ones(1, n, 8), ones(1, n, 8), ones(1, n, 8), Options())
    return cpu.backward(call, ones(1, n, 8), np.ones((1, n, 2), np.float32), ones(1, n, 8), None)


CALLS = {
    "many jobs": lambda n: headwise.attention(*[ones(min(n, 3_000_000), 8)] * 3),
    "one long job": lambda n: headwise.attention(ones(65, 512), ones(n, 512), ones(n, 512)),
    "decode": lambda n: headwise.attention(ones(64, 1, 512), *[ones(64, n, 512)] * 2),
    "backward": lambda n: backward(min(n, 3_000_000)),
    "summarize": lambda n: headwise.summarize(*[ones(min(n, 3_000_000), 8)] * 2),
}


@contextmanager
def signalled_during_a_kernel(monkeypatch, handler):
    """Raises SIGINT from the thread that is about to launch the kernel."""
    launch = threads.run

    def run(kernel, args, count, slow=False):
        if threading.current_thread() is not threading.main_thread():
            timers.append(threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]))
            timers[-1].start()
        launch(kernel, args, count, slow)

    timers, before = [], signal.signal(signal.SIGINT, handler)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(threads, "run", run)
            yield
    finally:
        for timer in timers:
            timer.join()
        assert signal.signal(signal.SIGINT, before) is handler


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_stops_and_the_next_call_works(monkeypatch, name):
    CALLS[name](100)
    interrupted = signalled_during_a_kernel(monkeypatch, signal.default_int_handler)
    with interrupted, pytest.raises(KeyboardInterrupt):
        CALLS[name](MANY)
    for thread in threading.enumerate():
        if thread.name.startswith("headwise"):  # the signal came while it was being started
            thread.join(60)
            assert not thread.is_alive()
    np.testing.assert_allclose(CALLS["many jobs"](300), 1, rtol=1e-6)


def test_many_tiny_jobs_count_as_slow():
    assert schedule.is_slow(1, Sizes((10**6,), 8, 8, 1, 1, 4, 4), (), 4, 2)
    assert not schedule.is_slow(1, Sizes((8,), 12, 12, 512, 512, 64, 64), (), 4, 2)


def test_the_call_finishes_if_the_users_handler_does_not_raise(monkeypatch):
    x, heard = np.random.default_rng(0).standard_normal((6000, 64), np.float32), []
    expected = headwise.attention(x, x, x)
    monkeypatch.setattr(schedule, "SLOW_WORK", 1)
    monkeypatch.setattr(plan, "_cache", OrderedDict())
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno())
        try:
            with signalled_during_a_kernel(monkeypatch, lambda number, _: heard.append(number)):
                np.testing.assert_array_equal(headwise.attention(x, x, x), expected)
        finally:
            assert signal.set_wakeup_fd(before) == writer.fileno()
        assert heard == list(reader.recv(8)) == [signal.SIGINT]
