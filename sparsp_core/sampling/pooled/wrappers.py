"""SparSP Model: wrappers that make any stock sampler send its model calls to the pool."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.model_management as memory
import comfy.model_patcher
import torch
from comfy.patcher_extension import WrappersMP

from sparsp_core.attention.settings import AttentionSettings
from sparsp_core.engine import pools
from sparsp_core.engine.model import Model
from sparsp_core.engine.sample_engine import SampleEngine
from sparsp_core.errors import InputError, WorkerError
from sparsp_core.models import mismatch
from sparsp_core.patches import rules
from sparsp_core.planner import planner
from sparsp_core.planner.memory import NoRoomError
from sparsp_core.pool.settings import PoolSettings
from sparsp_core.sampling.pooled import hooks
from sparsp_core.sampling.pooled import network as stock
from sparsp_core.sampling.pooled.network import CallSize, PooledNetwork, PooledSampling
from sparsp_core.ui.progress import Progress

_FRAMES_AS_BATCH = ("SVD", "SV3D")


@dataclass(frozen=True)
class NodeSettings:
    pool: PoolSettings
    attention: AttentionSettings
    only_videos: bool = False


def chosen(patcher: Any, pool: PoolSettings | None, attention: AttentionSettings | None) -> NodeSettings:
    """Returns these settings, or else those of an earlier SparSP Model node, or else the defaults."""
    earlier = patcher.attachments.get(rules.KEY) or NodeSettings(PoolSettings(), AttentionSettings())
    return NodeSettings(pool or earlier.pool, attention or earlier.attention)


def on_pool(patcher: Any, pool: PoolSettings | None, attention: AttentionSettings | None) -> Any:
    choice = chosen(patcher, pool, attention)
    try:
        model = Model(patcher)
    except InputError:
        pass  # the sampling says so, and goes on without the pool
    else:
        check_layout(model, choice.pool)
    return _wrapped(patcher, choice)


def videos_on_pool(patcher: Any, pool: PoolSettings | None) -> Any:
    """The MODEL as the switch hands it on. One that makes no video, or is on the pool already, stays as it is."""
    if not isinstance(patcher, comfy.model_patcher.ModelPatcher) or rules.KEY in patcher.attachments:
        return patcher
    name = type(patcher.model).__name__
    has_time = getattr(getattr(patcher.model, "latent_format", None), "latent_dimensions", 2) == 3
    if name.startswith("Qwen") or not (has_time or name.startswith(_FRAMES_AS_BATCH)):  # Qwen's third axis is layers
        return patcher
    return _wrapped(patcher, NodeSettings(pool or PoolSettings(), AttentionSettings(), only_videos=has_time))


def _wrapped(patcher: Any, choice: NodeSettings) -> Any:
    pooled = patcher.clone()
    pooled.attachments[rules.KEY] = choice
    pooled.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, rules.KEY)
    pooled.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, rules.KEY, _sample)
    return pooled


def check_layout(model: Model, settings: PoolSettings) -> None:
    if model.adapter_name:
        workers = len(pools.find_all(settings)[0])
        planner.check_stages(settings.stages, workers, len(model.layers), settings.constraints.may_drop_cards)


def _expected(guider: Any, model: Model, shape: torch.Size) -> CallSize:
    """The size of the network's calls, as far as it shows before the first."""
    branches = [entries for entries in guider.original_conds.values() if entries]
    prompts = [entry["cross_attn"] for entries in branches for entry in entries if "cross_attn" in entry]
    batch = shape[0] * (1 if getattr(guider, "cfg", None) == 1 else max(1, len(branches)))
    video = (*shape[:2], 1, *shape[2:]) if len(shape) == 4 else shape
    grid = model.adapter.grid({"x": torch.empty(video, device="meta")})
    return CallSize(grid, batch, prompts[0].shape[1] if prompts and model.adapter_name else 0)


def _load_by(options: dict[str, Any], prepare: Callable[..., Any]) -> None:
    """Adds `prepare` as the last loading wrapper, since it calls no other, and leaves compiling to the workers."""
    wrappers = options["transformer_options"].setdefault("wrappers", {})
    for kind, key in ((WrappersMP.PREPARE_SAMPLING, rules.KEY), (WrappersMP.APPLY_MODEL, rules.COMPILE)):
        wrappers[kind] = {name: each for name, each in wrappers.get(kind, {}).items() if name != key}
    wrappers[WrappersMP.PREPARE_SAMPLING][rules.KEY] = [prepare]


def _models(guider: Any, attention: AttentionSettings) -> list[Model]:
    """The guider's model, and any other of the same build that it holds, such as one for the negative branch."""
    for socket, entries in guider.original_conds.items():
        rules.check_conditioning(entries, socket, ("control", "gligen"))
        hooks.check(entries, socket)
    models = [Model(guider.model_patcher, attention)]
    for other in vars(guider).values():
        if isinstance(other, comfy.model_patcher.ModelPatcher) and other is not guider.model_patcher:
            with contextlib.suppress(InputError):
                model = Model(other, attention, "the second model")
                if model.build_config["unet_config"] == models[0].build_config["unet_config"]:
                    models.append(model)
    return models


def _check_worthwhile(model: Model, settings: PoolSettings, batch: int) -> None:
    if not model.adapter_name and batch == 1:
        raise model.no_adapter("this job has one branch of guidance and one batch item, so there is nothing to share")
    if not model.adapter_name and len(pools.find_all(settings)[0]) == 1:
        raise model.no_adapter("the pool has one card")


def _sample(
    executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    guider, began, shapes = executor.class_obj, time.monotonic(), kwargs.get("latent_shapes") or [noise.shape]
    if guider.model_patcher.attachments[rules.KEY].only_videos and math.prod(shapes[0][2:-2]) == 1:
        return executor(noise, latent, sampler, sigmas, *args, **kwargs)
    with Progress(memory.throw_exception_if_processing_interrupted) as progress, contextlib.ExitStack() as stack:

        def end_without_pool(error: Exception) -> None:
            logging.warning("SparSP: %s", stock.note(error))
            progress.update(phase="done", text=stock.note(error), notes=[stock.note(error)])
            if isinstance(error, mismatch.MismatchError) and error.lasting:  # ComfyUI ran it, so no input was at fault
                rules.remember(guider.model_patcher, error)

        def without_pool(error: Exception) -> Any:
            progress.say(stock.note(error))
            samples = executor(noise, latent, sampler, sigmas, *args, **kwargs)
            end_without_pool(error)
            return samples

        choice, unfit, name = chosen(guider.model_patcher, None, None), None, type(guider.model_patcher.model).__name__
        try:
            with mismatch.of_model(name):
                models = _models(guider, choice.attention)
                size = _expected(guider, models[0], shapes[0])
                _check_worthwhile(models[0], choice.pool, size.batch)
        except InputError as error:
            unfit = error
        if unfit:
            return without_pool(unfit)
        try:
            with mismatch.of_model(name):
                sampling = PooledSampling(models, sigmas, choice.pool)
                engine = stack.enter_context(SampleEngine(*sampling.request(size), progress))
                engine.sample(lambda _: progress.say("Sampling"))  # what no layout can run is found before any sampling
                first, *others = (PooledNetwork(sampling, model, engine, size) for model in models)
        except mismatch.UnfitError as error:
            unfit = error
        except (NoRoomError, WorkerError) as error:
            if models[0].adapter_name:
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
        report, costs = engine.report(as_planned=False), [note for model in models for note in model.findings.notes]
        report |= {"seconds": round(time.monotonic() - began, 3), "notes": [*dict.fromkeys(report["notes"] + costs)]}
        progress.report(report, more=" ".join(costs))
        return samples
