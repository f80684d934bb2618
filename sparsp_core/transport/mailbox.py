"""Messages that wait for the thread that wants them."""

import threading
from collections import deque
from collections.abc import Callable

from sparsp_core.transport import copier
from sparsp_core.transport.message import Message


class Mailbox:
    """Messages with the same sender and tag are taken in the order in which they came."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[int, str], deque[Message]] = {}
        self._changed = threading.Condition()

    def put(self, message: Message) -> None:
        with self._changed:
            self._waiting.setdefault((message.sender, message.tag), deque()).append(message)
            self._changed.notify_all()

    def has(self, sender: int, tag: str) -> bool:
        return (sender, tag) in self._waiting

    def take(self, sender: int, tag: str, check: Callable[[], None]) -> Message:
        """Wait for a message. `check` is called ten times a second, and gives up by raising."""
        key = (sender, tag)
        with self._changed:
            while not self._changed.wait_for(lambda: key in self._waiting, 0.1):
                check()
            message = self._waiting[key].popleft()
            if not self._waiting[key]:
                del self._waiting[key]
        copier.claim(message.tensors)
        return message

    def clear(self) -> None:
        with self._changed:
            self._waiting.clear()
