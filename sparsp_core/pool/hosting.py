"""Runs this machine's workers for a ComfyUI on another, and routes their messages."""

import logging
import queue
from collections.abc import Sequence
from typing import Any

import torch

from sparsp_core.pool.devices import Device
from sparsp_core.pool.process import Process, Watchdog
from sparsp_core.remote.channel import Channel
from sparsp_core.remote.server import Connection
from sparsp_core.transport import wiring
from sparsp_core.transport.message import Message
from sparsp_core.transport.router import FAR, Router, wrap

_FROZEN_SECONDS = 17
_TICK = 0.2


def host_workers(devices: Sequence[Device], connection: Connection, channel: Channel) -> None:
    """Runs workers on those of the offered `devices` that the connection asks for, until it ends."""

    def to_comfyui(message: Message) -> None:
        if message.error:
            raise message.error
        if process := processes.get(message.sender):
            process.ready = True
        channel.send(FAR, wrap(message.sender, [wiring.HOST], message.tag, message.body, True), message.tensors)

    chosen, events = [devices[position] for position in connection.positions], connection.events
    logging.info("Serving a ComfyUI with %s.", ", ".join(device.name for device in chosen))
    config: dict[str, Any] = connection.config | {"threads": max(1, torch.get_num_threads() // len(chosen))}
    ends, processes = wiring.wire(len(chosen), connection.first), dict[int, Process]()
    router = Router(ends[wiring.HOST], to_comfyui, lambda worker, _: events.put((worker, "died")), channel.send)
    try:
        for worker, device in enumerate(chosen, connection.first):
            processes[worker] = Process(device, ends[worker], config)
        channel.start(router.take, connection.end)
        _supervise(connection, channel, processes, Watchdog(router.mesh.heard, processes, config["start_seconds"]))
    finally:
        channel.close()
        for process in processes.values():
            process.kill()
        router.mesh.close()
        for process in processes.values():
            process.ending()


def _supervise(connection: Connection, channel: Channel, processes: dict[int, Process], watch: Watchdog) -> None:
    while True:
        frozen = None
        try:
            worker, cause = connection.events.get(timeout=_TICK)
        except queue.Empty:
            if not (frozen := watch.frozen(_FROZEN_SECONDS)):
                continue
            worker, cause = frozen
        if worker == wiring.HOST:
            logging.info("ComfyUI %s. The devices are free.", cause)
            return
        if process := processes.pop(worker, None):  # ComfyUI ends the connection once it has heard of it
            process.kill()
            logging.warning("%s", text := f"{process.label} {cause}. {process.ending()}")
            channel.send("gone", {"cause": text, "stalled": bool(frozen) and not process.ready})
