"""SparSP Sampler Custom Advanced. A clip that the block queue cannot take is left to the stock node, on the pool."""

import copy
import sys
from typing import Any

import comfy.model_management as memory
import comfy.samplers

from sparsp_core.errors import InputError
from sparsp_core.models import registry
from sparsp_core.sampling import from_guider, shots
from sparsp_core.sampling.finalise import Result
from sparsp_core.sampling.latents import streams_of
from sparsp_core.sampling.pooled import wrappers
from sparsp_core.sampling.request import SamplerSettings
from sparsp_core.sampling.run import run
from sparsp_core.ui.output import OutputSettings
from sparsp_core.ui.progress import Progress

_NEED_THE_QUEUE = ("vae", "low_noise_model", "continue_from", "blocks", "shots")


def _is_long(guider: Any, latent: dict[str, Any]) -> bool:
    model, shape = guider.model_patcher.model, streams_of(latent["samples"])[0].shape
    video = registry.adapter_of(model).long_video(type(model).__name__)
    return bool(video and len(shape) == 5 and shape[2] > video.trained_latents)


def _as_stock(why: InputError, given: dict[str, Any], inputs: dict[str, Any]) -> Result:
    if isinstance(guider := given["guider"], comfy.samplers.CFGGuider):
        pooled = wrappers.on_pool(from_guider.model_of(guider), inputs.get("pool"), inputs.get("attention"))
        guider = copy.copy(guider)
        guider.model_patcher, guider.model_options = pooled, pooled.model_options
    stock = sys.modules["nodes"].NODE_CLASS_MAPPINGS["SamplerCustomAdvanced"]
    made = getattr(stock(), stock.FUNCTION)(**given | {"guider": guider})
    latent, denoised = getattr(made, "args", made)
    note = f"This ran as SamplerCustomAdvanced does after SparSP Model, with no draft and no journal. {why}"
    with Progress(memory.throw_exception_if_processing_interrupted, has_panel=True) as progress:
        progress.update(phase="done", text="Done", notes=[note])
    report = {"version": 1, "complete": True, "notes": [note]}
    return Result(latent=latent, denoised=denoised, no_video=note, report=report)


def sample(output: OutputSettings, noise: Any, sampler: Any, sigmas: Any, **inputs: Any) -> Result:
    """Runs the node, whose inputs the keywords are named after."""
    sampling = SamplerSettings.custom(noise, sampler, sigmas)
    try:
        given = from_guider.inputs_of(inputs["guider"], inputs.get("low_noise_cfg", -1))
        jobs = shots.jobs(sampling, output, **inputs | given, denoised=True)
    except InputError as error:
        guider, latent = inputs["guider"], inputs["latent_image"]
        if any(inputs.get(name) is not None for name in _NEED_THE_QUEUE) or _is_long(guider, latent):
            raise
        given = {"noise": noise, "guider": guider, "sampler": sampler, "sigmas": sigmas, "latent_image": latent}
        return _as_stock(error, given, inputs)
    return run(jobs)
