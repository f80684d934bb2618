"""Runs ComfyUI's own guider and sampler on one block, with each call of the model turned into a `ModelQuery`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import comfy.model_base
import comfy.model_patcher
import comfy.samplers
import comfy.sd
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor
from torch.utils import _pytree

from sparsp_core.blocks.sampler import Ask, ModelQuery, Sampler, Stepped
from sparsp_core.blocks.timeline import Conditioning
from sparsp_core.engine.proxy import proxy_model
from sparsp_core.errors import InputError
from sparsp_core.patches import rules, titles
from sparsp_core.patches.private_copy import private_copy
from sparsp_core.sampling.latents import StreamPacking, streams_of
from sparsp_core.sampling.request import Expert, VideoRequest

_SHARED = (comfy.sd.VAE, comfy.sd.CLIP, comfy.model_patcher.ModelPatcher, comfy.model_base.BaseModel)


def own_copy(patch: Any) -> Any:
    return private_copy(patch, _SHARED)


def _no_direct_calls(*_: Any, **__: Any) -> NoReturn:
    raise InputError("The sampler or a patch calls the model by itself. Use SparSP Model with a stock sampler.")


class GuidanceCallsModelError(InputError):
    def __init__(self, expert: int, function: Any) -> None:
        super().__init__(
            f"{titles.titled([function])} calls the model by itself, but not when it was tried beforehand. "
            "Use SparSP Model with a stock sampler."
        )
        self.expert = expert


def skip_loading(executor: Any, patcher: Any, shape: Any, conds: Any, **_: Any) -> tuple[Any, ...]:
    return patcher.model, conds, []


def _unprepared(_: str, text: Tensor, **__: Any) -> Tensor:
    return text


def light_patcher(
    expert: Expert,
    device: torch.device,
    forward: Callable[..., Any] = _no_direct_calls,
    prepare_text: Callable[..., Tensor] = _unprepared,
) -> Any:
    """A MODEL with the expert's options and no weights."""
    proxy = proxy_model(expert.model, forward, prepare_text)
    patcher = comfy.model_patcher.ModelPatcher(proxy, device, device, size=1)
    patcher.model_options = comfy.model_patcher.create_model_options_clone(expert.model.patcher.model_options)
    patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, rules.KEY, skip_loading)
    return patcher


def guider(patcher: Any, prompts: Mapping[str, Conditioning], cfg: float, like: Any = None) -> Any:
    """Returns a stock CFG guider, or a copy of `like`, with only the prompts' texts. Each window brings the rest."""
    made = comfy.samplers.CFGGuider(patcher) if like is None else copy.copy(like)
    made.model_patcher, made.model_options, made.original_conds = patcher, patcher.model_options, {}
    for name, prompt in prompts.items():
        made.inner_set_conds(
            {name: [[text, {"pooled_output": values.get("pooled_output")}] for text, values in prompt]}
        )
    if like is None:
        made.set_cfg(cfg)
    return made


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockInputs:
    """What a block's sampler starts from.

    `guidance` says whether it applies the experts' guidance functions. By default it does, unless the windows' guiders
    have applied them. `denoised` is given the model's last estimate as rows, just before the sampler ends.
    """

    noise: Any  # these three are as in a LATENT
    latents: Any
    mask: Any
    packing: StreamPacking
    seed: int
    random_state: Tensor
    device: torch.device
    stepped: Stepped
    guidance: bool | None = None
    denoised: Callable[[Tensor], None] | None = None


@dataclasses.dataclass(frozen=True)
class _Own:
    """A block's copies of what may remember earlier steps: the sampler, and each expert's guidance."""

    sampler: Any
    guidance: list[dict[str, Any]]

    @classmethod
    def of(cls, request: VideoRequest) -> "_Own":
        options = [expert.model.patcher.model_options for expert in request.experts]
        guidance = [{key: found[key] for key in rules.GUIDANCE if key in found} for found in options]
        return own_copy(cls(request.sampling.sampler, guidance))


def _sample_with(request: VideoRequest, index: int, block: BlockInputs, own: _Own, ask: Ask, stepped: Stepped) -> Any:
    expert = request.experts[index]
    step = first_step = request.first_step(index)

    guiding: list[Any] = []
    latest: list[Any] = []  # not a copy, so that a checkpoint restores it with the sampler's other tensors

    def watched(function: Any) -> Any:
        def guide(args: dict[str, Any]) -> Any:
            guiding.append(function)
            result = function(args)
            guiding.pop()
            return result

        return guide

    def check_caller() -> None:
        if guiding:
            raise GuidanceCallsModelError(index, guiding[-1])

    def called_directly(*_: Any, **__: Any) -> NoReturn:
        check_caller()
        _no_direct_calls()

    def predict(args: dict[str, Any]) -> list[Tensor]:
        check_caller()
        x, branches = args["input"], tuple(cond is not None for cond in args["conds"])
        options = args["model_options"]["transformer_options"]
        answers = iter(ask(ModelQuery(block.packing.rows(x), args["sigma"].cpu(), index, step, branches, options)))
        return [block.packing.flat(next(answers)) if wanted else torch.zeros_like(x) for wanted in branches]

    def callback(done: int, estimate: Tensor, *_: Any) -> None:
        nonlocal step
        step, latest[:] = first_step + done + 1, [estimate] if block.denoised else []
        stepped(step, streams_of(estimate)[0])

    patcher = light_patcher(expert, block.device, called_directly)
    options = {key: value for key, value in patcher.model_options.items() if key not in rules.GUIDANCE}
    if expert.model.patches.wrapped:
        options["transformer_options"] = {}
    if expert.model.patches.wrapped and block.guidance is None:
        options["sampler_cfg_function"] = lambda args: args["cond"]  # the windows' predictions are guided already
    elif block.guidance is not False:
        options |= _pytree.tree_map_only(callable, watched, own.guidance[index])
    patcher.model_options = options | {"sampler_calc_cond_batch_function": predict}
    prompts = {"positive": request.positive} | ({"negative": request.negative} if request.negative else {})
    sample, sigmas = guider(patcher, prompts, expert.cfg).sample, expert.sigmas.clone()
    latents = sample(block.noise, block.latents, own.sampler, sigmas, block.mask, callback, True, block.seed).cpu()
    if block.denoised and index + 1 == len(request.experts):
        clean = patcher.model.process_latent_out(latest[0].cpu()) if latest else latents
        block.denoised(block.packing.streams.rows(streams_of(clean), block.packing.latents))
    return latents


def block_sampler(request: VideoRequest, block: BlockInputs) -> Sampler:
    def body(ask: Ask, stepped: Stepped) -> Tensor:
        own = _Own.of(request)
        latents = _sample_with(request, 0, block, own, ask, stepped)
        if len(request.experts) > 1:
            later = dataclasses.replace(block, latents=latents, noise=block.noise * 0)
            latents = _sample_with(request, 1, later, own, ask, stepped)
        return block.packing.streams.rows(streams_of(latents), block.packing.latents)

    return Sampler(body, block.random_state, block.stepped)
