"""Runs ComfyUI's own guider and sampler on one block, with each model call turned into a question."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import comfy.model_patcher
import comfy.samplers
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from sparsp_core.denoise.coroutine import Returned
from sparsp_core.denoise.sampler import Ask, Question, Sampler, Stepped
from sparsp_core.errors import InputError
from sparsp_core.host.model import patches
from sparsp_core.host.sampling.recipe import Expert, Recipe

_REHEARSED_CALLS_PER_STEP = 40


def _no_direct_calls(_: Any) -> NoReturn:
    raise InputError("The sampler or a patch calls the model by itself. Use SparSP Model with a stock sampler.")


def _skip_loading(executor: Any, patcher: Any, shape: Any, conds: Any, **_: Any) -> tuple[Any, ...]:
    return patcher.model, conds, []


def light_patcher(expert: Expert, device: torch.device, forward: Callable[[Any], Any] = _no_direct_calls) -> Any:
    """A MODEL with the expert's options and no weights."""
    stand_in = expert.model.stand_in(forward)
    patcher = comfy.model_patcher.ModelPatcher(stand_in, device, device, size=1)
    patcher.model_options = comfy.model_patcher.create_model_options_clone(expert.model.patcher.model_options)
    patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, patches.KEY, _skip_loading)
    return patcher


@dataclasses.dataclass(frozen=True, kw_only=True)
class Block:
    noise: Tensor
    latents: Tensor
    mask: Tensor | None
    seed: int
    random_state: Tensor
    device: torch.device
    stepped: Stepped
    guided: bool = True


def _sample_with(recipe: Recipe, index: int, block: Block, ask: Ask, stepped: Stepped) -> Tensor:
    expert = recipe.experts[index]
    step = first_step = sum(len(earlier.sigmas) - 1 for earlier in recipe.experts[:index])

    def predict(args: dict[str, Any]) -> list[Tensor]:
        x, branches = args["input"], tuple(cond is not None for cond in args["conds"])
        options = args["model_options"]["transformer_options"]
        answers = iter(ask(Question(x, args["sigma"].cpu(), index, step, branches, options)))
        return [next(answers) if wanted else torch.zeros_like(x) for wanted in branches]

    def callback(done: int, estimate: Tensor, *_: Any) -> None:
        nonlocal step
        step = first_step + done + 1
        stepped(step, estimate)

    patcher = light_patcher(expert, block.device)
    if not block.guided:
        patcher.model_options = {k: v for k, v in patcher.model_options.items() if not k.endswith("_function")}
    patcher.model_options["sampler_calc_cond_batch_function"] = predict
    guider = comfy.samplers.CFGGuider(patcher)
    guider.set_conds(*([[text, {}] for text, _ in side] for side in (recipe.positive, recipe.negative)))
    guider.set_cfg(expert.cfg)
    sampler, sigmas = recipe.sampling.sampler, expert.sigmas.clone()
    return guider.sample(block.noise, block.latents, sampler, sigmas, block.mask, callback, True, block.seed).cpu()


def block_sampler(recipe: Recipe, block: Block) -> Sampler:
    def body(ask: Ask, stepped: Stepped) -> Tensor:
        latents = _sample_with(recipe, 0, block, ask, stepped)
        if len(recipe.experts) == 1:
            return latents
        return _sample_with(recipe, 1, dataclasses.replace(block, latents=latents, noise=0 * block.noise), ask, stepped)

    return Sampler(body, block.random_state, block.stepped)


def _rehearse(recipe: Recipe, seed: int) -> list[Question]:
    generator = torch.Generator().manual_seed(seed)
    noise, target = torch.randn(2, 1, recipe.samples.shape[1], 1, 2, 2, generator=generator)
    block = Block(
        noise=noise,
        latents=0 * noise,
        mask=None,
        seed=seed,
        random_state=generator.get_state(),
        device=torch.device("cpu"),
        stepped=lambda *_: None,
        guided=False,
    )
    sampler, questions = block_sampler(recipe, block), list[Question]()
    try:
        event = sampler.send()
        while not isinstance(event, Returned) and len(questions) < _REHEARSED_CALLS_PER_STEP * recipe.steps:
            questions.append(event)
            answer = target + torch.sin((1 + 3 * seed) * event.x)
            event = sampler.send(answer.expand(sum(event.branches), *answer.shape))
    finally:
        sampler.close()
    return questions


def rehearse(recipe: Recipe, many_blocks: bool) -> list[Question]:
    """The calls that the sampler will make, learned on a tiny made-up latent."""
    questions = _rehearse(recipe, 0)
    if many_blocks and [q.sigma.tolist() for q in questions] != [q.sigma.tolist() for q in _rehearse(recipe, 1)]:
        raise InputError(
            f"The sampler {recipe.sampling.name} chooses its steps from the latents, so blocks would fall out of step. "
            "Choose another sampler, or make the clip one block."
        )
    return questions
