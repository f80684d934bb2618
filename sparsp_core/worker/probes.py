"""What a worker measures of its own device."""

import statistics
from collections.abc import Callable

import torch

from sparsp_core.timing import best_time, clock
from sparsp_core.weights.hardware import Hardware

_UPLOAD_BYTES = 64 << 20
_SPELL = 0.06  # long enough to feel another program that shares the device


def _rate(work: Callable[[], object], device: torch.device) -> float:
    """Returns how often `work` runs per second, as the median of a few short intervals."""
    rates = []
    for _ in range(5):
        start, runs = clock(device), 0
        while not runs or clock(device) - start < _SPELL:
            work()
            runs += 1
        rates.append(runs / (clock(device) - start))
    return statistics.median(rates)


def speeds(device: torch.device) -> dict[str, float]:
    on_card = device.type == "cuda"
    # Until it has freed a large block, as any run makes it do, glibc returns each result's pages to the system.
    torch.empty(24 << 20, dtype=torch.uint8)
    dtype, tokens, width = (torch.float16, 8192, 4096) if on_card else (torch.float32, 1536, 384)
    x, weight = (torch.randn(rows, width, device=device, dtype=dtype) for rows in (tokens, width))
    q = x.view(1, -1, tokens, 128)
    functional = torch.nn.functional

    def elementwise() -> torch.Tensor:
        """Seven reads and writes, of the kinds that a layer has."""
        return functional.gelu(torch.addcmul(x, functional.layer_norm(x, [width]), x[:1]), approximate="tanh")

    return {
        "matmul_flops": 2 * tokens * width**2 * _rate(lambda: x @ weight.T, device),
        "attention_flops": 4
        * tokens**2
        * width
        * _rate(lambda: functional.scaled_dot_product_attention(q, q, q), device),
        "elementwise_bytes": 7 * x.nbytes * _rate(elementwise, device),
    }


def has_bf16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def upload_rate(hardware: Hardware) -> float:
    """Returns the bytes per second from unpinned RAM, as a model's file is, to the card. Zero on a CPU."""
    if not hardware.separate:
        return 0.0
    source = torch.ones(_UPLOAD_BYTES, dtype=torch.uint8)
    return _UPLOAD_BYTES / best_time(lambda: hardware.upload(source), hardware.device)
