"""Runs ComfyUI's own guider and sampler on one block, with each model call turned into a question."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import comfy.model_base
import comfy.model_patcher
import comfy.samplers
import comfy.sd
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor
from torch.utils import _pytree

from sparsp_core.denoise.private import private_copy
from sparsp_core.denoise.sampler import Ask, Question, Sampler, Stepped
from sparsp_core.errors import InputError
from sparsp_core.host.model import patches, titles
from sparsp_core.host.sampling.forms import Packing
from sparsp_core.host.sampling.latents import streams_of
from sparsp_core.host.sampling.recipe import Expert, Recipe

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
    stand_in = expert.model.stand_in(forward, prepare_text)
    patcher = comfy.model_patcher.ModelPatcher(stand_in, device, device, size=1)
    patcher.model_options = comfy.model_patcher.create_model_options_clone(expert.model.patcher.model_options)
    patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, patches.KEY, skip_loading)
    return patcher


def guider(patcher: Any, recipe: Recipe, cfg: float) -> Any:
    """Its conditioning is only the prompts, since each window brings its own."""
    made = comfy.samplers.CFGGuider(patcher)
    sides = (recipe.positive, recipe.negative)
    made.set_conds(
        *([[text, {"pooled_output": values.get("pooled_output")}] for text, values in side] for side in sides)
    )
    made.set_cfg(cfg)
    return made


@dataclasses.dataclass(frozen=True, kw_only=True)
class Block:
    """`guidance` says whether the experts' guidance functions apply. By default they do, unless the windows have."""

    noise: Any  # these three are as in a LATENT
    latents: Any
    mask: Any
    packing: Packing
    seed: int
    random_state: Tensor
    device: torch.device
    stepped: Stepped
    guidance: bool | None = None


@dataclasses.dataclass(frozen=True)
class _Own:
    """A block's copies of what may remember earlier steps: the sampler, and each expert's guidance."""

    sampler: Any
    guidance: list[dict[str, Any]]

    @classmethod
    def of(cls, recipe: Recipe) -> "_Own":
        options = [expert.model.patcher.model_options for expert in recipe.experts]
        guidance = [{key: found[key] for key in patches.GUIDANCE if key in found} for found in options]
        return own_copy(cls(recipe.sampling.sampler, guidance))


def _sample_with(recipe: Recipe, index: int, block: Block, own: _Own, ask: Ask, stepped: Stepped) -> Any:
    expert = recipe.experts[index]
    step = first_step = recipe.first_step(index)

    guiding: list[Any] = []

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
        answers = iter(ask(Question(block.packing.rows(x), args["sigma"].cpu(), index, step, branches, options)))
        return [block.packing.flat(next(answers)) if wanted else torch.zeros_like(x) for wanted in branches]

    def callback(done: int, estimate: Tensor, *_: Any) -> None:
        nonlocal step
        step = first_step + done + 1
        stepped(step, streams_of(estimate)[0])

    patcher = light_patcher(expert, block.device, called_directly)
    options = {key: value for key, value in patcher.model_options.items() if key not in patches.GUIDANCE}
    if expert.model.wrapped:
        options["transformer_options"] = {}
    if expert.model.wrapped and block.guidance is None:
        options["sampler_cfg_function"] = lambda args: args["cond"]  # the windows' answers are guided already
    elif block.guidance is not False:
        options |= _pytree.tree_map_only(callable, watched, own.guidance[index])
    patcher.model_options = options | {"sampler_calc_cond_batch_function": predict}
    sample, sigmas = guider(patcher, recipe, expert.cfg).sample, expert.sigmas.clone()
    return sample(block.noise, block.latents, own.sampler, sigmas, block.mask, callback, True, block.seed).cpu()


def block_sampler(recipe: Recipe, block: Block) -> Sampler:
    def body(ask: Ask, stepped: Stepped) -> Tensor:
        own = _Own.of(recipe)
        latents = _sample_with(recipe, 0, block, own, ask, stepped)
        if len(recipe.experts) > 1:
            later = dataclasses.replace(block, latents=latents, noise=block.noise * 0)
            latents = _sample_with(recipe, 1, later, own, ask, stepped)
        return block.packing.streams.rows(streams_of(latents), block.packing.latents)

    return Sampler(body, block.random_state, block.stepped)
