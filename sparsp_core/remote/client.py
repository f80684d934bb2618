"""Another machine's part of a pool, seen from ComfyUI."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

from sparsp_core.errors import MachineError
from sparsp_core.remote.channel import Channel
from sparsp_core.remote.machines import Machine
from sparsp_core.transport.message import Message
from sparsp_core.transport.router import FAR, Router

SILENT_SECONDS = 12
_OWN_PATHS = ("_directory", "_root", "_url", "file", "_config")  # the endings of ComfyUI's flags that name one


def _for_there(config: dict[str, Any]) -> dict[str, Any]:
    if not (flags := config["setup"].get("flags")):
        return config
    kept = {name: value for name, value in flags.items() if not name.endswith(_OWN_PATHS)}
    return config | {"setup": config["setup"] | {"flags": kept}}


class RemoteMachine:
    """Starts workers on another machine, and connects to them. `positions` are their devices' places in its offer.

    `addresses` are those of this machine and of that one, as they see each other. `folder` is where its workers look
    for weights, and `stored` has the digests on its disk.
    """

    def __init__(
        self,
        machine: Machine,
        positions: Sequence[int],
        first: int,
        config: dict[str, Any],
        router: Router,
        tell: Callable[[Message], None],
    ) -> None:
        connection = uuid.uuid4().hex
        self.machine, self.connection, self.workers = machine, connection, range(first, first + len(positions))
        wanted = {"devices": positions, "first": first, "config": _for_there(config)}
        writing, answer = machine.dial("take", connection=connection, **wanted)
        try:
            self._channel = Channel(machine.dial("hear", connection=connection)[0], writing, SILENT_SECONDS)
        except MachineError:
            writing.close()
            raise
        self.versions: dict[str, str] = answer["versions"]
        self.addresses: tuple[str, str] = writing.own_address, answer["address"]
        self.folder: str = answer["folder"]
        self.stored: list[str] = answer["stored"]

        def lose(cause: str, stalled: bool = False) -> None:
            tell(Message(first, "gone", {"cause": cause, "stalled": stalled}))

        def take(message: Message) -> None:
            if message.tag == FAR:
                router.take(message)
            else:
                lose(f"lost a worker. {message.body['cause']}", message.body["stalled"])

        router.posts |= dict.fromkeys(self.workers, self._channel.send)
        self._channel.start(take, lambda cause: lose(f"{cause}."))

    def close(self) -> None:
        self._channel.close()
