"""SparSP Model: wrappers that make any stock sampler send its model calls to the pool."""

import time
from dataclasses import dataclass
from typing import Any

import comfy.model_management as memory
import torch
from comfy.patcher_extension import WrappersMP

from sparsp_core.attention.settings import Attention, AttentionSettings
from sparsp_core.attention.tiles import Grid
from sparsp_core.host.engine import pools
from sparsp_core.host.engine.engine import Engine, engine
from sparsp_core.host.engine.order import Order
from sparsp_core.host.engine.session import Session
from sparsp_core.host.families.base import Args
from sparsp_core.host.model import patches
from sparsp_core.host.model.model import Model, joined
from sparsp_core.host.runner.requests import CallMethod
from sparsp_core.host.ui.live import Live
from sparsp_core.plan import planner
from sparsp_core.plan.windows import whole_clip
from sparsp_core.plan.work import Work
from sparsp_core.pool.settings import PoolSettings


@dataclass(frozen=True)
class Choice:
    pool: PoolSettings
    attention: AttentionSettings


def chosen(patcher: Any, pool: PoolSettings | None, attention: AttentionSettings | None) -> Choice:
    """These settings, or else those of an earlier SparSP Model node, or else the defaults."""
    earlier = patcher.attachments.get(patches.KEY) or Choice(PoolSettings(), AttentionSettings())
    return Choice(pool or earlier.pool, attention or earlier.attention)


def on_pool(patcher: Any, pool: PoolSettings | None, attention: AttentionSettings | None) -> Any:
    choice = chosen(patcher, pool, attention)
    check_layout(Model(patcher), choice.pool)
    pooled = patcher.clone()
    pooled.attachments[patches.KEY] = choice
    pooled.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, patches.KEY)
    pooled.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, patches.KEY, _sample)
    return pooled


def check_layout(model: Model, settings: PoolSettings) -> None:
    workers = len(pools.find_devices(settings))
    planner.check_stages(settings.stages, workers, len(model.layers), settings.wishes.may_drop_cards)


def _sparse_from(attention: Attention, sigmas: torch.Tensor, sampling: Any) -> float:
    if sigmas[0] >= 0.999 * sampling.sigma_max and sigmas[-1] == 0:
        return attention.sparse_from(sigmas[:-1].tolist())
    # This sampler has only a part of the schedule, so its steps cannot be counted.
    return float(sampling.percent_to_sigma(attention.dense_steps)) * (1 + 1e-5)


class _Sampling:
    """What is known of a stock sampling, and the order for calls of a given size."""

    def __init__(self, patcher: Any, sigmas: torch.Tensor) -> None:
        self.model, choice = Model(patcher), chosen(patcher, None, None)
        self._settings, self._steps = choice.pool, max(1, len(sigmas) - 1)
        self.attention = choice.attention.resolve(self.model.family.published(1))
        self._settled: dict[str, str] = {}
        self.sparse_from = _sparse_from(self.attention, sigmas, patcher.get_model_object("model_sampling"))

    def order(self, grid: Grid, jobs: int, prompt_tokens: int, keep_dtype: bool) -> Order:
        def work() -> Work:
            return Work(
                network=self.model.facts(prompt_tokens),
                plan=whole_clip(grid.latents),
                area=grid.area,
                jobs=(jobs,) * self._steps,
                sparsity=self.attention.sparsity(grid, self._steps),
            )

        return Order(
            settings=self._settings,
            models=[self.model],
            attention=self.attention,
            grid=grid,
            work=work,
            settle=lambda made: self._settled.setdefault("attention", made),
            keep_dtype=keep_dtype,
        )


class _Network:
    """The network's calls, on the pool. A call that differs from what was planned for has the layout chosen again."""

    def __init__(self, sampling: _Sampling, running: Engine, grid: Grid, jobs: int) -> None:
        self._sampling, self._model, self._engine = sampling, sampling.model, running
        self._planned, self.called = (grid, jobs), False

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """A method of the network that needs its weights."""
        request = CallMethod(self._model.key, method, args, kwargs)
        replies = self._engine.run(lambda session: session.pool.call(session.layout.members[:1], request))
        assert replies
        return replies[0].to(args[0].device)

    def forward(self, inputs: Args) -> Any:
        items, sampling = self._model.items(inputs), self._sampling
        size = (items[0].grid, len(items))
        if size[1] > self._planned[1] or (size != self._planned and not self.called):
            self._planned = size
            self._engine.change(sampling.order(*size, inputs["context"].shape[1], keep_dtype=True))
        self.called = True
        sigma = float(inputs["transformer_options"]["sigmas"][0])

        def on(session: Session) -> Any:
            sparse = session.sparse and sigma <= sampling.sparse_from
            requests = session.dispatcher.submit(self._model.key, items, sparse, f"sigma {sigma:.3f}")
            for request in requests:
                session.pool.wait(request)
            return joined([session.dispatcher.output(request) for request in requests], inputs["context"].device)

        return self._engine.run(on)


def _expected(guider: Any, model: Model, shape: torch.Size) -> tuple[Grid, int, int]:
    """The tokens, jobs and prompt tokens of a model call, as far as they show before the first."""
    branches = [entries for entries in guider.original_conds.values() if entries]
    prompts = [entry["cross_attn"] for entries in branches for entry in entries if "cross_attn" in entry]
    jobs = shape[0] * (1 if getattr(guider, "cfg", None) == 1 else max(1, len(branches)))
    video = (*shape[:2], 1, *shape[2:]) if len(shape) == 4 else shape
    grid = model.family.grid({"x": torch.empty(video, device="meta")})
    return grid, jobs, prompts[0].shape[1] if prompts else 0


def _sample(
    executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    guider, began = executor.class_obj, time.monotonic()
    for socket, entries in guider.original_conds.items():
        patches.check_conditioning(entries, socket)
    sampling = _Sampling(guider.model_patcher, sigmas)
    grid, jobs, prompt_tokens = _expected(guider, sampling.model, (kwargs.get("latent_shapes") or [noise.shape])[0])
    with (
        Live(memory.throw_exception_if_processing_interrupted) as live,
        engine(sampling.order(grid, jobs, prompt_tokens, keep_dtype=False), live) as running,
    ):
        running.run(lambda _: live.say("Sampling"))  # the layout decides the dtype, which the stand-in must know
        network = _Network(sampling, running, grid, jobs)
        stand_in = sampling.model.stand_in(network.forward, network.call)
        stand_in.current_patcher = guider.model_patcher
        # This takes the place of ComfyUI's loading, so the weights never reach the host's card. It calls no wrapper
        # after it, so it goes last. The options are this sampling's own copy.
        preparers = guider.model_options["transformer_options"]["wrappers"].setdefault(WrappersMP.PREPARE_SAMPLING, {})
        preparers.pop(patches.KEY, None)
        preparers[patches.KEY] = [lambda _, patcher, shape, conds, *args, **kwargs: (stand_in, conds, [])]
        samples = executor(noise, latent, sampler, sigmas, *args, **kwargs)
        report = running.report(as_planned=False)
        live.report({"seconds": round(time.monotonic() - began, 3), **report})
        return samples
