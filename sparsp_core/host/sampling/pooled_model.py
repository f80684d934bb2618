"""SparSP Model: wrappers that make any stock sampler send its model calls to the pool."""

import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.model_management as memory
import comfy.model_patcher
import torch
from comfy.patcher_extension import WrappersMP

from sparsp_core import limits
from sparsp_core.attention.settings import Attention, AttentionSettings
from sparsp_core.attention.tiles import Grid
from sparsp_core.errors import InputError, WorkerError
from sparsp_core.host.engine import pools
from sparsp_core.host.engine.engine import Engine, engine
from sparsp_core.host.engine.order import Order
from sparsp_core.host.engine.session import Session
from sparsp_core.host.families.base import Args
from sparsp_core.host.model import patches, titles
from sparsp_core.host.model.model import Model, joined
from sparsp_core.host.model.parcel import leaves
from sparsp_core.host.model.patches import UnfitError
from sparsp_core.host.runner.requests import CallMethod
from sparsp_core.host.sampling import stock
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
    try:
        model = Model(patcher)
    except InputError:
        pass  # the sampling says so, and goes on without the pool
    else:
        check_layout(model, choice.pool)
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

    def __init__(self, models: list[Model], sigmas: torch.Tensor) -> None:
        self.models, self.model, patcher = models, models[0], models[0].patcher
        choice = chosen(patcher, None, None)
        self._settings, self._steps = choice.pool, max(1, len(sigmas) - 1)
        self.attention = choice.attention.resolve(self.model.family.published(1))
        patches.check_one_pattern(patcher, self.attention.pattern.name)
        self.left: Exception | None = None  # why the pool was left, if it was
        self._settled: dict[str, str] = {}
        self.sparse_from = _sparse_from(self.attention, sigmas, patcher.get_model_object("model_sampling"))

    def order(self, grid: Grid, jobs: int, prompt_tokens: int, keep_dtype: bool) -> Order:
        def work() -> Work:
            return Work(
                network=self.model.facts(prompt_tokens),
                plan=whole_clip(grid.latents),
                area=grid.area,
                jobs=(jobs,) * self._steps,
                switch=0 if len({model.key for model in self.models}) > 1 else None,
                sparsity=self.attention.sparsity(grid, self._steps),
            )

        return Order(
            settings=self._settings,
            models=self.models,
            attention=self.attention,
            grid=grid,
            work=work,
            settle=lambda made: self._settled.setdefault("attention", made),
            keep_dtype=keep_dtype,
        )


class _Network:
    """The network's calls, on the pool. A call that differs from what was planned for has the layout chosen again."""

    def __init__(self, sampling: _Sampling, model: Model, running: Engine, grid: Grid, jobs: int) -> None:
        self._sampling, self._model, self._engine = sampling, model, running
        self._planned, self.called = (grid, jobs), False
        self._marks = stock.marks(model)
        self._stand_in = model.stand_in(self._forward, self._call)
        self._stand_in.current_patcher = model.patcher

    def prepare(self, _: Any, patcher: Any, shape: torch.Size, conds: Any, *args: Any, **kwargs: Any) -> Any:
        """It takes the place of ComfyUI's loading, so the weights never reach the host's card."""
        self._on_host = stock.OnHost(self._model, shape, conds)
        return self._stand_in, conds, []

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """A method of the network that needs its weights."""
        if self._sampling.left:
            return self._on_host.call(method, *args, **kwargs)
        request = CallMethod(self._model.key, method, args, kwargs)
        replies = self._engine.run(lambda session: session.pool.call(session.layout.members[:1], request))
        assert replies
        return replies[0].to(args[0].device)

    def _forward(self, inputs: Args, inner: bool = False) -> Any:
        if not self._sampling.left:
            try:
                return self._on_pool(inputs, inner)
            except patches.UnfitError as error:
                self._sampling.left = error
            except WorkerError as error:  # a patch may have broken the worker in a way that it could not report
                if not patches.divide(self._model.patcher, inputs["transformer_options"])[1]:
                    raise
                self._sampling.left = error
            self._engine.give_back()
        vars(self._stand_in).pop("memory_required", None)  # so that ComfyUI batches by its card's room again
        return self._on_host.call("_forward" if inner else "__call__", **inputs)

    def _on_pool(self, inputs: Args, inner: bool) -> Any:
        model, sampling, x = self._model, self._sampling, inputs["x"]
        if stock.marks(model) - self._marks:
            actors = [model.patcher.callbacks, inputs["transformer_options"].get("wrappers", {})]
            others = [each for each in leaves(actors) if getattr(each, "__module__", "") != __name__]
            others += leaves(model.patcher.model_options.get("model_function_wrapper", []))
            raise UnfitError(f"{titles.titled(others) or 'A node'} changes the network's modules during sampling")
        size = (model.family.grid(inputs), len(x if isinstance(x, torch.Tensor) else x[0]))
        limits.at_most("The number of tokens in a window", size[0].tokens, limits.WINDOW_TOKENS, "Use a smaller size.")
        if size[1] > self._planned[1] or (size != self._planned and not self.called):
            self._planned = size
            self._engine.change(sampling.order(*size, inputs["context"].shape[1], keep_dtype=True))
        self.called = True
        sigma = float(inputs["transformer_options"]["sigmas"][0])

        def on(session: Session) -> Any:
            sparse, items = (
                session.sparse and sigma <= sampling.sparse_from,
                session.courier.items(model, inputs, inner),
            )
            requests = session.dispatcher.submit(model.key, items, sparse, f"sigma {sigma:.3f}")
            while not session.dispatcher.done(requests):
                session.pool.pump()
            return joined([session.dispatcher.output(request) for request in requests], inputs["context"].device)

        self._engine.keep_dtype()
        return self._engine.run(on)


def _expected(guider: Any, model: Model, shape: torch.Size) -> tuple[Grid, int, int]:
    """The tokens, jobs and prompt tokens of a model call, as far as they show before the first."""
    branches = [entries for entries in guider.original_conds.values() if entries]
    prompts = [entry["cross_attn"] for entries in branches for entry in entries if "cross_attn" in entry]
    jobs = shape[0] * (1 if getattr(guider, "cfg", None) == 1 else max(1, len(branches)))
    video = (*shape[:2], 1, *shape[2:]) if len(shape) == 4 else shape
    grid = model.family.grid({"x": torch.empty(video, device="meta")})
    return grid, jobs, prompts[0].shape[1] if prompts else 0


def _load_by(options: dict[str, Any], prepare: Callable[..., Any]) -> None:
    """`prepare` calls no wrapper after it, so it goes last. Compiling is left to the workers."""
    wrappers = options["transformer_options"].setdefault("wrappers", {})
    for kind, key in ((WrappersMP.PREPARE_SAMPLING, patches.KEY), (WrappersMP.APPLY_MODEL, patches.COMPILE)):
        wrappers[kind] = {name: each for name, each in wrappers.get(kind, {}).items() if name != key}
    wrappers[WrappersMP.PREPARE_SAMPLING][patches.KEY] = [prepare]


def _models(guider: Any) -> list[Model]:
    """The guider's model, and any other of the same build that it holds, such as one for the negative branch."""
    for socket, entries in guider.original_conds.items():
        patches.check_conditioning(entries, socket)
    models = [Model(guider.model_patcher)]
    for other in vars(guider).values():
        if isinstance(other, comfy.model_patcher.ModelPatcher) and other is not guider.model_patcher:
            with contextlib.suppress(InputError):
                if (model := Model(other, "the second model")).blueprint["unet_config"] == models[0].blueprint[
                    "unet_config"
                ]:
                    models.append(model)
    return models


def _sample(
    executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    guider, began = executor.class_obj, time.monotonic()
    with Live(memory.throw_exception_if_processing_interrupted) as live, contextlib.ExitStack() as stack:

        def end_without_pool(error: Exception) -> None:
            logging.warning("SparSP: %s", stock.note(error))
            live.update(phase="done", text=stock.note(error))

        try:
            models = _models(guider)
        except InputError as error:
            unfit = error
            models = []
        if not models:
            live.say(stock.note(unfit))
            samples = executor(noise, latent, sampler, sigmas, *args, **kwargs)
            end_without_pool(unfit)
            return samples
        sampling = _Sampling(models, sigmas)
        grid, jobs, prompt_tokens = _expected(guider, models[0], (kwargs.get("latent_shapes") or [noise.shape])[0])
        running = stack.enter_context(engine(sampling.order(grid, jobs, prompt_tokens, keep_dtype=False), live))
        running.run(lambda _: live.say("Sampling"))  # the layout decides the dtype, which the stand-ins must know
        first, *others = (_Network(sampling, model, running, grid, jobs) for model in models)
        _load_by(guider.model_options, first.prepare)  # they are this sampling's own copy
        for model, network in zip(models[1:], others, strict=True):
            stack.callback(setattr, model.patcher, "model_options", model.patcher.model_options)
            model.patcher.model_options = comfy.model_patcher.create_model_options_clone(model.patcher.model_options)
            _load_by(model.patcher.model_options, network.prepare)
        samples = executor(noise, latent, sampler, sigmas, *args, **kwargs)
        if sampling.left:
            end_without_pool(sampling.left)
            return samples
        live.report({"seconds": round(time.monotonic() - began, 3), **running.report(as_planned=False)})
        if costs := [note for model in models for note in model.fit.notes]:
            live.update(text=" ".join([f"{live.state['text']}.", *costs]))
        return samples
