"""Queries NVIDIA's driver about the cards. It needs no CUDA context, and it sees every process, also on Windows.

Each function gives None where there is no such driver, or it does not know.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

Answer = TypeVar("Answer")
Listed = tuple[int, str, str, list[int], list[int]]  # number, model, UUID as torch writes it, peers, compute capability


@functools.cache
def _library() -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception as error:  # its own errors have no class until it is imported
        logging.info("SparSP: NVML is not available (%s). On an NVIDIA card, install requirements.txt.", error)
        return None
    return pynvml


def _ask(query: Callable[[Any], Answer]) -> Answer | None:
    if (nvml := _library()) is None:
        return None
    try:
        return query(nvml)
    except nvml.NVMLError:
        return None


def free_bytes(uuid: str) -> int | None:
    return _ask(lambda nvml: int(nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")).free))


def driver_version() -> str | None:
    return _ask(lambda nvml: str(nvml.nvmlSystemGetDriverVersion()))


def _reads(first: Any, second: Any) -> bool:
    # The index of the capability to read, and the status that says yes, are both 0.
    return _ask(lambda nvml: nvml.nvmlDeviceGetP2PStatus(first, second, 0)) == 0


def _capability(handle: Any) -> list[int]:
    return list(_ask(lambda nvml: nvml.nvmlDeviceGetCudaComputeCapability(handle)) or ())


def cards() -> list[Listed] | None:
    """Returns the cards in the order of nvidia-smi."""

    def listed(nvml: Any) -> list[Listed]:
        handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
        return [
            (
                index,
                nvml.nvmlDeviceGetName(handle),
                nvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-"),
                [other for other, peer in enumerate(handles) if other != index and _reads(handle, peer)],
                _capability(handle),
            )
            for index, handle in enumerate(handles)
        ]

    return _ask(listed)
