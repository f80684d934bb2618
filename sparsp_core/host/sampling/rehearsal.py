"""Tries the sampler and the guidance on a tiny made-up latent, to learn what they will do before the real run."""

import contextlib
from collections.abc import Generator, Sequence

import torch

from sparsp_core.denoise.sampler import Question
from sparsp_core.denoise.streams import Streams
from sparsp_core.errors import InputError
from sparsp_core.host.model import patches
from sparsp_core.host.sampling.forms import Packing
from sparsp_core.host.sampling.recipe import Recipe
from sparsp_core.host.sampling.samplers import Block, GuidanceCallsModelError, block_sampler

_MOST_CALLS_PER_STEP = 40


def _questions(
    recipe: Recipe, seed: int, guided: bool | None = False, size: Sequence[int] = (1, 2, 2)
) -> Generator[Question, None, None]:
    generator = torch.Generator().manual_seed(seed)
    noise, target = torch.randn(2, 1, recipe.samples.shape[1], *size, generator=generator)
    block = Block(
        noise=noise,
        latents=0 * noise,
        mask=None,
        packing=Packing(Streams(), range(size[0]), [noise.shape]),
        seed=seed,
        random_state=generator.get_state(),
        device=torch.device("cpu"),
        stepped=lambda *_: None,
        guidance=guided,
    )
    with contextlib.closing(block_sampler(recipe, block)) as sampler:
        answer = None
        for _ in range(_MOST_CALLS_PER_STEP * recipe.steps):
            if not isinstance(question := sampler.send(answer), Question):
                return
            yield question
            answer = (target + torch.sin((1 + 3 * seed) * question.x)).expand(sum(question.branches), *noise.shape)
            if guided:
                answer = torch.stack([branch + index * question.x.cos() for index, branch in enumerate(answer)])


def observe_guidance(recipe: Recipe, latents: int) -> None:
    """Mark each MODEL whose guidance calls the model. One that fails on a tiny latent gets so many of the real size."""
    sizes = [(1, 2, 2), (latents, *recipe.samples.shape[3:])]
    models = [expert.model for expert in recipe.experts]
    while sizes and any(not m.wrapped and any(map(m.patcher.model_options.get, patches.GUIDANCE)) for m in models):
        try:
            for _ in _questions(recipe, 0, None, sizes[0]):
                pass
        except GuidanceCallsModelError as call:
            models[call.expert].fit.guidance_calls_model = models[call.expert].wrapped = True
        except (RuntimeError, ValueError, IndexError, InputError):
            sizes.pop(0)
        else:
            return


def _guidance_is_shared(recipe: Recipe) -> bool:
    """Each block has a copy of the guidance, but not of a global or a class. Does one block then disturb another?"""
    try:
        alone = [question.x.clone() for question in _questions(recipe, 0, True)]
        with contextlib.closing(_questions(recipe, 1, True)) as other:
            together = [question.x.clone() for question, _ in zip(_questions(recipe, 0, True), other, strict=True)]
    except (RuntimeError, ValueError, IndexError, InputError):  # it needs the video's real size, or the model
        return False
    return not torch.stack(alone).allclose(torch.stack(together), equal_nan=True)


def rehearse(recipe: Recipe, many_blocks: bool) -> list[Question]:
    """The calls that the sampler will make. It refuses what would not work with many blocks."""
    questions = list(_questions(recipe, 0))
    if not many_blocks:
        return questions
    if [q.sigma.tolist() for q in questions] != [q.sigma.tolist() for q in _questions(recipe, 1)]:
        raise InputError(
            f"The sampler {recipe.sampling.name} chooses its steps from the latents, so blocks would fall out of step. "
            "Choose another sampler, or make the clip one block."
        )
    guided = [e.model for e in recipe.experts if any(map(e.model.patcher.model_options.get, patches.GUIDANCE))]
    if guided and _guidance_is_shared(recipe):
        patches.refuse_shared_state(guided[0].patcher, guided[0].socket)
    return questions
