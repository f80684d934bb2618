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

from sparsp_core.attention.settings import AttentionSettings
from sparsp_core.attention.tiles import Grid
from sparsp_core.errors import InputError, WorkerError
from sparsp_core.host import mismatch
from sparsp_core.host.engine import pools
from sparsp_core.host.engine.engine import engine
from sparsp_core.host.model import patches
from sparsp_core.host.model.model import Model
from sparsp_core.host.sampling import hooks, stock
from sparsp_core.host.sampling.network import Network, Sampling
from sparsp_core.host.ui.live import Live
from sparsp_core.plan import planner
from sparsp_core.plan.memory import NoRoomError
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
    if model.adapter:
        workers = len(pools.find_all(settings)[0])
        planner.check_stages(settings.stages, workers, len(model.layers), settings.wishes.may_drop_cards)


def _expected(guider: Any, model: Model, shape: torch.Size) -> tuple[Grid, int, int]:
    """The tokens, jobs and prompt tokens of a model call, as far as they show before the first."""
    branches = [entries for entries in guider.original_conds.values() if entries]
    prompts = [entry["cross_attn"] for entries in branches for entry in entries if "cross_attn" in entry]
    jobs = shape[0] * (1 if getattr(guider, "cfg", None) == 1 else max(1, len(branches)))
    video = (*shape[:2], 1, *shape[2:]) if len(shape) == 4 else shape
    grid = model.family.grid({"x": torch.empty(video, device="meta")})
    return grid, jobs, prompts[0].shape[1] if prompts and model.adapter else 0


def _load_by(options: dict[str, Any], prepare: Callable[..., Any]) -> None:
    """`prepare` calls no wrapper after it, so it goes last. Compiling is left to the workers."""
    wrappers = options["transformer_options"].setdefault("wrappers", {})
    for kind, key in ((WrappersMP.PREPARE_SAMPLING, patches.KEY), (WrappersMP.APPLY_MODEL, patches.COMPILE)):
        wrappers[kind] = {name: each for name, each in wrappers.get(kind, {}).items() if name != key}
    wrappers[WrappersMP.PREPARE_SAMPLING][patches.KEY] = [prepare]


def _models(guider: Any) -> list[Model]:
    """The guider's model, and any other of the same build that it holds, such as one for the negative branch."""
    for socket, entries in guider.original_conds.items():
        patches.check_conditioning(entries, socket, ("control", "gligen"))
        hooks.check(entries, socket)
    models = [Model(guider.model_patcher)]
    for other in vars(guider).values():
        if isinstance(other, comfy.model_patcher.ModelPatcher) and other is not guider.model_patcher:
            with contextlib.suppress(InputError):
                model = Model(other, "the second model")
                if model.blueprint["unet_config"] == models[0].blueprint["unet_config"]:
                    models.append(model)
    return models


def _check_worthwhile(model: Model, settings: PoolSettings, jobs: int) -> None:
    if not model.adapter and jobs == 1:
        raise model.no_adapter("this job has one branch of guidance and one batch item, so there is nothing to share")
    if not model.adapter and len(pools.find_all(settings)[0]) == 1:
        raise model.no_adapter("the pool has one card")


def _sample(
    executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    guider, began = executor.class_obj, time.monotonic()
    with Live(memory.throw_exception_if_processing_interrupted) as live, contextlib.ExitStack() as stack:

        def end_without_pool(error: Exception) -> None:
            logging.warning("SparSP: %s", stock.note(error))
            live.update(phase="done", text=stock.note(error))
            if isinstance(error, mismatch.MismatchError) and error.lasting:  # ComfyUI ran it, so no input was at fault
                patches.remember(guider.model_patcher, error)

        def without_pool(error: Exception) -> Any:
            live.say(stock.note(error))
            samples = executor(noise, latent, sampler, sigmas, *args, **kwargs)
            end_without_pool(error)
            return samples

        choice, unfit, name = chosen(guider.model_patcher, None, None), None, type(guider.model_patcher.model).__name__
        try:
            with mismatch.of_model(name):
                models, shapes = _models(guider), kwargs.get("latent_shapes") or [noise.shape]
                grid, jobs, prompt_tokens = _expected(guider, models[0], shapes[0])
                _check_worthwhile(models[0], choice.pool, jobs)
        except InputError as error:
            unfit = error
        if unfit:
            return without_pool(unfit)
        try:
            with mismatch.of_model(name):
                sampling = Sampling(models, sigmas, choice.pool, choice.attention)
                running = stack.enter_context(engine(sampling.order(grid, jobs, prompt_tokens), live))
                running.run(lambda _: live.say("Sampling"))  # what no layout can run is found before any sampling
                first, *others = (Network(sampling, model, running, grid, jobs) for model in models)
        except mismatch.UnfitError as error:
            unfit = error
        except (NoRoomError, WorkerError) as error:
            if models[0].adapter:
                raise
            unfit = models[0].no_adapter(f"it could not be put on the cards whole ({str(error).splitlines()[0]})")
        if unfit:
            stack.close()
            return without_pool(unfit)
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
