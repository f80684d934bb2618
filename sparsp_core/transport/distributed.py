"""Tensors between workers over torch.distributed: NCCL between cards, gloo between CPU workers."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

dist: Any = torch.distributed  # which has these classes only in builds that support them

# Only a transfer whose tensors are computed is waited for, so a slow step never comes near this.
TIMEOUT = timedelta(seconds=60)
_CONNECTING = timedelta(seconds=6)


def _gloo_on(address: str) -> Any:
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    return options


def pair(rank: int, address: str, tell: Callable[[str, str], None], listen: Callable[[], Sequence[str]]) -> Any:
    """Makes a gloo group of two, bound to this address alone. They meet through messages, so no store has to listen."""
    known: dict[str, bytes] = {}

    class Meeting(dist.Store):
        def set(self, key: str, value: bytes) -> None:
            known[key] = value
            tell(key, value.hex())

        def wait(self, keys: Sequence[str], *_: object) -> None:
            while not known.keys() >= {*keys}:
                key, value = listen()
                known[key] = bytes.fromhex(value)

        def get(self, key: str) -> bytes:
            self.wait([key])
            return known[key]

    options, store = _gloo_on(address), Meeting()
    options._timeout, options._threads = _CONNECTING, 1
    return dist.ProcessGroupGloo(store, rank, 2, options)


class DistributedCarrier:
    """A process group of all the workers. They meet in a file, since a TCP store would listen on every interface.

    With NCCL, `wait` only puts the transfer in this thread's stream, where the next one queues behind it. If it takes
    too long, PyTorch's watchdog ends the process, and the host starts the pool again.
    """

    def __init__(self, store_path: str, me: int, workers: int, device: torch.device) -> None:
        store = dist.FileStore(store_path, -1)
        if device.type == "cuda":
            os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}  # 3: end at once
            kind, options = dist.ProcessGroupNCCL, dist.ProcessGroupNCCL.Options()
        else:
            kind, options = dist.ProcessGroupGloo, _gloo_on("127.0.0.1")
        options._timeout = TIMEOUT
        self._group = kind(store, me, workers, options)

    def send(self, peer: int, data: torch.Tensor) -> None:
        self._group.send([data], peer, 0).wait()

    def receive(self, peer: int, data: torch.Tensor) -> None:
        self._group.recv([data], peer, 0).wait()
