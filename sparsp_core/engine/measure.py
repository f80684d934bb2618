"""Asks a pool's workers for the facts that a plan needs: their memory, what they can run, and attention's speed."""

import dataclasses
from collections.abc import Sequence

import torch

from sparsp_core.attention.tiles import Grid
from sparsp_core.engine.fallback import time_pattern
from sparsp_core.engine.handle import PoolHandle
from sparsp_core.engine.model import Model
from sparsp_core.engine.patch_sync import of_another_python, on_wire
from sparsp_core.engine.planning import PoolFacts
from sparsp_core.engine.request import SampleRequest
from sparsp_core.models.adapter import OVERRIDE, Args
from sparsp_core.models.loading import arithmetic
from sparsp_core.models.mismatch import UnfitError
from sparsp_core.patches import packing, titles
from sparsp_core.patches.patch_set import PatchSet
from sparsp_core.planner.work import Card
from sparsp_core.pool.model_requests import LackingFormats, TimeOverride
from sparsp_core.pool.pool import Pool


def _override_gains(pool: Pool, model: Model, grid: Grid) -> dict[int, float]:
    """For each worker, how many times as fast attention is with the model's override, if it has one that travels."""
    if not (override := model.patches.attention_override):
        return {}
    try:
        packed = packing.pack(model.patches, PatchSet(options={OVERRIDE: override}))
    except UnfitError:
        return {}  # the first model call says so
    heads, width = model.adapter.attention_shape(model.network)
    sizes: Args = {"grid": grid, "heads": heads, "width": width, "dtype": model.dtype}
    request = TimeOverride(name=titles.name(override), **on_wire(packed.data, packed.tensors), **sizes)
    workers = sorted({*pool.everyone} - of_another_python(pool))
    return dict(zip(workers, pool.call(workers, request), strict=True))


def _barred(pool: Pool, cards: Sequence[Card], models: Sequence[Model]) -> dict[int, str]:
    """The workers that would not give ComfyUI's result, with the reason."""
    barred = {}
    if formats := {form for model in models for form in arithmetic.kernel_formats(model.network)}:
        for worker, lacking in zip(pool.everyone, pool.call(pool.everyone, LackingFormats()), strict=True):
            if needed := " and ".join(sorted(formats.intersection(lacking))):
                barred[worker] = (
                    f"{cards[worker].name} (worker {worker}) is left out, because it lacks the {needed} "
                    "matmul of ComfyUI's card, and would make another video."
                )
    for worker, card in enumerate(cards) if any(model.dtype == torch.bfloat16 for model in models) else ():
        if not card.bf16:
            barred[worker] = (
                f"{card.name} (worker {worker}) is left out, because it has no bf16. To use it, set fp16 with "
                "ModelComputeDtype, if the model works in that."
            )
    for worker in of_another_python(pool) if any(model.findings.pickled for model in models) else ():
        name = cards[worker].machine
        barred[worker] = f"The machine {name} has another Python, and so cannot run this model's patches."
    return barred


def pool_facts(handle: PoolHandle, request: SampleRequest, grid: Grid) -> PoolFacts:
    """The facts that do not depend on a layout. Raises UnfitError if no worker can run the request."""
    pool, cards, first = handle.pool, handle.cards(), request.models[0]
    for worker, gain in _override_gains(pool, first, grid).items():
        cards[worker] = dataclasses.replace(cards[worker], attention_flops=gain * cards[worker].attention_flops)
    if len(barred := _barred(pool, cards, request.models)) == len(cards):
        raise UnfitError(" ".join(dict.fromkeys(barred.values())).removesuffix("."), "")
    for machine, held in handle.store.parts_on_machines(request.models).items():
        for worker in pool.machines[machine]:
            cards[worker] = dataclasses.replace(cards[worker], lacks=frozenset(range(len(first.sizes) - 1)) - held)
    return PoolFacts(cards=cards, barred=barred, loaded=handle.store.layout_of(first))


def with_attention(
    facts: PoolFacts, handle: PoolHandle, request: SampleRequest, grid: Grid, workers: Sequence[int]
) -> PoolFacts:
    """Returns the facts, with the request's sparse pattern timed on these workers too."""
    model, cards = request.models[0], list(facts.cards)
    heads, width = model.adapter.attention_shape(model.network)
    everyone = sorted({*facts.pattern.kernels, *workers})
    timed = time_pattern(handle.pool, everyone, request.attention, grid, heads, width, model.dtype)
    for worker, timing in timed.timings.items():
        cards[worker] = dataclasses.replace(cards[worker], attention_flops=timing.dense_flops)
    return dataclasses.replace(facts, cards=cards, pattern=timed)
