"""Workers that misbehave."""

import time

import torch

from sparsp_core.pool.service import Service


class Stalling(Service):
    def connect(self, store, workers):
        time.sleep(600)


class Corrupting(Service):
    def __init__(self, link):
        super().__init__(link)
        send = link.send
        link.send = lambda workers, tag, tensors: send(workers, tag, [tensor.flip(0) for tensor in tensors])


class Slow(Service):
    def think(self):
        x, end = torch.randn(500, 500), time.monotonic() + 5
        while time.monotonic() < end:
            x @ x
        return "done"
