"""Messages for a worker on another machine. They travel wrapped, through the router of each machine on the way."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsp_core.transport.mesh import Mesh
from sparsp_core.transport.message import Message
from sparsp_core.transport.wiring import HOST, Wiring

FAR = "far"  # the tag of a wrapped message
Post = Callable[[str, dict[str, Any], Sequence[Tensor]], None]


def wrap(sender: int, readers: Iterable[int], tag: str, body: dict[str, Any] | None, on_cpu: bool) -> dict[str, Any]:
    return {"from": sender, "to": sorted(readers), "tag": tag, "body": body or {}, "on_cpu": on_cpu}


def unwrap(wrapped: Message) -> Message:
    body = wrapped.body
    return Message(body["from"], body["tag"], body["body"], wrapped.tensors, wrapped.error)


class Router:
    """The host's end of one machine's rings. `deliver` gets what is meant for the host.

    `posts` lead to the workers of other machines, and `elsewhere` to all that they do not name.
    """

    def __init__(
        self,
        wiring: Wiring,
        deliver: Callable[[Message], None],
        lose: Callable[[int, Exception], None],
        elsewhere: Post | None = None,
    ) -> None:
        self._deliver, self._elsewhere = deliver, elsewhere
        self.posts: dict[int, Post] = {}
        self.mesh = Mesh(wiring, torch.device("cpu"), self.take, lose)

    def send(
        self,
        readers: Iterable[int],
        tag: str,
        body: dict[str, Any],
        tensors: Sequence[Tensor] = (),
        on_cpu: bool = False,
    ) -> None:
        peers = set(readers)
        self.mesh.send(peers & self.mesh.heard.keys(), tag, body, tensors, on_cpu=on_cpu)
        if far := peers - self.mesh.heard.keys():
            self.take(Message(HOST, FAR, wrap(HOST, far, tag, body, on_cpu), tensors))

    def take(self, message: Message) -> None:
        """Delivers or forwards a message from a worker here, or from another machine."""
        if message.tag != FAR:
            self._deliver(message)
            return
        if message.error:
            raise message.error
        body, readers, onward = message.body, set(message.body["to"]), dict[Post, list[int]]()
        self.mesh.send(readers & self.mesh.heard.keys(), FAR, body, message.tensors, on_cpu=body["on_cpu"])
        for reader in readers - self.mesh.heard.keys():
            if post := self.posts.get(reader, self._elsewhere):
                onward.setdefault(post, []).append(reader)
            elif reader == HOST:
                self._deliver(unwrap(message))
        for post, beyond in onward.items():
            post(FAR, body | {"to": beyond}, message.tensors)
