"""Dry runs of the sampler and the guidance on a tiny made-up latent, to learn what they will do in the real run."""

import contextlib
from collections.abc import Generator, Sequence

import torch

from sparsp_core.blocks.sampler import ModelQuery
from sparsp_core.blocks.streams import Streams
from sparsp_core.errors import InputError
from sparsp_core.patches import rules
from sparsp_core.sampling.latents import StreamPacking
from sparsp_core.sampling.request import VideoRequest
from sparsp_core.sampling.samplers import BlockInputs, GuidanceCallsModelError, block_sampler

_MOST_CALLS_PER_STEP = 40


def _queries(
    request: VideoRequest, seed: int, guided: bool | None = False, size: Sequence[int] = (1, 2, 2)
) -> Generator[ModelQuery, None, None]:
    generator = torch.Generator().manual_seed(seed)
    noise, target = torch.randn(2, 1, request.samples.shape[1], *size, generator=generator)
    block = BlockInputs(
        noise=noise,
        latents=0 * noise,
        mask=None,
        packing=StreamPacking(Streams(), range(size[0]), [noise.shape]),
        seed=seed,
        random_state=generator.get_state(),
        device=torch.device("cpu"),
        stepped=lambda *_: None,
        guidance=guided,
    )
    with contextlib.closing(block_sampler(request, block)) as sampler:
        answer = None
        for _ in range(_MOST_CALLS_PER_STEP * request.steps):
            if not isinstance(query := sampler.send(answer), ModelQuery):
                return
            yield query
            answer = (target + torch.sin((1 + 3 * seed) * query.x)).expand(sum(query.branches), *noise.shape)
            if guided:
                answer = torch.stack([branch + index * query.x.cos() for index, branch in enumerate(answer)])


def observe_guidance(request: VideoRequest, latents: int) -> None:
    """Mark each MODEL whose guidance calls the model. If a tiny latent fails, try so many `latents` of real size."""
    sizes = [(1, 2, 2), (latents, *request.samples.shape[3:])]
    models = [expert.model for expert in request.experts]
    while sizes and any(
        not m.patches.wrapped and any(map(m.patcher.model_options.get, rules.GUIDANCE)) for m in models
    ):
        try:
            for _ in _queries(request, 0, None, sizes[0]):
                pass
        except GuidanceCallsModelError as call:
            models[call.expert].findings.guidance_calls_model = models[call.expert].patches.wrapped = True
        except (RuntimeError, ValueError, IndexError, InputError):
            sizes.pop(0)
        else:
            return


def _guidance_is_shared(request: VideoRequest) -> bool:
    """Whether one block's guidance disturbs another's through a global or a class, of which blocks have no copies."""
    try:
        alone = [query.x.clone() for query in _queries(request, 0, True)]
        with contextlib.closing(_queries(request, 1, True)) as other:
            together = [query.x.clone() for query, _ in zip(_queries(request, 0, True), other, strict=True)]
    except (RuntimeError, ValueError, IndexError, InputError):  # it needs the video's real size, or the model
        return False
    return not torch.stack(alone).allclose(torch.stack(together), equal_nan=True)


def sampler_calls(request: VideoRequest, many_blocks: bool) -> list[ModelQuery]:
    """Returns the queries that the sampler will make, and refuses what would not work with `many_blocks`."""
    queries = list(_queries(request, 0))
    if not many_blocks:
        return queries
    if [q.sigma.tolist() for q in queries] != [q.sigma.tolist() for q in _queries(request, 1)]:
        raise InputError(
            f"The sampler {request.sampling.name} chooses its steps from the latents, so blocks would fall out of "
            "step. Choose another sampler, or make the clip one block."
        )
    guided = [e.model for e in request.experts if any(map(e.model.patcher.model_options.get, rules.GUIDANCE))]
    if guided and _guidance_is_shared(request):
        rules.refuse_shared_state(guided[0].patcher, guided[0].socket)
    return queries
