"""A call of a network that has no adapter. Each card takes whole branches of guidance, or whole batch items.

ComfyUI itself runs branches apart when memory is short, so that is safe without patches. But a batch may be a video's
frames, and an attention override may mix the branches. There, the first call is made both ways and compared.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

from sparsp_core.engine.dispatch import Grain, batch_of, joined
from sparsp_core.engine.model import Model
from sparsp_core.models.adapter import OVERRIDE, Args
from sparsp_core.models.mismatch import UnfitError
from sparsp_core.patches import rules
from sparsp_core.patches.validate import alike
from sparsp_core.pool.model_requests import Problem
from sparsp_core.transport.values import leaves

_SIGMAS = ("sigmas", "sample_sigmas")


def _is_patched(model: Model, inputs: Args) -> bool:
    """Whether the call has patches. Raises for those that only a validation of single layers could show to be safe."""
    options, patch_set = rules.divide(model.patcher, inputs["transformer_options"], model.patches.finder.find())
    kernels = [patch_set.options.get(OVERRIDE), *patch_set.kernels.values()]
    if others := [patch for patch in patch_set.patches if patch not in kernels]:
        raise rules.unfit(others, f"patches the inside of a {model.name}, for which SparSP has no adapter")
    if any(map(torch.is_tensor, leaves([value for name, value in options.items() if name not in _SIGMAS]))):
        raise model.no_adapter("it is handed tensors that it may keep its state in")
    return bool(patch_set.patches)


def call(model: Model, inputs: Args, run: Callable[[Grain], list[Any]]) -> Any:
    """Runs ComfyUI's call, cut as finely as is safe. `run` gives the model calls' outputs for a given grain."""
    patched, branches = _is_patched(model, inputs), len(inputs["transformer_options"].get("cond_or_uncond") or [0])
    batched, device = batch_of(inputs) > branches, _pytree.tree_leaves(inputs["x"])[0].device

    def output(grain: Grain) -> Any:
        outputs = run(grain)
        if failure := next((each for each in outputs if isinstance(each, Problem)), None):
            raise model.no_adapter(f"it {failure.cause}")
        return joined(outputs, device)

    def agrees(grain: Grain, expected: Any) -> bool:
        try:
            return all(map(alike, *map(_pytree.tree_leaves, (output(grain), expected))))
        except UnfitError:
            return False

    if known := model.findings.grains.get((batched, branches)):
        return output(known)
    safe: Grain = "call" if patched and branches > 1 else "branch"
    worth_trying: dict[Grain, bool] = {"item": batched, "branch": safe == "call"}
    finer = [grain for grain, worth in worth_trying.items() if worth]
    expected = output(safe)
    model.findings.grains[batched, branches] = next((grain for grain in finer if agrees(grain, expected)), safe)
    return expected
