"""Another machine's part of a pool, seen from ComfyUI."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

from sparsp_core.errors import MachineError
from sparsp_core.network.channel import Channel
from sparsp_core.network.shipper import Shipper
from sparsp_core.pool.devices import Device
from sparsp_core.transport.envelopes import FAR, Hub
from sparsp_core.transport.message import Message

SILENT_SECONDS = 12
_OWN_PATHS = ("_directory", "_root", "_url", "file", "_config")  # the endings of ComfyUI's flags that name one


def _for_there(orders: dict[str, Any]) -> dict[str, Any]:
    if not (flags := orders["setup"].get("flags")):
        return orders
    kept = {name: value for name, value in flags.items() if not name.endswith(_OWN_PATHS)}
    return orders | {"setup": orders["setup"] | {"flags": kept}}


class Site:
    """Making one starts its workers. `addresses` are those of this machine and of that one, as they see each other."""

    def __init__(
        self, devices: Sequence[Device], first: int, orders: dict[str, Any], hub: Hub, tell: Callable[[Message], None]
    ) -> None:
        machine, visit = devices[0].machine, uuid.uuid4().hex
        assert machine
        self.name, self.workers = machine.name, range(first, first + len(devices))
        wanted = {"devices": [device.position for device in devices], "first": first, "orders": _for_there(orders)}
        writing, answer = machine.dial("take", visit=visit, **wanted)
        try:
            self._channel = Channel(machine.dial("hear", visit=visit)[0], writing, SILENT_SECONDS)
        except MachineError:
            writing.close()
            raise
        self.versions: dict[str, str] = answer["versions"]
        self.addresses: tuple[str, str] = writing.own_address, answer["address"]
        self.shipper = Shipper(machine, visit, answer["folder"], answer["stored"])

        def lose(cause: str, stalled: bool = False) -> None:
            tell(Message(first, "gone", {"cause": cause, "stalled": stalled}))

        def take(message: Message) -> None:
            if message.tag == FAR:
                hub.take(message)
            else:
                lose(f"lost a worker. {message.body['cause']}", message.body["stalled"])

        hub.posts |= dict.fromkeys(self.workers, self._channel.send)
        self._channel.start(take, lambda cause: lose(f"{cause}."))

    def close(self) -> None:
        self._channel.close()
        self.shipper.close()
