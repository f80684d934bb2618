"""The requests that every worker serves, with or without ComfyUI."""

import time
from typing import Any

import torch

from sparsp_core.attention import kernels
from sparsp_core.pool import probes
from sparsp_core.pool.link import Link


class Service:
    def __init__(self, link: Link) -> None:
        self.link, self.device = link, link.device

    def reset(self) -> None:
        """Forget what a run left behind."""
        self.link.mailbox.clear()

    def begin(self, trace: bool) -> None:
        self.link.meter.restart(trace)

    def spans(self) -> list[tuple[str, str, float, float]]:
        return self.link.meter.spans

    def speeds(self) -> dict[str, Any]:
        return {**probes.speeds(self.device), "bf16": probes.has_bf16(self.device)}

    def memory(self) -> tuple[int, int]:
        return probes.memory(self.device)

    def kernel(self, dtype: torch.dtype, width: int) -> tuple[str, str]:
        choice = kernels.choose(self.device, dtype, width)
        return choice.name, choice.reason

    def throttle(self, bytes_per_second: float | None) -> None:
        self.link.mesh.bytes_per_second = bytes_per_second

    def connect(self, store: str | None, workers: int) -> None:
        """Move tensors over torch.distributed from now on or, with no store, over the rings again."""
        from sparsp_core.transport.distributed import DistributedCarrier

        me = self.link.mesh.me
        peers = [peer for peer in range(workers) if peer != me]
        self.link.mesh.carriers = {p: DistributedCarrier(store, me, p, self.device) for p in peers} if store else {}

    def test_link(self, sender: int, readers: list[int], size: int, repeats: int, burst: int = 1) -> float | bool:
        """The sender answers with its best bytes per second, and each reader whether each burst ended right."""
        link, right, seconds = self.link, True, []
        for repeat in range(repeats):
            content = torch.arange(size // 4, dtype=torch.int32, device=self.device) * 40503 + (sender + 16 * repeat)
            if link.mesh.me == sender:
                for reader in readers:
                    link.receive(reader, "ready")
                start = time.perf_counter()
                for _ in range(burst):
                    link.send(readers, "test", [content])
                for reader in readers:
                    link.receive(reader, "taken")
                seconds.append(time.perf_counter() - start)
            else:
                link.send([sender], "ready", [])
                for _ in range(burst):
                    (arrived,) = link.receive(sender, "test")
                link.send([sender], "taken", [])
                right &= torch.equal(arrived, content)
        return burst * size / min(seconds) if seconds else right
