"""Has the pools that start from now on run another service on their workers."""

from collections.abc import Callable
from typing import Any

from sparsp_core.pool import startup


def start_with(service: str) -> Callable[..., startup.Started]:
    """A replacement for `startup.start`. That `service` is given the name of the `usual` one."""
    start = startup.start

    def replaced(devices: Any, transport: str, usual: str, setup: dict[str, Any], *rest: Any) -> startup.Started:
        return start(devices, transport, service, setup | {"usual": usual}, *rest)

    return replaced
