"""Tensors between workers over torch.distributed: NCCL between cards, gloo between CPU workers."""

import os
from datetime import timedelta
from typing import Any

import torch

dist: Any = torch.distributed  # which has these classes only in builds that support them

# Only a transfer that has been announced is waited for, so a slow step never comes near this.
_TIMEOUT = timedelta(seconds=60)


def _group(store: Any, sender: int, reader: int, me: int, device: torch.device) -> Any:
    store = dist.PrefixStore(f"{sender}>{reader}", store)
    rank = int(me == reader)
    if device.type == "cuda":
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        return dist.ProcessGroupNCCL(store, rank, 2)
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = _TIMEOUT
    return gloo(store, rank, 2, options)


class DistributedCarrier:
    """A group of two for each direction, since the sending and receiving threads may not share one.

    The workers meet in a file. A TCP store would listen on every interface.
    """

    def __init__(self, store_path: str, me: int, peer: int, device: torch.device) -> None:
        store = dist.FileStore(store_path, -1)
        low, high = sorted((me, peer))
        up, down = _group(store, low, high, me, device), _group(store, high, low, me, device)
        self._out, self._in = (up, down) if me == low else (down, up)

    def send(self, data: torch.Tensor) -> None:
        self._finish(self._out.send([data], 1, 0), data)

    def receive(self, data: torch.Tensor) -> None:
        self._finish(self._in.recv([data], 0, 0), data)

    @staticmethod
    def _finish(work: Any, data: torch.Tensor) -> None:
        work.wait()
        if data.is_cuda:  # NCCL's wait only orders this thread's stream
            torch.cuda.current_stream(data.device).synchronize()
