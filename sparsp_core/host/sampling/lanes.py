"""A call of a network that has no adapter. Each card takes whole branches of guidance, or whole batch items.

ComfyUI itself runs branches apart when memory is short, so that is safe without patches. But a batch may be a video's
frames, and an attention override may mix the branches. There, the first call is made both ways and compared.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

from sparsp_core.host.families.base import Args
from sparsp_core.host.mismatch import UnfitError
from sparsp_core.host.model import patches
from sparsp_core.host.model.model import Grain, Model, batch_of, joined
from sparsp_core.host.model.parcel import OVERRIDE, leaves
from sparsp_core.patches.compare import alike

_SIGMAS = ("sigmas", "sample_sigmas")


def _is_patched(model: Model, inputs: Args) -> bool:
    """It refuses what only a trial of single layers could show to be safe."""
    options, parcel = patches.divide(model.patcher, inputs["transformer_options"], model.finder.find())
    kernels = [parcel.options.get(OVERRIDE), *parcel.kernels.values()]
    if others := [patch for patch in parcel.patches if patch not in kernels]:
        raise patches.unfit(others, f"patches the inside of a {model.name}, for which SparSP has no adapter")
    if any(map(torch.is_tensor, leaves([value for name, value in options.items() if name not in _SIGMAS]))):
        raise model.no_adapter("it is handed tensors that it may keep its state in")
    return bool(parcel.patches)


def call(model: Model, inputs: Args, run: Callable[[Grain], list[Any]]) -> Any:
    """`run` gives the outputs of the call's jobs, when it is cut that finely."""
    patched, branches = _is_patched(model, inputs), len(inputs["transformer_options"].get("cond_or_uncond") or [0])
    batched, device = batch_of(inputs) > branches, _pytree.tree_leaves(inputs["x"])[0].device

    def output(grain: Grain) -> Any:
        outputs = run(grain)
        if failure := next((each for each in outputs if isinstance(each, str)), None):
            raise model.no_adapter(f"it failed on a worker ({failure})")
        return joined(outputs, device)

    def agrees(grain: Grain, expected: Any) -> bool:
        try:
            return all(map(alike, *map(_pytree.tree_leaves, (output(grain), expected))))
        except UnfitError:
            return False

    if known := model.fit.grains.get((batched, branches)):
        return output(known)
    safe: Grain = "call" if patched and branches > 1 else "branch"
    worth_trying: dict[Grain, bool] = {"item": batched, "branch": safe == "call"}
    finer = [grain for grain, worth in worth_trying.items() if worth]
    expected = output(safe)
    model.fit.grains[batched, branches] = next((grain for grain in finer if agrees(grain, expected)), safe)
    return expected
