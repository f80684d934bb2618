"""Each worker picks its block-sparse kernel on its own device: the fastest one that is right there."""

import functools
import logging
from dataclasses import dataclass

import torch

from sparsp_core.attention.autotune import fastest_correct, fault_of
from sparsp_core.attention.kernels import kitchen
from sparsp_core.attention.kernels.checks import check_kernel, check_sol, random_qkv
from sparsp_core.attention.kernels.portable import gathered
from sparsp_core.attention.kernels.shapes import fitting
from sparsp_core.attention.mask import Kernel, TileMask
from sparsp_core.attention.packing import Packing
from sparsp_core.attention.patterns import Pattern, Sol
from sparsp_core.attention.tiles import Grid

_TIMED_TOKENS, _TIMED_HEADS, _TIMED_DENSITY = 16384, 8, 0.3  # enough programs to fill any card several times


@dataclass(frozen=True)
class KernelChoice:
    """The block-sparse kernel that was chosen for a device, and why."""

    name: str  # portable, triton or comfy-kitchen
    variant: str  # the name, with Triton's shape
    reason: str
    kernel: Kernel = gathered
    sol: kitchen.KitchenSol | None = None  # if set, it does all the work
    without_triton: str | None = None  # why a card is left with the portable kernel


def triton_kernels(device: torch.device, width: int, tile_sizes: tuple[int, int]) -> dict[str, Kernel]:
    import triton

    from sparsp_core.attention.kernels.triton_kernel import fused

    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)["max_shared_mem"]
    return {f"triton ({shape})": functools.partial(fused, shape) for shape in fitting(tile_sizes, width, shared_bytes)}


@functools.cache
def for_tiles(device: torch.device, dtype: torch.dtype, width: int, tile_sizes: tuple[int, int]) -> KernelChoice:
    """Autotunes the kernel for masks with tiles of this many queries and keys."""
    ways: dict[str, Kernel] = {"portable": gathered}
    fault = None
    if device.type == "cuda" and dtype == torch.float32:
        fault = "does not take fp32"
    elif device.type == "cuda":
        fault = fault_of(lambda: ways.update(triton_kernels(device, width, tile_sizes)))

    tokens, heads = (_TIMED_TOKENS, _TIMED_HEADS) if len(ways) > 1 else (256, 1)  # a lone kernel's time decides nothing

    @functools.cache
    def problem() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, TileMask]:
        queries, keys = (Packing(torch.full((tokens // size,), size), device) for size in tile_sizes)
        ranks = torch.rand(heads, len(queries), len(keys), generator=torch.Generator().manual_seed(0)).argsort(2)
        q, k, v = random_qkv(tokens, heads, width, device, dtype)
        return q, k, v, TileMask((ranks < _TIMED_DENSITY * len(keys)).to(device), queries, keys)

    check = functools.partial(check_kernel, device=device, dtype=dtype, width=width)
    subject = f"sparse kernels for {dtype}, width {width}, tiles {tile_sizes}, {tokens} tokens"
    variant, results = fastest_correct(ways, check, lambda kernel: kernel(*problem()), device, subject)
    if fault:
        results["triton"] = f"triton {fault}"
    reason = "; ".join(results.values())
    if variant is None:
        raise RuntimeError(f"No sparse attention kernel works here: {reason}. Use the dense pattern.")
    logging.info("Sparse attention uses the %s kernel: %s.", variant, reason)
    without_triton = [*results.values()][-1] if variant == "portable" and len(results) > 1 else None
    return KernelChoice(variant.split()[0], variant, reason, ways[variant], without_triton=without_triton)


@functools.cache
def for_sol(device: torch.device, dtype: torch.dtype, width: int) -> KernelChoice | str:
    """Returns comfy-kitchen's kernel, or why it is unusable. It computes in int8, so nothing of ours is as fast."""
    if dtype == torch.float32:
        return "comfy-kitchen is not used for fp32"
    if fault := fault_of(lambda: check_sol(kitchen.installed(device), device, dtype, width)):
        logging.info("The sol pattern cannot use ComfyUI's own kernel: comfy-kitchen %s.", fault)
        return f"comfy-kitchen {fault}"
    return KernelChoice("comfy-kitchen", "comfy-kitchen", "comfy-kitchen is right", sol=kitchen.installed(device))


def choose(device: torch.device, dtype: torch.dtype, width: int, pattern: Pattern) -> KernelChoice:
    if (
        isinstance(pattern, Sol)
        and device.type == "cuda"
        and isinstance(found := for_sol(device, dtype, width), KernelChoice)
    ):
        return found
    return for_tiles(device, dtype, width, pattern.tile_sizes(Grid(1, 1, 1)))  # a sparse pattern's do not vary
