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


class Disturbed(Service):
    """Worker 1's probes give these speeds in turn."""

    def __init__(self, link):
        super().__init__(link)
        self.script = [100, 100, 100] if link.mesh.me == 0 else [50, 70, 100]

    def speeds(self):
        rate = self.script.pop(0)
        return {"matmul_flops": rate, "attention_flops": rate, "elementwise_bytes": rate, "bf16": True}
