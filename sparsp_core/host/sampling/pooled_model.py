"""SparSP Model: wrappers that make any stock sampler send its model calls to the pool."""

import contextlib
import logging
import time
from dataclasses import dataclass
from typing import Any

import comfy.model_management as memory
import torch
from comfy.patcher_extension import WrappersMP

from sparsp_core.attention.settings import AttentionSettings
from sparsp_core.errors import WorkerLostError
from sparsp_core.host.engine import pools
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
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, _sample), (WrappersMP.PREPARE_SAMPLING, _prepare)):
        pooled.remove_wrappers_with_key(kind, patches.KEY)
        pooled.add_wrapper_with_key(kind, patches.KEY, wrapper)
    return pooled


def check_layout(model: Model, settings: PoolSettings) -> None:
    workers = len(pools.find_devices(settings))
    planner.check_stages(settings.stages, workers, len(model.layers), settings.wishes.may_drop_cards)


class _Run:
    """One stock sampling. The layout is chosen at its first model call, when the sizes are known."""

    def __init__(self, patcher: Any, sigmas: torch.Tensor, latent_shape: torch.Size, live: Live) -> None:
        self.model, self.live, self._shape = Model(patcher), live, latent_shape
        choice = chosen(patcher, None, None)
        self._settings = choice.pool
        self.attention = choice.attention.resolve(self.model.family.published(1))
        self._steps = max(1, len(sigmas) - 1)
        sampling = patcher.get_model_object("model_sampling")
        if sigmas[0] >= 0.999 * sampling.sigma_max and sigmas[-1] == 0:
            self._sparse_from = self.attention.sparse_from(sigmas[:-1].tolist())
        else:  # this sampler has only a part of the schedule, so its steps cannot be counted
            self._sparse_from = float(sampling.percent_to_sigma(self.attention.dense_steps)) * (1 + 1e-5)
        self._stack = contextlib.ExitStack()
        self._restarts = 1
        self._open()

    def _open(self) -> None:
        warm = self._stack.enter_context(pools.borrow(self._settings, self.live.say, self.live.check))
        try:
            self.session = Session(warm, self._settings, [self.model], self.live.say)
        except BaseException:
            self.close()
            raise
        self.planned_jobs = 0  # for each call; none until the weights are loaded

    def close(self) -> None:
        self._stack.close()

    def _load(self, x: Any, jobs: int, prompt_tokens: int) -> None:
        grid = self.model.family.grid({"x": x})
        sparsity = self.attention.sparsity(grid, self._steps)
        network = self.model.facts(prompt_tokens)
        self.session.plan(
            Work(
                network=network,
                plan=whole_clip(grid.latents),
                area=grid.area,
                jobs=(jobs,) * self._steps,
                sparsity=sparsity,
            )
        )
        self.session.load(self.attention)
        self.live.say("Sampling")
        self.planned_jobs = jobs

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """A method of the network that needs its weights."""
        if not self.planned_jobs:
            self._load(torch.empty(self._shape, device="meta"), 1, args[0].shape[1])
        workers = self.session.layout.members[:1]
        (result,) = self.session.pool.call(workers, CallMethod(self.model.key, method, args, kwargs))
        return result.to(args[0].device)

    def forward(self, inputs: Args) -> Any:
        items = self.model.items(inputs)
        sigma = float(inputs["transformer_options"]["sigmas"][0])
        sparse = self.attention.pattern.name != "dense" and sigma <= self._sparse_from
        while True:
            try:
                if len(items) > self.planned_jobs:
                    self._load(inputs["x"], len(items), inputs["context"].shape[1])
                dispatcher = self.session.dispatcher
                requests = dispatcher.submit(self.model.key, items, sparse, f"sigma {sigma:.3f}")
                for request in requests:
                    self.session.pool.wait(request)
                return joined([dispatcher.output(request) for request in requests], inputs["context"].device)
            except WorkerLostError as error:
                if not self._restarts:
                    raise
                logging.warning("SparSP: %s\nStarting the workers again.", error)
                self._restarts -= 1
                self.close()
                self._open()


def _sample(
    executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    guider, began = executor.class_obj, time.monotonic()
    for socket, entries in guider.original_conds.items():
        patches.check_conditioning(entries, socket)
    preparers = guider.model_options["transformer_options"]["wrappers"][WrappersMP.PREPARE_SAMPLING]
    preparers[patches.KEY] = preparers.pop(patches.KEY)  # last, since it calls none that follow
    shape = (kwargs.get("latent_shapes") or [noise.shape])[0]
    with Live(memory.throw_exception_if_processing_interrupted) as live:
        run = _Run(guider.model_patcher, sigmas, shape, live)
        try:
            guider.model_options[patches.KEY] = stand_in = run.model.stand_in(run.forward, run.call)
            stand_in.current_patcher = guider.model_patcher
            samples = executor(noise, latent, sampler, sigmas, *args, **kwargs)
            if run.planned_jobs:
                settings = {"attention": run.attention.to_json(), "dtype": str(run.model.dtype).removeprefix("torch.")}
                live.report(
                    {
                        "seconds": round(time.monotonic() - began, 3),
                        "settings": settings,
                        **run.session.finish(as_planned=False),
                    }
                )
            return samples
        finally:
            run.close()


def _prepare(executor: Any, patcher: Any, shape: Any, conds: Any, *, model_options: Args, **_: Any) -> tuple[Any, ...]:
    """It takes the place of ComfyUI's loading, so the weights never reach the host's card."""
    return model_options.pop(patches.KEY), conds, []
