"""The meter on a pretended card, whose stream lags behind the thread that feeds it."""

import threading
from types import SimpleNamespace

import pytest
import torch

from sparsp_core.transport.link import Link
from sparsp_core.transport.message import Message


class Card:
    """Its clock and the thread's move only when they are told to. It has no way to wait but an event's."""

    def __init__(self):
        self.now = self.busy_until = self.waits = 0

    def launch(self, milliseconds):
        self.busy_until = max(self.busy_until, self.now) + milliseconds

    def record_event(self, event):
        event.at = max(self.busy_until, self.now)
        return event


class Event:
    def __init__(self, card, enable_timing):
        assert enable_timing
        self.card = card

    def query(self):
        return self.at <= self.card.now

    def synchronize(self):
        self.card.waits += 1
        self.card.now = max(self.card.now, self.at)

    def elapsed_time(self, end):
        assert self.query() and end.query()
        return end.at - self.at


@pytest.fixture
def card(monkeypatch):
    card = Card()
    fake = SimpleNamespace(
        current_stream=lambda _: card,
        Event=lambda **options: Event(card, **options),
        reset_peak_memory_stats=lambda _: None,
        max_memory_allocated=lambda _: 7,
    )
    for name, proxy in vars(fake).items():
        monkeypatch.setattr(torch.cuda, name, proxy)
    return card


def test_blocked_receives_never_wait_for_the_card_and_count_only_its_idle_time(card, monkeypatch):
    link = Link(torch.device("cuda"), lambda _: None)
    link.meter.restart(trace=True)
    take = link.mailbox.take

    def receive_after(milliseconds):
        def late(*args):
            card.now += milliseconds
            threading.Thread(target=link.mailbox.put, args=[Message(1, "0/kv")]).start()
            return take(*args)

        monkeypatch.setattr(link.mailbox, "take", late)
        link.receive(1, "kv")

    card.now += 500
    link.meter.enter("compute")
    card.launch(100)
    receive_after(30)  # the card still has work
    card.launch(100)
    receive_after(210)  # it runs dry after 170
    card.launch(50)
    link.meter.enter("wait")
    assert card.waits == 0
    figures = link.meter.read()
    assert card.waits == 1
    assert [figures[key] for key in ("wait_s", "compute_s", "transfer_s", "peak_bytes")] == [0.5, 0.25, 0.04, 7]
    spans = link.meter.spans
    assert [round(1000 * (stop - start)) for _, _, start, stop in spans] == [500, 100, 0, 100, 40, 50]
    assert [span[3] for span in spans[:-1]] == [span[2] for span in spans[1:]]
