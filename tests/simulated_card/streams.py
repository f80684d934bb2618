"""Streams and events. Work is done at once, and vector clocks say whether the waits asked for would have ordered it."""

import collections
import contextlib
import threading
import time

import torch

from tests.simulated_card import process
from tests.simulated_card.process import LOCK

DEVICE = torch.device("cuda", 0)
_STREAMS = []
_FINISHED = {}  # for each stream, the latest launch that the host has waited for
_thread = threading.local()
_waits_are_errors = False


def _advance(clock, other):
    for stream, launch in other.items():
        clock[stream] = max(clock.get(stream, 0), launch)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock, self._timed = {}, enable_timing

    def record(self, stream=None):
        with LOCK:
            self.clock, self._time = dict((stream or current()).clock), time.perf_counter()

    def query(self):
        """The card is as slow as it may be: nothing ends until the host waits for it."""
        return all(launch <= _FINISHED.get(stream, 0) for stream, launch in self.clock.items())

    def synchronize(self):
        if _waits_are_errors:
            raise RuntimeError("called a synchronizing CUDA operation")
        with LOCK:
            process.usage.waits += 1
            _advance(_FINISHED, self.clock)
            for stream in self.clock:
                while stream.endings and stream.endings[0][0] <= _FINISHED[stream]:
                    stream.endings.popleft()[1]()

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def elapsed_time(self, end):
        if not all(event._timed and event.query() for event in (self, end)):
            raise RuntimeError("Both events must be timed and completed before calculating elapsed time.")
        return 1000 * (end._time - self._time)


class Stream:
    device = DEVICE

    def __init__(self, device=None, priority=0):
        self.clock, self.cuda_stream = {self: 0}, len(_STREAMS)
        self.endings = collections.deque()  # a launch, and what happens only once it is finished
        _STREAMS.append(self)

    def __repr__(self):
        return f"stream {self.cuda_stream}"

    def __enter__(self):
        _thread.__dict__.setdefault("earlier", []).append(current())
        set_current(self)
        return self

    def __exit__(self, *_):
        set_current(_thread.earlier.pop())

    def launch(self):
        with LOCK:
            self.clock[self] += 1
            return self.clock[self]

    def follows(self, other, launch):
        """Whether work that is queued here now runs after that launch."""
        return launch <= max(self.clock.get(other, 0), _FINISHED.get(other, 0))

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        with LOCK:
            _advance(self.clock, event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def query(self):
        return self.record_event().query()


DEFAULT = Stream()


def current(device=None):
    return getattr(_thread, "stream", DEFAULT)


def set_current(stream):
    _thread.stream = stream


def using(stream):
    return stream or contextlib.nullcontext()


def synchronize(device=None):
    everything = Event()
    with LOCK:
        everything.clock = {stream: stream.clock[stream] for stream in _STREAMS}
    everything.synchronize()


def set_sync_debug_mode(mode):
    global _waits_are_errors
    _waits_are_errors = mode == "error"
