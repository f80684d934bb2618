"""Times whole attention calls on one device: ours, beside SDPA, FlexAttention and comfy-kitchen. It needs only torch.

What this machine lacks is reported with the reason, and the rest still runs.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparsp_core.attention.autotune import fault_of, setting
from sparsp_core.attention.benchmark import lone_call
from sparsp_core.attention.exchanges.call import sdpa
from sparsp_core.attention.exchanges.routed import routed
from sparsp_core.attention.kernels import choice, kitchen
from sparsp_core.attention.kernels.checks import random_qkv
from sparsp_core.attention.kernels.dense import attend_fast
from sparsp_core.attention.patterns import Pattern, Radial, Sol, Sparge
from sparsp_core.attention.tiles import Grid
from sparsp_core.diagnostics.figures import Row
from sparsp_core.timing import best_time
from sparsp_core.worker.probes import has_bf16

RADIAL, SOL, SPARGE = Radial(0.2, True), Sol(1.0), Sparge(0.5, 0.4)
WIDTH = 128
_SDPA = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
_GOALS = {"sol, as chosen": "comfy-kitchen sol_attn", "radial, as chosen": "FlexAttention, the radial mask"}

Work = Callable[[], Tensor]  # gives [heads, tokens, width]


def _sdpa(backend: SDPBackend, qkv: Tensor) -> Work:
    return sdpa_kernel(backend)(lambda: sdpa(qkv[0], qkv[1], qkv[2], None))


def _flex(grid: Grid, qkv: Tensor) -> Work:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    allowed = RADIAL.mask(grid, RADIAL.key_tiles(grid))[None, None].to(qkv.device, torch.int32)
    counts, columns = allowed.sum(3).int(), allowed.argsort(dim=3, descending=True, stable=True).int()
    # As full blocks, for which it applies no mask: its fastest way.
    mask = BlockMask.from_kv_blocks(0 * counts, columns.clone(), counts, columns, 128, seq_lengths=(grid.tokens,) * 2)
    compiled, (q, k, v) = torch.compile(flex_attention, dynamic=False), qkv[:, None].contiguous()
    return lambda: compiled(q, k, v, block_mask=mask)[0]


def _kitchen_int8(qkv: Tensor) -> Work:
    import comfy_kitchen

    return lambda: comfy_kitchen.int8_attention(*qkv[:, None])[0]


def _kitchen_sol(qkv: Tensor) -> Work:
    import comfy_kitchen

    kitchen.installed(qkv.device)
    return lambda: comfy_kitchen.sol_attn(*qkv.transpose(1, 2)[:, None], tau=SOL.tau)[0].transpose(0, 1)


def _rows(grid: Grid, qkv: Tensor, flex: bool) -> Iterator[tuple[str, Pattern, Callable[[], Work]]]:
    """Yields each row's name, pattern and set-up function. A pattern's first row is the others' reference."""
    heads = qkv.device, qkv.dtype, WIDTH

    def ours(pattern: Pattern, pick: Callable[[], choice.KernelChoice]) -> Callable[[], Work]:
        return lambda: functools.partial(routed, lone_call(pattern, grid, qkv, pick(), sdpa))

    yield "SDPA", Pattern(), lambda: functools.partial(sdpa, qkv[0], qkv[1], qkv[2], None)
    for name, backend in _SDPA.items():
        yield f"SDPA, {name}", Pattern(), functools.partial(_sdpa, backend, qkv)
    yield "comfy-kitchen int8_attention", Pattern(), functools.partial(_kitchen_int8, qkv)
    yield "dense, with its log-sum-exp", Pattern(), lambda: lambda: attend_fast(*qkv).out
    for pattern in (RADIAL, SOL, SPARGE):
        yield f"{pattern.name}, portable", pattern, ours(pattern, lambda: choice.KernelChoice("", "", ""))
        yield f"{pattern.name}, as chosen", pattern, ours(pattern, functools.partial(choice.choose, *heads, pattern))
    yield "sol, without comfy-kitchen", SOL, ours(SOL, lambda: choice.for_tiles(*heads, SOL.tile_sizes(grid)))
    yield "comfy-kitchen sol_attn", SOL, functools.partial(_kitchen_sol, qkv)
    if flex:
        yield "FlexAttention, the radial mask", RADIAL, functools.partial(_flex, grid, qkv)
    shapes: dict[str, Any] = {}
    if qkv.is_cuda:
        fault_of(lambda: shapes.update(choice.triton_kernels(qkv.device, WIDTH, RADIAL.tile_sizes(grid))))
    for name, kernel in shapes.items():
        yield f"radial, {name}", RADIAL, ours(RADIAL, functools.partial(choice.KernelChoice, "", "", "", kernel))


def _table(grid: Grid, qkv: Tensor, flex: bool) -> dict[str, Any]:
    table: dict[str, Any] = {}
    references: dict[Pattern, Tensor] = {}

    def measure(name: str, pattern: Pattern, prepare: Callable[[], Work]) -> None:
        work = prepare()
        out = work().float()
        reference, seconds = references.setdefault(pattern, out), best_time(work, qkv.device, 5)
        table[name] = {
            "milliseconds": round(1e3 * seconds, 2),
            "teraflops": round(4 * qkv[0].numel() * grid.tokens * pattern.density(grid) / seconds / 1e12, 2),
            "error": round(float((out - reference).norm() / reference.norm()), 4),
        }

    for row in _rows(grid, qkv, flex):
        if fault := fault_of(functools.partial(measure, *row)):
            table[row[0]] = {"missing": fault}
    for name, rival in _GOALS.items():
        if all("milliseconds" in table.get(row, ()) for row in (name, rival)):
            table[name][f"over {rival}"] = round(table[name]["milliseconds"] / table[rival]["milliseconds"], 2)
    return table


@torch.inference_mode()
def rows(device: torch.device, grids: Sequence[Grid], heads: int, *, flex: bool) -> Iterator[Row]:
    """Yields each kernel's time and error on each grid. `flex` adds FlexAttention, which takes long to compile."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16 if has_bf16(device) else torch.float16
    chosen = {pattern.name: choice.choose(device, dtype, WIDTH, pattern).variant for pattern in (RADIAL, SOL, SPARGE)}
    yield "calls", {"on": setting(device), "dtype": str(dtype), "heads": heads, "chosen": chosen}
    for grid in grids:
        for name, figures in _table(grid, random_qkv(grid.tokens, heads, WIDTH, device, dtype), flex).items():
            yield f"call at {grid.tokens} tokens: {name}", figures
