"""Workers that misbehave."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from sparsp_core.pool.requests import Request, serves
from sparsp_core.worker.service import Service


class Stalling(Service):
    def connect(self, request):
        time.sleep(600)


class Corrupting(Service):
    def __init__(self, link):
        super().__init__(link)
        send = link.send
        link.send = lambda workers, tag, tensors: send(workers, tag, [tensor.flip(0) for tensor in tensors])


class Scripted(Service):
    """Each probe takes these seconds in turn, and its content is right."""

    def __init__(self, link, seconds):
        super().__init__(link)
        self.seconds = seconds

    def probe_link(self, _):
        return self.seconds.pop(0), []


@dataclass
class Think(Request):
    pass


class Slow(Service):
    @serves(Think)
    def think(self, _):
        x, end = torch.randn(500, 500), time.monotonic() + 5
        while time.monotonic() < end:
            x @ x
        return "done"


class Disturbed(Service):
    """Worker 1's probes give these speeds in turn."""

    def __init__(self, link):
        super().__init__(link)
        self.script = [100, 100, 100] if link.mesh.me == 0 else [50, 70, 100]

    def measure_speeds(self, _):
        rate = self.script.pop(0)
        return {"matmul_flops": rate, "attention_flops": rate, "elementwise_bytes": rate, "bf16": True}


class SlowToStart(Service):
    """Its first start hangs if there is no `mark`. Any other reads from a slow disk for `seconds`."""

    def __init__(self, link, mark, seconds):
        super().__init__(link)
        if not Path(mark).exists():
            Path(mark).write_text("begun")
            time.sleep(600)
        for _ in range(10 * seconds):
            time.sleep(0.1)
            Path(mark).read_text()
